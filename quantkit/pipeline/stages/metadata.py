"""Take the options that the user left out from the metadata of an Ultralytics export."""

import logging
from dataclasses import replace
from typing import Any

from quantkit.data.sample import Sample, with_resolved_defaults
from quantkit.graph.metadata import ModelMetadata
from quantkit.graph.network import Network
from quantkit.graph.shapes import declared_shape
from quantkit.recipe import Recipe
from quantkit.recipe.presets import PRESETS
from quantkit.utils.units import count_text

GEOMETRY, NORMALIZATION = ("resize", "pad_value", "interpolation"), ("mean", "std")

log = logging.getLogger(__name__)


def with_size_and_resize(recipe: Recipe, metadata: ModelMetadata, network: Network) -> Recipe:
    """Add the input shape of a dynamic export, and the way in which its images are resized."""
    if not metadata.task or len(network.inputs) != 1:
        return recipe
    options = _preset_options(recipe, metadata, network, GEOMETRY)
    shape = declared_shape(next(iter(network.inputs.values()))) or ()
    if metadata.image_size and not recipe.input_shape and len(shape) == 4 and None in shape[2:]:
        options["input_shape"] = {"": (shape[0] or 1, shape[1] or 3, *metadata.image_size)}
    return recipe.model_copy(update=options)


def with_normalization(
    recipe: Recipe, metadata: ModelMetadata, network: Network, sample: Sample
) -> Recipe:
    """Add the mean and std, but only for images: arrays are fed unchanged unless the user asks."""
    if not metadata.task or len(network.inputs) != 1 or not sample.parts[0].is_image:
        return recipe
    is_float = sample.parts[0].model_input.dtype.kind == "f"
    keys = NORMALIZATION if is_float else ()
    return recipe.model_copy(update=_preset_options(recipe, metadata, network, keys))


def without_assumptions(sample: Sample, metadata: ModelMetadata) -> Sample:
    """State the default mean and std if they are the metadata's, so that they get no warning."""
    if not metadata.task:
        return sample
    inputs = with_resolved_defaults([part.model_input for part in sample.parts], [sample])
    parts = zip(sample.parts, inputs, strict=True)
    return replace(sample, parts=[replace(part, model_input=each) for part, each in parts])


def log_what_was_taken(
    given: Recipe, resolved: Recipe, metadata: ModelMetadata | None = None
) -> None:
    """Log the options that were added, and the task and names of `metadata` if they are used."""
    metadata = metadata or ModelMetadata()
    taken = [f"task {metadata.task}"] if metadata.task and not given.task else []
    if metadata.names and not given.names:
        taken.append(count_text(len(metadata.names), "class name"))
    taken += [
        f"--{key.replace('_', '-')} {_flag_value(value)}"
        for key, value in resolved.given().items()
        if key not in given.given()
    ]
    if taken:
        log.info("taken from Ultralytics' metadata: %s", ", ".join(taken))


def _preset_options(
    recipe: Recipe, metadata: ModelMetadata, network: Network, keys: tuple[str, ...]
) -> dict[str, Any]:
    given = recipe.preprocessing(next(iter(network.inputs))).given()
    if given.keys() & {"preset", "preprocess"}:
        return {}
    options = dict(vars(PRESETS["yolo-cls" if metadata.task == "classify" else "yolo"]))
    if metadata.head == "RTDETRDecoder":
        options["resize"] = "stretch"
    return {key: options[key] for key in keys if key not in given}


def _flag_value(value: Any) -> str:
    value = next(iter(value.values())) if isinstance(value, dict) else value
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
