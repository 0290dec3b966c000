"""One image's outputs of a trained-looking detector, in every form of every head.

Each form holds the same single object. They are written from the heads' formulas, and share no code
with the decoders.
"""

import numpy as np
from scipy.special import expit, logit

SIZE = (96, 64)
CELL = (5, 3)  # the column and the row that find the object, at stride 8
DISTANCES = np.array([1.5, 2.25, 3.5, 1.25])
BOX = [32, 10, 72, 38]
CLASS, SCORE = 1, 0.9
KEYPOINTS = [[40, 20, 0.9], [50, 30, 0.2], [60, 16, 0.8]]
ANGLE = 0.5
COEFFICIENTS = np.linspace(-1, 2, 8)
YOLOV5_ANCHORS = [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]


class Scene:
    """Tables of [cells, channels]. The object is in the row `row`."""

    def __init__(self, classes=3, strides=(8, 16, 32), seed=0):
        self.rng = np.random.default_rng(seed)
        self.shapes = [(-(-SIZE[1] // step), -(-SIZE[0] // step)) for step in strides]
        places = [
            (x, y, step)
            for step, (height, width) in zip(strides, self.shapes, strict=True)
            for y in range(height)
            for x in range(width)
        ]
        self.row = places.index((*CELL, 8))
        self.cells, self.strides = np.array(places)[:, :2], np.array(places)[:, 2:]
        self.distances = self.table(DISTANCES, 1.5, 0.2)
        self.logits = self.table(np.full(classes, -9.0), -9, 0.5)
        self.logits[self.row, min(CLASS, classes - 1)] = logit(SCORE)
        self.scores = expit(self.logits)
        self.coefficients = self.table(COEFFICIENTS, 0, 1)
        self.prototypes = self.rng.normal(size=(1, 8, SIZE[1] // 4, SIZE[0] // 4))
        self.angles = self.table([ANGLE], 0.7, 0.3).clip(-0.7, 2.3)
        self.keypoints = self.table(np.zeros(9), 0, 1).reshape(-1, 3, 3)
        self.keypoints[..., :2] += ((self.cells + 0.5) * self.strides)[:, None]
        self.keypoints[..., 2] = expit(self.keypoints[..., 2])
        self.keypoints[self.row] = KEYPOINTS

    def table(self, planted, mean, deviation):
        values = self.rng.normal(mean, deviation, (len(self.cells), len(planted)))
        values[self.row] = planted
        return values

    def dfl(self, bins=16, origin=0.5):
        distances = self.distances + (origin - 0.5) * np.array([1, 1, -1, -1])
        shares = (1 - abs(distances[..., None] - np.arange(bins))).clip(1e-9)
        return np.log(shares).reshape(len(shares), -1) + 15

    def corners(self):
        signs = np.array([-1, -1, 1, 1])
        return (np.tile(self.cells + 0.5, 2) + signs * self.distances) * self.strides

    def centred(self, turned=False):
        x, y = ((self.distances[:, 2:] - self.distances[:, :2]) / 2).T
        cos, sin = np.cos(self.angles[:, 0] * turned), np.sin(self.angles[:, 0] * turned)
        centres = self.cells + 0.5 + np.stack([x * cos - y * sin, x * sin + y * cos], 1)
        return np.hstack([centres, self.distances[:, :2] + self.distances[:, 2:]]) * self.strides

    def flat_keypoints(self):
        return self.keypoints.reshape(-1, 9)

    def raw_keypoints(self, gain=2, origin=0):
        offsets = self.keypoints[..., :2] / self.strides[:, None] - self.cells[:, None] - origin
        return np.dstack([offsets / gain, logit(self.keypoints[..., 2:])]).reshape(-1, 9)

    def angle_shares(self):
        return self.angles / np.pi + 0.25

    def sums(self):
        return self.scores.sum(axis=1, keepdims=True).clip(0, 1)

    def levels(self, table):
        return np.split(table, np.cumsum(np.prod(self.shapes, axis=1))[:-1])

    def maps(self, *branches):
        """Return [1, channels, height, width] for each stride, and within it for each branch."""
        return [
            level.T.reshape(1, -1, *shape)
            for shape, *levels in zip(self.shapes, *map(self.levels, branches), strict=True)
            for level in levels
        ]

    def best_rows(self, boxes, *extras):
        rows = np.c_[(boxes, self.scores.max(axis=1), self.scores.argmax(axis=1), *extras)]
        return rows[np.argsort(-rows[:, 4])[:40]][None]

    def with_objectness(self, boxes):
        classes = self.table(self.scores[self.row], 0.3, 0.05)
        return np.hstack([boxes, self.table([1.0], 2e-4, 2e-5), classes])

    def yolox(self):
        boxes = self.centred() / self.strides
        offsets = np.where(np.arange(len(boxes))[:, None] == 0, -0.2, boxes[:, :2] - self.cells)
        return self.with_objectness(np.hstack([offsets, np.log(boxes[:, 2:])]))

    def yolov5(self):
        """Return [anchors, cells, 5 + classes] after the Sigmoid. The third anchor is the one."""
        box = self.centred()[self.row]
        planted = [*(box[:2] / 8 - CELL + 0.5) / 2, *np.sqrt(box[2:] / (33, 23)) / 2]
        rows = np.stack([self.with_objectness(self.table(planted, 0.5, 0.05)) for _ in range(3)])
        rows[:2, self.row, 4] = 0
        return rows.clip(1e-6, 1 - 1e-6)

    def yolov5_decoded(self):
        rows = self.yolov5()
        rows[..., :2] = (rows[..., :2] * 2 - 0.5 + self.cells) * self.strides
        anchors = np.reshape(YOLOV5_ANCHORS, (3, 3, 2))[
            np.log2(self.strides[:, 0] // 8).astype(int)
        ]
        rows[..., 2:4] = (rows[..., 2:4] * 2) ** 2 * anchors.transpose(1, 0, 2)
        levels = self.levels(rows.transpose(1, 0, 2))
        return np.vstack([np.vstack(level.transpose(1, 0, 2)) for level in levels])[None]


def joined(*tables):
    """Return [1, channels, cells]."""
    return np.hstack(tables).T[None]


def named(arrays):
    return {f"y{index}": np.asarray(array, np.float32) for index, array in enumerate(arrays)}


def side_by_side(*tables):
    return np.hstack(tables)


# The forms that their values identify, by task.
EVIDENT = {
    "yolov5": {
        "decoded": lambda s: [s.yolov5_decoded()],
        "after the Sigmoid": lambda s: s.maps(np.hstack(s.yolov5()))[::-1],
        "before the Sigmoid": lambda s: s.maps(logit(np.hstack(s.yolov5()))),
        "five axes": lambda s: [
            np.moveaxis(each.reshape(1, 3, -1, *each.shape[2:]), 2, 4)
            for each in s.maps(np.hstack(s.yolov5()))
        ],
    },
    "yolov8": {
        "decoded": lambda s: [joined(s.centred(), s.scores)],
        "fractions": lambda s: [joined(s.centred() / (SIZE * 2), s.scores)],
        "before the Concat": lambda s: [joined(s.scores), joined(s.centred())],
        "corners before the TopK": lambda s: [joined(s.corners()), joined(s.logits)],
        "raw": lambda s: s.maps(side_by_side(s.dfl(), s.logits)),
        "raw and joined": lambda s: [joined(s.dfl(), s.logits)],
        "raw, joined by branch": lambda s: [joined(s.dfl()), joined(s.logits)],
        "split": lambda s: s.maps(s.dfl(), s.scores),
        "split with sums": lambda s: s.maps(s.dfl(), s.scores, s.sums()),
        "split and reversed": lambda s: s.maps(s.dfl(), s.scores, s.sums())[::-1],
        "split with 17 bins": lambda s: s.maps(s.dfl(17), s.scores, s.sums()),
        "channels last": lambda s: [np.moveaxis(x, 1, 3) for x in s.maps(s.dfl(), s.logits)],
    },
    "yolov8-seg": {
        "decoded": lambda s: [joined(s.centred(), s.scores, s.coefficients), s.prototypes],
        "raw": lambda s: [
            *s.maps(side_by_side(s.dfl(), s.logits)),
            joined(s.coefficients),
            s.prototypes,
        ],
        "split": lambda s: [*s.maps(s.dfl(), s.scores, s.sums(), s.coefficients), s.prototypes],
        "end to end": lambda s: [s.best_rows(s.corners(), s.coefficients), s.prototypes],
    },
    "yolov8-pose": {
        "decoded": lambda s: [joined(s.centred(), s.scores, s.flat_keypoints())],
        "rknn_model_zoo": lambda s: [
            *s.maps(side_by_side(s.dfl(), s.logits)),
            s.keypoints.transpose(1, 2, 0)[None],
        ],
        "end to end": lambda s: [s.best_rows(s.corners(), s.flat_keypoints())],
    },
    "yolov8-obb": {
        "decoded": lambda s: [joined(s.centred(turned=True), s.scores, s.angles)],
        "rknn_model_zoo": lambda s: [
            *s.maps(side_by_side(s.dfl(), s.logits)),
            joined(s.angle_shares()),
        ],
        "split": lambda s: s.maps(s.dfl(), s.logits, logit(s.angle_shares())),
        "end to end": lambda s: [s.best_rows(s.centred(turned=True), s.angles)],
    },
    "end-to-end": {"rows": lambda s: [s.best_rows(s.corners())]},
    "nanodet": {
        "pairs": lambda s: [*s.levels(s.scores), *s.levels(s.dfl(8))],
        "pairs of maps": lambda s: s.maps(s.dfl(8), s.logits),
        "plus": lambda s: [side_by_side(s.scores, s.dfl(8, origin=0))[None]],
        "plus with logits": lambda s: s.maps(side_by_side(s.logits, s.dfl(8, origin=0))),
        "plus with 11 bins": lambda s: [side_by_side(s.scores, s.dfl(11, origin=0))[None]],
    },
    "yolox": {
        "joined": lambda s: [s.yolox()[None]],
        "maps": lambda s: s.maps(s.yolox()),
        "split": lambda s: s.maps(*np.split(s.yolox(), [4, 5], axis=1)),
    },
}

# The forms that need --task or metadata.
NOT_EVIDENT = {
    "yolov8": {
        "distances": lambda s: s.maps(side_by_side(s.distances, s.logits)),
        "split distances": lambda s: s.maps(s.distances, s.scores, s.sums()),
        "joined distances": lambda s: [joined(s.distances), joined(s.scores)],
    },
    "yolov8-pose": {
        "split": lambda s: s.maps(s.dfl(), s.logits, s.raw_keypoints()),
        "raw": lambda s: s.maps(side_by_side(s.dfl(), s.logits, s.raw_keypoints())),
        "distances": lambda s: s.maps(s.distances, s.logits, s.raw_keypoints(1, 0.5)),
    },
    "yolov8-obb": {"distances": lambda s: s.maps(s.distances, s.logits, s.angles)},
    "yolox": {"decoded": lambda s: [s.with_objectness(s.centred())[None]]},
}
