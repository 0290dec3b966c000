"""The rewrite `split`: propose cuts of regions into channel groups. See `algorithms/splitting/`."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantkit.algorithms.candidates import FloatModel
from quantkit.algorithms.restructuring.proposal import PricedRewrite, Proposal
from quantkit.algorithms.rewritten import Rewritten
from quantkit.algorithms.splitting.cuts import RegionCutter
from quantkit.algorithms.splitting.regions import Region, find_regions
from quantkit.algorithms.splitting.rewrite import split_regions
from quantkit.utils.arrays import Array


class Splitting(PricedRewrite):
    def propose(self) -> Iterator[Proposal]:
        model = self.model
        for region in find_regions(model.network, model.plan, model.context.frozen):
            yield from _next_proposal(RegionCutter(region, model, self.noise, self.work))

    def accept(self, proposal: Proposal) -> None:
        super().accept(proposal)
        cutter, cut = proposal.detail
        cutter.apply(cut)
        self.open += _next_proposal(cutter)

    def write(self, model: FloatModel, accepted: Sequence[Proposal]) -> Rewritten:
        groups: dict[Region, Array] = {}
        for cutter, cut in (proposal.detail for proposal in accepted):
            of_region = groups.setdefault(cutter.region, np.zeros(cutter.region.count, int))
            of_region[cut.ids] = of_region.max() + 1
        return split_regions(model.network, model.plan, list(groups.items()))


def _next_proposal(cutter: RegionCutter) -> list[Proposal]:
    if not (cut := cutter.best_cut()):
        return []
    tensors = cutter.region.ids
    return [Proposal(next(iter(tensors)), frozenset(tensors), cut.gain, cut.cost, (cutter, cut))]
