"""The backend for Paddle.

It imports an inference model through paddle2onnx. It exports a Paddle-Lite model through x2paddle
and Paddle's quantizer, which receives our scales.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from quantkit.arrays import Array
from quantkit.backends.backend import Backend, DeviceModel, Exported, Workspace, save_model
from quantkit.backends.checks import Reference
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.paddle.forms import in_paddle_forms
from quantkit.backends.toolchain import Toolchain, load_outputs, save_feeds
from quantkit.errors import QuantkitError, located
from quantkit.files.folders import temporary_folder
from quantkit.graph.builder import NetworkBuilder
from quantkit.graph.cut import pin_shapes, without_dead_code
from quantkit.graph.load import load_network
from quantkit.graph.network import Network, declared_shape
from quantkit.graph.operators.table import Trait
from quantkit.graph.shapes import ShapeInference
from quantkit.loading.model_files import Importer, InputShapes
from quantkit.targets.plan import Plan
from quantkit.targets.target import Target

SCRIPTS = Path(__file__).with_name("scripts")
PADDLE = Toolchain("paddle", "paddle2onnx", SCRIPTS, "`pip install paddle2onnx paddlepaddle`")
PADDLE_LITE = Toolchain(
    "paddle-lite", "paddlelite", SCRIPTS, "install Paddle-Lite as docs/guides/paddle.md says"
)
SUFFIXES = (".pdmodel", ".json")
FILES = ("model.nb", "model.pdmodel", "model.pdiparams", "scales.json")
RUNTIME = "Paddle's executor"


def is_paddle(path: Path) -> bool:
    files = path.iterdir() if path.is_dir() else [path]
    return any(file.suffix.lower() in (*SUFFIXES, ".pdiparams") for file in files)


def paddle_files(path: Path) -> list[Path]:
    """Return the program file and the parameter file. A folder must hold exactly one such pair."""
    programs = sorted(path.iterdir()) if path.is_dir() else [path]
    pairs = [
        [file, file.with_suffix(".pdiparams")]
        for file in programs
        if file.suffix.lower() in SUFFIXES
    ]
    complete = [pair for pair in pairs if all(map(Path.is_file, pair))]
    if len({params for _, params in complete}) != 1:
        raise QuantkitError(
            f"{path}: is not one Paddle inference model. Give a .pdmodel or .json file, "
            "with a .pdiparams of the same name beside it."
        )
    return complete[0]


def import_paddle(
    path: Path, shapes: InputShapes, needs_weights: bool, outputs: Sequence[str] = ()
) -> Network:
    with temporary_folder() as folder:
        # Use copies, because the converter writes next to the files that it reads.
        files = [
            shutil.copyfile(file, folder / f"model{file.suffix.lower()}")
            for file in paddle_files(path)
        ]
        with located(path):
            PADDLE.run("paddle_to_onnx.py", folder, *files, "model.onnx")
        network = _fix_scalar_concats(load_network(folder / "model.onnx"))
    # Paddle accepts input sizes other than those that the model was saved with.
    input_shapes = {name: declared_shape(value) or () for name, value in network.inputs.items()}
    for name, sizes in input_shapes.items():
        requested = shapes.get(name) or shapes.get("", ())
        if len(requested) == len(sizes):
            input_shapes[name] = tuple(
                a if a == b else None for a, b in zip(sizes, requested, strict=True)
            )
    return pin_shapes(network, input_shapes) if shapes else network


def _fix_scalar_concats(network: Network) -> Network:
    """Reshape the scalar inputs of Concat nodes to vectors.

    paddle2onnx builds some shapes with a Concat of scalars, which ONNX does not allow.
    """
    new = NetworkBuilder(network)
    one = new.add_constant("quantkit.one", [1])
    inference = ShapeInference(new.result(), {})
    for node in network.nodes:
        inputs = list(node.inputs)
        for index, name in enumerate(node.inputs):
            if node.op == "Concat" and inference.tensors[name].rank == 0:
                inputs[index] = new.op("Reshape", name, one, output=f"{node.output}_part{index}")
                inference.add(new.nodes[-1])
        new.add(node.changed(inputs))
        inference.add(new.nodes[-1])
    return without_dead_code(new.result())


def export_paddle_lite(model: ChipModel, reference: Reference, workspace: Workspace) -> Exported:
    scratch = workspace.scratch
    network = in_paddle_forms(model.at_fixed_shapes(model.with_dequantized_weights))
    save_model(network, scratch / "refitted.onnx")
    np.savez(scratch / "layers.npz", *_thresholds(model))
    feeds = [{name: feed[name] for name in network.inputs} for feed in reference.feeds]
    PADDLE_LITE.run(
        "to_paddle_lite.py", scratch, save_feeds(scratch, feeds), python=workspace.python
    )
    for name in FILES:
        shutil.copyfile(scratch / "int8" / name, workspace.folder / name)
    input_names, output_names = json.loads((scratch / "names.json").read_bytes())
    inputs = [model.port(*names) for names in zip(network.inputs, input_names, strict=True)]
    outputs = [model.port(*names) for names in zip(network.outputs, output_names, strict=True)]
    results = load_outputs(scratch, outputs)
    device = DeviceModel(FILES[:1], inputs, outputs, SCRIPTS / "example.py", RUNTIME, results)
    notes = ["model.nb is for ARM, and was not run: Paddle-Lite's x86 kernels cannot verify it."]
    return Exported(device, [reference.check_accuracy(results, RUNTIME)], notes)


def _thresholds(model: ChipModel) -> list[Array]:
    """Return three arrays for each layer: its weight, channel thresholds and input threshold."""
    qmax = model.target.weight_spec.qmax
    arrays = []
    for node in model.layers:
        data = model.encodings.tensors[node.inputs[0]]
        weight = model.encodings.constants[node.inputs[1]]
        scales = np.broadcast_to(weight.scale, len(weight.integers))
        arrays += [weight.values(), qmax * scales, np.array(qmax * data.scale)]
    return arrays


def refusals(network: Network, plan: Plan, target: Target) -> Iterator[str]:
    """Find what the target cannot list, since only shapes show it."""
    for node in network.nodes:
        shape = network.tensors[node.output].shape or ()
        if node.has(Trait.WINDOW) and len(shape) > 4:
            yield target.refusal(node, "it is 3-D")


BACKEND = Backend(
    export_paddle_lite, Importer(is_paddle, import_paddle, paddle_files), refusals=refusals
)
