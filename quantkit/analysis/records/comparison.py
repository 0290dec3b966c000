"""The result of `quantkit compare`."""

from collections.abc import Sequence

from quantkit.analysis.records.common import Check, Finding, TensorLoss
from quantkit.analysis.records.decision import Decided

DIVERGENCE_DB = 15  # the default of --min-sqnr


class TensorGap(TensorLoss):
    """The difference between two models at one tensor, and the node that computes the tensor."""

    node: str
    op: str


class Comparison(Decided):
    """The differences between two models, and the first tensor at which they diverge.

    The decision is that of the run whose model was compared, if there is one.
    """

    first: str
    second: str
    samples: int
    min_sqnr_db: float  # under this SQNR, the models have diverged
    summary: str
    parting: str | None  # the first tensor at which the models diverge
    findings: list[Finding]
    outputs: list[TensorGap]
    tensors: list[TensorGap]  # all tensors that the models share, in the first model's order
    checks: Sequence[Check] = ()  # only of a board's answer to the golden input

    def __bool__(self) -> bool:
        return all(check.passed for check in self.checks)
