"""Add up mappings key by key, such as the statistics of each sample."""

from collections.abc import Iterable, Mapping
from typing import Protocol, TypeVar

from typing_extensions import Self


class Addable(Protocol):
    def __add__(self, other: Self, /) -> Self: ...


Value = TypeVar("Value", bound=Addable)


def merged(tables: Iterable[Mapping[str, Value]]) -> dict[str, Value]:
    """Return the sum of the values under each key, added in the order of the tables."""
    total: dict[str, Value] = {}
    for table in tables:
        for name, value in table.items():
            total[name] = total[name] + value if name in total else value
    return total
