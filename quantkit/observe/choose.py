"""From statistics to an encoding for every tensor of a plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from quantkit.arithmetic import Encoding, Encodings
from quantkit.errors import QuantkitError, suggestion
from quantkit.graph.network import Network
from quantkit.observe.distribution import Distribution, Range
from quantkit.observe.observers.entropy import entropy
from quantkit.observe.observers.minmax import minmax
from quantkit.observe.observers.mse import mse
from quantkit.observe.observers.percentile import percentile
from quantkit.observe.statistics import Statistics
from quantkit.targets.plan import Group, Layer, Plan

OBSERVERS: dict[str, Callable[[Distribution], Range]] = {
    "auto": minmax,
    "minmax": minmax,
    "percentile": percentile,
    "mse": mse,
    "entropy": entropy,
}


@dataclass(frozen=True)
class RangeRules:
    observer: str = "auto"
    pixels: Mapping[str, Range] = field(default_factory=dict)  # what any image gives each input
    given: Mapping[str, Range] = field(default_factory=dict)  # by the user

    def check(self, plan: Plan) -> None:
        rounded = [name for group in plan.groups for name in group.tensors]
        for name in self.given.keys() - rounded:
            raise QuantkitError(
                f"the recipe gives a range for {name!r}, which is no rounded activation."
                + (suggestion(name, rounded) or " encodings.json lists those.")
            )
        for group in plan.groups:
            names = [name for name in group.tensors if name in self.given]
            if len({self.given[name] for name in names}) > 1:
                raise QuantkitError(f"{names} share one encoding. Give them one range.")


def choose(
    network: Network, plan: Plan, statistics: Mapping[str, Statistics], rules: RangeRules
) -> Encodings:
    """Activations by the observer; weights over their whole range, rounded to nearest."""
    tensors: dict[str, Encoding] = {}
    for group in plan.groups:
        encoding = _group_encoding(network, group, statistics, rules)
        tensors |= dict.fromkeys((*group.tensors, *group.constants), encoding)
    for layer in plan.layers:
        tensors |= _layer_encodings(network, layer, tensors[layer.data])
    stored = (name for name in tensors if name in network.constants)
    return Encodings(tensors, {n: tensors[n].encode(network.constants[n]) for n in stored})


def _group_encoding(
    network: Network, group: Group, statistics: Mapping[str, Statistics], rules: RangeRules
) -> Encoding:
    for name in rules.given.keys() & group.tensors:
        return Encoding.from_range(*rules.given[name])
    ends = [0.0]
    for values in (network.constants[name] for name in group.constants):
        ends += [values.min(initial=0), values.max(initial=0)]
    if rules.observer == "auto" and group.bounds:
        return Encoding.from_range(min(*ends, *group.bounds), max(*ends, *group.bounds))
    pixels = rules.pixels.keys() & group.sources if rules.observer == "auto" else set()
    ends += [end for name in pixels for end in rules.pixels[name]]
    if observed := [
        statistics[name].distribution() for name in group.sources if name not in pixels
    ]:
        seen = Distribution.join(observed)
        ends += OBSERVERS[rules.observer](seen) if seen.low < seen.high else ()
    return (Encoding.covering if pixels else Encoding.from_range)(min(ends), max(ends))


def _layer_encodings(network: Network, layer: Layer, data: Encoding) -> dict[str, Encoding]:
    values = network.constants[layer.weight]
    weight = Encoding.from_range(values.min(initial=0), values.max(initial=0))
    if not layer.bias:
        return {layer.weight: weight}
    weight = weight.holding_bias(network.constants[layer.bias], data)
    return {layer.weight: weight, layer.bias: Encoding.for_bias(data, weight)}
