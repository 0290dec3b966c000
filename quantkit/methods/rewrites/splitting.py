"""The rewrite `split`: run groups of channels as separate chains, each with its own scales.

From one dense layer to the next, no operator mixes two channels: there are only activations,
depthwise layers, pools, sums and Concats. So the channels of such a region can be sorted by range,
and cut into groups. That helps where equalization cannot pass, as at a Swish. A layer that reads
the region becomes one layer for each group, and their results are added. So no Concat forces the
groups back under one scale, and the number of multiply-adds stays the same.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantkit.arrays import Array
from quantkit.graph.channels import ChannelTracer, axis_after, constant_axis, joins_channels
from quantkit.graph.network import DisjointSets, Network, Node
from quantkit.graph.operators.layers import Linear
from quantkit.graph.operators.table import Kind
from quantkit.graph.provenance import part_name
from quantkit.graph.queries import kind_of, operands
from quantkit.methods.candidates import FloatModel, Rewritten
from quantkit.methods.noise import ChannelNoise
from quantkit.methods.rewrites.pricing import PricedRewrite, Pricing, Proposal
from quantkit.methods.rewrites.rewriting import ALL, Division, PartBuilder, dense_layers
from quantkit.quant.weights import Layer
from quantkit.targets.cost import Workload
from quantkit.targets.plan import Plan
from quantkit.targets.target import Target

MOST_ORDERS = 8  # the noisiest quantizers of a region, by whose ranges the channels are sorted
SHAPE_INPUTS = {"Reshape": 1, "Resize": 3}  # the input that holds the shape of the result


@dataclass(frozen=True, eq=False)
class Region:
    """Tensors between dense layers, in which no channel touches another."""

    count: int  # of ids
    ids: Mapping[str, Array]  # of each tensor's channels
    axes: Mapping[str, int]


@dataclass(frozen=True)
class Cut:
    """The ids of a region that move out of their group, into a new one."""

    region: Region
    ids: Array


class Splitting(PricedRewrite[Cut]):
    """Proposes the best cut of each region, and then the next best."""

    def propose(self) -> Iterator[Proposal[Cut]]:
        for cutter in self._cutters.values():
            yield from cutter.best_proposal()

    def propose_after(self, accepted: Cut) -> list[Proposal[Cut]]:
        cutter = self._cutters[accepted.region]
        cutter.apply(accepted)
        return cutter.best_proposal()

    def write(self, model: FloatModel, changes: Sequence[Cut]) -> Rewritten:
        groups = {cut.region: np.zeros(cut.region.count, int) for cut in changes}
        for cut in changes:
            groups[cut.region][cut.ids] = groups[cut.region].max() + 1
        return split_regions(model.network, model.plan, groups)

    @cached_property
    def _cutters(self) -> dict[Region, "_Cutter"]:
        model = self.pricing.model
        regions = find_regions(model.network, model.plan, self.pricing.frozen)
        return {region: _Cutter(region, self.pricing) for region in regions}


def find_regions(network: Network, plan: Plan, frozen: Collection[str]) -> list[Region]:
    """A region with a `frozen` tensor, or with an operator that cannot be split, is left out."""
    finder, dense = _RegionFinder(network), dense_layers(network, plan)
    for node in network.nodes:
        if node in dense:
            finder.cross_dense(dense[node])
        elif node.op != "Shape":
            finder.cross(node)
    return finder.regions(without={*frozen, *network.outputs})


def split_regions(network: Network, plan: Plan, groups: Mapping[Region, Array]) -> Rewritten:
    """Write each region as one chain for each group. `groups` has the group of each id."""
    divisions = {}
    for region, of_ids in groups.items():
        for name, ids in region.ids.items():
            divisions[name] = Division(region.axes[name], of_ids[ids])
    builder, dense = _ChainBuilder(network, divisions), dense_layers(network, plan)
    written = set()  # A MatMul's bias is written together with it.
    for node in network.nodes:
        if node.output in written:
            continue
        if divisions.keys().isdisjoint([*node.reads, node.output]):
            builder.add(node)
        elif node in dense:
            builder.write_dense(dense[node])
            written.add(dense[node].output)
        elif node.op == "Shape":
            builder.write_shape(node)
        else:
            builder.write_channel_wise(node)
    return builder.rewritten(builder.partial_sums)


class _RegionFinder:
    """Traces the output channels of each dense layer, while they stay together on one axis."""

    def __init__(self, network: Network) -> None:
        self._network, self._tracer = network, ChannelTracer(network)
        self._axes: dict[str, int] = {}
        self._linked: DisjointSets[str] = DisjointSets()
        self._blocked: set[str] = set()

    def cross_dense(self, layer: Layer) -> None:
        linear, output = Linear(layer.node, ()), layer.node.output
        sizes = self._network.tensors[output].sizes
        if not sizes:
            self._blocked.add(layer.data)
            return
        if layer.data in self._axes and self._axes[layer.data] != linear.input_axis % len(sizes):
            self._blocked.add(layer.data)
        axis = linear.output_axis % len(sizes)
        self._add(output, self._tracer.new_ids(sizes[axis]), axis, sources=[])

    def cross(self, node: Node) -> None:
        sources = [name for name in node.reads if name in self._axes]
        if not sources:
            return
        axis = self._axis_after(node, sources)
        if axis is not None and kind_of(node) is Kind.LAYER:
            self._add(node.output, self._ids(sources[0], axis), axis, sources)
        elif axis is not None and self._tracer.follow(node):
            self._add(node.output, self._ids(node.output, axis), axis, sources)
        else:
            self._blocked.update(sources)

    def regions(self, without: Collection[str]) -> list[Region]:
        merged, regions = self._tracer.representatives(), []
        for names in self._linked.groups():
            if self._blocked.isdisjoint(names) and set(names).isdisjoint(without):
                traced = {name: merged[self._tracer.of(name).ravel()] for name in names}
                known = np.unique(np.concatenate(list(traced.values())))
                ids = {name: np.searchsorted(known, traced[name]) for name in names}
                regions.append(Region(len(known), ids, {name: self._axes[name] for name in names}))
        return regions

    def _axis_after(self, node: Node, sources: Sequence[str]) -> int | None:
        """Return the channel axis of the result, or None if the node cannot be split."""
        network = self._network
        # An Expand may have the number of channels in its shape, at any place.
        if not kind_of(node) or len(node.outputs) > 1 or node.op == "Expand":
            return None
        others = set(operands(node)) - set(sources)
        if not network.constants.keys() >= others or (others and node.op == "Concat"):
            return None
        axes = {self._axes[name] for name in sources}
        if len(axes) == 1 and joins_channels(network, node, *axes):
            return axes.pop()
        if axes == {1} and _is_depthwise(network, node):
            return 1
        after = {axis_after(network, node, name, self._axes[name]) for name in sources}
        return after.pop() if len(after) == 1 else None

    def _ids(self, name: str, axis: int) -> Array:
        shape = self._network.tensors[name].shape or ()
        return self._tracer.merge_positions(name, axis, shape[axis] or 0)

    def _add(self, name: str, ids: Array, axis: int, sources: Sequence[str]) -> None:
        self._tracer.assign(name, ids, axis)
        self._axes[name] = axis
        self._linked.join(name, *sources)


def _is_depthwise(network: Network, node: Node) -> bool:
    linear = Linear.of(network, node)
    return bool(linear and linear.groups > 1 and linear.shape[:2] == (linear.groups, 1))


@dataclass(frozen=True)
class _RegionOp:
    """An op that reads or writes a region, with the number of its channels that have each id."""

    workload: Workload
    inputs: Array | None  # None if they are outside the region
    outputs: Array | None

    def costs_of_prefixes(self, order: Array, target: Target) -> Array:
        """For each n, return the time of this op with only the first n ids in this order."""
        whole = self.workload
        inputs = whole.inputs if self.inputs is None else self.inputs[order].cumsum()
        outputs = whole.outputs if self.outputs is None else self.outputs[order].cumsum()
        costs = replace(whole, inputs=inputs, outputs=outputs).cost(target)
        return np.asarray(costs * (inputs * outputs > 0))


class _Cutter:
    """Holds the groups of one region, and the best way to cut each of them."""

    def __init__(self, region: Region, pricing: Pricing) -> None:
        self._region, self._groups = region, np.zeros(region.count, int)
        self._target = pricing.model.target
        self._noises = list(_divided_noises(region, pricing))
        self._loudest = sorted(self._noises, key=ChannelNoise.total)[-MOST_ORDERS:]
        self._ops: list[_RegionOp] = []
        # Each group adds a term and a sum to every layer that reads the region.
        self._sum_cost = self._sum_noise = 0.0
        for fused, workload in pricing.work.items():
            inputs = self._channel_counts(fused.nodes[0].inputs)
            outputs = self._channel_counts(fused.outputs[:1])
            if inputs is not None or outputs is not None:
                self._ops.append(_RegionOp(workload, inputs, outputs))
            if inputs is not None and workload.is_dense_layer:
                self._sum_cost += workload.elementwise(operands=2).cost(self._target)
                if result := pricing.noise.activations.get(fused.outputs[0]):
                    self._sum_noise += result.total()
        self._best_cuts = {0: self._best_cut(0)}  # by group

    def best_proposal(self) -> list[Proposal[Cut]]:
        """Return the cut with the most gain for its cost, if there is any."""
        cuts = [cut for cut in self._best_cuts.values() if cut]
        return [max(cuts, key=Proposal.gain_per_cost)] if cuts else []

    def apply(self, cut: Cut) -> None:
        old, new = int(self._groups[cut.ids[0]]), len(self._best_cuts)
        self._groups[cut.ids] = new
        for group in (old, new):
            self._best_cuts[group] = self._best_cut(group)

    def _channel_counts(self, names: Sequence[str]) -> Array | None:
        """Count the channels with each id, in the first of these tensors that the region has."""
        for name in names:
            if name in self._region.ids:
                return np.bincount(self._region.ids[name], minlength=self._region.count)
        return None

    def _best_cut(self, group: int) -> Proposal[Cut] | None:
        """Sort the group by each quantizer's ranges in turn, and try every cut in that order."""
        members = np.flatnonzero(self._groups == group)
        if len(members) < 2:
            return None
        cuts, tensors = [], list(self._region.ids)
        for noise in self._loudest:
            order = members[np.argsort((noise.lows - noise.highs)[members], kind="stable")]
            gains = -_added_by_cut(self._prefix_noises, order) - self._sum_noise
            costs = np.maximum(_added_by_cut(self._prefix_costs, order) + self._sum_cost, 1)
            last = int((gains / costs).argmax())
            if gains[last] > 0:
                cut = Cut(self._region, order[: last + 1])
                cuts.append(Proposal(cut, tensors, float(gains[last]), float(costs[last])))
        return max(cuts, key=Proposal.gain_per_cost, default=None)

    def _prefix_noises(self, order: Array) -> Array:
        return np.asarray(np.sum([noise.of_prefixes(order) for noise in self._noises], axis=0))

    def _prefix_costs(self, order: Array) -> Array:
        total = np.zeros(len(order))
        for op in self._ops:
            total += op.costs_of_prefixes(order, self._target)
        return total


def _added_by_cut(of_prefixes: Callable[[Array], Array], order: Array) -> Array:
    """For each place to cut `order`, return the two groups' figure minus that of the whole."""
    first, second = of_prefixes(order), of_prefixes(order[::-1])[::-1]
    return np.asarray(first[:-1] + second[1:] - first[-1])


def _divided_noises(region: Region, pricing: Pricing) -> Iterator[ChannelNoise]:
    """Yield every quantizer that a cut would divide, with its channels in the order of the ids."""
    noise = pricing.noise
    for group in pricing.model.plan.groups:
        names = [n for n in group.sources if n in region.ids and n in noise.activations]
        if names and all(len(noise.activations[n].lows) == len(region.ids[n]) for n in names):
            joined = ChannelNoise.joined([noise.activations[name] for name in names])
            yield joined.by_id(np.concatenate([region.ids[name] for name in names]), region.count)
    for layer in noise.rows:
        if layer.output in region.ids:
            yield noise.rows[layer].by_id(region.ids[layer.output], region.count)
        elif layer.data in region.ids:
            yield noise.columns[layer].by_id(region.ids[layer.data], region.count)


class _ChainBuilder(PartBuilder):
    """Writes each node of a region once for each group of channels."""

    def __init__(self, network: Network, divisions: Mapping[str, Division]) -> None:
        super().__init__(network, divisions)
        self.partial_sums: list[str] = []

    def write_dense(self, layer: Layer) -> None:
        """Write one layer for each part of the output."""
        if layer.output not in self.divisions:
            self._write_rows(layer, "", ALL)
        for group in self._groups(layer.output):
            rows = self.divisions[layer.output].channels(group)
            self._write_rows(layer, part_name("", group), rows)

    def write_channel_wise(self, node: Node) -> None:
        for group in self._groups(node.output):
            output = self.standing_for(node.output, part_name(node.output, group))
            inputs = self._inputs(node, group)
            if node.op == "Concat" and len(inputs) == 1:
                self.op("Identity", *inputs, output=output)
                continue
            part = node.changed(inputs, [output], part_name(node.name, group))
            if kind_of(node) is Kind.LAYER:
                part = part.changed(group=len(self.divisions[node.output].channels(group)))
            self.add(part)

    def write_shape(self, node: Node) -> None:
        """Read the shape of one part, and put the number of all channels into it."""
        [whole] = node.inputs
        axis, groups = self.divisions[whole]
        group = int(groups[0])
        start, end = node.attributes.get("start"), node.attributes.get("end")
        axes = range(self.network.tensors[whole].rank or 0)[start:end]
        if axis not in axes:
            self.add(node.changed([part_name(whole, group)]))
            return
        shape = self.add(node.changed([part_name(whole, group)], [part_name(node.output, group)]))
        self.shape_with_size(shape, len(axes), axes.index(axis), len(groups), node.output)

    def _groups(self, name: str) -> list[int]:
        """Return the groups that have channels of this tensor; none if it is not split."""
        return sorted(set(self.divisions[name].parts.tolist())) if name in self.divisions else []

    def _inputs(self, node: Node, group: int) -> list[str]:
        inputs = []
        for index, name in enumerate(node.inputs):
            has_channels = name in operands(node) or kind_of(node) is Kind.POINTWISE
            if name in self.divisions:
                if group in self.divisions[name].parts:  # A Concat's branch may have no such part.
                    inputs.append(part_name(name, group))
            elif name and SHAPE_INPUTS.get(node.op) == index:
                inputs.append(self.shape_of_part(name, node.output, group))
            elif name in self.network.constants and has_channels:
                inputs.append(self._write_constant(node, index, group))
            else:
                inputs.append(name)
        return inputs

    def _write_constant(self, node: Node, index: int, group: int) -> str:
        """Write a copy of a constant input, with only the channels of one group."""
        network, name, division = self.network, node.inputs[index], self.divisions[node.output]
        values = network.constants[name]
        axis = constant_axis(network, node, name, division.axis)
        if axis is not None:
            values = values.take(division.channels(group), axis)
        is_shared = len(network.readers[name]) > 1
        new = f"{part_name(node.output, group)}_{index}" if is_shared else part_name(name, group)
        return self.add_constant(self.standing_for(name, new), values)

    def _write_rows(self, layer: Layer, suffix: str, rows: Array | slice) -> None:
        """If the input is split, write one layer for each of its parts, and add them up."""
        groups = self._groups(layer.data)
        if len(groups) < 2:
            data = part_name(layer.data, groups[0]) if groups else layer.data
            self.layer_block(layer, suffix, data, rows)
            return
        terms: list[str] = []
        for group in groups:  # Every term gets a bias, which layer reconstruction can fit.
            data, columns = part_name(layer.data, group), self.divisions[layer.data].channels(group)
            term = self.layer_block(
                layer, f"{suffix}__term{group}", data, rows, columns, keeps_bias=not terms
            )
            terms.append(term)
        output = layer.output + suffix
        sums = [f"{output}__sum{index}" for index in range(1, len(terms) - 1)]
        total = terms[0]
        for term, name in zip(terms[1:], [*sums, output], strict=True):
            total = self.op("Add", total, term, output=self.standing_for(layer.output, name))
        self.partial_sums += [*terms, *sums]
