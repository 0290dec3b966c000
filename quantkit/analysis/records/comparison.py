"""The result of `quantkit compare`."""

from quantkit.analysis.records.common import Finding, TensorLoss
from quantkit.utils.records import Record


class TensorGap(TensorLoss):
    node: str
    op: str


class Comparison(Record):
    first: str
    second: str
    samples: int
    min_sqnr_db: float  # under this, the two have parted
    summary: str
    parting: str | None  # the first tensor at which they do
    findings: list[Finding]
    outputs: list[TensorGap]
    tensors: list[TensorGap]  # all that the two share, in the first model's order
