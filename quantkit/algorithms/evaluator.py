"""Score a candidate against the float model, on samples that it was not fitted to."""

import numpy as np

from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.graph.session import Session
from quantkit.quant.encoding import Encodings
from quantkit.sensitivity.output_gradients import LOGIT_SPREAD, softened
from quantkit.simulate.lower import lower
from quantkit.targets.plan import Plan
from quantkit.utils.arrays import Array, Feed, digest
from quantkit.utils.difference import EXACT_DB, Difference

# An exact result must not outweigh all the others in a mean.
BEST_DB = 100
MOST_REMEMBERED = 2**28  # bytes of the float model's results


class Evaluator:
    def __init__(self, network: Network, plan: Plan, samples: Samples) -> None:
        self._samples = samples
        makers = {name: network.producer.get(name) for name in plan.results}
        self._softmaxes = {n: node for n, node in makers.items() if node and node.op == "Softmax"}
        # A confident Softmax gives the same codes whatever the error, so its logits are judged.
        self._judged = {name: name for name in plan.results}
        self._judged |= {name: node.inputs[0] for name, node in self._softmaxes.items()}
        exposed = [*plan.results, *self._judged.values()]
        self._reference = Session(network.exposing(exposed), provider=samples.provider)
        self._known: dict[bytes, Feed] = {}
        self._remembers = (
            len(samples) * sum(network.tensors[n].nbytes for n in exposed) < MOST_REMEMBERED
        )

    def score(self, network: Network, encodings: Encodings) -> float:
        """Each result's SQNR in dB, pooled over the samples; then their mean."""
        session = Session(lower(network, encodings).exposing(self._judged.values()))

        def compare(feed: Feed) -> list[Difference]:
            expected, actual = self._expected(feed), session.run(feed)
            return [self._difference(name, expected, actual) for name in self._judged]

        results = zip(*self._samples.map(compare, "Judging"), strict=True)
        figures = [sum(differences, Difference()).sqnr_db for differences in results]
        return float(np.nan_to_num(figures, nan=-EXACT_DB).clip(max=BEST_DB).mean())

    def _expected(self, feed: Feed) -> Feed:
        if not self._remembers:
            return self._reference.run(feed)
        if (key := digest(feed)) not in self._known:
            self._known[key] = self._reference.run(feed)
        return self._known[key]

    def _difference(self, name: str, expected: Feed, actual: Feed) -> Difference:
        exact, found = expected[self._judged[name]], actual[self._judged[name]]
        if name not in self._softmaxes or exact.shape != found.shape:
            return Difference.between(exact, found)
        axis = self._softmaxes[name].attributes.get("axis", -1)
        return _logit_difference(softened(expected[name], axis), exact, found, axis)


def _logit_difference(shares: Array, exact: Array, found: Array, axis: int) -> Difference:
    """The spread of the logits' errors among the likely classes. A common shift is no error."""
    errors = np.subtract(found, exact, out=np.zeros(exact.shape), where=found != exact)
    errors -= (shares * errors).sum(axis, keepdims=True)
    noise = (shares * errors**2).sum() / max((shares * (1 - shares)).sum(), 1e-12)
    return Difference(signal=LOGIT_SPREAD**2, noise=float(noise))
