"""Open the user's model, and check it against its samples before any slow work."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantkit.arrays import detached
from quantkit.data.datasets import (
    Datasets,
)
from quantkit.data.inputs import Input
from quantkit.data.sample import Sample
from quantkit.engine.runner import block_size
from quantkit.engine.samples import Samples
from quantkit.engine.workers.launcher import Launcher
from quantkit.errors import QuantkitError, located
from quantkit.files.paths import files_digest
from quantkit.graph.cut import cut
from quantkit.graph.equivalence import EquivalenceCheck, compared_tensors
from quantkit.graph.load import is_quantized, with_positive_resize_axes
from quantkit.graph.network import Network, declared_shape
from quantkit.graph.session import Session, find_provider
from quantkit.graph.shapes import trace
from quantkit.loading.inputs import (
    describe_inputs,
    log_what_was_taken,
    with_page_order,
    with_ultralytics_options,
)
from quantkit.loading.model_files import model_path, read_model, source_files
from quantkit.loading.normalization import PreprocessingSources, with_normalization
from quantkit.loading.samples import DataSplit, read_samples
from quantkit.loading.trained_model import with_needed_clips
from quantkit.methods.memory import staffing
from quantkit.quant.lifting import lift, with_float_outputs
from quantkit.quant.trained import TrainedScales
from quantkit.recipe import Recipe
from quantkit.targets.target import Target
from quantkit.tasks.metadata import ModelMetadata, read_metadata

REFERENCE_SAMPLES = 2


@dataclass(frozen=True)
class UserModel:
    """The model as the user gave it, and how it is fed."""

    path: Path
    file_digests: Mapping[str, str]  # of its files when it was read; empty without a report
    network: Network  # in float, and traced at the shapes of the largest calibration sample
    inputs: Sequence[Input]
    metadata: ModelMetadata
    preprocessing: PreprocessingSources
    reference: EquivalenceCheck  # its results on a few samples, which every rewrite must keep
    given: Network  # what the report compares with: `network`, or the quantized model behind it
    trained: TrainedScales


def load_with_samples(
    recipe: Recipe,
    target: Target,
    datasets: Datasets,
    launcher: Launcher,
    is_stored: bool = False,
    only_observes: bool = False,
) -> tuple[Recipe, UserModel, DataSplit]:
    """Return the recipe with the options that the model itself shows, the model and its samples.

    `is_stored` says that the recipe is a finished run's, whose preprocessing must stay as it was.
    """
    find_provider(recipe.provider)
    path, network = model_path(recipe), open_model(recipe)
    quantized, lifted = None, None
    if is_quantized(network):
        with located(path):
            quantized = with_float_outputs(network)
            lifted = lift(quantized)
        network = lifted.network
    given, metadata = recipe, read_metadata(network, path)
    defaults = ModelMetadata() if is_stored else metadata
    recipe = with_ultralytics_options(recipe, defaults, network)
    samples = read_samples(
        network, describe_inputs(network, recipe), datasets, recipe, launcher.scratch
    )
    recipe = with_page_order(recipe, samples.calibration.items[0])
    log_what_was_taken(given, recipe if defaults.task else given, defaults)

    all_samples = [*samples.calibration.items, *samples.report.items]
    largest = preflight(network, all_samples, recipe, target.static_shapes)
    # The budgets of the method follow from the shapes, so the report's samples must not set them.
    is_static = all(None not in (declared_shape(x) or [None]) for x in network.inputs.values())
    network = largest if is_static else preflight(network, samples.calibration.items, recipe)
    recipe, samples, preprocessing = with_normalization(
        recipe, None if is_stored else metadata, network, samples
    )
    inputs = describe_inputs(network, recipe)
    workers = launcher.start(staffing(largest, path, all_samples, recipe, target, only_observes))
    samples = samples.run_on(
        workers, recipe.provider, block_size(network, len(samples.calibration))
    )
    trained = TrainedScales()
    if lifted:
        network, trained = with_needed_clips(replace(lifted, network=network), samples.calibration)
    digests = {} if recipe.no_report or only_observes or is_stored else _file_digests(path)
    reference = _reference(network, path, samples.calibration)
    original = quantized if quantized and trained else network
    model = UserModel(
        path, digests, network, inputs, metadata, preprocessing, reference, original, trained
    )
    return recipe, model, samples


def open_model(recipe: Recipe, needs_weights: bool = True) -> Network:
    network = read_model(model_path(recipe), recipe.input_shape, needs_weights, recipe.outputs)
    if not recipe.outputs:
        return network
    from quantkit.tasks.detection.heads.yolov5 import with_anchors  # It is slow to import.

    with located(recipe.model):
        part = cut(network, recipe.outputs)
    return with_anchors(network, part) if needs_weights else part


def preflight(
    network: Network, samples: Sequence[Sample], recipe: Recipe, static: bool = False
) -> Network:
    """Trace the smallest and the largest sample. The result has the shapes of the largest."""
    if any(part.function for part in samples[0].parts):
        samples = samples[:1]  # Only running the user's function shows a sample's shape.
    shapes = {tuple(sample.shapes().items()): sample for sample in samples}
    ordered = sorted(shapes, key=lambda feed: sum(math.prod(shape) for _, shape in feed))
    if (static or recipe.static_shapes) and len(ordered) > 1:
        raise QuantkitError(
            f"{'the target' if static else '--static-shapes'} needs samples of one shape, but "
            f"{shapes[ordered[0]].name} and {shapes[ordered[-1]].name} differ. Resize them."
        )
    for feed in dict.fromkeys((ordered[0], ordered[-1])):
        with located(shapes[feed].name if len(ordered) > 1 else recipe.model):
            traced = trace(network, dict(feed), recipe.max_memory)
    return with_positive_resize_axes(traced)


def _reference(network: Network, path: Path, samples: Samples) -> EquivalenceCheck:
    with located(path):
        session = Session(network.with_outputs(compared_tensors(network)), optimize=False)
    few, _ = samples.split(REFERENCE_SAMPLES)
    here = few.in_sequence()  # The workers may still be starting.
    pairs = list(here.map(lambda feed: (feed, detached(session.run(feed))), "Checking"))
    return EquivalenceCheck([feed for feed, _ in pairs], [results for _, results in pairs])


def _file_digests(model: Path) -> dict[str, str]:
    return {
        Path(os.path.relpath(file, model.parent)).as_posix(): files_digest([file])
        for file in source_files(model)
    }
