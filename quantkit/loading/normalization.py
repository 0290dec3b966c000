"""Settle the mean and std of each image input: the user's, or the model's, or else a guess.

An input that gets recordings without a front end takes their sample rate.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantkit.arrays import Array, by_channel
from quantkit.data.images import load_image
from quantkit.data.inputs import Input
from quantkit.data.sample import check_only_pixels_are_normalized, check_preprocessing
from quantkit.engine.samples import Samples
from quantkit.errors import located
from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network, Node, declared_shape
from quantkit.graph.session import Session
from quantkit.loading.inputs import describe_inputs
from quantkit.loading.samples import DataSplit
from quantkit.recipe import Recipe
from quantkit.recipe.audio import Audio
from quantkit.recipe.registry import HALF, IMAGENET_MEAN, IMAGENET_STD, PRESETS
from quantkit.tasks.metadata import ModelMetadata

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Normalization:
    """A mean and a std for 0-255 pixels in RGB order."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def in_order(self, color: str) -> "Normalization":
        return Normalization(self.mean[::-1], self.std[::-1]) if color == "bgr" else self

    def applied_to(self, model_input: Input) -> Input:
        return replace(model_input, options=model_input.options.model_copy(update=vars(self)))


@dataclass(frozen=True)
class Evidence:
    """A normalization, and the part of the model that shows it."""

    normalization: Normalization
    source: str


RAW = Normalization((0.0,), (1.0,))
UNIT = Normalization((0.0,), (255.0,))
SIGNED = Normalization(HALF, HALF)
USUAL = (
    RAW,
    UNIT,
    SIGNED,
    Normalization(IMAGENET_MEAN, IMAGENET_STD),
    Normalization(PRESETS["caffe"].mean[::-1], (1.0,)),
)
# The values of the key Image.NominalPixelRange, in the ONNX standard's image metadata.
PIXEL_RANGES = {"nominalrange_0_255": RAW, "normalized_0_1": UNIT, "normalized_1_1": SIGNED}
# Two usual normalizations are 0.6 or more apart. A guess must be clearly nearer to one of them.
LARGEST_MISFIT, SMALLEST_MARGIN = 0.3, 2
FEWEST_CHANNELS = 8
# Dull images need a higher gain to fit, and so would point to another normalization.
LOWEST_CONTRAST = 40  # the standard deviation of the pixels; photos have about 60
EXAMINED_IMAGES = 16


@dataclass(frozen=True)
class PreprocessingSources:
    """Where the normalizations come from that the user did not give."""

    found: list[str] = field(default_factory=list)  # for each, its options and its source
    assumed_inputs: list[str] = field(default_factory=list)


def with_normalization(
    recipe: Recipe, metadata: ModelMetadata | None, network: Network, split: DataSplit
) -> tuple[Recipe, DataSplit, PreprocessingSources]:
    """Add what the model shows to the recipe, and feed the samples accordingly.

    `metadata` is None for the recipe of a finished run, whose preprocessing must stay as it was.
    """
    if metadata:
        check_only_pixels_are_normalized(split.calibration.items[0], recipe)
        check_preprocessing(split.calibration.items)
        check_preprocessing(split.report.items)
    sources, samples = PreprocessingSources(), [*split.calibration.items, *split.report.items]
    for index, first in enumerate(split.calibration.items[0].parts):
        each, are_images = first.model_input, [s.parts[index].is_image for s in samples]
        if each.options.audio and not recipe.preprocessing(each.name).describes_audio:
            rate = each.options.audio.sample_rate
            recipe = _with_options(recipe, network, each.name, {"audio": Audio(sample_rate=rate)})
            sources.found.append(
                f"--audio sample-rate={rate} for {each.name!r}, taken from the recordings"
            )
            log.warning("%s. Give it if the model needs another.", sources.found[-1])
        if each.dtype.kind != "f" or each.options.mean is not None or not any(are_images):
            continue
        # Arrays are fed unchanged, which a mean and std would end. States were computed already.
        evidence = None
        if metadata and all(are_images[: len(split.calibration)]) and not recipe.feedback:
            with located(recipe.model):
                evidence = _evidence(metadata, network, split.calibration, index)
        if evidence is None:
            sources.assumed_inputs.append(each.name)
            log.warning("--mean 0 --std 255 was assumed for input %r.", each.name)
            continue
        options = vars(evidence.normalization.in_order(each.options.color))
        recipe = _with_options(recipe, network, each.name, options)
        flags = " ".join(f"--{key} {_numbers(values)}" for key, values in options.items())
        sources.found.append(f"{flags} for {each.name!r}, taken from {evidence.source}")
        log.info("%s", sources.found[-1])
    if sources.found:
        split = split.fed_to(describe_inputs(network, recipe))
    return recipe, split, sources


def find_normalization(
    network: Network, image_input: Input, read_pixels: Callable[[], Sequence[Array]]
) -> Evidence | None:
    """Return the normalization that the model shows clearly, if any.

    `read_pixels` gives a few calibration images in the input's size and layout, from 0 to 255.
    """
    properties = {key.lower(): value.lower() for key, value in network.metadata.items()}
    if found := PIXEL_RANGES.get(properties.get("image.nominalpixelrange", "")):
        return Evidence(found, "the model's metadata")
    if found := _built_in(network, image_input.name):
        return Evidence(found, "the model's first operators, which normalize the image")
    if found := _by_batch_norm(network, image_input, read_pixels):
        return Evidence(found, "the statistics of the model's first BatchNormalization")
    return None


def _with_options(
    recipe: Recipe, network: Network, name: str, options: Mapping[str, object]
) -> Recipe:
    if len(network.inputs) == 1:
        return recipe.model_copy(update=options)
    return recipe.with_input_options(name, options)


def _built_in(network: Network, name: str) -> Normalization | None:
    """Return what a model takes that starts by scaling and shifting its input."""
    ends = np.array([0.0, 1.0])  # what becomes of the values 0 and 1
    for node, operand in _first_arithmetic(network, name):
        operator = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
        ends = operator[node.op](ends, operand)
    black, gain = ends[0], ends[1] - ends[0]

    def is_standard(white: float) -> bool:
        """Whether pixels up to `white` end up from 0 to 1, or around 0 with a usual spread."""
        span = gain * white
        is_centred = -0.6 * span <= black <= -0.35 * span
        return (is_centred and 0.99 < span < 5.2) or (
            black == 0 and math.isclose(span, 1, rel_tol=0.01)
        )

    if is_standard(255) or (gain == 1 and -135 < black < -100):
        return RAW
    return UNIT if black and is_standard(1) else None


def _first_arithmetic(network: Network, name: str) -> Iterator[tuple[Node, float]]:
    """Yield the operators that combine the input with a constant, each with its mean."""
    while node := network.sole_reader(name):
        if node.op in ("Add", "Sub", "Mul", "Div"):
            left, right = node.inputs
            other = right if left == name else left
            is_reversed = node.op in ("Sub", "Div") and left != name
            constant = network.fixed_value(other)
            if is_reversed or constant is None:
                return
            yield node, float(constant.mean())
        elif node.op not in ("Cast", "Identity", "Transpose"):
            return
        name = node.output


def _by_batch_norm(
    network: Network, image_input: Input, read_pixels: Callable[[], Sequence[Array]]
) -> Normalization | None:
    """Training left the mean and variance of the first layer's output in the norm behind it."""
    norms = (n for n in network.nodes if n.op == "BatchNormalization" and n.output in network.live)
    if not (norm := next(norms, None)):
        return None
    mean, variance = (network.fixed_value(name) for name in norm.inputs[3:5])
    if mean is None or variance is None or len(np.unique(variance)) < FEWEST_CHANNELS:
        return None  # Converters also use this operator for a plain scale, with a variance of 1.
    if set(network.inputs) != {image_input.name}:
        return None
    pixels = read_pixels()
    if np.std(pixels) < LOWEST_CONTRAST:
        return None
    session = Session(without_dead_code(network.with_outputs(norm.inputs[:1])))
    spread = np.sqrt(variance.clip(0))

    def misfit(normalization: Normalization) -> float:
        """The Fréchet distance between the two sets of statistics, relative to their spread."""
        fed = normalization.applied_to(image_input)
        feeds = ({fed.name: fed.cast(fed.normalize(each))} for each in pixels)
        means, squares = np.mean([_moments(session.run(f)[norm.inputs[0]]) for f in feeds], axis=0)
        found = np.sqrt((squares - means**2).clip(0))
        distance = np.square(means - mean).sum() + np.square(found - spread).sum()
        return math.sqrt(distance / max(found @ spread, 1e-30))

    fitting = [each for each in USUAL if len(each.mean) in (1, image_input.axis("c"))]
    misfits = {each: misfit(each.in_order(image_input.options.color)) for each in fitting}
    best, second, *_ = sorted(misfits, key=misfits.__getitem__)
    is_clear = misfits[best] < min(LARGEST_MISFIT, misfits[second] / SMALLEST_MARGIN)
    return best if is_clear else None


def _moments(features: Array) -> Array:
    """Return each channel's mean, and its mean square."""
    rows = by_channel(features, 1).astype(float)
    return np.stack([rows.mean(axis=1), np.square(rows).mean(axis=1)])


def _evidence(
    metadata: ModelMetadata, network: Network, calibration: Samples, index: int
) -> Evidence | None:
    # YOLOv5 writes only class names, and its classifiers take another normalization.
    ranks = [len(declared_shape(output) or ()) for output in network.outputs.values()]
    if metadata.task or (metadata.names and min(ranks) > 2):
        return Evidence(UNIT, "Ultralytics' metadata")
    parts = [s.parts[index] for s in calibration.shuffled().first(EXAMINED_IMAGES).items]
    each = parts[0].model_input
    raw = RAW.applied_to(each)
    return find_normalization(network, each, lambda: [load_image(p.file, raw) for p in parts])


def _numbers(values: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in values)
