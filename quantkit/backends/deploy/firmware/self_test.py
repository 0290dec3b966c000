"""The arrays of self_test.c: one raw sample, and what each stage must make of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.backends.checks import ENOUGH_DB, Reference
from quantkit.backends.deploy.c_text import Code, c_array, c_macros, c_numbers, c_type
from quantkit.backends.deploy.firmware.answers import GoldenAnswer, golden_answer
from quantkit.backends.deploy.firmware.declarations import flags, reading_flags
from quantkit.backends.deploy.firmware.joining import joined
from quantkit.backends.deploy.firmware.steps import Steps
from quantkit.backends.deploy.raw_inputs import image_of, placement_of, tolerance
from quantkit.run.export_file import DevicePort, to_device, to_model
from quantkit.tasks.detection.task import Detection

MOST_WHOLE, SPREAD = 2**14, 2**12  # Of a buffer with more elements, only this many are kept.
MOST_COPIED = 2**18  # bytes of all the inputs that have no raw sample
# A right runtime has up to twice the expected outputs' error, perhaps in the other direction.
NOISE_MARGIN = 3
# In a noisy model, an empty input may pass that. The limit is then narrowed, if there is room.
LEAST_MARGIN, SHARE_OF_EMPTY = 1.25, 0.7
PIXEL_FORMATS = {1: "QUANTKIT_GREY", 3: "QUANTKIT_RGB", 4: "QUANTKIT_RGBA"}
NULL = Code("NULL")


@dataclass(frozen=True)
class GoldenSample:
    """Raw pictures or clips, by the model's inputs, and the one feed that they give."""

    raw: Feed
    reference: Reference
    has_own_outputs: bool  # If not, those of the reference only have the buffers' shapes.
    outputs_for_zeros: Feed | None  # what a model gives whose input is never written


@dataclass(frozen=True)
class _Kept:
    """What self_test.c holds of one buffer."""

    buffer: Array
    positions: Array | None  # None if it is whole
    tolerance: float = 0.0

    def of(self, buffer: Array) -> Array:
        return buffer.ravel() if self.positions is None else buffer.ravel()[self.positions]


def self_test_text(
    steps: Steps, header: str, tested: GoldenSample, golden: Reference, detector: Detection | None
) -> str:
    """The `golden` samples show the model's usual error."""
    contract, raw, sample = steps.contract, tested.raw, tested.reference
    outputs = to_device(contract.outputs, sample.simulated_outputs[0])
    buffers = outputs
    if steps.reads_decode_file:
        [decoded] = sample.decoded([to_model(contract.outputs, list(outputs.values()))])
        buffers = to_device(steps.table_ports, decoded)
    placement, placed = None, None
    if steps.images:
        placed = steps.images[0]
        port = contract.inputs[placed]
        placement = placement_of(raw[port.model_name], image_of(port))
    answer = golden_answer(steps, buffers, detector, placement)

    of_outputs = GoldenAnswer() if steps.reads_decode_file else answer
    kept = [_kept_output(port, of_outputs, sample, golden) for port in contract.outputs]
    narrowed = _against_empty_input(contract.outputs, kept, tested.outputs_for_zeros)
    sections = [
        "/* ---- The golden sample ---- */",
        flags(reading_flags([*contract.inputs, *contract.outputs, *steps.table_ports])),
        c_macros("QUANTKIT_GOLDEN", {"placed_input": placed, "buffers": _own_buffers(steps)}),
        *_raw_sections(steps, raw),
        *_input_sections(steps, tested),
        *_buffer_sections("golden_outputs", narrowed or kept),
        c_macros("QUANTKIT_GOLDEN", {"is_weak": not narrowed}),
        *(_decoded_sections(steps, buffers, answer) if answer.sections else ()),
        *answer.sections,
    ]
    return joined("self_test.c", header, {"golden_sample.h": "\n\n".join(sections)})


def _own_buffers(steps: Steps) -> Code:
    """Return the declarations of `inputs` and `outputs`, for a program without a runtime."""
    lines = []
    for side, ports in (("input", steps.contract.inputs), ("output", steps.contract.outputs)):
        names = [f"{side}{index}" for index in range(len(ports))]
        for name, port in zip(names, ports, strict=True):
            lines.append(f"static quantkit_{name}_t {name}[{math.prod(port.shape) or 1}]")
        lines.append(f"void *const {side}s[] = {{{', '.join(names)}}}")
    return Code("\\\n    " + "; \\\n    ".join(lines))


def _raw_sections(steps: Steps, raw: Feed) -> Iterator[str]:
    inputs = steps.contract.inputs
    images: list[list[Any]] = [[NULL, 0, 0, 0, 0] for _ in inputs]
    sounds, lengths = [NULL] * len(inputs), [0] * len(inputs)
    for index, port in enumerate(inputs):
        if port.model_name not in raw:
            continue
        name, values = Code(f"raw_{index}"), raw[port.model_name]
        yield c_numbers(name, values)
        if port.audio:
            sounds[index], lengths[index] = name, len(values)
        else:
            height, width, channels = values.shape
            images[index] = [name, width, height, width * channels, Code(PIXEL_FORMATS[channels])]
    yield flags(["golden_has_raw"] if raw else [])
    if steps.images:
        yield flags(["golden_has_images"])
        yield c_array("quantkit_image", "golden_images[]", images)
    if any(lengths):
        yield flags(["golden_has_sound"])
        yield c_array("int16_t *const", "golden_sounds[]", sounds)
        yield c_array("int32_t", "golden_sound_lengths[]", lengths)


def _input_sections(steps: Steps, tested: GoldenSample) -> Iterator[str]:
    kept, runs_model, room = [], tested.has_own_outputs, MOST_COPIED
    for port in steps.contract.inputs:
        buffer = port.to_device(tested.reference.feeds[0][port.model_name])
        if port.model_name in tested.raw:
            kept.append(_Kept(buffer, _positions(buffer, []), tolerance(port, buffer)))
            continue
        is_constant = (buffer == buffer.flat[:1]).all()  # as a new state is
        is_copied = not is_constant and buffer.nbytes <= room
        kept.append(_Kept(buffer, None if is_copied else np.zeros(0, np.int32)))
        room -= buffer.nbytes if is_copied else 0
        runs_model = runs_model and bool(is_constant or is_copied)
    yield c_macros("QUANTKIT_GOLDEN", {"runs_model": runs_model})
    yield from _buffer_sections("golden_inputs", kept)


def _decoded_sections(steps: Steps, buffers: Feed, answer: GoldenAnswer) -> Iterator[str]:
    if not steps.reads_decode_file:
        return
    kept, names = [], []
    for index, port in enumerate(steps.table_ports):
        buffer = buffers[port.name]
        kept.append(_Kept(buffer, _positions(buffer, answer.positions.get(port.name, []))))
        names.append(f"decoded{index}")
        yield f"static {c_type(port.type)} {names[-1]}[{buffer.size or 1}];"
    yield f"static void *const decoded_buffers[] = {{{', '.join(names)}}};"
    yield from _buffer_sections("golden_decoded", kept)


@np.errstate(all="ignore")
def _kept_output(
    port: DevicePort, answer: GoldenAnswer, sample: Reference, golden: Reference
) -> _Kept:
    name = port.model_name
    buffer = port.to_device(sample.simulated_outputs[0][name])
    kept = _Kept(buffer, _positions(buffer, answer.positions.get(port.name, [])))
    values, floats = port.dequantized(kept.of(buffer)), sample.float_outputs[0][name]
    errors = []
    if floats.shape == port.model_shape:
        errors.append(_size(values - port.dequantized(kept.of(port.to_device(floats)))))
    for expected, simulated in zip(golden.float_outputs, golden.simulated_outputs, strict=True):
        if expected[name].shape == simulated[name].shape:
            errors.append(_size(expected[name].astype(np.float32) - simulated[name]))
    # One sample's error may be small by chance.
    noise = max(*errors[:1], _size(np.array(errors)), (port.scale or 0) / 6)
    least = _size(values) * 10 ** (-ENOUGH_DB / 20)
    return _Kept(buffer, kept.positions, max(NOISE_MARGIN * noise, least))


@np.errstate(all="ignore")
def _against_empty_input(
    ports: Sequence[DevicePort], kept: list[_Kept], for_zeros: Feed | None
) -> list[_Kept] | None:
    """Return the outputs with limits that an empty input fails, or None if no limit can do that."""
    if not for_zeros:
        return kept
    distances = []
    for port, each in zip(ports, kept, strict=True):
        buffers = each.buffer, port.to_device(for_zeros[port.model_name])
        right, wrong = (port.dequantized(each.of(buffer)) for buffer in buffers)
        distances.append(_size(right - wrong))
    shares = SHARE_OF_EMPTY * np.nan_to_num(np.divide(distances, [each.tolerance for each in kept]))
    best = int(shares.argmax())
    if shares[best] < LEAST_MARGIN / NOISE_MARGIN:
        return None
    narrowed = replace(kept[best], tolerance=kept[best].tolerance * min(float(shares[best]), 1))
    return [*kept[:best], narrowed, *kept[best + 1 :]]


def _size(values: Array) -> float:
    """Return the root mean square of the finite values."""
    finite = values[np.isfinite(values)]
    return math.sqrt(np.square(finite).mean(dtype=float)) if finite.size else 0.0


def _positions(buffer: Array, needed: Sequence[Array]) -> Array | None:
    if buffer.size <= MOST_WHOLE:
        return None
    # Steps of the golden ratio favour no channel and no column.
    spread = np.arange(SPREAD) * (math.sqrt(5) - 1) / 2 % 1 * buffer.size
    return np.unique(np.concatenate([spread, *needed]).astype(np.int32))


def _buffer_sections(name: str, buffers: Sequence[_Kept]) -> Iterator[str]:
    """Yield an array of `golden_buffer`. What is not kept becomes the lowest value."""
    rows = []
    for index, kept in enumerate(buffers):
        values, positions = Code(f"{name}_{index}"), NULL
        own = kept.of(kept.buffer)
        lowest = kept.buffer.min() if kept.buffer.size else 0
        yield c_numbers(values, np.append(own, lowest).astype(own.dtype))
        if kept.positions is not None:
            positions = Code(f"{values}_at")
            yield c_numbers(positions, kept.positions)
        rows.append([values, positions, len(own), own.itemsize, kept.tolerance])
    yield c_array("golden_buffer", f"{name}[]", rows)
