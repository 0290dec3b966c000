"""The interface of the functions that convert ncnn layers to ONNX.

A converter receives a context, and a tensor for each input blob (bottom). It returns the tensor of
its only output blob (top), or it creates all of its output blobs under their own names.
"""

from collections.abc import Callable
from dataclasses import dataclass

from quantkit.backends.ncnn.bin_file import BinReader
from quantkit.backends.ncnn.param_file import NcnnLayer
from quantkit.errors import QuantkitError
from quantkit.graph.builder import Builder

REST = -233  # ncnn's marker for "the remainder" or "no value"


@dataclass(frozen=True)
class LayerContext:
    """The layer to convert, the graph to add it to, and the reader of its weights."""

    layer: NcnnLayer
    graph: Builder
    weights: BinReader

    def rank(self, x: str) -> int:
        """Return the tensor's rank, including the batch axis."""
        return len(self.graph.shape(x))

    def axis(self, x: str, ncnn_axis: int) -> int:
        """Convert an ncnn axis to an ONNX axis. ncnn counts from the outermost, without a batch."""
        if not -(dims := self.rank(x) - 1) <= ncnn_axis < dims:
            raise QuantkitError(f"its input has no axis {ncnn_axis}.")
        return ncnn_axis % dims + 1


Converter = Callable[..., str | list[str]]
