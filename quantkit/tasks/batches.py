"""Samples of a model whose batch size is fixed above 1."""

from collections.abc import Sequence

import numpy as np

from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.task import Example
from quantkit.utils.arrays import Array


def batch_size(example: Example) -> int:
    """Return the length of the first axis of the image input, or else of the first input."""
    if example.layout and "n" not in example.layout:
        return 1
    name = example.image_input.name if example.image_input else next(iter(example.inputs), "")
    return len(example.inputs[name]) if np.ndim(example.inputs.get(name, 0)) else 1


def without_copies(batch: Array, sample: Sample) -> Array:
    """Return the items of a prediction, without the copies that fill an image's batch."""
    return batch[:1] if all(part.is_image for part in sample.parts) else batch


def check_one_item(samples: Sequence[Sample], batch: int) -> None:
    """Refuse labels if a sample is a batch of different items, since it has only one label.

    An image passes, because its batch is filled with copies of it.
    """
    if batch > 1:
        arrays = (array for array in samples[0].load().values() if array.shape[:1] == (batch,))
        if any((array != array[0]).any() for array in arrays):
            raise QuantkitError(
                f"{samples[0].name}: is a batch of {batch} different items, but has one label. "
                "Give each item as an image, export the model with a batch of 1, or give no labels."
            )
