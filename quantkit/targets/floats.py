"""Decide which steps stay in float, and why."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantkit.disjoint import DisjointSets
from quantkit.errors import QuantkitError, suggestion
from quantkit.float_operators import CONVERTS, FLOAT_OPERATORS, NORMALIZES, NOT_DATA
from quantkit.graph.network import Network, Node
from quantkit.graph.norms import find_norms
from quantkit.operators import OPERATORS, Kind, feeding_layers, kind_of, operands
from quantkit.targets.plan import Exempt, Step, Wishes
from quantkit.targets.target import Target
from quantkit.targets.unfit import masked_scores, parameters

ASKED = "kept in float on request"
SHAPES = "shape arithmetic"
DECODE = "decoding after the last layer, where one scale may not hold both pixels and scores"
NOT_FINITE = "its values are not finite, or stand in for infinity"
STEERS = "it computes a parameter of another operator, which must be exact"
PROMOTED = "promoted to float, to meet the limits"
ISLAND = "all around it runs in float"
MOVES = "it only moves values that are in float"
# The reasons that call for no action.
BY_DESIGN = (ASKED, MOVES, NOT_FINITE, STEERS, NOT_DATA, CONVERTS, NORMALIZES, PROMOTED, ISLAND)

# Past this, a value is a stand-in for infinity, as in an attention mask.
LARGEST_VALUE = 1e30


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
    network: Network, steps: Sequence[Step], target: Target, wishes: Wishes
) -> list[Step]:
    exempt, before_layers = _exempt(network, wishes), feeding_layers(network)
    reasons = {step: _own_reason(network, step, target, exempt) for step in steps}
    made_in_float: set[str] = set()
    decoded: set[str] = set()
    for step, reason in reasons.items():
        node, kind = step.nodes[0], kind_of(step.nodes[0])
        is_tail = bool(before_layers) and before_layers.isdisjoint(step.outputs)
        if is_tail and not reason and kind is not Kind.LAYER:
            scales = kind is Kind.ARITHMETIC and not network.live.issuperset(node.inputs)
            follows = not decoded.isdisjoint(node.reads)
            reason = DECODE if follows or (scales and not step.is_function) else None
        if not reason and kind is Kind.MOVE and made_in_float.issuperset(operands(node)):
            reason = MOVES
        if reason:
            reasons[step], made = reason, network.live.intersection(step.outputs)
            made_in_float |= made
            decoded |= made if is_tail and reason != PROMOTED else set()
    if before_layers:
        reasons |= dict.fromkeys(_islands(network, reasons), ISLAND)
    return [replace(step, float_reason=reasons[step]) for step in steps]


def _exempt(network: Network, wishes: Wishes) -> Exempt:
    """A later reason replaces an earlier one."""
    exact, exempt = parameters(network), dict[Node | str, str]()
    exempt |= {node: STEERS for node in network.nodes if exact.issuperset(node.outputs)}
    exempt |= {node: NORMALIZES for norm in find_norms(network) for node in norm.nodes}
    exempt |= dict.fromkeys(masked_scores(network), NOT_FINITE)
    exempt |= dict.fromkeys(wishes.promoted_to("float"), PROMOTED)
    return {**exempt, **wishes.exempt}


def _own_reason(network: Network, step: Step, target: Target, exempt: Exempt) -> str | None:
    first = step.nodes[0]
    if first.output not in network.live:
        return SHAPES
    if all(_is_whole(network, name) for name in (*first.reads, *first.outputs)):
        return NOT_DATA
    read = [
        *step.data(network),
        *filter(None, [step.layer.weight, step.layer.bias] if step.layer else []),
    ]
    made = [name for node in step.nodes for name in node.outputs]
    if step.layer and target.float_results:  # Its sums can be handed on unrounded.
        made = [name for name in made if exempt.get(name) != PROMOTED]
    keys: list[Node | str] = [*step.nodes, *made, *read]
    asked = next((exempt[key] for key in keys if key in exempt), None)
    if first.op not in OPERATORS and not step.is_function:
        own = FLOAT_OPERATORS.get(first.op, f"quantkit has no 8-bit rule for {first.op}")
        return asked if asked and asked != PROMOTED else own
    for op in (op for node in step.nodes for op in _spellings(network, node)):
        if op in target.unsupported:
            return f"the target does not run {op} in 8 bits"
    if kind_of(first) is Kind.LAYER and not step.layer:
        if first.op != "MatMul":
            return "its weight or bias is computed at run time"
        if target.rounds == "layer-inputs":
            return "the target runs a product of two activations in float"
    for name in () if asked else (*read, *made):
        if (dtype := network.tensors[name].dtype) != np.float32:
            return f"it works on {dtype or 'an unknown type'}, not float32"
        if (
            name in network.constants
            and not np.abs(network.constants[name]).max(initial=0) < LARGEST_VALUE
        ):
            return NOT_FINITE
    return asked


def _spellings(network: Network, node: Node) -> list[str]:
    rank = network.tensors[node.inputs[1]].rank if node.op == "Conv" else None
    return [node.op, f"Conv{rank - 2}d"] if rank else [node.op]


def _is_whole(network: Network, name: str) -> bool:
    return (dtype := network.tensors[name].dtype) is not None and dtype.kind in "biu"


def _islands(network: Network, reasons: Mapping[Step, str | None]) -> list[Step]:
    """Steps that are linked to no layer in 8 bits: converting for them would gain nothing."""
    rounded = [step for step, reason in reasons.items() if not reason]
    sets: DisjointSets[str] = DisjointSets()
    for step in rounded:
        sets.join(*step.outputs, *step.data(network))
    with_layers = {sets.root(s.outputs[0]) for s in rounded if kind_of(s.nodes[0]) is Kind.LAYER}
    return [step for step in rounded if sets.root(step.outputs[0]) not in with_layers]
