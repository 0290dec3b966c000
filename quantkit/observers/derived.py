"""Statistics that are computed from another tensor's statistics, with no pass over the samples."""

from collections.abc import Mapping

from quantkit.graph.evaluate import function_of
from quantkit.graph.network import Network
from quantkit.observers.statistics import Statistics
from quantkit.targets.plan import Consumer, Plan

# A smaller tensor may not contain the value at which its activation function has its minimum.
FEWEST_VALUES = 2**14


class DerivedStatistics:
    """The activation function outputs whose statistics can be derived from a large input."""

    def __init__(self, network: Network, plan: Plan) -> None:
        self._network, self._names = network, plan.observed
        observed = set(self._names)
        consumers = (consumer for group in plan.groups for consumer in group.consumers)
        self._consumers: dict[str, Consumer] = {
            consumer.measured_at: consumer
            for consumer in consumers
            if consumer.function
            and consumer.measured_at in observed
            and network.tensors[consumer.tensor].size >= FEWEST_VALUES
            and network.tensors[consumer.tensor].shape
            == network.tensors[consumer.measured_at].shape
        }

    @property
    def measured(self) -> list[str]:
        """The tensors that must be observed on the samples."""
        return [name for name in self._names if name not in self._consumers]

    def completed(self, measured: Mapping[str, Statistics]) -> dict[str, Statistics]:
        """Return the measured statistics together with the derived ones."""
        statistics = {name: measured[name] for name in self.measured}
        for name in (name for name in self._network.producer if name in self._consumers):
            consumer = self._consumers[name]
            statistics[name] = statistics[consumer.tensor].mapped(
                function_of(self._network, consumer.function)
            )
        return statistics
