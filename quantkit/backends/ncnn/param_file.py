"""The text of a .param file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quantkit.errors import QuantkitError, located
from quantkit.utils import capacity
from quantkit.utils.text_files import read_lines

MAGIC = "7767517"
ARRAY_KEYS = -23300  # An array's key is this, less its number.
HINTS = (30, 31)  # shapes and feature masks, which change no result


@dataclass
class NcnnLayer:
    """One line. It notes which keys were asked for, so that none is passed over unseen."""

    kind: str
    name: str
    bottoms: list[str]
    tops: list[str]
    settings: dict[int, str]  # as written, by the key as written
    place: str = ""
    _asked: set[int] = field(default_factory=set)

    def numbers(self, key: int) -> list[float]:
        self._asked.add(key)
        counted = self.settings.get(ARRAY_KEYS - key)
        if (text := counted or self.settings.get(key)) is None:
            return []
        try:
            values = [float(item) for item in text.rstrip(",").split(",")]
        except ValueError:
            values = [math.nan]
        if any(map(math.isnan, values)) or (counted and values[0] != len(values) - 1):
            raise QuantkitError(f"key {key} is {text[:60]!r}, not the numbers that it should be.")
        return values[1:] if counted else values

    def wholes(self, key: int) -> list[int]:
        values = self.numbers(key)
        if not all(value.is_integer() and abs(value) <= 2**31 for value in values):
            raise QuantkitError(f"key {key} is not a whole number.")
        return [int(value) for value in values]

    def number(self, key: int, default: float = 0) -> float:
        return (self.numbers(key) or [float(default)])[0]

    def whole(self, key: int, default: int = 0) -> int:
        return (self.wholes(key) or [default])[0]

    def unread(self) -> list[int]:
        """The keys that were never asked for, and are not 0."""
        keys = {
            ARRAY_KEYS - k if k <= ARRAY_KEYS else k for k, v in self.settings.items() if v != "0"
        }
        return sorted(keys - self._asked - set(HINTS))

    def line(self) -> str:
        settings = (f"{key}={value}" for key, value in self.settings.items())
        counts = (str(len(self.bottoms)), str(len(self.tops)))
        return " ".join(
            [f"{self.kind:24} {self.name:24}", *counts, *self.bottoms, *self.tops, *settings]
        )


def read_param(path: Path) -> list[NcnnLayer]:
    lines = read_lines(path)
    if len(lines) < 3 or lines[0][1] != MAGIC:
        raise QuantkitError(f"{path}: is not a text .param of ncnn, which starts with {MAGIC}.")
    capacity.GRAPH_NODES.check(len(lines), str(path))
    if lines[1][1].split()[0] != str(len(lines) - 2):
        raise QuantkitError(
            f"{path}:{lines[1][0]}: does not count the {len(lines) - 2} layers that "
            "follow. Fix the count, or copy the file again."
        )
    layers = []
    for number, text in lines[2:]:
        with located(place := f"{path}:{number}"):
            layers.append(_layer(text.split(), place))
    return layers


def param_text(layers: Sequence[NcnnLayer]) -> str:
    counts = f"{len(layers)} {sum(len(layer.tops) for layer in layers)}"
    return "\n".join([MAGIC, counts, *(layer.line() for layer in layers)]) + "\n"


def _layer(words: list[str], place: str) -> NcnnLayer:
    try:
        kind, name, *rest = words
        ins, outs = int(rest[0]), int(rest[1])
        blobs, pairs = rest[2 : 2 + ins + outs], rest[2 + ins + outs :]
        settings = {int(key): value for key, value in (pair.split("=", 1) for pair in pairs)}
        if ins >= 0 and outs > 0 and len(blobs) == ins + outs:
            return NcnnLayer(kind, name, blobs[:ins], blobs[ins:], settings, place)
    except (ValueError, IndexError):
        pass
    raise QuantkitError(
        "this is not a layer: a type, a name, two counts, that many blobs, and key=value pairs."
    )
