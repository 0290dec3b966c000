"""Plots, as matplotlib figures that need no pyplot."""

import io
import re
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib import figure
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from quantkit.analysis.records.comparison import Comparison
from quantkit.analysis.records.report import LayerLoss, TimeSlice, TradeOff, ValueHistogram
from quantkit.utils.units import printable

INK, WEIGHTS, ACTIVATIONS, FAULT = "#3b4252", "#d98324", "#3f7cac", "#c0392b"
HIGHEST_DB = 70  # an exact tensor would flatten the rest of the plot


class Figure(figure.Figure):
    """A figure that displays itself in a notebook, as SVG with the same bytes each time."""

    def _repr_svg_(self) -> str:
        text = io.StringIO()
        with matplotlib.rc_context({"svg.hashsalt": "quantkit", "svg.fonttype": "none"}):
            self.savefig(
                text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
            )
        return re.sub(r"^.*?(?=<svg)", "", text.getvalue(), count=1, flags=re.DOTALL)


def depth_plot(layers: Sequence[LayerLoss]) -> Figure:
    """Plot the accumulated SQNR after each layer, and each layer's share of the output error."""
    plot = Figure((9, 4.2))
    top, bottom = plot.subplots(
        2, sharex=True, gridspec_kw={"left": 0.08, "right": 0.99, "top": 0.98}
    )
    _line(top, [layer.accumulated_db for layer in layers], "SQNR so far, dB")
    shares = np.array([100 * layer.share for layer in layers])
    by_weight = shares * [layer.weight_part for layer in layers]
    edges = np.arange(len(layers) + 1) + 0.5
    bottom.stairs(shares, edges, fill=True, color=ACTIVATIONS, label="activations")
    bottom.stairs(by_weight, edges, fill=True, color=WEIGHTS, label="weights")
    bottom.legend(frameon=False, ncols=2)
    _style(bottom, "layer", "share of the error, %")
    return plot


def histogram_plot(histogram: ValueHistogram) -> Figure:
    """Plot the float values, and the range that the encoding covers."""
    plot = Figure((4.4, 1.9))
    axes = plot.add_axes((0.12, 0.14, 0.86, 0.82))
    edges = np.linspace(histogram.low, histogram.high, len(histogram.counts) + 1)
    axes.axvspan(*histogram.range, color=ACTIVATIONS, alpha=0.15, linewidth=0)
    axes.stairs(np.log10(np.add(histogram.counts, 1)), edges, fill=True, color=INK)
    _style(axes, "", "")
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda power, _: f"1e{power:.0f}" if power else "")
    )
    return plot


def trade_off_plot(trade_off: TradeOff) -> Figure:
    """Plot accuracy against the share of the multiply-adds that run in 8 bits."""
    plot = Figure((9, 3.2))
    axes = plot.add_axes((0.08, 0.15, 0.91, 0.82))
    for label, points, style in (
        ("estimated", trade_off.points, {"color": ACTIVATIONS}),
        (
            "measured",
            [p for p in trade_off.points if p.measured],
            {"color": INK, "marker": "o", "ls": ""},
        ),
        (
            "chosen",
            [p for p in trade_off.points if p.chosen],
            {"color": FAULT, "marker": "*", "ms": 15, "ls": ""},
        ),
    ):
        figures = np.array([point.sqnr_db for point in points], float).clip(max=HIGHEST_DB)
        axes.plot([100 * point.share_in_8_bits for point in points], figures, label=label, **style)
    axes.legend(frameon=False)
    axes.set_xlim(right=100 + (100 - axes.get_xlim()[0]) / 50)
    _style(axes, "multiply-adds in 8 bits, %", "worst output's SQNR, dB")
    return plot


def over_time_plot(time_slices: Sequence[TimeSlice]) -> Figure:
    """Plot each output's SQNR at each step of the sequences."""
    plot = Figure((9, 2.8))
    axes = plot.add_axes((0.08, 0.17, 0.91, 0.8))
    names = list(dict.fromkeys(part.output for part in time_slices))
    for name in names:
        of_output = [part for part in time_slices if part.output == name]
        axes.plot(
            [part.first_step for part in of_output],
            np.array([part.sqnr_db for part in of_output], float).clip(max=HIGHEST_DB),
        )
    for text in axes.legend(axes.lines, map(printable, names), frameon=False).get_texts():
        text.set_parse_math(False)
    _style(axes, "step", "SQNR, dB")
    return plot


def comparison_plot(comparison: Comparison) -> Figure:
    """Plot the SQNR of each shared tensor, or of its worst channel slice."""
    plot = Figure((9, 2.8))
    axes = plot.add_axes((0.08, 0.17, 0.91, 0.8))
    _line(axes, [gap.worst.sqnr_db for gap in comparison.tensors], "SQNR, dB")
    axes.axhline(comparison.min_sqnr_db, color=FAULT, linewidth=0.8, linestyle="--")
    axes.set_xlabel("tensor")
    return plot


def _line(axes: Axes, figures: Sequence[float | None], label: str) -> None:
    values = np.array(figures, float).clip(max=HIGHEST_DB)
    axes.plot(
        np.arange(len(values)) + 1, values, color=INK, marker="." if len(values) < 150 else ""
    )
    _style(axes, "", label)


def _style(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.tick_params(labelsize=9)
