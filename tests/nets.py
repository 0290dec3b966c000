"""Small seeded networks, and ways to run them, for all the tests."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import quantkit
from quantkit.graph.network import Network
from quantkit.graph.shapes import trace
from quantkit.run.destination import write_digests

ROOT = Path(__file__).parents[1]
IMAGE = (1, 3, 12, 12)
UNEVEN_GAINS = np.geomspace(0.01, 2, 8)

needs_opset_24 = pytest.mark.skipif(
    onnxruntime.__version__ < "1.24", reason="this onnxruntime cannot run opset 24"
)


class Net:
    """A graph under construction. Methods take and give tensor names; arrays become constants."""

    def __init__(self, shape=IMAGE, opset=17, seed=0, dtype=np.float32):
        self.rng = np.random.default_rng(seed)
        self.opset, self.nodes, self.constants, self.inputs = opset, [], [], []
        self.shapes, self.dtype = {}, dtype
        self.x = self.input("x", shape, dtype)

    def input(self, name, shape, dtype=np.float32):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        self.shapes[name] = shape
        return name

    def const(self, value, name=None):
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, kind, *inputs, out=None, **attributes):
        names = [item if isinstance(item, str) else self.const(item) for item in inputs]
        outputs = out if isinstance(out, list) else [out or f"{kind.lower()}{len(self.nodes)}"]
        self.nodes.append(
            helper.make_node(kind, names, outputs, f"{outputs[0]}_node", **attributes)
        )
        return outputs if isinstance(out, list) else outputs[0]

    def weights(self, *shape):
        return self.rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)

    def conv(self, x, inputs, outputs, kernel=3, gains=1.0, **attributes):
        weight = self.weights(outputs, inputs // attributes.get("group", 1), kernel, kernel)
        weight, bias = (weight.T * gains).T, self.rng.uniform(-0.2, 0.2, outputs) * gains
        return self.op("Conv", x, weight, bias, **{"pads": [kernel // 2] * 4} | attributes)

    def swish(self, x, out=None):
        return self.op("Mul", x, self.op("Sigmoid", x), out=out)

    def model(self, *outputs):
        declared = [onnx.ValueInfoProto(name=name) for name in outputs or self.nodes[-1].output]
        graph = helper.make_graph(self.nodes, "net", self.inputs, declared, self.constants)
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in domains),
        ]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        model = onnx.shape_inference.infer_shapes(model)
        for output in model.graph.output:
            output.type.tensor_type.elem_type = output.type.tensor_type.elem_type or 1
            output.type.tensor_type.shape.SetInParent()
        del model.graph.value_info[:]
        return model

    def network(self, *outputs):
        return trace(Network.of(self.model(*outputs)), {})

    def save(self, *outputs, path="model.onnx"):
        onnx.save(self.model(*outputs), path)
        return path

    def feeds(self, count=8, seed=1):
        rng = np.random.default_rng(seed)
        return [
            {
                name: rng.uniform(-1, 1, shape).astype(self.dtype)
                for name, shape in self.shapes.items()
            }
            for _ in range(count)
        ]

    def calibrate(self, *outputs, feeds=None, **options):
        options = {"effort": "fast"} | options
        return quantkit.calibrate(self.save(*outputs), feeds or self.feeds(), **options)


def plain_net(shape=IMAGE, **options):
    net = Net(shape, **options)
    net.conv(net.op("Relu", net.conv(net.x, 3, 8, out="first"), out="hidden"), 8, 4, out="y")
    return net


def keyword_spotter(spelling, length="time"):
    """Depthwise and pointwise Conv1D, as torch exports them or as Paddle does."""
    net = Net((1, 10, length))
    net.shapes["x"] = (1, 10, 30)

    def layer(x, inputs, outputs, kernel, group=1):
        weight = (net.weights(outputs, inputs // group, kernel).T * np.geomspace(0.2, 3, outputs)).T
        bias, pad = net.rng.uniform(-0.2, 0.2, outputs), kernel // 2
        if spelling == "torch":
            y = net.op("Conv", x, weight, bias, group=group, pads=[pad, pad])
        else:
            data, kernels = (net.op("Unsqueeze", each, [2]) for each in (x, weight))
            y = net.op("Conv", data, kernels, group=group, pads=[0, pad, 0, pad])
            y = net.op("Squeeze", net.op("Add", y, net.op("Reshape", bias, [1, -1, 1, 1])), [2])
        norm = net.rng.uniform(0.5, 1.5, (4, outputs)) - [[0], [0.8], [1], [0]]
        return net.op("Relu", net.op("BatchNormalization", y, *norm))

    x = layer(net.x, 10, 16, 1)
    for _ in range(2):
        x = net.op("Add", x, layer(layer(x, 16, 16, 5, group=16), 16, 16, 1))
    frames = net.op("Transpose", x, perm=[0, 2, 1])
    net.op("Add", net.op("MatMul", frames, net.weights(3, 16).T), net.weights(3), out="y")
    return net


def run_model(model, feed, names=None, optimize=False):
    """In plain onnxruntime. `names` may be any of the model's tensors."""
    if not isinstance(model, onnx.ModelProto):
        model = model.to_proto() if isinstance(model, Network) else onnx.load(model)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    if names:
        del copy.graph.output[:]
        copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(copy.SerializeToString(), options).run(None, feed)


def sqnr(expected, actual):
    expected, actual = np.asarray(expected, float), np.asarray(actual, float)
    return 10 * np.log10(np.sum(expected**2) / max(np.sum((expected - actual) ** 2), 1e-30))


def write_images(folder="img", count=4, size=(12, 12)):
    Path(folder).mkdir(parents=True, exist_ok=True)
    rng, names = np.random.default_rng(0), [f"{folder}/{i}.png" for i in range(count)]
    for name in names:
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(name)
    Path("dataset.txt").write_text("\n".join(names) + "\n", encoding="utf-8")
    return names


def accept_edits(run):
    """List the digests of a run's files as they are now, after a test has edited them."""
    listed = json.loads(Path(run, "digests.json").read_bytes())["files"]
    write_digests(Path(run), [name for name in listed if Path(run, name).exists()])


def without_digests(run):
    """Make a run like those of the releases that kept neither digests nor inputs."""
    for name in ("digests.json", "inputs.npz"):
        Path(run, name).unlink(missing_ok=True)
    for name, keys in (("encodings.json", ["has_digests", "plan"]), ("samples.json", ["kept"])):
        content = json.loads(Path(run, name).read_bytes()) | {"version": 1}
        Path(run, name).write_text(json.dumps({k: v for k, v in content.items() if k not in keys}))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def command(*arguments, python=(), cwd=None):
    words = [sys.executable, *python, "-m", "quantkit", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, cwd=cwd, check=False)


def mixed_net(opset=17):
    net, gains = Net(opset=opset), UNEVEN_GAINS
    first = net.swish(net.conv(net.x, 3, 8, gains=gains, out="first"))
    second = net.op("Clip", net.conv(first, 8, 8, group=8, gains=1 / gains), 0.0, 6.0)
    third = net.conv(net.op("Relu", net.conv(second, 8, 8, group=2)), 8, 8, out="third")
    pooled = net.op("MaxPool", net.op("Add", third, second), kernel_shape=[6, 6], strides=[6, 6])
    net.op("MatMul", net.op("Flatten", pooled), net.weights(16, 32).T, out="y")
    return net


def skip_if_pools_are_wrong():
    """onnxruntime 1.23, the last for Python 3.10, does not count SAME pads from opset 19 on."""
    net = Net((1, 1, 1, 1), opset=19)
    net.op("AveragePool", net.x, auto_pad="SAME_UPPER", count_include_pad=1, kernel_shape=[2, 2])
    [mean] = run_model(net.model(), {"x": np.ones((1, 1, 1, 1), np.float32)})
    if mean.item() != 0.25:
        pytest.skip("this onnxruntime computes an AveragePool that counts its pads wrongly")
