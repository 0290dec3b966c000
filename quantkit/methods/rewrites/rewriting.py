"""What rewrites share: writing a tensor in parts, and planning and observing the new graph."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from quantkit.arrays import Array, merged
from quantkit.engine.collect import DerivedStatistics, observe_again
from quantkit.engine.samples import Samples
from quantkit.engine.statistics import Statistics
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.layers import Linear
from quantkit.graph.operators.table import FloatReason
from quantkit.graph.provenance import part_name, stored_provenance, with_splits
from quantkit.graph.queries import broadcasts_into, weight_axis
from quantkit.graph.shapes import trace_with_ranks
from quantkit.methods.candidates import (
    MOST_REOBSERVED,
    TRIAL_SAMPLES,
    Candidate,
    FloatModel,
    Lineage,
    Rewritten,
)
from quantkit.quant.weights import Layer
from quantkit.targets.plan import Exempt, FusedOp, Plan
from quantkit.targets.planner import make_plan

ALL = slice(None)


class Division(NamedTuple):
    """How one tensor is divided into parts."""

    axis: int
    parts: Array  # the part of each channel

    def channels(self, part: int) -> Array:
        return np.flatnonzero(self.parts == part)


class PartBuilder(NetworkBuilder):
    """Writes a network in which some tensors are divided, and notes what stands for each."""

    def __init__(self, network: Network, divisions: Mapping[str, Division]) -> None:
        super().__init__(network)
        self.divisions = divisions
        self._replaced: dict[str, list[str]] = defaultdict(list)

    def standing_for(self, old: str, new: str) -> str:
        """Note that the tensor `new` does some of the work of `old`, and return `new`."""
        if new != old:
            self._replaced[old].append(new)
        return new

    def layer_block(
        self,
        layer: Layer,
        suffix: str,
        data: str,
        rows: Array | slice = ALL,
        columns: Array | slice = ALL,
        keeps_bias: bool = True,
    ) -> str:
        """Write a dense layer with only these output and input channels, and return its output.

        The new names are the old ones plus `suffix`. Without `keeps_bias`, the bias is zero.
        """
        constants, axis = self.network.constants, weight_axis(layer.node)
        nodes = layer_nodes(self.network, layer)
        own = [layer.weight, layer.bias, *(node.output for node in nodes)]
        names = {old: self.standing_for(old, old + suffix) for old in own if old}
        weight = np.moveaxis(constants[layer.weight], axis, 0)
        self.add_constant(names[layer.weight], np.moveaxis(weight[rows][:, columns], 0, axis))
        if layer.bias:
            bias = np.broadcast_to(constants[layer.bias], len(weight))
            self.add_constant(names[layer.bias], bias[rows] * keeps_bias)
        names[layer.data] = data
        for node in nodes:
            self.add(node.renamed(names).changed(name=node.name + suffix))
        return names[layer.output]

    def shape_with_size(self, shape: str, rank: int, axis: int, size: int, name: str) -> str:
        """Write a copy of a shape tensor, constant or computed, with another size for one axis."""
        is_axis = np.arange(rank) == axis
        if shape in self.constants:
            return self.add_constant(name, np.where(is_axis, size, self.constants[shape]))
        mask = self.add_constant(f"{name}_mask", (~is_axis).astype(np.int64))
        others = self.op("Mul", shape, mask, output=f"{name}_others")
        own = self.add_constant(f"{name}_size", is_axis * np.int64(size))
        return self.op("Add", others, own, output=name)

    def shape_of_part(self, shape: str, whole: str, part: int) -> str:
        """Write the shape of one part of a tensor, given the tensor that holds its whole shape."""
        division, rank = self.divisions[whole], self.network.tensors[whole].rank or 0
        size, name = len(division.channels(part)), f"{part_name(whole, part)}_shape"
        return self.shape_with_size(shape, rank, division.axis, size, name)

    def rewritten(self, partial_sums: Sequence[str] = ()) -> Rewritten:
        network = with_splits(without_dead_code(self.result()), self.divisions, partial_sums)
        return Rewritten(network, Lineage(dict(self._replaced)))


def planned(old: FloatModel, rewritten: Rewritten) -> FloatModel:
    """Return the new model. It lacks the statistics of new and changed tensors."""
    network = rewritten.network
    if not network.producer.keys() | network.constants.keys() <= network.tensors.keys():
        shapes = {name: old.network.tensors[name].shape or () for name in network.inputs}
        network = trace_with_ranks(network, shapes, old.examples[0])
    exempt = {
        **rewritten.exempt,
        **carried_over(old.plan_options.exempt, network, rewritten.lineage),
    }
    options = replace(old.plan_options, exempt=exempt)
    statistics = old.statistics.items()
    return replace(
        old,
        network=network,
        plan_options=options,
        plan=make_plan(network, old.target, options),
        statistics={name: each for name, each in statistics if name not in rewritten.stale},
        lineage=old.lineage | rewritten.lineage,
        factors={},
    )


def observed(model: FloatModel, fitting: Samples, validation: Samples) -> FloatModel:
    """Add the statistics that a planned model lacks."""
    network = model.network
    derived = DerivedStatistics(network, model.plan)
    names = [name for name in derived.measured if name not in model.statistics]
    few = model.affordable(fitting, TRIAL_SAMPLES)
    partly_observed = names if len(few) < min(len(fitting), MOST_REOBSERVED) else ()
    of_fitting = observe_again(network, names, few, model.is_batchable)
    of_fitting |= _extended_parts(network, of_fitting, model.statistics)
    of_all = merged([of_fitting, observe_again(network, names, validation, model.is_batchable)])
    return replace(
        model,
        statistics=derived.completed({**model.statistics, **of_fitting}),
        all_statistics=derived.completed({**model.all_statistics, **of_all}),
        partly_observed=model.partly_observed.union(partly_observed),
    )


def carried_over(exempt: Exempt, network: Network, lineage: Lineage) -> Exempt:
    """Return what had to stay in float, under the nodes and names of the new graph."""
    carried: dict[Node | str, FloatReason] = {}
    for key, reason in exempt.items():
        if isinstance(key, str):
            carried |= dict.fromkeys(lineage.current_names(key), reason)
        else:
            nodes = map(network.producer.get, lineage.current_names(key.output))
            carried |= dict.fromkeys(filter(None, nodes), reason)
    return carried


def without_unit_scales(candidate: Candidate) -> Candidate:
    """Remove each Mul by ones from a finished model. Its quantized values stay the same.

    Rewrites add such Muls for equalization to fill, and rotation leaves ones as a normalization's
    gain. The plan is edited and not made again, because the encodings must still fit it.
    """
    new_nodes = _nodes_without_unit_scales(candidate)
    if all(new_nodes.get(node) is node for node in candidate.network.nodes):
        return candidate
    network = without_dead_code(replace(candidate.network, nodes=list(new_nodes.values())))
    kept = [fused for fused in candidate.plan.fused_ops if fused.nodes[0] in new_nodes]
    plan = replace(candidate.plan, fused_ops=[_with_nodes(fused, new_nodes) for fused in kept])
    model = replace(candidate.model, network=network, plan=plan)
    encodings = candidate.encodings.only([*candidate.encodings.tensors, *network.constants])
    return replace(candidate, model=model, encodings=encodings)


def dense_layers(network: Network, plan: Plan) -> dict[Node, Layer]:
    """Return the layers in which every output channel reads every input channel."""
    layers = {}
    for fused in plan.fused_ops:
        if fused.layer:
            linear = Linear.of(network, fused.layer.node)
            if linear and linear.groups == 1:
                layers[fused.layer.node] = fused.layer
    return layers


def layer_nodes(network: Network, layer: Layer) -> list[Node]:
    """Return the layer's node, and for a MatMul also the Add of its bias."""
    return list(dict.fromkeys([layer.node, network.producer[layer.output]]))


def _extended_parts(
    network: Network, of_parts: Mapping[str, Statistics], of_wholes: Mapping[str, Statistics]
) -> dict[str, Statistics]:
    """Return the statistics of parts, extended to what is known of their whole tensors."""
    extended = {}
    for split in stored_provenance(network).splits:
        for whole, group in product(split.tensors, set(split.groups)):
            part, channels = part_name(whole, group), np.equal(split.groups, group)
            if whole in of_wholes and part in of_parts:
                extended[part] = of_parts[part].extended_to_channels(of_wholes[whole], channels)
    return extended


def _nodes_without_unit_scales(candidate: Candidate) -> dict[Node, Node]:
    """Return the new version of each node that stays, in the order of the graph."""
    network, plan = candidate.network, candidate.plan
    needed = {*candidate.encodings.tensors, *network.outputs, *plan.results}
    for node in network.nodes:  # A body reads these by their names.
        needed.update(set(node.reads) - set(node.inputs))
    builder = NetworkBuilder(network)
    new_nodes = {node: node for node in network.nodes}
    names: dict[str, str] = {}  # the new name of each renamed tensor
    for fused in plan.fused_ops:
        node = fused.nodes[0]
        source = _unchanged_input(network, node) if len(fused.nodes) == 1 else None
        if not source:
            continue
        is_private = source in network.producer and network.sole_reader(source)
        if node.output not in needed:
            names[node.output] = names.get(source, source)
            del new_nodes[node]
        elif is_private and source not in needed and source not in names:
            names[source] = node.output
            del new_nodes[node]
        else:  # Both tensors are needed, each with its own encoding.
            builder.op("Identity", source, output=node.output, name=node.name)
            new_nodes[node] = builder.nodes[-1]
    return {node: new.renamed(names) for node, new in new_nodes.items()}


def _unchanged_input(network: Network, node: Node) -> str | None:
    """Return the other input of a Mul by ones."""
    if node.op != "Mul":
        return None
    for data, other in (node.inputs, node.inputs[::-1]):
        ones, shape = network.constants.get(other), network.tensors[data].shape
        if ones is not None and (ones == 1).all() and broadcasts_into(ones.shape, shape):
            return data
    return None


def _with_nodes(fused: FusedOp, new_nodes: Mapping[Node, Node]) -> FusedOp:
    nodes = tuple(new_nodes[node] for node in fused.nodes)
    if not fused.layer:
        return replace(fused, nodes=nodes)
    outputs = {node.output: new_nodes[node].output for node in fused.nodes}
    layer = replace(fused.layer, node=nodes[0], output=outputs[fused.layer.output])
    return replace(fused, nodes=nodes, layer=layer)
