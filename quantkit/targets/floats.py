"""Decide which steps stay in float, and why."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantkit.errors import QuantkitError, suggestion
from quantkit.float_operators import CONVERTS, FLOAT_OPERATORS, NOT_DATA
from quantkit.graph.network import Network, Node
from quantkit.operators import OPERATORS, Kind, feeding_layers, kind_of, operands
from quantkit.targets.plan import Step
from quantkit.targets.target import Target
from quantkit.targets.unfit import masked_scores, parameters

ASKED = "kept in float on request"
SHAPES = "shape arithmetic"
DECODE = "decoding after the last layer, where one scale may not hold both pixels and scores"
NOT_FINITE = "its values are not finite, or stand in for infinity"
STEERS = "it computes a parameter of another operator, which must be exact"
MOVES = "it only moves values that are in float"
# The reasons that call for no action.
BY_DESIGN = (ASKED, MOVES, NOT_FINITE, STEERS, NOT_DATA, CONVERTS)

# Past this, a value is a stand-in for infinity, as in an attention mask.
LARGEST_VALUE = 1e30

# What must stay in float, with the reason: nodes, and tensors by name.
Exempt = Mapping[Node | str, str]


def requested(network: Network, patterns: Sequence[str]) -> dict[Node | str, str]:
    """Only * and ? are special in a pattern: names often hold brackets."""
    names: dict[Node | str, str] = {node: node.name for node in network.nodes}
    names |= {name: name for name in (*network.inputs, *network.producer, *network.constants)}
    found: dict[Node | str, str] = {}
    for pattern in patterns:
        rule = re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL)
        if not (matches := {key: ASKED for key, name in names.items() if rule.fullmatch(name)}):
            raise QuantkitError(
                f"--keep-float {pattern!r} matches no node or tensor of the prepared graph."
                + (suggestion(pattern, names.values()) or " Use * for any part of a name.")
            )
        found |= matches
    return found


def mark_floats(
    network: Network, steps: Sequence[Step], target: Target, exempt: Exempt
) -> list[Step]:
    exact = parameters(network)
    steering = [node for node in network.nodes if exact.issuperset(node.outputs)]
    exempt = {
        **dict.fromkeys(steering, STEERS),
        **dict.fromkeys(masked_scores(network), NOT_FINITE),
        **exempt,
    }
    reasons = {step: _own_reason(network, step, target, exempt) for step in steps}
    before_layers = feeding_layers(network)
    made_in_float: set[str] = set()
    for step in steps:
        node = step.nodes[0]
        is_tail = bool(before_layers) and before_layers.isdisjoint(step.outputs)
        if is_tail and not reasons[step] and kind_of(node) is not Kind.LAYER:
            scales = kind_of(node) is Kind.ARITHMETIC and not network.live.issuperset(node.inputs)
            reasons[step] = DECODE if scales or made_in_float.intersection(node.reads) else None
        if reasons[step]:
            made_in_float.update(network.live.intersection(step.outputs))
    _keep_moves_between_floats(network, reasons, made_in_float)
    return [replace(step, float_reason=reasons[step]) for step in steps]


def _own_reason(network: Network, step: Step, target: Target, exempt: Exempt) -> str | None:
    for node in step.nodes:
        if node.output not in network.live:
            return SHAPES
        if all(_is_whole(network, name) for name in (*node.reads, *node.outputs)):
            return NOT_DATA
        if node.op not in OPERATORS:
            unknown = f"quantkit has no 8-bit rule for {node.op}"
            known = (exempt[key] for key in (node, node.output) if key in exempt)
            return next(known, FLOAT_OPERATORS.get(node.op, unknown))
        for op in (op for op in _spellings(network, node) if op in target.unsupported):
            return f"the target does not run {op} in 8 bits"
        if kind_of(node) is Kind.LAYER and target.rounds == "layer-inputs" and not step.layer:
            return "the target runs a product of two activations in float"
        if kind_of(node) is Kind.LAYER and node.op != "MatMul" and not step.layer:
            return "its weight or bias is computed at run time"
        keys: list[Node | str] = [node, *operands(node), *node.outputs]
        if reason := next((exempt[key] for key in keys if key in exempt), None):
            return reason
        for name in (*operands(node), *node.outputs):
            if (dtype := network.tensors[name].dtype) != np.float32:
                return f"it works on {dtype or 'an unknown type'}, not float32"
            if name in network.constants:
                largest = np.abs(network.constants[name]).max(initial=0)
                if not largest < LARGEST_VALUE:
                    return NOT_FINITE
    return None


def _spellings(network: Network, node: Node) -> list[str]:
    rank = network.tensors[node.inputs[1]].rank if node.op == "Conv" else None
    return [node.op, f"Conv{rank - 2}d"] if rank else [node.op]


def _is_whole(network: Network, name: str) -> bool:
    return (dtype := network.tensors[name].dtype) is not None and dtype.kind in "biu"


def _keep_moves_between_floats(
    network: Network, reasons: dict[Step, str | None], made_in_float: set[str]
) -> None:
    """Rounding a tensor only to move it from one float node to the next would gain nothing."""
    moves = []
    for step, reason in reasons.items():
        node = step.nodes[0]
        if not reason and kind_of(node) is Kind.MOVE and made_in_float.issuperset(operands(node)):
            made_in_float.update(node.outputs)
            moves.append(step)
    for step in moves:
        reasons[step] = MOVES
