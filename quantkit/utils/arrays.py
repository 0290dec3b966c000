"""Names for the array types that every room passes around."""

import hashlib
import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Feed = dict[str, Array]
Shape = tuple[int | None, ...]  # None is a dynamic axis


def fits(shape: tuple[int, ...], wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(
        size in (None, found) for found, size in zip(shape, wanted, strict=True)
    )


def by_channel(array: Array, axis: int) -> Array:
    """The array as channels x places."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def numeric(results: Mapping[str, object]) -> Feed:
    """Without the sequences, maps and strings that a model may also give."""
    return {
        n: a for n, a in results.items() if isinstance(a, np.ndarray) and a.dtype.kind in "biuf"
    }


def digest(feed: Feed) -> bytes:
    found = hashlib.sha256()
    for array in feed.values():
        found.update(repr(array.shape).encode())
        found.update(np.ascontiguousarray(array).data)
    return found.digest()


@lru_cache(4096)
def coprime_stride(size: int, wanted: int) -> int:
    """A stride that gives about `wanted` values. Coprime with every axis, it aliases with none."""
    return next(n for n in count(max(size // wanted, 1)) if math.gcd(n, size) == 1)
