"""The step `refit`: layer reconstruction."""

from dataclasses import replace

from quantkit.algorithms.candidates import Candidate
from quantkit.algorithms.fisher_ranges import FISHER_CLIP_PENALTY
from quantkit.algorithms.reconstruction.reconstruct import reconstruct
from quantkit.algorithms.selection import Selection

# Below this score, the comparison of two models is no better than chance.
UNRELIABLE_BELOW_DB = 6


def try_reconstruction(selection: Selection) -> None:
    """Offer the reconstruction of the best or the pending candidate, then of its variants.

    The variants are the runner-up float model and the other clip penalties of the effort.
    """
    start = selection.pending or selection.best
    is_choice_unsure = selection.score < UNRELIABLE_BELOW_DB and not start.model.factors
    if not selection.offer("refit", reconstructed(start)):
        selection.offer_pending()
    penalties = selection.context.effort.other_clip_penalties
    if (other := selection.runner_up) and (is_choice_unsure or penalties):
        # The step names are stored in report.json, where "refit" means layer reconstruction.
        name = f"refit {'after' if other.factors else 'without'} equalizing"
        selection.offer(name, reconstructed(other.quantized(start.clip_penalty)))
    if selection.context.range_options.observer == "auto" and "ranges" not in selection.skipped:
        for penalty in penalties:
            name = f"refit with {'narrower' if penalty < FISHER_CLIP_PENALTY else 'wider'} ranges"
            selection.offer(name, reconstructed(selection.best.model.quantized(penalty)))


def reconstructed(start: Candidate) -> Candidate:
    """Return the candidate with all its layers reconstructed."""
    model, context = start.model, start.model.context
    encodings = reconstruct(
        model.network,
        model.plan,
        start.encodings,
        model.sensitivity,
        model.samples(context.effort.reconstruction_samples),
        context.effort.reconstruction,
        context.workspace,
    )
    return replace(start, encodings=encodings, is_reconstructed=True)
