"""Check a translation against LiteRT, which runs in its own process: a bad file can crash it."""

import json
import logging
import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.backends.tflite.importer.contents import encoding_of, is_quantized
from quantkit.backends.tflite.importer.files import FileModel, FileOperator, FileTensor
from quantkit.backends.tflite.importer.tables import DAMAGED
from quantkit.backends.tflite.importer.translation import Translation
from quantkit.backends.toolchain import ToolchainError, run_program
from quantkit.errors import QuantkitError
from quantkit.files.folders import temporary_folder
from quantkit.graph.network import Network, Tensor
from quantkit.graph.operators.table import Trait
from quantkit.graph.provenance import AFTER_QUANTIZE, SUFFIXES
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace

log = logging.getLogger(__name__)

SCRIPT = Path(__file__).parents[1] / "scripts" / "run_litert.py"
# The check holds all tensors at once. A small file must not make it take much memory.
MOST_ELEMENTS, ALWAYS_CHECKED, ELEMENTS_PER_BYTE = 2**27, 2**24, 64
# The error that is allowed, as a share of the tensor's size. With integer weights, LiteRT rounds
# the data of a float layer too.
FLOAT_ERROR, INTEGER_ERROR = 1e-3, 0.05
CANCELLED = 1e-5  # of the inputs' size, for a result that is almost zero
LONGEST_REASON = 160
OURS = f"{AFTER_QUANTIZE}_by_onnx"


def check_translation(path: Path, model: FileModel, translation: Translation) -> None:
    """Each operator starts from LiteRT's own tensors, so the first difference is at its cause."""
    if not find_spec("ai_edge_litert"):
        return
    most = min(ALWAYS_CHECKED + ELEMENTS_PER_BYTE * path.stat().st_size, MOST_ELEMENTS)
    if _elements(trace(translation.network, {})) > most:
        log.warning("%s was not checked against LiteRT: its tensors are too large.", path)
        return
    if expected := _in_litert(path, model, translation):
        _compare(model, translation, expected)


def _random_inputs(translation: Translation) -> dict[str, Any]:
    """Return an array for each input, by its number in the file. An index is 0 or 1."""
    rng, arrays = np.random.default_rng(0), {}
    for name in translation.network.inputs:
        tensor, shape = translation.held[name].tensor, translation.held[name].value.shape
        values = rng.random(shape) if tensor.type.startswith("float") else rng.integers(0, 2, shape)
        if is_quantized(tensor) or tensor.type == "uint8":
            values = rng.integers(np.iinfo(tensor.type).min, np.iinfo(tensor.type).max, shape)
        arrays[str(tensor.number)] = np.asarray(values, tensor.type)
    return arrays


def _compare(model: FileModel, translation: Translation, in_litert: Mapping[int, Array]) -> None:
    """Raise an error at the first tensor that differs. `in_litert` has them by their numbers."""
    producer = {tensor: each for each in model.operators for tensor in each.outputs}
    tensors, real = {name: held.tensor for name, held in translation.held.items()}, {}
    for name, tensor in tensors.items():
        if tensor.number is not None:
            array, value = in_litert[tensor.number], translation.held[name].value
            if array.shape != value.shape:
                raise _mismatch(producer.get(tensor) or name, f"the shape {array.shape}")
            encoding = encoding_of(tensor)
            array = encoding.dequantize(array) if encoding else array.astype(value.dtype)
            real[name] = np.asarray(value.from_file(array), order="C")
    network = _starting_from(translation.network, real)
    found = Session(network, optimize=False).run(real)
    sizes = {tensors[name]: _size(array) for name, array in real.items()}
    for name, expected in real.items():
        tensor = tensors[name]
        if name + OURS in found and tensor in producer:
            with np.errstate(all="ignore"):
                error = _size(found[name + OURS].astype(float) - expected)
            if error > _tolerance(producer[tensor], tensor, sizes):
                difference = f"values that differ by {error:.3g}, at a size of {sizes[tensor]:.3g}"
                raise _mismatch(producer[tensor], difference)


def _elements(network: Network) -> int:
    """Count the elements of all results, and of the largest copy that a kernel makes of windows."""
    tensors, windows = network.tensors, [0]
    for node in (node for node in network.nodes if node.has(Trait.WINDOW)):
        taps, steps = (math.prod(node.attributes[key]) for key in ("kernel_shape", "strides"))
        data = node.output if node.op == "ConvTranspose" else node.inputs[0]
        windows.append(tensors[data].size * taps // steps)
    results = (name for name in network.live if not name.endswith(SUFFIXES))
    return sum(tensors[name].size for name in results) + max(windows)


def _in_litert(path: Path, model: FileModel, translation: Translation) -> dict[int, Array]:
    numbers = {held.tensor.number for held in translation.held.values()}
    request = {
        "tensors": sorted(number for number in numbers if number is not None),
        "operators": model.needed,
        "has_custom": any(each.code.startswith("custom") for each in model.operators),
    }
    with temporary_folder() as folder:
        (folder / "request.json").write_text(json.dumps(request))
        np.savez(folder / "inputs.npz", **_random_inputs(translation))
        try:
            run_program([sys.executable, "-I", SCRIPT, path.absolute()], folder, "LiteRT")
        except ToolchainError as error:
            raise QuantkitError(f"LiteRT cannot read it. {DAMAGED}\n{error}") from error
        if (refusal := folder / "refusal.txt").exists():
            reason = shorten(refusal.read_text("utf-8"), LONGEST_REASON)
            log.warning("%s was not checked, as LiteRT says: %s", path, reason)
            return {}
        with np.load(folder / "tensors.npz") as arrays:
            return {int(number): array for number, array in arrays.items()}


def _starting_from(network: Network, given: Feed) -> Network:
    """Make these tensors inputs, and what the graph computes for them its outputs."""
    nodes = [
        node.changed(outputs=[name + OURS * (name in given) for name in node.outputs])
        for node in network.nodes
    ]
    inputs = {name: Tensor(array.dtype).declared(name) for name, array in given.items()}
    computed = (name + OURS for name in given if name in network.producer)
    return replace(network, nodes=nodes, inputs=inputs).with_outputs(computed)


def _tolerance(
    operator: FileOperator, tensor: FileTensor, sizes: Mapping[FileTensor, float]
) -> float:
    inputs = [each for each in operator.inputs if each]
    share = INTEGER_ERROR if any(map(is_quantized, inputs)) else FLOAT_ERROR
    encoding, largest = encoding_of(tensor), max(sizes.get(each, 0) for each in inputs)
    return share * sizes[tensor] + CANCELLED * largest + (encoding.scale if encoding else 0)


def _size(array: Array) -> float:
    """Return the root mean square of the finite elements."""
    finite = array[np.isfinite(array)].astype(float)
    return math.sqrt(np.square(finite).mean()) if finite.size else 0


def _mismatch(place: object, difference: str) -> QuantkitError:
    return QuantkitError(
        f"{place}: quantkit reads it differently from LiteRT, which gives {difference}. "
        "Cut the model before it with --outputs, or give it as ONNX."
    )
