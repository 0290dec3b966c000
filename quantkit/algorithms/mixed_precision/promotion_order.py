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
from quantkit.targets.multiply_adds import elements, multiply_adds
from quantkit.targets.plan import Plan

# An element that is converted, or passes any other operator, in multiply-adds: memory limits it.
ELEMENT_COST = 8


@dataclass(frozen=True)
class SearchPoint:
    """The figures hold with this rung and all before it promoted."""

    names: tuple[str, ...]
    noise: float
    share: float  # of the multiply-adds, in 8 bits
    layers: int  # that are not in 8 bits


@dataclass(eq=False)
class _Quantizer:
    """A group of tensors, or a weight."""

    names: tuple[str, ...]
    noise: float
    size: int = 0
    needing: set[int] = field(default_factory=set)  # the steps that must be promoted with it
    touching: set[int] = field(default_factory=set)


class PromotionOrder:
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
        self._work = [multiply_adds(network, fused) for fused in plan.fused_ops]
        self._costs = [
            work or ELEMENT_COST * elements(network, fused.outputs[0])
            for work, fused in zip(self._work, plan.fused_ops, strict=True)
        ]
        self._promoted = {i for i, fused in enumerate(plan.fused_ops) if fused.float_reason}
        self._left: dict[_Quantizer, None] = {}
        self._at: dict[int, list[_Quantizer]] = defaultdict(list)
        owners: dict[str, _Quantizer] = {}
        for group in (group for group in plan.groups if group.tensors):
            size = max(elements(network, name) for name in group.tensors)
            own = _Quantizer(group.tensors, noises.get(group.tensors[0], 0), size)
            owners |= dict.fromkeys(group.tensors, own)
        for index, fused in enumerate(plan.fused_ops):
            needed = [] if fused.float_reason else fused.data(network)
            if not fused.float_reason and not (fused.layer and float_results):
                needed += fused.outputs
            if fused.layer and not fused.float_reason:
                needed.append(weight := fused.layer.weight)
                owners[weight] = _Quantizer((weight,), noises.get(weight, 0))
            for name in (
                name for name in (*fused.nodes[0].reads, *fused.outputs) if name in owners
            ):
                self._link(owners[name], index, name in needed)

    def points(self) -> Iterator[SearchPoint]:
        """The first promotes nothing."""
        noise, total = sum(each.noise for each in self._left), max(sum(self._work), 1)
        work = sum(w for i, w in enumerate(self._work) if i not in self._promoted)
        layers = sum(self._work[i] > 0 for i in self._promoted)
        yield SearchPoint((), noise, work / total, layers)
        ties = count()
        heap = [(-self._worth(each), next(ties), each) for each in self._left]
        heapq.heapify(heap)
        while heap:
            worth, _, best = heapq.heappop(heap)
            if best not in self._left or -worth != self._worth(best):
                continue  # It was pushed again when its worth changed.
            fused_ops, freed = self._consequences(best)
            self._promoted |= fused_ops
            for each in freed:
                del self._left[each]
            noise = max(noise - sum(each.noise for each in freed), 0)
            work -= sum(self._work[i] for i in fused_ops)
            layers += sum(self._work[i] > 0 for i in fused_ops)
            yield SearchPoint(
                tuple(n for each in freed for n in each.names), noise, work / total, layers
            )
            touched = {i for each in (*freed, *self._around(fused_ops)) for i in each.touching}
            for each in self._around(touched):
                heapq.heappush(heap, (-self._worth(each), next(ties), each))

    def _link(self, quantizer: _Quantizer, fused: int, is_needed: bool) -> None:
        self._left[quantizer] = None
        if fused not in quantizer.touching:
            self._at[fused].append(quantizer)
        quantizer.touching.add(fused)
        if is_needed:
            quantizer.needing.add(fused)

    def _around(self, fused_ops: set[int]) -> list[_Quantizer]:
        near = (
            each for fused in sorted(fused_ops) for each in self._at[fused] if each in self._left
        )
        return list(dict.fromkeys(near))

    def _consequences(self, quantizer: _Quantizer) -> tuple[set[int], list[_Quantizer]]:
        """The steps that it would promote, and all the roundings that would then go."""
        fused_ops = quantizer.needing - self._promoted
        others = self._around(fused_ops) if self._cascades else []
        freed = [
            each for each in others if each.needing and each.needing - self._promoted <= fused_ops
        ]
        return fused_ops, list(dict.fromkeys([quantizer, *freed]))

    def _worth(self, quantizer: _Quantizer) -> float:
        fused_ops, freed = self._consequences(quantizer)
        cost = sum(self._costs[fused] for fused in fused_ops)
        for each in self._around(
            fused_ops
        ):  # A tensor is converted if its steps are of both kinds.
            narrow = each.touching - self._promoted
            before, after = (
                0 < len(own) < len(each.touching) for own in (narrow, narrow - fused_ops)
            )
            cost += ELEMENT_COST * each.size * (after - before)
        return sum(each.noise for each in freed) / max(cost, quantizer.size, 1)
