"""The plain values that reports, comparisons and inspections are made of."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


# What could not be measured is None, never NaN, which JSON cannot hold.
Figure = Annotated[float | None, BeforeValidator(_finite)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class NodeState(Record):
    name: str
    op: str
    output: str
    float_reason: str | None  # None if it runs in 8 bits
    bits: int = 8  # of what it reads, if it is not in float
    feeds_layers: bool = True  # False after the last layer


class ChannelRun(Record):
    """Neighbouring channels of like range, such as the scores of a decoded detector."""

    axis: int
    first: int
    last: int
    low: Figure
    high: Figure
    sqnr_db: Figure
    cosine: Figure

    def __str__(self) -> str:
        span = (
            f"channels {self.first}-{self.last}"
            if self.last > self.first
            else f"channel {self.first}"
        )
        return f"{span} of axis {self.axis}"


class TensorLoss(Record):
    name: str
    sqnr_db: Figure
    cosine: Figure
    worst_error: Figure
    runs: list[ChannelRun]  # empty if all channels are of like range

    @property
    def parts(self) -> "list[TensorLoss | ChannelRun]":
        return [self, *self.runs]

    @property
    def worst(self) -> "TensorLoss | ChannelRun":
        """The whole tensor or one run, whichever has the lowest SQNR."""
        return min(self.parts, key=lambda part: or_lowest(part.sqnr_db))

    @property
    def worst_db(self) -> float:
        return or_lowest(self.worst.sqnr_db)

    @property
    def worst_place(self) -> str:
        return repr(self.name) + ("" if self.worst is self else f", {self.worst}")


class Finding(Record):
    kind: str
    cause: str
    evidence: str
    mend: str

    def __str__(self) -> str:
        return f"{self.cause} {self.evidence} {self.mend}"


class Check(Record):
    """One limit, held against one figure."""

    name: str
    passed: bool
    found: str
    limit: str


def or_lowest(figure: float | None) -> float:
    return -math.inf if figure is None else figure
