"""Convert a quantized network to a TFLite graph, one fused op after another."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from quantkit.backends.tflite.converters import CONVERTERS
from quantkit.backends.tflite.converters.elementwise import clamp_bounds, clamped, write_function
from quantkit.backends.tflite.converters.node_call import (
    NodeCall,
    Unwritable,
    fixed_shape,
    plain_format,
)
from quantkit.backends.tflite.converters.norms import normalized
from quantkit.backends.tflite.float_kernels import use_float_kernels
from quantkit.backends.tflite.platforms import PLATFORMS, Platform
from quantkit.backends.tflite.tensors import (
    FLOAT,
    Format,
    Operator,
    Sizes,
    Tensor,
    reshaped_copy,
)
from quantkit.backends.tflite.values import NHWC, SIGNATURE_KEY, Layout, Value, pick
from quantkit.backends.tflite.views import separate_views
from quantkit.graph.cut import function_of, run_node
from quantkit.graph.network import Network, Node
from quantkit.graph.norms import NormParts
from quantkit.graph.operators.table import Kind, operator
from quantkit.graph.passes.decompose import decomposed
from quantkit.graph.queries import kind_of
from quantkit.graph.shapes import trace
from quantkit.methods.rewrites.unrolling import is_plain, unroll
from quantkit.quant.encoding import Encoding, Encodings
from quantkit.targets.plan import FusedOp
from quantkit.targets.planner import fuse
from quantkit.targets.target import Target

MOST_STEPS = 512  # of an LSTM or a GRU; each is about 20 operators


@dataclass(frozen=True)
class Graph:
    """A TFLite graph. All keys are the names of the ONNX tensors."""

    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    values: Mapping[str, Value]  # the network's tensors; no operator may need some of them
    refused: Mapping[Node, str]  # the nodes that could not be written, with the reason
    signature: Mapping[str, str] = field(default_factory=dict)  # other names for some ports

    @cached_property
    def operators(self) -> list[Operator]:
        """The operators that the outputs need, in the order of execution."""
        found = _sources(value.tensor for value in self.outputs.values())
        return sorted(found, key=lambda operator: operator.number)

    @cached_property
    def names(self) -> dict[Tensor, str]:
        """Every tensor, in the order of the file, with a name that no other has."""
        given = {value.tensor: name for name, value in reversed(list(self.values.items()))}
        names = {v.tensor: name for name, v in (*self.inputs.items(), *self.outputs.items())}
        taken = set(names.values())
        for number, each in enumerate(self.operators):
            for place, tensor in enumerate((*each.outputs, *each.inputs)):
                if tensor in names:
                    continue
                name = given.get(tensor, f"{each.code.lower()}_{number}/{place}")
                while name in taken:
                    name += "_"
                names[tensor] = name
                taken.add(name)
        return names

    @cached_property
    def purposes(self) -> dict[Operator, str]:
        """For each operator, the first tensor of the network that needs it."""
        found: dict[Operator, str] = {}
        for name, value in (*self.values.items(), *self.outputs.items()):
            found |= dict.fromkeys(_sources([value.tensor], found), name)
        return found

    def count(self, code: str) -> int:
        return sum(operator.code == code for operator in self.operators)


def _sources(tensors: Iterable[Tensor], known: Collection[Operator] = ()) -> set[Operator]:
    """Return the operators that compute these tensors, back to the `known` ones."""
    found: set[Operator] = set()
    pending = list(tensors)
    while pending:
        source = pending.pop().source
        if source and source not in found and source not in known:
            found.add(source)
            pending += source.inputs
    return found


class Writer:
    """The TFLite values of a network's tensors, and the reasons why some nodes have none."""

    def __init__(
        self,
        network: Network,
        encodings: Encodings,
        inputs: Mapping[str, Value],
        platform: Platform,
    ) -> None:
        self.network, self.encodings, self.platform = network, encodings, platform
        self.values = dict(inputs)
        self.refused: dict[Node, str] = {}
        self._unknown: set[str] = set()  # the results of refused nodes that have no fixed shape

    def read(self, name: str) -> Value:
        if name in self.values:
            return self.values[name]
        stored = self.encodings.constants.get(name)
        if stored and not stored.scale.ndim:
            integers = stored.integers
            encoding = Encoding(float(stored.scale), int(stored.zero_point), integers.dtype.name)  # type: ignore[arg-type]
            return Value.plain(Tensor(integers.shape, encoding, data=integers))
        array = stored.values() if stored else self.network.constants[name]
        return Value.of(array, plain_format(array.dtype))

    def write(self, fused: FusedOp) -> None:
        reads = (name for node in fused.nodes for name in node.reads)
        if self._unknown.isdisjoint(reads):
            try:
                self._write(fused)
                return
            except Unwritable as reason:
                self.refused[fused.nodes[0]] = str(reason)
        for name in fused.outputs:  # Go on, to find the other nodes that cannot be written.
            shape = self.network.tensors[name].sizes
            if shape is None:
                self._unknown.add(name)
            format = self.encodings.tensors.get(name) or FLOAT
            self.values[name] = Value.plain(Tensor(shape or (), format))

    def _write(self, fused: FusedOp) -> None:
        first, last = fused.nodes[0], fused.nodes[-1]
        call = self._call(first, self._result_encoding(fused))
        if first.output not in self.network.live:
            self._evaluate(fused)
        elif fused.is_integer_norm and call.encoding:
            x, parts = (
                self.read(fused.data(self.network)[0]),
                NormParts.of(self.network, fused.nodes),
            )
            self._store(last.output, normalized(x, parts, call.encoding))
        elif fused.layer and call.encoding:
            y = CONVERTERS[first.op](replace(call, bias=fused.layer.bias or ""))
            assert isinstance(y, Value)
            if last.output != fused.layer.output:
                if kind_of(last) is not Kind.CLAMP:
                    raise Unwritable(f"TFLite cannot fuse a {last.op} into a layer")
                y = clamped(y, *clamp_bounds(self._call(last)), self.platform)
            self._store(last.output, y)
        elif not self._write_function(fused, call):
            for node in fused.nodes:
                self._write_node(call if len(fused.nodes) == 1 else self._call(node))

    def _write_function(self, fused: FusedOp, call: NodeCall) -> bool:
        first = fused.nodes[0]
        is_function = kind_of(first) is Kind.POINTWISE and first.op not in CONVERTERS
        if not (is_function or fused.is_decomposed_activation):
            return False
        x = self.read(fused.data(self.network)[0])
        function = function_of(self.network, fused.nodes)
        y = write_function(call, x if call.encoding else x.to(FLOAT), function)
        if y:
            self._store(fused.outputs[0], y)
        return y is not None

    def _write_node(self, call: NodeCall) -> None:
        results = CONVERTERS.get(call.node.op, _decomposition)(call)
        values = [results] if isinstance(results, Value) else results
        for name, value in zip(call.node.outputs, values, strict=True):
            self._store(name, value)

    def _evaluate(self, fused: FusedOp) -> None:
        """Compute a constant that was too large to be folded."""
        for node in fused.nodes:
            shapes = (name for name in node.reads if name in self.network.live)
            feed = {n: np.zeros(fixed_shape(self.network, n), np.float32) for n in shapes}
            results = run_node(self.network, node, feed)
            self.network = replace(self.network, constants={**self.network.constants, **results})

    def _store(self, name: str, value: Value) -> None:
        assert value.shape == fixed_shape(self.network, name), (name, value.shape)
        encoding = self.encodings.tensors.get(name)
        self.values[name] = value.to(encoding) if encoding else value

    def _result_encoding(self, fused: FusedOp) -> Encoding | None:
        """Return the encoding of the result, if the fused op can be computed in integers."""
        first, quantized = fused.nodes[0], self.encodings
        inputs = [*fused.data(self.network), *([fused.layer.weight] if fused.layer else [])]
        has_kernel = kind_of(first) or fused.is_decomposed_activation or fused.is_integer_norm
        has_integers = all(n in quantized.tensors or n in quantized.constants for n in inputs)
        is_computed = kind_of(first) is Kind.LAYER and not fused.layer and first.op != "MatMul"
        is_integer = has_kernel and has_integers and not is_computed
        return quantized.tensors.get(fused.outputs[0]) if is_integer else None

    def _call(self, node: Node, encoding: Encoding | None = None) -> NodeCall:
        return NodeCall(self.network, self.encodings, node, self.read, self.platform, encoding)


def to_graph(
    network: Network,
    encodings: Encodings,
    target: Target,
    images: Mapping[str, str],
    planned: Sequence[FusedOp] = (),
) -> Graph:
    """`images` has the layout of each image input, such as "nchw". These all become NHWC.

    Any other input of four axes has its channels last if that saves a TRANSPOSE. An output may be
    fed back as a state, so the ports of one shape have one layout. A model that came as a .tflite
    file keeps the layouts of its ports.
    """
    unrolled = _unrolled(network)
    # A run's plan does not have the operators of the unrolled steps.
    fused_ops = planned if planned and unrolled is network else fuse(unrolled, target)
    network, platform = unrolled, PLATFORMS[target.platform]
    shapes = {name: network.tensors[name].sizes for name in network.inputs}
    signature = network.metadata.get(SIGNATURE_KEY)

    def written(channels_last: Collection[Sizes | None]) -> Graph:
        inputs = {}
        for name, shape in shapes.items():
            is_moved = shape in channels_last and images.get(name) != "nhwc"
            inputs[name] = input_value(network, encodings, name, NHWC if is_moved else None)
        writer = Writer(network, encodings, inputs, platform)
        for fused in fused_ops:
            writer.write(fused)
        outputs = _outputs(writer, inputs, may_move=not signature)
        return Graph(inputs, outputs, writer.values, writer.refused, json.loads(signature or "{}"))

    chosen = {shapes[name] for name, layout in images.items() if layout == "nchw" and not signature}
    best, decided = written(chosen), {shapes[name] or () for name in images}
    for shape in sorted({s for s in shapes.values() if s and len(s) == 4} - decided):
        if signature or not best.count("TRANSPOSE"):
            break
        other = written({*chosen, shape})
        if other.count("TRANSPOSE") < best.count("TRANSPOSE"):
            best, chosen = other, {*chosen, shape}
    use_float_kernels(best.operators, platform)
    best = replace(best)  # The copy lists its operators anew.
    outputs = [value.tensor for value in best.outputs.values()]
    # A file for no platform may go to an Edge TPU, which has no LEAKY_RELU.
    separate_views(best.operators, outputs, has_leaky_relu=bool(target.platform))
    return replace(best)


def input_value(network: Network, encodings: Encodings, name: str, layout: Layout | None) -> Value:
    """Return a graph input, stored in this layout or else in ONNX's own."""
    shape, dtype = network.tensors[name].sizes, network.tensors[name].dtype
    if shape is None or dtype is None or dtype.kind not in "biuf":
        raise Unwritable(f"input {name!r} is not an array of numbers with a fixed shape")
    reader = network.sole_reader(name)
    if dtype.kind == "f" and reader and reader.op == "Cast":
        name = reader.output  # A float16 input is quantized after its Cast.
    if dtype in (np.uint8, np.int8):  # Raw pixels are quantized values with a scale of 1.
        format: Format = Encoding(1.0, 0, "uint8" if dtype == np.uint8 else "int8")
    else:
        format = encodings.tensors.get(name) or plain_format(dtype)
    layout = layout or tuple(range(len(shape)))
    return Value(Tensor(pick(shape, layout), format), layout)


def _unrolled(network: Network) -> Network:
    """Replace the recurrent layers that the run left in float by the operators of their steps."""
    recurrent = (node for node in network.nodes if is_plain(network, node))
    steps = {node: (network.tensors[node.inputs[0]].sizes or (0,))[0] for node in recurrent}
    steps = {node: count for node, count in steps.items() if 0 < count <= MOST_STEPS}
    return trace(unroll(network, steps).network, {}) if steps else network


def _outputs(writer: Writer, inputs: Mapping[str, Value], may_move: bool) -> dict[str, Value]:
    """Give each output a tensor of its own: channels last if it is computed so, with four axes."""
    input_layouts = {value.shape: value.layout for value in inputs.values()}
    outputs: dict[str, Value] = {}
    for name in writer.network.outputs:
        value = writer.read(name)
        layout = tuple(range(value.rank))
        if may_move and value.rank == 4 and value.is_stored_like(NHWC):
            layout = NHWC if value.layout == NHWC or not value.is_stored_like(layout) else layout
        layout = input_layouts.get(value.shape, layout)
        tensor = value.stored_as(layout)
        if not tensor.source or any(tensor is other.tensor for other in outputs.values()):
            tensor = reshaped_copy(tensor, tensor.shape)
        outputs[name] = Value(tensor, layout)
    return outputs


def _decomposition(call: NodeCall) -> list[Value]:
    """Write an operator that has no converter, as the float operators of its decomposition."""
    node = call.node
    if not operator(node.op).decomposition:
        raise Unwritable("it has no form in TFLite")
    if call.encoding:  # The parts would need encodings of their own.
        raise Unwritable('a quantized Sum or Mean needs the pass "sums_as_adds" in its target')
    inputs = {name: call.input(index) for index, name in enumerate(node.inputs) if name}
    parts = decomposed(call.network, node, {name: x.shape for name, x in inputs.items()})
    writer = Writer(parts, Encodings(), inputs, call.platform)
    for part in parts.nodes:
        writer.write(FusedOp((part,)))
    for reason in writer.refused.values():
        raise Unwritable(reason)
    return [writer.read(name) for name in node.outputs]
