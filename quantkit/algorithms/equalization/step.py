"""The step `equalize`: cross-layer equalization."""

from quantkit.algorithms.efforts import EQUALIZATION_SAMPLES
from quantkit.algorithms.equalization.channel_groups import find_channel_groups
from quantkit.algorithms.equalization.equalize import equalize
from quantkit.algorithms.selection import Selection
from quantkit.algorithms.trials import Trial, TrialNote


def try_equalization(selection: Selection) -> None:
    """Equalize the best model, check that it is equivalent, and offer it as a candidate."""
    old, context = selection.best.model, selection.context
    groups = find_channel_groups(old.network, old.plan, context.range_options.given)
    if groups.count == 1:
        selection.trials.append(Trial("equalize", note=TrialNote.NO_FREE_CHANNEL))
        return
    sensitivity = old.measure_sensitivity(context.fitting.first(EQUALIZATION_SAMPLES))
    network, factors = equalize(
        old.network, old.plan, groups, old.statistics, sensitivity, selection.all_statistics
    )
    selection.rewrites.append(
        rewrite := selection.equivalence.check("equalize", list(factors), network)
    )
    if not rewrite.kept:
        selection.trials.append(Trial("equalize", note=TrialNote.NOT_EQUIVALENT))
        return
    new = old.scaled(network, factors)
    selection.runner_up = old if selection.offer("equalize", new.quantized()) else new
