"""What calibration makes of raw pixels or sound, as an export's input buffer."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from quantkit.arrays import Array, Feed
from quantkit.data.audio_inputs import FULL_SCALE
from quantkit.data.front_end import features
from quantkit.data.images import Placement, fit_image, place_on_canvas, swap_red_and_blue
from quantkit.recipe import Preprocessing
from quantkit.recipe.audio import Audio
from quantkit.run.export_file import ContractInput, ImagePreprocessing
from quantkit.run.raw_samples import small_picture
from quantkit.tasks.postprocessing import positions_in

# A front end in float32 is this close, as a share of the range of a clip's values.
FLOAT_PRECISION = 2**-11
# A test picture is so much larger than the input that the filters of two libraries differ.
ENLARGEMENT, OTHER_SHAPE, ALIGNMENT = 1.9, 0.75, 32
COLOUR_BARS = [[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 255]]


def takes_picture(port: ContractInput) -> bool:
    image = port.preprocessing
    return bool(image and image.color != "pages" and set(port.layout or "") >= set("hwc"))


def takes_sound(port: ContractInput) -> bool:
    return bool(port.audio and not port.preprocess_function)


def whole_raw_sample(ports: Sequence[ContractInput], kept: Feed, feed: Feed) -> Feed:
    """Return a raw sample for each port that can have one. The run may have kept only the feed."""
    raw = {}
    for port in ports:
        name = port.model_name
        if name in kept and (takes_picture(port) or takes_sound(port)):
            raw[name] = kept[name]
        elif takes_picture(port):
            raw[name] = _recovered_picture(port, feed[name])
    return raw


def model_tensor(port: ContractInput, raw: Array) -> Array:
    """Return the float model's input for a picture of [height, width, channels], or for a clip."""
    if port.audio:
        return clip_features(raw, port.audio).reshape(port.model_shape)
    image = image_of(port)
    pixels = fitted_pixels(raw, image)
    pixels = swap_red_and_blue(pixels) if image.color == "bgr" else pixels
    values = np.zeros(math.prod(port.shape), np.float32)
    mean, std = np.array([image.mean, image.std], np.float32)
    values[pixel_positions(port)] = (pixels - mean) / std
    return port.in_model_layout(values.reshape(port.shape))


def clip_features(sound: Array, audio: Audio) -> Array:
    clip = np.pad(sound / FULL_SCALE, (0, audio.clip_length - len(sound)))
    return features(clip, audio).astype(np.float32)


def tolerance(port: ContractInput, buffer: Array) -> float:
    """Return by how much a right value may differ: one step, or else one level of a pixel."""
    step = port.scale or float(np.dtype(port.type).kind != "f")
    if port.preprocessing:
        image = port.preprocessing
        least = 1 if image.mean_and_std_built_in else 1 / min(image.std)
    else:
        least = FLOAT_PRECISION * float(np.ptp(port.dequantized(buffer)) or 1)
    if port.type == "float16":
        least += float(np.spacing(np.abs(buffer).max()))
    if step:
        least = step * max(math.ceil(least / step - 0.01), 1)
    return 1.01 * least


def image_of(port: ContractInput) -> ImagePreprocessing:
    assert port.preprocessing
    return port.preprocessing


def placement_of(picture: Array, image: ImagePreprocessing) -> Placement:
    height, width, _ = picture.shape
    return place_on_canvas((width, height), (image.width, image.height), _options(image))


def fitted_pixels(picture: Array, image: ImagePreprocessing) -> Array:
    """Resize and pad a picture. Its colours keep their order."""
    fitted = fit_image(_as_image(picture), (image.width, image.height), _options(image))
    return np.atleast_3d(np.asarray(fitted))


def pixel_positions(port: ContractInput) -> Array:
    """Return the buffer's index of each value of [batch, height, width, channels]."""
    positions, layout = positions_in(port.shape), port.layout or ""
    if "n" not in layout:
        positions, layout = positions[None], f"n{layout}"
    in_order = positions.transpose([layout.index(letter) for letter in "nhwc"])
    return np.asarray(in_order[:, :, : image_of(port).width])


def _recovered_picture(port: ContractInput, tensor: Array) -> Array:
    """Undo the normalization of a sample that is not kept raw."""
    image, values = image_of(port), np.zeros(math.prod(port.shape), np.float32)
    values[port.in_model_layout(positions_in(port.shape))] = tensor
    pixels = values[pixel_positions(port)[0]] * image.std + image.mean
    pixels = np.rint(pixels).clip(0, 255).astype(np.uint8)
    return small_picture(_as_image(swap_red_and_blue(pixels) if image.color == "bgr" else pixels))


def in_need_of_resizing(picture: Array, image: ImagePreprocessing) -> Array:
    """Crop a picture that has the input's size already, since it would test nothing."""
    placement = placement_of(picture, image)
    if placement.resized != placement.size:
        return picture
    height, width, _ = picture.shape
    return picture[: math.ceil(0.75 * height), : math.ceil(0.9 * width)]


def revealing_picture(picture: Array, image: ImagePreprocessing) -> Array:
    """Mirror a picture into a large one of another shape than the input, and add colour bars."""
    factor = ENLARGEMENT * max((image.resize_short or 0) / min(image.width, image.height), 1)
    across, down = (OTHER_SHAPE, 1) if image.resize == "pad-right" else (1, OTHER_SHAPE)
    width = ALIGNMENT * math.ceil(image.width * factor * across / ALIGNMENT)  # for hardware
    height = 2 * math.ceil(image.height * factor * down / 2)
    large = np.pad(picture, [(0, height), (0, width), (0, 0)], "symmetric")[:height, :width].copy()
    bars = np.array(COLOUR_BARS)[np.arange(width // 2) * len(COLOUR_BARS) // (width // 2)]
    middle = large[height // 2 : height * 5 // 8, width // 4 : width * 3 // 4, :3]
    middle[:] = bars[:, : middle.shape[2]]
    return large


def _as_image(picture: Array) -> Image.Image:
    return Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)


def _options(image: ImagePreprocessing) -> Preprocessing:
    keys = {"resize", "resize_short", "interpolation", "pad_value"}
    return Preprocessing(**image.model_dump(include=keys))
