"""A rewrite must prove itself: its outputs are compared with the original's on real samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.errors import QuantkitError
from quantkit.graph.network import Network
from quantkit.graph.operators import OPERATORS
from quantkit.graph.queries import feeding_layers
from quantkit.graph.session import Session
from quantkit.utils.arrays import Feed, numeric
from quantkit.utils.difference import Difference

# Reordered float32 arithmetic stays well above this; 8-bit rounding is far below it.
UNCHANGED_DB = 70.0


@dataclass(frozen=True)
class Rewrite:
    name: str
    changed: tuple[str, ...]  # the tensors that it touched
    sqnr_db: float | None = None  # of the worst watched tensor, against the original model's
    worst_error: float | None = None
    kept: bool = True
    note: str = ""


def watched(network: Network) -> list[str]:
    """The outputs, and the logits behind them: a saturated Softmax would hide any change."""
    feeding = feeding_layers(network)
    bounded = (n for n in network.nodes if n.op in OPERATORS and OPERATORS[n.op].bounds)
    logits = [node.inputs[0] for node in bounded if node.output not in feeding]
    return [*network.outputs, *(name for name in logits if name in network.producer)]


@dataclass(frozen=True)
class EquivalenceCheck:
    """Some samples, and the original model's `watched` tensors for them."""

    feeds: Sequence[Feed]
    expected: Sequence[Feed]

    @classmethod
    def of(cls, network: Network, feeds: Sequence[Feed]) -> Self:
        """A float16 output is watched before its Cast, whose rounding would pass for a change."""
        names = map(network.before_cast, watched(network))
        session = Session(network.exposing(names), optimize=False) if feeds else None
        return cls(feeds, [numeric(session.run(feed)) for feed in feeds if session])

    def check(
        self, name: str, changed: Sequence[str], network: Network, least_db: float = UNCHANGED_DB
    ) -> Rewrite:
        names = [name for found in self.expected[:1] for name in found if name in network.producer]
        if not names:
            return Rewrite(name, tuple(changed), note="not checked: nothing to compare")
        try:
            session = Session(network.exposing(names), optimize=False)
            results = [session.run(feed) for feed in self.feeds]
        except QuantkitError as error:
            return Rewrite(name, tuple(changed), kept=False, note=str(error))
        pairs = list(zip(self.expected, results, strict=True))
        differences = [
            sum((Difference.between(a[output], b[output]) for a, b in pairs), Difference())
            for output in names
        ]
        sqnr = float(np.min([difference.sqnr_db for difference in differences]))
        worst = float(np.max([difference.worst for difference in differences]))
        kept = sqnr >= least_db
        return Rewrite(
            name, tuple(changed), sqnr, worst, kept, "" if kept else "changed the result"
        )
