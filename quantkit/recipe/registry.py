"""Every observer, step, task, backend and preset, under the name that users type.

To add one, write its file or folder, and add one line here. Flags, help texts and error messages
take their choices from these tables. Like a package's entry points, an entry is the path of an
object, which is imported only when it is used.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

# Each observer maps a `Distribution` and a `QuantSpec` to a range. The default observer,
# `auto`, is not listed, because it also needs the graph. See `methods/ranges.py`.
OBSERVERS = {
    "minmax": "quant.observers:minmax",
    "percentile": "quant.observers:percentile",
    "mse": "quant.observers:mse",
    "entropy": "quant.observers:entropy",
}

# The steps of `methods/search.py`, in their order. `refit` is layer reconstruction. The last is
# that of `methods/trained_scales.py`.
STEPS = (
    "residual", "rotate", "qkv", "centre", "equalize", "stem", "ranges", "refit", "restructure",
    "unroll", "variants", "recalibrate",
)  # fmt: skip

# Each is a subclass of `PricedRewrite`. They compete for --max-overhead in the step `restructure`.
PRICED_REWRITES = {
    "split": "methods.rewrites.splitting:Splitting",
    "gates": "methods.rewrites.gates:ScaledGates",
    "branches": "methods.rewrites.branches:BranchScales",
}

# These change the graph's structure. A target can forbid each, and --max-overhead 0 forbids all.
STRUCTURAL_STEPS = ("unroll", "residual", "rotate", "qkv", "centre", "stem", *PRICED_REWRITES)
SKIPPABLE_STEPS = tuple(dict.fromkeys([*STEPS, *STRUCTURAL_STEPS]))

# Each task is a subclass of `Task`. If several read a head in the same way, the first is guessed.
DETECTION_TASKS = {
    "end-to-end": "tasks.detection.task:EndToEnd",
    "yolov5": "tasks.detection.task:YoloV5",
    "yolov8": "tasks.detection.task:YoloV8",
    "yolov8-seg": "tasks.detection.instance_segmentation:InstanceSegmentation",
    "yolov8-pose": "tasks.detection.pose:Pose",
    "yolov8-obb": "tasks.detection.oriented_boxes:OrientedBoxes",
    "nanodet": "tasks.detection.task:NanoDet",
    "yolox": "tasks.detection.task:YoloX",
}
TASKS = {
    "classification": "tasks.classification:Classification",
    **DETECTION_TASKS,
    "segmentation": "tasks.segmentation:Segmentation",
    "embedding": "tasks.embedding:Embedding",
    "retrieval": "tasks.embedding:Retrieval",
    "ctc": "tasks.text_recognition:TextRecognition",
    "restoration": "tasks.restoration:Restoration",
}
# These score the answers of a --pipeline.
PROGRAM_TASKS = {
    "wer": "tasks.answers:WordErrors",
    "cer": "tasks.answers:CharacterErrors",
    "accuracy": "tasks.answers:Accuracy",
}
BUILT_IN_TASKS = (*TASKS, *PROGRAM_TASKS)
# Without labels, the metric of these compares values, as the SQNR does, and not answers.
SIMILARITY_TASKS = ("embedding", "restoration")

# Each entry is a `Backend`. Its name is the `--format` of `quantkit export`.
BACKENDS = {
    "rknn": "backends.rknn:BACKEND",
    "ncnn": "backends.ncnn:BACKEND",
    "paddle-lite": "backends.paddle:BACKEND",
    "tflite": "backends.tflite:BACKEND",
    "qnn": "backends.qnn:BACKEND",
    "openvino": "backends.openvino:BACKEND",
    "onnxruntime": "backends.onnxruntime:BACKEND",
}
# For each backend whose chips may have an NPU, the function that says what runs on it.
SCHEDULES = {
    "rknn": "backends.rknn.placement:schedule",
    "tflite": "backends.tflite.placement:schedule",
    "qnn": "backends.qnn.placement:schedule",
}


def resolve_entry(entry: str) -> Any:
    """Import and return the object that a registry entry names."""
    return resolve_name(f"quantkit.{entry}")


@dataclass(frozen=True)
class Preset:
    """A preprocessing. Mean and std are those of 0-255 pixels, in the order of `color`."""

    resize: str
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (255,)
    color: str = "rgb"
    interpolation: str = "bilinear"
    pad_value: float = 0
    crop_fraction: float = 1  # of the image's short side, that center-crop keeps

    def under(self, given: dict[str, Any], input_side: int | None) -> dict[str, Any]:
        """Return the options of this preset, with the `given` ones in place of its own."""
        order = -1 if {given.get("color"), self.color} == {"rgb", "bgr"} else 1
        normalization: dict[str, Any] = {"mean": self.mean[::order], "std": self.std[::order]}
        options = vars(self) | normalization | given
        del options["crop_fraction"]
        if options["resize"] == "center-crop" and self.crop_fraction < 1 and input_side:
            options.setdefault("resize_short", int(input_side / self.crop_fraction))
        return options


IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
HALF = (127.5,)  # as both mean and std, it gives values from -1 to 1

PRESETS = {
    "imagenet": Preset("center-crop", IMAGENET_MEAN, IMAGENET_STD, crop_fraction=0.875),
    "inception": Preset("center-crop", HALF, HALF, crop_fraction=0.875),
    "caffe": Preset("center-crop", (103.939, 116.779, 123.68), (1,), "bgr", crop_fraction=0.875),
    "clip": Preset(
        "center-crop", (122.771, 116.746, 104.094), (68.501, 66.632, 70.323), "rgb", "bicubic"
    ),
    "yolo": Preset("letterbox", interpolation="opencv", pad_value=114),
    "yolo-cls": Preset("center-crop"),
    "yolox": Preset("letterbox-top-left", (0,), (1,), "bgr", "opencv", pad_value=114),
    "nanodet": Preset("letterbox", IMAGENET_MEAN[::-1], IMAGENET_STD[::-1], "bgr", "opencv"),
    "ppocr": Preset("pad-right", HALF, HALF, "bgr", "opencv", pad_value=127.5),
    # PaddleOCR applies the mean and std of RGB to BGR pixels.
    "ppocr-det": Preset("stretch", IMAGENET_MEAN, IMAGENET_STD, "bgr", "opencv"),
}

# Each holds keys of `Audio`. benchmarks/front_ends.py compares them with their projects' own code.
AUDIO_PRESETS: dict[str, dict[str, Any]] = {
    "whisper": {
        "sample_rate": 16000, "frame_length": 400, "hop_length": 160, "padding": "reflect",
        "drop_last_frame": True, "mel_bands": 80, "mel_scale": "slaney", "mel_triangles": "hertz",
        "mel_unit_area": True, "log": "log10", "dynamic_range": 8, "mean": -4, "std": 4,
    },
    "kaldi-fbank": {
        "sample_rate": 16000, "gain": 32768, "frame_length": 400, "hop_length": 160,
        "remove_dc": True, "preemphasis": 0.97, "window": "povey", "periodic": False,
        "fft_length": 512, "mel_bands": 80, "low_frequency": 20, "log_floor": 2**-23,
    },
    "mlperf-kws": {
        "sample_rate": 16000, "clip_length": 16000, "normalize": "maximum", "frame_length": 480,
        "hop_length": 320, "fft_length": 512, "power": 1, "mel_bands": 40, "low_frequency": 20,
        "high_frequency": 4000, "log_offset": 1e-6, "coefficients": 10, "dct": "htk",
    },
}  # fmt: skip
