"""What the rule for a type of layer works with.

A rule gets a tensor for each bottom. It gives the tensor of its one top, or else makes all its
tops under their own names.
"""

from collections.abc import Callable
from dataclasses import dataclass

from quantkit.backends.ncnn.bin_file import BinReader
from quantkit.backends.ncnn.param_file import NcnnLayer
from quantkit.errors import QuantkitError
from quantkit.graph.builder import Builder

REST = -233  # stands for whatever is left, or for no value


@dataclass(frozen=True)
class LayerContext:
    layer: NcnnLayer
    graph: Builder
    weights: BinReader

    def rank(self, x: str) -> int:
        """With the batch axis."""
        return len(self.graph.shape(x))

    def axis(self, x: str, own: int) -> int:
        """ncnn's axes run from the outermost, without a batch."""
        if not -(dims := self.rank(x) - 1) <= own < dims:
            raise QuantkitError(f"its input has no axis {own}.")
        return own % dims + 1


Converter = Callable[..., str | list[str]]
