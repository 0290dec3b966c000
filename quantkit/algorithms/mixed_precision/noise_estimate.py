"""How much noise each rounding leaves at the results, from the sensitivities alone.

Errors are taken as independent. Those that pull one way would seem larger, but the refit takes
them out, and so would mislead a search that measured them.
"""

import numpy as np

from quantkit.algorithms.equalization.solver import WEIGHT_NOISE
from quantkit.graph.linear import Linear
from quantkit.graph.network import Network
from quantkit.quant.encoding import Encodings
from quantkit.sensitivity.sensitivity import Sensitivity
from quantkit.targets.plan import Plan


def estimate_noise(
    network: Network, plan: Plan, encodings: Encodings, sensitivity: Sensitivity
) -> dict[str, float]:
    """By the name of a group's first tensor, or of a layer's weight."""
    found, felt = {}, sensitivity.channels
    for group in (group for group in plan.groups if group.tensors):
        effect = sum(felt[name].sum() for name in group.sources if name in felt)
        found[group.tensors[0]] = effect * encodings.tensors[group.tensors[0]].scale ** 2 / 12
    for layer in (layer for layer in plan.layers if layer.output in sensitivity.moments):
        stored = encodings.constants[layer.weight]
        linear = Linear(layer.node, stored.integers.shape)
        fed = sensitivity.input_variances(layer.output).reshape(linear.groups, -1).sum(axis=1)
        effects = (felt[layer.output] * stored.scale.astype(float) ** 2).reshape(linear.groups, -1)
        taps = linear.kernels(stored.integers).shape[-1]
        found[layer.weight] = WEIGHT_NOISE * taps * float(fed @ effects.sum(axis=1)) / 12
    return {name: float(np.nan_to_num(noise)) for name, noise in found.items()}
