"""Settle the mean and std of each image input: the user's, or the model's, or else a guess."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from quantkit.analysis.normalization import RAW, UNIT, Evidence, find_normalization
from quantkit.data.contradictions import check_only_pixels_are_normalized, check_preprocessing
from quantkit.data.images import load_image
from quantkit.data.samples import Samples
from quantkit.errors import located
from quantkit.graph.metadata import ModelMetadata
from quantkit.graph.network import Network
from quantkit.graph.shapes import declared_shape
from quantkit.pipeline.stages.model import describe_inputs
from quantkit.pipeline.stages.samples import DataSplit
from quantkit.recipe import Recipe

EXAMINED_IMAGES = 16

log = logging.getLogger(__name__)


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
        if len(network.inputs) == 1:
            recipe = recipe.model_copy(update=options)
        else:
            recipe = recipe.with_input_options(each.name, options)
        flags = " ".join(f"--{key} {_numbers(values)}" for key, values in options.items())
        sources.found.append(f"{flags} for {each.name!r}, taken from {evidence.source}")
        log.info("%s", sources.found[-1])
    if sources.found:
        split = split.fed_to(describe_inputs(network, recipe))
    return recipe, split, sources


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
