"""Read a receipt with PP-OCR's det.onnx and rec.onnx, which are in the current folder.

python read.py RECEIPT.jpg... runs the float models.
"""

import sys
from functools import cache

import numpy as np
import onnx
import onnxruntime
from PIL import Image
from scipy import ndimage

# An NPU needs fixed shapes, so each model always gets the same width and height.
PAGE_SIZE, LINE_SIZE = (480, 640), (320, 48)
PAGE_MEAN, PAGE_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
TEXT_THRESHOLD, BOX_THRESHOLD, SHORTEST_SIDE = 0.3, 0.5, 3
GROWTH = 1.5  # The detector marks only the core of each line.


def read(models, sample):
    """Return the text of one image, with a line for each box."""
    page = Image.open(sample).convert("RGB")
    boxes = reading_order(find_boxes(models["det"], page))
    return "\n".join(read_line(models["rec"], page, box) for box in boxes)


def find_boxes(detector, page):
    """Yield left, top, right and bottom of each line of text, in the page's pixels."""
    scale = min(PAGE_SIZE[0] / page.width, PAGE_SIZE[1] / page.height)
    size = [max(round(side * scale), 1) for side in page.size]
    canvas = Image.new("RGB", PAGE_SIZE, "white")
    canvas.paste(page.resize(size, Image.Resampling.BILINEAR))
    text = run(detector, (bgr(canvas) - PAGE_MEAN) / PAGE_STD)[0, : size[1], : size[0]]
    regions, _ = ndimage.label(text > TEXT_THRESHOLD, np.ones((3, 3)))
    for rows, columns in ndimage.find_objects(regions):
        height, width = text[rows, columns].shape
        if min(height, width) >= SHORTEST_SIDE and text[rows, columns].mean() >= BOX_THRESHOLD:
            margin = GROWTH * height * width / (2 * (height + width))
            core = np.array([columns.start, rows.start, columns.stop, rows.stop])
            box = (core + margin * np.array([-1, -1, 1, 1])) / scale
            yield tuple(box.clip(0, page.size * 2))


def reading_order(boxes):
    """Sort the boxes into rows, and each row from left to right."""
    rows = []
    for box in sorted(boxes, key=middle):
        if rows and box[1] < middle(rows[-1][0]):
            rows[-1].append(box)
        else:
            rows.append([box])
    return [box for row in rows for box in sorted(row)]


def middle(box):
    return (box[1] + box[3]) / 2


def read_line(recognizer, page, box):
    """Return the text in one box. A long line is squeezed, and a short one is padded."""
    left, top, right, bottom = box
    widest, height = LINE_SIZE
    width = int(np.clip(height * (right - left) / (bottom - top), 1, widest))
    pixels = bgr(page.resize((width, height), Image.Resampling.BICUBIC, box)) / 127.5 - 1
    best = run(recognizer, np.pad(pixels, [(0, 0), (0, widest - width), (0, 0)])).argmax(axis=1)
    is_new = np.diff(best, prepend=0) != 0
    return "".join(characters()[index] for index in best[is_new])


def bgr(image):
    return np.asarray(image)[..., ::-1]


def run(model, pixels):
    batch = pixels.transpose(2, 0, 1)[None].astype(np.float32)
    return model.run(None, {model.get_inputs()[0].name: batch})[0][0]


@cache
def characters():
    """Return the text of each class. The first is CTC's blank."""
    metadata = {entry.key: entry.value for entry in onnx.load("rec.onnx").metadata_props}
    return ["", *metadata["character"].splitlines(), " "]


def lines_found(answers, labels):
    """Return the percentage of the known lines that are in their receipt's answer.

    A label has a receipt's known lines, with | between them. Case and spaces do not count.
    """
    found = [
        compact(line) in compact(answer)
        for answer, label in zip(answers, labels, strict=True)
        for line in label.split("|")
    ]
    return 100 * sum(found) / len(found)


def compact(text):
    return "".join(text.upper().split())


if __name__ == "__main__":
    sessions = {name: onnxruntime.InferenceSession(f"{name}.onnx") for name in ("det", "rec")}
    for receipt in sys.argv[1:]:
        print(read(sessions, receipt))
