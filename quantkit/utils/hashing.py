"""Content digests of files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

BLOCK_BYTES = 2**20


def files_digest(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of the files' concatenated bytes."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()
