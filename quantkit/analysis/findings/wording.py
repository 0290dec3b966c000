"""Phrases that findings share."""

import re
import shlex
from collections.abc import Iterable, Sequence

from quantkit.analysis.records.report import LayerLoss
from quantkit.utils.units import MOST_NAMED

COLLAPSED_DB = 3  # an output under this SQNR carries almost no signal


def keep_float_flags(names: Iterable[str]) -> str:
    """Return shell-quoted --keep-float flags. A `*` in a name becomes `?`, which matches it."""
    return " ".join(f"--keep-float={shlex.quote(re.sub(r'[*]', '?', name))}" for name in names)


def most_sensitive(ranking: Sequence[LayerLoss]) -> list[LayerLoss]:
    """Return the first few layers that have at least a quarter of the top layer's error."""
    return [layer for layer in ranking[:MOST_NAMED] if layer.share >= ranking[0].share / 4]


def accuracy_advice(effort: str, layers: Sequence[LayerLoss]) -> str:
    """Return advice on the next option to try for more accuracy."""
    if effort == "fast":
        return "Use --effort balanced, which equalizes channels and reconstructs each layer."
    keep = (
        f", or leave the worst in float: {keep_float_flags(layer.name for layer in layers)}"
        if layers
        else ""
    )
    return f"State the accuracy that you need, as in --mixed-precision float --min-sqnr 20{keep}"
