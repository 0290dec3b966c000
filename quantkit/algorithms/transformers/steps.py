"""The steps `residual`, `rotate` and `qkv`. Each does nothing where its pattern is absent."""

from quantkit.algorithms.rewriting import observed, planned
from quantkit.algorithms.rewritten import Rewritten
from quantkit.algorithms.selection import Selection
from quantkit.algorithms.transformers.qkv import find_fused_projections, split_projections
from quantkit.algorithms.transformers.residual_sums import residual_sums, with_float_sums
from quantkit.algorithms.transformers.rotation import rotate_streams
from quantkit.algorithms.trials import RewritePrice, Trial, TrialNote


def try_float_residuals(selection: Selection) -> None:
    model, context = selection.unequalized, selection.context
    sums = residual_sums(model.network, model.plan, context.frozen)
    if sums and "float" in context.target.usable_promotions and not selection.is_close:
        _offer(selection, "residual", with_float_sums(model.network, sums), len(sums))


def try_rotation(selection: Selection) -> None:
    model = selection.unequalized
    if not selection.is_close and (
        rotated := rotate_streams(model.network, model.plan, model.context.frozen)
    ):
        changed = sorted(rotated.stale & model.network.producer.keys())
        if selection.is_equivalent("rotate", changed, rotated.network):
            _offer(selection, "rotate", rotated, len(changed))


def try_qkv_split(selection: Selection) -> None:
    model = selection.unequalized
    if not selection.is_close and (
        fused := find_fused_projections(model.network, model.plan, model.context.frozen)
    ):
        split = split_projections(model.network, fused)
        if selection.is_equivalent("qkv", [each.layer.output for each in fused], split.network):
            _offer(selection, "qkv", split, len(fused))


def _offer(selection: Selection, step: str, rewritten: Rewritten, count: int) -> None:
    old, before = selection.unequalized, selection.score
    new = planned(old, rewritten)
    if selection.overhead(new) > selection.context.max_overhead:
        selection.trials.append(Trial(step, note=TrialNote.OVER_BUDGET))
    elif selection.offer(step, observed(new).quantized()):
        selection.unequalized = selection.best.model
        overhead = selection.overhead(new) - selection.overhead(old)
        selection.prices.append(RewritePrice(step, "", count, selection.score - before, overhead))
        return
    selection.mark_undone(step)
