"""deploy.h: the facts of deploy.json for C99 and C++. A user's text is only ever in a string."""

import math
import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from quantkit.run.export_file import Contract, ContractPort, DevicePostprocessing
from quantkit.tasks.postprocessing import ValueTable

# A question mark is not here, because two of them can start a trigraph.
PLAIN_BYTES = frozenset(
    f"{string.ascii_letters}{string.digits} !#%&'()+,-./:;<=>[]^_{{|}}~".encode()
)
MAX_NAME = 40  # C99 tells identifiers apart by their first 63 characters.
START = """\
/* The inputs and outputs of a model that quantkit exported. deploy.json holds the same facts.
 * value = (integer - zero_point) * scale. Buffers are row-major. A shape includes any padding. */
#ifndef QUANTKIT_DEPLOY_H
#define QUANTKIT_DEPLOY_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>"""
GOLDEN_FILES = """\
/* Sample 0 is golden/input_N.bin, and sample K is golden/K/input_N.bin. For `quantkit compare`,
 * save their outputs as dumps/output_N.bin and dumps/K/output_N.bin. */"""
IMAGE_OPTIONS = """\
/* INTERPOLATION: "bilinear", "bicubic" and "nearest" are Pillow's, and differ much from OpenCV's of
 * the same names when an image shrinks. "opencv" is OpenCV's INTER_LINEAR.
 * COLOR: a fourth channel follows "rgb" or "bgr". "pages" is the order of a TIFF's pages. */"""
PORT_TYPE = """\
typedef struct {
    const char *name;
    const char *type;
    const char *layout; /* "" if the axes have no known meaning */
    int rank;
    int32_t shape[QUANTKIT_MAX_RANK];
    size_t bytes;
    float scale; /* 1 if the numbers are the values */
    int32_t zero_point;
} quantkit_port;"""
TABLE_TYPE = """\
/* Where one kind of value lies in an output. quantkit_position gives an element's index. */
typedef struct {
    int holds;
    int output;
    int32_t offset, cells, cell_step, channels, channel_step;
    int needs_sigmoid;
    int32_t columns, stride; /* of the grid of cells; 0 if there is none */
    float anchor_width, anchor_height;
} quantkit_table;

static inline int32_t quantkit_position(const quantkit_table *t, int32_t cell, int32_t channel) {
    return t->offset + cell * t->cell_step + channel * t->channel_step;
}"""
C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bool": "uint8_t"}
PORT_KEYS = (
    "name",
    "type",
    "layout",
    "shape",
    "scale",
    "zero_point",
    "row_stride",
    "channel_block",
)
# These hold one of a few words. Each also gets a macro of that word, which #ifdef can test.
CHOICES = {"type", "layout", "color", "resize", "interpolation", "task", "reads"}
CHOICES |= {"box_format", "keypoint_format", "angle_format"}
CHOICES |= {"audio_kind", "audio_normalize", "audio_padding", "audio_window", "audio_mel_scale"}
CHOICES |= {"audio_mel_triangles", "audio_log", "audio_dct", "audio_order"}


class _Code(str):
    """C code, and not the text of a string."""


def header_text(contract: Contract) -> str:
    general = contract.model_dump(include={"format", "target", "model_sha256", "decode_file"})
    ranks = [len(port.shape) for port in (*contract.inputs, *contract.outputs)]
    estimates = {f"estimated_{key}": value for key, value in contract.estimates.items()}
    sections = [
        START,
        _macros("QUANTKIT", {"deploy_version": contract.version, **general}),
        _macros("QUANTKIT", {**estimates, "estimated_by": contract.estimated_by}),
        GOLDEN_FILES,
        _macros("QUANTKIT", {"golden_count": contract.golden_count}),
        _macros("QUANTKIT", {"max_rank": max(1, *ranks)}),
        PORT_TYPE,
        IMAGE_OPTIONS if any(port.preprocessing for port in contract.inputs) else "",
        *_ports("input", contract.inputs),
        *_ports("output", contract.outputs),
        *(_postprocessing(contract.postprocessing) if contract.postprocessing else ()),
        "#endif\n",
    ]
    return "\n\n".join(filter(None, sections))


def _ports(side: str, ports: Sequence[ContractPort]) -> Iterator[str]:
    prefix = f"QUANTKIT_{side.upper()}"
    yield _macros("QUANTKIT", {f"num_{side}s": len(ports)})
    yield _enum(c_constants(prefix, [port.name for port in ports]))
    for index, port in enumerate(ports):
        every = port.model_dump()
        facts = {key: every[key] for key in PORT_KEYS}
        facts |= {"elements": math.prod(port.shape), "bytes": port.size_bytes}
        facts |= {key: every.get(key) for key in ("preprocess_function", "fed_back_from")}
        facts |= every.get("preprocessing") or {}
        facts |= {f"audio_{key}": value for key, value in (every.get("audio") or {}).items()}
        element = C_TYPES.get(port.type, f"{port.type}_t")
        typedef = f"typedef {element} quantkit_{side}{index}_t;"
        yield _macros(f"{prefix}{index}", facts) + f"\n{typedef}"
    yield _array("quantkit_port", f"quantkit_{side}s", map(_port_row, ports))


def _port_row(port: ContractPort) -> list[Any]:
    """Return the fields of a `quantkit_port`."""
    names = [port.name, port.type, port.layout or ""]
    sizes = [len(port.shape), port.shape, port.size_bytes]
    return [*names, *sizes, port.scale or 1.0, port.zero_point or 0]


def _postprocessing(described: DevicePostprocessing) -> Iterator[str]:
    facts = described.model_dump(exclude={"tables", "output_shapes", "class_names"})
    yield _macros("QUANTKIT", facts | {"num_tables": len(described.tables)})
    if described.tables:
        kinds = sorted({table.holds for table in described.tables})
        constants = dict(zip(kinds, c_constants("QUANTKIT_HOLDS", kinds), strict=True))
        outputs = list(described.output_shapes)
        rows = [
            _table_row(table, constants[table.holds], outputs.index(table.output))
            for table in described.tables
        ]
        yield _enum(constants.values())
        yield TABLE_TYPE
        yield _array("quantkit_table", "quantkit_tables", rows)
    if described.class_names:
        yield _macros("QUANTKIT", {"num_class_names": len(described.class_names)})
        yield _array("char *const", "quantkit_class_names", described.class_names)


def _table_row(table: ValueTable, holds: str, output: int) -> list[Any]:
    """Return the fields of a `quantkit_table`."""
    steps = [table.offset, table.cells, table.cell_step, table.channels, table.channel_step]
    grid = [table.columns or 0, table.stride or 0, *(table.anchor or (0.0, 0.0))]
    return [_Code(holds), output, *steps, table.needs_sigmoid, *grid]


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return value if isinstance(value, _Code) else _c_string(value)
    if isinstance(value, Sequence):
        return "{" + (", ".join(map(_literal, value)) or "0") + "}"
    return _c_float(value) if isinstance(value, float) else str(int(value))


def _macros(prefix: str, facts: Mapping[str, Any]) -> str:
    """Define each fact that is known. A list becomes an initializer, with its length."""
    lines = []
    for key, value in facts.items():
        if value is None:
            continue
        name, literal = _c_identifier(prefix, key).upper(), _literal(value)
        if literal.startswith("-"):
            literal = f"({literal})"
        lines.append(f"#define {name} {literal}")
        if key in CHOICES:
            lines.append(f"#define {_c_identifier(f'{name}_IS', value).upper()} 1")
        elif isinstance(value, tuple | list):
            lines.append(f"#define {name}_LENGTH {len(value)}")
    return "\n".join(lines)


def _enum(names: Iterable[str]) -> str:
    return "enum {\n" + ",\n".join(f"    {name}" for name in names) + "\n};"


def _array(element: str, name: str, rows: Iterable[Any]) -> str:
    lines = "".join(f"    {_literal(row)},\n" for row in rows)
    return f"static const {element} {name}[] = {{\n{lines}}};"


def _c_identifier(prefix: str, text: str) -> str:
    """Join `prefix` and the ASCII words of `text`. The prefix keeps it from being a keyword."""
    words = "_".join(re.findall(r"[A-Za-z0-9]+", text))[:MAX_NAME].rstrip("_")
    return f"{prefix}_{words or 'unnamed'}"


def c_constants(prefix: str, texts: Iterable[str]) -> list[str]:
    """Return an upper-case identifier for each text. One that is taken gets the text's index."""
    names: dict[str, None] = {}
    for index, text in enumerate(texts):
        name = _c_identifier(prefix, text).upper()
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
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if np.isnan(single):
        return "NAN"
    if np.isinf(single):
        return "INFINITY" if single > 0 else "-INFINITY"
    return f"{single!s}f"
