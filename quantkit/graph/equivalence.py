"""The equivalence check: compare a rewritten graph with the original on real samples.

Where the model has dynamic axes, the samples are also used at a larger and at a smaller size.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx
from typing_extensions import Self

from quantkit.arrays import Array, Difference, Feed, detached
from quantkit.errors import QuantkitError
from quantkit.graph.choices import as_inputs, choices_before, criteria, following
from quantkit.graph.network import Network, declared_shape
from quantkit.graph.operators.table import operator
from quantkit.graph.queries import feeding_layers
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace

# Reordered float32 arithmetic has a much higher SQNR than this, and 8 bits a much lower.
UNCHANGED_DB = 70.0

Resizing = Callable[[int], int]
# Many models accept only some sizes, such as multiples of 32. So each direction has several ways to
# change a size, of which the first that the model accepts is used. An axis of size 1 can only grow.
LARGER: Sequence[Resizing] = (
    lambda n: n + 1,
    lambda n: n + 32 if n > 32 else 2 * n,
    lambda n: 2 * n,
)
SMALLER: Sequence[Resizing] = (lambda n: (n + 1) // 2, lambda n: n - 32 if n > 32 else n)


@dataclass(frozen=True)
class Rewrite:
    """One graph rewrite, and the result of its equivalence check."""

    name: str
    changed: tuple[str, ...]  # the tensors that it changed
    sqnr_db: float | None = None  # the lowest SQNR of the compared tensors, against the original
    worst_error: float | None = None
    kept: bool = True
    note: str = ""


@dataclass(frozen=True)
class EquivalenceCheck:
    """A few samples, and the values of the original model's `compared_tensors` for them."""

    feeds: Sequence[Feed]
    expected: Sequence[Feed]

    @classmethod
    def of(cls, network: Network, feeds: Sequence[Feed]) -> Self:
        """Run the original network on the feeds, and store the expected values.

        A float16 output is compared before its Cast, whose rounding error would look like a change.
        """
        if not feeds:
            return cls([], [])
        names = map(network.before_cast, compared_tensors(network))
        session = Session(network.with_outputs(names), optimize=False)
        return cls(feeds, [detached(session.run(feed)) for feed in feeds])

    def with_other_sizes(self, network: Network) -> Self:
        """Add feeds whose dynamic axes have other sizes, as far as `network` can run them.

        `network` must still be the original.
        """
        if not (self.feeds and any(map(is_dynamic, network.inputs.values()))):
            return self
        session = Session(network.with_outputs(self.expected[0]), optimize=False)

        feeds, expected = list(self.feeds), list(self.expected)

        def add_first_valid(candidates: Sequence[Feed]) -> bool:
            for feed in candidates:
                with suppress(QuantkitError):
                    # onnxruntime would accept a size that leaves a pool with no output.
                    trace(network, {name: array.shape for name, array in feed.items()})
                    results = detached(session.run(feed))
                    if not any(np.isnan(array).any() for array in results.values()):
                        feeds.append(feed)
                        expected.append(results)
                        return True
            return False

        for resizings in (LARGER, SMALLER):
            groups = _resized_feeds(network, self.feeds, resizings)
            if not add_first_valid(next(groups)):
                for group in groups:
                    add_first_valid(group)
        return type(self)(feeds, expected)

    def check(
        self, name: str, changed: Sequence[str], network: Network, min_sqnr_db: float = UNCHANGED_DB
    ) -> Rewrite:
        """Compare the rewritten network with the original, and decide whether to keep it."""
        compared = self.expected[0] if self.expected else {}
        names = [tensor for tensor in compared if tensor in network.producer]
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
        totals = dict.fromkeys(names, Difference())
        for feed, expected in zip(self.feeds, self.expected, strict=True):
            actual = session.run(feed | as_inputs(expected, choices))
            for name in totals:
                totals[name] += Difference.between(expected[name], actual[name])
        return list(totals.values())


def compared_tensors(network: Network) -> list[str]:
    """Return the tensors to compare: the outputs, and the logits from which they are computed.

    The logits are needed because a saturated Softmax would hide any change. Each discrete choice
    comes with the scores by which it is made.
    """
    feeding = feeding_layers(network)
    bounded = (node for node in network.nodes if operator(node.op).bounds)
    logits = [node.inputs[0] for node in bounded if node.output not in feeding]
    choices = choices_before(network, network.outputs)
    inner = (name for name in logits if name in network.producer)
    return [*network.outputs, *inner, *choices, *criteria(network, choices.values())]


def is_dynamic(declared: onnx.ValueInfoProto) -> bool:
    return None in (declared_shape(declared) or ())


def _resized_feeds(
    network: Network, feeds: Sequence[Feed], resizings: Sequence[Resizing]
) -> Iterator[list[Feed]]:
    """Yield groups of feeds to try: first with all dynamic axes changed, then with only some.

    An axis may be declared dynamic although the graph fixes it, as is common for the batch.
    """
    dynamic = {
        name: [axis for axis, size in enumerate(declared_shape(value) or ()) if size is None]
        for name, value in network.inputs.items()
    }
    sizes = {feeds[0][name].shape[axis] for name, axes in dynamic.items() for axis in axes} - {0}
    # Axes of equal size may have to stay equal, so they always change together.
    single_sizes = [{size} for size in sorted(sizes)] if len(sizes) > 1 else []
    for changed in [sizes, *single_sizes]:
        group = []
        for resize in resizings:
            if any(resize(size) != size for size in changed):
                new_sizes = {size: resize(size) for size in changed}
                group.append(_resized(feeds[0], feeds[-1], dynamic, new_sizes))
        yield group


def _resized(
    first: Feed, second: Feed, dynamic: Mapping[str, Collection[int]], sizes: Mapping[int, int]
) -> Feed:
    """Cut the first feed, or extend it with values of the second, so that no two rows are equal."""

    def resized(name: str) -> Array:
        own = first[name]
        other = second[name] if second[name].shape == own.shape else own
        for axis in [axis for axis in dynamic[name] if own.shape[axis] in sizes]:
            indices = np.arange(sizes[own.shape[axis]])
            own, other = np.concatenate([own, other], axis), np.concatenate([other, own], axis)
            own, other = (
                own.take(indices, axis, mode="wrap"),
                other.take(indices, axis, mode="wrap"),
            )
        return own

    return {name: resized(name) for name in first}


def dynamic_axes(network: Network, feeds: Sequence[Feed]) -> dict[str, set[int]]:
    """Return the axes of each tensor whose size differs between the traced shapes and a feed."""
    axes: dict[str, set[int]] = {}
    traced = tuple(network.tensors[name].shape for name in network.inputs)
    all_shapes = {tuple(feed[name].shape for name in network.inputs) for feed in feeds}
    for shapes in all_shapes - {traced}:
        tensors = trace(network, dict(zip(network.inputs, shapes, strict=True))).tensors
        for name in network.producer:
            pairs = zip(network.tensors[name].shape or (), tensors[name].shape or (), strict=False)
            axes.setdefault(name, set()).update(i for i, (a, b) in enumerate(pairs) if a != b)
    return axes
