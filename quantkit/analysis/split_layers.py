"""Report a layer that was split as one layer, under its name in the user's file."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from quantkit.analysis.layer_edges import merged_upstream
from quantkit.analysis.records.report import LayerLoss
from quantkit.graph.network import Node

EFFECTS = ("effect_db", "weight_effect_db", "activation_effect_db", "clipping_effect_db")


def merge_parts(rows: Sequence[LayerLoss], origins: Mapping[str, Node]) -> list[LayerLoss]:
    """`origins` has the user's node for the output of each part."""
    by_layer = defaultdict(list)
    for row in rows:
        by_layer[origins.get(row.output, row.output)].append(row)
    return [
        (_merged(origin, parts) if isinstance(origin, Node) else parts[0]).model_copy(
            update={"upstream": merged_upstream(parts, origins)}
        )
        for origin, parts in by_layer.items()
    ]


def _merged(origin: Node, parts: Sequence[LayerLoss]) -> LayerLoss:
    merged: dict[str, Any] = {"name": origin.name, "output": origin.output, "parts": len(parts)}
    merged["share"] = sum(part.share for part in parts)
    for key in EFFECTS:
        noise = sum(10 ** (-db / 10) for part in parts if (db := getattr(part, key)) is not None)
        merged[key] = -10 * math.log10(noise) if noise else None
    # A layer counts as quantized only if all its parts are.
    shown = max(parts, key=lambda part: (bool(part.float_reason), part.bits, part.share))
    return shown.model_copy(update=merged)
