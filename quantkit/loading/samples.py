"""Read the datasets, and split their samples between calibration and the report."""

import logging
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, Feed
from quantkit.data.array_files import ArrayLayout
from quantkit.data.datasets import Dataset, Datasets, Subset, choose_subsets, for_evaluation
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.data.kinds import Kinds, kinds_for
from quantkit.data.listing import held_apart, in_time_order, split_as_listed
from quantkit.data.loaders import is_loader
from quantkit.data.sample import InputSource, Sample
from quantkit.engine.samples import Samples
from quantkit.engine.workers.threads import Workers
from quantkit.errors import QuantkitError, located, suggestion
from quantkit.files.folders import spill
from quantkit.formatting import progress
from quantkit.graph.network import Network
from quantkit.graph.session import Session
from quantkit.recipe import Preprocessing, Recipe

log = logging.getLogger(__name__)


FEWEST_TO_HOLD_OUT = 40
MOST_HELD_OUT = 64
# A split dataset or a loader was made for training, and may be huge. A list is the user's choice.
TRAIN_SAMPLES, VAL_SAMPLES = 256, 1000


@dataclass(frozen=True)
class DataSplit:
    """The calibration samples and the report's samples."""

    calibration: Samples
    report: Samples
    source: Literal["held-out", "eval-dataset", "calibration"]
    listed: Sequence[Sample]  # all that is used of the list of the report's samples
    dataset: Sequence[Sample]  # all that is used of the list of the calibration samples
    skipped: Sequence[str] = ()
    report_path: Path | None = None  # the list or folder of the report's samples
    report_skipped: int = 0
    # `SampleCounts` explains these.
    calibration_available: int | None = None
    report_available: int | None = None
    subset: str | None = None

    def run_on(self, workers: Workers, provider: str, block_size: int) -> Self:
        """Return a copy whose samples run on these workers and this provider."""
        settings: dict[str, Any] = {"workers": workers, "provider": provider}
        return replace(
            self,
            calibration=replace(self.calibration, block_size=block_size, **settings),
            report=replace(self.report, **settings),
        )

    def fed_to(self, inputs: Sequence[Input]) -> Self:
        """Return the same samples, whose images get the preprocessing of these inputs."""
        by_name = {each.name: each for each in inputs}

        def fed(part: InputSource) -> InputSource:
            if not part.is_image:
                return part
            return replace(part, model_input=by_name[part.model_input.name])

        def changed(samples: Sequence[Sample]) -> list[Sample]:
            return [replace(sample, parts=[*map(fed, sample.parts)]) for sample in samples]

        return replace(
            self,
            calibration=replace(self.calibration, items=changed(self.calibration.items)),
            report=replace(self.report, items=changed(self.report.items)),
            listed=changed(self.listed),
            dataset=changed(self.dataset),
        )


def read_samples(
    network: Network, inputs: Sequence[Input], datasets: Datasets, recipe: Recipe, scratch: Path
) -> DataSplit:
    """Index the calibration and the evaluation dataset, and hold samples out for the report."""
    feedback = recipe.feedback
    check_feedback(network, feedback)
    states = [each for each in inputs if each.name in feedback]
    others = [each for each in inputs if each.name not in feedback]
    indexer = Indexer(others, scratch, _screen(network, recipe), in_sequence=bool(states))

    def read(dataset: Dataset, limit: int | None, labels: Sequence[Any] | None) -> _Listed:
        skipped_before = len(indexer.skipped)
        samples = indexer.index(dataset, limit)
        size = samples[0].list_size - (len(indexer.skipped) - skipped_before)
        if labels is not None and not recipe.no_report:
            samples = indexer.with_labels(samples, labels)
        if states:
            samples = with_states(samples, network, states, feedback, scratch)
        return _Listed(samples, size)

    datasets = _with_roles(datasets, recipe, kinds_for(others))
    dataset, evaluation = datasets.calibration, datasets.evaluation
    _check_limits(recipe)
    limit = recipe.max_samples or _default_limit(dataset, TRAIN_SAMPLES, recipe)
    holds_out = evaluation is None and not recipe.no_report
    count = recipe.holdout if holds_out else recipe.holdout or 0
    # Which clips are held out depends on those read, so a stated count reads the default's.
    most_held_out = 0 if count == 0 else max(count or 0, MOST_HELD_OUT)
    labels = datasets.labels if evaluation is None else None
    listed = read(dataset, limit + most_held_out if limit else None, labels)
    split = _held_out(listed, count, limit, in_sequence=bool(states))
    split = replace(split, skipped=indexer.skipped, report_path=_path_of(dataset))
    _log_sampling(split.calibration, split.calibration_available, dataset, "--max-samples")
    if evaluation is None:
        return split

    listed = read(evaluation, evaluation_limit(evaluation, recipe), datasets.labels)
    split = replace(
        split,
        report=Samples(listed.samples),
        source="eval-dataset",
        listed=listed.samples,
        report_path=_path_of(evaluation),
        report_available=listed.size if listed.size > len(listed.samples) else None,
        report_skipped=listed.samples[0].list_size - listed.size,
        subset=evaluation.name if isinstance(evaluation, Subset) else None,
    )
    _log_sampling(split.report, split.report_available, evaluation, "--max-eval-samples")
    return split


def evaluation_limit(dataset: Dataset | None, recipe: Recipe) -> int | None:
    """Return the most samples to evaluate on."""
    return recipe.max_eval_samples or _default_limit(dataset, VAL_SAMPLES, recipe)


def held_out_count(wanted: int | None, size: int, taken: int, most: int = MOST_HELD_OUT) -> int:
    """Return how many to hold out of a list of this `size`, of which `taken` samples were read."""
    by_default = min(size // 8, most) if size >= FEWEST_TO_HOLD_OUT else 0
    count = by_default if wanted is None else wanted
    if count >= taken:
        raise QuantkitError(
            f"--holdout {count} leaves none of {taken} samples to calibrate on. Lower it."
        )
    return count


def check_feedback(network: Network, feedback: Mapping[str, str]) -> None:
    """Check that --feedback names real inputs and outputs, and leaves an input for the samples."""
    for name, output in feedback.items():
        _check_name(name, network.inputs, "input")
        _check_name(output, network.outputs, "output")
    if feedback and feedback.keys() == network.inputs.keys():
        raise QuantkitError("--feedback leaves no input for the samples. Name only the states.")


def with_states(
    samples: Sequence[Sample],
    network: Network,
    states: Sequence[Input],
    feedback: Mapping[str, str],
    scratch: Path,
) -> list[Sample]:
    """Run the float model along the sequences, and add its state to each sample.

    A recording, a video or an array with several rows is one sequence. If there is none, the whole
    list is one.
    """
    session, by_file = Session(network), any(each.row or each.origin for each in samples)
    steps = samples if by_file else in_time_order(samples)
    zeros = {
        state_input.name: np.zeros(
            [size or 1 for size in state_input.shape or ()], state_input.dtype
        )
        for state_input in states
    }
    folder = Path(tempfile.mkdtemp(prefix="states-", dir=scratch))
    result: list[Sample] = []
    for sample in progress(steps, "Running the sequences", len(samples), "step"):
        step = sample.row if by_file else len(result)
        if not step or not result:
            state = zeros
        parts = [
            _stored_state(each, state[each.name], folder / f"{len(result)}-{i}.npy")
            for i, each in enumerate(states)
        ]
        feed = sample.load() | state
        with located(sample.name):
            outputs = session.run(feed)
        state = {name: outputs[output] for name, output in feedback.items()}
        result.append(replace(sample, parts=[*sample.parts, *parts], step=step))
    return result


def split_sequences(samples: Samples, count: int) -> tuple[Samples, Samples]:
    """Return about `count` held-out steps in whole sequences, and the remaining steps.

    If there is only one sequence, its end is held out.
    """
    starts = [index for index, sample in enumerate(samples.items) if not sample.step]
    first = len(samples) - count
    if len(starts) > 1 and count:
        first = min(starts[1:], key=lambda start: abs(start - first))
    first_step = samples.items[first].step if count else 0
    held_out = [replace(s, step=s.step - first_step) for s in samples.items[first:]]
    return replace(samples, items=held_out), samples.first(first)


@dataclass(frozen=True)
class _Listed:
    """The samples that were read from one dataset."""

    samples: Sequence[Sample]
    size: int  # of the whole dataset, without its bad samples


def _default_limit(dataset: Dataset | None, limit: int, recipe: Recipe) -> int | None:
    is_for_training = isinstance(dataset, Subset) or is_loader(dataset)
    return limit if is_for_training and not recipe.feedback else None


def _check_limits(recipe: Recipe) -> None:
    if recipe.feedback and (recipe.max_samples or recipe.max_eval_samples):
        raise QuantkitError(
            "--max-samples and --max-eval-samples would break the sequences of --feedback. "
            "Give fewer sequences instead."
        )


def _screen(network: Network, recipe: Recipe) -> Callable[[Feed], object] | None:
    """Return the function that fails for a sample which --skip-bad-samples leaves out."""
    if not recipe.skip_bad_samples:
        return None
    if recipe.feedback:  # Without its state, a step can only be loaded.
        return lambda feed: None
    with located(recipe.model):
        return Session(network).run


def _with_roles(datasets: Datasets, recipe: Recipe, kinds: Kinds) -> Datasets:
    """Return what calibrates and what evaluates. `val` does, unless the user chose otherwise."""
    with_val = datasets.evaluation is None and not recipe.no_report and not recipe.holdout
    calibration, val = choose_subsets(datasets.calibration, with_val, kinds)
    if datasets.evaluation is None or recipe.no_report:
        return Datasets(calibration, val, datasets.labels)
    return Datasets(calibration, for_evaluation(datasets.evaluation, kinds), datasets.labels)


def _held_out(
    listed: _Listed, count: int | None, limit: int | None, in_sequence: bool
) -> DataSplit:
    """Take `count` samples for the report, and up to `limit` of the rest for calibration."""
    samples, size, available = listed.samples, listed.size, None
    count = held_out_count(count, size, len(samples), size if in_sequence else MOST_HELD_OUT)
    if limit is None or size <= limit + count:
        whole = Samples(samples)
        report, calibration = (
            split_sequences(whole, count) if in_sequence else whole.hold_out(count)
        )
    else:
        has_neighbours = any(sample.origin for sample in samples)
        picked, others = (held_apart if has_neighbours else split_as_listed)(samples, count)
        report, calibration = Samples(picked), Samples(split_as_listed(others, limit)[0])
        available = size - count
    positions = {sample.position for sample in (*report.items, *calibration.items)}
    used = [sample for sample in samples if sample.position in positions]
    return DataSplit(
        calibration,
        report or calibration,
        "held-out" if report else "calibration",
        listed=used,
        dataset=used,
        calibration_available=available,
    )


def _log_sampling(taken: Samples, available: int | None, dataset: Dataset, option: str) -> None:
    if available:
        origin = f" of {dataset.name}" if isinstance(dataset, Subset) else ""
        message = "%d of the %d samples%s are taken, with a fixed seed; %s sets how many"
        log.info(message, len(taken), available, origin, option)


def _path_of(dataset: Dataset) -> Path | None:
    path = dataset.folder if isinstance(dataset, Subset) else dataset
    return path if isinstance(path, Path) else None


def _check_name(given: str, known: Collection[str], side: str) -> None:
    if given not in known:
        hint = suggestion(given, known) or f" Give INPUT=OUTPUT; its {side}s are {list(known)}."
        raise QuantkitError(f"--feedback: the model has no {side} {given!r}.{hint}")


def _stored_state(state_input: Input, values: Array, file: Path) -> InputSource:
    spill(file, values)
    layout = ArrayLayout((1, *values.shape), tuple(range(values.ndim)))
    raw_input = replace(state_input, options=Preprocessing())
    return InputSource(raw_input, str(file), array_layout=layout, is_state=True)
