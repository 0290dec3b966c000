"""Notice when the order of a folder's samples may not be the one that the user has in mind.

A folder is sorted character by character, so 10.png comes before 2.png. That order cannot change:
it decides the hold-out, and statistics files store positions in it.
"""

import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from quantkit.data.sample import Sample


def order_doubt(samples: Iterable[Sample]) -> str | None:
    """Describe the first two files of a folder or a glob that a file manager shows swapped."""
    for first, second in pairwise(samples):
        if first.found_in and first.found_in == second.found_in:
            before, after = first.file, second.file
            if _natural_key(before) > _natural_key(after):
                common = next(folder for folder in before.parents if folder in after.parents)
                return (
                    f"the files of {first.found_in} are sorted character by character, so "
                    f"{before.relative_to(common)} comes before {after.relative_to(common)}"
                )
    return None


def _natural_key(path: Path) -> list[list[int | str]]:
    """Return a key that sorts numbers by their value, and letters without regard to case."""
    names = (re.split(r"(\d+)", name.casefold()) for name in path.with_suffix("").parts)
    return [[int(piece) if i % 2 else piece for i, piece in enumerate(name)] for name in names]
