"""Where the search stands: its best candidate so far, and the records of what it tried."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from typing_extensions import Self

from quantkit.graph.equivalence import EquivalenceCheck, Rewrite
from quantkit.methods.candidates import Candidate, FloatModel
from quantkit.methods.evaluation import Evaluator
from quantkit.methods.trials import RewritePrice, TradeOff, Trial, TrialNote

# A model that scores this is close to float, and gets no rewrite that changes its structure.
CLOSE_DB = 25


@dataclass(frozen=True)
class Rules:
    """What the search may do to the model."""

    skipped: Collection[str]  # steps that the user left out
    forbidden: Collection[str]  # rewrites that the target or --max-overhead 0 rules out
    frozen: Collection[str]  # tensors that no rewrite may touch
    max_overhead: float  # the percentage that rewrites may add to the estimated time on the chip
    equivalence: EquivalenceCheck  # which every rewritten graph must pass

    def allows(self, step: str) -> bool:
        return step not in self.skipped and step not in self.forbidden


@dataclass(frozen=True)
class History:
    """All records of a search, each kind in the order in which it was made."""

    trials: tuple[Trial, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()  # the results of the equivalence check
    prices: tuple[RewritePrice, ...] = ()

    def plus(self, *records: Trial | Rewrite | RewritePrice) -> Self:
        """A rewrite that failed its check is also a step that was not run."""
        trials, rewrites, prices = list(self.trials), list(self.rewrites), list(self.prices)
        for record in records:
            if isinstance(record, Trial):
                trials.append(record)
            elif isinstance(record, RewritePrice):
                prices.append(record)
            else:
                rewrites.append(record)
                if not record.kept:
                    trials.append(Trial(record.name, note=TrialNote.NOT_EQUIVALENT))
        return type(self)(tuple(trials), tuple(rewrites), tuple(prices))

    def with_rewrites_of(self, other: Self) -> Self:
        rewrites, prices = self.rewrites + other.rewrites, self.prices + other.prices
        return replace(self, rewrites=rewrites, prices=prices)

    def undone(self, step: str) -> Self:
        rewrites = (replace(r, kept=False) if r.name == step else r for r in self.rewrites)
        return replace(self, rewrites=tuple(rewrites))

    def all_dropped(self, note: TrialNote) -> Self:
        trials = (replace(t, kept=False, note=note) if t.kept else t for t in self.trials)
        rewrites = (replace(rewrite, kept=False) for rewrite in self.rewrites)
        return type(self)(tuple(trials), tuple(rewrites))


@dataclass(frozen=True)
class Standing:
    """The best candidate so far, and how it was found."""

    best: Candidate
    score: float
    original_time: float  # the estimated time on the chip before any rewrite
    # The graph that rewrites start from: it has those that were kept, but is not equalized.
    unequalized: FloatModel
    dropped: FloatModel | None = None  # the equalized model, if it scored lower than the other
    history: History = field(default_factory=History)

    @classmethod
    def of(cls, start: Candidate, evaluator: Evaluator) -> Self:
        score = evaluator.score(start.network, start.encodings)
        return cls(start, score, start.model.time_on_chip, start.model)

    @property
    def is_close(self) -> bool:
        return self.score >= CLOSE_DB

    def overhead(self, model: FloatModel) -> float:
        """Return the percentage by which the model's estimated time exceeds the original's."""
        return 100 * (model.time_on_chip / max(self.original_time, 1) - 1)

    def offered(self, step: str, candidate: Candidate, score: float, margin_db: float = 0) -> Self:
        """Take the candidate as the best, if it beats that by the margin."""
        is_kept = score > self.score + margin_db
        new = replace(self, best=candidate, score=score) if is_kept else self
        return new.noting(Trial(step, is_kept, self.score, score))

    def noting(self, *records: Trial | Rewrite | RewritePrice) -> Self:
        return replace(self, history=self.history.plus(*records))

    def left_out(self, step: str, rules: Rules) -> Self:
        """The report lists a step that the user skipped, but not one that was ruled out."""
        return self.noting(Trial(step, note=TrialNote.SKIPPED)) if step in rules.skipped else self

    def undone(self, step: str) -> Self:
        return replace(self, history=self.history.undone(step))


@dataclass(frozen=True)
class Outcome:
    """The result of the search."""

    best: Candidate
    history: History = field(default_factory=History)


@dataclass(frozen=True)
class Promotion:
    """The promoted tensors, the resulting candidate, and the trade-off curve if it was searched."""

    promoted: tuple[str, ...]
    candidate: Candidate
    trade_off: TradeOff | None = None
