"""Write values as C99 and C++. A user's text is only ever in a string."""

import math
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from quantkit.arrays import Array

# A question mark is not here, because two of them can start a trigraph.
PLAIN_BYTES = frozenset(
    f"{string.ascii_letters}{string.digits} !#%&'()+,-./:;<=>[]^_{{|}}~".encode()
)
MAX_NAME = 40  # C99 tells identifiers apart by their first 63 characters.
C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bool": "uint8_t"}
NUMBERS_PER_LINE = 24
FLOAT_OVERFLOW = 2.0**128 - 2.0**103  # From here on, a number rounds to an infinite float32.
# These hold one of a few words. Each also gets a macro of that word, which #ifdef can test.
CHOICES = {"type", "layout", "color", "resize", "interpolation", "task", "reads"}
CHOICES |= {"box_format", "keypoint_format", "angle_format"}
CHOICES |= {"audio_kind", "audio_normalize", "audio_padding", "audio_window", "audio_mel_scale"}
CHOICES |= {"audio_mel_triangles", "audio_log", "audio_dct", "audio_order"}


class Code(str):
    """C code, and not the text of a string."""


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return value if isinstance(value, Code) else _c_string(value)
    if isinstance(value, Sequence):
        return "{" + (", ".join(map(_literal, value)) or "0") + "}"
    return _c_float(value) if isinstance(value, float) else str(int(value))


def c_macros(prefix: str, facts: Mapping[str, Any]) -> str:
    """Define each fact that is known. A list becomes an initializer, with its length."""
    lines = []
    for key, value in facts.items():
        if value is None:
            continue
        name, literal = c_identifier(prefix, key).upper(), _literal(value)
        if literal.startswith("-"):
            literal = f"({literal})"
        lines.append(f"#define {name} {literal}")
        if key in CHOICES:
            lines.append(f"#define {c_identifier(f'{name}_IS', value).upper()} 1")
        elif isinstance(value, tuple | list):
            lines.append(f"#define {name}_LENGTH {len(value)}")
    return "\n".join(lines)


def c_enum(names: Iterable[str]) -> str:
    return "enum {\n" + ",\n".join(f"    {name}" for name in names) + "\n};"


def c_array(element: str, declarator: str, rows: Iterable[Any]) -> str:
    lines = "".join(f"    {_literal(row)},\n" for row in rows)
    return f"static const {element} {declarator} = {{\n{lines}}};"


def c_numbers(name: str, values: Array) -> str:
    """Define a flat array of the values' own type. C has no empty array, so that gets one zero."""
    element, flat = c_type(values.dtype.name), values.ravel()
    if flat.dtype == np.float32:
        words = [_c_float(value) for value in flat.tolist()]
    elif flat.dtype == np.float64:
        words = [repr(v) if math.isfinite(v) else _c_float(v) for v in flat.tolist()]
    else:  # A float16 is given as its bits.
        integers = flat if flat.dtype.kind in "iu" else flat.view(f"u{flat.itemsize}")
        words = list(map(str, integers.tolist()))
    starts = range(0, len(words), NUMBERS_PER_LINE)
    lines = ",\n".join(",".join(words[start : start + NUMBERS_PER_LINE]) for start in starts)
    return f"static const {element} {name}[] = {{\n{lines or 0}\n}};"


def c_type(dtype: str) -> str:
    return C_TYPES.get(dtype, f"{dtype}_t")


def c_identifier(prefix: str, text: str) -> str:
    """Join `prefix` and the ASCII words of `text`. The prefix keeps it from being a keyword."""
    words = "_".join(re.findall(r"[A-Za-z0-9]+", text))[:MAX_NAME].rstrip("_")
    return f"{prefix}_{words or 'unnamed'}"


def c_constants(prefix: str, texts: Iterable[str]) -> list[str]:
    """Return an upper-case identifier for each text. One that is taken gets the text's index."""
    names: dict[str, None] = {}
    for index, text in enumerate(texts):
        name = c_identifier(prefix, text).upper()
        while name in names:
            name = f"{name}_{index}"
        names[name] = None
    return list(names)


def _c_string(text: str) -> str:
    """Return a literal of the text's UTF-8 bytes. With no `*`, it is also safe in a comment."""
    content = text.encode(errors="surrogateescape")
    # An octal escape ends after three digits, but a hexadecimal one would take the next letter.
    escaped = "".join(chr(byte) if byte in PLAIN_BYTES else f"\\{byte:03o}" for byte in content)
    return f'"{escaped}"'


def _c_float(value: float) -> str:
    """Return a literal of the nearest float32. INFINITY and NAN need <math.h>."""
    if math.isnan(value):
        return "NAN"
    if abs(value) >= FLOAT_OVERFLOW:
        return "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.float32(value)!s}f"
