"""`quantkit compare`: compare a model with another model, or with a folder of dumped tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantkit.arrays import Array, Feed, detached
from quantkit.backends.tflite import is_our_export, is_tflite
from quantkit.data.array_files import find_dumps, read_dump
from quantkit.data.datasets import Dataset, Datasets, for_evaluation
from quantkit.data.kinds import kinds_for
from quantkit.data.sample import Sample, with_resolved_defaults
from quantkit.engine.matching import OutputMatcher
from quantkit.engine.runner import StateLoop
from quantkit.engine.samples import Samples
from quantkit.engine.workers.launcher import Launcher, Staffing
from quantkit.errors import SAMPLES, QuantkitError, located
from quantkit.graph.choices import as_inputs, choices_before
from quantkit.graph.cut import joined
from quantkit.graph.load import load_network
from quantkit.graph.network import Network
from quantkit.graph.ports import with_ports_of
from quantkit.graph.provenance import with_parts_joined
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace
from quantkit.loading.inputs import describe_inputs, log_what_was_taken, with_ultralytics_options
from quantkit.loading.model import preflight
from quantkit.loading.model_files import InputShapes, model_path, read_model, shown_name
from quantkit.loading.normalization import with_normalization
from quantkit.loading.samples import read_samples
from quantkit.loading.task import make_example
from quantkit.methods.memory import thread_count
from quantkit.recipe import Recipe
from quantkit.report.measure.comparison import (
    PairReader,
    TensorProbe,
    as_uint8,
    comparable_tensors,
    conclude,
    encoding_of,
    float_tensors,
    measure_gaps,
)
from quantkit.run.folder import QUANTIZED_MODEL, is_run, verified_decode
from quantkit.run.records.results import Comparison
from quantkit.run.stored import read_run
from quantkit.tasks.choose import guessed_task
from quantkit.tasks.metadata import ModelMetadata, read_metadata


def compare(
    recipe: Recipe,
    second: Path,
    dataset: Dataset,
    min_sqnr_db: float,
    launcher: Launcher,
    is_stored: bool,
) -> Comparison:
    """Compare the recipe's model, which is the first of the two, with `second`.

    `is_stored` says that the recipe is a finished run's, whose preprocessing must stay as it was.
    """
    first, scratch = model_path(recipe), launcher.scratch
    network = _read_with_decode(first, recipe.input_shape)
    metadata = None if is_stored else read_metadata(network, first)
    recipe, items = _read_samples(network, recipe, metadata, dataset, second.is_dir(), scratch)
    network = preflight(network, items, recipe)
    samples = Samples(items, launcher.start(Staffing(thread_count(network, recipe))))
    samples = samples.in_sequence() if recipe.feedback else samples
    matcher = _matcher(network, recipe, items[0])
    if second.is_dir():
        with located(second):
            read_both = _dump_reader(network, second)
    else:
        read_both = _model_reader(network, second, recipe, samples)
        network = with_parts_joined(network)
    gaps = measure_gaps(network, read_both, samples, matcher)
    if not gaps:
        raise QuantkitError(_nothing_shared(second))
    first_name, second_name = shown_name(first, scratch), shown_name(second, scratch)
    return conclude(network, gaps, first_name, second_name, len(samples), min_sqnr_db)


def _read_with_decode(path: Path, shapes: InputShapes) -> Network:
    """Read a model. If it is the chip's half of a run, continue it with that run's decode."""
    network, folder = read_model(path, shapes), path.parent
    is_of_run = path.name == QUANTIZED_MODEL and is_run(folder)
    decode = read_run(folder).encodings.decode if is_of_run else None
    if decode:
        return joined(network, load_network(verified_decode(folder, decode)[0]))
    return network


def _read_samples(
    network: Network,
    given: Recipe,
    metadata: ModelMetadata | None,
    dataset: Dataset,
    with_dumps: bool,
    scratch: Path,
) -> tuple[Recipe, Sequence[Sample]]:
    """Return the recipe with the options that the model itself shows, and the compared samples.

    Dumps belong to the first sample of the whole list, so it is not sampled for them.
    """
    recipe = with_ultralytics_options(given, metadata or ModelMetadata(), network)
    options = {"holdout": 0}
    if with_dumps and not recipe.feedback:
        options["max_samples"] = SAMPLES.maximum
    inputs = describe_inputs(network, recipe)
    datasets = Datasets(for_evaluation(dataset, kinds_for(inputs)))
    split = read_samples(network, inputs, datasets, recipe.model_copy(update=options), scratch)
    log_what_was_taken(given, recipe)
    recipe, split, _ = with_normalization(recipe, metadata, network, split)
    return recipe, split.listed[:1] if with_dumps else split.listed


def _matcher(network: Network, recipe: Recipe, sample: Sample) -> OutputMatcher:
    """Where the outputs are sets, a detector's are matched by object, as in the report."""
    feed = sample.load()
    matcher = OutputMatcher.of(network, [feed])
    if not matcher.row_sets:
        return matcher
    inputs = with_resolved_defaults(describe_inputs(network, recipe), [sample])
    outputs = detached(Session(network, optimize=False).run(feed))
    metadata = read_metadata(network, model_path(recipe))
    task = guessed_task(make_example(network, inputs, feed, outputs, recipe, metadata))
    return replace(matcher, task=task)


def _model_reader(network: Network, path: Path, recipe: Recipe, samples: Samples) -> PairReader:
    """Read both models' tensors. With feedback, each model runs on its own state.

    For the inner tensors, the second model follows the first one's choices, so that their rows are
    the same. For its outputs, it makes its own.
    """
    shapes = [network.tensors[name].sizes for name in network.inputs]
    other = _read_with_decode(path, {"": shapes[0]} if len(shapes) == 1 and shapes[0] else {})
    if len(other.inputs) != len(network.inputs):
        raise QuantkitError(
            f"{path}: has the inputs {list(other.inputs)}, not {list(network.inputs)}. "
            "Give two versions of the same model."
        )
    models = [(model_path(recipe), network), (path, other)]
    if any(is_tflite(file) for file, _ in models):
        with located(path):
            other = with_ports_of(network, trace(other, {}))
    same_inputs = other.inputs.keys() == network.inputs.keys()
    names = dict(zip(other.inputs, other.inputs if same_inputs else network.inputs, strict=True))
    with located(path):
        in_second = set(comparable_tensors(trace(other, {})))
        shared = [name for name in comparable_tensors(network) if name in in_second]
    if any(is_tflite(file) and is_our_export(model) for file, model in models):
        # The file does not say by which factors its inner tensors were equalized.
        shared = [name for name in shared if name in network.outputs]
    if not shared:
        raise QuantkitError(_nothing_shared(path))
    if missing := [name for name in recipe.feedback.values() if name not in other.outputs]:
        raise QuantkitError(
            f"{path}: has no output {missing[0]!r}, which --feedback needs. "
            "Give the states the same names in both models."
        )
    outputs = [name for name in shared if name in network.outputs]
    own_choices = choices_before(other, other.outputs)
    choices = [n for n in choices_before(network, network.outputs) if n in own_choices]
    first_probe = TensorProbe(network, [*shared, *choices], provider=recipe.provider)
    with located(path):
        second_probe = TensorProbe(other, shared, follows=choices)
        free_probe = TensorProbe(other, outputs) if choices and outputs else None

    def read_second(feed: Feed) -> Feed:
        feed = feed | {name: feed[source] for name, source in names.items()}
        with located(path):
            return second_probe.read(feed) | (free_probe.read(feed) if free_probe else {})

    def with_state(read: Callable[[Feed], Feed]) -> Callable[[Feed], Feed]:
        return StateLoop(read, recipe.feedback, samples).run if recipe.feedback else read

    first, second = with_state(first_probe.read), with_state(read_second)

    def read_both(feed: Feed) -> tuple[Feed, Feed]:
        tensors = first(feed)
        return tensors, second(feed | as_inputs(tensors, choices))

    return read_both


def _dump_reader(network: Network, folder: Path) -> PairReader:
    """Read the model's tensors and the dumps.

    A device runs the equalized graph, so equalization is not undone here.
    """
    files = find_dumps(folder, float_tensors(network))
    if not files:
        raise QuantkitError(
            "holds no .npy or .txt file named after a tensor of the model. Rename the dumps."
        )
    probe = TensorProbe(network, files, undo=False)

    def real_values(name: str, values: Array) -> Array:
        if values.dtype not in (np.uint8, np.int8):
            return values
        encoding = encoding_of(network, name)
        if encoding is None:
            raise QuantkitError(
                f"{files[name]}: holds integers, but the first model has no scale for them. "
                "Give the quantized model first, or dump floats."
            )
        return encoding.dequantize(as_uint8(values))

    def read_both(feed: Feed) -> tuple[Feed, Feed]:
        tensors = probe.read(feed)
        dumps = {n: real_values(n, read_dump(file, tensors[n].shape)) for n, file in files.items()}
        return tensors, dumps

    return read_both


def _nothing_shared(path: Path) -> str:
    return (
        f"{path}: shares no tensor, by name and shape, with the first model. "
        "Give two versions of the same model."
    )
