"""A sample before its preprocessing, small enough for a microcontroller's flash."""

import math

import numpy as np
from PIL import Image

from quantkit.arrays import Array, Feed
from quantkit.data.audio_inputs import FULL_SCALE
from quantkit.data.images import MODES, decode, is_read_by_page
from quantkit.data.sample import Sample

MOST_PIXELS = 256 * 192
MOST_SOUND = 2**15  # samples. The rest of a longer clip counts as silence.


def raw_sample(sample: Sample) -> Feed:
    """Return each image as [height, width, channels] in RGB order, and each clip in 16 bits."""
    raw = {}
    for part in sample.parts:
        fed = part.model_input
        if part.clips:
            sound = np.rint(part.stored_values(sample.row)[:MOST_SOUND] * FULL_SCALE)
            raw[fed.name] = sound.clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)
        elif part.is_image and not is_read_by_page(part.file, fed):
            mode = MODES[fed.axis("c") or 1]
            raw[fed.name] = small_picture(decode(part.file, mode, fed.options.white_level))
    return raw


def small_picture(image: Image.Image) -> Array:
    factor = math.sqrt(MOST_PIXELS / (image.width * image.height))
    if factor < 1:
        width, height = (max(int(side * factor), 1) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))
