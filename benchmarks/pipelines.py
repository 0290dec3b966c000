"""Follow the guide for PP-OCR or for Whisper, and build the models in RKNN. Needs `make rknn`.

Whisper also needs the recordings that prompts.py names, and QUANTKIT_TORCH_PYTHON: a Python with
torch, transformers and onnxscript.
"""

import argparse
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import prompts
import soundfile
from measure import QUANTKIT, measure
from shared import MODELS, row

import quantkit

DOCS = Path(__file__).resolve().parents[1] / "docs"
OUT = Path("quantkit-out")
WINDOW_SECONDS = 30


def prepare_ocr():
    """Five lines of each receipt are known. Their files are named after it."""
    detector, recognizer = MODELS["ppocr_det"], MODELS["ppocr_rec"]
    shutil.copyfile(detector.path, "det.onnx")
    shutil.copyfile(recognizer.path, "rec.onnx")
    texts = (recognizer.path.parents[2] / recognizer.spec["labels"]).read_text().splitlines()
    lines = defaultdict(list)
    for file, text in zip(recognizer.files("evaluation"), texts, strict=True):
        lines[file.stem.partition("_")[0]].append(text)
    labels = {file: "|".join(lines[file.stem]) for file in detector.files("evaluation")}
    write_lists(detector.files("calibration"), labels)


def prepare_whisper():
    """The first half of the clips calibrates, and the second is for the report."""
    python = os.environ.get("QUANTKIT_TORCH_PYTHON", sys.executable)
    subprocess.run([python, "export.py"], check=True, capture_output=True)
    plain_words, texts = runpy.run_path("transcribe.py")["plain_words"], {}
    for index, clip in enumerate(prompts.clips(WINDOW_SECONDS)):
        soundfile.write(file := Path(f"{index:02}.wav"), clip.sound, prompts.RATE)
        texts[file] = plain_words(clip.text)
    files, half = list(texts), (len(texts) + 1) // 2
    write_lists(files[:half], {file: texts[file] for file in files[half:]})


def write_lists(calibration, labels):
    Path("calib.txt").write_text("".join(f"{file}\n" for file in calibration))
    Path("test.txt").write_text("".join(f"{file}\n" for file in labels))
    Path("test.labels").write_text("".join(f"{f.name}\t{text}\n" for f, text in labels.items()))


def arguments_in_guide(example, command):
    guide = (DOCS / "guides" / f"{example}.md").read_text("utf-8").replace("\\\n", "")
    return shlex.split(re.search(f"^quantkit ({command} .*)", guide, re.MULTILINE)[1])


def print_results():
    report = quantkit.load(OUT).report
    whole = report.task.metrics[0]
    row("quantized", whole.name, "layers in 8 bits", "MB")
    row("none", f"{whole.float_value:.1f}", "", "")
    for model in report.pipeline.models:
        own = quantkit.load(OUT / model.name).report
        in_8_bits = sum(not layer.float_reason for layer in own.layers)
        layers, size = f"{in_8_bits} of {len(own.layers)}", own.sizes.quantized_bytes / 1e6
        row(model.name, f"{model.alone.quantized_value:.1f}", layers, f"{size:.1f}")
    row("both", f"{whole.quantized_value:.1f}", "", "")
    shared = sum(each.encoding == "shared" for each in report.pipeline.handovers)
    print(f"{shared} of {len(report.pipeline.handovers)} handovers have one encoding.")
    print(report.summary)


def main():
    examples = {"ocr": prepare_ocr, "whisper": prepare_whisper}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=examples)
    parser.add_argument("folder", type=Path, help="for the models, the samples and the run")
    arguments, options = parser.parse_known_args()
    shutil.copytree(DOCS / "examples" / arguments.example, arguments.folder, dirs_exist_ok=True)
    os.chdir(arguments.folder)
    examples[arguments.example]()
    cost = measure([*QUANTKIT, *arguments_in_guide(arguments.example, "calibrate"), *options])
    print_results()
    print(f"{cost.seconds:.0f} s, {cost.cpu_seconds:.0f} s of CPU time, {cost.megabytes:.0f} MB")
    sys.stdout.flush()
    sys.exit(subprocess.call([*QUANTKIT, *arguments_in_guide(arguments.example, "export")]))


if __name__ == "__main__":
    main()
