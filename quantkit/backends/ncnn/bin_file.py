"""Read an ncnn .bin file, which holds the arrays of each layer one after another."""

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.utils.arrays import Array

FLOAT32_TAGS, FLOAT16_TAG, INT8_TAG = (0, 0x0002C056), 0x01306B47, 0x000D4B38
MAX_PLACEHOLDER_WEIGHTS = 2**28  # for a .param that has no .bin


class BinReader:
    """A sequential reader of a .bin file.

    Without `content`, every weight is 1, which is enough to find the shapes and operators.
    """

    def __init__(self, content: bytes | None) -> None:
        self._content, self.offset = content, 0

    def plain(self, count: int) -> Array:
        """Read `count` float32 values that have no type tag."""
        return self._take(count, "<f4")

    def tagged(self, count: int) -> Array:
        """Read a type tag and `count` values of that type, and return them as float32."""
        tag = 0 if self._content is None else int(self._take(1, "<u4")[0])
        if tag == INT8_TAG:
            raise QuantkitError("its weights are already quantized. Give the float model instead.")
        if tag in FLOAT32_TAGS:
            return self.plain(count)
        if tag == FLOAT16_TAG:
            return self._take(count, "<f2").astype(np.float32)
        table: Array = self.plain(256)
        return np.asarray(table[self._take(count, "u1")])

    @property
    def unread(self) -> int:
        """The number of bytes that have not been read."""
        return 0 if self._content is None else len(self._content) - self.offset

    def _take(self, count: int, dtype: str) -> Array:
        if count <= 0:
            raise QuantkitError(f"it asks for {count} weights.")
        start, size = self.offset, count * np.dtype(dtype).itemsize
        self.offset += size + -size % 4
        if self._content is None and self.offset <= 4 * MAX_PLACEHOLDER_WEIGHTS:
            return np.ones(count, dtype)
        if self._content is None or start + size > len(self._content):
            raise QuantkitError("the .bin ends before its weights. Give the .bin of this .param.")
        return np.frombuffer(self._content, dtype, count, start)
