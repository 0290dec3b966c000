"""Statistics that follow from another tensor's, and so need no pass over the samples."""

from collections.abc import Mapping

from quantkit.graph.evaluate import function_of
from quantkit.graph.network import Network
from quantkit.observers.statistics import Statistics
from quantkit.targets.plan import Consumer, Plan

# A smaller tensor may miss the value at which its activation is least.
FEWEST_VALUES = 2**14


class DerivedStatistics:
    """The result of an activation on a large tensor is derived from its input."""

    def __init__(self, network: Network, plan: Plan) -> None:
        self._network, self._names = network, plan.observed
        wanted, consumers = (
            set(self._names),
            (consumer for g in plan.groups for consumer in g.consumers),
        )
        self._consumers: dict[str, Consumer] = {
            consumer.measured_at: consumer
            for consumer in consumers
            if consumer.function
            and consumer.measured_at in wanted
            and network.tensors[consumer.tensor].size >= FEWEST_VALUES
            and network.tensors[consumer.tensor].shape
            == network.tensors[consumer.measured_at].shape
        }

    @property
    def measured(self) -> list[str]:
        return [name for name in self._names if name not in self._consumers]

    def completed(self, measured: Mapping[str, Statistics]) -> dict[str, Statistics]:
        found = {name: measured[name] for name in self.measured}
        for name in (name for name in self._network.producer if name in self._consumers):
            consumer = self._consumers[name]
            found[name] = found[consumer.tensor].mapped(
                function_of(self._network, consumer.function)
            )
        return found
