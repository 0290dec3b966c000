"""deploy.c makes of pixels and of sound what calibration makes of their files."""

from itertools import cycle, product
from pathlib import Path
from typing import get_args

import firmware
import numpy as np
import pytest
import soundfile
from firmware import dirty, input_port, needs_gcc, output_port, running, written
from nets import ROOT
from PIL import Image

from quantkit.backends.deploy.writer import _audio, _preprocessing
from quantkit.data.audio_inputs import with_audio
from quantkit.data.front_end import features
from quantkit.data.images import load_image, place_image
from quantkit.data.inputs import Input
from quantkit.data.recordings import load_clip
from quantkit.recipe import Interpolation, Preprocessing, Resize
from quantkit.recipe.audio import Audio
from quantkit.recipe.registry import AUDIO_PRESETS

pytestmark = needs_gcc
TO_NHWC = (0, 2, 3, 1)
INT8 = {"type": "int8", "scale": 0.0187, "zero_point": -14}
HEIGHT, WIDTH = 21, 40
# The channels, the batch, the options, and the device's buffer.
BUFFERS = [
    (3, 1, {}, {"order": TO_NHWC, "layout": "nhwc", **INT8}),
    (3, 1, {"color": "bgr"}, {"layout": "nchw"}),
    (1, 1, {}, {"layout": "nchw", "type": "uint16", "scale": 1e-4, "zero_point": 30000}),
    (4, 2, {"color": "bgr"}, {"order": TO_NHWC, "layout": "nhwc", "type": "float16"}),
    (3, 1, {}, {"layout": "chw", "shape": (3, HEIGHT, WIDTH), "type": "int16", "scale": 1e-5}),
    (3, 1, {}, {"order": TO_NHWC, "layout": "nhwc", "type": "uint8", "row_stride": 48}),
    (3, 1, {}, {"order": TO_NHWC, "layout": "nhwc", "type": "float64"}),
]
SIZES = [(1, 1), (2, 1), (WIDTH, HEIGHT), (80, 42), (41, 22), (23, 57), (3001, 2), (3, 700)]


def image_inputs():
    """Yield an input and its port, for each way to resize."""
    resizes = [{"resize": name} for name in get_args(Resize)]
    resizes += [{"resize": "center-crop", "resize_short": side} for side in (16, 25)]
    cases = product(get_args(Interpolation), resizes)
    buffers = cycle([*BUFFERS, BUFFERS[0]])
    for index, (interpolation, resize) in enumerate(cases):
        channels, batch, options, facts = next(buffers)
        mean, std = (123.7, 116.3, 103.5, 9)[:channels], (58.4, 57.1, 57.4, 99)[:channels]
        options = Preprocessing(
            mean=mean, std=std, interpolation=interpolation, pad_value=114.5, **resize, **options
        )
        shape = (batch, channels, HEIGHT, WIDTH)
        fed = Input(f"x{index}", np.dtype("float32"), shape, options)
        if "row_stride" in facts:
            facts = facts | {
                "shape": (1, HEIGHT, 48, 3),
                "built_in_mean": mean,
                "built_in_std": std,
            }
        port = input_port(fed.name, shape, **facts)
        yield fed, port.model_copy(update={"preprocessing": _preprocessing(fed, port)})


def test_an_image_of_any_size_and_format_becomes_the_input_of_calibration():
    rng, pictures = np.random.default_rng(0), []
    for (width, height), order in zip(SIZES * 2, cycle(firmware.FORMATS)):
        pictures.append((rng.integers(0, 256, (height, width, len(order)), np.uint8), order))
    pictures.append((np.asarray(Image.open(ROOT / "calibration/images/000.jpg")), "RGB"))
    inputs = list(image_inputs())
    with running(written([port for _, port in inputs])) as c:
        for number, (pixels, order) in enumerate(pictures):
            mode = order.replace("BGR", "RGB")
            Image.frombytes(mode, pixels.shape[1::-1], pixels, "raw", order).save(
                file := Path("a.png")
            )
            for index, (fed, port) in enumerate(inputs):
                buffer, place = c.image(index, port, pixels, order, number % 4, number % 3 == 1)
                expected = port.to_device(load_image(file, fed))
                assert np.array_equal(buffer, expected), (pixels.shape, order, fed.options)
                placed = place_image(file, fed)
                assert place.tolist() == [*placed.size, *placed.corner, *placed.resized]

        arrays = np.zeros(12, np.uint8), dirty(inputs[0][1]), firmware.NULL
        assert c.call(firmware.IMAGE, [0, 2, 2, 6, 0], *arrays)[0] == 0
        wrong = [(0, -1), (0, len(inputs)), (1, 0), (1, 65536), (2, -2), (3, 5), (4, 5)]
        for position, value in wrong:
            numbers = [0, 2, 2, 6, 0]
            numbers[position] = value
            assert c.call(firmware.IMAGE, numbers, *arrays)[0] == -1


FRAMED = {"sample_rate": 8000, "frame_length": 45, "hop_length": 20, "clip_length": 333}
# The front end, the model's shape, and the device's buffer.
FRONT_ENDS = {
    "mlperf-kws": ({}, (1, 49, 10, 1), {"type": "int8", "scale": 0.6, "zero_point": 80}),
    "whisper": ({"clip_length": 3200}, (1, 80, 20), {}),
    "kaldi-fbank": ({}, (1, 9, 80), {"type": "int16", "scale": 1e-3}),
    "spectrogram": (
        FRAMED | {"padding": "zeros", "log": "none", "window": "hamming", "normalize": "maximum"},
        (1, 23, 17, 1),
        {"order": TO_NHWC, "shape": (1, 2, 17, 1, 16), "channel_block": 16, **INT8, "scale": 0.7},
    ),
    "mfcc with gaps": (
        FRAMED | {"hop_length": 50, "mel_bands": 30, "coefficients": 3, "std": (1, 2, 3)},
        (1, 18),
        {},
    ),
    "waveform": (
        {"sample_rate": 8000, "context": 64, "normalize": "maximum", "mean": 0.1, "gain": 3},
        (1, 576),
        {},
    ),
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_sound_becomes_the_input_of_calibration_at_once_and_frame_by_frame(name):
    keys, shape, facts = FRONT_ENDS[name]
    audio = Audio(**dict(AUDIO_PRESETS.get(name, {})) | keys)
    fed = with_audio(Input("x", np.dtype("float32"), shape, Preprocessing()), audio)
    audio = fed.options.audio
    port = input_port("x", shape, audio=_audio(fed, []), **facts)
    step, length = audio.hop_length or audio.clip_length - audio.context, audio.clip_length
    time = np.arange(step * (length // step + 8))
    loudness = np.geomspace(30000, 300, len(time))  # So the peak is always about to leave.
    noise = np.random.default_rng(0).normal(0, 30, len(time))
    sound = (loudness * np.sin(time / 7 + (time / 300) ** 2) + noise + 200).astype(np.int16)

    def check(buffer, values):
        expected = port.to_device(values)
        limit = 1 if port.scale else 1e-4 * np.ptp(expected) + 1e-6
        assert np.abs(buffer.astype(float) - expected).max() <= limit

    with running(written([port])) as c:
        extremes = np.resize(np.int16([-32768, 32767, 5]), length) // np.int16(
            1 + time[:length] % 7
        )
        for clip in (sound[: length - audio.context], sound[:1], 0 * sound[:9], extremes):
            clip = np.pad(clip[: length - audio.context], (audio.context, 0))
            soundfile.write("a.wav", clip[audio.context :], audio.sample_rate)
            check(c.audio(0, port, clip), load_clip(Path("a.wav"), 0, fed))
        for end in range(step, len(sound) + 1, step):
            c.call(firmware.PUSH, [], sound[end - step : end])
            if end in (step, 3 * step) or end > length - step:
                latest = np.pad(sound[:end], (length, 0))[-length:]
                check(c.call(firmware.STREAM, [0], dirty(port))[1], features(latest / 32768, audio))
        assert c.call(firmware.AUDIO, [0, length + 1], sound, dirty(port))[0] == -1
        assert c.call(firmware.AUDIO, [1, length], sound, dirty(port))[0] == -1


def test_any_other_tensor_is_converted_in_both_directions():
    shape, blocks = (1, 20, 3, 2), {"shape": (1, 2, 3, 2, 16), "channel_block": 16, **INT8}
    types = "bool uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"
    forms = [blocks, *({"type": name} for name in types.split())]
    inputs = [input_port(f"x{i}", shape, TO_NHWC, **facts) for i, facts in enumerate(forms)]
    outputs = [output_port(f"y{i}", shape, TO_NHWC, **facts) for i, facts in enumerate(forms)]
    rng = np.random.default_rng(0)
    reals = np.float32(rng.normal(size=shape) * 10.0 ** rng.integers(-8, 5, shape))
    reals.flat[:6] = 0, 2047.5, 65519, 2**-14, 2**-25, -np.inf
    with running(written(inputs, outputs)) as c:
        for index, port in enumerate(inputs):
            whole = np.float32(rng.integers(0, 2 if port.type == "bool" else 40000, shape))
            values = reals if port.scale or "float" in port.type else whole
            _, _, buffer = c.call(firmware.INPUT_VALUES, [index], values, dirty(port))
            assert np.array_equal(buffer, port.to_device(values)), port.type
            _, _, back = c.call(firmware.OUTPUT_VALUES, [index], buffer, np.zeros_like(values))
            assert np.array_equal(back, port.to_model(buffer)), port.type
