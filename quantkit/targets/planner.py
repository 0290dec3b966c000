"""Apply a target to a graph: fuse its nodes, make its plan, and find what would be rejected."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from quantkit.formatting import shape_text
from quantkit.graph.network import Network, Node, outputs_of
from quantkit.graph.operators.table import FloatReason, Kind, Trait
from quantkit.graph.provenance import INSIDE_NORM
from quantkit.graph.queries import (
    NORM_OPERATORS,
    after_layers,
    closed_norms,
    feeding_layers,
    is_elementwise,
    kind_of,
    only_moves,
    operands,
    weight_axis,
)
from quantkit.quant.weights import Layer
from quantkit.targets.coordinates import coordinate_arithmetic
from quantkit.targets.decode import (
    float_expectations,
    with_decode,
    with_float_concats,
    with_logit_limits,
)
from quantkit.targets.float_fallback import mark_floats
from quantkit.targets.forms import forms_of
from quantkit.targets.plan import FusedOp, Plan, PlanOptions
from quantkit.targets.sharing import float_states, group_encodings, with_whole_states
from quantkit.targets.target import Target

# An operator that is in float for one of these reasons is not a part of the decoding.
_NOT_DECODING = (
    FloatReason.NORMALIZATION,
    FloatReason.PROMOTED,
    FloatReason.RECURRENT_STATE,
    FloatReason.FLOAT_NEIGHBOURS,
)

LONGEST_ACTIVATION = 12  # nodes


def make_plan(network: Network, target: Target, plan_options: PlanOptions) -> Plan:
    plan_options = with_whole_states(network, plan_options)
    unmarked = fuse(network, target)
    fused_ops = mark_floats(network, unmarked, target, plan_options)
    states = float_states(network, fused_ops, plan_options)
    positions = {
        **coordinate_arithmetic(network, fused_ops),
        **float_expectations(network, fused_ops),
    }
    if states or positions:
        exempt = {**positions, **plan_options.exempt, **states}
        plan_options = replace(plan_options, exempt=exempt)
        fused_ops = mark_floats(network, unmarked, target, plan_options)
    fused_ops = _with_weight_widths(network, fused_ops, target, plan_options)
    results = _results(network, fused_ops)
    before_results = outputs_of(network.upstream(results))
    # The results are found first, so that an error still counts after a Sigmoid, not before it.
    if not target.float_operators:
        fused_ops = with_decode(network, fused_ops)
    elif target.rounds == "all":
        fused_ops = with_float_concats(network, fused_ops)
    groups = group_encodings(network, fused_ops, target, plan_options)
    return Plan(
        fused_ops,
        with_logit_limits(network, fused_ops, groups),
        results,
        before_results,
        quantizes_all=target.rounds == "all",
        skipped=_skipped(network, fused_ops, target),
        promoted=plan_options.promoted,
    )


def refusals(network: Network, target: Target) -> Iterator[str]:
    """Yield one message for each operator or input shape that the target rejects."""
    refused = [node for node in network.nodes if {node.op, *forms_of(node)} & {*target.refused}]
    if refused and not target.float_operators:
        on_host = make_plan(network, target, PlanOptions()).decoded
        refused = [node for node in refused if node.output not in on_host]
    for node in refused:
        forms = "".join(f", a {form}" for form in forms_of(node) if form in target.refused)
        yield f"{target.name} cannot run {node}{forms}. Cut the model before it with --outputs."
    for name in network.inputs:
        tensor = network.tensors[name]
        if target.static_shapes and tensor.sizes is None:
            yield (
                f"{target.name} needs fixed shapes, but input {name!r} is "
                f"{shape_text(tensor.shape)}. Give --input-shape."
            )


def fuse(network: Network, target: Target) -> list[FusedOp]:
    """Return the fused ops in execution order.

    Each is at the position of its last node, so all its inputs are computed before it.
    """
    fused_ops: dict[Node, FusedOp] = {}
    taken: set[Node] = set()
    order = {node: index for index, node in enumerate(network.nodes)}
    gated = (_gated(network, node, order) for node in network.nodes if node.op in target.gates)
    layers = (_layer(network, node, target, taken) for node in network.nodes)
    singles = map(_single, network.nodes)
    for fused in chain(_norms(network, target), gated, layers, singles):
        if fused and taken.isdisjoint(fused.nodes):
            taken.update(fused.nodes)
            fused_ops[fused.nodes[-1]] = fused
    return [fused_ops[node] for node in network.nodes if node in fused_ops]


def _norms(network: Network, target: Target) -> Iterator[FusedOp]:
    if target.fuses_norms:
        yield from (FusedOp(norm.nodes) for norm in closed_norms(network))
    for node in network.nodes:  # Each factor of a spelled norm is looked up in one table.
        if node.op == "Pow" and INSIDE_NORM in node.output:
            add = network.producer[node.inputs[0]]
            yield FusedOp((network.producer[add.inputs[0]], add, node))


def _single(node: Node) -> FusedOp:
    """A normalization that `_norms` has not taken runs in float."""
    return FusedOp((node,), None, FloatReason.NORMALIZATION if node.op in NORM_OPERATORS else None)


def _with_weight_widths(
    network: Network, fused_ops: Sequence[FusedOp], target: Target, plan_options: PlanOptions
) -> list[FusedOp]:
    """Give more bits to the weights of the first and last layers, and to promoted weights.

    A first layer has no layer before it, and a last layer has none after it.
    """
    after, before = after_layers(network), feeding_layers(network)

    def with_width(fused: FusedOp) -> FusedOp:
        layer = fused.layer
        if not layer:
            return fused
        is_inner = layer.data in after and layer.output in before
        spec = layer.spec if is_inner else target.first_and_last_spec
        return replace(fused, layer=replace(layer, spec=plan_options.spec_of([layer.weight], spec)))

    return list(map(with_width, fused_ops))


def _skipped(network: Network, fused_ops: Sequence[FusedOp], target: Target) -> list[str]:
    """Return the layer outputs that the compiler does not quantize, as it fuses their consumer."""
    quantized = [fused for fused in fused_ops if not fused.float_reason]
    layer_outputs = {fused.layer.output for fused in quantized if fused.layer}
    rounded = {name for fused in quantized for name in fused.outputs}
    fusable = (layer_outputs & rounded) - network.outputs.keys()
    skipped = []
    for fused in quantized:
        if fused.nodes[0].op not in target.skips_rounding_before:
            continue
        for name in fused.nodes[0].inputs:
            if name in fusable and set(network.readers[name]) <= set(fused.nodes):
                skipped.append(name)
                break  # It is fused into one layer only.
    return skipped


def _results(network: Network, fused_ops: Sequence[FusedOp]) -> list[str]:
    """Return the tensors at which the error is measured: the outputs, before any float decoding.

    A decoded output mixes pixel coordinates with scores, and the coordinates would dominate its
    error.
    """
    feeding, results = feeding_layers(network), dict.fromkeys(network.outputs)
    for fused in reversed(fused_ops):
        node = fused.nodes[0]
        decodes = fused.float_reason and fused.float_reason not in _NOT_DECODING
        is_tail = decodes and not fused.layer and feeding.isdisjoint(fused.outputs)
        if is_tail and not node.has(Trait.READS_SHAPE) and results.keys() & fused.outputs:
            data = [n for n in node.reads if n in network.live and n in network.producer]
            results = {n: None for n in (*results, *data) if n not in fused.outputs}
    floats = [n for n in results if n in network.live and network.tensors[n].dtype == np.float32]
    caches = _caches(network)
    return [name for name in floats if name not in caches] or floats


def _caches(network: Network) -> set[str]:
    """Return the outputs that hand on an input's values, and that a layer reads too.

    Those are attention's past keys and values. Their errors count in the other outputs already. As
    results, they would hide those errors, because they are many, and mostly exact copies.
    """
    copies = set(network.inputs)
    for node in network.nodes:
        if only_moves(network, node) and copies.intersection(operands(node)):
            copies.update(node.outputs)
    return copies & network.outputs.keys() & feeding_layers(network)


def _layer(network: Network, node: Node, target: Target, taken: Collection[Node]) -> FusedOp | None:
    """Fuse a node that has a constant weight with its bias and its activation."""
    if kind_of(node) is not Kind.LAYER or node.inputs[0] in network.constants:
        return None
    if any(name and name not in network.constants for name in node.inputs[1:]):
        return None
    nodes, bias = [node], node.input(2) or None
    add = network.sole_reader(node.output)
    if node.op == "MatMul" and add and add.op == "Add":
        other = add.inputs[1] if add.inputs[0] == node.output else add.inputs[0]
        columns = network.constants[node.inputs[1]].shape[1:][-1:]
        if other in network.constants and network.constants[other].shape == columns:
            nodes, bias = [node, add], other
    scale_count = _scale_count(network, node, bias, target)
    layer = Layer(node, bias, nodes[-1].output, target.weight_spec, scale_count)
    activation = network.sole_reader(layer.output)
    can_fuse = activation and activation not in taken and activation.op in target.fused_activations
    if activation and can_fuse and network.live.isdisjoint(activation.inputs[1:]):
        nodes.append(activation)
    return FusedOp(tuple(nodes), layer)


def _scale_count(network: Network, node: Node, bias: str | None, target: Target) -> int:
    shape, groups = network.constants[node.inputs[1]].shape, node.attributes.get("group", 1)
    # ONNX allows one axis for scales, but no single axis holds these layers' output channels.
    is_grouped_transpose = node.op == "ConvTranspose" and groups > 1
    is_not_a_matrix = node.op == "MatMul" and len(shape) != 2
    granularity = target.weight_spec.granularity
    if granularity == "tensor" or is_grouped_transpose or is_not_a_matrix:
        return 1
    channels = shape[weight_axis(node)]
    if bias and network.constants[bias].shape != (channels,):
        return 1
    return int(groups if granularity == "group" and groups > 1 else max(channels, 1))


def _gated(network: Network, gate: Node, order: Mapping[Node, int]) -> FusedOp | None:
    """Match `x * gate(x)`, with scalar arithmetic around the gate: Swish, Mish or either GELU."""
    product = network.sole_reader(gate.output)
    while product and is_elementwise(network, product):
        product = network.sole_reader(product.output)
    if not (product and product.op == "Mul"):
        return None
    # Follow both factors backwards, the later node first, until they meet in one tensor.
    nodes, frontier = {product}, set(network.live.intersection(product.inputs))
    while len(frontier) > 1 and len(nodes) <= LONGEST_ACTIVATION:
        producers = [network.producer[name] for name in frontier if name in network.producer]
        node = max(producers, key=order.__getitem__, default=None)
        if node is None or not _is_scalar_arithmetic(network, node):
            return None
        if node.output in network.outputs or not nodes.issuperset(network.readers[node.output]):
            return None
        nodes.add(node)
        frontier = (frontier - {node.output}) | network.live.intersection(node.inputs)
    last = network.sole_reader(product.output)
    if last and last.op == "Mul" and is_elementwise(network, last) and len(nodes) > 2:
        nodes.add(last)  # GELU's factor of 0.5
    return FusedOp(tuple(sorted(nodes, key=order.__getitem__))) if len(frontier) == 1 else None


def _is_scalar_arithmetic(network: Network, node: Node) -> bool:
    fixed_inputs = (name for name in node.inputs if name and name not in network.live)
    others = map(network.constants.get, fixed_inputs)
    is_simple = kind_of(node) in (Kind.POINTWISE, Kind.ARITHMETIC) or node.op == "Pow"
    return is_simple and all(value is not None and value.size == 1 for value in others)
