"""Train, export and score one tiny YOLO11 with Ultralytics. It runs in that package's environment.

Usage: python ultralytics_worker.py FOLDER TASK
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import yaml
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from ultralytics import YOLO
from ultralytics.nn.tasks import yaml_model_load

SIZE, EPOCHS = 96, 20
SUFFIXES = {"detect": "", "segment": "-seg", "pose": "-pose", "obb": "-obb"}
COCO_KINDS = {"detect": ["bbox"], "segment": ["segm", "bbox"], "pose": ["keypoints", "bbox"]}


def train(folder, task):
    """Train a model of half YOLO11n's width from random weights, and export it as model.onnx."""
    config = yaml_model_load(f"yolo11n{SUFFIXES[task]}.yaml") | {
        "scales": {"n": [0.5, 0.125, 1024]}
    }
    (config_file := folder / "tiny-yolo11n.yaml").write_text(yaml.safe_dump(config))
    model = YOLO(config_file, task)
    model.train(
        data=folder / "data.yaml", project=folder, name="train", exist_ok=True, imgsz=SIZE,
        epochs=EPOCHS, batch=16, nbs=16, optimizer="AdamW", lr0=0.005, warmup_bias_lr=0, mosaic=0,
        scale=0.2, fliplr=0, cache="ram", workers=0, amp=False, val=False, plots=False,
    )  # fmt: skip
    shutil.copy(model.export(format="onnx", imgsz=SIZE), folder / "model.onnx")


def coco_detections(model, folder):
    """Yield the package's own predictions, with the settings of its `val`, as COCO results."""
    for result in model.predict(
        folder / "images/val", conf=0.001, imgsz=SIZE, retina_masks=True, stream=True, verbose=False
    ):
        for index, (*corners, score, class_id) in enumerate(result.boxes.data.tolist()):
            found = {"image_id": int(Path(result.path).stem), "category_id": int(class_id)}
            found |= {
                "bbox": [*corners[:2], *np.subtract(corners[2:], corners[:2])],
                "score": score,
            }
            if result.masks:
                mask = np.asfortranarray(result.masks.data[index].numpy(), np.uint8)
                found["segmentation"] = coco_mask.encode(mask)
            if result.keypoints:
                found["keypoints"] = result.keypoints.data[index].ravel().tolist()
            yield found


def coco_map(folder, detections, kind):
    truth = COCO(folder / "val.json")
    evaluation = COCOeval(truth, truth.loadRes(detections), kind)
    count = len(next(iter(truth.anns.values()))["keypoints"]) // 3
    evaluation.params.kpt_oks_sigmas = np.full(count, 1 / count)  # as Ultralytics, but for people
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return 100 * evaluation.stats[0]


def score(folder, task):
    model = YOLO(folder / "model.onnx", task)
    metrics = model.val(data=folder / "data.yaml", project=folder, imgsz=SIZE, plots=False)
    parts = {"segment": ["seg"], "pose": ["pose"]}.get(task, [])
    detections = list(coco_detections(model, folder)) if task in COCO_KINDS else []
    return {
        "val": [100 * getattr(metrics, part).map for part in (*parts, "box")],
        "pycocotools": [coco_map(folder, detections, kind) for kind in COCO_KINDS.get(task, [])],
    }


if __name__ == "__main__":
    folder, task = Path(sys.argv[1]).resolve(), sys.argv[2]
    if not (folder / "model.onnx").exists():
        train(folder, task)
    (folder / "scores.json").write_text(json.dumps(score(folder, task)))
