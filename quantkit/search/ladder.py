"""The order in which to promote: each rung removes the most noise for its cost.

Cost is counted in multiply-adds. A conversion costs too, and promoting next to what is promoted
already saves one, so the promoted steps grow as islands.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from quantkit.graph.network import Network
from quantkit.targets.plan import Plan
from quantkit.targets.work import elements, multiply_adds

# An element that is converted, or passes any other operator, in multiply-adds: memory limits it.
ELEMENT_COST = 8


@dataclass(frozen=True)
class Rung:
    """The figures hold with this rung and all before it promoted."""

    names: tuple[str, ...]
    noise: float
    share: float  # of the multiply-adds, in 8 bits
    layers: int  # that are not in 8 bits


@dataclass(eq=False)
class _Rounding:
    """A group of tensors, or a weight."""

    names: tuple[str, ...]
    noise: float
    size: int = 0
    needing: set[int] = field(default_factory=set)  # the steps that must be promoted with it
    touching: set[int] = field(default_factory=set)


class Ladder:
    """`cascades`: a promoted step runs in float, so its other tensors need no rounding either."""

    def __init__(
        self,
        network: Network,
        plan: Plan,
        noises: Mapping[str, float],
        cascades: bool,
        float_results: bool,
    ) -> None:
        self._cascades = cascades
        self._work = [multiply_adds(network, step) for step in plan.steps]
        self._costs = [
            work or ELEMENT_COST * elements(network, step.outputs[0])
            for work, step in zip(self._work, plan.steps, strict=True)
        ]
        self._promoted = {i for i, step in enumerate(plan.steps) if step.float_reason}
        self._left: dict[_Rounding, None] = {}
        self._at: dict[int, list[_Rounding]] = defaultdict(list)
        owners: dict[str, _Rounding] = {}
        for group in (group for group in plan.groups if group.tensors):
            size = max(elements(network, name) for name in group.tensors)
            own = _Rounding(group.tensors, noises.get(group.tensors[0], 0), size)
            owners |= dict.fromkeys(group.tensors, own)
        for index, step in enumerate(plan.steps):
            needed = [] if step.float_reason else step.data(network)
            if not step.float_reason and not (step.layer and float_results):
                needed += step.outputs
            if step.layer and not step.float_reason:
                needed.append(weight := step.layer.weight)
                owners[weight] = _Rounding((weight,), noises.get(weight, 0))
            for name in (name for name in (*step.nodes[0].reads, *step.outputs) if name in owners):
                self._link(owners[name], index, name in needed)

    def rungs(self) -> Iterator[Rung]:
        """The first promotes nothing."""
        noise, total = sum(each.noise for each in self._left), max(sum(self._work), 1)
        work = sum(w for i, w in enumerate(self._work) if i not in self._promoted)
        layers = sum(self._work[i] > 0 for i in self._promoted)
        yield Rung((), noise, work / total, layers)
        ties = count()
        heap = [(-self._worth(each), next(ties), each) for each in self._left]
        heapq.heapify(heap)
        while heap:
            worth, _, best = heapq.heappop(heap)
            if best not in self._left or -worth != self._worth(best):
                continue  # It was pushed again when its worth changed.
            steps, freed = self._consequences(best)
            self._promoted |= steps
            for each in freed:
                del self._left[each]
            noise = max(noise - sum(each.noise for each in freed), 0)
            work -= sum(self._work[i] for i in steps)
            layers += sum(self._work[i] > 0 for i in steps)
            yield Rung(tuple(n for each in freed for n in each.names), noise, work / total, layers)
            touched = {i for each in (*freed, *self._around(steps)) for i in each.touching}
            for each in self._around(touched):
                heapq.heappush(heap, (-self._worth(each), next(ties), each))

    def _link(self, rounding: _Rounding, step: int, is_needed: bool) -> None:
        self._left[rounding] = None
        if step not in rounding.touching:
            self._at[step].append(rounding)
        rounding.touching.add(step)
        if is_needed:
            rounding.needing.add(step)

    def _around(self, steps: set[int]) -> list[_Rounding]:
        near = (each for step in sorted(steps) for each in self._at[step] if each in self._left)
        return list(dict.fromkeys(near))

    def _consequences(self, rounding: _Rounding) -> tuple[set[int], list[_Rounding]]:
        """The steps that it would promote, and all the roundings that would then go."""
        steps = rounding.needing - self._promoted
        others = self._around(steps) if self._cascades else []
        freed = [each for each in others if each.needing and each.needing - self._promoted <= steps]
        return steps, list(dict.fromkeys([rounding, *freed]))

    def _worth(self, rounding: _Rounding) -> float:
        steps, freed = self._consequences(rounding)
        cost = sum(self._costs[step] for step in steps)
        for each in self._around(steps):  # A tensor is converted if its steps are of both kinds.
            narrow = each.touching - self._promoted
            before, after = (0 < len(own) < len(each.touching) for own in (narrow, narrow - steps))
            cost += ELEMENT_COST * each.size * (after - before)
        return sum(each.noise for each in freed) / max(cost, rounding.size, 1)
