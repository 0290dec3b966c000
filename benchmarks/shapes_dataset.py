"""Draw a small dataset of shapes, with labels for each of Ultralytics' four detection tasks."""

import json

import numpy as np
import yaml
from PIL import Image, ImageDraw

CLASSES = {
    "triangle": [(0, -1), (1, 1), (-1, 1)],
    "bar": [(-1, -0.5), (1, -0.5), (1, 0.5), (-1, 0.5)],
    "cross": [(-1, -0.3), (-0.3, -0.3), (-0.3, -1), (0.3, -1), (0.3, -0.3), (1, -0.3),
              (1, 0.3), (0.3, 0.3), (0.3, 1), (-0.3, 1), (-0.3, 0.3), (-1, 0.3)],
}  # fmt: skip
KEYPOINTS = [(0, -0.5), (0.6, 0.3), (-0.6, 0.3), (0, 0)]
COUNTS = {"train": 512, "val": 200}


def write_dataset(folder, task):
    """Write data.yaml with its images and YOLO labels, and val.json with COCO labels."""
    rng, coco = np.random.default_rng(0), {"images": [], "annotations": []}
    for split, count in COUNTS.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for number in range(count):
            image, shapes = _draw(rng, most_angle=np.pi / 2 if task == "obb" else 0.3)
            image.save(folder / f"images/{split}/{number}.jpg", quality=92)
            lines = (_yolo_line(task, shape, image.size) for shape in shapes)
            (folder / f"labels/{split}/{number}.txt").write_text("\n".join(lines))
            if split == "val":
                _add_to_coco(coco, number, image, shapes)
    coco["categories"] = [{"id": i, "name": name} for i, name in enumerate(CLASSES)]
    (folder / "val.json").write_text(json.dumps(coco))
    data = {"train": "images/train", "val": "images/val", "names": dict(enumerate(CLASSES))}
    data |= {"kpt_shape": [len(KEYPOINTS), 3]} if task == "pose" else {}
    (folder / "data.yaml").write_text(yaml.safe_dump(data))


def _draw(rng, most_angle):
    """Return an image of a random size, so that it is resized and padded, and its shapes."""
    size = rng.integers(110, 200, 2)
    background = rng.integers(0, 110, (6, 6, 3), np.uint8)
    image, shapes = Image.fromarray(background).resize(tuple(size), Image.BICUBIC), []
    for _ in range(4):
        radius, class_id = rng.uniform(0.12, 0.22) * size.min(), int(rng.integers(len(CLASSES)))
        centre = rng.uniform(1.42 * radius, size - 1.42 * radius)
        if any(np.hypot(*centre - other["centre"]) < radius + other["radius"] for other in shapes):
            continue
        angle, outline = rng.uniform(-most_angle, most_angle), [*CLASSES.values()][class_id]
        turn = radius * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        (left, top), (right, bottom) = np.min(outline, axis=0), np.max(outline, axis=0)
        frame = [(left, top), (right, top), (right, bottom), (left, bottom)]
        points = {"outline": outline, "frame": frame, "keypoints": KEYPOINTS}
        shape = {name: np.array(each) @ turn + centre for name, each in points.items()}
        colour = tuple(rng.integers(120, 256, 3).tolist())
        ImageDraw.Draw(image).polygon((shape["outline"] - 0.5).ravel().tolist(), colour)
        shapes.append(shape | {"class": class_id, "centre": centre, "radius": radius})
    return image, shapes


def _yolo_line(task, shape, size):
    outline = shape["outline"] / size
    low, high = outline.min(axis=0), outline.max(axis=0)
    box = [*(low + high) / 2, *high - low]
    values = {
        "detect": box,
        "segment": outline.ravel(),
        "pose": [*box, *_visible(shape["keypoints"] / size)],
        "obb": (shape["frame"] / size).ravel(),
    }[task]
    return " ".join([str(shape["class"]), *(f"{value:.6f}" for value in values)])


def _add_to_coco(coco, number, image, shapes):
    coco["images"].append(
        {"id": number, "file_name": f"{number}.jpg", "width": image.width, "height": image.height}
    )
    for shape in shapes:
        low, size = shape["outline"].min(axis=0), np.ptp(shape["outline"], axis=0)
        coco["annotations"].append(
            {
                "id": len(coco["annotations"]) + 1,
                "image_id": number,
                "category_id": shape["class"],
                "iscrowd": 0,
                "bbox": [*low, *size],
                "area": 0.53 * size.prod(),  # Ultralytics' estimate, since YOLO labels have no area
                "segmentation": [shape["outline"].ravel().tolist()],
                "keypoints": _visible(shape["keypoints"]),
                "num_keypoints": len(KEYPOINTS),
            }
        )


def _visible(keypoints):
    return [value for x, y in keypoints for value in (x, y, 2)]
