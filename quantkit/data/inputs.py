"""A model input, and the preprocessing that converts samples for it, which may be a function."""

import importlib
import inspect
import runpy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, Shape
from quantkit.errors import QuantkitError
from quantkit.files.paths import files_digest, module_file
from quantkit.formatting import shape_text
from quantkit.recipe import Preprocessing

CHANNEL_COUNTS = (1, 3, 4)  # of one picture; other counts need a page for each channel
DEFAULT_MEAN, DEFAULT_STD = 0.0, 255.0  # for images


@dataclass(frozen=True)
class Input:
    """The name, type, shape and preprocessing options of one model input."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    options: Preprocessing

    def __str__(self) -> str:
        return f"input {self.name!r} {shape_text(self.shape)}"

    @property
    def layout(self) -> str | None:
        """The image layout, or None if the input is not an image or its layout is ambiguous."""
        if self.options.layout or self.options.audio:
            return self.options.layout
        layouts = image_layouts(self.shape)
        return layouts[0] if len(layouts) == 1 else None

    @property
    def takes_images(self) -> bool:
        """Whether it takes pixels and not other values. Its defaults must be resolved."""
        return bool(self.layout) and (self.options.mean is not None or self.dtype == np.uint8)

    @property
    def color(self) -> str:
        """What the channels of an image input are: grey, rgb, bgr or pages."""
        if self.axis("c") == 1:
            return "grey"
        return self.options.color if self.axis("c") in CHANNEL_COUNTS else "pages"

    def axis(self, letter: str) -> int | None:
        """Return the size of axis n, c, h or w of an image input."""
        assert self.layout and self.shape  # noqa: PT018
        return self.shape[self.layout.index(letter)] if letter in self.layout else 1

    def check(self) -> None:
        """Raise an error if the preprocessing options do not fit this input."""
        mean, std = self.options.mean, self.options.std
        if self.options.layout and len(self.options.layout) != len(self.shape or ()):
            raise QuantkitError(
                f"{self} cannot have the layout {self.layout}. Fix --layout or --input-shape."
            )
        if (mean is None) != (std is None):
            raise QuantkitError("--mean and --std go together. Give both, or neither.")
        if mean is not None and std is not None:
            if min(std, default=0) <= 0:
                raise QuantkitError(f"--std must be above 0, not {std}. Pixels are divided by it.")
            if self.layout and not {len(mean), len(std)} <= {1, self.axis("c")}:
                raise QuantkitError(
                    f"{self} has {self.axis('c')} channels, but --mean and --std have {len(mean)} "
                    f"and {len(std)} values. Give one value, or one per channel."
                )

    def image_shape(self) -> tuple[int, ...]:
        """Return the shape in which an image is fed to this input."""
        if not self.layout:
            raise QuantkitError(
                f"this is an image, but it is unclear which axis of {self} holds the channels. "
                "Give --input-shape or --layout, or give .npy arrays."
            )
        sizes = [self.axis(letter) or (1 if letter == "n" else 0) for letter in self.layout]
        if not all(sizes):
            raise QuantkitError(
                f"{self} does not have a fixed image size. "
                "Give the shape to calibrate at, as in --input-shape 1,3,640,640."
            )
        return tuple(sizes)

    def normalize(self, pixels: Array) -> Array:
        """Return `(pixels - mean) / std`, for pixels in this input's layout."""
        assert self.layout
        if self.options.mean is None and self.dtype.kind != "f":
            return pixels
        shape = [-1 if letter == "c" else 1 for letter in self.layout]
        mean = np.array(self.options.mean or DEFAULT_MEAN, np.float32).reshape(shape)
        std = np.array(self.options.std or DEFAULT_STD, np.float32).reshape(shape)
        values = pixels.astype(np.float32, order="C")
        values -= mean
        values /= std
        return values

    def with_image_defaults(self) -> Self:
        """Return a copy with the default mean and std for images, if the user gave none."""
        if self.options.mean is not None or self.dtype.kind != "f":
            return self
        defaults = {"mean": (DEFAULT_MEAN,), "std": (DEFAULT_STD,)}
        return replace(self, options=self.options.model_copy(update=defaults))

    def pixel_range(self) -> tuple[float, float]:
        """Return the minimum and maximum value that any image can have after normalization."""
        assert self.layout
        one_pixel = [(self.axis("c") or 1) if letter == "c" else 1 for letter in self.layout]
        black, white = (self.normalize(np.full(one_pixel, value)) for value in (0, 255))
        return float(black.min()), float(white.max())

    def cast(self, values: Array) -> Array:
        """Cast the values to the input's type. Raise an error if that type cannot hold them."""
        if values.dtype.kind not in "biuf":
            raise QuantkitError(f"it holds {values.dtype}, not numbers. Save a numeric array.")
        with np.errstate(over="ignore", invalid="ignore"):
            cast = np.asarray(values, self.dtype, order="C")
        if self.dtype.kind != "f":
            if not np.array_equal(cast, values):
                raise QuantkitError(f"its values do not fit {self}, which is {self.dtype}.")
        elif not np.isfinite([cast.min(initial=0), cast.max(initial=0)]).all():
            problem = "NaN" if np.isnan(cast).any() else "an infinite value"
            raise QuantkitError(f"it holds {problem}. Fix the sample, or remove it from the list.")
        return cast


def image_layouts(shape: Shape | None) -> list[str]:
    """Return the image layouts that fit this shape. Three channels are preferred to one or four."""
    if shape is None or len(shape) not in (3, 4):
        return []
    layouts = ("nchw", "nhwc") if len(shape) == 4 else ("chw", "hwc")
    color_layouts = [layout for layout in layouts if shape[layout.index("c")] == 3]
    if color_layouts or len(shape) == 3:
        return color_layouts
    return [layout for layout in layouts if shape[layout.index("c")] in CHANNEL_COUNTS]


def load_function(reference: str | Callable[..., Any]) -> Callable[..., Any]:
    """Return the user's function for `module:function` or `file.py:function`."""
    if callable(reference):
        return reference
    module, _, name = reference.rpartition(":")
    file = module_file(module)
    try:
        if file.is_file():
            function: Callable[..., Any] = _run_file(file.resolve(), files_digest([file]))[name]
        else:
            function = getattr(importlib.import_module(module), name)
    except Exception as error:  # The user's module may raise anything.
        raise QuantkitError(
            f"cannot load the function {reference!r}: {type(error).__name__}: {error}. "
            "Give module:function or file.py:function."
        ) from error
    if not callable(function):
        raise QuantkitError(f"{reference!r} is not a function. Give module:function.")
    return function


def source_digest(reference: str | Callable[..., Any]) -> str | None:
    """Return the digest of the file that defines a function that is given by its name."""
    if isinstance(reference, str):  # An object may hold any state besides its code.
        with suppress(TypeError, QuantkitError):
            file = inspect.getsourcefile(inspect.unwrap(load_function(reference)))
            return files_digest([Path(file)]) if file else None
    return None


@cache
def _run_file(path: Path, content: str) -> dict[str, Any]:
    """Run the file, unless it has run with this digest of its content."""
    return runpy.run_path(str(path))
