"""Statistics that are stored in files: shards, and the checkpoints of a long pass."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from quantkit.backends.importing import source_files
from quantkit.data.sample import Sample
from quantkit.data.samples import Samples
from quantkit.errors import QuantkitError
from quantkit.graph.queries import channel_axes
from quantkit.observers.collect import observe, observe_rest
from quantkit.observers.statistics import Statistics
from quantkit.observers.statistics_file import (
    Origin,
    StatisticsFile,
    read_statistics,
)
from quantkit.pipeline.stages.job import CalibrationJob
from quantkit.pipeline.stages.model import model_path
from quantkit.recipe import Preprocessing, Recipe
from quantkit.utils.arrays import digest
from quantkit.utils.hashing import files_digest
from quantkit.utils.sums import merged

log = logging.getLogger(__name__)


def origin_of(job: CalibrationJob) -> Origin:
    """Return the digests of the model, the preprocessing and the samples of a job."""
    listed = sorted(job.samples.dataset, key=lambda sample: sample.position)
    stats = (part.file.stat() for sample in listed for part in sample.parts)
    feeding = [(i.name, i.shape, _preprocessing_fields(i.options)) for i in job.inputs]
    return Origin(
        model=files_digest(source_files(model_path(job.recipe))),
        preprocessing=_digest([feeding, sorted(job.recipe.feedback.items())]),
        listing=listing_digest(listed),
        stamps=_digest((stat.st_size, stat.st_mtime_ns) for stat in stats),
    )


def listing_digest(listed: Sequence[Sample]) -> str:
    """Return a digest of a list: the names of its samples, and the values of the first."""
    return _digest([*(sample.short_name for sample in listed), digest(listed[0].load())])


def checkpoint_path(recipe: Recipe) -> Path:
    out = recipe.out.resolve()
    return out.with_name(f".{out.name}.checkpoint.npz")


@dataclass
class StatisticsSource:
    """Supplies a calibration's statistics, reusing shards or a checkpoint where they exist."""

    job: CalibrationJob
    fitting: Samples

    def statistics(self, names: Sequence[str]) -> dict[str, Statistics]:
        """Return the statistics of the fitting samples, merged with the --statistics files."""
        network, files = self.job.prepared_graph.network, self._files
        axes = channel_axes(network)

        def is_stored(name: str, file: StatisticsFile) -> bool:
            channels = (network.tensors[name].shape or ())[axes[name]] if name in axes else 1
            return name in file.statistics and channels in (None, len(file.statistics[name].lows))

        stored = [n for n in names if files and all(is_stored(n, f) for f in files if f.positions)]
        others = [name for name in names if name not in set(stored)]
        if not files:
            checkpoint = checkpoint_path(self.job.recipe)
            known = resume_or_start(checkpoint, self._origin, names, self.fitting)
            return dict(observe_rest(network, names, self.fitting, known, checkpoint).statistics)
        if others:
            log.warning("--statistics lacks %d tensors, which are observed here.", len(others))
        total = merged(
            [*(f.statistics for f in files), observe(network, stored, self.uncovered(self.fitting))]
        )
        return {name: total[name] for name in stored if name in total} | observe(
            network, others, self.fitting
        )

    def uncovered(self, samples: Samples) -> Samples:
        """Return the samples that no --statistics file covers."""
        return replace(
            samples,
            items=[s for s in samples.items if s.position[0] not in self._covered_positions],
        )

    @cached_property
    def _origin(self) -> Origin:
        return origin_of(self.job)

    @cached_property
    def _covered_positions(self) -> set[int]:
        same_list = [file for file in self._files if file.origin.listing == self._origin.listing]
        if self._files and not same_list:  # Files of other lists replace the whole dataset.
            return {sample.position[0] for sample in self.job.samples.dataset}
        return {position for file in same_list for position in file.positions}

    @cached_property
    def _files(self) -> list[StatisticsFile]:
        files: list[StatisticsFile] = []
        samples = self.job.samples
        held_out = (
            {s.position[0] for s in samples.report.items} if samples.source == "held-out" else set()
        )
        for path in self.job.recipe.statistics:
            file = read_statistics(path)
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
            if held_out and (
                file.origin.listing != self._origin.listing or held_out & file.positions
            ):
                raise QuantkitError(
                    f"{path}: may hold samples that the report holds out. "
                    "Give --holdout 0 or --eval-dataset, or observe with this run's options."
                )
            files.append(file)
        return files


def resume_or_start(
    path: Path, origin: Origin, names: Sequence[str], samples: Samples
) -> StatisticsFile:
    """Return the statistics at `path` if they are part of the same job, or else empty ones."""
    with suppress(QuantkitError):
        stored, wanted = read_statistics(path), {sample.position[0] for sample in samples.items}
        if (
            stored.origin == origin
            and list(stored.statistics) == list(names)
            and stored.positions <= wanted
        ):
            log.warning(
                "Resuming from %s, which has %d of %d samples.",
                path,
                len(stored.positions),
                len(wanted),
            )
            return stored
    return StatisticsFile(origin, frozenset(), {})


def _preprocessing_fields(options: Preprocessing) -> dict[str, object]:
    """Return the options as a dict, of which statistics files store a digest.

    Its keys and their order must therefore never change. A preset is already resolved.
    """
    return {key: value for key, value in options if key != "preset"} | {
        "preprocess": options.function_name,
        "pad_value": float(options.pad_value),
    }


def _digest(items: Iterable[object]) -> str:
    sha256 = hashlib.sha256()
    for item in items:
        sha256.update(ascii(item).encode())
    return sha256.hexdigest()
