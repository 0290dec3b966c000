"""The step `unroll`: run recurrent layers in 8 bits, unless that loses too much."""

from itertools import takewhile

from quantkit.algorithms.recurrent.unroll import find_unrollable, unroll
from quantkit.algorithms.rewriting import observed, planned
from quantkit.algorithms.selection import Selection
from quantkit.recipe.registry import STEPS

# The gain of this step is fewer float layers, and it always costs accuracy. It is kept if the
# model still has this score, or if it loses no more than this.
GOOD_ENOUGH_DB, MOST_LOST_DB = 20, 3


def try_unrolling(selection: Selection) -> None:
    """Unroll, run the earlier steps on the result, and offer it."""
    old, before = selection.unequalized, selection.score
    if not (steps := find_unrollable(old.network, old.plan, old.context.frozen)):
        return
    unrolled = unroll(old.network, steps)
    if not selection.is_equivalent("unroll", [node.output for node in steps], unrolled.network):
        return
    model = observed(planned(old, unrolled))
    rival = Selection(model.quantized(), selection.evaluator)
    rival.run(takewhile(lambda name: name != "unroll", STEPS))
    margin = min(GOOD_ENOUGH_DB - before, -MOST_LOST_DB)
    if selection.offer("unroll", rival.best, margin):
        selection.unequalized, selection.runner_up = rival.unequalized, None
        selection.rewrites += rival.rewrites
        selection.prices += rival.prices
    else:
        selection.mark_undone("unroll")
