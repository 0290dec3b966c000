"""Describe a model's inputs: their shapes and preprocessing, from the recipe and the metadata."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from quantkit.arrays import Shape, fits
from quantkit.data.audio_inputs import with_audio
from quantkit.data.images import is_read_by_page
from quantkit.data.inputs import Input, image_layouts
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located, suggestion
from quantkit.formatting import count_text, hyphenated, shape_text
from quantkit.graph.network import Network, Tensor, declared_shape
from quantkit.recipe import Preprocessing, Recipe
from quantkit.recipe.audio import Audio
from quantkit.recipe.registry import AUDIO_PRESETS, PRESETS
from quantkit.tasks.metadata import DETR_HEAD, ModelMetadata

GEOMETRY = ("resize", "pad_value", "interpolation")

log = logging.getLogger(__name__)


def describe_inputs(network: Network, recipe: Recipe) -> list[Input]:
    """Return each graph input with its type, shape and preprocessing options."""
    for name in recipe.inputs:
        _check_name("[inputs]", name, network)
    shapes, inputs = input_shapes(network, recipe), []
    for name, value in network.inputs.items():
        dtype = Tensor.of(value.type).dtype
        if dtype is None:
            raise QuantkitError(f"input {name!r} is not a tensor. Export the model with tensors.")
        shape, options = shapes.get(name, declared_shape(value)), recipe.preprocessing(name)
        if len(network.inputs) > 1 and len(options.layout or "") != len(shape or ()):
            # The general --layout applies only to inputs of the same rank.
            specific = recipe.inputs.get(name)
            options = options.model_copy(update={"layout": specific.layout if specific else None})
        model_input = _with_front_end(Input(name, dtype, shape, options), network, recipe)
        inputs.append(_with_preset(model_input))
        inputs[-1].check()
    normalized = [model_input for model_input in inputs if model_input.options.mean is not None]
    if normalized and not any(model_input.layout for model_input in normalized):
        raise QuantkitError(
            f"--mean and --std are for images, and {normalized[0]} has no clear colour axis. "
            "Give --input-shape or --layout, or leave them out."
        )
    return inputs


def input_shapes(network: Network, recipe: Recipe) -> dict[str, Shape]:
    """Return the shapes of --input-shape by input name, checked against the fixed axes."""
    shapes: dict[str, Shape] = {}
    for name, shape in recipe.input_shape.items():
        if not name and len(network.inputs) > 1:
            raise QuantkitError(
                f"--input-shape: the model has the inputs {list(network.inputs)}. "
                "Name the one that is meant, as in --input-shape NAME=1,3,640,640."
            )
        name = name or next(iter(network.inputs))
        _check_name("--input-shape", name, network)
        declared = declared_shape(network.inputs[name])
        if declared is not None and not fits(shape, declared):
            raise QuantkitError(
                f"--input-shape {shape_text(shape)} does not fit input {name!r}, which is "
                f"{shape_text(declared)}. Only dynamic axes (?) can be set; export the model again "
                "for another size."
            )
        shapes[name] = shape
    return shapes


def with_ultralytics_options(recipe: Recipe, metadata: ModelMetadata, network: Network) -> Recipe:
    """Add the input shape of a dynamic Ultralytics export, and how its images are fed."""
    if not metadata.task or len(network.inputs) != 1:
        return recipe
    [(name, value)] = network.inputs.items()
    options: dict[str, Any] = {}
    shape = input_shapes(network, recipe).get(name) or declared_shape(value) or ()
    if metadata.image_size and len(shape) == 4 and None in shape[2:]:
        shape = (shape[0] or 1, shape[1] or metadata.channels, *metadata.image_size)
        options["input_shape"] = {"": shape}
    given = recipe.preprocessing(name).given()
    if len(shape) == 4 and shape[1] == metadata.channels and not image_layouts(shape):
        options["layout"] = "nchw"
    if not given.keys() & {"preset", "preprocess"}:
        options |= _as_in_ultralytics(metadata, shape)
    return recipe.model_copy(update={k: v for k, v in options.items() if k not in given})


def with_page_order(recipe: Recipe, sample: Sample) -> Recipe:
    """State --color pages where the sample shows it, so that an export does not claim colours."""
    images = [part for part in sample.parts if part.is_image and part.model_input.layout]
    with located(sample.name):
        paged = [part for part in images if is_read_by_page(part.file, part.model_input)]
    if paged and len(sample.parts) == 1 and not recipe.inputs:
        return recipe.model_copy(update={"color": "pages"})
    for part in paged:
        recipe = recipe.with_input_options(part.model_input.name, {"color": "pages"})
    return recipe


def log_what_was_taken(
    given: Recipe, resolved: Recipe, metadata: ModelMetadata | None = None
) -> None:
    """Log the options that were added, and the task and names of `metadata` if they are used."""
    metadata = metadata or ModelMetadata()
    taken = [f"task {metadata.task}"] if metadata.task and not given.task else []
    if metadata.names and not given.names:
        taken.append(count_text(len(metadata.names), "class name"))
    taken += [
        f"--{hyphenated(key)} {_flag_value(value)}"
        for key, value in resolved.given().items()
        if key not in given.given()
    ]
    if taken:
        log.info("taken from Ultralytics' metadata: %s", ", ".join(taken))


def _with_front_end(model_input: Input, network: Network, recipe: Recipe) -> Input:
    """Replace --audio and its --preset by a complete description, if they are for this input."""
    options, name = model_input.options, model_input.name
    if not options.describes_audio:
        return model_input
    given = options.audio.given() if options.audio else {}
    audio = Audio(**AUDIO_PRESETS.get(options.preset or "", {}) | given)
    if audio.rate_input:
        _check_name("--audio rate-input", audio.rate_input, network)
    if len(network.inputs) == 1 and (options.mean or options.std or options.preset in PRESETS):
        raise QuantkitError(
            "--mean, --std and the presets for images do not go with --audio. Give --audio "
            "mean=A,std=B to normalize the features."
        )
    left_out = {"audio"} if options.preset in PRESETS else {"audio", "preset"}
    if options.preprocess or name not in _audio_inputs(network, recipe, audio):
        return replace(model_input, options=_without(options, left_out))
    plain = replace(model_input, options=_without(options, {"audio", "preset", "mean", "std"}))
    return with_audio(plain, audio, is_streaming=bool(recipe.feedback))


def _audio_inputs(network: Network, recipe: Recipe, audio: Audio) -> list[str]:
    """Return the inputs with a front end of their own, or else the first that takes samples."""
    own = [name for name, options in recipe.inputs.items() if options.describes_audio]
    others = [name for name in network.inputs if name not in (*recipe.feedback, audio.rate_input)]
    return own or others[:1]


def _without(options: Preprocessing, keys: Collection[str]) -> Preprocessing:
    return Preprocessing(**{k: v for k, v in options.given().items() if k not in keys})


def _with_preset(model_input: Input) -> Input:
    """Replace --preset by its options, of which one depends on the size of the input."""
    given = model_input.options.given()
    name = given.pop("preset", None)
    if not name:
        return model_input
    is_image = model_input.layout and len(model_input.layout) == len(model_input.shape or ())
    side = min(model_input.axis(letter) or 0 for letter in "hw") if is_image else None
    return replace(model_input, options=Preprocessing(**PRESETS[name].under(given, side)))


def _check_name(option: str, name: str, network: Network) -> None:
    if name not in network.inputs:
        hint = suggestion(name, network.inputs) or f" Its inputs are {list(network.inputs)}."
        raise QuantkitError(f"{option}: the model has no input {name!r}.{hint}")


def _as_in_ultralytics(metadata: ModelMetadata, shape: Shape) -> dict[str, Any]:
    """Return the options that feed an image as Ultralytics' `predict` does."""
    is_classifier = metadata.task == "classify"
    preset = PRESETS["yolo-cls" if is_classifier else "yolo"]
    options = {key: getattr(preset, key) for key in GEOMETRY}
    layout = next(iter(image_layouts(shape)), "nchw")
    sizes = dict(zip(layout, shape, strict=False))
    is_oblong = sizes.get("h") != sizes.get("w")
    if metadata.head == DETR_HEAD or metadata.task == "depth" or (is_classifier and is_oblong):
        options["resize"] = "stretch"
    if sizes.get("c") == 4:  # It reads with OpenCV, and makes RGB only of three channels.
        options["color"] = "bgr"
    return options


def _flag_value(value: Any) -> str:
    value = next(iter(value.values())) if isinstance(value, dict) else value
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
