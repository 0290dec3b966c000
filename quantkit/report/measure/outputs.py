"""One pass over the report's samples measures each output, the task metric and each sample.

It also measures how much of an output differs between samples, and whether quantization keeps that.
Landmarks lie around a mean face, and a regression around its offset. Such an output has a high SQNR
even if the quantized model gives the same answer for every sample.
"""

import base64
import heapq
import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, Difference, Feed, mean_db, subsample
from quantkit.data.sample import Sample
from quantkit.engine.runner import runner
from quantkit.engine.samples import Samples
from quantkit.engine.slices import ErrorSums
from quantkit.graph.network import Network, Node, outputs_of
from quantkit.graph.queries import is_elementwise, only_moves
from quantkit.quant.encoding import Encoding, Encodings
from quantkit.run.records.report import OutputLoss, SampleLoss, SampleScore, TimeSlice
from quantkit.tasks.results import Answer, TaskLoss
from quantkit.tasks.scoring import Scoring

if TYPE_CHECKING:  # Workers import this module, and need no reader of models.
    from quantkit.loading.task import Judging

WORST_SAMPLES = 4
MOST_TIME_SLICES = 50
SCORE_THRESHOLD = 0.5  # the usual one

SUBSAMPLE = 8192
FEWEST_DIFFERENCES = 3  # between samples, counted over all values, to estimate a variance
FEW_VALUES = 16
FLOAT_NOISE = 1e-10  # a smaller share of the energy is only the rounding error of float32


@dataclass(frozen=True)
class Measured:
    """The parts of the report that come from running both models on the report's samples."""

    outputs: list[OutputLoss]
    task: TaskLoss | None
    worst_samples: list[SampleLoss]
    sample_scores: list[SampleScore]
    over_time: list[TimeSlice]


@dataclass(frozen=True)
class OutputSummary:
    """What `Variation` needs of one sample's output."""

    shape: tuple[int, ...]
    subsample: Array  # of the float output
    checksum: int  # of the quantized output
    float_checksum: int
    float_values: frozenset[float]  # each set is cut off at FEW_VALUES
    quantized_values: frozenset[float]

    @classmethod
    def of(cls, expected: Array, actual: Array) -> Self:
        some = np.nan_to_num(subsample(expected, SUBSAMPLE).astype(float), posinf=0, neginf=0)
        checksums = _checksum(actual), _checksum(expected)
        return cls(expected.shape, some, *checksums, _values(expected), _values(actual))


@dataclass
class Variation:
    """The running sums over the samples, for one output."""

    first: OutputSummary
    count: int = 0
    has_one_shape: bool = True
    is_always_equal: bool = True  # in the quantized model
    is_always_equal_in_float: bool = True
    # Of the differences from the first sample, which keeps a large mean from costing precision.
    sums: Array | float = 0
    squares: float = 0
    float_values: set[float] = field(default_factory=set)
    quantized_values: set[float] = field(default_factory=set)

    def add(self, summary: OutputSummary) -> None:
        self.count += 1
        self.has_one_shape &= summary.shape == self.first.shape
        self.is_always_equal &= summary.checksum == self.first.checksum
        self.is_always_equal_in_float &= summary.float_checksum == self.first.float_checksum
        if self.has_one_shape:
            differences = summary.subsample - self.first.subsample
            self.sums += differences
            self.squares += float(differences @ differences)
        if len(self.float_values) < FEW_VALUES:
            self.float_values |= summary.float_values
        if len(self.quantized_values) < FEW_VALUES:
            self.quantized_values |= summary.quantized_values

    @property
    def varying_share(self) -> float | None:
        """The float output's variance between samples, as a fraction of its energy."""
        differences = (self.count - 1) * self.first.subsample.size
        if differences < FEWEST_DIFFERENCES or not self.has_one_shape:
            return None
        mean = self.sums / self.count
        variance = (self.squares - self.count * np.square(mean).sum()) / (self.count - 1)
        energy = variance + np.square(self.first.subsample + mean).sum()
        return float(variance / energy) if variance > FLOAT_NOISE * energy else None

    def varying_db(self, sqnr_db: float) -> float | None:
        """Return the SQNR for which only the variance between samples counts as signal."""
        return None if self.varying_share is None else sqnr_db + 10 * math.log10(self.varying_share)

    @property
    def is_constant(self) -> bool:
        """Whether all samples get the same answer, unlike in float."""
        return self.is_always_equal and self.varying_share is not None

    @property
    def never_varied(self) -> bool:
        """Whether the float model gave one answer only. A single sample counts if it is flat."""
        return self.is_always_equal_in_float and (self.count > 1 or len(self.float_values) <= 1)

    @property
    def levels(self) -> int | None:
        """The number of different values, if there are only a few and float has many."""
        is_few = len(self.quantized_values) < FEW_VALUES <= len(self.float_values)
        return len(self.quantized_values) if is_few else None


def measure_outputs(
    original: Network,
    samples: Samples,
    feedback: Mapping[str, str],
    judging: "Judging",
    quantized: Network,
    ports: Mapping[str, Encoding],
    with_task: bool = True,
) -> Measured:
    """Run a QDQ graph beside the float model. `ports` has the encodings of its outputs."""
    digests = samples.digests
    samples = samples.in_sequence() if feedback else samples
    float_runner = runner(original, feedback, samples, is_float=True)
    quantized_runner = runner(quantized, feedback, samples)
    # `compare` is sent to the workers, so it must not hold the labels.
    matcher, task = judging.matcher, judging.task if with_task else None
    scoring = Scoring(task, judging.labels) if task else None

    def compare(feed: Feed) -> _SampleResult:
        expected, actual = float_runner.run(feed), quantized_runner.run(feed)
        outputs = {
            name: _OutputResult.of(sums, expected[name], actual[name], ports.get(name))
            for name, sums in matcher.sums(expected, actual).items()
        }
        answers = [task.predict(expected), task.predict(actual)] if task else []
        return _SampleResult(outputs, answers)

    totals: dict[str, _OutputTotal] = {}
    by_step = _ErrorByStep(max(sample.step for sample in samples.items))
    worst: list[_Ranked] = []
    scores = []
    for index, result in enumerate(samples.map(compare, "Measuring")):
        sample = samples.items[index]
        for name, output in result.outputs.items():
            totals.setdefault(name, _OutputTotal(Variation(output.summary))).add(output)
            by_step.add(name, sample.step, output.sums.whole)
        values = scoring.add(sample, *result.answers) if scoring else {}
        sqnr = mean_db(output.sums.whole.sqnr_db for output in result.outputs.values())
        scores.append(SampleScore(name=sample.short_name, sqnr_db=sqnr, **values))
        worst = heapq.nsmallest(WORST_SAMPLES, [*worst, _Ranked(sqnr, index, result.answers)])
    are_objects = bool(matcher.task and matcher.task.lists_objects)
    return Measured(
        [total.loss(n, ports.get(n), are_objects) for n, total in totals.items()],
        scoring.result(digests) if scoring else None,
        [_sample_loss(samples.items[each.index], each, scoring) for each in worst],
        scores,
        by_step.time_slices(),
    )


def output_encodings(network: Network, encodings: Encodings) -> dict[str, Encoding]:
    sources = {name: network.before_cast(name) for name in network.outputs}
    tensors = encodings.tensors
    return {name: tensors[source] for name, source in sources.items() if source in tensors}


def with_silence_marked(
    outputs: Sequence[OutputLoss],
    network: Network,
    encodings: Encodings,
    task: TaskLoss | None,
) -> list[OutputLoss]:
    """Set `never_fires`, and keep `never_varied` only where quantization could do harm."""
    quantized = network.live.intersection(encodings.tensors)
    # Priors and sizes do not depend on a quantized tensor.
    exposed = quantized | outputs_of(network.downstream(quantized))
    is_detector = bool(task and task.is_detection)
    mute = _mute_outputs(outputs, network, encodings, task)
    has_varied = not all(out.never_varied for out in outputs)

    def matters(output: OutputLoss) -> bool:
        tensor = network.tensors[output.name]
        if 0 in (tensor.shape or ()):  # It is empty for any input.
            return False
        dtype = tensor.dtype
        is_count = dtype is not None and dtype.kind in "iu" and not output.id_count
        return output.name in exposed and not (has_varied and (is_count or is_detector))

    def marked(output: OutputLoss) -> OutputLoss:
        never_varied, never_fires = output.never_varied and matters(output), output.name in mute
        return output.model_copy(update={"never_varied": never_varied, "never_fires": never_fires})

    return [marked(output) for output in outputs]


@dataclass(frozen=True)
class _OutputResult:
    """One output on one sample."""

    sums: ErrorSums
    summary: OutputSummary
    clipped: int
    non_finite: int

    @classmethod
    def of(cls, sums: ErrorSums, expected: Array, actual: Array, encoding: Encoding | None) -> Self:
        return cls(
            sums,
            OutputSummary.of(expected, actual),
            encoding.clipped(expected) if encoding else 0,
            _non_finite(expected, actual),
        )


@dataclass
class _OutputTotal:
    """One output on all samples so far."""

    variation: Variation
    sums: ErrorSums = field(default_factory=ErrorSums)
    clipped: int = 0
    non_finite: int = 0

    def add(self, result: _OutputResult) -> None:
        self.variation.add(result.summary)
        self.sums += result.sums
        self.clipped += result.clipped
        self.non_finite += result.non_finite

    def loss(self, name: str, encoding: Encoding | None, are_objects: bool) -> OutputLoss:
        """Sorted scores look alike in all samples, so their variation says nothing of objects."""
        count, are_ids = max(self.sums.whole.count, 1), self.sums.whole.of_ids
        varying_db = self.variation.varying_db(self.sums.whole.sqnr_db)
        return OutputLoss(
            **dict(self.sums.loss(name)),
            clipped_share=self.clipped / count,
            scale=encoding.scale if encoding else None,
            zero_point=encoding.zero_point if encoding else None,
            non_finite_share=self.non_finite / count,
            varying_db=None if are_ids or are_objects else varying_db,
            is_constant=self.variation.is_constant,
            never_varied=self.variation.never_varied,
            levels=None if are_ids else self.variation.levels,
        )


def _non_finite(expected: Array, actual: Array) -> int:
    """Count the values that are not finite, except for a mask that the float model has too."""
    wrong = ~np.isfinite(actual)
    if wrong.any() and expected.shape == actual.shape:
        wrong &= ~(np.isneginf(expected) & np.isneginf(actual))
    return int(wrong.sum())


@dataclass(frozen=True)
class _SampleResult:
    outputs: dict[str, _OutputResult]
    answers: list[Any]  # the task's predictions for the float and the quantized model


@dataclass(frozen=True, order=True)
class _Ranked:
    """One sample, in the order from the worst to the best."""

    sqnr_db: float
    index: int
    answers: list[Any]


def _sample_loss(sample: Sample, ranked: _Ranked, scoring: Scoring | None) -> SampleLoss:
    shown = [Answer(), Answer()]
    if scoring:
        shown = [scoring.task.show(answer, sample.placement()) for answer in ranked.answers]
    picture = sample.thumbnail()
    return SampleLoss(
        name=sample.short_name,
        sqnr_db=ranked.sqnr_db,
        thumbnail=base64.b64encode(picture).decode() if picture else None,
        float_answer=shown[0],
        quantized_answer=shown[1],
        true_answer=scoring.true_answer(sample) if scoring else None,
    )


class _ErrorByStep:
    """Each output's error in spans of steps of a streaming model's sequences."""

    def __init__(self, last_step: int) -> None:
        self._last_step, self._span = last_step, 1 + last_step // MOST_TIME_SLICES
        self._errors: dict[tuple[str, int], Difference] = defaultdict(Difference)

    def add(self, output: str, step: int, error: Difference) -> None:
        self._errors[output, step - step % self._span] += error

    def time_slices(self) -> list[TimeSlice]:
        if not self._last_step:
            return []
        return [
            TimeSlice(
                output=output,
                first_step=first,
                last_step=min(first + self._span - 1, self._last_step),
                sqnr_db=error.sqnr_db,
            )
            for (output, first), error in sorted(self._errors.items())
        ]


def _mute_outputs(
    outputs: Sequence[OutputLoss], network: Network, encodings: Encodings, task: TaskLoss | None
) -> set[str]:
    """Return the outputs that hold scores, none of which can pass the threshold."""
    if task and task.name == "restoration":  # That Sigmoid makes pixels.
        return set()
    can_fire = {}
    for output in outputs:
        if sigmoids := _final_sigmoids(network, output.name):
            can_fire[output.name] = any(_can_fire(node, encodings) for node in sigmoids)
    # A detector has scores for each size of object, and the samples need not have every size.
    if task and task.is_detection and any(can_fire.values()):
        return set()
    return {name for name in can_fire if not can_fire[name]}


def _final_sigmoids(network: Network, output: str) -> list[Node]:
    """Return the Sigmoids whose results reach the output, at most picked or scaled on the way."""
    reaching, sigmoids = {output}, []
    for node in reversed(network.nodes):
        if reaching.isdisjoint(node.outputs):
            continue
        is_scaling = node.op in ("Mul", "Div") and is_elementwise(network, node)
        if node.op in ("Sigmoid", "HardSigmoid"):
            sigmoids.append(node)
        elif is_scaling or only_moves(network, node) or node.op in ("Cast", "ReduceMax"):
            reaching.update(node.reads if is_scaling or node.op == "Concat" else node.inputs[:1])
    return sigmoids


def _can_fire(sigmoid: Node, encodings: Encodings) -> bool:
    logit, score = (encodings.tensors.get(name) for name in (sigmoid.inputs[0], sigmoid.output))
    # A range always includes 0, so a logit's range that ends there saw no positive value.
    return (logit is None or logit.high > 0) and (score is None or score.high > SCORE_THRESHOLD)


def _checksum(array: Array) -> int:
    return zlib.crc32((array + array.dtype.type(0)).tobytes())  # Adding zero turns -0.0 into 0.0.


def _values(array: Array) -> frozenset[float]:
    values = np.unique(subsample(array, SUBSAMPLE))
    values = np.unique(array) if len(values) < FEW_VALUES else values
    return frozenset(values[:FEW_VALUES].tolist())
