"""A small network for each operator and each form of it that the TFLite writer treats apart."""

import numpy as np
from nets import Net

IMAGE = (1, 4, 6, 7)
VOLUME = (1, 4, 4, 5, 6)


def case(op, *inputs, shape=IMAGE, opset=20, **attributes):
    def build():
        net = Net(shape, opset=opset)
        net.op(op, net.x, *inputs, **attributes)
        return net

    return build


def layer(op, weight, outputs, shape=IMAGE, then=(), **attributes):
    def build():
        net = Net(shape)
        y = net.op(op, net.x, net.weights(*weight), net.rng.uniform(-1, 1, outputs), **attributes)
        if then:
            net.op(then[0], y, *then[1:])
        return net

    return build


def graph(write, shape=IMAGE, opset=20):
    def build():
        write(net := Net(shape, opset=opset))
        return net

    return build


def between_convs(write):
    """The operator gets a tensor whose channels are last."""
    return graph(lambda net: write(net, net.conv(net.x, 4, 4)))


def gelu(net, x):
    gate = net.op("Add", net.op("Erf", net.op("Mul", x, 0.5**0.5)), 1.0)
    return net.op("Mul", net.op("Mul", x, gate), 0.5)


def shuffle(net, x):
    groups = net.op("Transpose", net.op("Reshape", x, [1, 2, 2, 6, 7]), perm=[0, 2, 1, 3, 4])
    return net.conv(net.op("Reshape", groups, list(IMAGE)), 4, 4)


def with_an_empty_part(net):
    empty, _ = net.op("Split", net.x, [0, 4], axis=1, out=["a", "b"])
    net.op("Concat", net.op("Flatten", empty), net.op("Flatten", "b"), axis=1)


def resize(sizes, shape=IMAGE, placement="half_pixel", **attributes):
    return case(
        "Resize", "", "", sizes, shape=shape, coordinate_transformation_mode=placement, **attributes
    )


def pool(op, kernel, shape=IMAGE, **attributes):
    return case(op, shape=shape, kernel_shape=kernel, **attributes)


CHANNELS = np.reshape([0.5, -2.0, 1.0, 0.1], (4, 1, 1))
WILD = np.reshape([20, 11, -9.3, 0.11], (4, 1, 1))
LAYERS = {
    "Conv same": layer("Conv", (5, 4, 3, 3), 5, pads=[1] * 4, then=["Relu"]),
    "Conv padded as in torch": layer("Conv", (5, 4, 3, 3), 5, pads=[1] * 4, strides=[2, 2]),
    "Conv same lower": layer("Conv", (5, 4, 2, 2), 5, auto_pad="SAME_LOWER"),
    "Conv dilated": layer("Conv", (5, 4, 3, 2), 5, dilations=[2, 3], then=["Clip", -0.5, 0.7]),
    "Conv grouped": layer("Conv", (6, 2, 3, 3), 6, group=2, then=["Clip", 0.0, 6.0]),
    "Conv depthwise": layer("Conv", (8, 1, 3, 3), 8, group=4, pads=[2, 0, 1, 3]),
    "Conv 1-D": layer("Conv", (5, 4, 3), 5, (2, 4, 11), strides=[2], pads=[2, 0]),
    "Conv 3-D": layer("Conv", (6, 2, 3, 2, 2), 6, VOLUME, group=2, pads=[1] * 6, strides=[2, 1, 1]),
    "ConvTranspose": layer("ConvTranspose", (4, 3, 2, 2), 3, strides=[2, 2], then=["Relu"]),
    "ConvTranspose same": layer("ConvTranspose", (4, 3, 4, 4), 3, strides=[2, 2], pads=[1] * 4),
    "ConvTranspose cropped": layer(
        "ConvTranspose", (4, 3, 3, 3), 3, strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]
    ),
    "ConvTranspose extended": layer(
        "ConvTranspose", (4, 3, 3, 3), 3, strides=[2, 3], output_padding=[1, 2]
    ),
    "ConvTranspose grouped": layer(
        "ConvTranspose",
        (4, 3, 3, 2),
        6,
        group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 0, 1],
    ),
    "ConvTranspose 1-D": layer("ConvTranspose", (4, 3, 4), 3, (1, 4, 9), strides=[2], pads=[1, 1]),
    "ConvTranspose 3-D": layer("ConvTranspose", (4, 2, 2, 2, 2), 2, VOLUME, strides=[2] * 3),
    "Gemm": layer("Gemm", (7, 16), 7, (3, 16), transB=1, then=["Relu"]),
    "Gemm transposed": layer("Gemm", (16, 7), 7, (16, 3), transA=1),
    "Gemm of an image": between_convs(
        lambda net, x: net.op("Gemm", net.op("Flatten", x), net.weights(5, 168), transB=1)
    ),
    "MatMul": graph(
        lambda net: net.op("Add", net.op("MatMul", net.x, net.weights(5, 7).T), net.weights(5)),
        (2, 3, 7),
    ),
    "MatMul by a vector": case("MatMul", np.linspace(-1, 2, 7)),
    "MatMul by a batch": case("MatMul", np.sin(np.arange(84)).reshape(4, 7, 3)),
    "MatMul of six axes": case("MatMul", "x", shape=(2, 2, 1, 2, 3, 3)),
    "MatMul of two inputs": graph(lambda net: net.op("MatMul", net.x, net.input("b", (4, 7, 5)))),
}
ACTIVATIONS = {
    **{
        op: case(op)
        for op in "Abs Celu Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Selu".split()  # noqa: SIM905
    },
    **{op: case(op) for op in ("Sigmoid", "Softplus", "Softsign", "Tanh")},
    "Gelu with tanh": case("Gelu", approximate="tanh"),
    "Gelu spelled out": graph(lambda net: gelu(net, net.x)),
    "HardSwish spelled out": graph(
        lambda net: net.op("Mul", net.x, net.op("HardSigmoid", net.x, alpha=1 / 6))
    ),
    "Swish": case("Swish", opset=24, alpha=1.7),
    "Celu that is wide": case("Celu", alpha=2.5),
    "Celu that is negative": case("Celu", alpha=-3.0),
    "Clip": case("Clip", 0.5, 3.0),
    "Relu after Add": between_convs(lambda net, x: net.op("Relu", net.op("Add", x, net.x))),
    "PRelu": between_convs(lambda net, x: net.op("PRelu", x, CHANNELS / 4)),
    "PRelu with wild slopes": graph(
        lambda net: net.op("PRelu", net.op("Mul", net.x, WILD[::-1] / 20), WILD)
    ),
    "LeakyRelu that is steep": case("LeakyRelu", alpha=3.0),
    "LeakyRelu that is negative": case("LeakyRelu", alpha=-0.5),
    "HardSigmoid of a wide range": graph(
        lambda net: net.op("HardSigmoid", net.op("Mul", net.x, 200.0))
    ),
    "HardSwish of a wide range": graph(
        lambda net: net.op("HardSwish", net.op("Sub", net.op("Mul", net.x, 20.0), 78.0))
    ),
    "BatchNormalization": case("BatchNormalization", *[CHANNELS.ravel()] * 3, np.ones(4)),
}
ARITHMETIC = {
    **{op: case(op, CHANNELS) for op in ("Add", "Sub", "Mul", "Max", "Min")},
    **{op: case(op, CHANNELS, "x") for op in ("Sum", "Mean")},
    "Mul of two layouts": between_convs(lambda net, x: net.op("Mul", x, net.input("b", (6, 7)))),
    "Add of five axes": case("Add", np.linspace(-1, 1, 6), shape=VOLUME),
}
POOLS = {
    **{op: case(op) for op in ("GlobalAveragePool", "GlobalMaxPool")},
    **{f"Reduce{op}": case(f"Reduce{op}", [1, -1], keepdims=0) for op in ("Mean", "Max", "Min")},
    "ReduceSum": between_convs(lambda net, x: net.op("ReduceSum", x, [1])),
    "GlobalAveragePool 1-D": case("GlobalAveragePool", shape=(2, 4, 9)),
    "MaxPool": pool("MaxPool", [3, 3], pads=[1] * 4, strides=[2, 2]),
    "MaxPool ceil": pool("MaxPool", [3, 2], strides=[2, 2], ceil_mode=1),
    "MaxPool dilated": pool("MaxPool", [2, 2], dilations=[2, 3], pads=[1, 0, 0, 1]),
    "MaxPool 3-D": pool("MaxPool", [2, 2, 3], VOLUME, strides=[2, 1, 2]),
    "AveragePool": pool("AveragePool", [3, 3], pads=[1] * 4, strides=[2, 2]),
    "AveragePool counting pads": pool("AveragePool", [3, 3], pads=[1] * 4, count_include_pad=1),
    "AveragePool ceil": pool("AveragePool", [4], (1, 4, 9), strides=[2], ceil_mode=1),
    "AveragePool ceil, counting pads": pool(
        "AveragePool", [2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1
    ),
    "ReduceMean to a scalar": case("ReduceMean", keepdims=0),
    "Softmax": between_convs(lambda net, x: net.op("Softmax", x, axis=1)),
    "Softmax of an inner axis": case("Softmax", axis=2),
    "Softmax before opset 13": case("Softmax", axis=2, opset=11),
}
MOVES = {
    "Identity": case("Identity"),
    "Flatten": between_convs(lambda net, x: net.op("Flatten", x, axis=2)),
    "Reshape": between_convs(lambda net, x: net.op("Reshape", x, [8, 21])),
    "Squeeze": between_convs(lambda net, x: net.op("Squeeze", x, [0])),
    "Unsqueeze": case("Unsqueeze", [2]),
    "Transpose": case("Transpose", perm=[4, 0, 1, 3, 2], shape=VOLUME),
    "Transpose in a shuffle": between_convs(shuffle),
    "Concat": between_convs(lambda net, x: net.op("Concat", x, net.x, np.ones(IMAGE), axis=-3)),
    "Concat of a Sigmoid": graph(
        lambda net: net.op("Concat", net.op("Sigmoid", net.x), net.x, axis=1)
    ),
    "Concat of an empty tensor": graph(with_an_empty_part),
    "Split": between_convs(lambda net, x: net.op("Split", x, [1, 3], axis=1, out=["a", "b"])),
    "Slice": between_convs(lambda net, x: net.op("Slice", x, [1, 0], [99, -1], [2, 3], [2, 2])),
    "Slice backwards": case("Slice", [-2], [-99], [-1], [-1]),
    "Pad": between_convs(lambda net, x: net.op("Pad", x, [0, 1, 2, -1, 0, 0, 1, 3])),
    "Slice backwards from before the start": case("Slice", [-99], [-999], [3], [-1]),
    "Pad of six axes": case("Pad", [1] * 12, shape=(2,) * 6),
    "Pad with a value": case("Pad", [1, 2], 1.5, [2]),
    **{
        f"Pad {mode} by {width}": case("Pad", [0, 0, width, 0, 0, 0, 0, 1], mode=mode)
        for mode, width in (("reflect", 2), ("edge", 1), ("edge", 2), ("wrap", 2))
    },
    "Tile": between_convs(lambda net, x: net.op("Tile", x, [1, 2, 1, 3])),
    "Expand": case("Expand", [2, 3, 6, 1], shape=(1, 6, 7)),
    "DepthToSpace": case("DepthToSpace", blocksize=2, shape=(1, 8, 3, 5)),
    "DepthToSpace as PixelShuffle": case(
        "DepthToSpace", blocksize=2, mode="CRD", shape=(1, 8, 3, 5)
    ),
    "SpaceToDepth": case("SpaceToDepth", blocksize=2, shape=(1, 3, 4, 6)),
    "Gather": between_convs(lambda net, x: net.op("Gather", x, [[3, 0], [-2, 1]], axis=1)),
    "Gather of one": case("Gather", 2, axis=2),
    "GatherElements": case("GatherElements", np.arange(42).reshape(1, 1, 6, 7) % 4, axis=1),
    "GatherND": case("GatherND", [[0, 3], [0, 1]]),
    "CenterCropPad": case("CenterCropPad", [1, 4, 2, 9]),
    "ReverseSequence": case("ReverseSequence", [3], batch_axis=0, time_axis=1),
    "Trilu": between_convs(lambda net, x: net.op("Trilu", x)),
    "Resize": resize([1, 4, 12, 14], placement="asymmetric", nearest_mode="floor"),
    "Resize at half pixels": resize([1, 4, 18, 21]),
    "Resize of three axes": resize([1, 8, 4, 9], nearest_mode="ceil"),
    "Resize bilinear": resize([1, 4, 12, 14], mode="linear"),
    "Resize aligned": resize([1, 4, 11, 25], mode="linear", placement="align_corners"),
    "Resize cubic": resize([1, 4, 12, 14], mode="cubic"),
    "Resize 1-D": resize([1, 4, 18], (1, 4, 9), mode="linear"),
}
QUANTIZED = LAYERS | ACTIVATIONS | ARITHMETIC | POOLS | MOVES
# Quantized operators that have no integer kernel for this form, or one that overflows or drifts.
PARTLY_FLOAT = {
    "Gemm with a bias for each row": case("Gemm", np.eye(2), np.eye(6, 2), shape=(6, 2)),
    "MatMul by a batch, with a bias": graph(
        lambda net: net.op("Add", net.op("MatMul", net.x, net.weights(4, 7, 3)), net.weights(3))
    ),
    "PRelu with computed slopes": graph(lambda net: net.op("PRelu", net.x, net.op("Tanh", net.x))),
    "HardSigmoid that falls": case("HardSigmoid", alpha=-0.2),
    "AveragePool dilated": pool("AveragePool", [2, 2], dilations=[2, 2], pads=[1, 0, 0, 1]),
    "AveragePool of mostly padding": pool("AveragePool", [5, 5], strides=[5, 5], ceil_mode=1),
    "GlobalAveragePool of a large map": graph(
        lambda net: net.op("GlobalAveragePool", net.op("Abs", net.x)), (1, 1, 400, 400)
    ),
    "Softmax of a tiny range": graph(lambda net: net.op("Softmax", net.op("Mul", net.x, 1e-7))),
    "Resize by a third": resize([1, 2, 12, 96], (1, 2, 4, 32), mode="linear"),
    "Resize to a rounded size": case("Resize", "", [1.0, 1, 1.1, 1.5], mode="linear"),
    "Resize trilinear": case("Resize", "", [1.0, 1, 2, 2, 2], mode="linear", shape=VOLUME),
}


def positive(op, *inputs, **attributes):
    return graph(lambda net: net.op(op, net.op("Exp", net.x), *inputs, **attributes))


def comparison(op):
    return graph(lambda net: net.op("Where", net.op(op, net.x, CHANNELS), net.x, 9.0))


def logic(net):
    low, high = net.op("Less", net.x, 1.0), net.op("Not", net.op("Less", net.x, -1.0))
    either = net.op("Or", net.op("And", low, high), net.op("Greater", net.x, 3.0))
    net.op("Cast", net.op("Trilu", net.op("Xor", either, low)), to=1)


def best_rows(net, x):
    _, indices = net.op("TopK", x, [3], axis=2, out=["scores", "indices"])
    net.op("GatherElements", x, indices, axis=2)


def signed_indices(net):
    return net.op("Sub", net.op("ArgMax", net.x, axis=3), 3)


def recurrent(op, gates, **attributes):
    def write(net):
        directions = 2 if attributes.get("direction") else 1
        parameters = (net.weights(directions, gates * 3, size) for size in (5, 3))
        y = net.op(op, net.op("Tanh", net.x), *parameters, hidden_size=3, **attributes)
        net.op("MatMul", y, net.weights(3, 3))

    return graph(write, (10, 1, 5))


GAIN = np.linspace(0.5, 2, 7)
FLOAT = {
    **{op: case(op) for op in ("Ceil", "Cos", "Exp", "Floor", "Round", "Sign", "Sin")},
    **{op: positive(op) for op in ("Log", "Reciprocal", "Sqrt")},
    **{f"Pow {exponent}": positive("Pow", exponent) for exponent in (0.5, 2.0, 3.0, 1.3)},
    **{op: comparison(op) for op in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")},
    **{op: case(op, [1]) for op in ("ReduceL1", "ReduceL2", "ReduceProd", "ReduceSumSquare")},
    **{op: between_convs(lambda n, x, op=op: n.op(op, x, axis=1)) for op in ("ArgMax", "ArgMin")},
    "Tan": graph(lambda net: net.op("Tan", net.op("Sin", net.x))),
    "CastLike": graph(lambda net: net.op("CastLike", signed_indices(net), net.x)),
    "Logic": graph(logic),
    "Div": graph(lambda net: net.op("Div", net.x, net.op("Exp", net.x))),
    "Mod": graph(lambda net: net.op("Mod", net.op("ArgMax", net.x, axis=3), 3)),
    "CumSum": between_convs(lambda net, x: net.op("CumSum", x, 1, reverse=1)),
    "LogSoftmax": case("LogSoftmax", axis=1),
    "TopK": between_convs(best_rows),
    "Gather at computed indices": graph(lambda net: net.op("Gather", GAIN, signed_indices(net))),
    "GatherElements at computed indices": graph(
        lambda net: net.op("GatherElements", net.x, signed_indices(net), axis=3)
    ),
    **{
        f"{op} of integers": graph(lambda net, op=op: net.op(op, signed_indices(net), axis=-2))
        for op in ("ArgMax", "ArgMin")
    },
    "Clip of integers": graph(lambda net: net.op("Clip", signed_indices(net), 0, 6)),
    "TopK of the smallest": case("TopK", [2], largest=0, out=["values", "indices"]),
    "ScatterND": between_convs(
        lambda net, x: net.op("ScatterND", x, [[[0, 3], [0, 1]]], net.input("b", (1, 2, 6, 7)))
    ),
    "ScatterElements": case("ScatterElements", [[[[5, 0]]]], [[[[8.0, 9.0]]]], axis=3),
    "Einsum": between_convs(
        lambda net, x: net.op("Einsum", x, net.input("b", (1, 3, 4, 6)), equation="bchw,bnch->bhnw")
    ),
    "LRN": between_convs(lambda net, x: net.op("LRN", x, size=3, alpha=0.1)),
    "LayerNormalization": case("LayerNormalization", GAIN, GAIN - 1),
    "LayerNormalization with its statistics": case(
        "LayerNormalization", GAIN, out=["y", "mean", "reciprocal"]
    ),
    "RMSNormalization": case("RMSNormalization", GAIN, opset=23),
    "InstanceNormalization": between_convs(
        lambda net, x: net.op("InstanceNormalization", x, GAIN[:4], GAIN[3:])
    ),
    "GroupNormalization": case("GroupNormalization", GAIN[:4], GAIN[3:], num_groups=2, opset=21),
    "LSTM": recurrent("LSTM", 4, direction="bidirectional"),
    "GRU": recurrent("GRU", 3, linear_before_reset=1),
    "LpNormalization": case("LpNormalization", axis=1),
    "Gemm of two inputs": graph(
        lambda net: net.op("Gemm", net.x, net.x, GAIN[:3], transB=1, alpha=0.5, beta=2.0), (3, 5)
    ),
}
