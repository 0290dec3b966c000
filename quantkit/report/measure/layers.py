"""Layer analysis: each layer's local error, and its effect on the outputs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quantkit.arrays import Array, by_channel
from quantkit.engine.attribution import ErrorAttribution, TensorNoise
from quantkit.engine.samples import SampleBudget, Samples
from quantkit.engine.statistics import Statistics
from quantkit.graph.network import Network, Node
from quantkit.graph.operators.layers import Linear
from quantkit.graph.operators.table import Kind
from quantkit.graph.queries import kind_of, layers_in
from quantkit.quant.encoding import Encoding, Encodings, QuantizedArray, integer_limits
from quantkit.run.records.common import NodeState
from quantkit.run.records.report import ChannelRanges, LayerLoss, ValueHistogram
from quantkit.targets.plan import Plan

SAMPLE_BUDGET = SampleBudget(2**25, 4, 16)
BINS, MOST_RANGES = 64, 64  # few enough numbers to store for every layer
EFFECTS = ("effect_db", "weight_effect_db", "activation_effect_db", "clipping_effect_db")

Fields = dict[str, Any]  # some of those of a `LayerLoss`


class LayerAnalysis(NamedTuple):
    """The report's rows."""

    inputs: list[LayerLoss]
    layers: list[LayerLoss]


def analyse_layers(
    network: Network,
    plan: Plan,
    encodings: Encodings,
    statistics: Mapping[str, Statistics],
    samples: Samples,
    layers: Sequence[NodeState],
) -> LayerAnalysis:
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
        fields: Fields = {"share": effect / total, "effect_db": _decibels(effect / len(samples))}
        if weight := weights.get(name):
            stored, error = encodings.constants[weight], errors[weight]
            fields["weight_db"] = error.alone.sqnr_db
            fields["weight_effect_db"] = _decibels(error.effect / len(samples))
            if not stored.scale.ndim:  # Only one scale suffers from it.
                fields["weight_spread"] = _weight_spread(network, name)
            if error.effect > effect / 2:  # The others would only make the report larger.
                fields |= weight_figures(weight, network.constants[weight], stored)
        if owned[name]:
            tensor_errors = {tensor: errors[tensor] for tensor in owned[name]}
            fields |= _activation_figures(tensor_errors, encodings, len(samples))
        return LayerLoss(**dict(state), **fields, upstream=upstream.get(name, []))

    rows = [row(state) for state in states]
    return LayerAnalysis(rows[: len(inputs)], rows[len(inputs) :])


def analysed_samples(network: Network, plan: Plan, samples: Samples) -> Samples:
    sizes = (network.tensors[name].size for name in plan.sources)
    return SAMPLE_BUDGET.of(samples.shuffled(), sizes)


class _Owner(NamedTuple):
    position: int  # in the graph
    name: str


def _owned_tensors(network: Network, plan: Plan) -> Mapping[str, list[str]]:
    """Assign each quantized tensor to the last layer or graph input that it depends on."""
    owner = {name: _Owner(-1, name) for name in network.inputs}
    for position, node in enumerate(network.nodes):
        if kind_of(node) is Kind.LAYER:
            owner |= dict.fromkeys(node.outputs, _Owner(position, node.output))
        elif earlier := [owner[name] for name in node.reads if name in owner]:
            owner |= dict.fromkeys(node.outputs, max(earlier))
    owned, sources = defaultdict(list), set(plan.sources)
    for name, layer in owner.items():
        if name in sources:
            owned[layer.name].append(name)
    return owned


def _activation_figures(
    by_tensor: Mapping[str, TensorNoise], encodings: Encodings, sample_count: int
) -> Fields:
    """Return the fields that describe the tensors of one row, or the most sensitive of them.

    The local SQNR is that of the last tensor, because the input of an activation function is
    clipped by design.
    """
    errors = list(by_tensor.values())
    name = max(by_tensor, key=lambda tensor: by_tensor[tensor].effect)
    worst, encoding = by_tensor[name], encodings.tensors[name]
    statistics = Statistics.of_summaries(worst.summaries)
    ends = encoding.quantize(np.array([statistics.low, statistics.high])).astype(int)
    effect = sum(error.effect for error in errors) / sample_count
    clipping_effect = sum(error.clipping_effect for error in errors) / sample_count
    return {
        "activation_effect_db": _decibels(effect),
        "clipping_effect_db": _decibels(clipping_effect),
        "accumulated_db": errors[-1].accumulated.sqnr_db,
        "activation_db": errors[-1].alone.sqnr_db,
        "clipped_share": worst.clipped / max(worst.count, 1),
        "unseen_share": max(error.unseen / max(error.count, 1) for error in errors),
        "codes_used": int(ends[1] - ends[0] + 1),
        "activation_spread": _spread(np.maximum(-statistics.lows, statistics.highs)),
        **value_figures(name, statistics, encoding),
    }


def _decibels(effect: float) -> float | None:
    """Convert noise, relative to the outputs' signal, to an SQNR."""
    return -10 * math.log10(effect) if effect > 0 else None


def _spread(ranges: Array) -> float | None:
    """Return the widest channel's range divided by the median range, ignoring dead channels."""
    nonzero = ranges[ranges > 0].astype(float)
    return float(nonzero.max() / np.median(nonzero)) if len(nonzero) > 1 else None


def _weight_spread(network: Network, output: str) -> float | None:
    node = network.producer[output]
    linear = Linear.of(network, node)
    if linear is None:
        return None
    return _spread(np.abs(linear.matrices(network.constants[node.inputs[1]])).max(axis=-1).ravel())


def merge_parts(rows: Sequence[LayerLoss], origins: Mapping[str, Node]) -> list[LayerLoss]:
    """Report a layer that was split as one layer, under its name in the user's file.

    `origins` has the user's node for the output of each part.
    """

    def whole(output: str) -> str:
        return origins[output].output if output in origins else output

    by_layer = defaultdict(list)
    for row in rows:
        by_layer[origins.get(row.output, row.output)].append(row)
    layers = []
    for origin, parts in by_layer.items():
        layer = _merged(origin, parts) if isinstance(origin, Node) else parts[0]
        read = dict.fromkeys(whole(name) for part in parts for name in part.upstream)
        upstream = [name for name in read if name != layer.output]
        layers.append(layer.model_copy(update={"upstream": upstream}))
    return layers


def _merged(origin: Node, parts: Sequence[LayerLoss]) -> LayerLoss:
    merged: Fields = {"name": origin.name, "output": origin.output, "parts": len(parts)}
    merged["share"] = sum(part.share for part in parts)
    for key in EFFECTS:
        effects = [getattr(part, key) for part in parts]
        merged[key] = _decibels(sum(10 ** (-db / 10) for db in effects if db is not None))
    # A layer counts as quantized only if all its parts are.
    shown = max(parts, key=lambda part: (bool(part.float_reason), part.bits, part.share))
    return shown.model_copy(update=merged)


# The histograms and channel ranges


def value_figures(tensor: str, statistics: Statistics, encoding: Encoding) -> Fields:
    """Return the fields that describe the values of one tensor."""
    if not statistics.sampled.counts.any():
        return {}
    if not np.isfinite([statistics.lows, statistics.highs]).all():
        return {}
    return {
        "histogram": _histogram(tensor, statistics, encoding),
        "channels": channel_ranges(statistics.lows, statistics.highs),
    }


def weight_figures(name: str, values: Array, stored: QuantizedArray) -> Fields:
    """Return the fields that describe a weight. With several scales, the range covers them all."""
    channels = by_channel(values if stored.unrounded is None else stored.unrounded, stored.axis)
    counts, edges = np.histogram(channels, BINS, (channels.min(initial=0), channels.max(initial=0)))
    limits = integer_limits(stored.integers.dtype.name, stored.bits)
    ends = (np.reshape(limits, (2, 1)) - stored.zero_point) * stored.scale
    histogram = ValueHistogram(
        tensor=name,
        low=edges[0],
        high=edges[-1],
        counts=_rounded(counts),
        range=(ends.min(), ends.max()),
    )
    return {
        "weight_histogram": histogram,
        "weight_channels": channel_ranges(channels.min(axis=1), channels.max(axis=1)),
    }


def channel_ranges(lows: Array, highs: Array) -> ChannelRanges:
    """Sort the channels by their largest magnitude, and pool neighbours if there are many.

    Without the sorting, one wide channel in each pool would hide all the narrow ones.
    """
    order = np.argsort(-np.maximum(-lows, highs), kind="stable")
    pools = min(len(order), MOST_RANGES)
    starts = np.arange(pools) * len(order) // pools
    return ChannelRanges(
        count=len(order),
        widest=int(order[0]),
        lows=_rounded(np.minimum.reduceat(lows[order], starts)),
        highs=_rounded(np.maximum.reduceat(highs[order], starts)),
    )


def _histogram(tensor: str, statistics: Statistics, encoding: Encoding) -> ValueHistogram:
    observed = statistics.distribution()
    low, high = observed.low, observed.high
    if low == high:  # All values are 0.
        high = low + encoding.scale * BINS
    edges = np.linspace(low, high, BINS + 1)
    below = np.interp(edges[1:], observed.values, np.cumsum(observed.mass), left=0)
    return ValueHistogram(
        tensor=tensor,
        low=low,
        high=high,
        counts=_rounded(np.diff(below, prepend=0).round(2)),
        range=(encoding.low, encoding.high),
    )


def _rounded(values: Array) -> list[float]:
    """Keep three significant digits, which is as much as a plot can show."""
    return [float(f"{value:.3g}") for value in values.tolist()]


# The edges of the page's graph


class _Sources(NamedTuple):
    """The layers and inputs that a tensor depends on. Each set is a bit mask, to stay small."""

    nearest: int  # those that reach it without passing a layer
    behind: int  # those that reach it through a layer


def upstream_layers(network: Network) -> dict[str, list[str]]:
    """Return the nearest layers or graph inputs before each layer. A layer is named by its output.

    In a chain of residual sums, every earlier layer is a nearest one. Only the latest skip
    connection is kept, so the edges do not grow with the square of the depth. Each layer that is
    left out still has a path through the others.
    """
    names = list(network.inputs)  # by their bit
    sources = {name: _Sources(1 << bit, 0) for bit, name in enumerate(names)}
    upstream: dict[str, list[str]] = {}
    for node in network.nodes:
        reads = network.live.intersection(node.reads) if node.output in network.live else ()
        nearest, behind = _joined({sources[name] for name in reads})
        # A Loop or an If may hold several layers. They are shown side by side.
        if layers := [layer.node.output for layer in layers_in(network, node)]:
            upstream |= {name: [names[bit] for bit in _set_bits(nearest)] for name in layers}
            nearest, behind = (2 ** len(layers) - 1) << len(names), nearest | behind
            names += layers
        sources |= dict.fromkeys(node.outputs, _Sources(nearest, behind))
    return upstream


def _joined(operands: set[_Sources]) -> _Sources:
    if len(operands) == 1:
        return operands.pop()
    nearest = behind = 0
    for operand in operands:
        nearest |= operand.nearest & ~operand.behind
        behind |= operand.behind
    return _Sources(nearest, behind)


def _set_bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
