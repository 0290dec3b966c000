"""Run a streaming model as the device does: feeding on its own state."""

from collections.abc import Mapping
from typing import Protocol

from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.graph.session import Session
from quantkit.utils.arrays import Feed


class Runner(Protocol):
    def run(self, feed: Feed) -> Feed: ...


def runner(
    network: Network, feedback: Mapping[str, str], samples: Samples, is_float: bool = False
) -> Runner:
    """For one pass over the samples. With feedback, they must come in order, on one thread."""
    session = Session(network, True, samples.provider) if is_float else Session(network, False)
    return _Loop(session, feedback, samples) if feedback else session


class _Loop:
    def __init__(self, session: Session, feedback: Mapping[str, str], samples: Samples) -> None:
        assert samples == samples.in_sequence()
        self._session, self._feedback = session, feedback
        self._steps = (sample.step for sample in samples.items)
        self._state: Feed = {}

    def run(self, feed: Feed) -> Feed:
        results = self._session.run(feed | (self._state if next(self._steps) else {}))
        self._state = {name: results[output] for name, output in self._feedback.items()}
        return results
