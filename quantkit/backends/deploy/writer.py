"""Write deploy.json, the golden files and the example beside an exported model."""

import ast
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.backends.backend import DeviceModel
from quantkit.backends.checks import Reference
from quantkit.backends.deploy.golden import shapes_of
from quantkit.backends.deploy.raw_inputs import model_tensor, revealing_picture, whole_raw_sample
from quantkit.data.inputs import Input
from quantkit.files.structured import json_file
from quantkit.run.export_file import (
    CONTRACT,
    EXAMPLE,
    GOLDEN,
    RAW_FOLDER,
    AudioPreprocessing,
    Contract,
    ContractInput,
    ContractPort,
    DevicePort,
    DevicePostprocessing,
    ImagePreprocessing,
    raw_input_file,
    sample_folder,
)
from quantkit.run.folder import DECODE
from quantkit.run.stored import StoredRun
from quantkit.tasks.postprocessing import Postprocessing, ValueTable, positions_in

# The part of example.py that all exports share. Its first function stands for a backend's `run`.
SHARED_EXAMPLE = Path(__file__).parent / "scripts/example_main.py"


@dataclass(frozen=True)
class _Script:
    """A script's docstring, the imports at its top, and the rest."""

    docstring: str | None
    imports: list[str]
    body: str


def write_contract(
    folder: Path,
    run: StoredRun,
    export_format: str,
    device: DeviceModel,
    fed_inputs: Sequence[Input],
    reference: Reference,
    postprocessing: Postprocessing | None,
    sample: str | None,
    raw: Feed,
) -> Contract:
    """The reference's feeds are the golden inputs.

    `sample` names the first, unless it is noise. `raw` is what the run keeps of it unprocessed.
    """
    answers = device.golden_outputs or reference.simulated_outputs
    # After an NMS, a shape depends on the values. The contract has only the first sample's.
    kept = [i for i, each in enumerate(answers) if shapes_of(each) == shapes_of(answers[0])]
    feeds, expected = [reference.feeds[i] for i in kept], [answers[i] for i in kept]
    outputs = [
        _write_golden(folder, f"output_{index}", port, expected)
        for index, port in enumerate(device.outputs)
    ]
    fed = {each.name: each for each in fed_inputs}
    device_names = {port.model_name: port.name for port in device.outputs}
    inputs = []
    for index, port in enumerate(device.inputs):
        name = port.model_name
        golden = _write_golden(folder, f"input_{index}", port, feeds)
        state = run.recipe.feedback.get(name)
        inputs.append(
            ContractInput(
                **dict(golden),
                preprocessing=None if state else _preprocessing(fed[name], port),
                audio=_audio(fed[name], device.inputs),
                preprocess_function=None if state else fed[name].options.function_name,
                fed_back_from=device_names.get(state, state) if state else None,
            )
        )
    raw = whole_raw_sample(inputs, raw, feeds[0])
    contract = Contract(
        format=export_format,
        target=run.encodings.target.name,
        model_sha256=run.encodings.model_sha256,
        files=list(device.files),
        inputs=[_with_raw_file(folder, index, port, raw) for index, port in enumerate(inputs)],
        outputs=outputs,
        decode_file=DECODE if run.encodings.decode else None,
        postprocessing=on_device(postprocessing, outputs) if postprocessing else None,
        estimates=dict(device.estimates),
        estimated_by=device.estimated_by,
        golden_count=len(kept),
        golden_sample=sample,
        golden_runtime=device.runtime if device.golden_outputs else None,
    )
    (folder / CONTRACT).write_bytes(json_file(contract))
    (folder / EXAMPLE).write_bytes(_example_text(device.example).encode())
    return contract


def on_device(described: Postprocessing, ports: Sequence[DevicePort]) -> DevicePostprocessing:
    """Point the tables at the device's outputs, if all their values lie there at even steps."""
    by_name = {port.model_name: port for port in ports}
    tables = []
    for table in described.tables:
        moved = _moved(table, by_name[table.output]) if table.output in by_name else None
        if not moved:
            return DevicePostprocessing(**dict(described), reads="model")
        tables.append(moved)
    shapes = {port.name: port.shape for port in ports}
    result = described.updated(tables=tables, output_shapes=shapes)
    return DevicePostprocessing(**dict(result), reads="device")


def _moved(table: ValueTable, port: DevicePort) -> ValueTable | None:
    positions = port.in_model_layout(positions_in(port.shape)).ravel()[table.positions()]
    moved = ValueTable.at(positions, **dict(table) | {"output": port.name})
    return moved if np.array_equal(moved.positions(), positions) else None


def _write_golden(
    folder: Path, stem: str, port: DevicePort, samples: Sequence[Feed]
) -> ContractPort:
    found = samples[0][port.model_name].shape
    if found != port.model_shape:
        shape = tuple(found[axis] for axis in port.permutation)
        port = port.model_copy(update={"shape": shape, "model_shape": found})
    for index, tensors in enumerate(samples):
        array = port.to_device(tensors[port.model_name])
        _write_array(sample_folder(folder / GOLDEN, index) / f"{stem}.bin", array)
    return ContractPort(**dict(port), size_bytes=array.nbytes, golden_file=f"{GOLDEN}/{stem}.bin")


def _with_raw_file(folder: Path, index: int, port: ContractInput, raw: Feed) -> ContractInput:
    """Write a sample for the firmware's own preprocessing, and the buffer that it must give."""
    if port.model_name not in raw:
        return port
    values, file = raw[port.model_name], f"{RAW_FOLDER}/sample_{index}.bin"
    if port.preprocessing:
        values = revealing_picture(values, port.preprocessing)
    elif port.audio:
        values = np.pad(values, (0, port.audio.clip_length - len(values)))
    _write_array(folder / file, values)
    expected = port.to_device(model_tensor(port, values))
    _write_array(folder / raw_input_file(index), expected)
    return port.model_copy(update={"raw_file": file, "raw_shape": values.shape})


def _write_array(file: Path, array: Array) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(array.astype(array.dtype.newbyteorder("<")).tobytes())


def _preprocessing(fed: Input, port: DevicePort) -> ImagePreprocessing | None:
    options = fed.options
    if not (fed.layout and fed.takes_images) or options.preprocess:
        return None
    sizes = dict(zip(fed.layout, port.model_shape, strict=True))
    return ImagePreprocessing(
        width=sizes["w"],
        height=sizes["h"],
        channels=sizes["c"],
        color=fed.color,
        resize=options.resize,
        resize_short=options.resize_short,
        interpolation=options.interpolation,
        pad_value=options.pad_value,
        mean=np.broadcast_to(options.mean or 0, sizes["c"]).tolist(),
        std=np.broadcast_to(options.std or 1, sizes["c"]).tolist(),
        mean_and_std_built_in=port.built_in_mean is not None,
    )


def _audio(fed: Input, ports: Sequence[DevicePort]) -> AudioPreprocessing | None:
    audio = fed.options.audio
    if not audio:
        return None
    rate_input = next((port.name for port in ports if port.model_name == audio.rate_input), None)
    return AudioPreprocessing(
        **dict(audio) | {"rate_input": rate_input},
        kind=audio.features,
        frame_count=audio.frames,
        values_per_frame=audio.frame_size,
    )


def _example_text(backend_example: Path) -> str:
    """Join the shared part of example.py with a backend's imports and its function `run`."""
    shared, own = _read_script(SHARED_EXAMPLE), _read_script(backend_example)
    docstring = "\n\n".join(filter(None, [shared.docstring, own.docstring]))
    imports = list(dict.fromkeys([*shared.imports, *own.imports]))
    imports.sort(key=lambda line: (line.startswith("from"), line.lower()))
    standard = [line for line in imports if line.split()[1] in sys.stdlib_module_names]
    others = [line for line in imports if line not in standard]
    head = "\n\n".join([f'"""{docstring}\n"""', "\n".join(standard), "\n".join(others)])
    _, _, after_run = shared.body.partition("\n\n\n")
    return f"{head}\n\n\n{own.body}\n\n\n{after_run}\n"


def _read_script(path: Path) -> _Script:
    source = path.read_text(encoding="utf-8")
    module = ast.parse(source)
    imports = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
    body = "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip()
    return _Script(ast.get_docstring(module), [ast.unparse(node) for node in imports], body)
