"""Run a model on samples. A streaming model reads its own previous state, as on the device."""

from collections.abc import Callable, Mapping
from typing import Protocol

from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.graph.session import Session
from quantkit.utils.arrays import Feed


class Runner(Protocol):
    """An object that computes a model's outputs for one sample."""

    def run(self, feed: Feed) -> Feed: ...


def runner(
    network: Network, feedback: Mapping[str, str], samples: Samples, is_float: bool = False
) -> Runner:
    """Return a runner for one pass over the samples.

    With feedback, the samples must be run in order, on one thread.
    """
    session = Session(network, True, samples.provider) if is_float else Session(network, False)
    return StateLoop(session.run, feedback, samples) if feedback else session


class StateLoop:
    """A runner that feeds state outputs back as inputs, except at the first step of a stream."""

    def __init__(
        self, run: Callable[[Feed], Feed], feedback: Mapping[str, str], samples: Samples
    ) -> None:
        assert samples == samples.in_sequence()
        self._run, self._feedback = run, feedback
        self._steps = (sample.step for sample in samples.items)
        self._state: Feed = {}

    def run(self, feed: Feed) -> Feed:
        results = self._run(feed | (self._state if next(self._steps) else {}))
        self._state = {name: results[output] for name, output in self._feedback.items()}
        return results
