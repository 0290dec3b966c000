"""Shapes, sizes and counts as messages spell them."""

from collections.abc import Iterable, Sequence


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "unknown"
    return "[" + ",".join("?" if size is None else str(size) for size in shape) + "]"


def size_text(size: float) -> str:
    for unit, step in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= step:
            return f"{size / step:.1f} {unit}"
    return f"{size:.0f} B"


def count_text(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Control characters spelt out, so that a name cannot break a line or steer a terminal."""
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


MOST_NAMED = 3


def listed(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - MOST_NAMED} more" if len(quoted) > MOST_NAMED else ""
    return ", ".join(quoted[:MOST_NAMED]) + more


def either(choices: Iterable[str]) -> str:
    """Such as `a, b or c`."""
    *first, last = choices
    return f"{', '.join(first)} or {last}" if first else last
