"""The step `ranges`: choose ranges again, with each value weighted by its Fisher sensitivity."""

from quantkit.algorithms.selection import Selection
from quantkit.algorithms.trials import Trial, TrialNote

# The sensitivity already shows that large values matter, so this is lower than the default.
FISHER_CLIP_PENALTY = 2.5


def try_fisher_ranges(selection: Selection) -> None:
    """Scored with float weights: before reconstruction, their noise would hide the difference."""
    if selection.context.range_options.observer != "auto":
        selection.trials.append(Trial("ranges", note=TrialNote.NEEDS_AUTO_OBSERVER))
        return
    candidate = selection.best.model.quantized(FISHER_CLIP_PENALTY)
    before, after = (
        selection.evaluator.score(each.network, each.encodings.of_activations())
        for each in (selection.best, candidate)
    )
    selection.trials.append(Trial("ranges", after > before, before, after, TrialNote.FLOAT_WEIGHTS))
    if after > before:
        selection.pending = candidate
