"""The greedy promotion order: each search point removes the most noise for its cost.

Cost is counted in multiply-adds. A conversion between precisions also has a cost. Promoting a
neighbour of a promoted op saves a conversion, so the promoted ops form connected regions.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from quantkit.graph.network import Network
from quantkit.targets.cost import elements, multiply_adds
from quantkit.targets.plan import FusedOp, Plan

# The cost, in multiply-adds, of converting one element or passing it through an operator that is
# not a layer. Memory bandwidth limits both.
ELEMENT_COST = 8


@dataclass(frozen=True)
class SearchPoint:
    """One entry of the promotion order. Its figures assume that all earlier ones are promoted."""

    names: tuple[str, ...]  # the tensors that this point adds
    noise: float  # the estimated noise that remains
    share: float  # the fraction of the multiply-adds that are neither promoted nor in float
    layers: int  # the number of layers that are promoted or in float


@dataclass(eq=False)
class _Quantizer:
    """An encoding group or a weight, which is promoted as a unit."""

    names: tuple[str, ...]
    noise: float
    bits: int
    size: int = 0
    needing: set[int] = field(default_factory=set)  # fused ops that must be promoted with it
    touching: set[int] = field(default_factory=set)  # fused ops that read or write it

    def conversion_cost(self, unpromoted: set[int]) -> int:
        """A tensor needs a conversion if some of its ops are promoted and some are not."""
        return ELEMENT_COST * self.size if 0 < len(unpromoted) < len(self.touching) else 0


class _Entry(NamedTuple):
    """A quantizer in the queue. The largest benefit comes first, and then the oldest entry."""

    negated_benefit: float
    number: int
    quantizer: _Quantizer


class PromotionOrder:
    """The order in which to promote a plan's quantizers. Fused ops are identified by index.

    `bits` is the width after promotion; only narrower quantizers are promoted. None means float: a
    promoted op then runs in float, so its other tensors need no quantization either.
    """

    def __init__(
        self,
        network: Network,
        plan: Plan,
        noises: Mapping[str, float],
        bits: int | None,
        float_results: bool,
    ) -> None:
        self._bits, self._entry_numbers = bits, itertools.count()
        self._work = [multiply_adds(network, fused) for fused in plan.fused_ops]
        # A layer in float cuts the NPU's graph in two, which costs about as much as a mean layer.
        cut = 0 if bits else sum(self._work) // max(sum(map(bool, self._work)), 1)
        self._costs = [
            work + cut if work else ELEMENT_COST * elements(network, fused.outputs[0])
            for work, fused in zip(self._work, plan.fused_ops, strict=True)
        ]
        self._promoted = {i for i, fused in enumerate(plan.fused_ops) if fused.float_reason}
        self._remaining: dict[_Quantizer, None] = {}
        self._quantizers_by_op: dict[int, list[_Quantizer]] = defaultdict(list)
        owners: dict[str, _Quantizer] = {}  # by tensor or weight
        for group in plan.groups:
            if group.tensors:
                size = max(elements(network, name) for name in group.tensors)
                noise = noises.get(group.tensors[0], 0)
                quantizer = _Quantizer(group.tensors, noise, group.spec.bits, size)
                owners |= dict.fromkeys(group.tensors, quantizer)
        for layer in plan.layers:
            noise = noises.get(layer.weight, 0)
            owners[layer.weight] = _Quantizer((layer.weight,), noise, layer.spec.bits)
        for index, fused in enumerate(plan.fused_ops):
            needed = _needed_in_integers(network, fused, float_results)
            for name in (*fused.nodes[0].reads, *fused.outputs):
                if name in owners:
                    self._link(owners[name], index, name in needed)

    def points(self) -> Iterator[SearchPoint]:
        """Yield the search points in order. The first one promotes nothing."""
        noise = sum(quantizer.noise for quantizer in self._remaining)
        total = max(sum(self._work), 1)
        work = sum(count for i, count in enumerate(self._work) if i not in self._promoted)
        layers = sum(self._work[i] > 0 for i in self._promoted)
        yield SearchPoint((), noise, work / total, layers)
        queue = [self._entry(quantizer) for quantizer in self._remaining]
        heapq.heapify(queue)
        while queue:
            entry = heapq.heappop(queue)
            best = entry.quantizer
            if best not in self._remaining or -entry.negated_benefit != self._benefit(best):
                continue  # This entry is stale: it was pushed again when its benefit changed.
            if self._bits and best.bits >= self._bits:
                continue
            fused_ops = best.needing - self._promoted
            freed = self._freed_with(best)
            self._promoted |= fused_ops
            names: list[str] = []
            for quantizer in freed:
                del self._remaining[quantizer]
                names += quantizer.names
            noise = max(noise - sum(quantizer.noise for quantizer in freed), 0)
            work -= sum(self._work[i] for i in fused_ops)
            layers += sum(self._work[i] > 0 for i in fused_ops)
            yield SearchPoint(tuple(names), noise, work / total, layers)
            touched: set[int] = set()
            for quantizer in (*freed, *self._quantizers_at(fused_ops)):
                touched |= quantizer.touching
            for quantizer in self._quantizers_at(touched):
                heapq.heappush(queue, self._entry(quantizer))

    def _entry(self, quantizer: _Quantizer) -> _Entry:
        return _Entry(-self._benefit(quantizer), next(self._entry_numbers), quantizer)

    def _link(self, quantizer: _Quantizer, op_index: int, is_needed: bool) -> None:
        self._remaining[quantizer] = None
        if op_index not in quantizer.touching:
            self._quantizers_by_op[op_index].append(quantizer)
        quantizer.touching.add(op_index)
        if is_needed:
            quantizer.needing.add(op_index)

    def _quantizers_at(self, fused_ops: set[int]) -> list[_Quantizer]:
        """Return the remaining quantizers that these ops read or write."""
        near = []
        for index in sorted(fused_ops):
            near += self._quantizers_by_op[index]
        return [quantizer for quantizer in dict.fromkeys(near) if quantizer in self._remaining]

    def _freed_with(self, quantizer: _Quantizer) -> list[_Quantizer]:
        """Return this quantizer, and the others that no op needs once it is promoted to float."""
        freed = [quantizer]
        if self._bits is None:
            fused_ops = quantizer.needing - self._promoted
            for other in self._quantizers_at(fused_ops):
                is_freed = other.needing and other.needing - self._promoted <= fused_ops
                if is_freed and other is not quantizer:
                    freed.append(other)
        return freed

    def _benefit(self, quantizer: _Quantizer) -> float:
        """Return the noise that promoting this quantizer removes, divided by the added cost."""
        fused_ops = quantizer.needing - self._promoted
        cost = sum(self._costs[index] for index in fused_ops)
        for other in self._quantizers_at(fused_ops):
            unpromoted = other.touching - self._promoted
            before = other.conversion_cost(unpromoted)
            cost += other.conversion_cost(unpromoted - fused_ops) - before
        noise = sum(other.noise for other in self._freed_with(quantizer))
        return noise / max(cost, quantizer.size, 1)


def _needed_in_integers(network: Network, fused: FusedOp, float_results: bool) -> list[str]:
    """Return the tensors and the weight whose promotion also promotes this op."""
    if fused.float_reason:
        return []
    if not fused.layer:
        return [*fused.data(network), *fused.outputs]
    outputs = () if float_results else fused.outputs
    return [*fused.data(network), *outputs, fused.layer.weight]
