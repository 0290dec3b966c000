"""Read FlatBuffers' tables. No offset or length in the file is trusted."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.tflite.importer.schema import TABLES
from quantkit.errors import GRAPH_NODES, Capacity, QuantkitError

DAMAGED = "Convert or copy the file again."
OFFSET = 4  # bytes
# Parts of a file can share their bytes, and sparse weights leave most out. So the size of the file
# alone does not limit the memory.
MOST_GROWTH, ALWAYS_ALLOWED = 64, 2**27


class DamagedError(QuantkitError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. The file is damaged or cut short. {DAMAGED}")


class Allowance:
    """Counts the bytes that are made from a file, and refuses far more than it could hold."""

    def __init__(self, file_bytes: int) -> None:
        most = ALWAYS_ALLOWED + MOST_GROWTH * file_bytes
        self._limit = Capacity(most, "bytes of constants when unpacked", DAMAGED)
        self._spent = 0

    def spend(self, count: int) -> None:
        self._spent += count
        self._limit.check(self._spent)


@dataclass(frozen=True)
class Field:
    slot: int
    code: str  # of its type


@cache
def fields_of(description: str) -> dict[str, Field]:
    parts = (word.partition(":") for word in description.split())
    return {name: Field(slot, code or "i") for slot, (name, _, code) in enumerate(parts)}


@dataclass(frozen=True)
class Table:
    """A table. A field that it lacks is zero, empty or None."""

    file: bytes
    allowance: Allowance
    start: int
    fields: dict[str, Field]

    @classmethod
    def root(cls, file: bytes, kind: str) -> "Table":
        start = int.from_bytes(file[:OFFSET], "little")
        return cls(file, Allowance(len(file)), start, fields_of(TABLES[kind]))

    def number(self, name: str) -> Any:
        place = self._place(name)
        return self._unpack(self.fields[name].code, place) if place else 0

    def array(self, name: str, dtype: str = "<i4") -> Array:
        """Return a list of numbers, as a view of the file."""
        start, count = self._vector(name, np.dtype(dtype).itemsize)
        return np.frombuffer(self.file, dtype, count, start)

    def integers(self, name: str) -> list[int]:
        array = self.array(name)
        self.allowance.spend(array.size * 64)  # Python's integers are large, and slow to make.
        return list(array.tolist())

    def text(self, name: str) -> str:
        array = self.array(name, "u1")
        self.allowance.spend(array.size)
        return array.tobytes().decode(errors="replace")

    def table(self, name: str, fields: str) -> "Table | None":
        """`fields` is the name of a table of the schema, or a description of the fields."""
        place = self._place(name)
        return self._table_at(place, fields) if place else None

    def tables(self, name: str, kind: str) -> Iterator["Table"]:
        start, count = self._vector(name, OFFSET)
        GRAPH_NODES.check(count // 4)  # An operator has a few tensors and buffers.
        return (self._table_at(start + OFFSET * index, kind) for index in range(count))

    def bytes_at(self, start: int, count: int) -> Array:
        self._check(start, count)
        return np.frombuffer(self.file, "u1", count, start)

    def _table_at(self, place: int, fields: str) -> "Table":
        start = place + self._unpack("I", place)
        return Table(self.file, self.allowance, start, fields_of(TABLES.get(fields, fields)))

    def _vector(self, name: str, item_bytes: int) -> tuple[int, int]:
        """Return where the items of a list start, and their number."""
        place = self._place(name)
        if not place:
            return 0, 0
        place += self._unpack("I", place)
        count = self._unpack("I", place)
        self._check(place + OFFSET, count * item_bytes)
        return place + OFFSET, count

    def _place(self, name: str) -> int:
        """Return where a field is, or 0. The index holds two sizes, and then each place."""
        index, entry = self.start - self._unpack("i", self.start), 4 + 2 * self.fields[name].slot
        distance = self._unpack("H", index + entry) if entry < self._unpack("H", index) else 0
        return distance and self.start + distance

    def _unpack(self, code: str, place: int) -> Any:
        self._check(place, struct.calcsize(code))
        return struct.unpack_from(f"<{code}", self.file, place)[0]

    def _check(self, start: int, count: int) -> None:
        if not 0 <= start <= len(self.file) - count:
            raise DamagedError("it points to data outside of itself")
