"""Content digests of files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from quantkit.utils.paths import file_errors

BLOCK_BYTES = 2**20


def files_digest(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of the files' concatenated bytes."""
    digest = hashlib.sha256()
    for path in paths:
        with file_errors(), path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()
