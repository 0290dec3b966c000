"""Write a graph in which some regions run as one chain for each group of channels."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from quantkit.algorithms.layer_blocks import ALL, dense_layers, write_layer_block
from quantkit.algorithms.rewritten import Lineage, Rewritten
from quantkit.algorithms.splitting.regions import Region
from quantkit.graph.channel_axis import constant_axis
from quantkit.graph.network import Network, Node
from quantkit.graph.operators import Kind
from quantkit.graph.provenance import part_name, with_splits
from quantkit.graph.queries import kind_of, operands
from quantkit.graph.writer import GraphWriter
from quantkit.targets.plan import Layer, Plan
from quantkit.utils.arrays import Array

Partition = tuple[Region, Array]  # with the group of each id


def split_regions(network: Network, plan: Plan, partitions: Sequence[Partition]) -> Rewritten:
    splitter = _Splitter(network, plan, partitions)
    for node in network.nodes:
        splitter.write(node)
    splits = {name: (splitter.axes[name], groups) for name, groups in splitter.groups.items()}
    return Rewritten(
        with_splits(splitter.writer.result(), splits, splitter.partial_sums),
        Lineage(splitter.replaced),
    )


class _Splitter:
    def __init__(self, network: Network, plan: Plan, partitions: Sequence[Partition]) -> None:
        self._network, self._dense = network, dense_layers(network, plan)
        self.writer = GraphWriter(network)
        self.groups = {
            n: groups[ids] for region, groups in partitions for n, ids in region.ids.items()
        }
        self.axes = {n: axis for region, _ in partitions for n, axis in region.axes.items()}
        self.replaced: dict[str, list[str]] = {}
        self._written: set[str] = set()
        self.partial_sums: list[str] = []

    def write(self, node: Node) -> None:
        if node.output in self._written:  # a MatMul's bias, which was written with it
            return
        if self.groups.keys().isdisjoint([*node.reads, node.output]):
            self.writer.nodes.append(node)
        elif node in self._dense:
            self._write_dense(self._dense[node])
        elif node.op == "Shape":
            self._write_shape(node)
        else:
            for group, channels in self._parts(node.output).items():
                self._write_channel_wise(node, group, channels)

    def _parts(self, name: str) -> dict[int, Array]:
        """The channels of each part; empty if the tensor is not split."""
        groups = self.groups.get(name, np.zeros(0, int))
        return {int(group): np.flatnonzero(groups == group) for group in np.unique(groups)}

    def _new_name(self, old: str, new: str) -> str:
        if new != old:
            self.replaced.setdefault(old, []).append(new)
        return new

    def _write_channel_wise(self, node: Node, group: int, channels: Array) -> None:
        network, axis, attributes = self._network, self.axes[node.output], {}
        output = self._new_name(node.output, part_name(node.output, group))
        inputs = []
        for index, name in enumerate(node.inputs):
            if name in self.groups:  # A Concat's branch may have no channel in this group.
                inputs += [part_name(name, group)] * (group in self.groups[name])
            elif name and (node.op, index) in (("Reshape", 1), ("Resize", 3)):
                inputs.append(
                    self.writer.shape_with_size(
                        name,
                        axis,
                        len(channels),
                        f"{output}_shape",
                        network.tensors[node.output].rank or 0,
                    )
                )
            elif name in network.constants and (
                name in operands(node) or kind_of(node) is Kind.POINTWISE
            ):
                along = (
                    0 if kind_of(node) is Kind.LAYER else constant_axis(network, node, name, axis)
                )
                values = network.constants[name]
                values = values if along is None else values.take(channels, along)
                inputs.append(
                    self.writer.constant(
                        self._new_name(
                            name,
                            f"{output}_{index}"
                            if len(network.readers[name]) > 1
                            else part_name(name, group),
                        ),
                        values,
                    )
                )
            else:
                inputs.append(name)
        if kind_of(node) is Kind.LAYER:
            attributes["group"] = len(channels)
        if node.op == "Concat" and len(inputs) == 1:
            self.writer.op("Identity", inputs, output)
        else:
            self.writer.nodes.append(
                node.changed(inputs, [output], part_name(node.name, group), **attributes)
            )

    def _write_shape(self, node: Node) -> None:
        [name], first = node.inputs, int(self.groups[node.inputs[0]][0])
        axes = range(self._network.tensors[name].rank or 0)[
            node.attributes.get("start") : node.attributes.get("end")
        ]
        if self.axes[name] not in axes:
            self.writer.nodes.append(node.changed([part_name(name, first)]))
            return
        self.writer.nodes.append(
            part := node.changed([part_name(name, first)], [part_name(node.output, first)])
        )
        self.writer.shape_with_size(
            part.output, axes.index(self.axes[name]), len(self.groups[name]), node.output, len(axes)
        )

    def _write_dense(self, layer: Layer) -> None:
        """Write one layer for each part of the output."""
        self._written.add(layer.output)
        if not (parts := self._parts(layer.output)):
            self._write_rows(layer, "", ALL)
        for group, rows in parts.items():
            self._write_rows(layer, part_name("", group), rows)

    def _write_rows(self, layer: Layer, suffix: str, rows: Array | slice) -> None:
        """If the input is split, write one layer for each of its parts, and add them up."""
        write = partial(write_layer_block, self.writer, layer, replaced=self.replaced, rows=rows)
        parts = self._parts(layer.data)
        if len(parts) <= 1:
            write(suffix, data=part_name(layer.data, *parts) if parts else layer.data)
            return
        # Every term gets a bias, which layer reconstruction can fit.
        terms = [
            write(
                f"{suffix}__term{group}",
                columns=columns,
                data=part_name(layer.data, group),
                bias_share=not index,
            )
            for index, (group, columns) in enumerate(parts.items())
        ]
        output = layer.output + suffix
        sums = [f"{output}__sum{index}" for index in range(1, len(terms) - 1)]
        for total, term, name in zip([terms[0], *sums], terms[1:], [*sums, output], strict=True):
            self.writer.op("Add", [total, term], self._new_name(layer.output, name))
        self.partial_sums += [*terms, *sums]
