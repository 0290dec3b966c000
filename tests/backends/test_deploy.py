"""Tests of what an export gives the firmware, and of `compare` on a board's answer."""

import json
import shutil
import subprocess
from pathlib import Path

import mock_device
import numpy as np
import pytest
from examples import run_example
from nets import Net, accept_edits, plain_net, run_model, write_images
from PIL import Image
from typer.testing import CliRunner

import quantkit
from quantkit import QuantkitError
from quantkit.backends.deploy.board import BoardOutput, find_mistake
from quantkit.backends.deploy.c_header import header_text
from quantkit.backends.deploy.c_text import c_constants
from quantkit.cli.commands import app
from quantkit.run.export_file import read_contract

NAMES = ["cat", "dog", "猫"]
HOSTILE = ['a"b', "a\\b", "a b", "A_B", "a_b_2", "??/", "*/", "/*", "int", "class", "猫", "é1", ""]
HOSTILE += ["0", "new\nline", "%s\\", "\x7f1", "x" * 80 + "1", "x" * 80 + "2"]


def raw_detector():
    """A YOLOv8 head of one stride, whose decode a chip without float leaves out."""
    net = Net((1, 3, 32, 48))
    features = net.op("Relu", net.conv(net.x, 3, 8, strides=[8, 8]))
    sides = net.op("Conv", features, net.weights(64, 8, 1, 1), np.zeros(64), out="sides")
    logits = net.op("Conv", features, net.weights(3, 8, 1, 1), np.full(3, -4.0), out="logits")
    cells = np.indices((4, 6))[::-1].reshape(1, 2, -1) + 0.5
    bins = net.op("Transpose", net.op("Reshape", sides, [1, 4, 16, -1]), perm=[0, 1, 3, 2])
    distances = net.op("MatMul", net.op("Softmax", bins, axis=3), np.arange(16.0)[:, None])
    distances = net.op("Reshape", distances, [1, 4, -1])
    near, far = net.op("Split", distances, [2, 2], axis=1, out=["near", "far"])
    centres = net.op("Add", net.op("Mul", net.op("Sub", far, near), 0.5), cells)
    boxes = net.op("Mul", net.op("Concat", centres, net.op("Add", near, far), axis=1), 8.0)
    scores = net.op("Sigmoid", net.op("Reshape", logits, [1, 3, -1]))
    net.op("Concat", boxes, scores, axis=1, out="y")
    return net


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("exported"))
        mock_device.use(patch)
        write_images(size=(32, 48))
        Path("names.txt").write_text("\n".join(NAMES), encoding="utf-8")
        options = {"resize": "letterbox", "pad_value": 114, "names": "names.txt", "task": "yolov8"}
        options |= {"mean": 0, "std": 255}
        model = raw_detector().save()
        run = quantkit.calibrate(model, "img", target="rv1106", effort="fast", out="run", **options)
        quantkit.export(run, "rknn")
    return folder


@pytest.fixture
def contract(exported):
    """Copy the run here, with a right answer in `dumps`."""
    shutil.copytree(exported, Path(), dirs_exist_ok=True)
    shutil.copytree("run/rknn/golden", "dumps")
    return read_contract(Path("run/rknn"))


def golden(port):
    return np.fromfile(f"run/rknn/{port.golden_file}", port.type).reshape(port.shape)


def dequantized(port):
    return ((golden(port) - float(port.zero_point)) * port.scale).astype(np.float32)


def test_the_contract_holds_the_devices_ports_and_the_decode_of_its_outputs(contract):
    [image], post = contract.inputs, contract.postprocessing
    assert (image.name, image.type, image.layout, image.size_bytes) == (
        "pixels",
        "uint8",
        "nhwc",
        4608,
    )
    assert image.preprocessing.model_dump() == {
        "width": 48,
        "height": 32,
        "channels": 3,
        "color": "rgb",
        "resize": "letterbox",
        "resize_short": None,
        "interpolation": "bilinear",
        "pad_value": 114,
        "mean": (0, 0, 0),
        "std": (255, 255, 255),
        "mean_and_std_built_in": True,
    }
    assert np.array_equal(golden(image)[0], Image.open(f"img/{Path(contract.golden_sample).name}"))
    assert [(port.name, port.shape, port.layout) for port in contract.outputs] == [
        ("logits", (1, 4, 6, 3), "nhwc"),
        ("sides", (1, 4, 6, 64), "nhwc"),
    ]
    assert (post.reads, post.box_format, post.strides) == ("device", "distances", [8])
    assert (contract.decode_file, post.class_names) == ("decode.onnx", NAMES)


def test_the_example_gives_an_answer_that_compare_accepts(contract):
    result = quantkit.compare("run", run_example("run/rknn", dumps="new"))
    assert (bool(result), result.samples, contract.golden_count) == (True, 4, 4)
    assert "#define QUANTKIT_GOLDEN_COUNT 4\n" in Path("run/rknn/deploy.h").read_text()
    assert [gap.name for gap in result.outputs] == ["logits", "sides"]


def test_a_run_needs_neither_its_samples_nor_its_names(contract, monkeypatch):
    mock_device.use(monkeypatch)
    shutil.rmtree("img")
    Path("names.txt").unlink()
    quantkit.export("run", "rknn")
    again = read_contract(Path("run/rknn"))
    assert again == contract


def test_a_report_without_the_description_gives_the_same_contract(contract, monkeypatch):
    mock_device.use(monkeypatch)
    report = json.loads(Path("run/report.json").read_bytes())
    del report["task"]["postprocessing"]
    Path("run/report.json").write_text(json.dumps(report))
    accept_edits("run")
    quantkit.export("run", "rknn")
    assert read_contract(Path("run/rknn")) == contract
    Path("run/rknn/golden/mine.bin").touch()
    with pytest.raises(QuantkitError, match="holds other files"):
        quantkit.export("run", "rknn")


PROGRAM = r"""
#include <stdio.h>
#include "deploy.h"
#include "deploy.h"
int main(void) {
    static quantkit_input0_t image[QUANTKIT_INPUT0_ELEMENTS];
    const float mean[] = QUANTKIT_INPUT0_MEAN;
    int i;
    for (i = 0; i < QUANTKIT_NUM_OUTPUTS; i++) printf("%s%c", quantkit_outputs[i].name, 0);
    for (i = 0; i < QUANTKIT_NUM_CLASS_NAMES; i++) printf("%s%c", quantkit_class_names[i], 0);
    printf("%d %g %g %g %d ", (int)sizeof image, mean[0], mean[1], mean[2], QUANTKIT_OUTPUT_INT);
    printf("%d %.9g", (int)quantkit_position(&quantkit_tables[0], 2, 1), QUANTKIT_OUTPUT0_SCALE);
    return 0;
}
"""


@pytest.mark.parametrize(("compiler", "language"), [("cc", "c99"), ("c++", "c++11")])
def test_the_header_compiles_and_keeps_any_name(contract, compiler, language):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    [image], port = contract.inputs, contract.outputs[0]
    pixels = image.preprocessing.model_copy(update={"mean": (np.inf, -1e300, 1e-7)})
    changes = {
        "inputs": [image.model_copy(update={"preprocessing": pixels, "fed_back_from": "*/"})],
        "outputs": [port.model_copy(update={"name": name, "shape": ()}) for name in HOSTILE],
        "postprocessing": contract.postprocessing.updated(class_names=HOSTILE),
        "target": '??/"',
    }
    Path("deploy.h").write_text(header_text(contract.model_copy(update=changes)), encoding="ascii")
    Path("main.c").write_text(PROGRAM)
    flags = [f"-std={language}", "-Wall", "-Wextra", "-pedantic", "-Werror", "-o", "main"]
    subprocess.run([compiler, *flags, "main.c"], check=True)
    *names, figures = subprocess.check_output("./main").decode().split("\0")
    assert names == HOSTILE * 2
    assert figures == f"4608 inf -inf 1e-07 {HOSTILE.index('int')} 129 {port.scale:.9g}"
    assert len(set(c_constants("A", HOSTILE))) == len(HOSTILE)


def test_right_answers_in_the_forms_that_boards_save(contract):
    logits, sides = contract.outputs
    shutil.rmtree("dumps")
    Path("dumps").mkdir()
    dequantized(logits).tofile("dumps/logits.raw")
    one_off = golden(sides).ravel().tolist()
    one_off[5] += 1
    Path("dumps/OUTPUT_1.TXT").write_text(f"# sides\r\n{{{str(one_off)[1:-1]},}};\r\n")
    Path("dumps/log.txt").write_text("booting")
    assert quantkit.compare("run", "dumps")
    assert not quantkit.compare("run", "dumps", min_sqnr=100)
    Path("dumps/logits.raw").unlink()
    np.save("dumps/output_0.npy", golden(logits)[0])
    assert quantkit.compare("run/rknn", "dumps")
    shutil.move("run/rknn", "elsewhere")
    assert quantkit.compare("run", "dumps", export="elsewhere")


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        ("layout", lambda port: golden(port).transpose(0, 3, 1, 2)),
        ("signedness", lambda port: golden(port).view(np.uint8) ^ 128),
        ("not-dequantized", lambda port: golden(port).astype(np.float32)),
        ("byte-order", lambda port: dequantized(port).byteswap()),
        ("constant-output", lambda port: np.zeros_like(golden(port))),
        ("other-answer", lambda port: golden(port) // 2),
    ],
)
def test_a_wrong_answer_fails_with_its_cause(contract, kind, wrong):
    wrong(contract.outputs[0]).tofile("dumps/output_0.bin")
    result = quantkit.compare("run", "dumps")
    assert (bool(result), result.parting) == (False, "logits")
    assert [finding.kind for finding in result.findings] == [kind]


def test_the_command_line_exits_with_the_verdict(contract):
    assert CliRunner().invoke(app, ["compare", "run", "dumps"]).exit_code == 0
    golden(contract.outputs[1]).transpose(0, 3, 1, 2).tofile("dumps/output_1.bin")
    result = CliRunner().invoke(app, ["compare", "run", "dumps"])
    assert result.exit_code == 1
    assert "output_1.bin has the layout NCHW [1,64,4,6], not NHWC [1,4,6,64]" in result.output


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("other.bin", b"", r"no file for the output 'logits'.* 72 bytes as output_0\.bin"),
        ("output_0.bin", bytes(96), r"has 96 bytes.* has 72, or 288 as float32.*padding"),
        ("output_0.bin", bytes(50), "Save the whole buffer"),
        ("output_0.bin", bytes(144), "2 bytes for each value"),
        ("output_0.txt", b"200 " * 72, "holds 200.* from -128 to 127"),
        ("output_0.txt", b"0,5;" * 72, "has 144 numbers"),
        ("output_0.txt", b"1\n0x7f", r"output_0\.txt:2: '0x7f'"),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else None,
)
def test_a_file_that_cannot_be_the_output_is_refused(contract, name, content, message):
    Path("dumps/output_0.bin").unlink()
    Path("dumps", name).write_bytes(content)
    with pytest.raises(QuantkitError, match=message):
        quantkit.compare("run", "dumps")


def test_an_answer_needs_the_export_of_the_same_run(contract):
    file = Path("run/rknn/deploy.json")
    file.write_bytes(file.read_bytes().replace(contract.model_sha256.encode(), b"0"))
    with pytest.raises(QuantkitError, match="exported from another run"):
        quantkit.compare("run", "dumps")
    shutil.rmtree("run/rknn")
    with pytest.raises(QuantkitError, match="Run `quantkit export`"):
        quantkit.compare("run", "dumps")


def test_an_answer_that_is_named_after_the_outputs_is_judged(contract):
    Path("named").mkdir()
    logits, sides = contract.outputs
    np.save("named/logits.npy", logits.to_model(golden(logits)))
    with pytest.raises(QuantkitError, match="no file for the output 'sides'"):
        quantkit.compare("run", "named")
    np.savetxt("named/sides.txt", golden(sides).ravel())
    assert quantkit.compare("run", "named")
    np.savetxt("named/sides.txt", dequantized(sides).ravel() / 2)
    result = quantkit.compare("run", "named")
    assert (bool(result), result.parting) == (False, "sides")


def test_a_later_sample_counts_too(contract):
    shutil.rmtree("dumps/2")
    assert quantkit.compare("run", "dumps").samples == 3
    shutil.copy("dumps/1/output_1.bin", "dumps/3")
    assert not quantkit.compare("run", "dumps")
    Path("dumps/3/output_1.bin").unlink()
    with pytest.raises(QuantkitError, match="3: has no file for the output 'sides'"):
        quantkit.compare("run", "dumps")


@pytest.mark.parametrize("sample", ["", "3"])
def test_a_changed_golden_file_is_refused(contract, sample):
    for folder in ("dumps", "run/rknn/golden"):
        Path(folder, sample, "output_0.bin").write_bytes(bytes(contract.outputs[0].size_bytes))
    with pytest.raises(QuantkitError, match=r"output_0\.bin was changed"):
        quantkit.compare("run", "dumps")


def test_class_ids_scalars_and_shapes_that_depend_on_the_values():
    net = plain_net()
    net.op("ArgMax", "y", axis=1, out="ids")
    net.op("ReduceMean", "y", keepdims=0, out="mean")
    net.op("NonZero", net.op("Greater", "y", 0.0), out="places")
    run = net.calibrate("places", "ids", "mean", target="onnxruntime", no_report=True)
    quantkit.export(run, "onnxruntime")
    contract = read_contract(run.folder / "onnxruntime")
    assert [port.shape for port in contract.outputs[1:]] == [(1, 1, 12, 12), ()]
    assert (contract.inputs[0].layout, contract.inputs[0].preprocessing) == ("nchw", None)
    shutil.copytree(run.folder / "onnxruntime/golden", "dumps")
    assert quantkit.compare(run, "dumps")
    (np.fromfile("dumps/output_0.bin", np.int64) // 2).tofile("dumps/output_0.bin")
    assert not quantkit.compare(run, "dumps")


def test_a_state_names_the_output_that_feeds_it():
    net = Net((1, 4))
    net.op(
        "Tanh",
        net.op("Add", net.op("MatMul", net.x, net.weights(4, 4)), net.input("h", (1, 4))),
        out="next",
    )
    net.op("MatMul", "next", net.weights(4, 4), out="y")
    np.save("steps.npy", net.rng.normal(size=(8, 1, 4)).astype(np.float32))
    options = {"feedback": {"h": "next"}, "target": "onnxruntime", "no_report": True}
    run = quantkit.calibrate(net.save("y", "next"), "steps.npy", effort="fast", **options)
    result = CliRunner().invoke(app, ["export", str(run.folder), "--format", "onnxruntime"])
    contract = read_contract(run.folder / "onnxruntime")
    assert [port.fed_back_from for port in contract.inputs] == [None, "next"]
    assert "'h' with the previous 'next'" in result.output


def test_outputs_of_one_size_are_found_in_each_others_files(contract):
    port = contract.outputs[0]
    first, second = golden(port), golden(port) // 3
    swapped = [BoardOutput(port, "a.bin", second, first), BoardOutput(port, "b.bin", first, second)]
    assert "is in b.bin, not in a.bin" in find_mistake(swapped[0], swapped).cause


def test_inner_tensors_alone_do_not_vouch_for_a_board():
    net = plain_net()
    np.save("x.npy", (feed := net.feeds(1)[0])["x"])
    run = quantkit.calibrate(net.save(), "x.npy", effort="fast")
    Path("dumps").mkdir()
    hidden, y = run_model(run.model_path, feed, ["hidden", "y"])
    np.save("dumps/hidden.npy", hidden)
    np.save("dumps/answer.npy", -y)
    with pytest.raises(QuantkitError, match="no dump is named after 'y'"):
        quantkit.compare(run, "dumps")
    np.save("dumps/y.npy", y)
    assert quantkit.compare(run, "dumps")
