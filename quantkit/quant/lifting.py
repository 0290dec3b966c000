"""Lift a QDQ graph to a float graph and its trained scales: the reverse of lowering.

A quantizer also clips, and tools rely on that: they leave out a ReLU that it makes needless. So
each becomes a Clip, until samples show whether it ever cuts anything off.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from onnx import helper

from quantkit.arrays import Array
from quantkit.errors import QuantkitError
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.cut import without_dead_code
from quantkit.graph.editing import Editor
from quantkit.graph.network import Network, Node, Tensor, declared_shape
from quantkit.graph.operators.table import Trait
from quantkit.graph.passes.spellings import widen_floats
from quantkit.graph.queries import only_moves, operands
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace
from quantkit.quant.encoding import Encoding, IntegerType

QUANTIZE = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
ON_INTEGERS = ("QLinear", "ConvInteger", "MatMulInteger", "DynamicQuantize", "QGemm", "NBits")
CLIP_OPSET = 11
FIX = "Give the model in the QDQ format with fixed scales, or the float model."


@dataclass(frozen=True)
class Levels:
    """The scale and zero point of a quantizer: one for the tensor, or one for each channel."""

    scale: Array
    zero_point: Array

    @property
    def is_uniform(self) -> bool:
        return not (np.ptp(self.scale) or np.ptp(self.zero_point.astype(int)))

    @property
    def bits(self) -> int:
        return int(self.zero_point.dtype.name.partition("int")[2])

    @property
    def is_signed(self) -> bool:
        return self.zero_point.dtype.name.startswith("int")

    @property
    def steps_below(self) -> Array:
        """The number of levels under 0."""
        return np.asarray(self.zero_point.astype(int) + (self.is_signed << (self.bits - 1)))

    def ends(self) -> tuple[float, float]:
        """Return the lowest and the highest value of any channel."""
        steps = 2**self.bits - 1
        lows, highs = -self.steps_below * self.scale, (steps - self.steps_below) * self.scale
        return float(lows.min()), float(highs.max())

    def encoding(self) -> Encoding | None:
        """Return None if the channels differ, or if this is a bias."""
        if not self.is_uniform or self.bits > 16:
            return None
        dtype = cast(IntegerType, f"{'int' if self.is_signed else 'uint'}{max(self.bits, 8)}")
        bits = self.bits if self.bits < 8 else None
        return Encoding(float(self.scale.flat[0]), int(self.zero_point.flat[0]), dtype, bits)


@dataclass(frozen=True)
class Lifted:
    """A quantized model as a float graph."""

    network: Network
    quantizers: Mapping[str, Levels]  # by the output of the Clip that stands for each
    constants: Mapping[str, Levels]  # by the name of their dequantized values


def lift(given: Network) -> Lifted:
    """The graph's outputs must be floats; `with_float_outputs` sees to that."""
    if refused := sorted({n.op for n in given.nodes if any(part in n.op for part in ON_INTEGERS)}):
        raise QuantkitError(f"it computes on integers, with {', '.join(refused)}. {FIX}")
    given = _with_wide_scales(given)
    values, new = _fixed_values(given), NetworkBuilder(given)
    quantizers: dict[str, Levels] = {}
    constants: dict[str, Levels] = {}
    integers: dict[str, Levels] = {}  # tensors between a QuantizeLinear and its DequantizeLinear

    def add_clip(source: str, levels: Levels, node: Node) -> None:
        if given.opset < CLIP_OPSET:
            raise QuantkitError("its opset is too old for a QDQ model. Export it at 13 or later.")
        names = [f"{node.output}/{end}" for end in ("low", "high")]
        new.constants |= zip(names, np.array(levels.ends(), levels.scale.dtype), strict=True)
        new.op("Clip", source, *names, output=node.output, name=node.name)
        quantizers[node.output] = levels

    for node in given.nodes:
        source = node.input(0)
        if node.op in DEQUANTIZE and node.output in values:
            new.constants[node.output] = given.stored(values[node.output])
            constants[node.output] = _levels(given, node, values, None)
        elif node.op in QUANTIZE and node.output not in values:
            integers[node.output] = _levels(given, node, values, None)
            add_clip(source, integers[node.output], node)
        elif node.op in DEQUANTIZE and source in integers:
            _check_same(node, integers[source], _levels(given, node, values, integers[source]))
            new.op("Identity", source, output=node.output, name=node.name)
        elif node.op in DEQUANTIZE:
            levels = _levels(given, node, values, None)
            add_clip(_read_as_float(new, node, levels), levels, node)
        elif node.op == "Clip" and source in integers and _narrows(given, node, values):
            levels = integers[node.output] = integers[source]
            for end, name in zip(("low", "high"), node.inputs[1:], strict=False):
                if name:
                    steps = int(values[name]) - int(levels.zero_point[0])
                    new.constants[f"{source}/{end}"] = np.array(steps * levels.scale[0])
            new.op("Identity", source, output=node.output, name=node.name)
        elif not (integers.keys().isdisjoint(node.reads) or node.has(Trait.READS_SHAPE)):
            integers |= dict.fromkeys(node.outputs, _move_in_float(new, node, integers))
        else:
            new.add(node)
    new.constants = {name: np.asarray(array) for name, array in new.constants.items()}
    return Lifted(without_dead_code(new.result()), quantizers, constants)


def with_float_outputs(given: Network) -> Network:
    """Dequantize each output that is the result of a QuantizeLinear. It keeps its name."""
    new, outputs = NetworkBuilder(given), dict(given.outputs)
    inner = {n.output: f"{n.output}/integers" for n in given.nodes if n.op in QUANTIZE}
    inner = {name: integers for name, integers in inner.items() if name in outputs}
    for node in given.nodes:
        new.add(node.renamed(inner))
        if node.output in inner:
            op, axis = DEQUANTIZE[QUANTIZE.index(node.op)], node.attributes.get("axis")
            new.op(op, inner[node.output], *node.inputs[1:], output=node.output, axis=axis)
            tensor = Tensor(np.dtype(np.float32), declared_shape(outputs[node.output]))
            outputs[node.output] = tensor.declared(node.output)
    return replace(new.result(), outputs=outputs)


def _with_wide_scales(given: Network) -> Network:
    """In float16, the product of an integer and its scale is rounded, and no longer shows them."""
    scales = (given.fixed_value(node.input(1)) for node in given.nodes if node.op in DEQUANTIZE)
    if not any(scale is not None and scale.dtype == np.float16 for scale in scales):
        return given
    editor = Editor(trace(given, {}))
    return editor.result() if list(widen_floats(editor)) else given


def _fixed_values(network: Network) -> dict[str, Array]:
    """Compute the weights and the parameters of the quantizers, which may be small graphs."""
    fixed = set(network.constants)
    for node in network.nodes:
        if fixed.issuperset(node.reads) and (node.reads or node.op == "Constant"):
            fixed.update(node.outputs)
    wanted: list[str] = []
    for node in network.nodes:
        if node.op in (*QUANTIZE, *DEQUANTIZE, "Clip"):
            wanted += [*node.inputs[1:], *([node.output] if node.op in DEQUANTIZE else [])]
    stored = {name: network.fixed_value(name) for name in wanted if name in fixed}
    values = {name: array for name, array in stored.items() if array is not None}
    if computed := [name for name in stored if name not in values]:
        part = without_dead_code(replace(network, inputs={}).with_outputs(computed))
        values |= Session(part, optimize=False, arena=False).run({})
    # Only the fact that these are fixed is needed.
    return {n.output: np.empty(0) for n in network.nodes if n.output in fixed} | values


def _levels(network: Network, node: Node, values: Mapping[str, Array], of: Levels | None) -> Levels:
    if not all(name in values for name in node.inputs[1:] if name):
        raise QuantkitError(f"{node} computes its scale at run time. {FIX}")
    scale = values[node.inputs[1]]
    if node.input(2):
        zero_point = values[node.inputs[2]]
    else:
        zero_point = np.zeros(scale.shape, of.zero_point.dtype if of else _type(network, node))
    if "int" not in zero_point.dtype.name:
        raise QuantkitError(f"{node} works in {zero_point.dtype}, not in integers. {FIX}")
    if node.op in QUANTIZE and not (np.isfinite(scale) & (scale > 0)).all():
        raise QuantkitError(f"{node} has a scale that is not above 0. Export the model again.")
    return Levels(scale.ravel(), zero_point.ravel())


def _type(network: Network, node: Node) -> np.dtype[np.generic]:
    """Return the integer type of a node that has no zero point."""
    if node.op in QUANTIZE:
        code = node.attributes.get("output_dtype")
        return helper.tensor_dtype_to_np_dtype(code) if code else np.dtype(np.uint8)
    source = node.inputs[0]
    if source in network.inputs:
        return Tensor.of(network.inputs[source].type).dtype or np.dtype(np.uint8)
    stored = network.fixed_value(source)
    return np.dtype(np.int8) if stored is None else stored.dtype


def _check_same(node: Node, first: Levels, second: Levels) -> None:
    if first.scale.size == second.scale.size and np.allclose(first.ends(), second.ends(), atol=0):
        return
    raise QuantkitError(f"{node} has another scale than its QuantizeLinear. {FIX}")


def _read_as_float(new: NetworkBuilder, node: Node, levels: Levels) -> str:
    """Spell out the DequantizeLinear of integers that come from an input."""
    if not levels.is_uniform:
        raise QuantkitError(f"{node} reads an input with a scale for each channel. {FIX}")
    new.prefix = node.output
    values = new.op("Cast", node.inputs[0], to=helper.np_dtype_to_tensor_dtype(np.dtype("f4")))
    shifted = new.op("Sub", values, float(levels.zero_point[0]))
    return new.op("Mul", shifted, levels.scale[0])


def _narrows(network: Network, clip: Node, values: Mapping[str, Array]) -> bool:
    """Whether a Clip is a part of the quantizer before it, as in PyTorch's range of 0 to 127."""
    quantizer = network.producer[clip.inputs[0]]
    is_own = quantizer.op in QUANTIZE and network.sole_reader(quantizer.output)
    are_fixed = all(name in values for name in clip.inputs[1:] if name)
    return bool(is_own and are_fixed and values[quantizer.inputs[1]].size == 1)


def _move_in_float(new: NetworkBuilder, node: Node, integers: Mapping[str, Levels]) -> Levels:
    """Add a node that works on a quantizer's integers. Return the levels that it passes on."""
    levels, sources = integers.get(node.input(0)), operands(node)
    if levels and node.op == "Cast" and _keeps_type(node, levels):
        new.op("Identity", node.inputs[0], output=node.output, name=node.name)
    elif levels and node.op != "Pad" and only_moves(new.network, node) and levels.is_uniform:
        if any(name not in integers or integers[name].ends() != levels.ends() for name in sources):
            raise QuantkitError(f"{node} joins integers of different scales. {FIX}")
        new.add(node)
    else:
        raise QuantkitError(f"{node} computes on the integers of a QuantizeLinear. {FIX}")
    return levels


def _keeps_type(cast: Node, levels: Levels) -> bool:
    return bool(helper.tensor_dtype_to_np_dtype(cast.attributes["to"]) == levels.zero_point.dtype)
