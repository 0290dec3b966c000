"""Choose the tensors and layers whose quantization causes most of the error."""

from collections.abc import Iterator, Mapping

from quantkit.algorithms.candidates import Candidate
from quantkit.analysis.error_attribution import TensorNoise
from quantkit.graph.network import Network
from quantkit.graph.operators import Kind
from quantkit.graph.queries import kind_of
from quantkit.targets.float_reasons import FloatReason
from quantkit.targets.plan import EncodingGroup

Cause = tuple[str, ...]  # the names that must all stay in float to remove one source of error

WANTED_SHARE, LEAST_SHARE = 0.8, 0.01  # of the noise: in all, and for one quantizer
STEEP_AT_ZERO = ("Log", "Reciprocal", "Sqrt")


def by_effect(candidate: Candidate, errors: Mapping[str, TensorNoise]) -> Iterator[Cause]:
    """Yield the quantizers that make most of the noise, the worst first.

    Tensors that share an encoding, such as the parts of a packed state, are one quantizer.
    """
    effects: dict[Cause, float] = {
        _with_activations(group, candidate): sum(errors[name].effect for name in group.sources)
        for group in candidate.plan.groups
        if group.sources
    }
    effects |= {
        (layer.node.name,): errors[layer.weight].effect
        for layer in candidate.plan.layers
        if layer.weight in errors
    }
    total, covered = sum(effects.values()), 0.0
    for cause in sorted(effects, key=lambda cause: -effects[cause]):
        if covered >= WANTED_SHARE * total or effects[cause] < LEAST_SHARE * total:
            return
        covered += effects[cause]
        yield cause


def _with_activations(group: EncodingGroup, candidate: Candidate) -> Cause:
    """Add the results of the activation functions that read the group.

    Such a result has about the same scale, so it would bring the same error back.
    """
    results = (each.measured_at for each in group.consumers if each.function)
    return (*group.tensors, *(name for name in results if name in candidate.encodings.tensors))


def before_steep_functions(candidate: Candidate) -> Cause:
    """Return the tensors between the last layers and each Log, Sqrt or divisor, as in a spectrum.

    Such a function magnifies the error of small values, or makes it infinite. A first-order
    estimate misses that, and freeing one tensor of the chain does not help.
    """
    network, wanted = candidate.network, set[str]()
    for fused in candidate.plan.fused_ops:
        if fused.float_reason is FloatReason.WIDE_RANGE:
            node = fused.nodes[0]
            wanted.update(node.inputs[:1] if node.op in STEEP_AT_ZERO else node.inputs[1:])
    region = _back_to_layers(network, wanted & candidate.encodings.tensors.keys())
    return tuple(name for name in candidate.encodings.tensors if name in region)


def _back_to_layers(network: Network, names: set[str]) -> set[str]:
    region = set(names)
    for node in reversed(network.nodes):
        if region.intersection(node.outputs) and kind_of(node) is not Kind.LAYER:
            region.update(node.reads)
    return region
