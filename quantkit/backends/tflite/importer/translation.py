"""Translate the graph of a .tflite file to ONNX, one operator after another."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantkit.arrays import fits
from quantkit.backends.tflite.importer import elementwise, layers, moves, reductions
from quantkit.backends.tflite.importer.call import Call
from quantkit.backends.tflite.importer.contents import (
    constant_of,
    dtype_of,
    encoding_of,
    is_quantized,
)
from quantkit.backends.tflite.importer.draft import ELEMENTS, Draft
from quantkit.backends.tflite.importer.files import FileModel, FileOperator, FileTensor
from quantkit.backends.tflite.importer.schema import ACTIVATION
from quantkit.backends.tflite.importer.tables import DamagedError
from quantkit.backends.tflite.importer.values import IMAGE_RANK, Value
from quantkit.backends.tflite.tensors import Sizes
from quantkit.backends.tflite.values import SIGNATURE_KEY
from quantkit.errors import QuantkitError, located
from quantkit.formatting import shape_text
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network, Tensor
from quantkit.graph.provenance import BEFORE_QUANTIZE
from quantkit.loading.model_files import InputShapes
from quantkit.quant.encoding import Encodings
from quantkit.quant.lowering import lower

CONVERTERS = elementwise.CONVERTERS | layers.CONVERTERS | moves.CONVERTERS | reductions.CONVERTERS
OPSET, INT16_OPSET = 13, 21
# A float model may have these on its quantized weights, in front of a DEQUANTIZE.
READING_WEIGHTS = ("DENSIFY", "GATHER", "EMBEDDING_LOOKUP")
WINDOWS = ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D", "SPACE_TO_DEPTH")
KEEPING_AXES = (
    *elementwise.CONVERTERS,
    *("PAD", "PADV2", "MIRROR_PAD", "CONCATENATION", "SLICE", "STRIDED_SLICE"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
)


@dataclass(frozen=True)
class Held:
    """The tensor of the file that an ONNX tensor was made for, and how it holds the elements."""

    tensor: FileTensor
    value: Value


@dataclass(frozen=True)
class Translation:
    network: Network
    held: Mapping[str, Held]  # for the inputs, and the results of the file's operators


def translate(model: FileModel, shapes: InputShapes) -> Translation:
    translator = _Translator(model, shapes)
    for operator in model.operators:
        with located(operator):
            translator.add(operator)
    return translator.finish()


class _Translator:
    def __init__(self, model: FileModel, shapes: InputShapes) -> None:
        self.model, self.is_quantized = model, _computes_in_integers(model)
        computed = [*model.inputs, *(y for each in model.operators for y in each.outputs)]
        if len(set(computed)) < len(computed):
            raise DamagedError("it writes a tensor twice")
        inputs = {x.name: Tensor(dtype_of(x), _input_shape(x, shapes)) for x in model.inputs}
        has_16_bits = any(each.type == "int16" and is_quantized(each) for each in computed)
        opset, names = INT16_OPSET if has_16_bits else OPSET, (each.name for each in computed)
        self.draft = draft = Draft(opset, inputs, names, model.allowance)
        self.values: dict[FileTensor, Value] = {}
        self.held: dict[str, Held] = {}
        images = _images(model)
        for tensor in model.inputs:
            draft.prefix, value = tensor.name, Value.of(draft, tensor.name)
            self.held[tensor.name] = Held(tensor, value)
            if encoding := encoding_of(tensor):
                draft.encodings[tensor.name] = encoding
            is_image = tensor in images and value.rank == IMAGE_RANK
            self.values[tensor] = value.to(layers.NCHW) if is_image else value

    def add(self, operator: FileOperator) -> None:
        self.draft.prefix = operator.outputs[0].name
        try:
            with np.errstate(all="ignore"):
                self._add(operator)
        except (ValueError, LookupError, TypeError, ArithmeticError) as error:
            known = (self.values[x].shape for x in operator.inputs if x in self.values)
            raise QuantkitError(
                f"its options and its inputs ({', '.join(map(shape_text, known))}) do not fit each "
                "other. Check --input-shape, or convert the model again."
            ) from error

    def _add(self, operator: FileOperator) -> None:
        call = Call(self.draft, operator, [self._read(x) if x else None for x in operator.inputs])
        results = CONVERTERS[operator.code](call)
        results = [results] if isinstance(results, Value) else results
        for tensor, value in zip(operator.outputs, results, strict=True):
            if call.option(ACTIVATION):
                value = elementwise.activated(
                    elementwise.FUSED_ACTIVATIONS[call.option(ACTIVATION)], value
                )
            if value.dtype != dtype_of(tensor):
                raise QuantkitError(f"quantkit cannot read it with a result of type {tensor.type}.")
            self.values[tensor] = value = self._rounded(value, tensor)
            self.held.setdefault(self.draft.before_views(value.tensor), Held(tensor, value))

    def _read(self, tensor: FileTensor) -> Value:
        if tensor not in self.values:
            if tensor.data is None:
                raise DamagedError(f"nothing before it makes the tensor {tensor.name!r}")
            constant = self.draft.stored(constant_of(tensor, self.model.allowance))
            self.values[tensor] = Value.of(self.draft, constant)
        return self.values[tensor]

    def _rounded(self, value: Value, tensor: FileTensor) -> Value:
        """Give the value the encoding that the file has for it."""
        draft, source = self.draft, self.draft.before_views(value.tensor)
        if value.is_constant and source in draft.integers:
            return value
        encoding = encoding_of(tensor) if self.is_quantized else None
        if encoding is None or draft.encodings.get(source) == encoding:
            return value
        if value.is_constant:
            return value.holding(draft.stored(encoding.stored(draft.constants[source])))
        if source in self.held:  # Its other readers need it as it is.
            value = value.map("Identity")
        draft.encodings[draft.before_views(value.tensor)] = encoding
        return value

    def finish(self) -> Translation:
        """Add the outputs, and give the tensors the names that they have in the file."""
        draft, ports = self.draft, set(self.model.outputs)
        held = {name: each for name, each in self.held.items() if name not in draft.constants}
        held = {name: each for name, each in held.items() if name == each.value.tensor}
        names = {name: each.tensor.name for name, each in held.items() if each.tensor not in ports}
        outputs: dict[str, str] = {}
        for tensor in self.model.outputs:
            name = self._output(tensor, outputs)
            outputs[name] = tensor.name
            held.setdefault(name, Held(tensor, Value.of(draft, name)))
        names |= outputs

        nodes = [node.renamed(names) for node in draft.nodes]
        nodes = [node.changed(name=node.output) for node in nodes]
        declared = {new: draft.tensors[old].declared(new) for old, new in outputs.items()}
        network = without_dead_code(replace(draft.result(), nodes=nodes, outputs=declared))
        present = {*network.inputs, *network.producer}
        if self.is_quantized:
            network = _lowered(network, self._encodings(names).only(present | {*network.constants}))
        network = network.with_metadata(SIGNATURE_KEY, json.dumps(self.model.signature))
        return Translation(
            network.with_header(producer_name="TFLite", producer_version=self.model.description),
            {names.get(n, n): each for n, each in held.items() if names.get(n, n) in present},
        )

    def _output(self, tensor: FileTensor, taken: Collection[str]) -> str:
        """Return a tensor in the file's layout, which can take the output's name."""
        draft, value = self.draft, self.values.get(tensor)
        if value is None or value.is_constant or tensor in self.model.inputs:
            raise QuantkitError(
                f"its output {tensor.name!r} is not computed from the inputs. "
                "Leave it out with --outputs."
            )
        draft.prefix = tensor.name
        name = value.plain()
        return draft.copied(name) if name in draft.network.inputs or name in taken else name

    def _encodings(self, names: Mapping[str, str]) -> Encodings:
        draft = self.draft
        sources = {name: draft.before_views(name) for name in (*draft.encodings, *draft.views)}
        tensors = {
            names.get(n, n): draft.encodings[s] for n, s in sources.items() if s in draft.encodings
        }
        return Encodings(tensors, draft.integers)


def _lowered(network: Network, encodings: Encodings) -> Network:
    """Return the QDQ graph. An Identity was only the place of a QuantizeLinear."""
    model = lower(network, encodings)
    copies = (node for node in model.nodes if node.op == "Identity")
    sources = {n.output: n.inputs[0] for n in copies if n.output.endswith(BEFORE_QUANTIZE)}
    return replace(
        model, nodes=[n.renamed(sources) for n in model.nodes if n.output not in sources]
    )


def _computes_in_integers(model: FileModel) -> bool:
    results = (
        y for each in model.operators if each.code not in READING_WEIGHTS for y in each.outputs
    )
    return any(map(is_quantized, (*model.inputs, *results)))


def _images(model: FileModel) -> set[FileTensor | None]:
    """Return the tensors that reach a convolution or a pool with their axes as they are."""
    images: set[FileTensor | None] = set()
    for operator in reversed(model.operators):
        if operator.code in WINDOWS or (
            operator.code in KEEPING_AXES and operator.outputs[0] in images
        ):
            images.update(operator.inputs)
    return images


def _input_shape(tensor: FileTensor, shapes: InputShapes) -> Sizes:
    """The graph gets fixed shapes. The file has the size 1 for an axis that may have any."""
    dynamic = tuple(
        None if axis in tensor.dynamic_axes else n for axis, n in enumerate(tensor.shape)
    )
    shape = shapes.get(tensor.name) or shapes.get("")
    if not (shape and fits(shape, dynamic)):
        shape = tensor.shape
        if any(new is None and old == 1 for new, old in zip(dynamic[1:], shape[1:], strict=True)):
            raise QuantkitError(
                f"the input {tensor.name!r} is {shape_text(dynamic)}. "
                "Give its sizes with --input-shape."
            )
    size = Tensor(shape=shape).size
    if not size:
        raise DamagedError(f"the input {tensor.name!r} is empty")
    ELEMENTS.check(size, f"the input {tensor.name!r}")
    return shape
