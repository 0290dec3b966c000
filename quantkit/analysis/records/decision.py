"""The decision about a run, with its reasons. `analysis/decision.py` makes it."""

from collections.abc import Sequence
from typing import Literal, get_args

from quantkit.utils.records import Record

Decision = Literal["do not ship", "not measured", "check first", "ship"]
DECISIONS: tuple[Decision, ...] = get_args(Decision)  # An earlier one wins over a later one.


class Reason(Record):
    """One piece of evidence, and the decision to which it alone leads."""

    kind: str
    decision: Decision
    text: str
    fix: str = ""  # what the user can do about it


class Decided(Record):
    """A result that shows the decision about its run. An older export has none."""

    decision: Decision | None = None
    reasons: Sequence[Reason] = ()  # The first one decides.

    @property
    def verdict(self) -> str:
        """The decision in words: the reasons that lead to it, and then the measured loss."""
        shown = (r for r in self.reasons if r.decision == self.decision or r.kind == "loss")
        return " ".join([f"{self.decision}.".capitalize(), *(reason.text for reason in shown)])

    @property
    def blockers(self) -> list[Reason]:
        """The reasons for which the gate cannot pass."""
        return [each for each in self.reasons if each.decision in ("do not ship", "not measured")]
