"""Measure how much better one candidate is than another, on calibration samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.algorithms.candidates import Candidate
from quantkit.analysis.channel_slices import ErrorSums
from quantkit.analysis.findings.advice import Gain
from quantkit.analysis.output_matching import OutputMatcher
from quantkit.data.samples import Samples
from quantkit.graph.network import Network
from quantkit.simulate.lower import lower
from quantkit.simulate.runner import runner
from quantkit.utils.arrays import Feed
from quantkit.utils.sums import merged

LEAST_GAIN_DB = 1
LOWEST_DB, HIGHEST_DB = -10, 60  # Beyond these, a change in SQNR means nothing to the user.

Sums = Mapping[str, ErrorSums]


@dataclass(frozen=True)
class GainMeasurement:
    """The comparison of two candidates by the mean SQNR of the outputs' worst slices."""

    original: Network
    feedback: Mapping[str, str]
    samples: Samples
    matcher: OutputMatcher

    def gain(self, old: Candidate, new: Candidate) -> Gain | None:
        """Return the gain, or None if it is too small to be worth a new calibration.

        One sample can hold most of the noise. So the gain is the lower of two figures: with all
        samples, and without the one that was worst.
        """
        reference = runner(self.original, self.feedback, self.samples, is_float=True)
        runners = [
            runner(lower(each.network, each.encodings), self.feedback, self.samples)
            for each in (old, new)
        ]

        def compare(feed: Feed) -> list[Sums]:
            expected = reference.run(feed)
            return [self.matcher.sums(expected, each.run(feed)) for each in runners]

        pairs = list(self.samples.map(compare, "Trying a fix"))
        noises = [sum(sums.whole.noise for sums in before.values()) for before, _ in pairs]
        worst = int(np.argmax(noises))
        others = [*pairs[:worst], *pairs[worst + 1 :]] or pairs
        gain = min(_gain(pairs), _gain(others), key=lambda each: each.mean)
        return gain if gain.mean >= LEAST_GAIN_DB else None


def _gain(pairs: Sequence[Sequence[Sums]]) -> Gain:
    """Compare output by output, so that one that becomes exact still counts."""
    before, after = (_levels(side) for side in zip(*pairs, strict=True))
    gains = {name: after[name] - level for name, level in before.items() if level < HIGHEST_DB}
    return Gain(float(np.mean(list(gains.values()))) if gains else 0, gains)


def _levels(samples: Sequence[Sums]) -> dict[str, float]:
    return {
        name: float(np.clip(sums.loss(name).worst_db, LOWEST_DB, HIGHEST_DB))
        for name, sums in merged(samples).items()
    }
