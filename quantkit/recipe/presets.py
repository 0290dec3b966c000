"""The usual preprocessings, under the names of `--preset`."""

from dataclasses import dataclass
from typing import Any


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
        order = 1 if given.get("color", self.color) == self.color else -1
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
