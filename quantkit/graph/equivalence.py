"""The equivalence check: compare a rewritten graph with the original on real samples.

Where the model has dynamic axes, the samples are also used at a larger and at a smaller size.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from quantkit.errors import QuantkitError
from quantkit.graph.choices import as_inputs, choices_before, criteria, following
from quantkit.graph.network import Network
from quantkit.graph.operators import OPERATORS
from quantkit.graph.other_sizes import LARGER, SMALLER, is_dynamic, resized_feeds
from quantkit.graph.queries import feeding_layers
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace
from quantkit.utils.arrays import Feed, detached
from quantkit.utils.difference import Difference

# Reordered float32 arithmetic has a much higher SQNR than this, and 8-bit quantization a much
# lower.
UNCHANGED_DB = 70.0


@dataclass(frozen=True)
class Rewrite:
    """One graph rewrite, and the result of its equivalence check."""

    name: str
    changed: tuple[str, ...]  # the tensors that it changed
    sqnr_db: float | None = None  # the lowest SQNR of the compared tensors, against the original
    worst_error: float | None = None
    kept: bool = True
    note: str = ""


def compared_tensors(network: Network) -> list[str]:
    """Return the tensors to compare: the outputs, and the logits from which they are computed.

    The logits are needed because a saturated Softmax would hide any change. Each discrete choice
    comes with the scores by which it is made.
    """
    feeding = feeding_layers(network)
    bounded = (n for n in network.nodes if n.op in OPERATORS and OPERATORS[n.op].bounds)
    logits = [node.inputs[0] for node in bounded if node.output not in feeding]
    choices = choices_before(network, network.outputs)
    inner = (name for name in logits if name in network.producer)
    return [*network.outputs, *inner, *choices, *criteria(network, choices.values())]


@dataclass(frozen=True)
class EquivalenceCheck:
    """A few samples, and the values of the original model's `compared_tensors` tensors for them."""

    feeds: Sequence[Feed]
    expected: Sequence[Feed]

    @classmethod
    def of(cls, network: Network, feeds: Sequence[Feed]) -> Self:
        """Run the original network on the feeds, and store the expected values.

        A float16 output is compared before its Cast, whose rounding error would look like a change.
        """
        names = map(network.before_cast, compared_tensors(network))
        session = Session(network.with_outputs(names), optimize=False) if feeds else None
        return cls(feeds, [detached(session.run(feed)) for feed in feeds if session])

    def with_other_sizes(self, network: Network) -> Self:
        """Add feeds whose dynamic axes have other sizes, as far as `network` can run them.

        `network` must still be the original.
        """
        if not (self.feeds and any(map(is_dynamic, network.inputs.values()))):
            return self
        session = Session(network.with_outputs(self.expected[0]), optimize=False)

        def first_valid(feeds: Sequence[Feed]) -> list[tuple[Feed, Feed]]:
            for feed in feeds:
                with suppress(QuantkitError):
                    # onnxruntime would accept a size that leaves a pool with no output.
                    trace(network, {name: array.shape for name, array in feed.items()})
                    results = detached(session.run(feed))
                    if not any(np.isnan(array).any() for array in results.values()):
                        return [(feed, results)]
            return []

        pairs = list(zip(self.feeds, self.expected, strict=True))
        for resizings in (LARGER, SMALLER):
            groups = map(first_valid, resized_feeds(network, self.feeds, resizings))
            pairs += next(groups) or [pair for group in groups for pair in group]
        return type(self)([feed for feed, _ in pairs], [results for _, results in pairs])

    def check(
        self, name: str, changed: Sequence[str], network: Network, min_sqnr_db: float = UNCHANGED_DB
    ) -> Rewrite:
        """Compare the rewritten network with the original, and decide whether to keep it."""
        names = [
            name for tensors in self.expected[:1] for name in tensors if name in network.producer
        ]
        if not names:
            return Rewrite(name, tuple(changed), note="not checked: nothing to compare")
        choices = [choice for choice in choices_before(network, names) if choice in names]
        try:
            differences = self._differences(network, names, ())
            if choices and not all(each.sqnr_db >= min_sqnr_db for each in differences):
                # The rounding of float32 is enough to turn a near tie.
                differences = self._differences(network, names, choices)
        except QuantkitError as error:
            return Rewrite(name, tuple(changed), kept=False, note=str(error))
        sqnr = float(np.min([difference.sqnr_db for difference in differences]))
        worst = float(np.max([difference.worst for difference in differences]))
        kept = sqnr >= min_sqnr_db
        return Rewrite(
            name, tuple(changed), sqnr, worst, kept, "" if kept else "changed the result"
        )

    def _differences(
        self, network: Network, names: Sequence[str], choices: Collection[str]
    ) -> list[Difference]:
        """Compare these tensors, while the network follows these choices of the original."""
        names = [name for name in names if name not in choices] or names
        session = Session(following(network, choices).with_outputs(names), optimize=False)
        pairs = [
            (expected, session.run(feed | as_inputs(expected, choices)))
            for feed, expected in zip(self.feeds, self.expected, strict=True)
        ]
        return [
            sum((Difference.between(a[name], b[name]) for a, b in pairs), Difference())
            for name in names
        ]
