"""The checks that the exporters share: a runtime's outputs are judged as the gate judges a run.

A different order of summation changes a few quantized values, and the later layers spread that
change. So a runtime need not equal the reference, but must be about as close to float.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from quantkit.arrays import Array, Difference, Feed, detached, merged
from quantkit.backends.chip_model import ChipModel
from quantkit.engine.losses import ChannelSlice, NamedPart, TensorLoss
from quantkit.engine.matching import OutputMatcher
from quantkit.files.structured import or_lowest
from quantkit.formatting import listed
from quantkit.graph.cut import joined
from quantkit.graph.network import Network
from quantkit.graph.operators.table import Kind
from quantkit.graph.queries import kind_of
from quantkit.graph.session import Session
from quantkit.graph.shapes import trace
from quantkit.run.records.common import Check
from quantkit.tasks.detection.boxes import OBJECT_SCORE
from quantkit.tasks.task import Task

TOLERANCE_DB = 3
ONE_SAMPLE_DB = 6  # The error of one sample varies more. For n, this is divided by sqrt(n).
ENOUGH_DB = 40  # No runtime has to be closer to float than this.
# The energies of two errors that each consist of n values differ by up to CHANCE_DB / sqrt(n) by
# chance. That is about the 99.9% quantile of the F distribution.
CHANCE_DB = 30
NOISY_DB = 20  # Under this, the scores of the background are mostly rounding error.


@dataclass(frozen=True)
class PartAgreement:
    """The SQNR against float of one output, or of one part of it, and the least that passes."""

    output: str
    place: str
    sqnr_db: float
    reference_db: float
    tolerance_db: float

    @property
    def margin_db(self) -> float:
        if self.sqnr_db == self.reference_db:  # Both may be minus infinity.
            return self.tolerance_db
        return self.sqnr_db - min(self.reference_db, ENOUGH_DB) + self.tolerance_db

    def as_check(self, name: str, reference: str) -> Check:
        figure = f"{self.sqnr_db:.1f} dB" if np.isfinite(self.sqnr_db) else "not a number"
        cap = f" ({ENOUGH_DB} at most)" if self.reference_db > ENOUGH_DB else ""
        return Check(
            name=name,
            passed=self.margin_db >= 0,
            found=f"{figure} in {self.place}",
            limit=f"{reference} {self.reference_db:.1f} dB{cap}, minus {self.tolerance_db:.2g}",
        )


@dataclass(frozen=True)
class Agreement:
    """The outputs of the float model and of a correct quantized one, for a few samples."""

    floats: Sequence[Feed]
    reference: Sequence[Feed]
    matcher: OutputMatcher = field(default_factory=OutputMatcher)
    tolerance_db: float = TOLERANCE_DB

    def worst_parts(self, actual: Sequence[Feed]) -> list[PartAgreement]:
        """Return the part of each output that is nearest to its limit, or furthest under it."""
        pairs = zip(self._losses(self.reference), self._losses(actual), strict=True)
        return [min(self._parts(*pair, actual), key=lambda part: part.margin_db) for pair in pairs]

    def _losses(self, outputs: Sequence[Feed]) -> list[TensorLoss]:
        pairs = zip(self.floats, outputs, strict=True)
        totals = merged(self.matcher.sums(a, b) for a, b in pairs)
        return [sums.loss(name) for name, sums in totals.items()]

    def _parts(
        self, reference: TensorLoss, loss: TensorLoss, actual: Sequence[Feed]
    ) -> Iterator[PartAgreement]:
        """Yield the whole output, and then each of its parts."""
        name = loss.name
        figures = {str(part): part.sqnr_db for part in loss.slices}
        for part in (None, *reference.slices):
            reference_db = or_lowest((part or reference).sqnr_db)
            found_db = or_lowest(figures.get(str(part), loss.sqnr_db))
            wanted_db = min(reference_db, ENOUGH_DB)
            widest = max(wanted_db / 2, TOLERANCE_DB)  # Half must remain, so a collapse fails.
            if part and reference_db <= 0:  # It has nothing left to lose, so only chance limits it.
                widest = np.inf
            tolerance = min(self.tolerance_db, widest)
            if -np.inf < found_db < wanted_db - tolerance and not loss.id_count:
                floats, correct = self._values(name, part, self.reference)
                _, found = self._values(name, part, actual)
                if _see_nothing(floats, found) and reference_db < NOISY_DB:
                    tolerance += wanted_db - found_db
                else:
                    tolerance = np.clip(_chance_db(correct - floats), tolerance, widest)
            place = repr(name) + (f", {part}" if part else "")
            yield PartAgreement(name, place, found_db, reference_db, tolerance)

    def _values(self, name: str, part: ChannelSlice | None, outputs: Sequence[Feed]) -> Array:
        """Return [2, values]: the part's values in float and in `outputs`, over all samples."""
        task = self.matcher.task
        channels = (part.channels or range(part.first, part.last + 1)) if part else ()
        only_at_objects = False
        if task and isinstance(part, NamedPart):
            known = {(each.output, each.name): each for each in task.output_parts()}
            channels = list(known[name, part.name].channels)
            only_at_objects = known[name, part.name].only_at_objects
        columns = []
        for floats, others in zip(self.floats, outputs, strict=True):
            pair = self.matcher.matched(floats, others)
            both = np.stack([each[name] for each in pair], dtype=float)
            if task and only_at_objects:
                both *= task.object_cells(pair[0]).get(name, 1)
            if part:
                both = both.take(channels, part.axis + 1)
            columns.append(both.reshape(2, -1))
        return np.asarray(np.nan_to_num(np.hstack(columns), posinf=0, neginf=0))


@dataclass(frozen=True)
class Reference:
    """A few samples, and what the chip's part of a model gives for them."""

    feeds: Sequence[Feed]
    float_outputs: Sequence[Feed]
    simulated_outputs: Sequence[Feed]
    decode: Network | None
    matcher: OutputMatcher  # of the outputs after the decode

    @classmethod
    def of(cls, model: ChipModel, feeds: Sequence[Feed], task: Task | None) -> Self:
        """`task` names the parts of the outputs."""
        whole = joined(model.network, model.decode) if model.decode else model.network
        return cls(
            feeds,
            float_outputs=outputs_of(model.network, feeds),
            simulated_outputs=outputs_of(model.quantized, feeds),
            decode=model.decode,
            matcher=OutputMatcher.of(trace(whole, {}), feeds, task),
        )

    def first(self) -> Self:
        return replace(
            self,
            feeds=self.feeds[:1],
            float_outputs=self.float_outputs[:1],
            simulated_outputs=self.simulated_outputs[:1],
        )

    def last(self, count: int) -> Self:
        """Keep only so many samples, for a slow runtime. The first may have flat areas."""
        return replace(
            self,
            feeds=self.feeds[-count:],
            float_outputs=self.float_outputs[-count:],
            simulated_outputs=self.simulated_outputs[-count:],
        )

    def check_accuracy(self, vendor_outputs: Sequence[Feed], runtime: str) -> Check:
        """Check that a runtime's outputs are about as close to float as our simulator's."""
        tolerance = max(TOLERANCE_DB, ONE_SAMPLE_DB / len(self.feeds) ** 0.5)
        agreement = self.agreement(self.simulated_outputs, tolerance)
        parts = agreement.worst_parts(self.decoded(vendor_outputs))
        worst = min(parts, key=lambda part: part.margin_db)
        return worst.as_check(f"SQNR against float, in {runtime}", "our simulator's")

    def agreement(self, correct: Sequence[Feed], tolerance_db: float) -> Agreement:
        """Return what judges the outputs after the decode, given correct outputs of the chip."""
        floats = self.decoded(self.float_outputs)
        return Agreement(floats, self.decoded(correct), self.matcher, tolerance_db)

    def decoded(self, outputs: Sequence[Feed]) -> Sequence[Feed]:
        """Run the decode, if there is one, on the chip's outputs for each feed."""
        if not self.decode:
            return outputs
        pairs = zip(self.feeds, outputs, strict=True)
        return outputs_of(self.decode, [feed | each for feed, each in pairs])


class RuntimeLayer(NamedTuple):
    """A layer as a vendor's runtime has compiled it."""

    name: str
    is_integer: bool


def outputs_of(network: Network, feeds: Sequence[Feed]) -> list[Feed]:
    session = Session(network, optimize=False)
    return [detached(session.run(feed)) for feed in feeds]


def check_none(name: str, faulty: Sequence[str]) -> Check:
    return Check(name=name, passed=not faulty, found=counted(faulty), limit="0")


def counted(names: Sequence[str]) -> str:
    return f"{len(names)} ({listed(names)})" if names else "0"


def check_integer_layers(model: ChipModel, compiled: Sequence[RuntimeLayer]) -> Check:
    """Check that a runtime, which falls back to float without a word, did not do so."""
    planned = sum(kind_of(node) is Kind.LAYER for node in model.float_nodes)
    in_float = [layer.name for layer in compiled if not layer.is_integer]
    names = f" ({listed(in_float)})" if in_float else ""
    return Check(
        name="layers that run in float",
        passed=len(in_float) <= planned and bool(compiled or not model.layers),
        found=f"{len(in_float)} of {len(compiled)}{names}",
        limit=f"the run's own {planned}",
    )


def worst_db(expected: Sequence[Feed], actual: Sequence[Feed], ids: Collection[str] = ()) -> float:
    """Return the lowest SQNR among the outputs, each measured over all samples."""
    figures = []
    for name in expected[0]:
        between = Difference.between_ids if name in ids else Difference.between
        differences = (between(a[name], b[name]) for a, b in zip(expected, actual, strict=True))
        figures.append(sum(differences, Difference()).sqnr_db)
    return float(np.nan_to_num(figures, nan=-np.inf).min())


def _chance_db(errors: Array) -> float:
    """Return by how much another error of this kind may be larger, if few values make it up."""
    squares = np.square(errors)
    return float(CHANCE_DB * np.linalg.norm(squares) / squares.sum()) if squares.any() else 0


def _see_nothing(*scores: Array) -> bool:
    return all(each.min() >= 0 and each.max() < OBJECT_SCORE for each in scores)
