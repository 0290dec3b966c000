"""The report of a run, stored as report.json. docs/report.md explains each figure."""

from collections.abc import Sequence
from typing import Literal

from quantkit.analysis.records import Check, Figure, Finding, NodeState, Record, TensorLoss

Grade = Literal["close", "fair", "damaged", "ruined"]


class OutputLoss(TensorLoss):
    clipped_share: float  # of the float values, outside the output's range
    scale: float | None  # None if the output is not rounded
    zero_point: int | None


class MetricLoss(Record):
    """In points. The drop's interval holds 95% of the paired bootstrap's resamples."""

    name: str
    float_value: Figure
    quantized_value: Figure
    drop: Figure
    drop_low: Figure
    drop_high: Figure

    @property
    def drop_text(self) -> str:
        if self.drop is None or self.drop_low is None or self.drop_high is None:
            return "not a number"
        return f"{self.drop:z.2f} (95% interval {self.drop_low:z.2f} to {self.drop_high:z.2f})"


class TaskLoss(Record):
    name: str
    against: Literal["labels", "float"]
    metrics: list[MetricLoss]  # the first is the one that --max-drop limits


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
    effect_db: Figure = None
    weight_effect_db: Figure = None
    activation_effect_db: Figure = None
    clipping_effect_db: Figure = None
    accumulated_db: Figure = None  # at the layer, in the whole quantized model
    weight_db: Figure = None  # at the layer, with nothing rounded but its weight and bias
    activation_db: Figure = None  # with nothing rounded but its last tensor
    clipped_share: Figure = None
    unseen_share: Figure = None  # of the values, beyond any that calibration saw
    codes_used: int | None = None
    weight_spread: Figure = None  # the widest channel's range over the median one's
    activation_spread: Figure = None
    histogram: ValueHistogram | None = None

    @property
    def weight_part(self) -> float:
        """The weight's share of the layer's effect."""
        if self.effect_db is None or self.weight_effect_db is None:
            return 0
        return float(10 ** ((self.effect_db - self.weight_effect_db) / 10))


class Box(Record):
    corners: tuple[float, float, float, float]  # left, top, right, bottom, as shares of the image
    label: str


class Answer(Record):
    text: str = ""
    boxes: Sequence[Box] = ()


class SampleLoss(Record):
    name: str
    sqnr_db: Figure
    thumbnail: str | None  # a JPEG, in base64
    float_answer: Answer
    quantized_answer: Answer


class RewriteProof(Record):
    name: str
    changed: list[str]
    sqnr_db: Figure
    worst_error: Figure
    kept: bool
    note: str


class StepTrial(Record):
    """The figures are mean SQNR on the calibration samples that were set aside to judge."""

    step: str
    kept: bool
    before_db: Figure
    after_db: Figure
    note: str


class TradeOffPoint(Record):
    share_in_8_bits: float  # of the multiply-adds
    promoted_layers: int
    sqnr_db: Figure  # of the worst output, on calibration samples
    drop: Figure
    measured: bool  # or else estimated
    chosen: bool


class TradeOff(Record):
    met: bool  # whether the chosen point met the limits on calibration samples, with the margin
    points: list[TradeOffPoint]


class Moment(Record):
    """An output's SQNR over some steps of all sequences, each model feeding on its own state."""

    output: str
    first_step: int
    last_step: int
    sqnr_db: Figure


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
    over_time: list[Moment]  # of a streaming model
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
