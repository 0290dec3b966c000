"""Layer analysis: each layer's own error, and what it costs the outputs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantkit.analysis.error_attribution import ErrorAttribution, QuantizationError
from quantkit.analysis.records.common import NodeState
from quantkit.analysis.records.report import LayerLoss, ValueHistogram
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
from quantkit.utils.sums import merged

SAMPLE_BUDGET = SampleBudget(2**26, 4, 16)
HISTOGRAMS, BINS = 8, 96


def analyse_layers(
    network: Network,
    plan: Plan,
    encodings: Encodings,
    seen: Mapping[str, Statistics],
    samples: Samples,
    layers: Sequence[NodeState],
) -> tuple[list[LayerLoss], list[LayerLoss]]:
    """The rows of the graph's inputs, and those of its layers."""
    samples = SAMPLE_BUDGET.of(
        samples.shuffled(), (network.tensors[name].size for name in plan.sources)
    )
    probes = merged(
        samples.map(ErrorAttribution(network, plan, encodings, seen).probe, "Analysing layers")
    )

    owned = _owned_tensors(network, plan)
    weights = {layer.node.output: layer.weight for layer in plan.layers if layer.weight in probes}
    inputs = [name for name in network.inputs if owned[name]]
    states = [NodeState(name=name, op="input", output=name, float_reason=None) for name in inputs]
    states += layers
    effects = {name: probes[weight].effect for name, weight in weights.items()}
    for state in states:
        activations = sum(probes[name].effect for name in owned[state.output])
        effects[state.output] = effects.get(state.output, 0) + activations
    total = sum(effects.values()) or 1
    costliest = sorted(effects, key=effects.__getitem__, reverse=True)[:HISTOGRAMS]

    def row(state: NodeState) -> LayerLoss:
        name, effect = state.output, effects[state.output]
        figures: dict[str, Any] = {"share": effect / total, "effect_db": _decibels(effect, samples)}
        if name in weights:
            figures["weight_db"] = probes[weights[name]].alone.sqnr_db
            figures["weight_effect_db"] = _decibels(probes[weights[name]].effect, samples)
            figures["weight_spread"] = _weight_spread(network, name)
        if owned[name]:
            worst = max(owned[name], key=lambda tensor: probes[tensor].effect)
            own, encoding = [probes[tensor] for tensor in owned[name]], encodings.tensors[worst]
            figures |= _activation_figures(own, probes[worst], encoding, samples)
            if name in costliest:
                figures["histogram"] = _histogram(worst, probes[worst], encoding)
        return LayerLoss(**dict(state), **figures)

    rows = [row(state) for state in states]
    return rows[: len(inputs)], rows[len(inputs) :]


def _owned_tensors(network: Network, plan: Plan) -> Mapping[str, list[str]]:
    """Each rounded tensor belongs to the latest layer or input from which it comes."""
    owner = {name: (-1, name) for name in network.inputs}
    for position, node in enumerate(network.nodes):
        earlier = max((owner[name] for name in node.reads if name in owner), default=None)
        if found := (position, node.output) if kind_of(node) is Kind.LAYER else earlier:
            owner |= dict.fromkeys(node.outputs, found)
    owned, sources = defaultdict(list), set(plan.sources)
    for name, (_, layer) in owner.items():
        if name in sources:
            owned[layer].append(name)
    return owned


def _activation_figures(
    own: Sequence[QuantizationError],
    costliest: QuantizationError,
    encoding: Encoding,
    samples: Samples,
) -> dict[str, float | None]:
    """What precedes an activation is clipped by design, so local figures are of the last tensor."""
    last, statistics = own[-1], costliest.statistics
    assert statistics
    ends = encoding.quantize(np.array([statistics.low, statistics.high])).astype(int)
    return {
        "activation_effect_db": _decibels(sum(probe.effect for probe in own), samples),
        "clipping_effect_db": _decibels(sum(probe.clipping_effect for probe in own), samples),
        "accumulated_db": last.accumulated.sqnr_db,
        "activation_db": last.alone.sqnr_db,
        "clipped_share": costliest.clipped / max(costliest.count, 1),
        "unseen_share": max(probe.unseen / max(probe.count, 1) for probe in own),
        "codes_used": int(ends[1] - ends[0] + 1),
        "activation_spread": _spread(np.maximum(-statistics.lows, statistics.highs)),
    }


def _decibels(effect: float, samples: Samples) -> float | None:
    return -10 * math.log10(effect / len(samples)) if effect > 0 else None


def _spread(ranges: Array) -> float | None:
    alive = ranges[ranges > 0]
    return float(alive.max() / np.median(alive)) if len(alive) > 1 else None


def _weight_spread(network: Network, output: str) -> float | None:
    node = network.producer[output]
    if not (linear := Linear.of(network, node)):
        return None
    return _spread(np.abs(linear.matrices(network.constants[node.inputs[1]])).max(axis=-1).ravel())


def _histogram(name: str, probe: QuantizationError, encoding: Encoding) -> ValueHistogram | None:
    seen = probe.statistics.distribution() if probe.statistics else None
    if seen is None or not (seen.values.size and 0 < seen.high - seen.low < math.inf):
        return None
    edges, below = np.linspace(seen.low, seen.high, BINS + 1), np.cumsum(seen.mass)
    counts = np.diff(np.interp(edges[1:], seen.values, below), prepend=0).round(2)
    span = (encoding.low, encoding.high)
    return ValueHistogram(
        tensor=name, low=seen.low, high=seen.high, counts=counts.tolist(), range=span
    )
