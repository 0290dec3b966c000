"""The report of a run, stored as report.json. docs/reference/report.md explains each figure."""

from typing import Literal

from pydantic import Field

from quantkit.arrays import EXACT_DB
from quantkit.engine.losses import TensorLoss
from quantkit.files.structured import Measurement, Record, or_lowest
from quantkit.graph.operators.table import FloatReason
from quantkit.methods.trials import TradeOff
from quantkit.run.records.common import (
    Check,
    Decided,
    Decode,
    Finding,
    NodeState,
    Placement,
    RunFile,
)
from quantkit.run.records.pipeline import PipelineResult
from quantkit.tasks.results import Answer, TaskLoss

Grade = Literal["close", "fair", "damaged", "ruined"]
BY_VARIATION = " on what differs between samples"


class OutputLoss(TensorLoss):
    """The error of one graph output, with its encoding."""

    clipped_share: float  # the fraction of float values outside the output's range
    scale: float | None  # None if the output is not quantized
    zero_point: int | None
    # The fraction of values that are NaN or infinite. Minus infinity where the float model has it
    # too does not count, because that is how a mask is written.
    non_finite_share: float = 0
    varying_db: Measurement = None  # the SQNR if only what differs between samples is signal
    is_constant: bool = False  # every sample gets the same answer, unlike in float
    levels: int | None = None  # its different values, if they are few and float has many
    never_varied: bool = False  # every sample gets the same answer from the float model
    never_fires: bool = False  # it holds scores, whose calibrated range ends under 0.5

    @property
    def is_mostly_offset(self) -> bool:
        """Whether over three quarters of the energy is the same in all samples.

        That hides nothing in a detector, whose scores have a figure of their own.
        """
        if self.varying_db is None or self.named_parts:
            return False
        return self.varying_db < or_lowest(self.sqnr_db) - 6

    @property
    def judged_db(self) -> float:
        """The figure on which the verdict rests: the worst slice's, or that of what varies."""
        return min(self.worst_db, or_lowest(self.varying_db if self.is_mostly_offset else EXACT_DB))

    @property
    def is_judged_by_variation(self) -> bool:
        return self.judged_db < self.worst_db

    @property
    def judged_text(self) -> str:
        """The place and the value of that figure, as in `'y', scores, has 9.5 dB`."""
        if self.is_judged_by_variation:
            return f"{self.name!r} has {self.judged_db:.1f} dB{BY_VARIATION}"
        return f"{self.worst_place}{',' * (self.worst is not self)} has {self.level_text}"

    @property
    def is_valid(self) -> bool:
        """Whether the output is finite, and has the float model's shape."""
        return self.sqnr_db is not None and not self.non_finite_share


def _worse(first: OutputLoss, second: OutputLoss) -> OutputLoss:
    """Each named part may have a limit of its own, so each is chosen by itself."""
    pairs = zip(first.named_parts, second.named_parts, strict=False)
    parts = [min(pair, key=lambda part: or_lowest(part.sqnr_db)) for pair in pairs]
    worse = min(first, second, key=lambda out: (out.is_valid, out.apart_from_named().worst_db))
    return worse.model_copy(update={"named_parts": parts}) if worse.is_valid else worse


class ValueHistogram(Record):
    """A histogram of one tensor's float values, in bins of equal width."""

    tensor: str
    low: float  # the lower edge of the first bin
    high: float
    counts: list[float]
    range: tuple[float, float]  # the range that the tensor's encoding covers


class ChannelRanges(Record):
    """The min and max of each channel of one tensor, the widest channel first.

    With more channels than entries, each entry covers several channels of a similar width.
    """

    count: int  # of the channels
    widest: int  # the index of the widest channel
    lows: list[float]
    highs: list[float]


class LayerLoss(NodeState):
    """The error of a layer or graph input, and of the quantized tensors up to the next layers.

    An effect is a part of the outputs' noise, given as the SQNR that this part alone would leave.
    """

    share: float = 0  # this row's fraction of the sum of all effects
    effect_db: Measurement = None
    weight_effect_db: Measurement = None
    activation_effect_db: Measurement = None
    clipping_effect_db: Measurement = None
    accumulated_db: Measurement = None  # at the layer, in the whole quantized model
    weight_db: Measurement = None  # at the layer, with only its weight and bias quantized
    activation_db: Measurement = None  # with only its last tensor quantized
    clipped_share: Measurement = None
    unseen_share: Measurement = None  # the fraction of values beyond any that calibration saw
    codes_used: int | None = None  # the quantization levels between the tensor's min and max
    weight_spread: Measurement = None  # the widest channel's range divided by the median range
    activation_spread: Measurement = None
    histogram: ValueHistogram | None = None
    channels: ChannelRanges | None = None  # of the same tensor as the histogram
    weight_histogram: ValueHistogram | None = None  # only if the weight causes most of the effect
    weight_channels: ChannelRanges | None = None  # each output channel of the weight
    # The nearest layers before this one, each by its `output`, and the graph inputs that it reads.
    upstream: list[str] = Field(default_factory=list)
    parts: int = 1  # the layers that it was split into; local figures are of the most sensitive one

    @property
    def weight_part(self) -> float:
        """The weight's share of the layer's effect."""
        if self.effect_db is None or self.weight_effect_db is None:
            return 0
        return min(float(10 ** ((self.effect_db - self.weight_effect_db) / 10)), 1)


class SampleLoss(Record):
    """One of the worst samples, with both models' predictions."""

    name: str
    sqnr_db: Measurement
    thumbnail: str | None  # a JPEG, in base64
    float_answer: Answer
    quantized_answer: Answer
    true_answer: Answer | None = None  # if there are labels

    def without_pictures(self) -> "SampleLoss":
        answers = {
            key: value.model_copy(update={"mask": None})
            for key, value in self
            if isinstance(value, Answer)
        }
        return self.model_copy(update={"thumbnail": None, **answers})


class SampleScore(Record):
    """One sample of the report, with the task's first metric on this sample alone."""

    name: str
    sqnr_db: Measurement  # the mean over the outputs that are not exact
    float_value: Measurement = None
    quantized_value: Measurement = None


class Fix(Record):
    """Options that help. All but a higher effort were tried on calibration samples."""

    options: list[str]
    command: str
    text: str = ""  # what it gains and costs, in words that lead to the command
    samples: int
    gain_db: Measurement  # in the mean over the outputs
    share_in_8_bits: float  # of the multiply-adds, with these options
    overhead: float  # the estimated time that they add on the chip, in percent


class RewriteResult(Record):
    """One graph rewrite, and the result of its equivalence check against the original model."""

    name: str
    changed: list[str]
    sqnr_db: Measurement
    worst_error: Measurement
    kept: bool
    note: str


class StepTrial(Record):
    """One step of the method, with the mean SQNR on the validation set before and after it."""

    step: str
    kept: bool
    before_db: Measurement
    after_db: Measurement
    note: str


class PricedRewriteResult(Record):
    """One kept rewrite of the graph's structure, with its gain and its cost."""

    step: str
    layer: str  # where it starts; empty if it applies to the whole graph
    count: int  # of cuts, or of other changes
    gain_db: Measurement  # on the validation set
    overhead: float  # in percent of the original's estimated time on the chip


class ChangedScale(Record):
    """A tensor of a quantized model that did not keep its trained scale or integers."""

    tensor: str
    reason: str


class TrainedScalesResult(Record):
    """What became of the scales of a model that was given quantized."""

    kept: int
    calibrated: int  # tensors that had no scale
    changed: list[ChangedScale]
    own_loss: OutputLoss | None  # of the given model's worst output, against its weights in float


class TimeSlice(Record):
    """An output's SQNR over a span of steps of all sequences. Each model uses its own state."""

    output: str
    first_step: int
    last_step: int
    sqnr_db: Measurement


class SampleCounts(Record):
    """How many samples calibration and the report used, and where the report's came from."""

    calibration: int
    report: int
    source: Literal["held-out", "eval-dataset", "calibration"]
    shared: int  # report samples that calibration saw too
    fingerprint: str  # a digest of the report samples' file names
    content_fingerprint: str | None  # a digest of the report samples' contents, if it is known
    distinct: int  # report samples that differ in content
    skipped: int  # samples of --eval-dataset that could not be read
    compared_by_content: bool  # whether `shared` rests on contents, not only on names
    # How many there were to take from, if --max-samples or --max-eval-samples left some out.
    calibration_available: int | None
    report_available: int | None
    subset: str | None  # such as val, if the report's samples come from a split dataset


class SampleHealth(Record):
    """The duplicate and blank samples among those checked, and the layers' response to them."""

    checked: int
    duplicates: list[str]  # each repeats an earlier sample
    blank: list[str]
    # For each convolution, the standard deviation of its output divided by the RMS of its biases.
    # After training, the two are similar.
    signal_to_bias: list[float]
    # For each input that is a table, the range of its narrowest feature as a share of the whole.
    narrowest_features: dict[str, float] = Field(default_factory=dict)


class Sizes(Record):
    """The file sizes of the float model and the quantized model."""

    float_bytes: int
    quantized_bytes: int  # with the decode, if there is one


class Report(RunFile, Decided):
    """Everything that was measured about one quantized model."""

    model: str
    model_sha256: str  # of model.quant.onnx
    decode: Decode | None  # if there is one, all figures are of both models together
    # Of each file of the float model, by its path from the model's folder. Empty if not known.
    source_sha256: dict[str, str]
    target: str
    chip_has_float: bool
    observer: str
    effort: str
    grade: Grade
    summary: str
    findings: list[Finding]
    fixes: list[Fix] = Field(default_factory=list)
    checks: list[Check]  # of the recipe's limits
    outputs: list[OutputLoss]
    fused_outputs: list[OutputLoss]  # without the quantizers that the target's compiler may skip
    task: TaskLoss | None
    samples: SampleCounts
    worst_samples: list[SampleLoss]
    sample_scores: list[SampleScore]
    inputs: list[LayerLoss]
    layers: list[LayerLoss]
    float_nodes: list[NodeState]
    share_in_8_bits: float  # the fraction of the multiply-adds
    placement: Placement | None = None  # None if it is not known
    trade_off: TradeOff | None  # if mixed precision searched
    over_time: list[TimeSlice]  # of a streaming model
    sizes: Sizes
    rewrites: list[RewriteResult]
    steps: list[StepTrial]
    priced_rewrites: list[PricedRewriteResult]
    # If it is set, each figure of "the float model" is one of the given quantized model.
    trained_scales: TrainedScalesResult | None = None
    # If it is set, this joins the reports of a program's models. Names are `model/name`.
    pipeline: PipelineResult | None = None
    found_preprocessing: list[str]  # each with its source
    assumed_inputs: list[str]  # whose mean and std were a guess
    warnings: list[str]
    skipped_samples: list[str]  # each with its location and the cause
    recipe: str

    def without_pictures(self) -> "Report":
        """Return the report without the samples' thumbnails and masks, as fit for a public log."""
        return self.model_copy(
            update={"worst_samples": [sample.without_pictures() for sample in self.worst_samples]}
        )

    def worse_outputs(self) -> list[OutputLoss]:
        """Return each output's figures with or without compiler fusion, whichever are worse."""
        pairs = zip(self.outputs, self.fused_outputs or self.outputs, strict=True)
        return [_worse(*pair) for pair in pairs]

    def float_layers(self) -> list[LayerLoss]:
        """Return the layers that run in float. The expected value that DFL takes is not one."""
        in_float = [layer for layer in self.layers if layer.float_reason]
        return [layer for layer in in_float if layer.float_kind is not FloatReason.DECODING]

    def ranking(self) -> list[LayerLoss]:
        """Return the layers and inputs that affect the outputs, the most sensitive first."""
        rows = (layer for layer in (*self.inputs, *self.layers) if layer.share > 0)
        return sorted(rows, key=lambda layer: -layer.share)
