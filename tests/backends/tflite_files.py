"""Build small .tflite files with LiteRT's schema, and run them, without quantkit's writer."""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

SAME, VALID, RELU, RELU6 = 0, 1, 1, 3


def table(kind, /, **fields):
    made = getattr(schema, f"{kind}T")()
    assert vars(made).keys() >= fields.keys(), kind
    vars(made).update(fields)
    return made


class Index(int):
    """The number of a tensor. Any other input of an operator becomes a constant."""


class File:
    """Computed tensors are declared with four axes of size 1: LiteRT infers their shapes."""

    def __init__(self, shape=(1, 6, 8, 4), **declared):
        self.tensors, self.operators, self.codes = [], [], []
        self.buffers, self.rng = [schema.BufferT()], np.random.default_rng(0)
        self.x = self.tensor(shape, **{"name": "x"} | declared)
        self.inputs = [self.x]

    def tensor(self, shape, dtype="float32", scale=None, zero=0, axis=0, **fields):
        if scale is not None:
            zeros = np.full(np.size(scale), zero, np.int64)
            scales = {"scale": np.float32(scale).ravel(), "zeroPoint": zeros}
            fields["quantization"] = table(
                "QuantizationParameters", **scales, quantizedDimension=axis
            )
        fields = {"name": f"t{len(self.tensors)}", "shape": list(shape)} | fields
        self.tensors.append(
            table("Tensor", type=getattr(schema.TensorType, dtype.upper()), **fields)
        )
        return Index(len(self.tensors) - 1)

    def constant(self, values, dtype=None, shape=None, **declared):
        array = np.asarray(values)
        array = array.astype({"float64": "f4", "int64": "i4"}.get(array.dtype.name, array.dtype))
        self.buffers.append(table("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        declared["buffer"] = len(self.buffers) - 1
        return self.tensor(shape or array.shape, dtype or array.dtype.name, **declared)

    def weights(self, *shape):
        return self.rng.normal(0, 0.3, shape)

    def op(self, code, *inputs, options=None, count=1, out=None, custom=None, **fields):
        """`options` names the table of the `fields`, and `out` declares the results."""
        inputs = [x if isinstance(x, Index) else self.constant(x) for x in inputs]
        outputs = [self.tensor(**{"shape": [1] * 4} | (out or {})) for _ in range(count)]
        number = getattr(schema.BuiltinOperator, code, schema.BuiltinOperator.CUSTOM)
        numbers = {"builtinCode": number, "deprecatedBuiltinCode": min(number, 127)}
        numbers["version"] = 2 if code == "BROADCAST_TO" else 1  # It has no first one.
        self.codes.append(table("OperatorCode", customCode=code, **numbers))
        operator = table(
            "Operator", opcodeIndex=len(self.operators), inputs=inputs, outputs=outputs
        )
        operator.customOptions = custom
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = table(f"{options}Options", **fields)
        self.operators.append(operator)
        return outputs if count > 1 else outputs[0]

    def conv(self, x, inputs=4, outputs=4, kernel=(3, 3), **fields):
        parameters = self.weights(outputs, *kernel, inputs), self.weights(outputs)
        fields = {"strideH": 1, "strideW": 1} | fields
        return self.op("CONV_2D", x, *parameters, options="Conv2D", **fields)

    def save(self, path="model.tflite", outputs=None, signature=None):
        outputs = outputs or self.operators[-1].outputs
        ports = {"inputs": self.inputs, "outputs": outputs}
        graph = table("SubGraph", tensors=self.tensors, operators=self.operators, **ports)
        model = table("Model", version=3, operatorCodes=self.codes, subgraphs=[graph])
        model.buffers = self.buffers
        if signature:
            maps = {
                side: [table("TensorMap", name=signature[i], tensorIndex=i) for i in numbers]
                for side, numbers in ports.items()
            }
            model.signatureDefs = [table("SignatureDef", signatureKey="serving_default", **maps)]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        Path(path).write_bytes(builder.Output())
        return Path(path)


def in_litert(path, arrays, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
    """Take and return real values, whatever the types of the ports are."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType[kernels])
    for port, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()
    for port, array in zip(interpreter.get_input_details(), arrays, strict=True):
        scale, zero = port["quantization"]
        if scale:
            limits = np.iinfo(port["dtype"])
            array = (np.rint(array / np.float32(scale)) + zero).clip(limits.min, limits.max)
        interpreter.set_tensor(port["index"], array.astype(port["dtype"]))
    interpreter.invoke()
    results = []
    for port in interpreter.get_output_details():
        (scale, zero), array = port["quantization"], interpreter.get_tensor(port["index"])
        results.append((np.float32(array) - zero) * np.float32(scale) if scale else array)
    return results
