"""A glimpse of each tensor. Large ones are reduced inside the graph, while still in the cache."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import helper

from quantkit.graph.network import Network, Node, Tensor
from quantkit.graph.queries import channel_axes
from quantkit.graph.session import Session
from quantkit.observers.statistics import SUBSAMPLE, TensorSummary
from quantkit.utils.arrays import Feed, coprime_stride

FEWEST_REDUCED = 2**15  # elements
PARTS = ("__lows", "__highs", "__subsample")
START = "__start_{}"


class Summarizer:
    def __init__(
        self, network: Network, names: Sequence[str], is_uniform: bool, provider: str
    ) -> None:
        """`is_uniform`: all samples have the traced shapes. Either way gives the same result."""
        self._names, self._axes = names, channel_axes(network)
        sizes = {name: network.tensors[name].size for name in names if name in network.producer}
        large = (name for name, size in sizes.items() if is_uniform and size >= FEWEST_REDUCED)
        self._strides = {name: coprime_stride(sizes[name], SUBSAMPLE) for name in large}
        exposed = [n + part for n in sizes for part in (PARTS if n in self._strides else [""])]
        self._session = Session(
            self._reducing(network).exposing(exposed or network.outputs), provider=provider
        )

    def __call__(self, feed: Feed) -> dict[str, TensorSummary]:
        # It follows the data, not the sample's place in the list, so that any split agrees.
        offset = zlib.crc32(
            b"".join(a.ravel()[:: 1 + a.size // 1021].tobytes() for a in feed.values())
        )
        starts = {START.format(n): np.array([offset % n]) for n in set(self._strides.values())}
        found = feed | self._session.run(feed | starts)

        def summary(name: str) -> TensorSummary:
            if name not in self._strides:
                return TensorSummary.of(found[name], self._axes.get(name), offset)
            lows, highs, subsample = (found[name + part].copy() for part in PARTS)
            return TensorSummary(lows, highs, subsample, self._strides[name])

        return {name: summary(name) for name in self._names}

    def _reducing(self, network: Network) -> Network:
        nodes, constants, inputs = (
            list(network.nodes),
            dict(network.constants),
            dict(network.inputs),
        )

        def numbers(*values: int) -> str:
            constants[name := f"__numbers{values}"] = np.array(values, np.int64)
            return name

        # onnxruntime starts from the last node, so in this order each tensor is soon done with.
        for node in reversed(network.nodes):
            for name in (name for name in node.outputs if name in self._strides):
                tensor, stride = network.tensors[name], self._strides[name]
                axes = [axis for axis in range(tensor.rank or 0) if axis != self._axes.get(name)]
                start, flat = START.format(stride), f"{name}__flat"
                inputs[start] = Tensor(np.dtype(np.int64), (1,)).declared(start)
                as_input = network.opset >= 18
                given, told = ([name, numbers(*axes)], None) if as_input else ([name], axes)
                cut = [flat, start, numbers(tensor.size), numbers(0), numbers(stride)]
                added = (
                    helper.make_node("ReduceMin", given, [name + PARTS[0]], axes=told),
                    helper.make_node("ReduceMax", given, [name + PARTS[1]], axes=told),
                    helper.make_node("Reshape", [name, numbers(-1)], [flat]),
                    helper.make_node("Slice", cut, [name + PARTS[2]]),
                )
                nodes += map(Node, added)
        return replace(network, nodes=nodes, constants=constants, inputs=inputs)
