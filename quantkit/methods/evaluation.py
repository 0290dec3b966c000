"""Judge candidates on the validation set, to which none of them is fitted.

The search ranks them by their SQNR. A task may depend on values that add little to that, so the
task's own metric has the last word.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from quantkit.arrays import Array, Difference, Feed, mean_db, numeric
from quantkit.engine.matching import id_outputs
from quantkit.engine.objective import LOGIT_SPREAD, softened
from quantkit.engine.runner import Recording
from quantkit.engine.samples import SampleBudget, Samples
from quantkit.graph.choices import as_inputs, choices_before, criteria, following
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network, Node
from quantkit.graph.session import LazySession
from quantkit.graph.storage import with_dequantized_weights
from quantkit.methods.candidates import Candidate, affordable
from quantkit.quant.encoding import Encodings
from quantkit.quant.lowering import lower
from quantkit.quant.trained import TrainedScales
from quantkit.targets.plan import Plan
from quantkit.tasks.results import interval
from quantkit.tasks.scoring import bootstrap_repeats
from quantkit.tasks.task import Task

# Among fewer class ids, too few change to rank two candidates, so their scores are compared.
FEWEST_IDS = 4096
MULTIPLY_ADDS_PER_NODE = 10**6  # With this many, over all samples, optimizing a graph pays.
TRIAL_ELEMENTS, FEWEST_TRIED = 2**26, 4  # for a score with float weights
MOST_TASK_SAMPLES = 48
# A clear loss, as a fraction of what the start scores against the float model's answers.
CLEAR_SHARE = 0.03


class Evaluator:
    """The scorer of candidates: it compares their results with those of the float model.

    A candidate follows the float model's choices. The scores by which it would choose count as
    results, so a step that harms the choice itself loses too.
    """

    def __init__(
        self, network: Network, plan: Plan, samples: Samples, trained: TrainedScales | None = None
    ) -> None:
        """With `trained` scales, the reference is the model that has them."""
        self.samples = samples
        self._network = lower(network, trained.simulation(network)) if trained else network
        ids = {
            name
            for name in id_outputs(network)
            if len(samples) * network.tensors[name].size >= FEWEST_IDS
        }
        results = _results(network, plan, ids)
        self._choices = choices_before(network, (n for n in results if n not in ids))
        self._results = []
        for name in dict.fromkeys([*results, *criteria(network, self._choices.values())]):
            node = network.producer.get(name)
            softmax = node if node and node.op == "Softmax" else None
            self._results.append(_Result(name, name in ids, softmax))
        self._exposed = [*(each.compared for each in self._results), *network.outputs]
        self._scored: list[_Scored] = []  # the first and the best, which the task compares
        # These scores only guide the search. So for a large model, half of the samples are enough.
        budget = SampleBudget(TRIAL_ELEMENTS, max(len(samples) // 2, FEWEST_TRIED), len(samples))
        self._trial_blocks = affordable(network, plan, samples, budget).block_count
        self._last_with_float_weights: tuple[object, float] = (None, 0)

    @cached_property
    def reference(self) -> Recording:
        """The float model's tensors."""
        exposed = [*self._exposed, *(each.name for each in self._results), *self._choices]
        session = LazySession(self._network.with_outputs(exposed), provider=self.samples.provider)
        return Recording(session.run, self.samples)

    def score(self, network: Network, encodings: Encodings, blocks: int | None = None) -> float:
        """Return the mean over the results of their SQNR in dB, each pooled over the samples.

        With `blocks`, only so many blocks of the samples count.
        """
        choices, results = self._choices, self._results
        samples = self.samples.first(blocks * self.samples.block_size) if blocks else self.samples
        quantized = lower(following(network, choices), encodings).with_outputs(self._exposed)
        session = _session_for(quantized, network, len(samples))

        def run(feed: Feed, expected: Feed) -> Feed:
            return session.run(feed | as_inputs(expected, choices))

        def compare(feed: Feed, actual: Feed, expected: Feed) -> list[Difference]:
            return [each.difference(expected, actual) for each in results]

        recording = Recording(run, samples, self.reference)
        by_result = zip(*recording.map(compare, "Evaluating", self.reference), strict=True)
        score = mean_db(sum(differences, Difference()).sqnr_db for differences in by_result)
        if encodings.constants and not choices:
            scored = [*self._scored, _Scored(score, encodings, recording)]
            self._scored = [scored[0], max(scored, key=lambda each: each.score)]
        return score

    def score_with_float_weights(self, candidate: Candidate) -> float:
        """Score only the activations' ranges. Two steps in a row may ask for the same candidate."""
        ranges = candidate.encodings.tensors
        if self._last_with_float_weights[0] is not ranges:
            score = self.score(
                candidate.network, candidate.encodings.of_activations(), self._trial_blocks
            )
            self._last_with_float_weights = ranges, score
        return self._last_with_float_weights[1]

    def outputs_of(self, candidate: Candidate) -> Recording:
        """Return a candidate's outputs where it makes its own choices, as on the chip."""
        for scored in self._scored:
            if scored.encodings is candidate.encodings:
                return scored.recording
        session = LazySession(lower(candidate.network, candidate.encodings))
        return Recording(session.run, self.samples)


class _Scored(NamedTuple):
    score: float
    encodings: Encodings
    recording: Recording


@dataclass(frozen=True)
class _Result:
    """One result of the model, and how its error is measured."""

    name: str
    holds_ids: bool
    softmax: Node | None  # that makes it

    @property
    def compared(self) -> str:
        """A confident Softmax's quantized output hides errors, so its logits are compared."""
        return self.softmax.inputs[0] if self.softmax else self.name

    def difference(self, expected: Feed, actual: Feed) -> Difference:
        exact, quantized = expected[self.compared], actual[self.compared]
        if self.holds_ids:
            return Difference.between_ids(exact, quantized)
        if not self.softmax or exact.shape != quantized.shape:
            return Difference.between(exact, quantized)
        axis = self.softmax.attributes.get("axis", -1)
        return _logit_difference(softened(expected[self.name], axis), exact, quantized, axis)


def _session_for(quantized: Network, traced: Network, runs: int) -> LazySession:
    """Optimizing a graph takes time for each node, and mainly speeds up its convolutions."""
    convolved = sum(
        traced.tensors[node.output].size * math.prod(traced.constants[node.inputs[1]].shape[1:])
        for node in traced.nodes
        if node.op == "Conv" and node.inputs[1] in traced.constants
    )
    if runs * convolved > MULTIPLY_ADDS_PER_NODE * len(quantized.nodes):
        return LazySession(quantized)
    return LazySession(with_dequantized_weights(quantized), optimize=False)


def _results(network: Network, plan: Plan, ids: set[str]) -> Sequence[str]:
    """Return the plan's results, with the `ids` in place of those that lead only to them."""
    if not ids:
        return plan.results
    others = without_dead_code(network.with_outputs(n for n in network.outputs if n not in ids))
    return [*(name for name in plan.results if name in others.producer), *sorted(ids)]


def _logit_difference(
    probabilities: Array, exact: Array, quantized: Array, axis: int
) -> Difference:
    """Return the variance of the logit errors, weighted by the class probabilities.

    The weighted mean error is removed, because a common shift does not change a Softmax.
    """
    errors = np.subtract(quantized, exact, out=np.zeros(exact.shape), where=quantized != exact)
    errors -= (probabilities * errors).sum(axis, keepdims=True)
    noise = (probabilities * errors**2).sum() / max(
        (probabilities * (1 - probabilities)).sum(), 1e-12
    )
    return Difference(signal=LOGIT_SPREAD**2, noise=float(noise))


def is_clearly_worse(
    result: Candidate, start: Candidate, task: Task, evaluator: Evaluator, fitting: Samples
) -> bool:
    """Compare both with the float model's answers.

    Only if the validation set shows a loss are more samples run, to tell it from chance.
    """
    validation = evaluator.samples
    if not _excess_losses(result, start, task, evaluator, np.ones((1, len(validation))))[0] > 0:
        return False
    others = fitting.items[::-1]  # The steps use the last ones least.
    more = replace(validation, items=[*validation.items, *others][:MOST_TASK_SAMPLES])
    on_more = Evaluator(start.network, start.plan, more, start.model.range_options.trained)
    resamples = bootstrap_repeats(len(more))
    least_excess, _ = interval(_excess_losses(result, start, task, on_more, resamples[1:]))
    return least_excess is not None and least_excess > 0


def _excess_losses(
    result: Candidate, start: Candidate, task: Task, evaluator: Evaluator, repeats: Array
) -> Array:
    """Return by how much the loss exceeds a clear one, for each row of the samples' counts."""
    samples, outputs = evaluator.samples.items, list(start.network.outputs)

    def predict(feed: Feed, tensors: Feed) -> Any:
        return task.predict(numeric({name: tensors[name] for name in outputs}))

    def answers(recording: Recording) -> list[Any]:
        return list(map(task.for_sample, recording.map(predict, "Checking the task"), samples))

    truths = list(map(task.as_truth, answers(evaluator.reference)))
    placements = [sample.placement() for sample in samples]

    def metrics(candidate: Candidate) -> Mapping[str, Array]:
        own = answers(evaluator.outputs_of(candidate))
        scores = list(map(task.score_sample, own, truths, placements))
        with np.errstate(invalid="ignore"):  # Samples without any object have no value.
            return task.metrics(scores, repeats)

    of_start, of_result = metrics(start), metrics(result)
    name = next(iter(of_start))
    before, after = of_start[name], of_result[name]
    sign = -1 if task.is_error(name) else 1
    return np.asarray(sign * (before - after) - CLEAR_SHARE * np.abs(before))
