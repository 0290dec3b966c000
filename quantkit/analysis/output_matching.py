"""Compare the outputs of two models that each ran on their own, with their rows matched."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from typing_extensions import Self

from quantkit.analysis.channel_slices import ErrorSums
from quantkit.graph.class_ids import id_outputs
from quantkit.graph.network import Network
from quantkit.graph.row_sets import RowSet, find_row_sets
from quantkit.tasks.task import Task
from quantkit.utils.arrays import Feed, numeric


@dataclass(frozen=True)
class OutputMatcher:
    """Knows which value of one model's outputs corresponds to which of another's."""

    task: Task | None = None
    ids: Collection[str] = ()  # the outputs that hold class ids
    row_sets: Sequence[RowSet] = ()

    @classmethod
    def of(cls, network: Network, feeds: Sequence[Feed], task: Task | None = None) -> Self:
        """`network` is the float model, and `feeds` are a few samples."""
        return cls(task, id_outputs(network), find_row_sets(network, feeds))

    def matched(self, expected: Feed, actual: Feed) -> tuple[Feed, Feed]:
        """Return the two models' outputs so that they can be compared value by value."""
        if self.task and self.task.lists_objects:
            return self.task.aligned(expected, actual)
        for row_set in self.row_sets:
            expected, actual = row_set.matched(expected, actual, self.ids)
        return expected, actual

    def row_axis(self, name: str) -> int | None:
        return next((each.axes[name] for each in self.row_sets if name in each.axes), None)

    def sums(self, expected: Feed, actual: Feed) -> dict[str, ErrorSums]:
        """Compare one sample's numeric outputs."""
        expected, actual = self.matched(expected, actual)
        parts = self.task.output_parts() if self.task else ()
        cells = self.task.object_cells(expected) if self.task else {}
        return {
            name: ErrorSums.of(
                array,
                actual[name],
                are_ids=name in self.ids,
                parts=[part for part in parts if part.output == name],
                object_cells=cells.get(name),
                row_axis=self.row_axis(name),
            )
            for name, array in numeric(expected).items()
        }
