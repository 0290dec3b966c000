"""Statistics that follow from another tensor's, and so need no pass over the samples."""

from collections.abc import Mapping

from quantkit.graph.network import Network
from quantkit.observe.statistics import Statistics
from quantkit.simulate.probes import function_of
from quantkit.targets.plan import Plan, View

# A smaller tensor may miss the value at which its activation is least.
FEWEST_VALUES = 2**14


class Derivation:
    """The result of an activation on a large tensor is derived from its input."""

    def __init__(self, network: Network, plan: Plan) -> None:
        self._network, self._names = network, plan.observed
        wanted, views = set(self._names), (view for g in plan.groups for view in g.views)
        self._views: dict[str, View] = {
            view.weighed_at: view
            for view in views
            if view.function
            and view.weighed_at in wanted
            and network.tensors[view.tensor].size >= FEWEST_VALUES
            and network.tensors[view.tensor].shape == network.tensors[view.weighed_at].shape
        }

    @property
    def measured(self) -> list[str]:
        return [name for name in self._names if name not in self._views]

    def completed(self, measured: Mapping[str, Statistics]) -> dict[str, Statistics]:
        found = {name: measured[name] for name in self.measured}
        for name in (name for name in self._network.producer if name in self._views):
            view = self._views[name]
            found[name] = found[view.tensor].mapped(function_of(self._network, view.function))
        return found
