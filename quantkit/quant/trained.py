"""The scales that a quantized model came with, and whether a target can hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantkit.arrays import Array
from quantkit.graph.network import Network
from quantkit.quant.encoding import Encoding, Encodings, QuantSpec
from quantkit.quant.lifting import Levels
from quantkit.quant.weights import Layer, weight_slices

OFF_LEVEL = 2e-3  # in steps: what float32 adds to a weight while a BatchNorm is folded into it
MOST_STEPS = 255  # from zero, in a weight of 8 bits
PROBES = 16  # weights of each slice that rule out most wrong scales


@dataclass(frozen=True)
class Quantizer:
    """One activation quantizer of the given model."""

    tensors: tuple[str, ...]  # of the float graph; each could take its place
    encoding: Encoding | None  # None if it has one for each channel


@dataclass(frozen=True)
class TrainedScales:
    """The quantization of a given model. It is false for a float model."""

    quantizers: Sequence[Quantizer] = ()
    # Also of the tensors that are only moved into a quantizer, and of constants.
    tensors: Mapping[str, Encoding] = field(default_factory=dict)
    weights: Sequence[Levels] = ()

    def __bool__(self) -> bool:
        return bool(self.quantizers)

    def of(self, network: Network, name: str) -> Encoding | None:
        """Return a tensor's encoding. A layer's own copy of its input has that of the original."""
        node = network.producer.get(name)
        is_copy = node and node.op == "Identity" and name not in self.tensors
        return self.tensors.get(node.inputs[0] if node and is_copy else name)

    def simulation(self, network: Network) -> Encodings:
        """Return the encodings with which the float graph computes as the given model does."""
        names = (name for each in self.quantizers for name in each.tensors if name in self.tensors)
        present = {name: self.tensors[name] for name in names if name in network.live}
        return Encodings({n: each for n, each in present.items() if each.dtype.endswith("8")})

    def kept_levels(self, network: Network, layer: Layer) -> tuple[Array, Array] | None:
        """Return the scales and zero points of a weight, if the target can hold its integers."""
        if not self:
            return None
        slices = weight_slices(network, layer)
        found = self.levels_of(slices)
        if found is None:
            return None
        spec, (scale, steps_below) = layer.spec, found
        lowest, highest = (np.rint(end(slices, axis=1) / scale) for end in (np.min, np.max))
        zero_point = _zero_points(spec, lowest, highest, steps_below)
        if zero_point is None or not _is_allowed(spec, scale):
            return None
        return scale, zero_point.astype(spec.dtype)

    def levels_of(self, slices: Array) -> tuple[Array, Array | None] | None:
        """Return a scale for each slice of which its weights are multiples, if there is one.

        The weights are matched by their values, since preparation transposes, copies and scales
        them. With a scale as it was given comes its number of levels under 0.
        """
        # A slice of one magnitude, as in a mean that is written as a layer, fits many scales.
        magnitudes = np.abs(slices)
        is_varied = magnitudes.any(where=magnitudes < magnitudes.max(1, keepdims=True, initial=0))
        matches = []
        for given in self.weights:
            count = 1 if given.is_uniform else given.scale.size
            if is_varied if count == 1 else count == len(slices):
                scale, steps_below = (
                    np.broadcast_to(values[:count], len(slices))
                    for values in (given.scale.astype(float), given.steps_below)
                )
                if _fits(slices[:, :PROBES], scale) and _fits(slices, scale):
                    matches.append((scale, steps_below))
        if matches:  # Another weight's scale may be a half of this one's, or almost the same.
            return min(matches, key=lambda match: _misfit(slices, match[0]))
        coarsest = _coarsest_scales(slices) if is_varied else None
        return None if coarsest is None else (coarsest, None)


def held_encoding(given: Encoding, spec: QuantSpec) -> Encoding | None:
    """Return the target's encoding with the same levels, or None if it has none."""
    lowest, highest = (np.array([limit - given.zero_point]) for limit in given.limits)
    zero_point = _zero_points(spec, lowest, highest, -lowest)
    if zero_point is None or not _is_allowed(spec, np.array(given.scale)):
        return None
    held = replace(given, zero_point=int(zero_point[0]), dtype=spec.dtype, bits=spec.partial_bits)
    return held if spec.fixed in (None, (held.scale, held.zero_point)) else None


def _zero_points(
    spec: QuantSpec, lowest: Array, highest: Array, steps_below: Array | None
) -> Array | None:
    """Return zero points with which these steps from zero fit, near those that were given.

    They may miss by one: a symmetric type often lacks -128, which PyTorch uses.
    """
    middle = spec.qmin + (spec.steps + 1) // 2
    zero_point = np.full(lowest.shape, middle)
    if not spec.symmetric:
        wanted = zero_point if steps_below is None else spec.qmin + steps_below
        zero_point = wanted.clip(spec.qmin - lowest.clip(max=0), spec.qmax - highest.clip(0))
        zero_point = zero_point - (spec.avoid_middle_zero_point & (zero_point == middle))
    fits = (zero_point + lowest >= spec.qmin - 1) & (zero_point + highest <= spec.qmax + 1)
    return zero_point if (fits & (zero_point >= spec.qmin)).all() else None


def _is_allowed(spec: QuantSpec, scale: Array) -> bool:
    return bool(np.allclose(spec.allowed_scale(scale), scale, atol=0))


def _are_multiples(slices: Array, scale: Array) -> Array:
    with np.errstate(all="ignore"):
        steps = slices / scale[:, None]
        is_near = np.abs(steps - np.rint(steps)) < OFF_LEVEL
    return np.asarray((is_near & (np.abs(steps) < 2**16)).all(axis=1))


def _fits(slices: Array, scale: Array) -> bool:
    """With a far coarser scale, all weights would be multiples, by being 0."""
    is_seen = np.abs(slices).max(axis=1, initial=0) > scale / 2
    return bool((_are_multiples(slices, scale) & (is_seen | ~slices.any(axis=1))).all())


def _misfit(slices: Array, scale: Array) -> tuple[float, float]:
    """Return the most steps from zero that the weights need, and their largest error in steps."""
    steps = slices / scale[:, None]
    return np.rint(np.abs(steps).max()), np.abs(steps - np.rint(steps)).max()


def _coarsest_scales(slices: Array) -> Array | None:
    """Find the fewest steps from zero to each slice's largest weight that give all its weights."""
    peaks = np.abs(slices).max(axis=1, initial=0).astype(float)
    scale = np.where(peaks > 0, np.nan, (peaks.max(initial=0) or 1) / MOST_STEPS)
    for steps in range(1, MOST_STEPS + 1):
        rows = np.flatnonzero(np.isnan(scale))
        for columns in (PROBES, None):
            rows = rows[_are_multiples(slices[rows, :columns], peaks[rows] / steps)]
        scale[rows] = peaks[rows] / steps
    return None if np.isnan(scale).any() else scale
