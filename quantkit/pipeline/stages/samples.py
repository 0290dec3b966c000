"""Split the samples between calibration and the report, and check their shapes in advance."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Self

from quantkit.data.index import Dataset, Indexer
from quantkit.data.inputs import Input
from quantkit.data.sample import Sample
from quantkit.data.samples import Samples
from quantkit.data.warnings import preprocessing_warnings
from quantkit.errors import QuantkitError, located
from quantkit.graph.network import Network
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace
from quantkit.pipeline.stages.sequences import check_feedback, split_sequences, with_states
from quantkit.recipe import Recipe
from quantkit.utils.parallel import Executor

FEWEST_TO_HOLD_OUT = 40
MOST_HELD_OUT = 64
# Copies of one sample's tensors at worst: float, quantized, gradients, and allocator overhead.
TENSOR_COPIES = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSplit:
    """The calibration samples and the report's samples."""

    calibration: Samples
    report: Samples
    source: Literal["held-out", "eval-dataset", "calibration"]
    listed: Sequence[Sample]  # the whole list from which the report's samples come
    dataset: Sequence[Sample]  # the whole list from which the calibration samples come
    skipped: Sequence[str] = ()

    def run_on(self, threads: int, cluster: Executor | None, provider: str) -> Self:
        """Return a copy whose samples run on these threads, this cluster and this provider."""
        settings: dict[str, Any] = {"threads": threads, "cluster": cluster, "provider": provider}
        return replace(
            self,
            calibration=replace(self.calibration, **settings),
            report=replace(self.report, **settings),
        )


def read_samples(
    network: Network,
    inputs: Sequence[Input],
    datasets: tuple[Dataset, Dataset | None],
    recipe: Recipe,
    scratch: Path,
) -> DataSplit:
    """Index the calibration and the evaluation dataset, and hold samples out for the report."""
    check_feedback(network, feedback := recipe.feedback)
    with located(recipe.model):
        session = Session(network) if recipe.skip_bad_samples and not feedback else None
    screen = (session.run if session else len) if recipe.skip_bad_samples else None
    indexer = Indexer(
        [model_input for model_input in inputs if model_input.name not in feedback], scratch, screen
    )
    states = [model_input for model_input in inputs if model_input.name in feedback]

    def read(dataset: Dataset) -> Samples:
        items = indexer.index(dataset)
        return Samples(with_states(items, network, states, feedback, scratch) if states else items)

    samples, eval_dataset, count = read(datasets[0]), datasets[1], recipe.holdout
    if count is None:
        holds_out = (
            len(samples) >= FEWEST_TO_HOLD_OUT and eval_dataset is None and not recipe.no_report
        )
        count = (
            min(len(samples) // 8, len(samples) if states else MOST_HELD_OUT) if holds_out else 0
        )
    if count >= len(samples):
        raise QuantkitError(
            f"--holdout {count} leaves none of {len(samples)} samples to calibrate on. Lower it."
        )
    held_out, calibration = split_sequences(samples, count) if states else samples.split(count)
    if eval_dataset is not None and not recipe.no_report:
        listed = read(eval_dataset)
        return DataSplit(
            calibration, listed, "eval-dataset", listed.items, samples.items, indexer.skipped
        )
    if count:
        return DataSplit(
            calibration, held_out, "held-out", samples.items, samples.items, indexer.skipped
        )
    return DataSplit(
        calibration, calibration, "calibration", samples.items, samples.items, indexer.skipped
    )


def warn_of_preprocessing(sample: Sample) -> list[str]:
    """Log the warnings about one sample's preprocessing, and return them for the report."""
    sample.load()  # If no sample can be read, the message names the first.
    for warning in (warnings := list(preprocessing_warnings(sample))):
        log.warning("%s", warning)
    return warnings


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
    return traced


def thread_count(traced: Network, recipe: Recipe) -> int:
    """Return the requested number of threads, limited so that all their tensors fit in memory."""
    bytes_per_thread = TENSOR_COPIES * sum(traced.tensors[name].nbytes for name in traced.live)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(recipe.threads or cores or 1, recipe.max_memory // max(bytes_per_thread, 1)), 1)
