"""A model's results on some samples, which stand in for its session once that is closed."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from quantkit.data.samples import Samples
from quantkit.simulate.runner import Runner
from quantkit.utils.arrays import Feed
from quantkit.utils.disk_arrays import on_disk

Result = TypeVar("Result")
MOST_BYTES_IN_MEMORY = 2**25


class Recording:
    """Each sample's inputs and outputs, in temporary files if they are large.

    A session holds a copy of all weights, and buffers for all tensors. With a recording, two models
    can be compared while only one has a session.
    """

    def __init__(self, session: Runner, samples: Samples, title: str) -> None:
        def stored(tensors: Feed) -> Feed:
            arrays = {n: a for n, a in tensors.items() if isinstance(a, np.ndarray)}
            fits = len(samples) * sum(a.nbytes for a in arrays.values()) <= MOST_BYTES_IN_MEMORY
            # Without a copy, an array would keep all buffers of the session alive.
            return tensors | {n: a.copy("K") if fits else on_disk(a) for n, a in arrays.items()}

        self._samples = samples
        self._pairs = list(samples.map(lambda f: (stored(f), stored(session.run(f))), title))

    def map(self, work: Callable[[Feed, Feed], Result], title: str) -> Iterator[Result]:
        """Apply `work` to the inputs and the recorded outputs of each sample."""
        return self._samples.map_indices(lambda index: work(*self._pairs[index]), title)
