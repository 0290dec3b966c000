"""`calibrate` and `export` for the TFLite targets, and the file that they write."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from shutil import which

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from examples import run_example
from nets import Net, mixed_net, plain_net, write_images
from tflite_cases import FLOAT, QUANTIZED, case, graph
from tflite_runs import written

import quantkit
from quantkit import QuantkitError
from quantkit.backends.tflite.microcontrollers import compile_with_vela, write_c_array
from quantkit.backends.tflite.refusals import broken_rules
from quantkit.backends.tflite.scripts import example


def exported(net, target):
    write_images(count=4)
    options = {"target": target, "mean": 128, "std": 64, "effort": "fast", "no_report": True}
    run = quantkit.calibrate(net.save(), "dataset.txt", **options)
    return quantkit.export(run, "tflite"), run.folder / "tflite"


def test_a_model_for_an_ethos_u():
    result, folder = exported(mixed_net(), "ethos-u")
    assert [check.passed for check in result.checks] == [True] * 8
    assert any("The CPU runs nothing" in note for note in result.notes)
    contract = json.loads((folder / "deploy.json").read_text())
    estimates = contract["estimates"]
    assert "TFLite Micro" in result.checks[-1].name
    assert contract["files"] == ["model_vela.tflite"]
    assert min(estimates["npu_cycles"], estimates["sram_bytes"]) > 0
    runner = Interpreter(str(folder / "model.tflite")).get_signature_runner()
    [(name, port)] = runner.get_input_details().items()
    assert (name, port["dtype"], list(port["shape"])) == ("x", np.int8, [1, 12, 12, 3])
    assert runner(x=np.zeros(port["shape"], np.int8))["y"].dtype == np.int8
    # A signature runner could not take an input named "self".
    net = Net((1,))
    net.op("Sub", net.input("self", (1,)), net.x, out="y")
    (folder / "model.tflite").write_bytes(written(net, quantized=False).file)
    inputs = {"self": np.float32([3]), "x": np.float32([1])}
    assert example.run([folder / contract["files"][0]], [inputs], ["y"]) == [[2]]


def test_a_model_for_an_imx93_is_compiled_for_its_npu_and_its_sram():
    result, folder = exported(plain_net(), "imx93")
    assert all(check.passed for check in result.checks)
    assert any("The CPU runs nothing" in note for note in result.notes)
    estimated_by = json.loads((folder / "deploy.json").read_text())["estimated_by"]
    assert "ethos-u65-256" in estimated_by
    assert "Dedicated_Sram_384KB" in estimated_by


def test_an_ethos_u_under_linux_has_all_of_litert():
    model = FLOAT["TopK"]().save()
    assert not quantkit.inspect(model, target="imx93").refusals
    assert quantkit.inspect(model, target="ethos-u65").refusals


def test_an_operator_that_only_the_npu_has_is_not_run_in_micro():
    net = Net(opset=20)
    net.op("Gelu", net.conv(net.x, 3, 4))
    result, _ = exported(net, "ethos-u85")
    assert all(check.passed for check in result.checks)
    assert "TFLite Micro was not run, as it has no GELU for this file." in result.notes


def test_an_export_fails_if_vela_leaves_what_micro_lacks():
    Path("chip.toml").write_text('like = "tflite-16x8"\nplatform = "ethos-u55-128"\n')
    net = Net()
    net.op("Resize", net.conv(net.x, 3, 4), "", [1.0, 1, 4, 4], mode="linear")
    result, _ = exported(net, "chip.toml")
    assert [check.found for check in result.checks if not check.passed] == ["1 ('RESIZE_BILINEAR')"]


@pytest.mark.parametrize(("target", "passes"), [("tflite-micro", False), ("ethos-u", True)])
def test_a_softmax_that_stops_micro_fails_the_export_unless_the_npu_runs_it(target, passes):
    net = Net()
    net.op("Softmax", net.op("Flatten", net.conv(net.x, 3, 8, gains=0.01)))
    result, folder = exported(net, target)
    assert all(check.passed for check in result.checks) == passes
    assert (folder / "micro.log").exists()


def test_the_export_names_what_other_npus_lack():
    net = Net()
    net.op("Tile", net.op("LeakyRelu", net.conv(net.x, 3, 4)), [1, 1, 2, 1])
    coral, verisilicon = (note for note in exported(net, "tflite")[0].notes if "cannot" in note)
    assert coral == "Coral's Edge TPU cannot run 1 LEAKY_RELU of this file."
    assert "cannot run 1 TILE" in verisilicon


def test_a_calibration_needs_no_litert():
    program = "import sys; sys.modules['ai_edge_litert'] = None; import quantkit.backends.tflite"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_model_for_a_microcontroller():
    net = plain_net()
    net.op("Softmax", net.op("LayerNormalization", net.op("Erf", "y"), np.ones(12)))
    result, folder = exported(net, "tflite-micro")
    assert [check.passed for check in result.checks] == [True] * 5
    assert (
        json.loads((folder / "deploy.json").read_text())["estimates"]["arena_bytes"] > 12 * 12 * 8
    )
    assert "compute in float" in result.notes[0]
    run_example(folder)


def test_vela_names_what_it_leaves_to_the_cpu():
    net = Net(opset=21)
    net.op("Softplus", net.conv(net.x, 3, 3), out="table")
    wide = net.op("Reshape", net.op("Tile", "table", [1, 13, 13, 1]), [1, -1])
    net.op("MatMul", wide, net.op("Transpose", wide), out="y")  # The NPU adds 2**16 terms at most.
    # Vela refuses a whole file for an ARG_MAX of floats, or for the empty shape of a scalar.
    net.op("ArgMax", net.op("Exp", net.x), axis=1, out="ids")
    net.op("ReduceMax", net.x, keepdims=0, out="scalar")
    net.op("ArgMax", net.conv(net.x, 3, 4), axis=1, out="mask")  # Its list of operators crashes.
    net.model = lambda: Net.model(net, "y", "ids", "scalar", "mask")
    (model := Path("model.tflite")).write_bytes(written(net, "ethos-u").file)
    (scratch := Path("scratch")).mkdir()
    report = compile_with_vela(model, "ethos-u55-128", scratch, None)
    assert [each.result for each in report.on_cpu if each.is_integer_layer] == ["y"]
    assert "GATHER" in [each.code for each in report.on_cpu]
    assert report.ports == ["x", "y", "ids", "scalar", "mask"]


def test_buffers_are_aligned_and_equal_constants_share_one():
    file = written(mixed_net()).file
    model, start = schema.Model.GetRootAs(file), np.frombuffer(file, np.uint8).ctypes.data
    arrays = [model.Buffers(index).DataAsNumpy() for index in range(1, model.BuffersLength())]
    assert {(array.ctypes.data - start) % 16 for array in arrays} == {0}
    assert len({array.tobytes() for array in arrays}) == len(arrays) > 10
    assert (file[4:8], model.Version(), model.Buffers(0).DataLength()) == (b"TFL3", 3, 0)


def test_every_output_has_its_own_tensor_under_its_name():
    net = Net()
    net.op("Identity", net.op("Identity", net.op("Relu", net.x), out="a/0 é"), out="reshape_1/0")
    net.op("Identity", net.x, out="copy")
    net.model = lambda: Net.model(net, "reshape_1/0", "a/0 é", "copy")
    interpreter = Interpreter(model_content=written(net).file)
    assert [port["name"] for port in interpreter.get_output_details()] == [
        "reshape_1/0",
        "a/0 é",
        "copy",
    ]
    names = [tensor["name"] for tensor in interpreter.get_tensor_details()]
    assert len(set(names)) == len(names)


def test_raw_pixels_need_no_float_operator():
    net = Net((1, 6, 6, 3), dtype=np.uint8)
    net.dtype = np.float32
    net.conv(net.op("Transpose", net.op("Cast", net.x, to=1), perm=[0, 3, 1, 2]), 3, 4)
    net.feeds = lambda count: [{"x": np.arange(108, dtype=np.uint8).reshape(1, 6, 6, 3) // 2}]
    model = written(net)
    assert model.codes == ["QUANTIZE", "CONV_2D"]
    assert model.sqnr("built-in") > 30


def test_a_float16_input_is_quantized_outside_the_file():
    net = Net(dtype=np.float16)
    x, net.dtype = net.op("Cast", net.x, to=1), np.float32
    net.conv(x, 3, 4)
    net.dtype = np.float16
    model = written(net)
    assert (model.codes, model.steps("built-in") <= 1) == (["CONV_2D"], True)


@pytest.mark.skipif(not which("cc"), reason="there is no C compiler")
def test_the_c_array_holds_the_file_and_is_aligned():
    (model := Path("model.tflite")).write_bytes(data := bytes(range(256)) + b"end")
    write_c_array(model)
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model_data.h"\nint main(void) {'
        "fwrite(model_data, 1, MODEL_DATA_SIZE, stdout); return (size_t)model_data % 16; }\n"
    )
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "main.c", "model_data.c"], check=True)
    assert subprocess.run("./a.out", capture_output=True, check=True).stdout == data


@pytest.mark.parametrize(
    ("build", "target", "message"),
    [
        (case("Atan"), "tflite", "cannot run Atan 'atan0_node': it has no form"),
        (
            graph(lambda net: net.op("Gather", net.op("NonZero", net.x), [0], axis=1)),
            "tflite",
            "cannot run NonZero",
        ),
        (case("Resize", "", [1.0, 1, 2, 2], mode="linear", antialias=1), "tflite", "antialiased"),
        (case("Einsum", equation="bchw->bc"), "tflite", "not a plain product"),
        (case("Split", [0, 4], axis=1, out=["a", "b"]), "tflite", "the empty output 'a'"),
        (case("Pow", "x"), "tflite-micro", "has no POW, which 'pow0' needs"),
        (FLOAT["TopK of the smallest"], "ethos-u85", "has no TOPK_V2, which 'values' needs"),
        (case("Relu", shape=(2,) * 7), "ethos-u55", "has no RELU of more than 6 axes"),
        (
            graph(lambda net: net.op("Clip", net.x, net.input("low", ()))),
            "tflite",
            "'low' is computed",
        ),
    ],
)
def test_what_cannot_be_written_is_refused_before_calibration(build, target, message):
    net = build()
    with pytest.raises(QuantkitError, match=message):
        net.calibrate(target=target, feeds=net.feeds(2))
    assert not Path("quantkit-out/model.quant.onnx").exists()
    assert quantkit.inspect("model.onnx", target=target).refusals


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("fixed_encodings = {}", "LOGISTIC .* must have the scale 1/256 and the zero point -128"),
        ('weights = "int8"', "must have the zero point 0 for its weight"),
        ('weights = "uint8"', "must have int8 weights"),
        ('activations = "int16"', "must have the zero point 0 in int16"),
        ('platform = "ethos-u55"', "unknown platform 'ethos-u55'.*ethos-u55-32"),
        ('bias = "float"', "must have an integer bias"),
    ],
)
def test_a_target_that_breaks_a_rule_of_the_kernels_is_refused(key, message):
    Path("chip.toml").write_text(f'like = "tflite"\n{key}\n')
    with pytest.raises(QuantkitError, match=message):
        mixed_net().calibrate(target="chip.toml")


def test_an_input_of_no_fixed_shape_is_refused_even_if_the_target_allows_it():
    Path("chip.toml").write_text('like = "tflite"\nstatic_shapes = false\n')
    [refusal] = quantkit.inspect(plain_net(("n", 3, 8, 8)).save(), target="chip.toml").refusals
    assert "input 'x' is not an array of numbers with a fixed shape" in refusal


def test_the_rules_that_runtimes_do_not_check():
    pool, conv = (written(QUANTIZED[name]()).graph for name in ("AveragePool", "Conv same"))
    for each in (pool, conv):
        data = each.inputs["x"].tensor
        data.format = replace(data.format, scale=data.format.scale * 1.001)
    assert "one encoding for its inputs and its result" in next(broken_rules(pool))
    assert "bias scale" in next(broken_rules(conv))
