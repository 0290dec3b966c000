"""Make the task that was asked for, or the one that is certain."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from quantkit.analysis.tasks.classification import Classification
from quantkit.analysis.tasks.custom import Custom
from quantkit.analysis.tasks.decoders import DECODERS
from quantkit.analysis.tasks.detection import Detection
from quantkit.analysis.tasks.embedding import Embedding
from quantkit.analysis.tasks.segmentation import Segmentation
from quantkit.analysis.tasks.task import MisfitError, Task
from quantkit.arrays import Feed
from quantkit.data.functions import load_function
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.units import shape_text

NAMES = ("classification", *DECODERS, "segmentation", "embedding")


class Tasks:
    """The tasks that could be made of a model, from one sample's feed and float outputs."""

    def __init__(
        self, inputs: Sequence[Input], feed: Feed, outputs: Feed, anchors: Sequence[float]
    ) -> None:
        image = next((target for target in inputs if target.layout), None)
        self._layout = (image.layout or "") if image else ""
        self._sizes = dict(zip(self._layout, feed[image.name].shape, strict=True)) if image else {}
        self._outputs, self._anchors = outputs, anchors

    def named(self, name: str | Callable[..., Any]) -> Task:
        if callable(name) or ":" in name:
            return Custom(load_function(name))
        if (name := name.strip().lower()) not in NAMES:
            raise QuantkitError(
                f"unknown --task {name!r}. Give {', '.join(NAMES)} or module:function."
            )
        try:
            return self._make(name)
        except MisfitError as error:
            shapes = ", ".join(shape_text(array.shape) for array in self._outputs.values())
            raise QuantkitError(
                f"--task {name} needs {error}, but the model gives {shapes}. "
                "Give another task, or choose the outputs with --outputs."
            ) from None

    def certain(self, labelled: bool, ends_in_softmax: bool) -> Task | None:
        """A vector may be an embedding, unless it has labels or comes from a Softmax."""
        names = ["classification"] if labelled or ends_in_softmax else []
        names += ["yolov5", "nanodet"] if len(self._outputs) > 2 else []
        fitting = []
        for name in names:
            with suppress(MisfitError):
                fitting.append(self._make(name))
        return fitting[0] if len(fitting) == 1 else None

    def _make(self, name: str) -> Task:
        if name == "classification":
            return Classification(self._outputs)
        if name == "segmentation":
            return Segmentation(self._outputs, channels_last=self._layout.endswith("c"))
        if name == "embedding":
            return Embedding()
        if not self._sizes:
            raise MisfitError("an image input")
        size = (self._sizes["w"], self._sizes["h"])
        return Detection(name, DECODERS[name](self._outputs, size, self._anchors), self._outputs)
