"""Run each step that may recover accuracy, and keep its result only if it helps."""

from collections.abc import Collection
from dataclasses import replace

from quantkit.algorithms.candidates import Candidate, FloatModel
from quantkit.algorithms.evaluator import Evaluator
from quantkit.algorithms.trials import Trial, TrialNote
from quantkit.graph.equivalence import EquivalenceCheck, Rewrite
from quantkit.recipe.registry import STEPS, resolve_entry


class Selection:
    """The state of the search. Each step in `recipe/registry.py` offers candidates to it.

    `best` starts as the result of `--effort fast`, and is replaced only by a higher score.
    """

    def __init__(
        self, fast: Candidate, equivalence: EquivalenceCheck, skipped: Collection[str]
    ) -> None:
        self.context, self.equivalence, self.skipped = fast.model.context, equivalence, skipped
        self.all_statistics = fast.statistics  # of the fitting and the validation samples
        self.evaluator = Evaluator(fast.network, fast.plan, self.context.validation)
        self.best, self.score = fast, self.evaluator.score(fast.network, fast.encodings)
        # `best` with other ranges. Their benefit shows only after layer reconstruction.
        self.pending: Candidate | None = None
        # Of the equalized and the original model, the one that scored lower.
        self.runner_up: FloatModel | None = None
        self.trials: list[Trial] = []
        self.rewrites: list[Rewrite] = []

    def run(self) -> None:
        for name, entry in STEPS.items():
            if name in self.skipped:
                self.trials.append(Trial(name, note=TrialNote.SKIPPED))
            else:
                resolve_entry(entry)(self)
        self.offer_pending()
        if not self.best.model.factors:
            self.rewrites = [replace(rewrite, kept=False) for rewrite in self.rewrites]

    def offer(self, step: str, candidate: Candidate) -> bool:
        """Score the candidate, and keep it if it is better than `best`. Return whether it was."""
        score = self.evaluator.score(candidate.network, candidate.encodings)
        self.trials.append(Trial(step, kept := score > self.score, self.score, score))
        if kept:
            self.best, self.score, self.pending = candidate, score, None
        return kept

    def offer_pending(self) -> None:
        """Offer the pending candidate as it is, with its weights rounded to nearest."""
        if self.pending:
            self.offer("ranges with rounded weights", self.pending)
            self.pending = None
