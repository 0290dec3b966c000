"""Layer analysis: each layer's local error, and its effect on the outputs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantkit.analysis.error_attribution import ErrorAttribution, TensorNoise
from quantkit.analysis.layer_edges import upstream_layers
from quantkit.analysis.layer_values import value_figures, weight_figures
from quantkit.analysis.records.common import NodeState
from quantkit.analysis.records.report import LayerLoss
from quantkit.data.budget import SampleBudget
from quantkit.data.samples import Samples
from quantkit.graph.linear import Linear
from quantkit.graph.network import Network
from quantkit.graph.operators import Kind
from quantkit.graph.queries import kind_of
from quantkit.observers.statistics import Statistics
from quantkit.quant.encoding import Encoding, Encodings
from quantkit.targets.plan import Plan
from quantkit.utils.arrays import Array

SAMPLE_BUDGET = SampleBudget(2**26, 4, 16)


def analyse_layers(
    network: Network,
    plan: Plan,
    encodings: Encodings,
    statistics: Mapping[str, Statistics],
    samples: Samples,
    layers: Sequence[NodeState],
) -> tuple[list[LayerLoss], list[LayerLoss]]:
    """Return the report's rows for the graph's inputs, and its rows for the layers."""
    samples = analysed_samples(network, plan, samples)
    attribution = ErrorAttribution(network, plan, encodings, statistics)
    errors = attribution.measure(samples, "Analysing layers")

    owned = _owned_tensors(network, plan)
    weights = {layer.node.output: layer.weight for layer in plan.layers if layer.weight in errors}
    inputs = [name for name in network.inputs if owned[name]]
    states = [NodeState(name=name, op="input", output=name, float_reason=None) for name in inputs]
    states += layers
    effects = {name: errors[weight].effect for name, weight in weights.items()}
    for state in states:
        activations = sum(errors[name].effect for name in owned[state.output])
        effects[state.output] = effects.get(state.output, 0) + activations
    total = sum(effects.values()) or 1
    upstream = upstream_layers(network)

    def row(state: NodeState) -> LayerLoss:
        name, effect = state.output, effects[state.output]
        figures: dict[str, Any] = {"share": effect / total, "effect_db": _decibels(effect, samples)}
        if weight := weights.get(name):
            stored = encodings.constants[weight]
            figures["weight_db"] = errors[weight].alone.sqnr_db
            figures["weight_effect_db"] = _decibels(errors[weight].effect, samples)
            if not stored.scale.ndim:  # Only one scale suffers from it.
                figures["weight_spread"] = _weight_spread(network, name)
            if errors[weight].effect > effect / 2:  # The others would only make the report larger.
                figures |= weight_figures(weight, network.constants[weight], stored)
        if owned[name]:
            worst = max(owned[name], key=lambda tensor: errors[tensor].effect)
            tensor_errors = [errors[tensor] for tensor in owned[name]]
            encoding = encodings.tensors[worst]
            figures |= _activation_figures(tensor_errors, errors[worst], encoding, samples)
            figures |= value_figures(worst, errors[worst].statistics, encoding)
        return LayerLoss(**dict(state), **figures, upstream=upstream.get(name, []))

    rows = [row(state) for state in states]
    return rows[: len(inputs)], rows[len(inputs) :]


def analysed_samples(network: Network, plan: Plan, samples: Samples) -> Samples:
    sizes = (network.tensors[name].size for name in plan.sources)
    return SAMPLE_BUDGET.of(samples.shuffled(), sizes)


def _owned_tensors(network: Network, plan: Plan) -> Mapping[str, list[str]]:
    """Assign each quantized tensor to the last layer or graph input that it depends on."""
    owner = {name: (-1, name) for name in network.inputs}
    for position, node in enumerate(network.nodes):
        earlier = max((owner[name] for name in node.reads if name in owner), default=None)
        if new_owner := (position, node.output) if kind_of(node) is Kind.LAYER else earlier:
            owner |= dict.fromkeys(node.outputs, new_owner)
    owned, sources = defaultdict(list), set(plan.sources)
    for name, (_, layer) in owner.items():
        if name in sources:
            owned[layer].append(name)
    return owned


def _activation_figures(
    errors: Sequence[TensorNoise],
    most_sensitive: TensorNoise,
    encoding: Encoding,
    samples: Samples,
) -> dict[str, float | None]:
    """Return the activation figures of one row.

    The local SQNR is that of the last tensor, because the input of an activation function is
    clipped by design.
    """
    last, statistics = errors[-1], most_sensitive.statistics
    assert statistics
    ends = encoding.quantize(np.array([statistics.low, statistics.high])).astype(int)
    return {
        "activation_effect_db": _decibels(sum(error.effect for error in errors), samples),
        "clipping_effect_db": _decibels(sum(error.clipping_effect for error in errors), samples),
        "accumulated_db": last.accumulated.sqnr_db,
        "activation_db": last.alone.sqnr_db,
        "clipped_share": most_sensitive.clipped / max(most_sensitive.count, 1),
        "unseen_share": max(error.unseen / max(error.count, 1) for error in errors),
        "codes_used": int(ends[1] - ends[0] + 1),
        "activation_spread": _spread(np.maximum(-statistics.lows, statistics.highs)),
    }


def _decibels(effect: float, samples: Samples) -> float | None:
    """Convert an effect that was summed over the samples to an SQNR."""
    return -10 * math.log10(effect / len(samples)) if effect > 0 else None


def _spread(ranges: Array) -> float | None:
    """Return the widest channel's range divided by the median range, ignoring dead channels."""
    nonzero = ranges[ranges > 0].astype(float)
    return float(nonzero.max() / np.median(nonzero)) if len(nonzero) > 1 else None


def _weight_spread(network: Network, output: str) -> float | None:
    node = network.producer[output]
    if not (linear := Linear.of(network, node)):
        return None
    return _spread(np.abs(linear.matrices(network.constants[node.inputs[1]])).max(axis=-1).ravel())
