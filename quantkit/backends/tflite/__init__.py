"""The backend for TFLite: LiteRT, Arm's Ethos-U and microcontrollers. It needs no TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from quantkit.backends.backend import Backend, DeviceModel, Exported, Workspace
from quantkit.backends.checks import Reference
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.tflite.platforms import DELEGATES, PLATFORMS
from quantkit.backends.tflite.refusals import refusals, unwritable
from quantkit.backends.tflite.tensors import FLOAT
from quantkit.backends.tflite.values import Value
from quantkit.backends.tflite.writer import Graph, to_graph
from quantkit.errors import QuantkitError
from quantkit.formatting import tally
from quantkit.graph.network import Network
from quantkit.loading.model_files import Importer, InputShapes
from quantkit.run.export_file import DevicePort

MODEL = "model.tflite"
EXAMPLE = Path(__file__).with_name("scripts") / "example.py"


def export_tflite(chip: ChipModel, reference: Reference, workspace: Workspace) -> Exported:
    if not find_spec("ai_edge_litert"):
        raise QuantkitError("this needs ai-edge-litert. Run `pip install 'quantkit[tflite]'`.")
    # These import it, and a calibration for this backend must work without it.
    from quantkit.backends.tflite import checks, microcontrollers, verisilicon
    from quantkit.backends.tflite.flatbuffer import to_flatbuffer

    images = {i.name: i.layout for i in chip.inputs if i.layout and i.takes_images}
    graph = to_graph(chip.network, chip.encodings, chip.target, images, chip.fused_ops)
    for refusal in unwritable(graph, chip.target):
        raise QuantkitError(f"{refusal} If an earlier release made the run, calibrate again.")
    file = to_flatbuffer(graph)
    (workspace.folder / MODEL).write_bytes(file)
    model = DeviceModel([MODEL], _ports(chip, graph.inputs), _ports(chip, graph.outputs), EXAMPLE)

    results = [
        checks.rules_check(graph),
        checks.operators_check(chip, reference.feeds, graph, file, model),
    ]
    for kernels in ("built-in", "XNNPACK"):
        outputs = checks.outputs_in_litert(reference.feeds, file, model, kernels)
        results.append(reference.check_accuracy(outputs, f"LiteRT's {kernels} kernels"))
    model = replace(model, runtime="LiteRT", golden_outputs=outputs)

    platform = PLATFORMS[chip.target.platform]
    if platform.ethos_u:
        finished = microcontrollers.for_ethos_u(model, graph, platform, reference, workspace)
    elif platform.has_micro:
        finished = microcontrollers.for_micro(model, graph, reference, workspace)
    elif platform.verisilicon and chip.target.activation_spec.dtype == "uint8":
        finished = verisilicon.check_on_npu(model, graph, chip, reference, workspace)
    else:
        finished = Exported(model)
    notes = [*_float_note(graph), *checks.drift_notes(graph), *finished.notes]
    notes += [] if chip.target.platform else _delegate_notes(graph)
    return Exported(finished.device, [*results, *finished.checks], notes)


def _ports(chip: ChipModel, values: Mapping[str, Value]) -> list[DevicePort]:
    return [
        chip.port(name, dtype=v.tensor.dtype.name, encoding=v.tensor.encoding, permutation=v.layout)
        for name, v in values.items()
    ]


def _float_note(graph: Graph) -> list[str]:
    in_float = [each.code for each in graph.operators if each.outputs[0].dtype == FLOAT]
    if not in_float:
        return [f"All {len(graph.operators)} operators compute in integers."]
    return [
        f"{len(in_float)} of {len(graph.operators)} operators compute in float, which an NPU "
        f"leaves to the CPU: {tally(in_float)}. The run's report says why."
    ]


def _delegate_notes(graph: Graph) -> list[str]:
    in_8_bits = [each.code for each in graph.operators if each.outputs[0].dtype.itemsize == 1]
    return [
        f"{npu} cannot run {tally(code for code in in_8_bits if code in lacking)} of this file."
        for npu, lacking in DELEGATES.items()
        if set(lacking) & set(in_8_bits)
    ]


def is_tflite(path: Path) -> bool:
    return path.suffix.lower() in (".tflite", ".lite")


def is_our_export(imported: Network) -> bool:
    """The importer keeps the file's description as the version of its producer."""
    return imported.header.producer_version.startswith("quantkit ")


def _read(path: Path, shapes: InputShapes, needs_weights: bool, outputs: Sequence[str]) -> Network:
    from quantkit.backends.tflite.importer import import_tflite  # An export does not need it.

    return import_tflite(path, shapes, outputs)


BACKEND = Backend(export_tflite, Importer(is_tflite, _read, lambda path: [path]), refusals=refusals)
