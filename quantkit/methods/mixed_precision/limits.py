"""Measure how far a candidate is from the user's limits on calibration samples, with a margin."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, Feed, merged
from quantkit.engine.losses import with_limits
from quantkit.engine.matching import OutputMatcher
from quantkit.engine.runner import runner
from quantkit.engine.samples import Samples
from quantkit.engine.slices import ErrorSums
from quantkit.graph.network import Network
from quantkit.methods.first_candidate import ValidationSplit
from quantkit.recipe import Limits, Recipe
from quantkit.tasks.results import MetricLoss
from quantkit.tasks.scoring import Scoring

RESAMPLES = 32
# MARGIN is in standard errors on the calibration samples. It must also cover the sampling error of
# the report's samples.
MARGIN, LEAST_MARGIN_DB, MOST_MARGIN_DB = 2, 0.25, 2
STREAM_BLOCKS = 8  # the number of blocks into which a stream is cut for the bootstrap
FAR_DB = 60  # the largest slack that is distinguished, in either direction
MOST_REMEASURED = 256  # the fitting samples on which the limits are checked too


@dataclass(frozen=True)
class LimitResult:
    """The result of measuring one candidate against the limits."""

    slack_db: float  # how much more noise the limits allow; negative if a limit is not met
    sqnr_db: float  # of the worst output
    drop: float | None  # of the task metric


@dataclass(frozen=True)
class LimitEvaluator:
    """The check of a candidate against the limits, on two sets of samples that must both pass.

    The samples that no step was fitted to have no bias. The set of all samples shows rare errors.
    """

    original: Network
    limits: Limits
    feedback: Mapping[str, str]
    matcher: OutputMatcher  # with the task, if there is one
    labels: Mapping[str, Any] | None  # without them, the float model's answers are the truth
    samples: Samples
    unfitted: int  # the number of leading samples that no step was fitted to

    @classmethod
    def of(
        cls,
        original: Network,
        recipe: Recipe,
        matcher: OutputMatcher,
        labels: Mapping[str, Any] | None,
        split: ValidationSplit,
    ) -> Self:
        samples, unfitted = split.calibration, len(split.validation)
        if recipe.feedback:  # Errors in a state accumulate over whole sequences.
            samples, unfitted = samples.in_sequence(), len(samples)
        elif split.is_split:
            items = [*split.validation.items, *split.fitting.items[:MOST_REMEASURED]]
            samples = replace(samples, items=items)
        return cls(original, recipe, recipe.feedback, matcher, labels, samples, unfitted)

    def margin(self, quantized: Network) -> LimitResult:
        samples, max_drop = self.samples, self.limits.max_drop
        float_runner = runner(self.original, self.feedback, samples, is_float=True)
        quantized_runner = runner(quantized, self.feedback, samples)
        matcher = self.matcher
        task = None if max_drop is None else matcher.task
        scoring = Scoring(task, self.labels) if task else None

        def compare(feed: Feed) -> tuple[dict[str, ErrorSums], list[object]]:
            pair = float_runner.run(feed), quantized_runner.run(feed)
            return matcher.sums(*pair), [task.predict(outputs) for outputs in pair] if task else []

        all_sums = []
        for index, (sample_sums, answers) in enumerate(samples.map(compare, "Evaluating")):
            all_sums.append(sample_sums)
            if scoring:
                scoring.add(samples.items[index], *answers)
        slack, drop = min([FAR_DB, *self._safe_slacks(all_sums)]), None
        if scoring and max_drop is not None:
            metric = scoring.result().metrics[0]
            slack, drop = min(slack, drop_slack(metric, max_drop)), metric.drop
        losses = (sums.loss(name) for name, sums in merged(all_sums).items())
        worst = min((loss.worst_db for loss in losses), default=0)
        return LimitResult(float(slack), max(worst, -FAR_DB), drop)

    def _safe_slacks(self, all_sums: Sequence[Mapping[str, ErrorSums]]) -> list[float]:
        """Return each limit's slack less its margin, on all samples and on the unfitted ones."""
        if self.feedback:  # Neighbouring steps share their errors.
            ends = np.linspace(0, len(all_sums), min(len(all_sums), STREAM_BLOCKS) + 1).astype(int)
            all_sums = [merged(all_sums[start:end]) for start, end in pairwise(ends)]
        measured, margins = self._with_margins(all_sums)
        slacks = list(measured - margins.clip(LEAST_MARGIN_DB, MOST_MARGIN_DB))
        # The unfitted samples count, unless one or two of them dominate the result.
        if self.unfitted < len(self.samples):
            measured, margins = self._with_margins(all_sums[: self.unfitted])
            slacks += list((measured - margins)[margins < MOST_MARGIN_DB])
        return slacks

    def _with_margins(self, all_sums: Sequence[Mapping[str, ErrorSums]]) -> tuple[Array, Array]:
        """Return each limit's slack, and `MARGIN` times its bootstrap standard error."""
        picks = np.random.RandomState(0).randint(len(all_sums), size=(RESAMPLES, len(all_sums)))
        resampled = [list(self._slacks(merged(all_sums[i] for i in pick))) for pick in picks]
        return np.array(list(self._slacks(merged(all_sums)))), MARGIN * np.std(resampled, axis=0)

    def _slacks(self, totals: Mapping[str, ErrorSums]) -> Iterator[float]:
        """Yield the slack in dB of each SQNR limit and each cosine limit."""
        for name, sums in totals.items():
            loss = sums.loss(name)
            for limited in with_limits(loss, self.limits.min_sqnr):
                yield float(np.clip(limited.sqnr_db - limited.minimum, -FAR_DB, FAR_DB))
            for limited in with_limits(loss, self.limits.min_cosine):
                allowed, found = 1 - limited.minimum, 1 - max(limited.cosine, -1)
                # 1 - cosine is about proportional to the noise power.
                yield 10 * math.log10(max(allowed, 1e-12) / max(found, 1e-13))


def drop_slack(metric: MetricLoss, max_drop: float) -> float:
    """Return a rough slack: the ratio of the limit to the drop, in dB.

    To be safe, the drop is the midpoint between the measured one and its upper confidence bound.
    """
    drop = sum(100 if x is None else x for x in (metric.drop, metric.drop_high)) / 2
    ratio_db = abs(20 * math.log10(max(max_drop, 0.01) / max(drop, 0.01)))
    return min(ratio_db, 6) if drop <= max_drop else -min(max(ratio_db, 1), 12)
