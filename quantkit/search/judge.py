"""Score a candidate against the float model, on samples that it was not fitted to."""

from collections.abc import Iterator

import numpy as np

from quantkit.arithmetic import Encodings
from quantkit.arrays import Feed
from quantkit.data.samples import Samples
from quantkit.difference import EXACT_DB, Difference
from quantkit.graph.network import Network
from quantkit.runtime import Session
from quantkit.simulate.lower import UNROUNDED, lower
from quantkit.targets.plan import Plan

# An exact result must not outweigh all the others in a mean.
BEST_DB = 120


class Judge:
    def __init__(self, network: Network, plan: Plan, samples: Samples) -> None:
        self._results, self._samples = plan.results, samples
        self._reference = Session(network.exposing(plan.results).to_proto())
        self._shares = {name for name in plan.results if _is_softmax(network, name)}

    def score(self, network: Network, encodings: Encodings) -> float:
        """The SQNR in dB, averaged over results and samples so that each has one vote.

        A confident Softmax rounds to the same codes whatever the error, so it is read unrounded,
        and softened, which gives the runners-up a say.
        """
        unrounded = self._shares & encodings.tensors.keys()
        names = {name: name + UNROUNDED if name in unrounded else name for name in self._results}
        session = Session(lower(network, encodings).exposing(names.values()).to_proto())

        def votes(feed: Feed) -> Iterator[float]:
            expected, actual = self._reference.run(feed), session.run(feed)
            for name, own in names.items():
                power = 0.25 if name in self._shares else 1
                difference = Difference.between(expected[name] ** power, actual[own] ** power)
                if difference.signal != 0:
                    yield min(np.nan_to_num(difference.sqnr_db, nan=-EXACT_DB), BEST_DB)

        cast = self._samples.map(lambda feed: list(votes(feed)), "Judging")
        return float(np.mean([vote for sample in cast for vote in sample] or [BEST_DB]))


def _is_softmax(network: Network, name: str) -> bool:
    return name in network.producer and network.producer[name].op == "Softmax"
