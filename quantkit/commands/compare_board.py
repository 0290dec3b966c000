"""`quantkit compare RUN DUMPS`: judge a board's answer to the golden inputs of an export.

DUMPS may also hold the inputs that the firmware made of the export's raw samples.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from quantkit.arrays import Array, Feed, merged
from quantkit.backends.checks import PartAgreement, Reference, outputs_of
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.deploy.board import (
    CLEAR_LEAD,
    NUMBERED,
    OTHER_ANSWER,
    RAW,
    BoardOutput,
    dump_files,
    find_mistake,
    find_outputs,
    read_output,
)
from quantkit.backends.deploy.golden import (
    EMPTY,
    HiddenMistake,
    caveat,
    hidden_mistakes,
    shapes_of,
)
from quantkit.backends.deploy.input_dumps import BoardInput, input_files, read_inputs
from quantkit.backends.deploy.judging import judged_parts
from quantkit.backends.deploy.postprocessing import stored_task
from quantkit.data.array_files import find_dumps
from quantkit.data.inputs import Input
from quantkit.engine.matching import OutputMatcher
from quantkit.engine.slices import ErrorSums
from quantkit.errors import QuantkitError
from quantkit.files.paths import file_errors
from quantkit.formatting import listed
from quantkit.loading.inputs import describe_inputs
from quantkit.report.decision import run_decision
from quantkit.run.export_file import (
    CONTRACT,
    RAW_FOLDER,
    Contract,
    Export,
    golden_path,
    read_contract,
    read_golden,
    sample_folder,
    to_model,
)
from quantkit.run.folder import EXPORT, changed_files, is_run
from quantkit.run.reading import read_record
from quantkit.run.records.common import Check, Finding
from quantkit.run.records.results import DIVERGENCE_DB, Comparison, TensorGap
from quantkit.run.stored import StoredRun, read_run
from quantkit.run.stored_model import stored_float_model


@file_errors()
def run_and_export(first: Path, dumps: Path, export: Path | None) -> tuple[StoredRun, Path] | None:
    """Return the run and its export, or None if `dumps` is not a board's answer to one."""
    if export is None and first.is_dir() and (first / CONTRACT).is_file():
        first, export = first.resolve().parent, first
        if not is_run(first):
            raise QuantkitError(
                f"{export} is an export outside its run. Give the run first, and this as --export."
            )
    if export:
        if not dumps.is_dir():
            raise QuantkitError(f"{dumps} is not a folder. Give the folder of the board's outputs.")
        return read_run(first), export
    if not (is_run(first) and dumps.is_dir()) or is_run(dumps):
        return None
    run, files = read_run(first), dump_files(dumps)
    folders = [first / name for name in run.encodings.target.export_formats]
    exports = [folder for folder in folders if (folder / CONTRACT).is_file()]
    is_board = any(NUMBERED.fullmatch(f.stem) or f.suffix.lower() in RAW for f in files)
    if exports and files and not is_board:
        is_board = not _has_inner_tensors(run, exports, dumps)
    has_tensors = any(file.suffix in (".npy", ".txt") for file in dumps.rglob("*"))
    if has_tensors and not (exports and is_board):
        return None
    if len(exports) > 1:
        raise QuantkitError(f"{first} has several exports. Give the board's with --export.")
    return (run, (exports or [first])[0]) if exports or is_board else None


def with_verdict(comparison: Comparison, run: StoredRun) -> Comparison:
    """Judge a board's tensors, which were compared with the run's one by one."""
    gaps = comparison.outputs or comparison.tensors
    check = _distance_check(gaps, comparison.min_sqnr_db, "the run's tensors")
    decode, compared = run.encodings.decode, {gap.name for gap in comparison.tensors}
    outputs = [p.name for p in decode.chip_outputs] if decode else stored_float_model(run).outputs
    missing = [name for name in outputs if name not in compared]
    if check.passed and missing:
        raise QuantkitError(
            f"the board's answer cannot be judged: no dump is named after {listed(missing)}. Add "
            "that, or give --dataset to see the figures of the other tensors."
        )
    return comparison.model_copy(update={"checks": [check]})


@file_errors()
def compare_board(run: StoredRun, export: Path, dumps: Path, min_sqnr_db: float) -> Comparison:
    contract = read_contract(export)
    if contract.model_sha256 != run.encodings.model_sha256:
        raise QuantkitError(f"{export} was exported from another run than {run.folder}. Give that.")
    _check_golden_files(export, contract)
    own_inputs = list(read_inputs(export, contract, dumps))
    input_checks = [each.check() for each in own_inputs]
    samples = [i for i in range(contract.golden_count) if sample_folder(dumps, i).is_dir()]
    if dump_files(dumps) == sorted(input_files(contract, dumps).values()) != []:
        samples.remove(0)
    # The outputs for a wrong input say nothing more.
    if not (samples and all(check.passed for check in input_checks)):
        return _judged_inputs(run, export, dumps, own_inputs, min_sqnr_db)

    answers = [_read_answer(export, contract, dumps, sample) for sample in samples]
    network = stored_float_model(run)
    inputs = describe_inputs(network, run.recipe)
    feeds = [_golden_feed(export, contract, inputs, sample) for sample in samples]
    model = ChipModel.of(run, network, inputs, feeds[0])
    if own_inputs and samples[0] == 0:
        feeds[0], answers[0] = _likelier_sample(model, own_inputs, feeds[0], answers[0])
    is_detector = contract.postprocessing and contract.postprocessing.box_format
    task = stored_task(run, network, inputs, feeds[0]).task if is_detector else None
    golden = Reference.of(model, feeds, task)

    expected = [_as_model(model, outputs, [o.expected for o in outputs]) for outputs in answers]
    actual = [_as_model(model, outputs, [o.values for o in outputs]) for outputs in answers]
    gaps = _gaps(model, golden.matcher, answers, expected, actual)
    checks = input_checks + _accuracy_checks(
        judged_parts(golden, expected, actual), gaps, min_sqnr_db
    )
    mistakes = _known_mistakes(answers[0])
    if mistakes:  # They may do no harm on these few inputs.
        name = "outputs with a known mistake"
        checks.append(Check(name=name, passed=False, found=listed(mistakes), limit="none"))
    passed = all(check.passed for check in checks)

    worst = min(gaps, key=lambda gap: gap.worst_db)
    if all(np.array_equal(each.values, each.expected) for outputs in answers for each in outputs):
        detail = "It equals the expected outputs exactly."
    else:
        detail = f"The furthest from the expected is {worst.worst_place}, with {worst.level_text}."
    hidden = hidden_mistakes(model, golden) if passed else []
    if hidden:
        _check_input_was_written(hidden, expected, actual)
        detail += f" {caveat(hidden)}"
    if len(samples) == 1 < contract.golden_count:
        detail += (
            f" One sample is weak evidence. Also save the outputs for golden/1/ to "
            f"golden/{contract.golden_count - 1}/, in folders of the same numbers."
        )
    elif len(samples) == 1:
        detail += " One sample is weak evidence, and this export has no more."
    if own_inputs:
        detail += " The firmware's input is right."
    findings = list(mistakes.values()) or [OTHER_ANSWER]
    return Comparison(
        **dict(run_decision(run.folder, run.recipe, run.report)),
        first=str(export),
        second=str(dumps),
        samples=len(samples),
        min_sqnr_db=min_sqnr_db,
        summary=f"The board's answer is {'right' if passed else 'wrong'}. {detail}",
        parting=None if passed else worst.name,
        findings=[] if passed else findings,
        outputs=gaps,
        tensors=gaps,
        checks=checks,
    )


def _judged_inputs(
    run: StoredRun, export: Path, dumps: Path, inputs: Sequence[BoardInput], min_sqnr_db: float
) -> Comparison:
    if not inputs:
        raise QuantkitError(
            f"{dumps}: has no outputs, and no input that was made of a `raw_file` of {CONTRACT}. "
            "Save one of the two. If an image or a sound has no such file, export again."
        )
    checks = [each.check() for each in inputs]
    wrong = [each for each, check in zip(inputs, checks, strict=True) if not check.passed]
    return Comparison(
        **dict(run_decision(run.folder, run.recipe, run.report)),
        first=str(export),
        second=str(dumps),
        samples=1,
        min_sqnr_db=min_sqnr_db,
        summary=f"The firmware's input is {'wrong' if wrong else 'right'}. No output was judged.",
        parting=wrong[0].port.name if wrong else None,
        findings=[finding for each in wrong for finding in each.mistakes()],
        outputs=[],
        tensors=[],
        checks=checks,
    )


def _likelier_sample(
    model: ChipModel, inputs: Sequence[BoardInput], feed: Feed, answer: list[BoardOutput]
) -> tuple[Feed, list[BoardOutput]]:
    """The outputs beside a firmware's own inputs may be for those, or for the golden ones."""
    own_feed = dict(feed)
    for each in inputs:
        name, port = each.port.model_name, each.port.model_copy(update={"scale": None})
        own_feed[name] = port.to_model(each.values).astype(feed[name].dtype)
    [outputs] = outputs_of(model.quantized, [own_feed])
    if any(outputs[each.port.model_name].shape != each.port.model_shape for each in answer):
        return feed, answer
    own = [replace(o, expected=o.port.to_device(outputs[o.port.model_name])) for o in answer]
    golden_error, own_error = (sum(o.error(o.values) for o in each) for each in (answer, own))
    return (own_feed, own) if own_error < golden_error else (feed, answer)


def _has_inner_tensors(run: StoredRun, exports: Sequence[Path], dumps: Path) -> bool:
    """Return whether a file is named after a tensor that is no input or output of the device."""
    contracts = map(read_contract, exports)
    ports = {port.model_name for each in contracts for port in (*each.inputs, *each.outputs)}
    return bool(find_dumps(dumps, stored_float_model(run).producer).keys() - ports)


def _check_golden_files(export: Path, contract: Contract) -> None:
    if not (export / EXPORT).exists():
        return
    digests = read_record(export / EXPORT, Export).digests
    files = product((*contract.inputs, *contract.outputs), range(contract.golden_count))
    read = {CONTRACT, *(golden_path(Path(), port, sample).as_posix() for port, sample in files)}
    read |= {name for name in digests if name.startswith(RAW_FOLDER)}
    changed = changed_files(export, {name: digests[name] for name in sorted(read & digests.keys())})
    if changed:
        raise QuantkitError(f"{export / changed[0]} was changed after the export. Restore it.")


def _read_answer(export: Path, contract: Contract, dumps: Path, sample: int) -> list[BoardOutput]:
    folder = sample_folder(dumps, sample)
    files = find_outputs(folder, contract.outputs, input_files(contract, folder).values())
    return [
        BoardOutput(port, file.name, read_output(file, port), read_golden(export, port, sample))
        for port, file in zip(contract.outputs, files, strict=True)
    ]


def _golden_feed(export: Path, contract: Contract, inputs: Sequence[Input], sample: int) -> Feed:
    buffers = [read_golden(export, port, sample) for port in contract.inputs]
    golden = to_model(contract.inputs, buffers)
    feed = {}
    for each in inputs:
        # An input that only the decode reads is not on the device. Both sides get ones for it.
        ones = np.ones([size or 1 for size in each.shape or ()])
        feed[each.name] = golden.get(each.name, ones).astype(each.dtype)
    return feed


@np.errstate(all="ignore")  # A wrong answer may hold any value.
def _as_model(model: ChipModel, outputs: Sequence[BoardOutput], buffers: Sequence[Array]) -> Feed:
    tensors = {}
    for output, values in zip(outputs, buffers, strict=True):
        name, real = output.port.model_name, output.port.in_model_layout(output.real(values))
        tensors[name] = real.astype(model.example[name].dtype)
    return tensors


def _gaps(
    model: ChipModel,
    matcher: OutputMatcher,
    answers: Sequence[Sequence[BoardOutput]],
    expected: Sequence[Feed],
    actual: Sequence[Feed],
) -> list[TensorGap]:
    samples = zip(answers, expected, actual, strict=True)
    totals = merged(_error_sums(model, matcher, *sample) for sample in samples)
    gaps = []
    for output in answers[0]:
        node = model.network.producer.get(output.port.model_name)
        loss = dict(totals[output.port.model_name].loss(output.port.name))
        gaps.append(TensorGap(**loss, node=node.name if node else "", op=node.op if node else ""))
    return gaps


def _error_sums(
    model: ChipModel,
    matcher: OutputMatcher,
    outputs: Sequence[BoardOutput],
    expected: Feed,
    actual: Feed,
) -> dict[str, ErrorSums]:
    """Compare each output in the device's layout. The rows of a set are paired first."""
    if not model.decode:  # With a decode, the matcher is for the outputs after it.
        expected, actual = matcher.matched(expected, actual)
    sums = {}
    for output in outputs:
        name = output.port.model_name
        if not model.decode and matcher.row_axis(name) is not None:
            sums[name] = ErrorSums.of(expected[name], actual[name])
        else:
            sums[name] = ErrorSums.of(output.real(output.expected), output.real(output.values))
    return sums


def _accuracy_checks(
    parts: Sequence[PartAgreement], gaps: Sequence[TensorGap], min_sqnr_db: float
) -> list[Check]:
    measured = [part for part in parts if np.isfinite(part.reference_db)]
    checks = [part.as_check("SQNR against float", "the expected answer's") for part in measured]
    # A noisy model's right answer may be under the default limit. So that applies only if float is
    # no measure, as where the shape of an output depends on its values.
    if min_sqnr_db > DIVERGENCE_DB or len(measured) < len(parts):
        checks.append(_distance_check(gaps, min_sqnr_db, "the expected outputs"))
    return checks


def _known_mistakes(outputs: Sequence[BoardOutput]) -> dict[str, Finding]:
    found = {output.port.name: find_mistake(output, outputs) for output in outputs}
    return {name: mistake for name, mistake in found.items() if mistake}


def _check_input_was_written(
    hidden: Sequence[HiddenMistake], expected: Sequence[Feed], actual: Sequence[Feed]
) -> None:
    """Refuse an answer that may be to no input at all."""
    for mistake in hidden:
        is_near = _distance(actual, mistake.outputs) <= CLEAR_LEAD * _distance(actual, expected)
        if mistake.name == EMPTY and is_near:
            raise QuantkitError(
                "the board's answer cannot be judged: an empty input gives about the same. "
                "Calibrate with samples that the model responds to, and export again."
            )


def _distance(actual: Sequence[Feed], other: Sequence[Feed]) -> float:
    """Return the energy of the difference, over all samples and outputs."""
    if list(map(shapes_of, actual)) != list(map(shapes_of, other)):
        return np.inf
    pairs = zip(actual, other, strict=True)
    differences = (a[name].astype(float) - b[name] for a, b in pairs for name in b)
    return sum(float(np.nansum(np.square(each))) for each in differences)


def _distance_check(gaps: Sequence[TensorGap], minimum: float, reference: str) -> Check:
    worst = min(gaps, key=lambda gap: gap.worst_db)
    return Check(
        name=f"SQNR against {reference}",
        passed=worst.worst_db >= minimum,
        found=f"{worst.level_text} in {worst.worst_place}",
        limit=f"{minimum:g} dB or more",
    )
