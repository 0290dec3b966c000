"""Write deploy.h, deploy.c and self_test.c."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantkit.arrays import Feed, detached
from quantkit.backends.checks import Reference, outputs_of
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.deploy.firmware.declarations import whole_header
from quantkit.backends.deploy.firmware.joining import joined
from quantkit.backends.deploy.firmware.self_test import GoldenSample, self_test_text
from quantkit.backends.deploy.firmware.steps import Steps
from quantkit.backends.deploy.golden import shapes_of
from quantkit.backends.deploy.raw_inputs import (
    in_need_of_resizing,
    model_tensor,
    whole_raw_sample,
)
from quantkit.errors import QuantkitError
from quantkit.graph.session import Session
from quantkit.run.export_file import HEADER, SELF_TEST, SOURCE, Contract
from quantkit.tasks.detection.task import Detection
from quantkit.tasks.task import Task


def write_firmware(
    folder: Path,
    contract: Contract,
    model: ChipModel,
    golden: Reference,
    raw: Feed,
    task: Task | None,
) -> list[str]:
    """Return the notes on steps that have no C.

    `raw` is the first golden sample, as far as the run keeps it. `task` reads the tensors that the
    contract's tables describe.
    """
    every = [*golden.float_outputs, *golden.simulated_outputs]
    has_fixed_shapes = all(shapes_of(each) == shapes_of(every[0]) for each in every)
    first = golden.first()
    [decoded] = first.decoded(first.simulated_outputs)
    steps = Steps.of(contract, first.simulated_outputs[0], decoded, has_fixed_shapes)
    header, sample = whole_header(steps), _golden_sample(steps, raw, model, first)
    files = {
        HEADER: header.rstrip(),
        SOURCE: joined(SOURCE, header),
        SELF_TEST: self_test_text(steps, header, sample, golden, _detector(steps, task)),
    }
    for name, text in files.items():
        (folder / name).write_bytes(f"{text}\n".encode())
    return steps.notes()


def _golden_sample(steps: Steps, kept: Feed, model: ChipModel, first: Reference) -> GoldenSample:
    """Put the raw sample in the place of the first golden one, and run the model on it."""
    contract, feed = steps.contract, dict(first.feeds[0])
    ports = [contract.inputs[index] for index in (*steps.images, *steps.sounds)]
    raw = whole_raw_sample(ports, kept, feed)
    for port in (port for port in ports if port.model_name in raw):
        name = port.model_name
        if port.preprocessing:
            raw[name] = in_need_of_resizing(raw[name], port.preprocessing)
        values, dtype = model_tensor(port, raw[name]), feed[name].dtype
        if dtype.kind != "f":
            values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        feed[name] = values.astype(dtype)
    session = Session(model.quantized, optimize=False)
    outputs, for_zeros = detached(session.run(feed)), None
    with suppress(QuantkitError):
        for_zeros = detached(session.run({name: np.zeros_like(a) for name, a in feed.items()}))
    shapes = {port.model_name: port.model_shape for port in contract.outputs}
    fits = shapes.items() <= shapes_of(outputs).items()
    if not fits:  # The shapes depend on the values.
        outputs = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    floats = outputs_of(model.network, [feed])
    sample = replace(first, feeds=[feed], float_outputs=floats, simulated_outputs=[outputs])
    is_comparable = for_zeros and shapes_of(for_zeros) == shapes_of(outputs)
    return GoldenSample(raw, sample, fits, for_zeros if is_comparable else None)


def _detector(steps: Steps, task: Task | None) -> Detection | None:
    """Return the task if it has the contract's head. An empty scene may suggest another."""
    if not (steps.answer == "boxes" and isinstance(task, Detection)):
        return None
    facts = {"box_format", "coordinate_scale", "keypoint_format", "angle_format", "needs_nms"}
    own, described = task.postprocessing(), steps.described
    is_same = own.model_dump(include=facts) == described.model_dump(include=facts)
    sigmoids = [[table.needs_sigmoid for table in each.tables] for each in (own, described)]
    return task if is_same and sigmoids[0] == sigmoids[1] else None
