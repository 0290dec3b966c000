"""Export an int8 ncnn model, by replacing the weights of a float ncnn model with our integers."""

from collections.abc import Mapping
from dataclasses import replace

from quantkit.backends.deploy.device_model import DeviceModel
from quantkit.backends.deploy.device_port import DevicePort, to_device
from quantkit.backends.export_job import ExportJob, ExportResult
from quantkit.backends.ncnn.from_source import from_source, stale_blobs
from quantkit.backends.ncnn.int8_layers import as_2d, has_int8_form, table_text, to_int8
from quantkit.backends.ncnn.model_files import KNOWN_LAYERS, NcnnModel
from quantkit.backends.ncnn.packages import NCNN
from quantkit.backends.ncnn.through_pnnx import through_pnnx
from quantkit.backends.ncnn.winograd import overflowing
from quantkit.errors import QuantkitError
from quantkit.graph.network import Node
from quantkit.run.folder import FLOAT_PARAM
from quantkit.utils.units import listed


def export_ncnn(job: ExportJob) -> ExportResult:
    was_imported = (job.run / FLOAT_PARAM).is_file()
    model, nodes = from_source(job) if was_imported else through_pnnx(job)
    model, notes = _quantized(job, model, nodes)
    if was_imported and (stale := stale_blobs(model)):
        model = NcnnModel(model.needed, model.outputs)
        notes.append(
            f"The layers after --outputs that read {listed(stale)} would be wrong, as calibration "
            "may have rescaled those blobs. So all layers after --outputs are left out. To keep "
            "them, add those blobs to --outputs."
        )
    files = model.write(job.folder)
    inputs, outputs = (
        [_port(job, name, name if was_imported else f"{side}{i}") for i, name in enumerate(names)]
        for side, names in (("in", job.network.inputs), ("out", job.network.outputs))
    )
    device = DeviceModel(
        [file.name for file in files], inputs, outputs, NCNN.scripts / "example.py"
    )
    if not NCNN.python(job.python):
        return [], [*notes, f"The model was not run. {NCNN.how_to_install}"], device
    unknown = sorted({layer.kind for layer in model.layers} - KNOWN_LAYERS)
    if was_imported and unknown:  # ncnn loads a custom layer only if the application has it.
        files = NcnnModel(model.needed, model.outputs).write(job.scratch)
        notes.append(f"The check ran without the layers after the outputs: {listed(unknown)}.")
    feeds = job.save_inputs([to_device(inputs, feed) for feed in job.feeds])
    blobs = [port.name for port in (*inputs, *outputs)]
    NCNN.run("run_ncnn.py", job.scratch, *files, feeds, *blobs, python=job.python)
    results = job.load_outputs(outputs)
    device = replace(device, runtime="ncnn", golden_outputs=results[0])
    return [job.check_accuracy(results, "ncnn")], notes, device


def _quantized(
    job: ExportJob, model: NcnnModel, nodes: Mapping[str, Node]
) -> tuple[NcnnModel, list[str]]:
    """Return the model with its int8 layers, and notes. This also writes model.table."""
    weights = {node: job.encodings.constants[node.inputs[1]].integers for node in job.layers}
    without_winograd, layers, quantized = overflowing(job.network, weights), [], {}
    for layer in model.layers:
        if (node := nodes.get(layer.name)) not in weights or not has_int8_form(layer):
            layers.append(layer)
            continue
        for part in as_2d(layer) if layer.kind.endswith("1D") else [layer]:
            if part.name == layer.name and node:
                winograd = node not in without_winograd
                quantized[part.name] = to_int8(part, node, job.encodings, winograd)
            layers.append(quantized[part.name].layer if part.name in quantized else part)
    if unmatched := weights.keys() - {nodes[name] for name in quantized}:
        raise QuantkitError(
            f"ncnn has no int8 layer for {listed(sorted(node.name for node in unmatched))}. "
            "Calibrate with --keep-float for each."
        )
    (job.folder / "model.table").write_bytes(table_text(quantized).encode())
    masked = [name for name in quantized if nodes[name] in without_winograd]
    notes = [f"Winograd is turned off for {listed(masked)}, where it could overflow."]
    return replace(model, layers=layers), notes if masked else []


def _port(job: ExportJob, name: str, blob: str) -> DevicePort:
    """Describe a blob. It is float32, and has no batch axis."""
    shape = job.port(name).shape
    has_batch = len(shape) > 1 and shape[0] == 1
    return job.port(name, blob, dtype="float32", shape=shape[has_batch:] or (1,))
