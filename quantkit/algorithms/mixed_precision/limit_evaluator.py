"""How far a candidate is from the user's limits, on calibration samples, with a margin."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from quantkit.analysis.channel_slices import ErrorSums
from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.recipe import Recipe
from quantkit.simulate.runner import runner
from quantkit.tasks.scoring import Scoring
from quantkit.utils.arrays import Array, Feed, numeric
from quantkit.utils.records import or_lowest
from quantkit.utils.sums import merged

RESAMPLES = 32
# In standard errors of our own samples. The report's samples have an error too.
MARGIN, LEAST_MARGIN_DB, MOST_MARGIN_DB = 2, 0.25, 2
STRETCHES = 8  # into which a stream of steps is cut
FAR_DB = 60


@dataclass(frozen=True)
class Margin:
    slack_db: float  # by how much less noise would do; under 0, a limit is not met
    sqnr_db: float  # of the worst output
    drop: float | None


@dataclass(frozen=True)
class LimitEvaluator:
    """The unfitted samples flatter nothing, but all together show rare errors. Both must pass."""

    original: Network
    recipe: Recipe
    samples: Samples
    unfitted: int  # the first samples, which no step has seen
    scoring: Callable[[], Scoring] | None  # if there is a limit on the drop

    def margin(self, quantized: Network) -> Margin:
        samples = self.samples
        exact = runner(self.original, self.recipe.feedback, samples, is_float=True)
        rounded = runner(quantized, self.recipe.feedback, samples)
        scoring = self.scoring() if self.scoring else None

        task = scoring.task if scoring else None

        def compare(feed: Feed) -> tuple[dict[str, ErrorSums], list[object]]:
            pair = exact.run(feed), rounded.run(feed)
            all_sums = {
                name: ErrorSums.of(a, pair[1][name]) for name, a in numeric(pair[0]).items()
            }
            return all_sums, [task.answer(each) for each in pair] if task else []

        all_sums = []
        for index, (found, answers) in enumerate(samples.spread(compare, "Judging")):
            all_sums.append(found)
            if scoring:
                scoring.add(samples.items[index], *answers)
        totals, slacks, drop = merged(all_sums), [float(FAR_DB)], None
        if self.recipe.feedback:  # Neighbouring steps share their errors.
            ends = np.linspace(0, len(all_sums), min(len(all_sums), STRETCHES) + 1).astype(int)
            all_sums = [merged(all_sums[start:end]) for start, end in pairwise(ends)]
        own, margins = self._with_margins(all_sums)
        slacks += list(own - margins.clip(LEAST_MARGIN_DB, MOST_MARGIN_DB))
        if self.unfitted < len(samples):  # They count unless one or two of them decide the figure.
            own, margins = self._with_margins(all_sums[: self.unfitted])
            slacks += list((own - margins)[margins < MOST_MARGIN_DB])
        if scoring and (most := self.recipe.max_drop) is not None:
            metric = scoring.result().metrics[0]
            drop, high = (100 if x is None else x for x in (metric.drop, metric.drop_high))
            cautious = (drop + high) / 2
            size = abs(20 * math.log10(max(most, 0.01) / max(cautious, 0.01)))
            slacks.append(min(size, 6) if cautious <= most else -min(max(size, 1), 12))
        worst = min((sums.loss(name).worst_db for name, sums in totals.items()), default=0)
        return Margin(float(min(slacks)), max(worst, -FAR_DB), drop)

    def _with_margins(self, all_sums: Sequence[Mapping[str, ErrorSums]]) -> tuple[Array, Array]:
        picks = np.random.RandomState(0).randint(len(all_sums), size=(RESAMPLES, len(all_sums)))
        others = [list(self._slacks(merged(all_sums[i] for i in pick))) for pick in picks]
        return np.array(list(self._slacks(merged(all_sums)))), MARGIN * np.std(others, axis=0)

    def _slacks(self, totals: Mapping[str, ErrorSums]) -> Iterator[float]:
        for name, sums in totals.items():
            loss = sums.loss(name)
            sqnr, cosine = (
                t.get(name, t.get("")) for t in (self.recipe.min_sqnr, self.recipe.min_cosine)
            )
            if sqnr is not None:
                yield float(np.clip(loss.worst_db - sqnr, -FAR_DB, FAR_DB))
            if cosine is not None:
                found = max(min(or_lowest(part.cosine) for part in loss.parts), -1)
                yield 10 * math.log10(max(1 - cosine, 1e-12) / max(1 - found, 1e-13))
