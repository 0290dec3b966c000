"""The models and images that `speed.py` times: from the corpus, or from the hub and a folder."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx

CORPUS_MODELS = ("yolov5n_heads", "resnet18", "mobilenet_v3_small", "vit_tiny", "mobilenet_v1_025")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
FEWEST_IMAGES = 6
IMAGENET = {
    "--input-shape": "1,3,224,224",
    "--mean": "123.675,116.28,103.53",
    "--std": "58.395,57.12,57.375",
    "--color": "rgb",
    "--resize": "center-crop",
    "--resize-short": "256",
}


@dataclass(frozen=True)
class Workload:
    name: str
    flags: dict[str, str]  # the model and its preprocessing, as flags of `quantkit calibrate`
    calibration: list[Path]
    others: list[Path]  # images for the report
    is_classifier: bool = True
    accuracy: Callable[[Path | None], str] = lambda model: "-"  # None is the float model


def from_corpus(names, samples):
    from shared import MODELS, referee

    for name in chosen(names or CORPUS_MODELS, [n for n in MODELS if "resize" in MODELS[n].spec]):
        entry = MODELS[name]

        def accuracy(model, entry=entry):
            if model is None:
                return str(entry.spec["float_value"])
            scores = referee.score(entry, model)
            return f"{scores['quantized']:.1f}, {scores['sqnr_db']:.1f}"

        words, is_classifier = entry.flags(), entry.spec["task"] == "classification"
        flags = dict(zip(words[::2], words[1::2], strict=True))
        images = entry.files("calibration")[:samples], entry.files("evaluation")
        yield Workload(name, flags, *images, is_classifier, accuracy)


def from_hub(names, samples, folder, scratch):
    """A fifth of the folder's images, at least, is kept for the reports."""
    from hub_models import MODELS

    images = sorted(f.resolve() for f in folder.rglob("*") if f.suffix.lower() in IMAGE_SUFFIXES)
    if len(images) < FEWEST_IMAGES:
        sys.exit(f"{folder} has {len(images)} images. Give a folder with {FEWEST_IMAGES} or more.")
    count = min(samples, len(images) * 4 // 5)
    for name in chosen(names or MODELS, MODELS):
        onnx.save(MODELS[name](), path := scratch / f"{name}.onnx")
        yield Workload(name, IMAGENET | {"--model": str(path)}, images[:count], images[count:])


def chosen(names, known):
    for name in set(names).difference(known):
        sys.exit(f"There is no model {name!r}. The models are {', '.join(known)}.")
    return names
