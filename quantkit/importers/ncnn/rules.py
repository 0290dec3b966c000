"""What the rule for a type of layer works with.

A rule gets a tensor for each bottom. It gives the tensor of its one top, or else makes all its
tops under their own names.
"""

from collections.abc import Callable
from dataclasses import dataclass

from quantkit.errors import QuantkitError
from quantkit.importers.builder import Builder
from quantkit.importers.ncnn.param import Layer
from quantkit.importers.ncnn.weights import Weights

REST = -233  # stands for whatever is left, or for no value


@dataclass(frozen=True)
class Context:
    layer: Layer
    graph: Builder
    weights: Weights

    def rank(self, x: str) -> int:
        """With the batch axis."""
        return len(self.graph.shape(x))

    def axis(self, x: str, own: int) -> int:
        """ncnn's axes run from the outermost, without a batch."""
        if not -(dims := self.rank(x) - 1) <= own < dims:
            raise QuantkitError(f"its input has no axis {own}.")
        return own % dims + 1


Rule = Callable[..., str | list[str]]
