"""Make the golden inputs from a run's samples, so that a firmware's mistakes show on them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from quantkit.arrays import Array, Feed, detached
from quantkit.backends.checks import Reference
from quantkit.backends.chip_model import ChipModel
from quantkit.backends.deploy.judging import judged_parts
from quantkit.data.inputs import Input
from quantkit.errors import QuantkitError
from quantkit.graph.session import Session
from quantkit.tasks.detection.task import Detection
from quantkit.tasks.task import Task

GRAIN = 4  # the largest change of a pixel, in 255ths of the image's range
MOST_FLAT = 0.1  # the share of an image above which its flat areas matter
EMPTY = "an empty input"


@dataclass(frozen=True)
class HiddenMistake:
    """A wrong input whose answer passes as the right one."""

    name: str
    outputs: Sequence[Feed]


@dataclass(frozen=True)
class _WrongInput:
    """A usual mistake of a firmware, and the inputs that the model then gets."""

    name: str
    feed: Feed


@dataclass(frozen=True)
class Golden:
    """The golden inputs, and the mistakes that they cannot reveal."""

    reference: Reference
    first: int  # the index of the first input, among the samples
    hidden: Sequence[HiddenMistake]


def choose_golden(model: ChipModel, feeds: Sequence[Feed], task: Task | None) -> Golden:
    """The first input is one of the samples, unchanged. The other samples follow, with grain."""
    # On one sample, only a detector's task is needed: it tells objects from the background.
    detection = task if isinstance(task, Detection) else None
    hidden = {}
    for index in sorted(range(len(feeds)), key=lambda i: _has_flat_areas(model.inputs, feeds[i])):
        hidden[index] = hidden_mistakes(model, Reference.of(model, [feeds[index]], detection))
        if not hidden[index]:
            break
    first = min(hidden, key=lambda index: (is_blind(hidden[index]), len(hidden[index])))
    others = [_with_grain(model.inputs, f, seed) for seed, f in enumerate(feeds) if seed != first]
    reference = Reference.of(model, [feeds[first], *others], task)
    return Golden(reference, first, hidden[first] and hidden_mistakes(model, reference))


def hidden_mistakes(model: ChipModel, golden: Reference) -> list[HiddenMistake]:
    """Return the mistakes that would pass on the samples of `golden`."""
    session, expected = Session(model.quantized, optimize=False), golden.simulated_outputs
    hidden = []
    for wrong in zip(*(_wrong_inputs(model.inputs, feed) for feed in golden.feeds), strict=True):
        with suppress(QuantkitError):  # An input that stops the model does not go unnoticed.
            actual = [detached(session.run(each.feed)) for each in wrong]
            if list(map(shapes_of, actual)) != list(map(shapes_of, expected)):
                continue
            if all(part.margin_db >= 0 for part in judged_parts(golden, expected, actual)):
                hidden.append(HiddenMistake(wrong[0].name, actual))
    return hidden


def shapes_of(tensors: Feed) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in tensors.items()}


def is_blind(hidden: Sequence[HiddenMistake]) -> bool:
    return any(mistake.name == EMPTY for mistake in hidden)


def caveat(hidden: Sequence[HiddenMistake]) -> str:
    names = ", or ".join(dict.fromkeys(mistake.name for mistake in hidden))
    return f"The golden inputs cannot reveal {names}: that changes the answer too little."


def _images(inputs: Sequence[Input]) -> list[Input]:
    return [
        each for each in inputs if each.takes_images or (each.layout and each.dtype.kind == "f")
    ]


def _has_flat_areas(inputs: Sequence[Input], feed: Feed) -> bool:
    for each in _images(inputs):
        assert each.layout
        pixels = np.moveaxis(feed[each.name], [each.layout.index(axis) for axis in "hw"], [0, 1])
        is_flat = (pixels[2:, 2:] == pixels[1:-1, 1:-1]) & (pixels[2:, 2:] == pixels[:-2, :-2])
        if is_flat.sum() > MOST_FLAT * pixels.size:
            return True
    return False


def _with_grain(inputs: Sequence[Input], feed: Feed, seed: int) -> Feed:
    """Add a little noise to the images, the same in each channel.

    In a flat area, such as a letterbox's padding, a runtime that rounds one value the other way
    does so at every pixel of every sample. A right answer can then be 6 dB further from float.
    """
    rng = np.random.default_rng(seed)
    return feed | {each.name: _grainy(each, feed[each.name], rng) for each in _images(inputs)}


def _grainy(image: Input, values: Array, rng: np.random.Generator) -> Array:
    assert image.layout
    black, white, most = values.min(), values.max(), GRAIN
    if image.takes_images:  # A port may take only whole pixels. An array may use few of them.
        black, white = (image.normalize(np.full(values.shape, end)) for end in (0, 255))
        most = round(GRAIN * min(np.ptp(values) / np.max(white - black), 1))
    sizes = zip(image.layout, values.shape, strict=True)
    grain = rng.integers(-most, most + 1, [1 if axis == "c" else size for axis, size in sizes])
    noisy = values + grain * (white - black) / 255
    return np.asarray(noisy.clip(np.minimum(black, values), np.maximum(white, values)), image.dtype)


def _wrong_inputs(inputs: Sequence[Input], feed: Feed) -> Iterator[_WrongInput]:
    names = [each.name for each in inputs]
    # The value of an empty buffer depends on the device's type. It may be near the input's own.
    for fill in (np.zeros_like, _flat):
        yield _WrongInput(EMPTY, feed | {name: fill(feed[name]) for name in names})
    if len(names) > 1:
        for name in names:
            yield _WrongInput(f"an empty {name!r}", feed | {name: np.zeros_like(feed[name])})
    for each in inputs:
        name, values = each.name, feed[each.name]
        axis = (each.layout or "").find("c")
        if axis < 0 or values.shape[axis] != 3:
            continue
        swapped = np.flip(values, axis).copy()
        yield _WrongInput(f"swapped red and blue in {name!r}", feed | {name: swapped})
        moved = np.moveaxis(values, axis, -3 if axis == values.ndim - 1 else -1).copy()
        yield _WrongInput(f"another layout of {name!r}", feed | {name: moved.reshape(values.shape)})


def _flat(values: Array) -> Array:
    return np.full_like(values, values.mean() if values.size else 0)
