"""A float graph after a rewrite that keeps its function, with what later steps must know of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from typing_extensions import Self

from quantkit.graph.network import Network
from quantkit.targets.plan import Exempt

# The gates that can be scaled. Further below zero than this, they pass almost nothing.
GATE_SHUTS_AT = {"HardSigmoid": 3.0, "Sigmoid": 7.0}


@dataclass(frozen=True)
class Lineage:
    """What the rewrites so far have added to a graph."""

    # The new tensors and weights that do the work of an original one.
    replaced: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Constants of added Muls, which equalization sets. They start as ones.
    gate_scales: frozenset[str] = frozenset()  # each undoes its input's factors
    branch_scales: frozenset[str] = frozenset()  # each applies one factor to a Concat's branch

    def __or__(self, other: Self) -> Self:
        return type(self)(
            {**self.replaced, **other.replaced},
            self.gate_scales | other.gate_scales,
            self.branch_scales | other.branch_scales,
        )

    def current_names(self, name: str) -> list[str]:
        """The name, and all names that stand for it now."""
        return [
            name,
            *(new for each in self.replaced.get(name, ()) for new in self.current_names(each)),
        ]


@dataclass(frozen=True)
class Rewritten:
    """The result of one rewrite."""

    network: Network
    lineage: Lineage = field(default_factory=Lineage)
    stale: frozenset[str] = frozenset()  # tensors that keep their name but have new values
    exempt: Exempt = field(default_factory=dict)  # what is to run in float from now on
