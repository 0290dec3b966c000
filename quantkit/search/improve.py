"""Try each step that may win accuracy back, and keep it only if it helps."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from quantkit.graph.proof import Rewrite, Witness
from quantkit.observe.statistics import Statistics
from quantkit.observe.weighing import weigh
from quantkit.refine.equalize import equalize
from quantkit.refine.wiring import find_wiring
from quantkit.search.candidates import Basis, Candidate
from quantkit.search.efforts import ROUGH_SAMPLES
from quantkit.search.judge import Judge

# Weighed values already say that large ones matter, so less caution is needed than without.
WEIGHED_CAUTION = 2.5
# Between models that score under this, the judge sees only luck.
RUINED_DB = 6


@dataclass(frozen=True)
class Trial:
    step: str
    kept: bool = False
    before_db: float | None = None
    after_db: float | None = None
    note: str = ""


class Search:
    """`best` starts as the result of `--effort fast`, and gives way only to a better score."""

    def __init__(self, basis: Basis, fast: Candidate, skipped: Collection[str]) -> None:
        self._basis = basis
        self._rival: Basis | None = None  # the equalized graph or the original, whichever lost
        self._setting, self._skipped = basis.setting, skipped
        self._judge = Judge(basis.network, self._setting.plan, self._setting.judging)
        self.best = self._current = fast
        self._score = self._judge.score(fast.network, fast.encodings)
        self.trials: list[Trial] = []
        self.rewrites: list[Rewrite] = []

    def run(self, everything: Mapping[str, Statistics], witness: Witness) -> None:
        """`everything` has the statistics of the fitting and the judging samples together."""
        if self._wants("equalize"):
            self._equalize(everything, witness)
        weighs = self._wants("ranges") and self._weigh_ranges()
        is_guess = self._score < RUINED_DB and not self._basis.factors
        refits = self._wants("refit")
        if not (refits and self._offer("refit", self._basis.refitted(self._current))) and weighs:
            self._offer("ranges with rounded weights", self._current)
        if refits and (is_guess or self._setting.effort.other_cautions):
            self._try_rival(weighs)
            self._try_cautions()
        if not self.best.factors:
            self.rewrites = [replace(rewrite, kept=False) for rewrite in self.rewrites]

    @property
    def best_basis(self) -> Basis:
        """The one from which `best` was made."""
        is_rival = self._rival is not None and self._rival.network is self.best.network
        return self._rival if self._rival and is_rival else self._basis

    def _wants(self, step: str) -> bool:
        if step in self._skipped:
            self.trials.append(Trial(step, note="skipped on request"))
        return step not in self._skipped

    def _offer(self, step: str, candidate: Candidate) -> bool:
        score = self._judge.score(candidate.network, candidate.encodings)
        self.trials.append(Trial(step, kept := score > self._score, self._score, score))
        if kept:
            self.best, self._score = candidate, score
        return kept

    def _equalize(self, everything: Mapping[str, Statistics], witness: Witness) -> None:
        old, setting = self._basis, self._setting
        wiring = find_wiring(old.network, setting.plan, setting.rules.given)
        if wiring.count == 1:
            self.trials.append(Trial("equalize", note="no channel can be scaled freely"))
            return
        plan, statistics = setting.plan, old.statistics
        rough = weigh(old.network, plan, statistics, setting.fitting.first(ROUGH_SAMPLES))
        network, factors = equalize(old.network, plan, wiring, statistics, rough, everything)
        self.rewrites.append(proof := witness.check("equalize", list(factors), network))
        if not proof.kept:
            self.trials.append(Trial("equalize", note=proof.note))
            return
        self._rival = old.scaled(network, factors)
        if self._offer("equalize", self._rival.ranged()):
            self._basis, self._rival, self._current = self._rival, old, self.best

    def _weigh_ranges(self) -> bool:
        """Judged with float weights, whose rounding would drown the difference until the refit."""
        if self._setting.rules.observer != "auto":
            self.trials.append(Trial("ranges", note="only for --observer auto"))
            return False
        candidate = self._basis.ranged(WEIGHED_CAUTION)
        before, after = (
            self._judge.score(each.network, each.encodings.of_activations())
            for each in (self._current, candidate)
        )
        self.trials.append(Trial("ranges", after > before, before, after, "weights in float"))
        if after > before:
            self._current = candidate
        return after > before

    def _try_rival(self, weighs: bool) -> None:
        if rival := self._rival:
            name = f"refit {'after' if rival.factors else 'without'} equalizing"
            if self._offer(name, rival.refitted(rival.ranged(WEIGHED_CAUTION if weighs else None))):
                self._basis = rival

    def _try_cautions(self) -> None:
        if self._setting.rules.observer == "auto" and "ranges" not in self._skipped:
            for caution in self._setting.effort.other_cautions:
                name = f"refit with {'narrower' if caution < WEIGHED_CAUTION else 'wider'} ranges"
                self._offer(name, self._basis.refitted(self._basis.ranged(caution)))
