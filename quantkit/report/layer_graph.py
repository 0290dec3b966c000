"""Lay out the graph of a report's layers, with one row for each, as in a history of commits.

A layer keeps its lane (a column) down to its last reader, so no edge crosses a layer. The graph
stays narrow enough for a phone, and the layout takes linear time.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any

from quantkit.analysis.records.report import LayerLoss, Report

HEAT_LIMITS = (0.1, 1, 3, 10, 30)  # the shares of the error at which the colour changes, in percent
LANE_WIDTH, MOST_WIDTH, MARGIN = 18, 110, 16  # pixels


@dataclass(frozen=True)
class GraphNode:
    """A layer or a graph input, and its place."""

    layer: LayerLoss
    lane: int
    upstream: list[int]  # the rows that it reads

    @property
    def heat(self) -> int:
        """The index of its colour in the legend."""
        return bisect_right(HEAT_LIMITS, 100 * self.layer.share)


class LayerGraph:
    """The nodes and edges of the page's graph, and what the page shows of a chosen node."""

    row_height = 28
    legend = (
        f"under {HEAT_LIMITS[0]}%",
        *(f"{low}-{high}%" for low, high in pairwise(HEAT_LIMITS)),
        f"over {HEAT_LIMITS[-1]}%",
    )

    def __init__(self, report: Report) -> None:
        layers = _in_order(report)
        # Both are keyed by a layer's output. Only rows count the inputs.
        self.rows = {layer.output: row for row, layer in enumerate(layers)}
        self.numbers = {layer.output: number for number, layer in enumerate(report.layers, 1)}
        self.nodes = _placed(layers, self.rows)
        self.most_sensitive = max(self.nodes, key=lambda node: node.layer.share)
        last_lane = max(node.lane for node in self.nodes)
        self._lane_width = min(LANE_WIDTH, MOST_WIDTH / max(last_lane, 1))
        self.width = round(2 * MARGIN + last_lane * self._lane_width)

    def x(self, node: GraphNode) -> int:
        return round(MARGIN + node.lane * self._lane_width)

    def edge_path(self) -> str:
        """Return all edges as one SVG path. Each runs down its lane, and bends in the last row."""
        height, half = self.row_height, self.row_height // 2
        edges = []
        for row, node in enumerate(self.nodes):
            for source in node.upstream:
                start = self.x(self.nodes[source])
                shift = self.x(node) - start
                bend = f"c0 {half} {shift} {half} {shift} {height}" if shift else f"v{height}"
                edges.append(f"M{start} {source * height + half}V{row * height - half}{bend}")
        return "".join(edges)

    def details(self) -> list[dict[str, Any]]:
        """Return what `layers.js` needs of each node."""
        return [
            node.layer.model_dump(include={"histogram", "channels"})
            | {"upstream": node.upstream, "notes": _notes(node.layer)}
            for node in self.nodes
        ]


def _in_order(report: Report) -> list[LayerLoss]:
    """Return each layer after all that it reads, and each input just before its first reader."""
    known = {layer.output: layer for layer in (*report.inputs, *report.layers)}
    read = {name for layer in report.layers for name in layer.upstream}
    ordered, seen = [], set()

    def add(name: str) -> None:
        if name in seen:
            return
        seen.add(name)
        # An input that is not quantized has no row in the report.
        layer = known.get(name) or LayerLoss(name=name, op="input", output=name, float_reason=None)
        for source in layer.upstream:
            add(source)
        ordered.append(layer)

    for layer in (*(each for each in report.inputs if each.output not in read), *report.layers):
        add(layer.output)
    return ordered


def _placed(layers: Sequence[LayerLoss], rows: Mapping[str, int]) -> list[GraphNode]:
    last_reader = {rows[name]: row for row, layer in enumerate(layers) for name in layer.upstream}
    nodes: list[GraphNode] = []
    taken: set[int] = set()
    for row, layer in enumerate(layers):
        upstream = [rows[name] for name in layer.upstream if rows[name] < row]
        ending = {nodes[source].lane for source in upstream if last_reader[source] == row}
        taken -= ending
        lane = min(ending) if ending else next(free for free in count() if free not in taken)
        if last_reader.get(row, row) > row:
            taken.add(lane)
        nodes.append(GraphNode(layer, lane, upstream))
    return nodes


def _notes(layer: LayerLoss) -> list[str]:
    notes = [f"Runs in float: {layer.float_reason}."] if layer.float_reason else []
    if layer.parts > 1:
        notes.append(f"Split into {layer.parts} parts. The plots show the most sensitive one.")
    return notes
