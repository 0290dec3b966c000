"""Cross-layer equalization: scale channels between layers, leaving the float function as it is."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from quantkit.algorithms.equalization.channel_groups import FIXED, ChannelGroups
from quantkit.algorithms.equalization.solver import (
    POWER,
    ActivationNoise,
    WeightNoise,
    solve_factors,
)
from quantkit.graph.linear import Linear
from quantkit.graph.network import Network
from quantkit.observers.statistics import Statistics
from quantkit.quant.spec import UINT8
from quantkit.sensitivity.sensitivity import Sensitivity
from quantkit.targets.plan import Plan
from quantkit.utils.arrays import Array

LARGEST_FACTOR = 256.0
CLIP_MARGIN = 1.1
# A channel that was quiet in the samples may not stay so: each gets these shares of the mean.
UNSEEN_RANGE, UNSEEN_EFFECT = 0.3, 0.02


def equalize(
    network: Network,
    plan: Plan,
    channel_groups: ChannelGroups,
    statistics: Mapping[str, Statistics],
    sensitivity: Sensitivity,
    all_statistics: Mapping[str, Statistics],
) -> tuple[Network, dict[str, Array]]:
    """The new graph, and the factors by which its tensors differ from the old one's.

    `all_statistics` has the statistics of all samples at hand, none of which may reach a Clip anew.
    """
    noises: list[ActivationNoise | WeightNoise] = [
        *_activation_noises(plan, channel_groups, statistics, sensitivity),
        *_weight_noises(network, channel_groups, sensitivity),
    ]
    factors = solve_factors(noises, *_limits(network, channel_groups, all_statistics))
    factors = np.array([float(f"{factor:.3g}") for factor in factors])  # short, to be stored
    constants = dict(network.constants)
    for layer, outputs in channel_groups.outputs.items():
        linear = Linear(layer.node, constants[layer.weight].shape)
        rows = factors[outputs].reshape(linear.groups, -1, 1, 1)
        columns = factors[channel_groups.inputs[layer]].reshape(linear.groups, 1, -1, 1)
        kernels = linear.kernels(constants[layer.weight]) * (rows / columns).astype(np.float32)
        constants[layer.weight] = linear.weight(kernels)
        if layer.bias:
            constants[layer.bias] = (constants[layer.bias] * factors[outputs]).astype(np.float32)
    for power, table in ((1, channel_groups.scaled), (-1, channel_groups.unscaled)):
        for name, numbers in table.items():
            constants[name] = (constants[name] * factors[numbers] ** power).astype(np.float32)
    scaled = {name: factors[numbers] for name, numbers in channel_groups.tensors.items()}
    changed = {name: values for name, values in scaled.items() if (values != 1).any()}
    return replace(network, constants=constants), changed


def _channel_numbers(channel_groups: ChannelGroups, name: str, seen: Statistics) -> Array | None:
    numbers = channel_groups.tensors.get(name, np.array(FIXED)).ravel()
    if len(numbers) not in (1, len(seen.highs)):
        return None
    return np.broadcast_to(numbers, seen.highs.shape)


def _floored(values: Array, share: float) -> Array:
    return values + share * float(values.mean())


def _activation_noises(
    plan: Plan,
    channel_groups: ChannelGroups,
    statistics: Mapping[str, Statistics],
    sensitivity: Sensitivity,
) -> Iterator[ActivationNoise]:
    for group in plan.groups:
        parts = []
        for name in group.sources:
            seen, numbers = (
                statistics[name],
                _channel_numbers(channel_groups, name, statistics[name]),
            )
            if numbers is not None and name in sensitivity.channels:
                extents = np.stack([-seen.lows, seen.highs]).clip(0).astype(float)
                extents += UNSEEN_RANGE * extents.mean(axis=1, keepdims=True)
                if group.spec.symmetric:
                    extents = np.tile(extents.max(axis=0), (2, 1))
                effects = _floored(sensitivity.channels[name], UNSEEN_EFFECT)
                parts.append((numbers, extents, effects * (UINT8.steps / group.spec.steps) ** 2))
        if parts:
            columns = zip(*parts, strict=True)
            yield ActivationNoise(*(np.concatenate(column, axis=-1) for column in columns))


def _weight_noises(
    network: Network, channel_groups: ChannelGroups, sensitivity: Sensitivity
) -> Iterator[WeightNoise]:
    for layer, outputs in channel_groups.outputs.items():
        if layer.output not in sensitivity.moments:
            continue
        weight = network.constants[layer.weight]
        linear = Linear(layer.node, weight.shape)
        kernels, shape = linear.kernels(weight).astype(float), (linear.groups, -1)
        variances = sensitivity.input_variances(layer.output)
        yield WeightNoise(
            outputs.reshape(shape),
            channel_groups.inputs[layer].reshape(shape),
            (np.abs(kernels) ** POWER).sum(axis=-1),
            _floored(sensitivity.channels[layer.output], UNSEEN_EFFECT).reshape(shape),
            _floored(variances, UNSEEN_EFFECT).reshape(shape) * kernels.shape[-1],
        )


def _limits(
    network: Network, channel_groups: ChannelGroups, statistics: Mapping[str, Statistics]
) -> tuple[Array, Array]:
    """A channel that comes near a Clip's bound is fixed; any other must stay clear of it."""
    highest = np.full(channel_groups.count, LARGEST_FACTOR)
    highest[FIXED] = 0
    for node in channel_groups.clips:
        seen = statistics.get(node.output)
        numbers = _channel_numbers(channel_groups, node.output, seen) if seen else None
        if seen is None or numbers is None:
            highest[channel_groups.tensors[node.output]] = 0
            continue
        for name, peaks in ((node.input(1), seen.lows), (node.input(2), seen.highs)):
            if name and (bound := network.constants[name].item()):
                reached = (peaks / bound).clip(1e-30) * CLIP_MARGIN
                is_floor = (bound > 0) == (name == node.input(1))  # It lifts values from zero.
                np.minimum.at(highest, numbers, 0 if is_floor else 1 / reached)
    fixed = highest < 1
    return np.where(fixed, 1, 1 / LARGEST_FACTOR), np.where(fixed, 1, highest)
