"""Make feeds of other sizes than the samples', for a model that has dynamic axes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx

from quantkit.graph.network import Network
from quantkit.graph.shapes import declared_shape, trace
from quantkit.utils.arrays import Array, Feed

Resizing = Callable[[int], int]
# Many models accept only some sizes, such as multiples of 32. So each direction has several ways to
# change a size, of which the first that the model accepts is used. An axis of size 1 can only grow.
LARGER: Sequence[Resizing] = (
    lambda n: n + 1,
    lambda n: n + 32 if n > 32 else 2 * n,
    lambda n: 2 * n,
)
SMALLER: Sequence[Resizing] = (lambda n: (n + 1) // 2, lambda n: n - 32 if n > 32 else n)


def is_dynamic(declared: onnx.ValueInfoProto) -> bool:
    return None in (declared_shape(declared) or ())


def resized_feeds(
    network: Network, feeds: Sequence[Feed], resizings: Sequence[Resizing]
) -> Iterator[list[Feed]]:
    """Yield groups of feeds to try: first with all dynamic axes changed, then with only some.

    An axis may be declared dynamic although the graph fixes it, as is common for the batch.
    """
    dynamic = {
        name: [axis for axis, size in enumerate(declared_shape(value) or ()) if size is None]
        for name, value in network.inputs.items()
    }
    sizes = sorted(
        {feeds[0][name].shape[axis] for name, axes in dynamic.items() for axis in axes} - {0}
    )
    # Axes of equal size may have to stay equal, so they always change together.
    for changed in [sizes, *([size] for size in sizes if len(sizes) > 1)]:
        yield [
            _resized(feeds[0], feeds[-1], dynamic, new)
            for new in ({size: resize(size) for size in changed} for resize in resizings)
            if any(size != new_size for size, new_size in new.items())
        ]


def _resized(
    first: Feed, second: Feed, dynamic: Mapping[str, Collection[int]], sizes: Mapping[int, int]
) -> Feed:
    """Cut the first feed, or extend it with values of the second, so that no two rows are equal."""

    def resized(name: str) -> Array:
        own = first[name]
        other = second[name] if second[name].shape == own.shape else own
        for axis in [axis for axis in dynamic[name] if own.shape[axis] in sizes]:
            indices = np.arange(sizes[own.shape[axis]])
            own, other = (
                np.concatenate(pair, axis).take(indices, axis, mode="wrap")
                for pair in ((own, other), (other, own))
            )
        return own

    return {name: resized(name) for name in first}


def dynamic_axes(network: Network, feeds: Sequence[Feed]) -> dict[str, set[int]]:
    """Return the axes of each tensor whose size differs between the traced shapes and a feed."""
    axes: dict[str, set[int]] = {}
    traced = tuple(network.tensors[name].shape for name in network.inputs)
    for shapes in {tuple(feed[name].shape for name in network.inputs) for feed in feeds} - {traced}:
        tensors = trace(network, dict(zip(network.inputs, shapes, strict=True))).tensors
        for name in network.producer:
            pairs = zip(network.tensors[name].shape or (), tensors[name].shape or (), strict=False)
            axes.setdefault(name, set()).update(i for i, (a, b) in enumerate(pairs) if a != b)
    return axes
