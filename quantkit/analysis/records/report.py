"""The report of a run, stored as report.json. docs/report.md explains each figure."""

from typing import Literal

from quantkit.analysis.records.common import Check, Finding, NodeState, TensorLoss
from quantkit.tasks.results import Answer, TaskLoss
from quantkit.utils.records import Measurement, Record

Grade = Literal["close", "fair", "damaged", "ruined"]


class OutputLoss(TensorLoss):
    clipped_share: float  # of the float values, outside the output's range
    scale: float | None  # None if the output is not rounded
    zero_point: int | None


class ValueHistogram(Record):
    tensor: str
    low: float  # of the equal bins
    high: float
    counts: list[float]
    range: tuple[float, float]  # of the tensor's encoding


class LayerLoss(NodeState):
    """A layer with the rounded tensors from it to the next layers; or a graph input.

    An effect is the SQNR that the outputs would have if this were the only error.
    """

    share: float = 0  # of all the effects together
    effect_db: Measurement = None
    weight_effect_db: Measurement = None
    activation_effect_db: Measurement = None
    clipping_effect_db: Measurement = None
    accumulated_db: Measurement = None  # at the layer, in the whole quantized model
    weight_db: Measurement = None  # at the layer, with nothing rounded but its weight and bias
    activation_db: Measurement = None  # with nothing rounded but its last tensor
    clipped_share: Measurement = None
    unseen_share: Measurement = None  # of the values, beyond any that calibration saw
    codes_used: int | None = None
    weight_spread: Measurement = None  # the widest channel's range over the median one's
    activation_spread: Measurement = None
    histogram: ValueHistogram | None = None

    @property
    def weight_part(self) -> float:
        """The weight's share of the layer's effect."""
        if self.effect_db is None or self.weight_effect_db is None:
            return 0
        return float(10 ** ((self.effect_db - self.weight_effect_db) / 10))


class SampleLoss(Record):
    name: str
    sqnr_db: Measurement
    thumbnail: str | None  # a JPEG, in base64
    float_answer: Answer
    quantized_answer: Answer


class RewriteProof(Record):
    name: str
    changed: list[str]
    sqnr_db: Measurement
    worst_error: Measurement
    kept: bool
    note: str


class StepTrial(Record):
    """The figures are mean SQNR on the calibration samples that were set aside to judge."""

    step: str
    kept: bool
    before_db: Measurement
    after_db: Measurement
    note: str


class TradeOffPoint(Record):
    share_in_8_bits: float  # of the multiply-adds
    promoted_layers: int
    sqnr_db: Measurement  # of the worst output, on calibration samples
    drop: Measurement
    measured: bool  # or else estimated
    chosen: bool


class TradeOff(Record):
    met: bool  # whether the chosen point met the limits on calibration samples, with the margin
    points: list[TradeOffPoint]


class TimeSlice(Record):
    """An output's SQNR over some steps of all sequences, each model feeding on its own state."""

    output: str
    first_step: int
    last_step: int
    sqnr_db: Measurement


class SampleCounts(Record):
    calibration: int
    report: int
    source: Literal["held-out", "eval-dataset", "calibration"]
    shared: int  # report samples that calibration saw too
    fingerprint: str  # of the report samples' file names


class Sizes(Record):
    float_bytes: int
    quantized_bytes: int


class Report(Record):
    version: Literal[1] = 1
    model: str
    model_sha256: str  # of model.quant.onnx
    target: str
    observer: str
    effort: str
    grade: Grade
    summary: str
    findings: list[Finding]
    checks: list[Check]  # of the recipe's limits
    outputs: list[OutputLoss]
    fused_outputs: list[OutputLoss]  # without the roundings that the target's compiler may skip
    task: TaskLoss | None
    samples: SampleCounts
    worst_samples: list[SampleLoss]
    inputs: list[LayerLoss]
    layers: list[LayerLoss]
    float_nodes: list[NodeState]
    share_in_8_bits: float  # of the multiply-adds
    trade_off: TradeOff | None  # if mixed precision searched
    over_time: list[TimeSlice]  # of a streaming model
    sizes: Sizes
    rewrites: list[RewriteProof]
    steps: list[StepTrial]
    warnings: list[str]
    skipped_samples: list[str]  # each with its place and cause
    recipe: str

    def worse_outputs(self) -> list[OutputLoss]:
        """Where an output has two figures, the worse one counts."""
        pairs = zip(self.outputs, self.fused_outputs or self.outputs, strict=True)
        return [min(pair, key=lambda output: output.worst_db) for pair in pairs]

    def ranking(self) -> list[LayerLoss]:
        """The layers and inputs that cost the outputs anything, the costliest first."""
        costly = (layer for layer in (*self.inputs, *self.layers) if layer.share > 0)
        return sorted(costly, key=lambda layer: -layer.share)
