"""The NanoDet decoder: each stride has class scores and distributions of box distances."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from quantkit.data.images import ImageSize
from quantkit.tasks.detection.decoding import Decoder, RawBoxes, as_probabilities, grid_cells
from quantkit.tasks.detection.detection import Detection
from quantkit.tasks.task import Example, UnsupportedOutputsError
from quantkit.utils.arrays import Feed

NANODET_BINS = 8


def make_decoder(outputs: Feed, size: ImageSize, anchors: Sequence[float]) -> Decoder:
    expected = "for each stride, an output of [cells, classes] and one of [cells, 32]"
    if any(array.ndim < 2 or array.size != np.prod(array.shape[-2:]) for array in outputs.values()):
        raise UnsupportedOutputsError(expected)
    levels = []
    for stride in (8, 16, 32, 64):
        grid = [-(-side // stride) for side in size]
        pair = [name for name, array in outputs.items() if array.shape[-2] == grid[0] * grid[1]]
        # With 32 classes both shapes are equal, but only the box logits can be negative.
        pair.sort(key=lambda n: (outputs[n].shape[-1] == 4 * NANODET_BINS, outputs[n].min() < 0))
        if len(pair) == 2 and outputs[pair[1]].shape[-1] == 4 * NANODET_BINS:
            levels.append((pair[0], pair[1], stride, (grid_cells(*grid) + 0.5) * stride))
    if 2 * len(levels) != len(outputs):
        raise UnsupportedOutputsError(expected)
    activate = as_probabilities(*(outputs[level[0]] for level in levels))

    def decode(heads: Feed) -> RawBoxes:
        boxes, scores = [], []
        for classes, logits, stride, centres in levels:
            probabilities = special.softmax(heads[logits].reshape(-1, 4, NANODET_BINS), axis=-1)
            distances = probabilities @ np.arange(NANODET_BINS) * stride
            boxes.append(np.hstack([centres - distances[:, :2], centres + distances[:, 2:]]))
            scores.append(activate(heads[classes].reshape(len(centres), -1)))
        return np.concatenate(boxes), np.concatenate(scores)

    return decode


class NanoDet(Detection):
    name = "nanodet"

    def __init__(self, example: Example) -> None:
        super().__init__(example, make_decoder)

    @staticmethod
    def may_be_guessed(example: Example) -> bool:
        # The shapes identify the model only if it has several heads.
        return len(example.outputs) > 2
