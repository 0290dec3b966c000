"""Image restoration, measured by PSNR and SSIM."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.batches import check_one_item, without_copies
from quantkit.tasks.postprocessing import Postprocessing, ValueTable, positions_in
from quantkit.tasks.restoration.metrics import psnr, ssim
from quantkit.tasks.restoration.pixels import EXPECTED_OUTPUTS, find_format, format_from_values
from quantkit.tasks.restoration.references import find_references, read_reference, visible_box
from quantkit.tasks.task import Example, Task, only_output
from quantkit.utils.arrays import Array, Feed

RANGE_FIX = "Give the output's values for black and white, as in --output-range 0,1."

log = logging.getLogger(__name__)


class Restoration(Task):
    """A prediction is [batch, height, width, channels], with black at 0 and white at 1."""

    name = "restoration"
    decibel_metrics = ("PSNR",)

    def __init__(self, example: Example) -> None:
        self._output, output = only_output(example.outputs, EXPECTED_OUTPUTS)
        self._shape, found = output.shape, find_format(example, output)
        self._knows_range = found is not None
        self._white_level = example.image_input.options.white_level if example.image_input else None
        self._format = found or format_from_values(example, output)
        self._batch, height, width, _ = self._format.images(output).shape
        self._output_size, self._input_size = (width, height), example.image_size or (width, height)

    def _describe(self) -> Postprocessing:
        pixels, (width, height) = self._format, self._output_size
        positions = np.moveaxis(positions_in(self._shape), pixels.layout.index("c"), -1)
        image = positions.reshape(-1, positions.shape[-1])[: width * height]
        table = ValueTable.at(image, holds="pixels", output=self._output, columns=width)
        known = {"black": pixels.black, "white": pixels.white, "color": pixels.color}
        return Postprocessing.of_one(table, self._shape, **known if self._knows_range else {})

    def predict(self, outputs: Feed) -> Array:
        images = self._format.images(outputs[self._output])
        return images.clip(0, 1) if self._knows_range else images

    def for_sample(self, prediction: Array, sample: Sample) -> Array:
        """Cut off the padding, and the copies that fill an image's batch."""
        if not (placement := sample.placement()):
            return prediction
        scales = np.divide(prediction.shape[2:0:-1], placement.canvas)
        left, top, right, bottom = np.tile(scales, 2) * visible_box(placement)
        rows, columns = (slice(int(a), int(np.ceil(b))) for a, b in ((top, bottom), (left, right)))
        return without_copies(prediction, sample)[:, rows, columns]

    def useless_prediction(self, prediction: Array) -> Array:
        """Return a grey image."""
        return np.full_like(prediction, 0.5)

    def read_labels(
        self, path: Path | None, samples: Sequence[Sample]
    ) -> Mapping[str, Path] | None:
        if not self._knows_range:
            raise QuantkitError(
                f"the first sample does not show the restored image's range. {RANGE_FIX}"
            )
        log.info("The output is read as %s.", self._format)
        if not path:
            return None
        check_one_item(samples, self._batch)
        return find_references(path, samples, self._scale(), self._white_level)

    def _scale(self) -> int:
        (width, height), (in_width, in_height) = self._output_size, self._input_size
        scale = int(width // in_width)
        if (width, height) != (scale * in_width, scale * in_height):
            raise QuantkitError(
                f"the output of {width} x {height} is no multiple of the input of {in_width} x "
                f"{in_height}, so its place in a reference is unclear. Remove --labels."
            )
        return scale

    def score_sample(
        self, prediction: Array, truth: Array | Path, placement: Placement | None
    ) -> dict[str, float]:
        # Against the float model, PSNR falls from infinity, so its drop cannot be a limit.
        order = ("PSNR", "SSIM") if isinstance(truth, Path) else ("SSIM", "PSNR")
        if isinstance(truth, Path):
            truth = read_reference(truth, prediction.shape[1:], placement, self._white_level)[None]
        pairs = list(zip(prediction, truth, strict=False))
        values = {
            "PSNR": np.mean([psnr(*pair) for pair in pairs]),
            "SSIM": 100 * np.mean([ssim(*pair) for pair in pairs]),
        }
        return {name: float(values[name]) for name in order}
