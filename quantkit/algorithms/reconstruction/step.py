"""The steps `refit` and `variants`: layer reconstruction."""

from dataclasses import replace

from quantkit.algorithms.candidates import Candidate
from quantkit.algorithms.fisher_ranges import FISHER_CLIP_PENALTY
from quantkit.algorithms.reconstruction.reconstruct import reconstruct
from quantkit.algorithms.selection import Selection

# Below this score, the comparison of two models is no better than chance.
UNRELIABLE_BELOW_DB = 6


def try_reconstruction(selection: Selection) -> None:
    """Offer the reconstruction of the best or the pending candidate."""
    start = selection.pending or selection.best
    is_choice_unsure = selection.score < UNRELIABLE_BELOW_DB and not start.model.factors
    if not selection.offer("refit", reconstructed(start)):
        selection.offer_pending()
    if is_choice_unsure:
        _offer_runner_up(selection, start.clip_penalty)


def try_variants(selection: Selection) -> None:
    """Reconstruct the runner-up float model, and the best one with the effort's other ranges."""
    context = selection.context
    if not (context.effort.other_clip_penalties and context.allows("refit")):
        return
    _offer_runner_up(selection, selection.best.clip_penalty)
    if context.range_options.observer == "auto" and context.allows("ranges"):
        for penalty in context.effort.other_clip_penalties:
            name = f"refit with {'narrower' if penalty < FISHER_CLIP_PENALTY else 'wider'} ranges"
            selection.offer(name, reconstructed(selection.best.model.quantized(penalty)))


def _offer_runner_up(selection: Selection, clip_penalty: float | None) -> None:
    if other := selection.runner_up:
        # The step names are stored in report.json, where "refit" means layer reconstruction.
        name = f"refit {'after' if other.factors else 'without'} equalizing"
        selection.offer(name, reconstructed(other.quantized(clip_penalty)))
        selection.runner_up = None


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
