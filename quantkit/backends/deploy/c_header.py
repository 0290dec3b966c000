"""deploy.h: the facts of deploy.json for C99 and C++."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from quantkit.backends.deploy.c_text import Code, c_array, c_constants, c_enum, c_macros, c_type
from quantkit.run.export_file import Contract, ContractPort, DevicePostprocessing
from quantkit.tasks.postprocessing import ValueTable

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


def header_text(contract: Contract, more: Sequence[str] = ()) -> str:
    """`more` are further sections, at the end."""
    general = contract.model_dump(include={"format", "target", "model_sha256", "decode_file"})
    ranks = [len(port.shape) for port in (*contract.inputs, *contract.outputs)]
    estimates = {f"estimated_{key}": value for key, value in contract.estimates.items()}
    sections = [
        START,
        c_macros("QUANTKIT", {"deploy_version": contract.version, **general}),
        c_macros("QUANTKIT", {**estimates, "estimated_by": contract.estimated_by}),
        GOLDEN_FILES,
        c_macros("QUANTKIT", {"golden_count": contract.golden_count}),
        c_macros("QUANTKIT", {"max_rank": max(1, *ranks)}),
        PORT_TYPE,
        IMAGE_OPTIONS if any(port.preprocessing for port in contract.inputs) else "",
        *_ports("input", contract.inputs),
        *_ports("output", contract.outputs),
        *(_postprocessing(contract.postprocessing) if contract.postprocessing else ()),
        *more,
        "#endif\n",
    ]
    return "\n\n".join(filter(None, sections))


def _ports(side: str, ports: Sequence[ContractPort]) -> Iterator[str]:
    prefix = f"QUANTKIT_{side.upper()}"
    yield c_macros("QUANTKIT", {f"num_{side}s": len(ports)})
    yield c_enum(c_constants(prefix, [port.name for port in ports]))
    for index, port in enumerate(ports):
        every = port.model_dump()
        facts = {key: every[key] for key in PORT_KEYS}
        facts |= {"elements": math.prod(port.shape), "bytes": port.size_bytes}
        facts |= {
            key: every.get(key) for key in ("preprocess_function", "fed_back_from", "raw_shape")
        }
        facts |= every.get("preprocessing") or {}
        facts |= {f"audio_{key}": value for key, value in (every.get("audio") or {}).items()}
        typedef = f"typedef {c_type(port.type)} quantkit_{side}{index}_t;"
        yield c_macros(f"{prefix}{index}", facts) + f"\n{typedef}"
    yield c_array("quantkit_port", f"quantkit_{side}s[]", map(_port_row, ports))


def _port_row(port: ContractPort) -> list[Any]:
    """Return the fields of a `quantkit_port`."""
    names = [port.name, port.type, port.layout or ""]
    sizes = [len(port.shape), port.shape, port.size_bytes]
    return [*names, *sizes, port.scale or 1.0, port.zero_point or 0]


def _postprocessing(described: DevicePostprocessing) -> Iterator[str]:
    facts = described.model_dump(exclude={"tables", "output_shapes", "class_names"})
    yield c_macros("QUANTKIT", facts | {"num_tables": len(described.tables)})
    if described.tables:
        kinds = sorted({table.holds for table in described.tables})
        constants = dict(zip(kinds, c_constants("QUANTKIT_HOLDS", kinds), strict=True))
        outputs = list(described.output_shapes)
        rows = [
            _table_row(table, constants[table.holds], outputs.index(table.output))
            for table in described.tables
        ]
        yield c_enum(constants.values())
        yield TABLE_TYPE
        yield c_array("quantkit_table", "quantkit_tables[]", rows)
    if described.class_names:
        yield c_macros("QUANTKIT", {"num_class_names": len(described.class_names)})
        yield c_array("char *const", "quantkit_class_names[]", described.class_names)


def _table_row(table: ValueTable, holds: str, output: int) -> list[Any]:
    """Return the fields of a `quantkit_table`."""
    steps = [table.offset, table.cells, table.cell_step, table.channels, table.channel_step]
    grid = [table.columns or 0, table.stride or 0, *(table.anchor or (0.0, 0.0))]
    return [Code(holds), output, *steps, table.needs_sigmoid, *grid]
