"""The result of `quantkit diff`. Every change is from run A to run B; docs/diff.md has the keys."""

from typing import Literal

from quantkit.analysis.records.decision import Decided
from quantkit.utils.records import Measurement, Record


class RunSummary(Decided):
    """One of the two runs as a whole. Without a report, only its folder and size are known."""

    folder: str
    quantized_bytes: int
    grade: str | None = None
    samples: int | None = None  # of the report
    float_layers: int | None = None
    share_in_8_bits: float | None = None  # the fraction of the multiply-adds
    overhead: float | None = None  # the estimated time on the chip that rewrites add, in percent


class SettingChange(Record):
    """An option that differs. Its value is None in a run that does not set it."""

    name: str
    a: str | None
    b: str | None


class MetricChange(Record):
    """One task metric of both quantized models, and its change with a paired 95% interval."""

    name: str
    float_a: Measurement
    float_b: Measurement
    a: Measurement
    b: Measurement
    # Against the float model, a metric is only agreement. None if the run lacks the metric.
    against_a: Literal["labels", "float"] | None = None
    against_b: Literal["labels", "float"] | None = None
    change: Measurement = None  # B minus A; None if the runs do not measure the same thing
    change_low: Measurement = None  # None if the runs cannot be paired
    change_high: Measurement = None
    result: Literal["better", "worse", "unclear"] | None = None  # for B, by the interval


class PartChange(Record):
    """The SQNR of one named part of an output."""

    name: str
    a_db: Measurement
    b_db: Measurement
    change_db: Measurement


class OutputChange(Record):
    """The SQNR of one output: as a whole, in its worst slice, and in each named part."""

    name: str
    a_db: Measurement
    b_db: Measurement
    change_db: Measurement
    worst_a_db: Measurement
    worst_b_db: Measurement
    named_parts: list[PartChange]
    varying: PartChange | None = None  # if a run is judged by what differs between samples
    equal_share_a: Measurement = None  # of class ids, which have none of the figures above
    equal_share_b: Measurement = None


class PrecisionChange(Record):
    """A node that runs in another precision in B than in A."""

    name: str
    op: str
    a: str
    b: str
    reason: str | None  # why it is in float, in the run in which it is


class LayerChange(Record):
    """The effect of one layer or input on the outputs, and its share of the error."""

    name: str
    effect_a_db: Measurement
    effect_b_db: Measurement
    change_db: Measurement
    share_a: float
    share_b: float


class RunDiff(Record):
    """What differs between two runs."""

    summary: str
    notes: list[str]  # what could not be compared, and what else explains a difference
    runs: list[RunSummary]  # A, then B
    settings: list[SettingChange]
    metrics: list[MetricChange]
    outputs: list[OutputChange]
    precision: list[PrecisionChange]
    layers: list[LayerChange]  # the largest change of the error comes first
