"""Write a QDQ graph so that a default onnxruntime session runs it correctly, and in integers.

Each form gives exactly the integers that it replaces.
"""

from collections.abc import Collection, Mapping

import numpy as np

from quantkit.arrays import Array
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network, Node, Tensor
from quantkit.graph.operators.table import Kind, Trait
from quantkit.graph.queries import kind_of, only_moves
from quantkit.graph.shapes import trace
from quantkit.quant.encoding import Encoding

_INTEGER_KERNELS_OPSET = 13
# With these, and a whole factor, a nearest Resize repeats each pixel.
_REPEATING_MODES = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")}


def float_layers(model: Network) -> list[Node]:
    """Return the layers with quantized data and a float weight, which onnxruntime quantizes."""
    quantized = {node.output for node in model.nodes if node.op == "DequantizeLinear"}
    return [
        node
        for node in model.nodes
        if node.has(Trait.HAS_BIAS)
        and node.inputs[0] in quantized
        and node.inputs[1] in model.constants
    ]


def with_barriers(model: Network, nodes: Collection[Node]) -> Network:
    """Put a copying Einsum in front of these nodes, which onnxruntime's optimizer would break.

    It fuses a float node between two quantizers into an integer kernel, and moves the Transposes
    of its integer convolutions through other nodes. It does neither across an Einsum.
    """
    new = NetworkBuilder(model)
    for node in model.nodes:
        if node in nodes:
            name = f"{node.output}__barrier"
            copy = new.op("Einsum", node.inputs[0], output=name, equation="...->...")
            node = node.changed([copy, *node.inputs[1:]])
        new.add(node)
    return new.result()


def with_quantized_clamp_inputs(model: Network) -> Network:
    """Quantize the input of each Relu or Clip that narrows its range, like its result.

    Quantization keeps the order of values, so a clamp gives the same integers before or after it.
    """
    new = NetworkBuilder(model)
    for node in model.nodes:
        quantizer = model.sole_reader(node.output)
        encoding = _encoding_of(model, quantizer, "QuantizeLinear")
        limits = clamp_limits(model, node, encoding) if encoding else None
        is_quantized = _encoding_of(model, model.producer.get(node.input(0)), "DequantizeLinear")
        if not quantizer or limits is None or is_full_range(limits) or is_quantized:
            new.add(node)
            continue
        parameters = quantizer.inputs[1:]
        integers, values = f"{quantizer.output}_unclipped", f"{node.output}_unclipped"
        new.op("QuantizeLinear", node.inputs[0], *parameters, output=integers)
        new.op("DequantizeLinear", integers, *parameters, output=values)
        new.add(node.changed([values, *node.inputs[1:]]))
    return new.result()


def with_widened_clips(model: Network) -> Network:
    """Move a Clip's limits out to the ends of its quantizer's range, if no integer changes.

    The zero point is rounded, so that range can reach up to half a step past a limit. QNN then does
    not fuse the Clip, and leaves the layer before it to the CPU.
    """
    new = NetworkBuilder(model)
    for node in model.nodes:
        encoding = _encoding_of(model, model.sole_reader(node.output), "QuantizeLinear")
        limits = clamp_limits(model, node, encoding) if encoding and node.op == "Clip" else None
        if encoding and limits is not None and is_full_range(limits):
            low = new.add_constant(f"{node.output}_low", np.float32(encoding.low))
            high = new.add_constant(f"{node.output}_high", np.float32(encoding.high))
            node = node.changed([node.inputs[0], low, high])
        new.add(node)
    return without_dead_code(new.result())


def clamp_limits(model: Network, node: Node, encoding: Encoding) -> Array | None:
    """Return the lowest and the highest integer after a clamp with constant limits."""
    are_constant = all(name in model.constants for name in node.inputs[1:] if name)
    if kind_of(node) is not Kind.CLAMP or not are_constant:
        return None
    low = model.constants.get(node.input(1), 0.0 if node.op == "Relu" else -np.inf)
    high = model.constants.get(node.input(2), np.inf)
    return encoding.quantize(np.hstack([low, high]))


def is_full_range(limits: Array) -> bool:
    """Return whether the clamp only does what the quantizer after it does anyway."""
    return bool(limits.tolist() == [np.iinfo(limits.dtype).min, np.iinfo(limits.dtype).max])


def with_integer_nodes(model: Network) -> Network:
    """Run some nodes on the integers themselves, where onnxruntime would not.

    It would dequantize their input, run them in float and quantize again. A Clip can even keep the
    Conv before it in float.
    """
    if model.opset < _INTEGER_KERNELS_OPSET:
        return model
    model = with_quantized_clamp_inputs(model)
    # The sizes of a Resize must hold for every input, not only for the calibration samples.
    has_resize = any(node.op == "Resize" for node in model.nodes)
    general = trace(model, {}).tensors if has_resize else {}
    new = NetworkBuilder(model)
    for node in model.nodes:
        if not _write_on_integers(new, node, general):
            new.add(node)
    return without_dead_code(new.result())


def _write_on_integers(new: NetworkBuilder, quantizer: Node, tensors: Mapping[str, Tensor]) -> bool:
    """Replace a QuantizeLinear, if there is a form for the float node before it."""
    model, result = new.network, quantizer.output
    encoding = _encoding_of(model, quantizer, "QuantizeLinear")
    node = model.producer.get(quantizer.input(0))
    if not (encoding and encoding.dtype == "uint8" and node):
        return False
    source = model.producer.get(node.input(0))
    if not source or _encoding_of(model, source, "DequantizeLinear") != encoding:
        return False
    integers, limits = source.inputs[0], clamp_limits(model, node, encoding)
    unquantized = model.producer[integers].inputs[0]
    if limits is not None and is_full_range(limits):
        new.op("Identity", integers, output=result)
    elif limits is not None:
        low = new.add_constant(f"{result}_low", limits[0])
        high = new.add_constant(f"{result}_high", limits[1])
        new.op("Clip", integers, low, high, output=result)
    elif node.op == "Pad" and only_moves(model, node):
        zero_point = quantizer.inputs[2]
        new.add(node.changed([integers, node.inputs[1], zero_point, *node.inputs[3:]], [result]))
    elif node.op == "Resize" and only_moves(model, node):
        return _write_upsampling(new, node, tensors[node.inputs[0]], integers, result)
    elif node.op == "SpaceToDepth" and unquantized in model.inputs:
        # Not every version has this kernel for integers, so the input is quantized after it.
        moved = new.add(node.changed([unquantized], [f"{result}_moved"]))
        new.add(quantizer.changed([moved, *quantizer.inputs[1:]]))
    else:
        return False
    return True


def _write_upsampling(
    new: NetworkBuilder, resize: Node, image: Tensor, source: str, result: str
) -> bool:
    """Repeat pixels with two Gathers, which copy all channels of a pixel at once.

    The integer convolutions have their channels last, so the optimizer removes the Transposes.
    """
    mode = (
        resize.attributes.get("coordinate_transformation_mode", "half_pixel"),
        resize.attributes.get("nearest_mode", "round_prefer_floor"),
    )
    shape, factors = image.shape or (), new.constants.get(resize.input(2))
    if mode not in _REPEATING_MODES or factors is None or not len(shape) == len(factors) == 4:
        return False
    if "axes" in resize.attributes or (factors[:2] != 1).any() or (factors % 1).any():
        return False
    height, width = shape[2:]
    if not (height and width):
        return False
    rows = new.add_constant(f"{result}_indices2", np.arange(height).repeat(int(factors[2])))
    columns = new.add_constant(f"{result}_indices3", np.arange(width).repeat(int(factors[3])))
    pixels = new.op("Transpose", source, output=f"{result}_nhwc", perm=[0, 2, 3, 1])
    wide = new.op("Gather", pixels, columns, output=f"{result}_wide", axis=2)
    tall = new.op("Gather", wide, rows, output=f"{result}_tall", axis=1)
    new.op("Transpose", tall, output=result, perm=[0, 3, 1, 2])
    return True


def _encoding_of(model: Network, node: Node | None, op: str) -> Encoding | None:
    """Return the encoding of an activation's quantizer, if the node is one of the kind `op`."""
    if node is None or node.op != op or node.inputs[0] not in model.live:
        return None
    scale, zero = (model.constants[name] for name in node.inputs[1:])
    return Encoding(float(scale), int(zero), zero.dtype.name)  # type: ignore[arg-type]
