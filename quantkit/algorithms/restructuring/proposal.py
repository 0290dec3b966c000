"""What a priced rewrite provides: proposals, and a way to write the chosen ones into a graph."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from quantkit.algorithms.candidates import FloatModel
from quantkit.algorithms.equalization.channel_groups import find_channel_groups
from quantkit.algorithms.restructuring.channel_noise import NoiseModel
from quantkit.algorithms.rewritten import Rewritten
from quantkit.targets.latency import Workload
from quantkit.targets.plan import FusedOp


@dataclass(frozen=True, eq=False)
class Proposal:
    """One change at one place, with its predicted gain and cost."""

    tensor: str  # names the place in the report
    claims: frozenset[str]  # tensors that no other kind of rewrite may then change
    gain: float  # the noise that it removes
    cost: float  # the time that it adds
    detail: Any = None  # for the rewrite that proposed it


class PricedRewrite(ABC):
    """A kind of rewrite. `recipe/registry.py` lists them."""

    def __init__(
        self, model: FloatModel, noise: NoiseModel, work: Mapping[FusedOp, Workload]
    ) -> None:
        """`model` is equalized if that helped, so that a gain is what equalization cannot reach."""
        self.model, self.noise, self.work = model, noise, work
        self.open = list(self.propose())

    @abstractmethod
    def propose(self) -> Iterable[Proposal]:
        """Return the proposals for the unchanged model."""

    def accept(self, proposal: Proposal) -> None:
        """Take the proposal out of `open`. A subclass may add proposals that build on it."""
        self.open.remove(proposal)

    @abstractmethod
    def write(self, model: FloatModel, accepted: Sequence[Proposal]) -> Rewritten:
        """Apply the proposals, in the order in which they were accepted."""

    def elementwise_cost(self, tensor: str, operands: int) -> float:
        """Return the time of one more element-wise operator on this computed tensor."""
        workload = self._producers[tensor].elementwise(operands)
        return float(workload.cost(self.model.context.target.channel_alignment))

    def scalable(self, tensors: Collection[str]) -> list[str]:
        """Return those of the tensors whose factors the layers after them could absorb."""
        model = self.model
        if not (tensors and model.context.allows("equalize")):
            return []
        groups = find_channel_groups(model, model.context.frozen, tensors)
        return [name for name in tensors if name in self._producers and groups.is_free(name)]

    @cached_property
    def _producers(self) -> dict[str, Workload]:
        return {fused.outputs[0]: workload for fused, workload in self.work.items()}
