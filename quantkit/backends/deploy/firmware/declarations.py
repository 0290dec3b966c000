"""The second half of deploy.h: the functions of deploy.c, and the facts that drive them."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from quantkit.backends.deploy.c_header import header_text
from quantkit.backends.deploy.c_text import Code, c_array, c_identifier, c_macros, c_numbers
from quantkit.backends.deploy.firmware.joining import joined
from quantkit.backends.deploy.firmware.steps import Steps
from quantkit.data.front_end import mel_filters, window_of
from quantkit.files.structured import json_file
from quantkit.run.export_file import AudioPreprocessing, ContractInput, DevicePort
from quantkit.tasks.detection import boxes, oriented_boxes
from quantkit.tasks.postprocessing import positions_in

WIDE_TYPES = {"uint32", "int64", "uint64", "float32", "float64"}  # These are read as a float.
FILTER_FILES = {"bilinear": "pillow", "bicubic": "pillow", "nearest": "nearest", "opencv": "opencv"}
SYMBOLS = """\
/* Each export's functions link under names of their own, so two models fit into one program. */
#define QUANTKIT_SYMBOL(name) quantkit_{digest}_##name"""


def whole_header(steps: Steps) -> str:
    contract = steps.contract
    digest = hashlib.sha256(json_file(contract)).hexdigest()[:8]
    facts = [SYMBOLS.format(digest=digest), flags(_step_flags(steps))]
    facts += [_audio_macros(steps)] if steps.sounds else []
    facts += [_box_macros(steps)] if steps.answer == "boxes" else []
    known = header_text(contract, facts)
    private = [*_forms(steps, known), *_audio_tables(steps)]
    for_deploy_c = (
        "#if defined(QUANTKIT_PRIVATE) /* Only deploy.c and self_test.c read the rest. */"
    )
    return header_text(
        contract, [*facts, joined("functions.h", known), for_deploy_c, *private, "#endif"]
    )


def flags(names: Iterable[str]) -> str:
    return c_macros("QUANTKIT", dict.fromkeys(names, True))


def reading_flags(ports: Iterable[DevicePort]) -> list[str]:
    types = {port.type for port in ports}
    types |= {"wide_floats"} if types & WIDE_TYPES else set()
    types |= {"floats"} if types & {"wide_floats", "float16"} else set()
    return [f"reads_{name}" for name in sorted(types)]


def _step_flags(steps: Steps) -> Iterator[str]:
    contract = steps.contract
    has = {
        "has_images": steps.images,
        "has_placement": steps.images or steps.answer == "boxes",
        "has_audio": steps.sounds,
        "has_input_values": steps.other_inputs,
        "has_output_values": steps.reads_values,
        f"has_{steps.answer}": steps.answer,
        "reads_decode_file": steps.reads_decode_file,
        "writes_integers": any(np.dtype(port.type).kind != "f" for port in contract.inputs),
    }
    yield from (name for name, holds in has.items() if holds)
    yield from (f"writes_{port.type}" for port in contract.inputs)
    yield from reading_flags(
        [*steps.table_ports, *(contract.outputs if steps.reads_values else ())]
    )
    for image in filter(None, (contract.inputs[index].preprocessing for index in steps.images)):
        yield from (f"uses_{FILTER_FILES[image.interpolation]}", f"uses_{image.interpolation}")
        if FILTER_FILES[image.interpolation] == "pillow" and _pillow_may_start_with_columns():
            yield "uses_columns_first"
        if image.resize != "stretch":
            yield "uses_center_crop" if image.resize == "center-crop" else "uses_fitting"
    if steps.answer:
        described, has_ids = steps.described, bool(steps.tables("classes"))
        uses = {
            "class_ids": has_ids,
            "best_channel": described.best_class_only or (steps.answer == "ctc" and not has_ids),
            "softmax": steps.needs_softmax,
            "objectness": steps.tables("objectness"),
            "count": steps.tables("count"),
            "nms": described.needs_nms and not described.angle_format,
            "oriented_nms": described.needs_nms and described.angle_format,
            "extras": any(map(steps.tables, ("angles", "keypoints", "mask coefficients"))),
        }
        yield from (f"uses_{name}" for name, holds in uses.items() if holds)


def _pillow_may_start_with_columns() -> bool:
    """Only its newer releases do, and the order of the two passes changes their rounding."""
    tall = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 10), np.uint8))
    return tall.resize((9, 9)).tobytes() != tall.resize((9, 40)).resize((9, 9)).tobytes()


def _box_macros(steps: Steps) -> str:
    described, masks = steps.described, steps.tables("mask coefficients")
    is_oriented = described.needs_nms and described.angle_format
    facts = {
        "num_groups": len(steps.tables("scores")),
        "num_keypoints": described.keypoint_shape[0] if described.keypoint_shape else None,
        "num_mask_coefficients": masks[0].channels if masks else None,
        "least_score": (oriented_boxes if is_oriented else boxes).SCORE_THRESHOLD,
        "max_candidates": boxes.MOST_CANDIDATES,
    }
    return c_macros("QUANTKIT", facts)


def _front_end(steps: Steps) -> AudioPreprocessing | None:
    return steps.contract.inputs[steps.sounds[0]].audio if steps.sounds else None


def _fft_type(steps: Steps) -> str:
    sizes = {np.dtype(steps.contract.inputs[index].type).itemsize for index in steps.sounds}
    return "float32" if sizes == {1} else "float64"


def _audio_macros(steps: Steps) -> str:
    audio = _front_end(steps)
    assert audio
    history = audio.clip_length
    if audio.frame_length and audio.padding == "none":  # No earlier frame is computed again.
        history -= (audio.frame_count - 1) * audio.hop_length
    facts = audio.model_dump() | {
        "inputs": list(steps.sounds),
        "bands": audio.mel_bands or audio.frame_size,
        "step": audio.hop_length or audio.clip_length - audio.context,
        "history": history,
    }
    uses = {
        "frames": audio.frame_length,
        "remove_dc": audio.remove_dc,
        "odd_radix": audio.fft_length.bit_count() > 1,
        "doubles": _fft_type(steps) == "float64",
        "mel": audio.mel_bands,
        "dynamic_range": audio.dynamic_range and audio.log != "none",
    }
    keys = c_macros("QUANTKIT", {f"audio_{key}": value for key, value in facts.items()})
    return keys + "\n" + flags(f"uses_{name}" for name, holds in uses.items() if holds)


def _audio_tables(steps: Steps) -> Iterator[str]:
    audio = _front_end(steps)
    if not (audio and audio.frame_length):
        return
    real = _fft_type(steps)
    yield c_numbers("preemphasis", np.array([audio.preemphasis], real))
    yield c_numbers("frame_window", window_of(audio).astype(real))
    turns = np.exp(-2j * np.pi * np.arange(audio.fft_length) / audio.fft_length)
    yield c_numbers("fft_turns", turns.view(np.float64).astype(real))
    if audio.mel_bands:
        bands, weights = [], list[float]()
        for triangle in mel_filters(audio).T:
            inside = np.flatnonzero(triangle)
            bands.append([inside[0] if len(inside) else 0, len(inside), len(weights)])
            weights += triangle[inside].tolist()
        yield c_array("mel_band", "mel_bands[]", bands)
        yield c_numbers("mel_weights", np.array(weights, np.float32))
    if audio.coefficients:
        cosines = np.cos(np.pi * np.arange(4 * audio.mel_bands) / (2 * audio.mel_bands))
        yield c_numbers(
            "dct_cosines", np.float32(math.sqrt(2 / audio.mel_bands)) * cosines.astype(np.float32)
        )


def _forms(steps: Steps, known: str) -> Iterator[str]:
    """Yield the types of private.h, and a row of them for each buffer and each image."""
    inputs, outputs = steps.contract.inputs, steps.contract.outputs
    ports = (*inputs, *outputs, *steps.table_ports)
    yield c_macros("QUANTKIT", {"max_axes": max(1, *(len(port.model_shape) for port in ports))})
    yield joined("private.h", known)
    yield c_array("buffer_form", "input_forms[]", _buffer_rows(inputs, inputs))
    yield c_array("buffer_form", "output_forms[]", _buffer_rows(outputs, outputs))
    if steps.answer:
        given = steps.table_ports if steps.reads_decode_file else outputs
        yield c_array("buffer_form", "table_forms[]", _buffer_rows(steps.table_ports, given))
    if steps.images:
        rows = [_image_row(index, inputs[index]) for index in steps.images]
        yield c_array("image_form", "image_forms[]", rows)


def _buffer_rows(ports: Sequence[DevicePort], among: Sequence[DevicePort]) -> Iterator[list[Any]]:
    """Yield the fields of each `buffer_form`."""
    for port in ports:
        axes = _axis_rows(port)
        numbers = [_constant("TYPE", port.type), port.scale or 1.0, port.zero_point or 0]
        sizes = [math.prod(port.model_shape), math.prod(port.shape)]
        yield [among.index(port), *numbers, *sizes, len(axes), axes or [[1, 0, 1, 0]]]


def _axis_rows(port: DevicePort) -> list[list[int]]:
    """Return the fields of each `axis_form`, by following the axis from the first element."""
    if not math.prod(port.shape):
        return []
    positions, rows = port.in_model_layout(positions_in(port.shape)), []
    for axis, size in enumerate(port.model_shape):
        if size > 1:
            line = positions[tuple(slice(None) if i == axis else 0 for i in range(positions.ndim))]
            jumps = np.flatnonzero(np.diff(line) != line[1])
            block = jumps[0] + 1 if len(jumps) else size
            rows.append([size, line[1], block, line[block % size]])
    return rows


def _image_row(index: int, port: ContractInput) -> list[Any]:
    """Return the fields of an `image_form`."""
    image, layout = port.preprocessing, port.layout or ""
    assert image
    steps = {letter: math.prod(port.shape[axis + 1 :]) for axis, letter in enumerate(layout)}
    batch = port.shape[layout.index("n")] if "n" in layout else 1
    return [
        *(index, image.width, image.height, image.channels, batch),
        *(steps.get(letter, 0) for letter in "whcn"),
        *(image.color == "bgr", _constant("RESIZE", image.resize)),
        *(
            _constant("FILTER", image.interpolation),
            image.resize_short or 0,
            round(image.pad_value),
        ),
        [0.0] * image.channels if image.mean_and_std_built_in else image.mean,
        [1.0] * image.channels if image.mean_and_std_built_in else image.std,
    ]


def _constant(prefix: str, word: str) -> Code:
    return Code(c_identifier(prefix, word).upper())
