"""`quantkit export`: convert a run folder to the files of a vendor's toolchain."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from quantkit.arrays import Feed
from quantkit.backends.backend import Backend, Exported, Workspace, save_model
from quantkit.backends.checks import outputs_of, worst_db
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.deploy.firmware.writer import write_firmware
from quantkit.backends.deploy.golden import caveat, choose_golden, is_blind
from quantkit.backends.deploy.postprocessing import (
    StoredTask,
    chip_head,
    describe_outputs,
    stored_task,
)
from quantkit.backends.deploy.writer import write_contract
from quantkit.backends.toolchain import FailedBuildError
from quantkit.errors import QuantkitError, suggestion
from quantkit.files.folders import prepare_destination
from quantkit.formatting import count_text, tally
from quantkit.graph.load import load_network
from quantkit.graph.network import Network
from quantkit.recipe.registry import BACKENDS, resolve_entry
from quantkit.report.decision import run_decision
from quantkit.run import folder
from quantkit.run.destination import check_export_destination, replacing_export
from quantkit.run.export_file import Export
from quantkit.run.folder import file_digests
from quantkit.run.inputs_file import CheckedInputs, stored_inputs
from quantkit.run.reading import changed_run, check_own_files
from quantkit.run.records.common import Check, Decided
from quantkit.run.stored import StoredRun
from quantkit.run.stored_model import stored_float_model
from quantkit.targets.target import BUILT_IN, load_target

SAME_DB = 60
FAILED_BUILD = Check(name="the build", passed=False, found="failed", limit="finished")


def export(
    run: StoredRun, name: str, out: Path, python: Path | None, allow_unfit: bool, scratch: Path
) -> Export:
    backend = _backend_for(run, name)
    check_own_files(run.folder, backend.source_copies)
    decided = run_decision(run.folder, run.recipe, run.report)
    overridden = check_fit(run, decided, allow_unfit)
    check_export_destination(out)
    prepare_destination(out)
    network = stored_float_model(run)
    samples = stored_inputs(run, network, scratch)
    feeds = [{key: feed[key] for key in network.inputs} for feed in samples.feeds]
    samples = replace(samples, feeds=feeds)
    model = ChipModel.of(run, network, samples.inputs, feeds[0])
    if not run.encodings.has_digests:
        _check_same_model(run, model, feeds)
    task = stored_task(run, network, samples.inputs, feeds[0])

    failure, on_cpu = None, None
    with replacing_export(out) as staging:
        workspace = Workspace(run.folder, staging, scratch, python)
        try:
            exported = _write(run, name, network, model, samples, task, workspace)
            checks, notes = list(exported.checks), list(exported.notes)
            on_cpu = exported.device.cpu_operators
            notes += _beyond_prediction(run, on_cpu or [])
        except FailedBuildError as error:  # The folder is kept, for its script and its log.
            failure = error
            checks, notes = [FAILED_BUILD], [str(error)]
        if model.decode:
            save_model(model.decode, staging / folder.DECODE)
            notes.append(f"Run {folder.DECODE} in float on the chip's outputs, dequantized.")
        files = folder.files_in(staging)
        result = Export(
            **dict(decided),
            overridden=overridden,
            format=name,
            model_sha256=run.encodings.model_sha256,
            files=files,
            checks=checks,
            notes=notes,
            digests=file_digests(staging, files),
            built_later=[file for file in backend.built_later if file not in files],
            cpu_operators=on_cpu,
        )
        text = result.model_dump_json(indent=1) + "\n"
        (staging / folder.EXPORT).write_text(text, encoding="utf-8")
    if failure:
        raise QuantkitError(f"{failure}\nThe build's script and its whole log are in {out}.")
    return result


def _write(
    run: StoredRun,
    name: str,
    network: Network,
    model: ChipModel,
    samples: CheckedInputs,
    stored: StoredTask,
    workspace: Workspace,
) -> Exported:
    """Write and check the model, and then write the files for the firmware."""
    golden = choose_golden(model, samples.feeds, stored.task)
    reference = golden.reference
    exported = _backend_for(run, name).export(model, reference, workspace)

    is_noise = not samples.names
    sample = None if is_noise else samples.names[golden.first]
    raw = samples.raws[golden.first] if samples.raws else {}
    head = chip_head(stored, network, reference)
    postprocessing = describe_outputs(run, stored, head, is_noise)
    device, out = exported.device, workspace.folder
    contract = write_contract(
        out, run, name, device, model.inputs, reference, postprocessing, sample, raw
    )
    without_c = write_firmware(out, contract, model, reference, raw, head or stored.task)

    checks, notes = list(exported.checks), [*exported.notes, *without_c]
    if golden.hidden:
        notes.insert(0, caveat(golden.hidden))
    if postprocessing and postprocessing.lacks_anchors:
        notes.append("The model does not hold its anchors. Calibrate with --anchors to add them.")
    if is_noise:
        responds = not is_blind(golden.hidden)
        found = "noise" if responds else "noise, which the model treats as an empty input"
        limit = "any that the model responds to"
        checks.append(Check(name="the input", passed=responds, found=found, limit=limit))
        notes.append(
            "The run's samples are gone. To check on those, restore them or calibrate again."
        )
    return Exported(device, checks, notes)


def _beyond_prediction(run: StoredRun, on_cpu: Sequence[str]) -> Iterator[str]:
    predicted = run.report.placement if run.report else None
    if predicted and len(on_cpu) > predicted.cpu_operators:
        others = Counter(on_cpu) - Counter(each.op for each in predicted.on_cpu)
        yield (
            f"The toolchain left {count_text(len(on_cpu), 'operator')} to the CPU, but the run "
            f"predicted {predicted.cpu_operators}. It did not foresee {tally(others.elements())}. "
            "The gate now counts the toolchain's."
        )


def _check_same_model(run: StoredRun, model: ChipModel, feeds: Sequence[Feed]) -> None:
    """The float graph has no digest. With the encodings, it must give the model."""
    written = outputs_of(load_network(run.model_path), feeds)
    if worst_db(written, outputs_of(model.quantized, feeds)) < SAME_DB:
        raise changed_run(run.folder / folder.FLOAT_MODEL, f"or {folder.ENCODINGS} was changed")


def check_fit(run: StoredRun, decided: Decided, allow_unfit: bool) -> list[str]:
    """Refuse a model that must not reach a device. Return the kinds of the waived reasons."""
    refusals = [
        reason
        for reason in decided.reasons
        if reason.decision == "do not ship" or reason.kind == "assumed-preprocessing"
    ]
    if refusals and not allow_unfit:
        causes = " ".join(f"{reason.text} {reason.fix}".strip() for reason in refusals)
        raise QuantkitError(
            f"{run.folder}: {decided.decision}. {causes} To export it all the same, as for a test "
            "on a board, give --allow-unfit."
        )
    return list(dict.fromkeys(reason.kind for reason in refusals))


def _backend_for(run: StoredRun, name: str) -> Backend:
    """Return the backend of a format. Refuse a run that was made for another one.

    An export never patches encodings, because the report would then describe another model.
    """
    if name not in BACKENDS:
        raise QuantkitError(
            f"unknown --format {name!r}.{suggestion(name, BACKENDS)} Give {', '.join(BACKENDS)}."
        )
    target = run.encodings.target
    if name not in target.export_formats:
        matching = [other for other in BUILT_IN if name in load_target(other).export_formats]
        raise QuantkitError(
            f"{run.folder} was made for the target {target.name}, whose arithmetic is not that of "
            f"{name}. Calibrate with --target {' or '.join(matching)}."
        )
    backend: Backend = resolve_entry(BACKENDS[name])
    return backend
