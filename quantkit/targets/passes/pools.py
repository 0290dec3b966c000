"""Passes for the padding of pools, which runtimes count in different ways."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.arrays import Array
from quantkit.graph.cut import run_node
from quantkit.graph.editing import Editor, Replacement, output_name
from quantkit.graph.older_opsets.sampling import ceil_mode_overhang, pads_of


def pools_without_ceil_mode(editor: Editor) -> Iterator[str]:
    """Write a pool's `ceil_mode` as more padding at the end of each axis.

    An AveragePool that counts its pads does not count this padding, so one with both is left alone.
    """
    for node in editor.nodes("MaxPool", "AveragePool"):
        new = Replacement(editor, node)
        if not new.attribute("ceil_mode") or new.tensor(new.x).sizes is None:
            continue
        pads, overhang = pads_of(new), ceil_mode_overhang(new)
        if overhang.any() and not new.attribute("auto_pad", "").startswith("SAME"):
            if new.attribute("count_include_pad") and pads.any():
                continue
            node.attributes.pop("count_include_pad", None)
            node.attributes.pop("auto_pad", None)
            node.attributes["pads"] = ir.AttrInt64s("pads", (pads + overhang).ravel().tolist())
        del node.attributes["ceil_mode"]
        yield output_name(node)


def average_pools_with_pads(editor: Editor) -> Iterator[str]:
    """Let each AveragePool divide by its whole window, and correct the borders with a Mul.

    What `ceil_mode` adds to the last windows becomes padding too.
    """
    for node in editor.nodes("AveragePool"):
        new, name = Replacement(editor, node), output_name(node)
        sizes = new.tensor(new.x).sizes
        if sizes is None:
            continue
        whole: dict[str, Any] = {"count_include_pad": 1}
        if new.attribute("ceil_mode") and not new.attribute("auto_pad", "").startswith("SAME"):
            pads = (pads_of(new) + ceil_mode_overhang(new)).ravel().tolist()
            whole |= {"pads": pads, "ceil_mode": 0, "auto_pad": "NOTSET"}
        network = replace(editor.network, constants={"x": np.ones((1, 1, *sizes[2:]), np.float32)})
        wanted, given = (
            run_node(network, network.producer[name].changed(["x"], ["y"], **changes), {})["y"]
            for changes in (dict[str, Any](), whole)
        )
        if not np.allclose(wanted, given):
            new.finish([new.op("Mul", new.again(new.x, **whole), wanted / given)])
            yield name


def average_pools_without_pads(editor: Editor) -> Iterator[str]:
    """Take the padding that an AveragePool counts out of it, and into a Pad.

    What `ceil_mode` adds is not counted, so it stays in the pool.
    """
    for node in editor.nodes("AveragePool"):
        new, name = Replacement(editor, node), output_name(node)
        pads, window = _explicit_pads(new), dict[str, Any](pads=None, auto_pad=None)
        if not (new.attribute("count_include_pad") and pads.any()):
            continue
        if new.attribute("ceil_mode") and new.tensor(new.x).sizes and pads_of(new).any():
            overhang = ceil_mode_overhang(new).ravel().tolist()
            window |= {"pads": overhang, "ceil_mode": None, "count_include_pad": None}
        padded = new.op("Pad", new.x, np.pad(pads, ((0, 0), (2, 0))).ravel())
        new.finish(new.again(padded, **window))
        yield name


def _explicit_pads(new: Replacement) -> Array:
    """Return the pool's pads, also those of `auto_pad` if the image's size is fixed."""
    mode, sizes = new.attribute("auto_pad", ""), (new.tensor(new.x).shape or ())[2:]
    if not (mode.startswith("SAME") and sizes and all(sizes)):
        return pads_of(new)
    window = np.subtract(new.attribute("kernel_shape"), 1) * new.attribute("dilations", 1) + 1
    last_step = (np.array(sizes) - 1) % new.attribute("strides", 1) + 1
    total = np.maximum(window - last_step, 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return np.stack([before, total - before])
