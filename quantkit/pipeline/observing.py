"""Statistics that outlive a process: shards, and the checkpoints of a long pass."""

import hashlib
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from quantkit.arrays import digest
from quantkit.data.samples import Samples
from quantkit.errors import QuantkitError
from quantkit.importers import source_files
from quantkit.observe.derived import Derivation
from quantkit.observe.files import Observed, Origin, read_observed, write_observed
from quantkit.observe.runner import observe, observe_rest
from quantkit.observe.statistics import Statistics
from quantkit.pipeline.opening import model_path
from quantkit.pipeline.starting import Start
from quantkit.recipe import Preprocessing, Recipe
from quantkit.sums import merged
from quantkit.targets.planner import make_plan

log = logging.getLogger(__name__)


def origin_of(start: Start) -> Origin:
    model = hashlib.sha256()
    for path in source_files(model_path(start.recipe)):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: model)
    listed = sorted(start.samples.dataset, key=lambda sample: sample.position)
    stats = (part.file.stat() for sample in listed for part in sample.parts)
    feeding = [(i.name, i.shape, _feeding(i.options)) for i in start.inputs]
    return Origin(
        model=model.hexdigest(),
        preprocessing=_digest([feeding, sorted(start.recipe.feedback.items())]),
        listing=_digest([*(sample.short_name for sample in listed), digest(listed[0].load())]),
        stamps=_digest((stat.st_size, stat.st_mtime_ns) for stat in stats),
    )


def checkpoint_of(recipe: Recipe) -> Path:
    out = recipe.out.resolve()
    return out.with_name(f".{out.name}.checkpoint.npz")


def write_shard(start: Start, shard: str, out: Path) -> Observed:
    """`shard` is such as 3/8. A file at `out` that holds a part of this very job is continued."""
    if not (match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)) or not 0 < int(
        match[1]
    ) <= int(match[2]):
        raise QuantkitError(f"--shard {shard}: give one of 1/N to N/N, such as 3/8.")
    everything, network = start.samples.calibration, start.ready.network
    own = replace(everything, items=everything.items[int(match[1]) - 1 :: int(match[2])])
    names = Derivation(network, make_plan(network, start.target, start.wishes)).measured
    if out.exists():
        read_observed(out)  # Anything else is the user's, and must not be replaced.
    known = _resumed(out, origin_of(start), names, own)
    write_observed(out, done := observe_rest(network, names, own, known, out))
    return done


@dataclass
class Observer:
    """Gives the statistics of a calibration's samples, by the least work."""

    start: Start
    fitting: Samples

    def statistics(self, names: Sequence[str]) -> dict[str, Statistics]:
        """Of the fitting samples, and of all that --statistics holds."""
        network, files = self.start.ready.network, self._files
        stored = [
            n for n in names if files and all(n in f.statistics for f in files if f.positions)
        ]
        others = [name for name in names if name not in set(stored)]
        if not files:
            checkpoint = checkpoint_of(self.start.recipe)
            known = _resumed(checkpoint, self._origin, names, self.fitting)
            return dict(observe_rest(network, names, self.fitting, known, checkpoint).statistics)
        if others:
            log.warning("--statistics lacks %d tensors, which are observed here.", len(others))
        total = merged(
            [*(f.statistics for f in files), observe(network, stored, self.unseen(self.fitting))]
        )
        return {name: total[name] for name in stored if name in total} | observe(
            network, others, self.fitting
        )

    def unseen(self, samples: Samples) -> Samples:
        """Those that no file of --statistics holds."""
        return replace(samples, items=[s for s in samples.items if s.position[0] not in self._seen])

    @cached_property
    def _origin(self) -> Origin:
        return origin_of(self.start)

    @cached_property
    def _seen(self) -> set[int]:
        own = [file for file in self._files if file.origin.listing == self._origin.listing]
        if self._files and not own:  # They stand for the whole dataset.
            return {sample.position[0] for sample in self.start.samples.dataset}
        return {position for file in own for position in file.positions}

    @cached_property
    def _files(self) -> list[Observed]:
        files: list[Observed] = []
        samples = self.start.samples
        held = (
            {s.position[0] for s in samples.report.items} if samples.source == "held-out" else set()
        )
        for path in self.start.recipe.statistics:
            file = read_observed(path)
            for key in ("model", "preprocessing"):
                if getattr(file.origin, key) != getattr(self._origin, key):
                    raise QuantkitError(
                        f"{path}: was made with another {key}. Observe again, with these options."
                    )
            if any(
                f.origin.listing == file.origin.listing and f.positions & file.positions
                for f in files
            ):
                raise QuantkitError(
                    f"{path}: has samples that an earlier file has. Give each shard once."
                )
            if held and (file.origin.listing != self._origin.listing or held & file.positions):
                raise QuantkitError(
                    f"{path}: may hold samples that the report holds out. "
                    "Give --holdout 0 or --eval-dataset, or observe with this run's options."
                )
            files.append(file)
        return files


def _resumed(path: Path, origin: Origin, names: Sequence[str], samples: Samples) -> Observed:
    with suppress(QuantkitError):
        old, wanted = read_observed(path), {sample.position[0] for sample in samples.items}
        if old.origin == origin and list(old.statistics) == list(names) and old.positions <= wanted:
            log.warning(
                "Going on from %s, which has %d of %d samples.",
                path,
                len(old.positions),
                len(wanted),
            )
            return old
    return Observed(origin, frozenset(), {})


def _feeding(options: Preprocessing) -> dict[str, object]:
    """A function counts by its name, since its file lies elsewhere on another machine."""
    function = options.preprocess
    name = (
        function.rpartition(":")[2]
        if isinstance(function, str)
        else getattr(function, "__name__", None)
    )
    return dict(options) | {"preprocess": name, "pad_value": float(options.pad_value)}


def _digest(items: Iterable[object]) -> str:
    found = hashlib.sha256()
    for item in items:
        found.update(ascii(item).encode())
    return found.hexdigest()
