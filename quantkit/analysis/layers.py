"""Layer analysis: each layer's own error, and what it costs the outputs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from quantkit.analysis.nodes import layer_states
from quantkit.analysis.probing import Probe, Prober
from quantkit.analysis.records import NodeState
from quantkit.analysis.report import LayerLoss, ValueHistogram
from quantkit.arithmetic import Encoding, Encodings
from quantkit.arrays import Array
from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.observe.statistics import Statistics
from quantkit.operators import Kind, kind_of
from quantkit.simulate.linear import Linear
from quantkit.targets.plan import Plan

# Elements of rounded tensors over all samples; the samples are at least and at most so many.
BUDGET, FEWEST_SAMPLES, MOST_SAMPLES = 2**26, 4, 16
HISTOGRAMS, BINS = 8, 96


def analyse_layers(
    network: Network,
    plan: Plan,
    encodings: Encodings,
    seen: Mapping[str, Statistics],
    samples: Samples,
) -> tuple[list[LayerLoss], list[LayerLoss]]:
    """The rows of the graph's inputs, and those of its layers."""
    elements = sum(network.tensors[name].size for name in plan.sources)
    samples = samples.shuffled().first(
        min(max(BUDGET // max(elements, 1), FEWEST_SAMPLES), MOST_SAMPLES)
    )
    probes: dict[str, Probe] = {}
    for found in samples.map(Prober(network, plan, encodings, seen).probe, "Analysing layers"):
        probes = {
            name: probes[name] + own if name in probes else own for name, own in found.items()
        }

    owned, weights = (
        _owned_tensors(network, plan),
        {each.node.output: each.weight for each in plan.layers},
    )
    inputs = [
        NodeState(name=n, op="input", output=n, float_reason=None)
        for n in network.inputs
        if owned[n]
    ]
    parts = {
        state: (probes.get(weights.get(state.output, "")), [probes[n] for n in owned[state.output]])
        for state in (*inputs, *layer_states(plan))
    }
    effects = {state: sum(p.effect for p in (w, *own) if p) for state, (w, own) in parts.items()}
    shown = sorted(effects, key=lambda state: -effects[state])[:HISTOGRAMS]
    total, rows = sum(effects.values()) or 1, []
    for state, (weight, own) in parts.items():
        figures = {"share": effects[state] / total, "effect_db": _decibels(effects[state], samples)}
        if weight:
            figures |= {
                "weight_db": weight.alone.sqnr_db,
                "weight_effect_db": _decibels(weight.effect, samples),
                "weight_spread": _weight_spread(network, state.output),
            }
        row = LayerLoss(**dict(state), **figures)
        if own:
            name = max(owned[state.output], key=lambda name: probes[name].effect)
            more = _activation_figures(own, probes[name], encodings.tensors[name], samples)
            histogram = (
                _histogram(name, probes[name], encodings.tensors[name]) if state in shown else None
            )
            row = LayerLoss(**dict(row) | more | {"histogram": histogram})
        rows.append(row)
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
    own: Sequence[Probe], costliest: Probe, encoding: Encoding, samples: Samples
) -> dict[str, float | None]:
    """What precedes an activation is clipped by design, so local figures are of the last tensor."""
    last, statistics = own[-1], costliest.statistics
    assert statistics
    ends = encoding.encode(np.array([statistics.low, statistics.high])).astype(int)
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


def _histogram(name: str, probe: Probe, encoding: Encoding) -> ValueHistogram | None:
    seen = probe.statistics.distribution() if probe.statistics else None
    if seen is None or not (seen.values.size and 0 < seen.high - seen.low < math.inf):
        return None
    edges, below = np.linspace(seen.low, seen.high, BINS + 1), np.cumsum(seen.weights)
    counts = np.diff(np.interp(edges[1:], seen.values, below), prepend=0).round(2)
    span = (encoding.low, encoding.high)
    return ValueHistogram(
        tensor=name, low=seen.low, high=seen.high, counts=counts.tolist(), range=span
    )
