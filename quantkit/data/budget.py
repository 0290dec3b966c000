"""Limits on the number of samples that an expensive step uses."""

from collections.abc import Iterable
from dataclasses import dataclass

from quantkit.data.samples import Samples


@dataclass(frozen=True)
class SampleBudget:
    """A sample limit that is lower for large samples, because each holds more information."""

    elements: int  # the total number of tensor elements, over all samples
    min_samples: int
    max_samples: int

    def of(self, samples: Samples, tensor_sizes: Iterable[int]) -> Samples:
        """Return the first samples, as many as the budget allows for tensors of these sizes."""
        affordable = self.elements // max(sum(tensor_sizes), 1)
        return samples.first(min(max(affordable, self.min_samples), self.max_samples))
