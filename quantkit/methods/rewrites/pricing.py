"""Spend `--max-overhead` on the rewrites that have the most gain for their cost.

Each kind of priced rewrite proposes changes, with the noise that they remove and the time that they
add on the chip. Both are predictions, so the search measures the result before it keeps it.

To add a kind, write a subclass of `PricedRewrite`, and list it in `recipe/registry.py`.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from quantkit.engine.sensitivity import Sensitivity
from quantkit.graph.operators.table import FloatReason
from quantkit.methods.candidates import FloatModel, Rewritten
from quantkit.methods.channel_groups import find_channel_groups
from quantkit.methods.noise import NoiseModel
from quantkit.methods.rewrites.residuals import residual_sums, with_float_sums
from quantkit.methods.rewrites.rewriting import planned
from quantkit.methods.trials import RewritePrice
from quantkit.recipe.registry import PRICED_REWRITES, resolve_entry
from quantkit.targets.cost import workloads

# A change is not worth its time below these predicted gains.
LEAST_DB, LEAST_DB_PER_PERCENT = 0.002, 0.01
LEAST_TOTAL_DB = 1.0  # of all changes together, to be tried at all

Change = TypeVar("Change")  # how one kind of rewrite describes a change


class Pricing:
    """The noise and the work of a model, by which changes to it are priced."""

    def __init__(
        self,
        model: FloatModel,
        sensitivity: Sensitivity,
        frozen: Collection[str],
        can_equalize: bool,
    ) -> None:
        """`model` is equalized if that helped, so that a gain is what equalization cannot reach."""
        self.model = model
        self.frozen = frozen  # tensors that no rewrite may touch
        self.noise = NoiseModel(model, sensitivity)
        self.work = workloads(model.network, model.plan)
        self._work_by_result = {fused.outputs[0]: work for fused, work in self.work.items()}
        self._can_equalize = can_equalize

    def elementwise_cost(self, tensor: str, operands: int) -> float:
        """Return the time of one more element-wise operator on this computed tensor."""
        workload = self._work_by_result[tensor].elementwise(operands)
        return float(workload.cost(self.model.target))

    def scalable(self, tensors: Collection[str]) -> list[str]:
        """Return those of the tensors whose factors the layers after them could absorb."""
        if not (tensors and self._can_equalize):
            return []
        groups = find_channel_groups(self.model, self.frozen, released=tensors)
        return [name for name in tensors if name in self._work_by_result and groups.is_free(name)]


@dataclass(frozen=True, eq=False)
class Proposal(Generic[Change]):
    """One change, with its predicted gain and cost."""

    change: Change
    # The tensors that no other kind of rewrite may then change. The first names the place.
    tensors: Sequence[str]
    gain: float  # the noise that it removes
    cost: float  # the time that it adds

    def gain_per_cost(self) -> float:
        return self.gain / self.cost


class PricedRewrite(ABC, Generic[Change]):
    """A kind of rewrite that costs time on the chip."""

    def __init__(self, pricing: Pricing) -> None:
        self.pricing = pricing

    @abstractmethod
    def propose(self) -> Iterable[Proposal[Change]]:
        """Return the proposals for the unchanged model."""

    def propose_after(self, accepted: Change) -> Iterable[Proposal[Change]]:
        """Return the proposals that build on a change that was accepted."""
        return []

    @abstractmethod
    def write(self, model: FloatModel, changes: Sequence[Change]) -> Rewritten:
        """Apply the changes, in the order in which they were accepted."""


@dataclass(frozen=True)
class Accepted:
    kind: str
    proposal: Proposal[Any]
    predicted_db: float

    @property
    def place(self) -> str:
        return self.proposal.tensors[0]


@dataclass(frozen=True)
class Restructuring:
    """A model with the accepted proposals written into it. It is planned, but not observed."""

    model: FloatModel
    accepted: Sequence[Accepted]

    @property
    def places(self) -> list[str]:
        return list(dict.fromkeys(each.place for each in self.accepted))

    def prices(self, gain_db: float, overhead: float) -> Iterator[RewritePrice]:
        """Divide the measured gain and the overhead among the places, as they were predicted."""
        per_db = gain_db / sum(each.predicted_db for each in self.accepted)
        per_cost = overhead / sum(each.proposal.cost for each in self.accepted)
        by_place = defaultdict(list)
        for each in self.accepted:
            by_place[each.kind, each.place].append(each)
        for (kind, place), changes in by_place.items():
            predicted_db = sum(each.predicted_db for each in changes)
            cost = sum(each.proposal.cost for each in changes)
            yield RewritePrice(kind, place, len(changes), per_db * predicted_db, per_cost * cost)


def restructure(
    unequalized: FloatModel,
    kinds: Sequence[str],
    pricing: Pricing,
    original_time: float,
    max_overhead: float,
) -> Restructuring | None:
    """Write the best changes of these kinds into the model. None if they promise too little."""
    rewrites = {kind: resolve_entry(PRICED_REWRITES[kind])(pricing) for kind in kinds}
    one_percent = original_time / 100
    time_limit = original_time + max_overhead * one_percent
    spare_time = time_limit - pricing.model.time_on_chip
    accepted = _choose(rewrites, pricing.noise.total, spare_time, one_percent)
    while sum(each.predicted_db for each in accepted) >= LEAST_TOTAL_DB:
        model = _written(unequalized, rewrites, accepted, pricing.frozen)
        if model.time_on_chip <= time_limit:
            return Restructuring(model, accepted)
        accepted.pop()  # The prices of single changes leave out how they interact.
    return None


def _choose(
    rewrites: Mapping[str, PricedRewrite[Any]], noise: float, spare_time: float, one_percent: float
) -> list[Accepted]:
    """Accept proposals in the order of gain over cost, while they are worth their time."""
    proposals = {kind: list(rewrite.propose()) for kind, rewrite in rewrites.items()}
    accepted: list[Accepted] = []
    claimed: dict[str, str] = {}  # the kind of rewrite that has changed each tensor

    def acceptable() -> Iterator[Accepted]:
        for kind in proposals:
            for proposal in proposals[kind]:
                is_free = all(claimed.get(name, kind) == kind for name in proposal.tensors)
                gain_db = _gain_db(noise, proposal.gain)
                least_db = max(LEAST_DB, LEAST_DB_PER_PERCENT * proposal.cost / one_percent)
                if is_free and proposal.cost <= spare_time and gain_db >= least_db:
                    yield Accepted(kind, proposal, gain_db)

    while choices := list(acceptable()):
        best = max(choices, key=lambda choice: choice.proposal.gain_per_cost())
        accepted.append(best)
        proposals[best.kind].remove(best.proposal)
        proposals[best.kind] += rewrites[best.kind].propose_after(best.proposal.change)
        claimed |= dict.fromkeys(best.proposal.tensors, best.kind)
        noise /= 10 ** (best.predicted_db / 10)
        spare_time -= best.proposal.cost
    return accepted


def _gain_db(noise: float, removed: float) -> float:
    return -10 * math.log10(max(1 - removed / noise, 1e-3)) if noise > 0 else 0


def _written(
    model: FloatModel,
    rewrites: Mapping[str, PricedRewrite[Any]],
    accepted: Sequence[Accepted],
    frozen: Collection[str],
) -> FloatModel:
    for kind, rewrite in rewrites.items():
        changes = [each.proposal.change for each in accepted if each.kind == kind]
        if changes:
            model = planned(model, rewrite.write(model, changes))
    if FloatReason.RESIDUAL_SUM in model.plan_options.exempt.values():  # A split MLP adds sums.
        sums = residual_sums(model.network, model.plan, frozen)
        model = planned(model, with_float_sums(model.network, sums))
    return model
