"""Search for a model that came with trained scales, and say which of them were kept."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from quantkit.methods.candidates import Candidate
from quantkit.methods.evaluation import Evaluator
from quantkit.methods.fitting import Fitter
from quantkit.methods.search import search
from quantkit.methods.standing import CLOSE_DB, Outcome, Rules
from quantkit.methods.trials import Trial, TrialNote
from quantkit.quant.trained import Quantizer, TrainedScales, held_encoding
from quantkit.quant.weights import Layer, weight_slices
from quantkit.recipe.registry import STRUCTURAL_STEPS

STEP = "recalibrate"
LEAST_GAIN_DB = 1  # for which all trained scales are given up


class Fate(Enum):
    """What became of a tensor's trained scale."""

    KEPT = auto()
    NONE_GIVEN = auto()
    NOT_ROUNDED = auto()  # The target fuses the tensor, or leaves it in float.
    NARROWED = auto()  # A weight keeps its scale, but not its lowest integer.
    PER_CHANNEL = auto()
    OTHER_TYPE = auto()
    PRESCRIBED = auto()
    SHARED = auto()
    RECALIBRATED = auto()


LOST = (Fate.PER_CHANNEL, Fate.OTHER_TYPE)  # The model was made for another kind of chip.


@dataclass(frozen=True)
class ScaleFate:
    tensor: str
    fate: Fate


def search_trained(start: Candidate, rules: Rules, fitter: Fitter, evaluator: Evaluator) -> Outcome:
    """Fit only what has no scale that the target holds.

    Equalization and rewrites change the trained scales of other tensors too. They are tried only
    if some are lost anyway, as a whole search of their own.
    """
    fates = {each.fate for each in scale_fates(start, start)}
    forbidden = [*rules.forbidden, *STRUCTURAL_STEPS, "equalize"]
    if len(start.model.kept_weights) == len(start.plan.layers):
        forbidden.append("refit")
    kept = Outcome(start)
    if not fates.isdisjoint((*LOST, Fate.SHARED, Fate.NONE_GIVEN)):
        kept = search(start, replace(rules, forbidden=forbidden), fitter, evaluator)
    if fates.isdisjoint(LOST):
        return kept
    if not rules.allows(STEP):
        return replace(kept, history=kept.history.plus(Trial(STEP, note=TrialNote.SKIPPED)))
    before = evaluator.score(kept.best.network, kept.best.encodings)
    if before >= CLOSE_DB:
        return kept
    options = replace(start.model.range_options, trained=TrainedScales())
    free = search(replace(start.model, range_options=options).quantized(), rules, fitter, evaluator)
    after = evaluator.score(free.best.network, free.best.encodings)
    best = free if after > before + LEAST_GAIN_DB else kept
    return replace(best, history=best.history.plus(Trial(STEP, best is free, before, after)))


def scale_fates(first: Candidate, final: Candidate) -> list[ScaleFate]:
    """Return the fate of each activation and weight. `first` has the graph before any rewrite."""
    held = (Fate.KEPT, Fate.NARROWED)
    weights = [_of_weight(first, layer) for layer in first.plan.layers]
    if not final.model.range_options.trained:
        fates = [*_of_activations(first), *weights]
        return [replace(x, fate=Fate.RECALIBRATED) if x.fate in held else x for x in fates]
    # The graph is the same, but mixed precision may have left some of it in float.
    in_float = {x.tensor for x in weights if x.fate in held} - final.encodings.constants.keys()
    weights = [replace(x, fate=Fate.NOT_ROUNDED) if x.tensor in in_float else x for x in weights]
    return [*_of_activations(final), *weights]


def _of_activations(candidate: Candidate) -> Iterator[ScaleFate]:
    trained, network = candidate.model.range_options.trained, candidate.network
    yield from (_of_quantizer(candidate, quantizer) for quantizer in trained.quantizers)
    given = {name for quantizer in trained.quantizers for name in quantizer.tensors}
    for group in candidate.plan.groups:
        names = group.tensors
        if names and given.isdisjoint(names) and not any(trained.of(network, n) for n in names):
            yield ScaleFate(names[0], Fate.NONE_GIVEN)


def _of_quantizer(candidate: Candidate, quantizer: Quantizer) -> ScaleFate:
    copies = (node for name in quantizer.tensors for node in candidate.network.readers[name])
    names = [*quantizer.tensors, *(node.output for node in copies if node.op == "Identity")]
    name = next((name for name in names if name in candidate.encodings.tensors), None)
    if name is None:
        return ScaleFate(names[0], Fate.NOT_ROUNDED)
    if quantizer.encoding is None:
        return ScaleFate(name, Fate.PER_CHANNEL)
    if candidate.encodings.tensors[name].scale == quantizer.encoding.scale:
        return ScaleFate(name, Fate.KEPT)
    spec = next(group.spec for group in candidate.plan.groups if name in group.tensors)
    if spec.fixed:
        return ScaleFate(name, Fate.PRESCRIBED)
    is_held = held_encoding(quantizer.encoding, spec)
    return ScaleFate(name, Fate.SHARED if is_held else Fate.OTHER_TYPE)


def _of_weight(candidate: Candidate, layer: Layer) -> ScaleFate:
    network, trained = candidate.network, candidate.model.range_options.trained
    if layer.weight in candidate.model.kept_weights:
        stored, given = candidate.encodings.constants[layer.weight], network.constants[layer.weight]
        is_exact = np.allclose(stored.values(), given, rtol=1e-4, atol=1e-4 * np.abs(given).max())
        return ScaleFate(layer.weight, Fate.KEPT if is_exact else Fate.NARROWED)
    if trained.levels_of(weight_slices(network, layer)):
        return ScaleFate(layer.weight, Fate.OTHER_TYPE)
    by_channel = trained.levels_of(weight_slices(network, layer, by_channel=True))
    return ScaleFate(layer.weight, Fate.PER_CHANNEL if by_channel else Fate.NONE_GIVEN)
