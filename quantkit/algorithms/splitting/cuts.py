"""Choose where to cut a region's channels into groups."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.algorithms.candidates import FloatModel
from quantkit.algorithms.restructuring.channel_noise import ChannelNoise, NoiseModel
from quantkit.algorithms.splitting.regions import Region
from quantkit.targets.latency import Workload
from quantkit.targets.plan import FusedOp, Plan
from quantkit.utils.arrays import Array

MOST_ORDERS = 8  # the noisiest quantizers of a region, by whose ranges the channels are sorted


@dataclass(frozen=True)
class Cut:
    """A proposal to move these ids out of their group, into a new one."""

    ids: Array
    gain: float  # the predicted noise that it removes
    cost: float  # the estimated time that it adds


class RegionCutter:
    """Holds the groups of one region, and finds the next cut."""

    def __init__(
        self, region: Region, model: FloatModel, noise: NoiseModel, work: Mapping[FusedOp, Workload]
    ) -> None:
        self.region, self._groups = region, np.zeros(region.count, int)
        self._alignment = model.context.target.channel_alignment
        self._noises = list(_noises(region, model.plan, noise))
        # Each op that reads or writes the region, with the ids of its input and output channels.
        self._work: list[tuple[Workload, Array | None, Array | None]] = []
        # Each group adds a term and a sum to every layer that reads the region.
        self._sum_cost = self._sum_noise = 0.0
        for fused, workload in work.items():
            read = next((region.ids[n] for n in fused.nodes[0].inputs if n in region.ids), None)
            written = region.ids.get(fused.outputs[0])
            if read is not None or written is not None:
                self._work.append((workload, read, written))
            if read is not None and workload.is_dense_layer:
                self._sum_cost += workload.elementwise(operands=2).cost(self._alignment)
                if result := noise.activations.get(fused.outputs[0]):
                    self._sum_noise += result.total()
        self._cuts = {0: self._best_cut(0)}

    def best_cut(self) -> Cut | None:
        """Return the cut with the most gain for its cost."""
        return max(
            filter(None, self._cuts.values()), key=lambda cut: cut.gain / cut.cost, default=None
        )

    def apply(self, cut: Cut) -> None:
        old, new = int(self._groups[cut.ids[0]]), len(self._cuts)
        self._groups[cut.ids] = new
        self._cuts |= {group: self._best_cut(group) for group in (old, new)}

    def _best_cut(self, group: int) -> Cut | None:
        """Sort the group by each quantizer's ranges in turn, and try every cut in that order."""
        members, best = np.flatnonzero(self._groups == group), None
        widest = sorted(self._noises, key=ChannelNoise.total)[-MOST_ORDERS:]
        for key in widest if len(members) > 1 else ():
            order = members[np.argsort((key.lows - key.highs)[members], kind="stable")]
            gains = -_added_by_cut(self._prefix_noises, order) - self._sum_noise
            costs = np.maximum(_added_by_cut(self._prefix_costs, order) + self._sum_cost, 1)
            n = int((gains / costs).argmax())
            if gains[n] > 0 and (best is None or gains[n] / costs[n] > best.gain / best.cost):
                best = Cut(order[: n + 1], float(gains[n]), float(costs[n]))
        return best

    def _prefix_noises(self, order: Array) -> Array:
        return np.asarray(np.sum([noise.of_prefixes(order) for noise in self._noises], axis=0))

    def _prefix_costs(self, order: Array) -> Array:
        def channels(ids: Array | None, unsplit: int) -> Any:
            return (
                unsplit
                if ids is None
                else np.bincount(ids, minlength=self.region.count)[order].cumsum()
            )

        total = np.zeros(len(order))
        for workload, read, written in self._work:
            inputs, outputs = channels(read, workload.inputs), channels(written, workload.outputs)
            cost = replace(workload, inputs=inputs, outputs=outputs).cost(self._alignment)
            total += cost * (inputs * outputs > 0)
        return total


def _added_by_cut(of_prefixes: Callable[[Array], Array], order: Array) -> Array:
    """For each place to cut `order`, return the two groups' figure minus that of the whole."""
    first, second = of_prefixes(order), of_prefixes(order[::-1])[::-1]
    return np.asarray(first[:-1] + second[1:] - first[-1])


def _noises(region: Region, plan: Plan, noise: NoiseModel) -> Iterator[ChannelNoise]:
    """Yield every quantizer that a cut would divide, with its channels in the order of the ids."""
    for group in plan.groups:
        names = [n for n in group.sources if n in region.ids and n in noise.activations]
        if names and all(len(noise.activations[n].lows) == len(region.ids[n]) for n in names):
            ids = np.concatenate([region.ids[name] for name in names])
            yield ChannelNoise.joined([noise.activations[n] for n in names]).by_id(
                ids, region.count
            )
    for layer in noise.rows:
        if layer.output in region.ids:
            yield noise.rows[layer].by_id(region.ids[layer.output], region.count)
        elif layer.data in region.ids:
            yield noise.columns[layer].by_id(region.ids[layer.data], region.count)
