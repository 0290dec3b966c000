"""Build an export's C with gcc's warnings as errors and with its sanitizers, and call it."""

import math
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from quantkit.backends.deploy.firmware.declarations import whole_header
from quantkit.backends.deploy.firmware.joining import joined
from quantkit.backends.deploy.firmware.steps import Steps
from quantkit.run.export_file import Contract, ContractInput, ContractPort

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror"]
STRICT += ["-Wdouble-promotion", "-Wmissing-prototypes", "-Wvla"]
SANITIZED = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
# deploy.c allocates nothing, and the search for leaks fails in some containers.
ENVIRONMENT = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
DRIVER = Path(__file__).with_name("firmware_driver.c")
IMAGE, AUDIO, PUSH, STREAM, INPUT_VALUES, OUTPUT_VALUES, CLASSES, TEXT, BOXES = range(9)
FORMATS = ["RGB", "BGR", "L", "RGBA", "BGRA"]
NULL = np.zeros(0)


def build(*arguments, program="program"):
    subprocess.run(["gcc", *STRICT, *SANITIZED, *arguments, "-lm", "-o", program], check=True)
    return Path(program).resolve()


def run(program):
    return subprocess.run([program], capture_output=True, text=True, env=ENVIRONMENT, check=False)


class Firmware:
    """The functions of one deploy.c, in a process."""

    def __init__(self, process):
        self._process = process

    def call(self, function, numbers, *arrays):
        """Return the result, and then the arrays as the function left them."""
        head = np.array([function, *numbers, *[0] * (5 - len(numbers)), len(arrays)], np.int32)
        pieces = [np.int32(array.nbytes).tobytes() + array.tobytes() for array in arrays]
        self._process.stdin.write(b"".join([head.tobytes(), *pieces]))
        self._process.stdin.flush()
        result, *changed = (self._read(like) for like in (np.int32(0), *arrays))
        return int(result), *changed

    def _read(self, like):
        content = self._process.stdout.read(like.nbytes)
        assert len(content) == like.nbytes, "the program has stopped"
        return np.frombuffer(content, like.dtype).reshape(like.shape)

    def image(self, index, port, pixels, order="RGB", spare=0, upwards=False):
        """Return the buffer and the placement. Rows are `spare` bytes apart."""
        height, width = pixels.shape[:2]
        rows = np.pad(pixels.reshape(height, -1), [(0, 0), (0, spare)], constant_values=77)
        memory = rows[:: -1 if upwards else 1].ravel()[: rows.size - spare]
        stride = -rows.shape[1] if upwards else rows.shape[1]
        numbers = [index, width, height, stride, FORMATS.index(order)]
        status, _, buffer, place = self.call(IMAGE, numbers, memory, dirty(port), np.zeros(6, "i4"))
        assert status == 0
        return buffer, place

    def audio(self, index, port, sound):
        status, _, buffer = self.call(AUDIO, [index, len(sound)], sound, dirty(port))
        assert status == 0
        return buffer

    def boxes(self, buffers, threshold, capacity, extras=0, placement=NULL):
        """Return rows of the corners, the score, the class and so many further values."""
        empty = np.zeros((capacity, 6 + extras), np.float32)
        arrays = empty, placement, np.float32(threshold), *buffers
        count, found, *_ = self.call(BOXES, [capacity], *arrays)
        rows = found[:count].copy()
        rows[:, 5] = found[:count, 5].view(np.int32)
        return rows


@contextmanager
def running(folder, *flags):
    """Yield the functions of the deploy.c in this folder."""
    program = build(*flags, f"-I{folder}", "-include", f"{folder}/deploy.c", DRIVER)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program], env=ENVIRONMENT, **pipes) as process:
        yield Firmware(process)
    assert process.returncode == 0


def written(inputs=(), outputs=(), postprocessing=None, tensors=None, decoded=None):
    """Write deploy.h and deploy.c for these ports, without a model, and return their folder."""
    contract = Contract(
        format="test",
        target="test",
        model_sha256="",
        files=[],
        inputs=list(inputs) or [input_port("x", (1,))],
        outputs=list(outputs) or [output_port("y", (1,))],
        decode_file="decode.onnx" if decoded else None,
        postprocessing=postprocessing,
        estimates={},
        estimated_by=None,
        golden_sample=None,
        golden_runtime=None,
    )
    header = whole_header(Steps.of(contract, tensors or {}, decoded or {}))
    Path("deploy.h").write_text(header)
    Path("deploy.c").write_text(joined("deploy.c", header) + "\n")
    return Path()


def output_port(name, model_shape, order=None, **facts):
    order = order or range(len(model_shape))
    unknown = dict.fromkeys(["layout", "scale", "zero_point", "built_in_mean", "built_in_std"])
    usual = {"type": "float32", "shape": [model_shape[axis] for axis in order], "golden_file": ""}
    facts = unknown | usual | facts
    facts["size_bytes"] = math.prod(facts["shape"]) * np.dtype(facts["type"]).itemsize
    names = {"name": f"device {name}", "model_name": name}
    return ContractPort(**names, model_shape=model_shape, permutation=order, **facts)


def input_port(name, model_shape, order=None, preprocessing=None, audio=None, **facts):
    port = output_port(name, model_shape, order, **facts)
    unknown = dict.fromkeys(["preprocess_function", "fed_back_from"])
    return ContractInput(**dict(port), **unknown, preprocessing=preprocessing, audio=audio)


def dirty(port):
    return np.full(port.size_bytes, 0x5A, np.uint8).view(port.type).reshape(port.shape)
