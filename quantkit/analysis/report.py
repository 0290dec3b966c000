"""The report of a run: plain values, stored as report.json."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Grade = Literal["close", "fair", "damaged", "ruined"]


class Record(BaseModel):
    """A figure that could not be measured is None, never NaN."""

    model_config = ConfigDict(frozen=True)


class OutputLoss(Record):
    name: str
    sqnr_db: float | None
    cosine: float | None
    worst_error: float | None
    clipped_share: float  # of the float values, outside the output's range
    scale: float | None  # None if the output is not rounded
    zero_point: int | None


class NodeState(Record):
    name: str
    op: str
    output: str
    float_reason: str | None  # None if it runs in 8 bits


class RewriteProof(Record):
    name: str
    changed: list[str]
    sqnr_db: float | None
    worst_error: float | None
    kept: bool
    note: str


class StepTrial(Record):
    """The figures are mean SQNR on the calibration samples that were set aside to judge."""

    step: str
    kept: bool
    before_db: float | None
    after_db: float | None
    note: str


class SampleCounts(Record):
    calibration: int
    report: int
    source: Literal["held-out", "eval-dataset", "calibration"]
    shared: int  # report samples that calibration saw too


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
    outputs: list[OutputLoss]
    samples: SampleCounts
    layers: list[NodeState]
    float_nodes: list[NodeState]
    sizes: Sizes
    rewrites: list[RewriteProof]
    steps: list[StepTrial]
    warnings: list[str]
