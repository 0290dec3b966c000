"""Measure how far a candidate is from the user's limits on calibration samples, with a margin."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from quantkit.analysis.channel_slices import ErrorSums
from quantkit.analysis.limits import with_limits
from quantkit.analysis.output_matching import OutputMatcher
from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.recipe import Recipe
from quantkit.simulate.runner import runner
from quantkit.tasks.scoring import Scoring
from quantkit.utils.arrays import Array, Feed
from quantkit.utils.sums import merged

RESAMPLES = 32
# MARGIN is in standard errors on the calibration samples. It must also cover the sampling error of
# the report's samples.
MARGIN, LEAST_MARGIN_DB, MOST_MARGIN_DB = 2, 0.25, 2
STREAM_BLOCKS = 8  # the number of blocks into which a stream is cut for the bootstrap
FAR_DB = 60  # the largest slack that is distinguished, in either direction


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
    recipe: Recipe
    samples: Samples
    unfitted: int  # the number of leading samples that no step was fitted to
    scoring: Callable[[], Scoring] | None  # if there is a limit on the drop
    matcher: OutputMatcher

    def margin(self, quantized: Network) -> LimitResult:
        samples = self.samples
        float_runner = runner(self.original, self.recipe.feedback, samples, is_float=True)
        quantized_runner = runner(quantized, self.recipe.feedback, samples)
        scoring = self.scoring() if self.scoring else None

        task = scoring.task if scoring else None

        def compare(feed: Feed) -> tuple[dict[str, ErrorSums], list[object]]:
            pair = float_runner.run(feed), quantized_runner.run(feed)
            sums = self.matcher.sums(*pair)
            return sums, [task.predict(outputs) for outputs in pair] if task else []

        all_sums = []
        for index, (sample_sums, answers) in enumerate(samples.spread(compare, "Evaluating")):
            all_sums.append(sample_sums)
            if scoring:
                scoring.add(samples.items[index], *answers)
        totals, slacks, drop = merged(all_sums), [float(FAR_DB)], None
        if self.recipe.feedback:  # Neighbouring steps share their errors.
            ends = np.linspace(0, len(all_sums), min(len(all_sums), STREAM_BLOCKS) + 1).astype(int)
            all_sums = [merged(all_sums[start:end]) for start, end in pairwise(ends)]
        measured, margins = self._with_margins(all_sums)
        slacks += list(measured - margins.clip(LEAST_MARGIN_DB, MOST_MARGIN_DB))
        # The unfitted samples count, unless one or two of them dominate the result.
        if self.unfitted < len(samples):
            measured, margins = self._with_margins(all_sums[: self.unfitted])
            slacks += list((measured - margins)[margins < MOST_MARGIN_DB])
        if scoring and (max_drop := self.recipe.max_drop) is not None:
            metric = scoring.result().metrics[0]
            drop, high = (100 if x is None else x for x in (metric.drop, metric.drop_high))
            # Use the midpoint between the drop and its upper confidence bound. Its ratio to the
            # limit, in dB, is a rough slack.
            pessimistic = (drop + high) / 2
            ratio_db = abs(20 * math.log10(max(max_drop, 0.01) / max(pessimistic, 0.01)))
            slacks.append(
                min(ratio_db, 6) if pessimistic <= max_drop else -min(max(ratio_db, 1), 12)
            )
        worst = min((sums.loss(name).worst_db for name, sums in totals.items()), default=0)
        return LimitResult(float(min(slacks)), max(worst, -FAR_DB), drop)

    def _with_margins(self, all_sums: Sequence[Mapping[str, ErrorSums]]) -> tuple[Array, Array]:
        """Return each limit's slack, and `MARGIN` times its bootstrap standard error."""
        picks = np.random.RandomState(0).randint(len(all_sums), size=(RESAMPLES, len(all_sums)))
        resampled = [list(self._slacks(merged(all_sums[i] for i in pick))) for pick in picks]
        return np.array(list(self._slacks(merged(all_sums)))), MARGIN * np.std(resampled, axis=0)

    def _slacks(self, totals: Mapping[str, ErrorSums]) -> Iterator[float]:
        """Yield the slack in dB of each SQNR limit and each cosine limit."""
        for name, sums in totals.items():
            loss = sums.loss(name)
            for limited in with_limits(loss, self.recipe.min_sqnr):
                yield float(np.clip(limited.sqnr_db - limited.minimum, -FAR_DB, FAR_DB))
            for limited in with_limits(loss, self.recipe.min_cosine):
                allowed, found = 1 - limited.minimum, 1 - max(limited.cosine, -1)
                # 1 - cosine is about proportional to the noise power.
                yield 10 * math.log10(max(allowed, 1e-12) / max(found, 1e-13))
