"""Estimate the noise that each quantizer causes at the results, from the sensitivities alone.

Errors are assumed to be independent. A measurement would show biased errors as larger, but layer
reconstruction removes those, so measuring them would mislead the search.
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
    """Return the noise of each group, by its first tensor, and of each layer, by its weight.

    It is sensitivity x scale^2 / 12. For a weight, it is also multiplied by the input variance.
    """
    noises, by_channel = {}, sensitivity.channels
    for group in (group for group in plan.groups if group.tensors):
        total = sum(by_channel[name].sum() for name in group.sources if name in by_channel)
        noises[group.tensors[0]] = total * encodings.tensors[group.tensors[0]].scale ** 2 / 12
    for layer in (layer for layer in plan.layers if layer.output in sensitivity.moments):
        stored = encodings.constants[layer.weight]
        linear = Linear(layer.node, stored.integers.shape)
        variances = sensitivity.input_variances(layer.output).reshape(linear.groups, -1).sum(axis=1)
        by_output = (by_channel[layer.output] * stored.scale.astype(float) ** 2).reshape(
            linear.groups, -1
        )
        taps = linear.kernels(stored.integers).shape[-1]
        noises[layer.weight] = WEIGHT_NOISE * taps * float(variances @ by_output.sum(axis=1)) / 12
    return {name: float(np.nan_to_num(noise)) for name, noise in noises.items()}
