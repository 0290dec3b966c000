"""Choose the tensor that the plots of a layer show, on the page and in a notebook alike."""

from typing import Literal

from quantkit.analysis.records.report import ChannelRanges, LayerLoss, ValueHistogram
from quantkit.utils.records import Record


class PlottedTensor(Record):
    """The values of a layer's weights or activations, and why these are shown."""

    kind: Literal["Weights", "Activations"]
    why: str
    scale: str  # the words for the scale whose range the histogram has
    histogram: ValueHistogram
    channels: ChannelRanges | None


def plotted_tensor(layer: LayerLoss) -> PlottedTensor | None:
    """Return the tensor that causes most of the layer's error, if the report holds its values."""
    by_weights = f"The weights cause {layer.weight_part:.0%} of this layer's error"
    weights_are_at_fault = layer.weight_part > 0.5
    if weights_are_at_fault and layer.weight_histogram:
        return PlottedTensor(
            kind="Weights",
            why=f"{by_weights}.",
            scale="widest scale" if layer.weight_spread is None else "one scale",
            histogram=layer.weight_histogram,
            channels=layer.weight_channels,
        )
    if not layer.histogram:
        return None
    if weights_are_at_fault:
        why = f"{by_weights}, but the report holds only the activations."
    elif layer.effect_db is None:
        why = "No error of this layer reaches the outputs."
    else:
        why = f"The activations cause {1 - layer.weight_part:.0%} of this layer's error."
    return PlottedTensor(
        kind="Activations",
        why=why,
        scale="scale",
        histogram=layer.histogram,
        channels=layer.channels,
    )
