"""Test the C of real exports: on a PC against quantkit's own results, and on Cortex-M in QEMU.

Usage: python benchmarks/in_firmware.py [--keep FOLDER] [--ultralytics FOLDER] [MODEL ...]
`--ultralytics` adds the models that `in_ultralytics.py --keep FOLDER` has trained.
It needs gcc, espeak-ng, qemu-system-arm, gcc-arm-none-eabi and libnewlib-arm-none-eabi.
"""

import argparse
import ctypes
import importlib
import os
import re
import runpy
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import soundfile
from measure import QUANTKIT, measure
from shared import CORPUS, MODELS, row
from speech import spoken

from quantkit.backends.checks import outputs_of
from quantkit.backends.deploy.firmware.answers import box_rows
from quantkit.backends.deploy.firmware.steps import Steps
from quantkit.backends.deploy.postprocessing import stored_task
from quantkit.data.images import decode
from quantkit.graph.load import load_network
from quantkit.run.export_file import read_contract, to_device, to_model
from quantkit.run.inputs_file import _listed_samples, stored_inputs
from quantkit.run.stored import read_run
from quantkit.run.stored_model import stored_float_model

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))
firmware = importlib.import_module("firmware")

SAMPLES = 20
# QEMU's board, and the top of the stack.
CORES = {"cortex-m4": ("mps2-an386", 0x20400000), "cortex-m55": ("mps3-an547", 0x20080000)}
KEYWORDS = ["down", "go", "left", "no", "off", "on", "right", "stop", "up", "yes"]
VOICES = ["en-us+m1", "en-us+f1", "en-gb+m5", "en-gb+f3"]


def keyword_spotter(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for word, voice in product(KEYWORDS, VOICES):
        sound = rng.normal(0, 0.002, 16000)
        speech = np.trim_zeros(spoken(word, voice, 150, 50, 16000))[:14000]
        sound[2000 : 2000 + len(speech)] += 0.6 * speech
        soundfile.write(folder / f"{word}_{voice}.wav", sound, 16000)
    model = CORPUS / "models/mlperf_tiny/kws_float.tflite"
    return ["--model", model, "--preset=mlperf-kws", "--dataset", folder]


def cases(folder, trained):
    """Return each model's options of `calibrate`, its target and its format."""
    bundled = ["--recipe", ROOT / "pyproject.toml", "--dataset", ROOT / "datasets.txt"]
    found = {
        "bundled detector": (bundled, "tflite-micro", "tflite"),
        "MobileNet": (MODELS["mobilenet_v1_025"].flags(), "tflite-micro", "tflite"),
        "text recognizer": (MODELS["ppocr_rec"].flags(), "tflite", "tflite"),
        "keyword spotter": (keyword_spotter(folder / "words"), "tflite-micro", "tflite"),
        "NanoDet": (MODELS["nanodet_m"].flags(), "tflite", "tflite"),
        "YOLOv5n": (MODELS["yolov5n"].flags(), "rv1106", "rknn"),
        "DEIMv2": (MODELS["deimv2_atto"].flags(), "onnxruntime", "onnxruntime"),
    }
    for model in sorted(trained.resolve().glob("*/model.onnx")) if trained else []:
        options = ["--model", model, "--dataset", model.with_name("data.yaml")]
        found[f"YOLO11 {model.parent.name}"] = (options, "ethos-u55", "tflite")
    return found


def exported(run, options, target, export_format):
    if not run.exists():
        options = [*options, "--target", target, "--effort=fast", "--threads=1", "--out", run]
        measure([*QUANTKIT, "calibrate", *options])
    command = [*QUANTKIT, "export", run, "--format", export_format, "--allow-unfit"]
    measure(command, statuses=(0, 1))
    return run / export_format


def on_real_samples(folder, export):
    """Return the input's largest error in steps, and how many answers are the report's."""
    run, contract = read_run(folder), read_contract(export)
    network, [port] = stored_float_model(run), contract.inputs
    kept = stored_inputs(run, network, Path())
    task = stored_task(run, network, kept.inputs, kept.feeds[0]).task
    samples = _listed_samples(run.recipe, network, kept.inputs, Path())[:SAMPLES]
    feeds = [sample.load() for sample in samples]
    results = outputs_of(load_network(run.model_path), feeds)
    worst, same, items = 0, 0, 0
    with firmware.running(export, "-O1") as c:
        for sample, feed, result in zip(samples, feeds, results, strict=True):
            if port.audio:
                sound, _ = soundfile.read(sample.file, dtype="int16")
                buffer, place = c.audio(0, port, sound), None
            else:
                buffer, place = c.image(0, port, np.asarray(decode(sample.file, "RGB")))
            errors = buffer.astype(float) - port.to_device(feed[port.model_name])
            worst = max(worst, np.abs(errors).max())
            buffers = list(to_device(contract.outputs, result).values())
            decoded = outputs = to_model(contract.outputs, buffers)
            if run.decode_path:
                [decoded] = outputs_of(load_network(run.decode_path), [outputs])
            steps, prediction = Steps.of(contract, outputs, decoded), task.predict(decoded)
            is_same, count = same_answer(c, steps, buffers, prediction, sample, place)
            same, items = same + is_same, items + count
    unit = steps.answer.replace("ctc", "characters")
    return f"{worst:g}", f"{same} of {len(samples)}, with {items:,} {unit}"


def same_answer(c, steps, buffers, prediction, sample, place):
    """Return whether the C gives the prediction, and the number of its items."""
    if steps.answer == "classes":
        best = c.call(firmware.CLASSES, [5], np.zeros((5, 2), np.int32), *buffers)[1]
        return np.array_equal(best[:, 0], prediction.classes[0]), 5
    if steps.answer == "ctc":
        length, text, *_ = c.call(firmware.TEXT, [999], np.zeros(999, np.uint8), *buffers)
        wanted = "".join(steps.described.class_names[index] for index in prediction[0])
        return text[:length].tobytes().decode() == wanted, len(wanted)
    rows = box_rows(steps, prediction[0], sample.placement())
    expected = np.array([np.concatenate([np.ravel(field) for field in each]) for each in rows])
    found = c.boxes(buffers, 0, 400, expected.shape[1] - 6, place)
    # Scores that differ in their last bit may come in either order.
    matches = np.isclose(found[:, None], expected, atol=0.01).all(axis=2)
    return len(found) == len(rows) and matches.any(axis=0).all(), len(rows)


def with_the_runtime(export):
    """Call the self-test with a function that runs the model, by the export's example.py."""
    contract, library = read_contract(export), Path("library.so").resolve()
    sources, quiet = [export / "deploy.c", export / "self_test.c"], "-DQUANTKIT_PRINT=(void)"
    subprocess.run(["gcc", "-shared", "-fPIC", quiet, *sources, "-lm", "-o", library], check=True)
    inputs = {port.name: firmware.dirty(port) for port in contract.inputs}
    outputs = {port.name: firmware.dirty(port) for port in contract.outputs}
    files = [str(export / name.replace("_vela", "")) for name in contract.files]
    run_model = runpy.run_path(export / "example.py")["run"]

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    def run(_):
        [results] = run_model(files, [inputs], list(outputs))
        for buffer, result in zip(outputs.values(), results, strict=True):
            buffer[...] = result
        return 0

    def pointers(buffers):
        return (ctypes.c_void_p * len(buffers))(*(each.ctypes.data for each in buffers.values()))

    prefix = re.search(r"(quantkit_\w+_)##name", (export / "deploy.h").read_text())[1]
    self_test = getattr(ctypes.CDLL(library), f"{prefix}self_test")
    return "FAILED" if self_test(pointers(inputs), pointers(outputs), run, None) else "passes"


def in_qemu(export, core):
    """Return the bytes of deploy.c's code and tables, and of the stack that the self-test used."""
    board, stack = CORES[core]
    gcc = ["arm-none-eabi-gcc", "-Os", f"-mcpu={core}", "-mthumb", "-mfloat-abi=hard"]
    subprocess.run([*gcc, *firmware.STRICT, "-c", export / "deploy.c"], check=True)
    size = int(subprocess.check_output(["arm-none-eabi-size", "deploy.o"]).split()[6])
    layout = f"-Wl,--section-start=.vectors=0,--defsym=__stack={stack},-Tdata=0x21000000"
    sources = [f"-I{export}", ROOT / "benchmarks/cortex_m.c", "deploy.o", "-lm"]
    subprocess.run([*gcc, "--specs=rdimon.specs", layout, *sources, "-o", "test.elf"], check=True)
    qemu = ["qemu-system-arm", "-M", board, "-nographic", "-monitor", "none", "-serial", "none"]
    qemu += ["-nic", "none", "-semihosting", "-kernel", "test.elf"]
    done = subprocess.run(qemu, capture_output=True, text=True, timeout=120, check=False)
    printed = done.stdout + done.stderr
    if done.returncode or "answer, from the expected outputs: ok" not in printed:
        return size, f"FAILED: {printed}"
    return size, re.search(r"stack: (\d+)", printed)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs")
    parser.add_argument("--ultralytics", type=Path)
    arguments = parser.parse_args()
    sizes = [f"{core}: {what}" for core in CORES for what in ("code", "stack")]
    row("model", "target", "input's error", "answers as in the report", "with the model", *sizes)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.keep or scratch).resolve()
        every = cases(folder, arguments.ultralytics)
        for name in arguments.models or every:
            options, target, export_format = every[name]
            os.chdir(tempfile.mkdtemp(dir=scratch))
            run = folder / name.replace(" ", "_")
            export = exported(run, options, target, export_format)
            status = "-" if export_format == "rknn" else with_the_runtime(export)
            figures = [figure for core in CORES for figure in in_qemu(export, core)]
            row(name, target, *on_real_samples(run, export), status, *figures)


if __name__ == "__main__":
    main()
