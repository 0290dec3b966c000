"""A predicted mask as the report stores it: a small PNG that lies exactly over the thumbnail."""

import base64
import io

import numpy as np
from PIL import Image

from quantkit.data.images import THUMBNAIL_SIDE, Placement
from quantkit.utils.arrays import Array

UNSEEN = -1  # the class of the pixels that were cropped away before the model saw the image


def encode_mask(classes: Array, placement: Placement | None) -> str:
    """Return a 16-bit PNG in base64. Each pixel holds its class plus 1."""
    size = classes.shape[1], classes.shape[0]
    placement = placement or Placement(size, size, size, (0, 0))
    shrink = min(THUMBNAIL_SIDE / max(placement.size), 1)
    indices = []
    for axis, cells in zip((1, 0), classes.shape, strict=True):
        pixels = max(round(placement.size[axis] * shrink), 1)
        centres = (np.arange(pixels) + 0.5) / pixels
        on_canvas = centres * placement.resized[axis] + placement.corner[axis]
        cell = np.floor(on_canvas / placement.canvas[axis] * cells).astype(int)
        indices.append(cell.clip(-1, cells) + 1)
    padded = np.pad(classes, 1, constant_values=UNSEEN)
    return png_text((padded[np.ix_(*indices)] + 1).astype(np.uint16))


def decode_mask(text: str) -> Array:
    """Return the class of each pixel."""
    with Image.open(io.BytesIO(base64.b64decode(text))) as image:
        return np.asarray(np.array(image, int) - 1)


def png_text(pixels: Array) -> str:
    """Return the pixels as a PNG in base64."""
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()
