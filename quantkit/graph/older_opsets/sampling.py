"""Operators that sample an image: Resize, GridSample, RoiAlign and the pools."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.arrays import Array
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.cut import run_node
from quantkit.graph.editing import Replacement
from quantkit.graph.older_opsets import Rule, swap_with_last
from quantkit.graph.operators.decompositions import MissingFeatureError, known_shape

ROI, SCALES, SIZES = 1, 2, 3  # Resize's inputs
COORDINATES = "coordinate_transformation_mode"


def _given(new: Replacement, index: int) -> ir.Value | None:
    """Return an input of a Resize. An empty tensor also means that it is not given."""
    values = new.constant(index)
    return None if values is not None and not values.size else new.input(index)


def _axes(new: Replacement) -> list[int]:
    rank = len(known_shape(new))
    return [axis % rank for axis in new.attribute("axes", range(rank))]


def _on_all_axes(new: Replacement) -> ir.Value | None:
    """Give the region, scales and sizes for every axis."""
    if not new.attribute("axes"):
        return None
    rank, axes = len(known_shape(new)), _axes(new)
    roi, scales, sizes = (_given(new, index) for index in (ROI, SCALES, SIZES))
    if roi:
        whole = np.repeat([0, 1], rank).astype(new.tensor(roi).dtype or np.float32)
        roi = new.op("ScatterElements", whole, [*axes, *(rank + axis for axis in axes)], roi)
    if scales:
        scales = new.op("ScatterElements", np.ones(rank, np.float32), axes, scales)
    if sizes:
        sizes = new.op("ScatterElements", new.op("Shape", new.x), axes, sizes)
    return new.again(new.x, roi, scales, sizes, axes=None)


def _keeping_aspect_ratio(new: Replacement) -> ir.Value | None:
    """All axes get one scale, and their sizes are rounded to the nearest integer."""
    policy = new.attribute("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return None
    if _given(new, SIZES) is None:
        return new.again(*new.node.inputs, keep_aspect_ratio_policy=None)
    axes, coordinates = _axes(new), new.attribute(COORDINATES)
    old_sizes = new.op("Concat", *map(new.size, axes), axis=0)
    old, wanted = (new.op("Cast", v, to=ir.DataType.FLOAT) for v in (old_sizes, new.input(SIZES)))
    choice = "ReduceMin" if policy == "not_larger" else "ReduceMax"
    scale = new.op(choice, new.op("Div", wanted, old))
    rounded = new.op("Floor", new.op("Add", new.op("Mul", old, scale), np.array(0.5, np.float32)))
    sizes = new.op("Cast", rounded, to=ir.DataType.INT64)
    if coordinates in ("align_corners", "tf_crop_and_resize") or _gives_whole_sizes(new, policy):
        return new.again(new.x, new.input(ROI), None, sizes, keep_aspect_ratio_policy=None)
    if coordinates == "half_pixel_symmetric" or new.attribute("exclude_outside"):
        raise MissingFeatureError(f"the policy {policy!r} with these coordinates")
    # With scales, sizes are rounded down. So repeat the last pixels, and cut off what is too much.
    rank = len(known_shape(new))
    margin = new.op("Cast", new.op("Ceil", new.op("Reciprocal", scale)), to=ir.DataType.INT64)
    pads = new.op("Mul", margin, [int(index - rank in axes) for index in range(2 * rank)])
    padded, scales = new.op("Pad", new.x, pads, mode="edge"), new.op("Expand", scale, [len(axes)])
    resized = new.again(padded, None, scales, keep_aspect_ratio_policy=None)
    return new.op("Slice", resized, [0] * len(axes), sizes, axes)


def _gives_whole_sizes(new: Replacement, policy: str) -> bool:
    old = np.array([known_shape(new)[axis] or 0 for axis in _axes(new)])
    wanted = new.constant(SIZES)
    if wanted is None or not old.all():
        return False
    axis = (np.argmin if policy == "not_larger" else np.argmax)(wanted / old)
    return not (old * wanted[axis] % old[axis]).any()


def _antialiased(new: Replacement) -> ir.Value | None:
    """Antialiasing changes only an axis that shrinks."""
    if not new.attribute("antialias"):
        return None
    scales, sizes, shape = new.constant(SCALES), new.constant(SIZES), known_shape(new)
    if _given(new, SCALES):
        grows = scales is not None and scales.min() >= 1
    else:
        grows = sizes is not None and None not in shape and bool((sizes >= shape).all())
    if grows or new.attribute("mode", "nearest") == "nearest":
        return new.again(*new.node.inputs, antialias=None)
    return as_matrices(new, "antialias")


def _symmetric(new: Replacement) -> ir.Value | None:
    """These coordinates differ from `half_pixel` only where a size is rounded."""
    if new.attribute(COORDINATES) != "half_pixel_symmetric":
        return None
    if simpler := _keeping_aspect_ratio(new) or _on_all_axes(new):
        return simpler
    scales, sizes = new.constant(SCALES), [size or 1 for size in known_shape(new)]
    if _given(new, SCALES) and (scales is None or (scales * sizes % 1).any()):
        return as_matrices(new, "the coordinates 'half_pixel_symmetric'")
    return new.again(*new.node.inputs, **{COORDINATES: "half_pixel"})


def as_matrices(new: Replacement, feature: str) -> ir.Value:
    """Resize each axis by a MatMul. Its matrix is the result of resizing an identity matrix.

    A matrix that only picks the nearest values is a Gather.
    """
    shape, y = known_shape(new), new.x
    index = SCALES if _given(new, SCALES) else SIZES
    wanted = new.constant(index)
    if wanted is None or new.attribute(COORDINATES) == "tf_crop_and_resize":
        raise MissingFeatureError(f"{feature}, except for fixed sizes")
    for axis, goal in zip(_axes(new), wanted, strict=True):
        size = shape[axis]
        if goal == (1 if index == SCALES else size):
            continue
        if size is None:
            raise MissingFeatureError(f"{feature}, except for fixed sizes")
        matrix = _resized_identity(new, size, index, goal).astype(new.tensor(new.x).dtype)
        if new.attribute("mode", "nearest") == "nearest":
            y = new.op("Gather", y, matrix.argmax(axis=0), axis=axis)
        else:
            y = swap_with_last(new, new.op("MatMul", swap_with_last(new, y, axis), matrix), axis)
    return y


def _resized_identity(new: Replacement, size: int, index: int, goal: float) -> Array:
    """Resize the rows of an identity matrix. `index` says whether `goal` is a scale or a size."""
    probe = NetworkBuilder(new.network)
    identity = np.eye(size).reshape(1, size, 1, size)
    # Before opset 13, these inputs cannot be left out.
    unused = np.zeros(0, np.float32) if new.network.opset < 13 else None
    # onnxruntime only copies where no size changes, whatever the scales are. The probe must agree.
    rows = 1 if known_shape(new) == new.tensor(new.node.outputs[0]).shape else 2
    parameters: list[Any] = (
        [[1.0, 1.0, rows, goal]] if index == SCALES else [unused, [1, size, 1, goal]]
    )
    attributes = {name: new.attribute(name) for name in new.node.attributes if name != "axes"}
    resized = probe.op("Resize", identity, unused, *parameters, **attributes)
    return run_node(probe.result(), probe.nodes[0], {})[resized][0, :, 0]


def _grid_sample(new: Replacement) -> ir.Value | None:
    """Opset 20 added other ranks than 4. `passes/opset.py` gives the modes their old names."""
    if new.tensor(new.x).rank not in (None, 4):
        raise MissingFeatureError("this operator for anything but images")
    return None


def _roi_align(new: Replacement) -> ir.Value | None:
    """Before opset 16, boxes are not shifted by half a pixel, and are at least one pixel wide."""
    if new.attribute(COORDINATES, "half_pixel") != "half_pixel":
        return None
    boxes, scale = new.constant(1), new.attribute("spatial_scale", 1.0)
    if boxes is None or ((boxes[:, 2:] - boxes[:, :2]) * scale < 1).any():
        raise MissingFeatureError(
            "the coordinates 'half_pixel' for boxes that may be under a pixel"
        )
    return new.again(new.x, boxes - 0.5 / scale, new.input(2), **{COORDINATES: "output_half_pixel"})


def _average_pool(new: Replacement) -> ir.Value | None:
    if max(new.attribute("dilations", [1])) == 1:
        return new.again(new.x, dilations=None) if new.attribute("dilations") else None
    pads, overhang = pads_of(new), _known_overhang(new)
    is_padded = pads.any() or new.attribute("auto_pad", "").startswith("SAME")
    counts_pads = new.attribute("count_include_pad")
    if not overhang.any() and (counts_pads or not is_padded):
        return _window_sums(new, new.x, pads, 1 / math.prod(new.attribute("kernel_shape")))
    ones = new.op("Expand", 1.0, new.op("Shape", new.x))
    if counts_pads:
        ones = new.op("Pad", ones, np.pad(pads, ((0, 0), (2, 0))).ravel(), 1.0)
    counts = _window_sums(new, ones, overhang if counts_pads else pads + overhang)
    return new.op("Div", _window_sums(new, new.x, pads + overhang), counts)


def _lp_pool(new: Replacement) -> ir.Value | None:
    if max(new.attribute("dilations", [1])) == 1 and not new.attribute("ceil_mode"):
        return new.again(new.x, dilations=None) if new.attribute("dilations") else None
    power = float(new.attribute("p", 2))
    powers = new.op("Pow", new.op("Abs", new.x), power)
    return new.op("Pow", _window_sums(new, powers, pads_of(new) + _known_overhang(new)), 1 / power)


def _window_sums(new: Replacement, x: ir.Value, pads: Array, factor: float = 1.0) -> ir.Value:
    """Sum the values in each of the pool's windows, with a depthwise convolution."""
    channels = known_shape(new)[1]
    if channels is None:
        raise MissingFeatureError("these windows for a dynamic number of channels")
    weight = np.full((channels, 1, *new.attribute("kernel_shape")), factor, new.tensor(new.x).dtype)
    window = {name: new.attribute(name) for name in ("auto_pad", "dilations", "strides")}
    if window["auto_pad"] in (None, "NOTSET"):
        window["pads"] = pads.ravel().tolist()
    return new.op("Conv", x, weight, group=channels, **window)


def pads_of(new: Replacement) -> Array:
    """Return the pads before each spatial axis, and those after, as two rows."""
    return np.reshape(new.attribute("pads", [0, 0] * len(new.attribute("kernel_shape"))), (2, -1))


def _known_overhang(new: Replacement) -> Array:
    sizes = known_shape(new)[2:]
    if not new.attribute("ceil_mode") or np.max(new.attribute("strides", 1)) == 1:
        return 0 * pads_of(new)
    if None in sizes or new.attribute("auto_pad", "NOTSET") != "NOTSET":
        raise MissingFeatureError("these windows with ceil_mode, without fixed sizes and pads")
    return ceil_mode_overhang(new)


def ceil_mode_overhang(new: Replacement) -> Array:
    """Return how far a pool's last windows reach past its pads, in the same form as the pads."""
    pads, sizes = pads_of(new), np.array(known_shape(new)[2:])
    strides = np.array(new.attribute("strides", 1))
    window = np.subtract(new.attribute("kernel_shape"), 1) * new.attribute("dilations", 1) + 1
    room = sizes + pads.sum(axis=0) - window
    last_start = -(-room // strides) * strides
    starts_inside = last_start < sizes + pads[0]  # Any other window is left out.
    return np.stack([0 * room, (last_start - room) * starts_inside])


RULES = (
    Rule(["RoiAlign"], 16, _roi_align),
    Rule(["LpPool"], 18, _lp_pool),
    Rule(["Resize"], 18, _keeping_aspect_ratio),
    Rule(["Resize"], 18, _on_all_axes),
    Rule(["Resize"], 18, _antialiased),
    Rule(["AveragePool"], 19, _average_pool),
    Rule(["Resize"], 19, _symmetric),
    Rule(["GridSample"], 20, _grid_sample),
)
