"""The one seeded shuffle, which decides what is held out and what is taken of a large dataset."""

from collections.abc import Sequence

import numpy as np

from quantkit.data.sample import Sample


def shuffled_indices(count: int) -> list[int]:
    # RandomState's stream, unlike Generator's, is the same in every numpy release.
    return [int(i) for i in np.random.RandomState(0).permutation(count)]


def split_as_listed(samples: Sequence[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
    """Return the `count` samples that come first in the shuffle of their whole list, and the rest.

    So the same samples are picked, however many of the list were taken.
    """
    present = {sample.position[0] for sample in samples}
    picked = set([i for i in shuffled_indices(samples[0].position[1]) if i in present][:count])
    return (
        [sample for sample in samples if sample.position[0] in picked],
        [sample for sample in samples if sample.position[0] not in picked],
    )
