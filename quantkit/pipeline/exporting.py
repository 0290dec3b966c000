"""From a run folder to the files of a vendor's toolchain."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantkit.arithmetic import Encoding, Encodings, Stored
from quantkit.arrays import Feed
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError, suggestion
from quantkit.exports import folder
from quantkit.exports.job import Export, Job
from quantkit.exports.ncnn import export_ncnn
from quantkit.exports.paddle_lite import export_paddle_lite
from quantkit.exports.rknn import export_rknn
from quantkit.exports.swap import prepare_place, replacing
from quantkit.graph.load import load_network
from quantkit.graph.names import CODES, SCALE, ZERO_POINT
from quantkit.graph.network import Network
from quantkit.graph.shapes import trace
from quantkit.pipeline.opening import describe_inputs
from quantkit.pipeline.sequences import with_states
from quantkit.run import Run
from quantkit.targets.target import BUILT_IN, load_target

FORMATS = {"rknn": export_rknn, "ncnn": export_ncnn, "paddle-lite": export_paddle_lite}
CHECKED_SAMPLES = 8

log = logging.getLogger(__name__)


def export(run: Run, name: str, out: Path, python: Path | None, scratch: Path) -> Export:
    _check_fit(run, name)
    folder.check_export_destination(out)
    prepare_place(out)
    network = load_network(run.folder / folder.FLOAT_MODEL)
    inputs = describe_inputs(network, run.recipe)
    feeds, inputs = _samples(run, network, inputs, scratch)
    network = trace(network, {key: array.shape for key, array in feeds[0].items()})
    if ir := run.encodings.target.max_ir:
        network.header.ir_version = min(network.header.ir_version, ir)
    with replacing(out) as new:
        job = Job(
            run.folder,
            run.encodings.target,
            network,
            _encodings(run),
            inputs,
            feeds,
            python,
            new,
            scratch,
        )
        checks, notes = FORMATS[name](job)
        files = sorted(path.name for path in new.iterdir())
        done = Export(
            format=name,
            model_sha256=run.encodings.model_sha256,
            files=files,
            checks=checks,
            notes=notes,
        )
        (new / folder.EXPORT).write_text(done.model_dump_json(indent=1) + "\n", encoding="utf-8")
        folder.check_export_destination(out)
    return done


def _check_fit(run: Run, name: str) -> None:
    """An export never patches encodings: the report would then describe another model."""
    if name not in FORMATS:
        raise QuantkitError(
            f"unknown --format {name!r}.{suggestion(name, FORMATS)} Give {', '.join(FORMATS)}."
        )
    if (target := run.encodings.target).export != name:
        fitting = [other for other in BUILT_IN if load_target(other).export == name]
        raise QuantkitError(
            f"{run.folder} was made for the target {target.name}, whose arithmetic is not that of "
            f"{name}. Calibrate with --target {' or '.join(fitting)}."
        )
    if folder.model_digest(run.folder) != run.encodings.model_sha256:
        raise QuantkitError(f"{run.model_path} was changed after the run. Calibrate again.")


def _encodings(run: Run) -> Encodings:
    stored, tensors, constants = load_network(run.model_path).constants, {}, {}
    for name, own in run.encodings.tensors.items():
        scale, zero = stored[name + SCALE], stored[name + ZERO_POINT]
        if own.role == "activation":
            tensors[name] = Encoding(float(scale), int(zero), zero.dtype.name)  # type: ignore[arg-type]
        else:
            constants[name] = Stored(stored[name + CODES], scale, zero, own.axis or 0)
    return Encodings(tensors, constants)


def _samples(
    run: Run, network: Network, inputs: Sequence[Input], scratch: Path
) -> tuple[list[Feed], list[Input]]:
    """Some samples of one shape, or else noise; and the inputs, with any mean that was assumed."""
    assumed = {"mean": (0.0,), "std": (255.0,)}
    dataset = run.recipe.eval_dataset or run.recipe.dataset
    if dataset and dataset.exists():
        screen = (lambda feed: None) if run.recipe.skip_bad_samples else None
        feedback = run.recipe.feedback
        fed = [target for target in inputs if target.name not in feedback]
        samples = Indexer(fed, scratch, screen).index(dataset)[:CHECKED_SAMPLES]
        if states := [target for target in inputs if target.name in feedback]:
            samples = with_states(samples, network, states, feedback, scratch)
        images = {part.target.name for part in samples[0].parts if part.is_image}
        inputs = [
            replace(i, options=i.options.model_copy(update=assumed))
            if i.name in images and i.options.mean is None and i.dtype.kind == "f"
            else i
            for i in inputs
        ]
        feeds = [sample.load() for sample in samples if sample.shapes() == samples[0].shapes()]
        return [{n: f[n] for n in network.inputs} for f in feeds], inputs
    log.warning("The run's samples are not at hand, so the export is checked on noise.")
    feed = {}
    for target in inputs:
        if target.shape is None or None in target.shape[1:]:
            raise QuantkitError(f"the size of {target} is not known. Calibrate with --input-shape.")
        noise = np.random.default_rng(0).random([size or 1 for size in target.shape])
        is_image = target.layout and target.options.mean is not None
        feed[target.name] = (target.normalize(np.rint(noise * 255)) if is_image else noise).astype(
            target.dtype
        )
    return [feed], list(inputs)
