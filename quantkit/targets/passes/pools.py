"""Passes for the padding of pools, which runtimes count in different ways."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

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
    """Take the padding that an AveragePool counts out of it, and into a Pad."""
    for node in editor.nodes("AveragePool"):
        new, name = Replacement(editor, node), output_name(node)
        if new.attribute("count_include_pad") and pads_of(new).any():
            padded = new.op("Pad", new.x, np.pad(pads_of(new), ((0, 0), (2, 0))).ravel())
            new.finish(new.again(padded, pads=None))
            yield name
