"""The forms that TFLite Micro and the Ethos-U need, in Micro's own kernels and in Vela."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from nets import Net
from tflite_cases import CHANNELS, FLOAT, QUANTIZED, VOLUME, case, graph, layer, positive
from tflite_micro.python.tflite_micro.runtime import Interpreter
from tflite_runs import Sampled, cached_target, written

from quantkit.backends.tflite.microcontrollers import BUILTINS, compile_with_vela
from quantkit.backends.tflite.refusals import unwritable


def of_integers(op, *inputs, **attributes):
    return graph(lambda net: net.op(op, net.op("ArgMax", net.x, axis=3), *inputs, **attributes))


def of_booleans(op, *inputs, **attributes):
    return graph(lambda net: net.op(op, net.op("Less", net.x, 1.0), *inputs, **attributes))


def select_integers(net):
    indices = net.op("ArgMax", net.x, axis=3)
    chosen = net.op("Where", net.op("Less", net.x, 1.0), indices, 2)
    net.op("Add", net.op("Cast", chosen, to=1), net.op("Cast", indices, to=1))


NOT_PLAIN_IN_MICRO = {
    **{name: FLOAT[name] for name in ("Sign", "Mod", "Logic", "LSTM")},
    **{f"Pow {exponent}": positive("Pow", exponent) for exponent in (-2.0, -0.5, 0.0, 2.2, 5.0)},
    "Pow of a negative base": case("Pow", 5.0),
    "Pow of a constant base": graph(lambda net: net.op("Pow", 2.0, net.x)),
    "Concat of 120": case("Concat", *["x"] * 119, axis=2),
    "Transpose of 7 axes": case("Transpose", shape=(2, 3, 2, 3, 2, 3, 2)),
    "PRelu of 5 axes": case("PRelu", CHANNELS[..., None] / 4, shape=VOLUME),
    "Cast to booleans": case("Cast", to=9),
    "Sum of integers": of_integers("ReduceSum", [1]),
    "Gather of integers": of_integers("Gather", [2, 0, 1], axis=1),
    "Where of integers": graph(select_integers),
    "Transpose of booleans": of_booleans("Transpose"),
    "Pad of booleans": of_booleans("Pad", [0, 0, 1, 0] * 2),
}


def sqnr_in_micro(model):
    interpreter = Interpreter.from_bytes(model.file, arena_size=2**22)
    for index, array in enumerate(model.inputs):
        interpreter.set_input(array, index)
    interpreter.invoke()
    return model.sqnr_of(list(map(interpreter.get_output, range(len(model.graph.outputs)))))


@pytest.mark.parametrize("name", NOT_PLAIN_IN_MICRO)
def test_micro_runs_what_it_has_no_single_kernel_for(name):
    model = written(NOT_PLAIN_IN_MICRO[name](), "tflite-micro", quantized=False)
    assert list(unwritable(model.graph, cached_target("tflite-micro"))) == []
    assert sqnr_in_micro(model) > 100


@pytest.mark.parametrize("name", ["Gather", "ReduceMax", "Pad reflect by 2", "Resize bilinear"])
def test_micro_runs_16_bits_where_it_has_only_8(name):
    Path("chip.toml").write_text('like = "tflite-16x8"\nplatform = "tflite-micro"\n')
    assert sqnr_in_micro(Sampled(QUANTIZED[name]()).written("chip.toml")) > 70


def conv(kernel, strides, pad=0, shape=(1, 4, 17, 19), group=1, **attributes):
    weight, pads = (8, 4 // group, *[kernel] * len(strides)), [pad] * 2 * len(strides)
    return layer("Conv", weight, 8, shape, strides=strides, pads=pads, group=group, **attributes)


def transposed(kernel, strides, pad=0):
    return layer("ConvTranspose", (4, 3, kernel, kernel), 3, strides=strides, pads=[pad] * 4)


LARGE_STRIDES = {
    "padded": conv(7, [4, 4], 3, then=["Clip", 0.0, 1.0]),
    "patches": conv(16, [16, 16]),
    "primes": conv(3, [5, 7], 1, shape=(2, 4, 17, 19)),
    "1-D": conv(10, [5], 3, shape=(1, 4, 50)),
    "depthwise": conv(5, [4, 6], 2, group=4),
    "grouped": conv(5, [5, 1], 2, group=2),
    "dilated": conv(3, [4, 4], 2, dilations=[2, 2]),
    "transposed": transposed(4, [4, 4]),
    "transposed on one axis": transposed(3, [2, 1]),
    "transposed with gaps": transposed(1, [2, 2]),
    "transposed to an odd size": transposed(3, [2, 2], 1),
}


@pytest.mark.parametrize("name", LARGE_STRIDES)
def test_the_form_of_a_stride_for_an_ethos_u_gives_the_same_integers(name):
    model = written(LARGE_STRIDES[name](), "ethos-u")
    assert model.steps("reference") <= 1


def test_a_u55_runs_every_stride():
    net, outputs = Net((1,)), []
    for number, build in enumerate(LARGE_STRIDES.values()):
        case_net = build()
        node, weights = case_net.nodes[0], case_net.constants[:2]
        x = net.input(f"x{number}", case_net.shapes["x"])
        arrays = (np.frombuffer(each.raw_data, np.float32).reshape(each.dims) for each in weights)
        outputs.append(net.op(node.op_type, x, *arrays))
        net.nodes[-1].attribute.extend(node.attribute)
    net.model = lambda: Net.model(net, *outputs)
    (model := Path("model.tflite")).write_bytes(written(net, "ethos-u").file)
    (scratch := Path("scratch")).mkdir()
    assert compile_with_vela(model, "ethos-u55-128", scratch, None).on_cpu == []


@pytest.mark.parametrize(
    ("build", "code", "version"),
    [
        (QUANTIZED["Mish"], "CAST", 3),
        (QUANTIZED["Mul"], "MUL", 2),
        (of_booleans("Transpose"), "TRANSPOSE", 3),
        (of_booleans("Pad", [0, 0, 1, 0] * 2), "PAD", 5),
        (of_integers("Abs"), "ABS", 5),
        (case("Sub", np.ones((5, 1)), shape=(2, *VOLUME[1:])), "SUB", 3),
    ],
)
def test_an_operator_has_the_version_that_added_its_form(build, code, version):
    assert versions(written(build()))[code] == version


def test_a_product_that_is_scaled_up_needs_version_3():
    model = written(QUANTIZED["Mul"]())
    result = model.graph.operators[-1].outputs[0]
    result.format = replace(result.format, scale=1e-6)
    assert versions(model)["MUL"] == 3


def versions(model):
    codes = schema.ModelT.InitFromPackedBuf(model.file).operatorCodes
    return {BUILTINS[each.builtinCode]: each.version for each in codes}
