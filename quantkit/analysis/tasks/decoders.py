"""From a detector's outputs to candidate boxes in the input's pixels, with a score a class.

Each function takes one sample's float outputs and the input's size, and gives the decoder that
fits them.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from quantkit.analysis.tasks.task import MisfitError, only_output
from quantkit.arrays import Array, Feed
from quantkit.data.images import Size

Candidates = tuple[Array, Array]  # left, top, right, bottom; and boxes x classes
Decoder = Callable[[Feed], Candidates]

YOLOV5_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
NANODET_BINS = 8


def yolov5(outputs: Feed, size: Size, anchors: Sequence[float]) -> Decoder:
    needs = "[1, boxes, 5 + classes], or a [1, 3 x (5 + classes), h, w] for each six --anchors"
    first = next(iter(outputs.values()))
    if first.ndim == 3:
        if first.shape[1] <= first.shape[2] or first.shape[2] < 6:
            raise MisfitError(needs)
        return lambda found: _yolov5_rows(next(iter(found.values()))[0])
    heads = sorted(outputs, key=lambda name: -outputs[name].size)
    sizes = np.array(anchors or YOLOV5_ANCHORS)
    if len(sizes) != 6 * len(heads) or not all(_is_head(a, first) for a in outputs.values()):
        raise MisfitError(needs)
    activate = _as_probabilities(*outputs.values())

    def decode(found: Feed) -> Candidates:
        levels = []
        for name, anchor in zip(heads, sizes.reshape(-1, 3, 1, 2), strict=True):
            head = activate(found[name][0])
            if head.ndim == 3:
                head = np.moveaxis(head.reshape(3, -1, *head.shape[1:]), 1, -1)
            rows, (height, width) = head.reshape(3, -1, head.shape[-1]).copy(), head.shape[1:3]
            rows[..., :2] = (rows[..., :2] * 2 - 0.5 + _cells(width, height)) * (size[0] / width)
            rows[..., 2:4] = (rows[..., 2:4] * 2) ** 2 * anchor
            levels.append(rows.reshape(-1, rows.shape[-1]))
        return _yolov5_rows(np.concatenate(levels))

    return decode


def yolov8(outputs: Feed, size: Size, anchors: Sequence[float]) -> Decoder:
    needs = "one output of [1, 4 + classes, boxes]"
    name, rows = only_output(outputs, needs)
    if rows.ndim != 3 or not 4 < rows.shape[1] < rows.shape[2]:
        raise MisfitError(needs)
    return lambda found: (_corners(found[name][0, :4].T), found[name][0, 4:].T)


def nanodet(outputs: Feed, size: Size, anchors: Sequence[float]) -> Decoder:
    needs = "for each stride, an output of [cells, classes] and one of [cells, 32]"
    if any(array.ndim < 2 or array.size != np.prod(array.shape[-2:]) for array in outputs.values()):
        raise MisfitError(needs)
    levels = []
    for stride in (8, 16, 32, 64):
        grid = [-(-side // stride) for side in size]
        pair = [name for name, array in outputs.items() if array.shape[-2] == grid[0] * grid[1]]
        # With 32 classes the shapes do not tell, but only box logits are ever negative.
        pair.sort(key=lambda n: (outputs[n].shape[-1] == 4 * NANODET_BINS, outputs[n].min() < 0))
        if len(pair) == 2 and outputs[pair[1]].shape[-1] == 4 * NANODET_BINS:
            levels.append((pair[0], pair[1], stride, (_cells(*grid) + 0.5) * stride))
    if 2 * len(levels) != len(outputs):
        raise MisfitError(needs)
    activate = _as_probabilities(*(outputs[level[0]] for level in levels))

    def decode(found: Feed) -> Candidates:
        boxes, scores = [], []
        for classes, logits, stride, centres in levels:
            shares = special.softmax(found[logits].reshape(-1, 4, NANODET_BINS), axis=-1)
            reach = shares @ np.arange(NANODET_BINS) * stride
            boxes.append(np.hstack([centres - reach[:, :2], centres + reach[:, 2:]]))
            scores.append(activate(found[classes].reshape(len(centres), -1)))
        return np.concatenate(boxes), np.concatenate(scores)

    return decode


DECODERS = {"yolov5": yolov5, "yolov8": yolov8, "nanodet": nanodet}


def _is_head(array: Array, first: Array) -> bool:
    if array.ndim == first.ndim == 5:
        return bool(array.shape[1] == 3 and array.shape[4] == first.shape[4] > 5)
    return array.ndim == 4 and array.shape[1] == first.shape[1] > 15 and array.shape[1] % 3 == 0


def _as_probabilities(*seen: Array) -> Callable[[Array], Array]:
    """A model may end before its Sigmoid or after it."""
    return special.expit if any(array.min() < 0 for array in seen) else np.asarray


def _cells(width: int, height: int) -> Array:
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1).reshape(-1, 2)


def _corners(boxes: Array) -> Array:
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _yolov5_rows(rows: Array) -> Candidates:
    return _corners(rows[:, :4]), rows[:, 4:5] * rows[:, 5:]
