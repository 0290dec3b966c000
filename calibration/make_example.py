"""Train the example detector, and write it with its images, their labels and ../datasets.txt.

Needs torch, which quantkit itself does not. Takes about a quarter of an hour on two cores.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import torch
from detector import ANCHORS, FIELDS, STRIDES, Detector
from PIL import Image
from shapes import CLASSES, draw_scene
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import one_hot

HERE = Path(__file__).parent
SIDE, STEPS, BATCH, IMAGES = 160, 5000, 24, 160
SIZES = ((160, 120), (120, 160), (160, 160))


def make_batch(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Letterboxed images, and a row for each object: image, class, centre x and y, size."""
    images, objects = [], []
    for index in range(BATCH):
        scene, labels = draw_scene(rng, *SIZES[rng.integers(len(SIZES))])
        left, top = (SIDE - scene.width) // 2, (SIDE - scene.height) // 2
        canvas = Image.new("RGB", (SIDE, SIDE), (114,) * 3)
        canvas.paste(scene, (left, top))
        images.append(np.asarray(canvas))
        objects += [(index, c, left + x + w / 2, top + y + h / 2, w, h) for c, x, y, w, h in labels]
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return pixels / 255, torch.tensor(objects, dtype=torch.float32)


def overlap(centre: Tensor, size: Tensor, true_centre: Tensor, true_size: Tensor) -> Tensor:
    far = torch.minimum(centre + size / 2, true_centre + true_size / 2)
    near = torch.maximum(centre - size / 2, true_centre - true_size / 2)
    shared = (far - near).clamp(min=0).prod(1)
    return shared / (size.prod(1) + true_size.prod(1) - shared)


def head_loss(logits: Tensor, objects: Tensor, anchors: Tensor, stride: int) -> Tensor:
    """Each object is given to the anchors of about its size, in the cell of its centre."""
    side = SIDE // stride
    cells = logits.reshape(BATCH, 3, FIELDS, side, side).permute(0, 1, 3, 4, 2)
    ratio = objects[:, None, 4:] / anchors
    matched, anchor = (torch.maximum(ratio, 1 / ratio).amax(2) < 3.5).nonzero(as_tuple=True)
    image, kind = objects[matched, :2].long().T
    true_centre, true_size = objects[matched, 2:4], objects[matched, 4:]
    cell = (true_centre / stride).long()
    place = (image, anchor, cell[:, 1], cell[:, 0])
    found = cells[place]
    centre = (found[:, :2].sigmoid() * 2 - 0.5 + cell) * stride
    iou = overlap(
        centre, (found[:, 2:4].sigmoid() * 2) ** 2 * anchors[anchor], true_centre, true_size
    )
    objectness = torch.zeros(cells.shape[:-1]).index_put_(place, iou.detach())
    classes = one_hot(kind, len(CLASSES)).float()
    return (
        3 * (1 - iou).sum()
        + cross_entropy(found[:, 5:], classes, reduction="sum")
        + cross_entropy(cells[..., 4], objectness, reduction="sum")
    ) / len(objects)


def train() -> Detector:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = Detector()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=STEPS)
    for step in range(STEPS):
        images, objects = make_batch(rng)
        heads = zip(model.logits(images), ANCHORS, STRIDES, strict=True)
        loss = sum(head_loss(logits, objects, anchors, stride) for logits, anchors, stride in heads)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"step {step}: loss {loss.item():.2f}", flush=True)
    return model.eval()


def write_samples() -> None:
    """Images that training never saw, with their boxes in COCO's format."""
    rng = np.random.default_rng(1)
    (HERE / "images").mkdir(exist_ok=True)
    images, boxes = [], []
    for index in range(IMAGES):
        scene, labels = draw_scene(rng, *SIZES[index % len(SIZES)])
        name = f"{index:03}.jpg"
        scene.save(HERE / "images" / name, quality=90)
        images.append(
            {"id": index, "file_name": name, "width": scene.width, "height": scene.height}
        )
        for kind, *box in labels:
            facts = {
                "bbox": np.round(box, 1).tolist(),
                "area": round(box[2] * box[3]),
                "iscrowd": 0,
            }
            boxes.append({"id": len(boxes) + 1, "image_id": index, "category_id": kind, **facts})
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES)]
    truth = {"images": images, "annotations": boxes, "categories": categories}
    (HERE / "labels.json").write_text(json.dumps(truth) + "\n")
    lines = [f"{HERE.name}/images/{image['file_name']}\n" for image in images]
    (HERE.parent / "datasets.txt").write_text("".join(lines))


if __name__ == "__main__":
    write_samples()
    torch.onnx.export(
        train(),
        (torch.zeros(1, 3, SIDE, SIDE),),
        HERE / "shapes.onnx",
        input_names=["images"],
        output_names=["p3", "p4", "p5"],
        opset_version=12,
        dynamo=False,
    )
    anchors = {"quantkit.anchors.v1": json.dumps(ANCHORS.flatten().float().tolist())}
    onnx.helper.set_model_props(model := onnx.load(HERE / "shapes.onnx"), anchors)
    onnx.save(model, HERE / "shapes.onnx")
