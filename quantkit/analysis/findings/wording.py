"""Phrases that findings share."""

import re
import shlex
from collections.abc import Iterable, Sequence

from quantkit.analysis.records.report import LayerLoss
from quantkit.utils.units import MOST_NAMED

COLLAPSED_DB = 3


def keep_float(names: Iterable[str]) -> str:
    """Flags to paste into a shell. A wildcard in a name is escaped by one that matches it."""
    return " ".join(f"--keep-float={shlex.quote(re.sub(r'[*]', '?', name))}" for name in names)


def costliest(ranking: Sequence[LayerLoss]) -> list[LayerLoss]:
    """The few layers that stand out from the rest."""
    return [layer for layer in ranking[:MOST_NAMED] if layer.share >= ranking[0].share / 4]


def more_effort(effort: str, layers: Sequence[LayerLoss]) -> str:
    if effort == "fast":
        return "Use --effort balanced, which equalizes channels and refits the weights."
    keep = (
        f", or leave the worst in float: {keep_float(each.name for each in layers)}"
        if layers
        else ""
    )
    return f"State the accuracy that you need, as in --mixed-precision float --min-sqnr 20{keep}"
