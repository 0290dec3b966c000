"""The plain values that reports, comparisons and inspections are made of."""

from quantkit.targets.float_reasons import FloatReason
from quantkit.utils.records import Measurement, Record, or_lowest


class NodeState(Record):
    name: str
    op: str
    output: str
    float_reason: str | None  # None if it runs in 8 bits
    float_kind: FloatReason | None = None  # the same reason, as a word for programs
    bits: int = 8  # of what it reads, if it is not in float
    feeds_layers: bool = True  # False after the last layer


class ChannelSlice(Record):
    """Neighbouring channels of like range, such as the scores of a decoded detector."""

    axis: int
    first: int
    last: int
    low: Measurement
    high: Measurement
    sqnr_db: Measurement
    cosine: Measurement

    def __str__(self) -> str:
        span = (
            f"channels {self.first}-{self.last}"
            if self.last > self.first
            else f"channel {self.first}"
        )
        return f"{span} of axis {self.axis}"


class TensorLoss(Record):
    name: str
    sqnr_db: Measurement
    cosine: Measurement
    worst_error: Measurement
    runs: list[ChannelSlice]  # empty if all channels are of like range

    @property
    def parts(self) -> "list[TensorLoss | ChannelSlice]":
        return [self, *self.runs]

    @property
    def worst(self) -> "TensorLoss | ChannelSlice":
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
