"""Import each TFLite operator, and compare the graph's results with LiteRT's."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as litert_schema
from nets import sqnr
from tflite_cases import FLOAT, PARTLY_FLOAT, QUANTIZED
from tflite_files import RELU, RELU6, SAME, VALID, File, Index, in_litert, table
from tflite_runs import Sampled, cached_target

from quantkit.backends.tflite.importer import readable_model, schema
from quantkit.backends.tflite.importer.tables import fields_of
from quantkit.backends.tflite.importer.translation import CONVERTERS, translate
from quantkit.backends.tflite.tensors import KERNELS
from quantkit.backends.tflite.writer import to_graph
from quantkit.graph.load import is_quantized
from quantkit.graph.network import declared_shape
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace
from quantkit.quant.encoding import Encodings

WRITTEN = QUANTIZED | PARTLY_FLOAT | FLOAT
TARGETS = ("tflite", "tflite-uint8", "tflite-16x8")
INT32, BOOLEAN, OMITTED = {"dtype": "int32"}, {"dtype": "bool"}, Index(-1)


def imported(path):
    network = translate(readable_model(path), {}).network
    onnx.checker.check_model(network.to_proto(), full_check=True)
    return network


def agreement(path, network, arrays=None, **kernels):
    """The worst output's SQNR. The shapes must be equal."""
    rng, shapes = np.random.default_rng(1), map(declared_shape, network.inputs.values())
    arrays = arrays or [rng.standard_normal(shape, np.float32) for shape in shapes]
    found = Session(network, optimize=False).run(dict(zip(network.inputs, arrays, strict=True)))
    expected = in_litert(path, arrays, **kernels)
    assert [array.shape for array in found.values()] == [array.shape for array in expected]
    return min(map(sqnr, expected, found.values()))


def transposes_written(network):
    graph = to_graph(trace(network, {}), Encodings(), cached_target("tflite"), {})
    assert graph.refused == {}
    return graph.count("TRANSPOSE")


@pytest.mark.parametrize("name", WRITTEN)
def test_our_own_export_is_read_back(name):
    """In float, or in one of the integer types. The cases take turns."""
    turn = list(WRITTEN).index(name) % (len(TARGETS) + 1)
    quantized = name == "Resize cubic" or (name not in FLOAT and turn < len(TARGETS))
    model = Sampled(WRITTEN[name](), quantized).written(TARGETS[turn % len(TARGETS)], quantized)
    (path := Path("model.tflite")).write_bytes(model.file)
    network = imported(path)
    arrays = [model.feed[port].transpose(x.layout) for port, x in model.graph.inputs.items()]
    assert agreement(path, network, arrays) > (28 if quantized else 90)
    assert is_quantized(network) == any(tensor.encoding for tensor in model.graph.names)
    assert quantized or transposes_written(network) <= model.graph.count("TRANSPOSE")


def test_each_operator_of_the_writer_has_a_converter():
    assert KERNELS.keys() - CONVERTERS.keys() == set()


def after_conv(code, *inputs, **options):
    """The operator gets an image whose channels are first."""
    return lambda file: file.op(code, file.conv(file.x), *inputs, **options)


def dense(file, x, inputs, outputs=5, **fields):
    parameters = file.weights(outputs, inputs), file.weights(outputs)
    return file.op("FULLY_CONNECTED", x, *parameters, options="FullyConnected", **fields)


def flattened(file):
    """Keras computes the shape, for any size of batch."""
    x = file.conv(file.x, fusedActivationFunction=RELU6)
    shape = file.op("SHAPE", x, options="Shape", outType=2, out=INT32)
    first = {"options": "StridedSlice", "shrinkAxisMask": 1, "out": INT32}
    batch = file.op("STRIDED_SLICE", shape, [0], [1], [1], **first)
    sizes = file.op("PACK", batch, -1, options="Pack", valuesCount=2, out=INT32 | {"shape": [2]})
    dense(file, file.op("RESHAPE", x, sizes), 6 * 8 * 4, fusedActivationFunction=RELU)


def upsampled(file):
    x = file.op("TILE", file.op("EXPAND_DIMS", file.conv(file.x), 2), [1, 1, 2, 1, 1])
    x = file.op("EXPAND_DIMS", file.op("RESHAPE", x, [1, 12, 8, 4]), 3)
    file.conv(file.op("RESHAPE", file.op("TILE", x, [1, 1, 1, 3, 1]), [1, 12, 24, 4]))


def dilated(file):
    x = file.op("SPACE_TO_BATCH_ND", file.x, [2, 3], [[2, 2], [3, 4]])
    file.op("BATCH_TO_SPACE_ND", file.conv(x, padding=VALID), [2, 3], [[0, 0], [0, 1]])


def dilated_1d(file):
    x = file.op("SPACE_TO_BATCH_ND", file.op("RESHAPE", file.x, [1, 48, 4]), [2], [[4, 0]])
    x = file.conv(file.op("EXPAND_DIMS", x, -3), kernel=(1, 3), padding=VALID)
    file.op("BATCH_TO_SPACE_ND", file.op("RESHAPE", x, [-1, 24, 4]), [2], [[0, 0]])


def squeeze_and_excite(file):
    x = file.conv(file.x)
    means = file.op("RESHAPE", file.op("MEAN", x, [1, 2], options="Reducer"), [1, 1, 1, 4])
    file.conv(file.op("MUL", x, file.op("RELU_0_TO_1", file.conv(means, kernel=(1, 1)))))


def normalized_input(file):
    x = file.op("ADD", file.op("MUL", file.x, 0.5), file.weights(4))
    file.conv(file.op("PAD", x, [[0, 0], [0, 1], [0, 1], [0, 0]]), padding=VALID, strideH=2)


def shuffled(file):
    groups = file.op("TRANSPOSE", file.op("RESHAPE", file.conv(file.x), [48, 2, 2]), [0, 2, 1])
    file.conv(file.op("RESHAPE", groups, [1, 6, 8, 4]))


def stacked(file):
    x = file.op("RESHAPE", file.x, [6, 8, 4])
    steps = file.op("UNPACK", x, options="Unpack", num=8, axis=1, count=8)
    x = file.op("PACK", *steps[::-1], options="Pack", valuesCount=8, axis=1)
    dense(file, x, 4, keepNumDims=True)


def transposed_conv(padding, sizes):
    def write(file):
        window = {"options": "TransposeConv", "padding": padding, "strideH": 2, "strideW": 3}
        file.op("TRANSPOSE_CONV", [1, *sizes, 5], file.weights(5, 3, 2, 4), file.x, **window)

    return write


def conv_3d(file):
    x, strides = file.op("RESHAPE", file.x, [1, 3, 4, 8, 2]), {"strideH": 1, "strideW": 2}
    weight = file.weights(2, 3, 1, 2, 5)
    file.op("CONV_3D", x, weight, file.weights(5), options="Conv3D", strideD=1, **strides)


def selected(file):
    rows = file.op("RESHAPE", file.conv(file.x), [6, 32])
    means = file.op("MEAN", rows, [1], options="Reducer")
    file.op("SELECT", file.op("LESS", means, 0.0, out=BOOLEAN), rows, file.op("ZEROS_LIKE", rows))


def integer_division(file):
    x = file.op("CAST", file.op("MUL", file.x, 20.0), out=INT32)
    file.op("DIV", file.op("FLOOR_DIV", x, -3, out=INT32), 2, out=INT32)


def sparse(file):
    """Blocks of 1 x 2, of which some are left out."""

    def level(size=0, segments=None, indices=None):
        if size:
            return table("DimensionMetadata", denseSize=size)
        lists = {"arraySegments": table("Int32Vector", values=segments), "arraySegmentsType": 1}
        lists |= {"arrayIndices": table("Uint8Vector", values=indices), "arrayIndicesType": 3}
        return table("DimensionMetadata", format=1, **lists)

    levels = [level(3), level(0, [0, 1, 1, 3], [1, 0, 1]), level(2)]
    form = table("SparsityParameters", traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels)
    stored = file.constant(np.float16(file.weights(6)), shape=(3, 4), sparsity=form)
    weight = file.op("DEQUANTIZE", file.op("DENSIFY", stored, out={"dtype": "float16"}))
    file.op("FULLY_CONNECTED", file.x, weight, OMITTED, options="FullyConnected")


def resize(code, sizes, **fields):
    return after_conv(
        f"RESIZE_{code.upper()}", sizes, options="Resize" + code.title().replace("_", ""), **fields
    )


def strided(*parameters, **masks):
    return after_conv("STRIDED_SLICE", *parameters, options="StridedSlice", **masks)


# What other converters write, and ours does not.
FOREIGN = {
    "flattened": flattened,
    "upsampled": upsampled,
    "dilated": dilated,
    "dilated 1-D": dilated_1d,
    "squeeze and excite": squeeze_and_excite,
    "normalized input": normalized_input,
    "shuffled": shuffled,
    "stacked": stacked,
    "transposed conv, same": transposed_conv(SAME, (11, 24)),
    "transposed conv, valid": transposed_conv(VALID, (14, 23)),
    "conv 3-D": conv_3d,
    "dense on each pixel": lambda file: dense(file, file.conv(file.x), 4),
    "dense on each row": lambda file: dense(file, file.conv(file.x), 32),
    "selected": selected,
    "integer division": integer_division,
    "sparse": sparse,
    "products": lambda file: file.op(
        "BATCH_MATMUL", file.x, file.weights(5, 8), options="BatchMatMul", adjX=True, adjY=True
    ),
    "softmax": after_conv("SOFTMAX", options="Softmax", beta=0.5),
    "l2": after_conv("L2_NORMALIZATION", options="L2Norm"),
    "lrn": after_conv(
        "LOCAL_RESPONSE_NORMALIZATION",
        options="LocalResponseNormalization",
        radius=1,
        bias=2.0,
        alpha=0.3,
        beta=0.6,
    ),
    **{code: after_conv(code) for code in ("SQUARE", "RELU_N1_TO_1")},
    **{code: after_conv(code, [0.3, -2, 1, 5]) for code in ("SQUARED_DIFFERENCE", "FLOOR_MOD")},
    "sum of three": lambda file: file.op("ADD_N", file.x, file.conv(file.x), file.x),
    "split": lambda file: file.op(
        "SPLIT", -1, file.conv(file.x), options="Split", numSplits=2, count=2
    ),
    "split by sizes": after_conv("SPLIT_V", [1, -1], 2, options="SplitV", numSplits=2, count=2),
    "slice": after_conv("SLICE", [0, 1, 2, 1], [1, -1, 3, 2], out={"shape": [1, 5, 3, 2]}),
    "slice to one": strided(
        [0, -1, 1, 0], [0, 0, 7, 0], [1, 1, 2, -1], shrinkAxisMask=2, beginMask=8, endMask=9
    ),
    "slice with an ellipsis": strided(
        [0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2
    ),
    "reverse": after_conv("REVERSE_V2", [2]),
    "squeeze": after_conv("SQUEEZE", options="Squeeze"),
    "reshape by its options": after_conv("RESHAPE", options="Reshape", newShape=[1, -1, 2]),
    "symmetric pad": after_conv(
        "MIRROR_PAD", [[0, 0], [2, 0], [1, 3], [0, 0]], options="MirrorPad", mode=1
    ),
    "nearest, at half pixels": resize("nearest_neighbor", [9, 5], halfPixelCenters=True),
    "nearest, on a border": lambda file: file.op(
        "RESIZE_NEAREST_NEIGHBOR", file.op("RESIZE_NEAREST_NEIGHBOR", file.x, [14, 26]), [2, 2]
    ),
    "nearest, aligned": resize("nearest_neighbor", [11, 16], alignCorners=True),
    "bilinear": resize("bilinear", [4, 13]),
    "gather by coordinates": after_conv("GATHER_ND", [[0, 5], [0, 2]]),
    "embedding": lambda file: file.op(
        "EMBEDDING_LOOKUP",
        file.op("RANGE", 1, 6, 2, out=INT32),
        file.op("RESHAPE", file.x, [6, 32]),
    ),
    "broadcast": after_conv("BROADCAST_TO", [2, 6, 8, 4]),
    "fill": lambda file: file.op("ADD", file.x, file.op("FILL", [8, 4], 1.5)),
}


def saved(name):
    FOREIGN[name](file := File())
    return file.save()


@pytest.mark.parametrize("name", FOREIGN)
def test_an_operator_of_other_converters_is_read(name):
    network = imported(path := saved(name))
    assert agreement(path, network) > 90
    own = sum(operator.code == "TRANSPOSE" for operator in readable_model(path).operators)
    # The writer has no 3-D convolution, and does not use adjX.
    assert transposes_written(network) <= own or name in ("conv 3-D", "products")


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("flattened", "Transpose Conv Clip Flatten Gemm Relu"),
        ("upsampled", "Transpose Conv Resize Conv Transpose"),
        ("shuffled", "Transpose Conv Reshape Transpose Reshape Conv Transpose"),
        ("dilated", "Transpose Pad Conv Transpose"),
        ("squeeze and excite", "Transpose Conv ReduceMean Conv Clip Mul Conv Transpose"),
        ("normalized input", "Transpose Mul Add Pad Conv Transpose"),
    ],
)
def test_the_graph_has_its_channels_first_from_port_to_port(name, operators):
    assert [node.op for node in imported(saved(name)).nodes] == operators.split()


def test_mediapipes_transposed_convolution_is_read():
    file, custom = File(), np.int32([1, 2, 2]).view(np.uint8)
    parameters = file.weights(3, 4, 4, 4), file.weights(3)
    result = {"shape": (1, 12, 16, 3)}
    file.op("Convolution2DTransposeBias", file.x, *parameters, custom=custom, out=result)
    path = file.save()
    assert agreement(path, imported(path), kernels="AUTO") > 90


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_float_layer_with_integer_weights_is_float(dtype):
    file, levels = File(), np.random.default_rng(0).integers(-7, 8, (6, 192), np.int8)
    packed = levels if dtype == "int8" else levels[:, ::2] & 15 | levels[:, 1::2] << 4
    weight = file.constant(packed, dtype, levels.shape, scale=np.linspace(0.1, 1, 6))
    file.op("FULLY_CONNECTED", file.x, weight, file.weights(6), options="FullyConnected")
    network = imported(path := file.save())
    assert not is_quantized(network)
    assert agreement(path, network) > 30  # LiteRT rounds the data too.


def test_a_quantized_layer_keeps_its_integers_behind_ordinary_quantizers():
    file, scales = File(), np.float32([0.01, 0.02, 0.03])
    levels = np.random.default_rng(0).integers(-127, 128, (3, 1, 2, 4), np.int8)
    x = file.op("QUANTIZE", file.x, out={"dtype": "int8", "scale": 1 / 32, "zero": 3})
    parameters = file.constant(levels, scale=scales), file.constant([70, -9, 0], scale=scales / 32)
    window = {"options": "Conv2D", "strideH": 1, "strideW": 1, "fusedActivationFunction": RELU}
    file.op("CONV_2D", x, *parameters, out={"dtype": "int8", "scale": 0.1, "zero": -99}, **window)
    network = imported(path := file.save())

    assert agreement(path, network) > 50
    assert Counter(node.op for node in network.nodes) == {
        "Transpose": 2,
        "Conv": 1,
        "Relu": 1,
        "QuantizeLinear": 3,
        "DequantizeLinear": 5,
    }
    [conv] = (node for node in network.nodes if node.op == "Conv")
    data, weight, bias = (network.producer[name] for name in conv.inputs)
    assert network.constants[data.inputs[2]] == 3
    assert np.array_equal(network.constants[weight.inputs[0]], levels.transpose(0, 3, 1, 2))
    assert np.array_equal(network.constants[weight.inputs[1]], scales)
    assert network.constants[bias.inputs[0]].tolist() == [70, -9, 0]


def test_our_part_of_the_schema_is_litert_s():
    def names(enum):
        return [name for name in vars(enum) if name.isupper()]

    assert names(litert_schema.BuiltinOperator)[: len(schema.OPERATORS)] == schema.OPERATORS
    assert names(litert_schema.TensorType)[: len(schema.TYPES)] == list(
        map(str.upper, schema.TYPES)
    )
    for kind, description in schema.TABLES.items():
        ours = [name for name in fields_of(description) if name != "deprecatedTag"]
        assert list(vars(table(kind)))[: len(ours)] == ours
