"""Real exports: self_test.c passes or names the stage, and deploy.c agrees with the report."""

import re
import shutil
import subprocess
from pathlib import Path

import firmware
import mock_device
import numpy as np
import pytest
import soundfile
from firmware import build, needs_gcc, running
from nets import ROOT, Net, plain_net, run_model, without_digests, write_images
from PIL import Image
from test_deploy import raw_detector

import quantkit
from quantkit.backends.deploy.firmware.self_test import _against_empty_input, _Kept
from quantkit.backends.tflite.resolver import method_of, write_resolver
from quantkit.data.images import load_image, place_image
from quantkit.run.export_file import read_contract, to_device, to_model
from quantkit.run.stored import read_samples_file
from quantkit.tasks.choose import named_task
from quantkit.tasks.task import Example

pytestmark = needs_gcc
PHOTOS = sorted((ROOT / "calibration/images").glob("*.jpg"))[:8]
NO_MODEL = "model: not run, as no function was given\n"
ANSWER = "answer, from the expected outputs: ok\n"


def self_test(export):
    done = firmware.run(build(export / "deploy.c", export / "self_test.c"))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def without_c(export):
    return " ".join(note for note in export.notes if "no C" in note)


@pytest.fixture(scope="module")
def bundled(tmp_path_factory):
    out, options = tmp_path_factory.mktemp("bundled") / "run", {"pad_value": 114, "task": "yolov5"}
    options |= {"resize": "letterbox", "mean": 0, "std": 255, "effort": "fast", "no_report": True}
    model = ROOT / "calibration/shapes.onnx"
    run = quantkit.calibrate(model, PHOTOS, target="onnxruntime", out=out, **options)
    assert not without_c(quantkit.export(run, "onnxruntime"))
    return out


def test_on_real_samples_the_input_and_the_boxes_are_the_runs(bundled):
    contract, [fed] = read_contract(bundled / "onnxruntime"), read_samples_file(bundled).inputs
    [port], count = contract.inputs, 0
    with running(bundled / "onnxruntime") as c:
        for photo in PHOTOS:
            buffer, place = c.image(0, port, np.asarray(Image.open(photo)))
            values = load_image(photo, fed.as_input())
            assert np.array_equal(buffer, port.to_device(values))
            names = [each.model_name for each in contract.outputs]
            arrays = run_model(bundled / "model.quant.onnx", {fed.name: values}, names)
            buffers = list(
                to_device(contract.outputs, dict(zip(names, arrays, strict=True))).values()
            )
            outputs = to_model(contract.outputs, buffers)
            [found] = named_task("yolov5", Example(outputs, "nchw", (160, 160))).predict(outputs)
            boxes = place_image(photo, fed.as_input()).to_image(found.boxes)
            expected = np.c_[boxes, found.scores, found.classes]
            assert c.boxes(buffers, 0, 200, placement=place) == pytest.approx(expected, abs=1e-3)
            count += np.count_nonzero(found.scores > 0.5)
    assert count > len(PHOTOS)


# A board with a fault in one stage. The model is the file's own record of its outputs.
BOARD = r"""
#include <stdlib.h>
#define QUANTKIT_NO_MAIN
#include "self_test.c"
static int fault;
static int run(void *context) {
    void *const *outputs = context;
    for (int i = 0; i < QUANTKIT_NUM_OUTPUTS - (fault == 1); i++)
        fill(&output_forms[i], &golden_outputs[i], outputs[i]);
    return fault == 2 ? 7 : 0;
}
int main(void) {
    QUANTKIT_GOLDEN_BUFFERS;
    for (fault = 0; fault < 3; fault++)
        printf("= %d\n", quantkit_self_test(inputs, outputs, run, (void *)outputs));
    return 0;
}
"""


def test_the_self_test_passes_and_names_the_stage_that_differs(bundled):
    export = shutil.copytree(bundled / "onnxruntime", Path("export"))
    assert (export / "self_test.c").stat().st_size < 2**20
    build("-c", export / "self_test.c", program="self_test.o")
    source = (export / "deploy.c").read_text()
    assert "#ifdef" not in source
    assert not re.search("bicubic|opencv|nearest|fft|DFL|malloc", source.replace("_BICUBIC", ""))
    edits = {
        ("", ""): (0, "input 0, from an image: ok\n" + NO_MODEL + ANSWER),
        ("job->red = is_bgr ? 2 : 0", "job->red = 2"): (1, "input 0, from an image: DIFFERS"),
        ("2 * a.x - 0.5f", "2 * a.x"): (3, "expected outputs: DIFFERS"),
    }
    for edit, (status, words) in edits.items():
        (export / "edited.c").write_text(source.replace(*edit))
        done = firmware.run(build(export / "edited.c", "self_test.o"))
        assert (done.returncode, words in done.stdout) == (status, True)

    (export / "board.c").write_text(BOARD)
    printed = firmware.run(build(export / "deploy.c", export / "board.c")).stdout
    assert re.findall(r"= (\d)", printed) == ["0", "2", "2"]
    assert re.findall(r"model: ([^.\n]*)", printed) == [
        "ok",
        "DIFFERS in output 2",
        "DIFFERS, as its function gave 7",
    ]


def test_two_models_link_into_one_program_and_need_only_libm(monkeypatch):
    """One has a decode.onnx, and its run keeps no raw sample. The other listens."""
    mock_device.use(monkeypatch)
    write_images(size=(32, 48))
    options = {"mean": 0, "std": 255, "task": "yolov8", "target": "rv1106", "out": "first"}
    detector = raw_detector().calibrate(feeds="img", **options)
    without_digests("first")
    shutil.rmtree("img")
    write_images(size=(32, 48))
    assert not without_c(quantkit.export(detector.folder, "rknn"))
    assert read_contract(Path("first/rknn")).decode_file

    net = Net((1, 49, 10))
    net.op(
        "Softmax", net.op("MatMul", net.op("Flatten", net.x), net.weights(4, 490).T / 9), out="y"
    )
    soundfile.write("a.flac", np.random.default_rng(0).normal(0, 0.1, 44100), 22050)
    options = {"preset": "mlperf-kws", "target": "onnxruntime", "out": "second"}
    spotter = net.calibrate(feeds=["a.flac"], no_report=True, **options)
    Path("a.flac").unlink()
    quantkit.export(spotter, "onnxruntime")

    files = []
    for name, export in {"first": "first/rknn", "second": "second/onnxruntime"}.items():
        build(
            "-c",
            f"-Dmain={name}",
            "-Wno-missing-prototypes",
            f"{export}/self_test.c",
            program=f"{name}.o",
        )
        files += [f"{name}.o", f"{export}/deploy.c"]
    Path("main.c").write_text(
        "int first(void), second(void);\nint main(void) { return first() || second(); }\n"
    )
    done = firmware.run(build(*files, "main.c"))
    assert (done.returncode, done.stdout.count(ANSWER), done.stdout.count(": ok")) == (0, 2, 5)
    alone = ["-O1", "-nostdlib", "-shared", "-fPIC", "-fno-stack-protector", "-Wl,--no-undefined"]
    subprocess.run(["gcc", *alone, *files[1::2], "-lm"], check=True)


def test_an_image_is_tested_even_if_the_run_has_kept_only_arrays():
    pixels = [
        np.asarray(Image.open(photo).resize((12, 12))).transpose(2, 0, 1)[None] for photo in PHOTOS
    ]
    options = {"mean": 100, "std": 50, "color": "bgr", "target": "onnxruntime", "no_report": True}
    run = plain_net().calibrate(feeds=[{"x": each} for each in pixels], **options)
    export = quantkit.export(run, "onnxruntime")
    assert (
        without_c(export)
        == "deploy.c has no C for what follows the outputs, as the run has no task."
    )
    assert self_test(run.folder / "onnxruntime").startswith("input 0, from an image: ok")
    [port] = read_contract(run.folder / "onnxruntime").inputs
    corner = np.fromfile(run.folder / "onnxruntime" / port.raw_file, np.uint8, 3)
    assert corner[::-1].tolist() in [each[0, :, 0, 0].tolist() for each in pixels]


@pytest.mark.parametrize(("noise", "limit"), [(0.1, 0.3), (0.4, 0.7), (0.6, None)])
def test_the_limit_of_a_noisy_model_is_narrowed_so_that_an_empty_input_fails(noise, limit):
    port, expected = firmware.output_port("y", (4,)), np.ones(4, np.float32)
    kept = _against_empty_input([port], [_Kept(expected, None, 3 * noise)], {"y": 0 * expected})
    assert (kept and kept[0].tolerance) == pytest.approx(limit)


def test_a_released_run_whose_answer_needs_its_decode():
    shutil.copytree(ROOT / "tests/compatibility/release_0_2", ".", dirs_exist_ok=True)
    export = quantkit.export("runs/decode", "rknn", allow_unfit=True)
    assert "no C for decode.onnx" in without_c(export)
    assert self_test(Path("runs/decode/rknn")).endswith(ANSWER)


def test_a_text_is_tested_with_its_characters():
    write_images()
    Path("names.txt").write_text("<blank>\n" + "\n".join('ab"猫'), encoding="utf-8")
    net = Net()
    steps = net.op("MatMul", net.op("Reshape", net.x, [1, 12, 36]), net.weights(5, 36).T)
    net.op("Softmax", steps, axis=2, out="y")
    options = {"task": "ctc", "names": "names.txt", "mean": 128, "std": 30, "no_report": True}
    export = net.calibrate(feeds="img", target="onnxruntime", **options).folder / "onnxruntime"
    quantkit.export(export.parent, "onnxruntime")
    assert self_test(export).endswith(ANSWER)
    assert "#define QUANTKIT_GOLDEN_ANSWERS 0" not in (export / "self_test.c").read_text()


def own_reading(path):
    return np.asarray(Image.open(path), np.float32).transpose(2, 0, 1)[None] / 255


def test_the_steps_without_c_are_named():
    write_images()
    options = {"preprocess": own_reading, "task": "segmentation", "target": "onnxruntime"}
    run = plain_net().calibrate(feeds="img", no_report=True, **options)
    note = without_c(quantkit.export(run, "onnxruntime"))
    assert re.search("--preprocess function, .*own_reading.*; nor for .* 'segmentation'", note)
    assert self_test(run.folder / "onnxruntime").count("not tested") == 2


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_resolver_adds_each_operator_once():
    methods = {"CONV_2D": "Conv2D", "RELU6": "Relu6", "SELECT_V2": "SelectV2", "PADV2": "PadV2"}
    methods |= {"MAX_POOL_2D": "MaxPool2D", "ETHOSU": "EthosU", "BATCH_MATMUL": "BatchMatMul"}
    assert list(map(method_of, methods)) == [f"Add{name}" for name in methods.values()]
    write_resolver(Path(), [*methods, "CONV_2D"])
    header = Path("tensorflow/lite/micro/micro_mutable_op_resolver.h")
    header.parent.mkdir(parents=True)
    adders = "".join(f"int Add{name}() {{ return ++used > N; }}" for name in methods.values())
    header.write_text(
        "typedef int TfLiteStatus; enum { kTfLiteOk };\n"
        "#define TF_LITE_ENSURE_STATUS(a) if (a) return 1\n"
        "namespace tflite { template <int N> struct MicroMutableOpResolver "
        f"{{ int used; {adders} }}; }}"
    )
    main = "static QuantkitOpResolver r; return quantkit_add_operators(r) ? 0 : r.used;"
    Path("main.cc").write_text(f'#include "op_resolver.h"\nint main() {{ {main} }}')
    subprocess.run(["g++", "-Wall", "-Werror", "-I.", "main.cc", "-o", "main"], check=True)
    assert firmware.run("./main").returncode == len(methods)
