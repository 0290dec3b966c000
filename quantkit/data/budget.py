"""How many samples a costly step may take."""

from collections.abc import Iterable
from dataclasses import dataclass

from quantkit.data.samples import Samples


@dataclass(frozen=True)
class SampleBudget:
    """Fewer of large samples, each of which tells more."""

    elements: int  # of tensors, over all the samples
    fewest: int
    most: int

    def of(self, samples: Samples, tensor_sizes: Iterable[int]) -> Samples:
        affordable = self.elements // max(sum(tensor_sizes), 1)
        return samples.first(min(max(affordable, self.fewest), self.most))
