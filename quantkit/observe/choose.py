"""From statistics to an encoding for every tensor of a plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from quantkit.arithmetic import Encoding, Encodings
from quantkit.graph.network import Network
from quantkit.observe.align import aligned
from quantkit.observe.distribution import Distribution, Range
from quantkit.observe.observers.entropy import entropy
from quantkit.observe.observers.minmax import minmax
from quantkit.observe.observers.mse import mse
from quantkit.observe.observers.percentile import percentile
from quantkit.observe.observers.reader import Reading, reader
from quantkit.observe.rules import RangeRules
from quantkit.observe.statistics import Statistics
from quantkit.simulate.probes import function_of
from quantkit.simulate.weights import rounded_to_nearest
from quantkit.targets.plan import Group, Plan, View

PLAIN_OBSERVERS: dict[str, Callable[[Distribution], Range]] = {
    "minmax": minmax,
    "percentile": percentile,
    "mse": mse,
    "entropy": entropy,
}


def choose(
    network: Network, plan: Plan, statistics: Mapping[str, Statistics], rules: RangeRules
) -> Encodings:
    """Activations by the observer; weights over their whole range, rounded to nearest."""
    chooser = _Chooser(network, statistics, rules)
    makers = {
        view.weighed_at: view for group in plan.groups for view in group.views if view.function
    }
    tensors: dict[str, Encoding] = {}
    for group in plan.groups:
        tensors |= dict.fromkeys((*group.tensors, *group.constants), chooser.encoding(group))
    for group in plan.groups:
        if chooser.is_free(group) and makers.keys() >= set(group.sources):
            views = [makers[name] for name in group.sources]
            tables = [
                (tensors[v.tensor], r) for v, r in zip(views, chooser.readings(views), strict=True)
            ]
            start = tensors[group.tensors[0]]
            if {start.dtype, *(before.dtype for before, _ in tables)} == {
                "uint8"
            } and not group.grid.symmetric:
                encoding = aligned(start, tables, rules.caution, group.grid)
                tensors |= dict.fromkeys(group.tensors, encoding)
    encodings = Encodings(
        {name: tensors[name] for group in plan.groups for name in group.tensors},
        {n: tensors[n].stored(network.constants[n]) for g in plan.groups for n in g.constants},
    )
    stored = dict(encodings.constants)
    for layer in plan.layers:
        stored |= rounded_to_nearest(network, layer, tensors[layer.data]).constants
    return replace(encodings, constants=stored)


@dataclass(frozen=True)
class _Chooser:
    network: Network
    statistics: Mapping[str, Statistics]
    rules: RangeRules

    def is_free(self, group: Group) -> bool:
        """Whether nothing but the error of `auto` decides this group's range."""
        bound = group.bounds or group.constants or self.rules.given.keys() & group.tensors
        return self.rules.observer == "auto" and bool(group.sources) and not bound

    def encoding(self, group: Group) -> Encoding:
        rules = self.rules
        for name in rules.given.keys() & group.tensors:
            return group.grid.encoding(*rules.given[name])
        ends = [0.0]
        for values in (self.network.constants[name] for name in group.constants):
            ends += [values.min(initial=0), values.max(initial=0)]
        if rules.observer != "auto":
            if group.sources:
                seen = Distribution.join([self.statistics[n].distribution() for n in group.sources])
                ends += PLAIN_OBSERVERS[rules.observer](seen) if seen.low < seen.high else ()
        elif group.bounds:
            ends += group.bounds
        elif pixels := rules.pixels.keys() & group.sources:
            ends += [end for name in pixels for end in rules.pixels[name]]
            for view in group.views if len(group.sources) > len(pixels) else ():
                ends += [self.statistics[view.tensor].low, self.statistics[view.tensor].high]
            return group.grid.encoding(min(ends), max(ends), cover=True)
        elif group.views:
            readings = self.readings(list(group.views))
            ends += reader(readings, rules.caution, group.grid)
            for view, reading in zip(group.views, readings, strict=True):
                # Clipped top logits tie, and the answer is lost: leave room for unseen ones.
                if any(node.op == "Softmax" for node in self.network.readers[view.tensor]):
                    ends.append(reading.seen.high)
        return group.grid.encoding(min(ends), max(ends))

    def readings(self, views: list[View]) -> list[Reading]:
        """Weighed values and plain counts cannot be compared, so all are weighed or none is."""
        curves, readings = self.rules.curves, []
        weighed = all(view.weighed_at in curves for view in views)
        for view in views:
            seen = self.statistics[view.tensor].distribution().with_unseen()
            if weighed:
                seen = replace(seen, weights=seen.weights * curves[view.weighed_at].at(seen.values))
            function = [function_of(self.network, view.function)] if view.function else []
            readings.append(Reading(seen, *function))
        return readings
