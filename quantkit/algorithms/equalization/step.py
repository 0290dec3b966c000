"""The step `equalize`: cross-layer equalization."""

from quantkit.algorithms.candidates import FloatModel
from quantkit.algorithms.efforts import EQUALIZATION_SAMPLES
from quantkit.algorithms.equalization.channel_groups import find_channel_groups
from quantkit.algorithms.equalization.equalize import equalize
from quantkit.algorithms.selection import Selection
from quantkit.algorithms.trials import Trial, TrialNote


def try_equalization(selection: Selection) -> None:
    """Equalize the best model, check that it is equivalent, and offer it as a candidate."""
    old = selection.best.model
    if new := equalized(selection, old):
        selection.runner_up = old if selection.offer("equalize", new.quantized()) else new


def equalized(selection: Selection, model: FloatModel) -> FloatModel | None:
    """Return the equalized model. If there is none, record the reason in the selection."""
    context = model.context
    groups = find_channel_groups(model, context.range_options.given)
    if groups.count == 1:
        selection.trials.append(Trial("equalize", note=TrialNote.NO_FREE_CHANNEL))
        return None
    sensitivity = model.measure_sensitivity(context.fitting.first(EQUALIZATION_SAMPLES))
    network, factors = equalize(model, groups, sensitivity)
    if not selection.is_equivalent("equalize", list(factors), network):
        return None
    return model.scaled(network, factors)
