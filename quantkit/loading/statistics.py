"""Statistics that are stored in files: shards, and the checkpoints of a long pass."""

import hashlib
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from quantkit.arrays import digest, merged
from quantkit.data.inputs import Input, source_digest
from quantkit.data.sample import Sample, with_resolved_defaults
from quantkit.engine.cache import Cache
from quantkit.engine.collect import observe, observe_rest
from quantkit.engine.samples import Samples
from quantkit.engine.statistics import Origin, Statistics, StatisticsFile, read_statistics
from quantkit.errors import QuantkitError, located
from quantkit.files.paths import files_digest
from quantkit.graph.channels import channel_axes
from quantkit.graph.network import Network
from quantkit.loading.model import UserModel
from quantkit.loading.model_files import source_files
from quantkit.loading.samples import DataSplit
from quantkit.recipe import Preprocessing, Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StatisticsSource:
    """The statistics that a calibration need not observe again: shards, or else a checkpoint."""

    origin: Origin
    checkpoint: Path
    files: Sequence[StatisticsFile]  # of --statistics
    covered: Collection[int]  # the positions of the run's samples that need no observing

    def statistics(
        self, network: Network, fitting: Samples, cache: Cache, names: Sequence[str]
    ) -> dict[str, Statistics]:
        """Return the statistics of these tensors on the fitting samples."""
        if self.files:  # The result depends on those files, so it is not cached.
            return self._merged(network, names, fitting)

        def observed() -> dict[str, Statistics]:
            known = resume_or_start(self.checkpoint, self.origin, names, fitting)
            return dict(observe_rest(network, names, fitting, known, self.checkpoint).statistics)

        return cache.get(("statistics", network, names, fitting), observed)

    def _merged(
        self, network: Network, names: Sequence[str], fitting: Samples
    ) -> dict[str, Statistics]:
        """Return the files' statistics, merged with those of the samples that they lack."""
        axes = channel_axes(network)

        def is_stored(name: str, file: StatisticsFile) -> bool:
            channels = (network.tensors[name].shape or ())[axes[name]] if name in axes else 1
            return name in file.statistics and channels in (None, len(file.statistics[name].lows))

        with_samples = [file for file in self.files if file.positions]
        stored = {name: None for name in names if all(is_stored(name, f) for f in with_samples)}
        lacking = [name for name in names if name not in stored]
        if lacking:
            log.warning("--statistics lacks %d tensors, which are observed here.", len(lacking))
        uncovered = [sample for sample in fitting.items if sample.position not in self.covered]
        of_uncovered = observe(network, list(stored), replace(fitting, items=uncovered))
        total = merged([*(file.statistics for file in self.files), of_uncovered])
        of_stored = {name: total[name] for name in stored if name in total}
        return of_stored | observe(network, lacking, fitting)


def statistics_source(recipe: Recipe, model: UserModel, samples: DataSplit) -> StatisticsSource:
    """Read --statistics, and refuse a file that was not made from this model and these samples."""
    origin = origin_of(model, recipe.feedback, samples.dataset, samples.calibration)
    held_out = set()
    if samples.source == "held-out":
        held_out = {sample.position for sample in samples.report.items}
    first = samples.dataset[0]
    stated = with_resolved_defaults(model.inputs, [first])
    unstated = [_without_default_normalization(each, first) for each in stated]
    spellings = {_feeding_digest(each, recipe.feedback) for each in (stated, unstated)}
    files: list[StatisticsFile] = []
    for path in recipe.statistics:
        file = read_statistics(path)
        with located(path):
            _check_belongs(file, origin, spellings, files)
            _check_is_current(file, origin, samples.calibration)
            _check_none_is_held_out(file, origin, held_out)
        files.append(file)
    out = recipe.out.resolve()
    checkpoint = out.with_name(f".{out.name}.checkpoint.npz")
    covered = _covered_positions(files, origin, samples) if files else set()
    return StatisticsSource(origin, checkpoint, files, covered)


def origin_of(
    model: UserModel, feedback: Mapping[str, str], dataset: Sequence[Sample], samples: Samples
) -> Origin:
    """Return the digests of a model, its preprocessing and its list, and of `samples` in it."""
    listed = sorted(dataset, key=lambda sample: sample.position)
    sources = [source_digest(i.options.preprocess) for i in model.inputs if i.options.preprocess]
    return Origin(
        model=files_digest(source_files(model.path)),
        preprocessing=_feeding_digest(model.inputs, feedback),
        listing=listing_digest(listed),
        paths=_digest(part.location for sample in listed for part in sample.parts),
        contents=_digest([*samples.digests, *samples.function_digests]),
        functions=_digest(sources) if all(sources) else None,
    )


def listing_digest(listed: Sequence[Sample]) -> str:
    """Return a digest of a list: the names of its samples, and the values of the first."""
    return _digest([*(sample.short_name for sample in listed), digest(listed[0].load())])


def resume_or_start(
    path: Path, origin: Origin, names: Sequence[str], samples: Samples
) -> StatisticsFile:
    """Return the statistics at `path` if they are part of the same job, or else empty ones."""
    with suppress(QuantkitError):
        stored, wanted = read_statistics(path), {sample.position for sample in samples.items}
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


def _check_belongs(
    file: StatisticsFile, origin: Origin, spellings: set[str], earlier: Sequence[StatisticsFile]
) -> None:
    """`spellings` are more digests of the same preprocessing."""
    fix = "Observe again, with these options."
    if file.origin.model != origin.model:
        raise QuantkitError(f"was made with another model. {fix}")
    if file.origin.preprocessing not in {origin.preprocessing, *spellings}:
        raise QuantkitError(f"was made with another preprocessing. {fix}")
    for other in earlier:
        if other.origin.listing == file.origin.listing and other.positions & file.positions:
            raise QuantkitError("has samples that an earlier file has. Give each shard once.")


def _check_none_is_held_out(file: StatisticsFile, origin: Origin, held_out: set[int]) -> None:
    if held_out and (file.origin.listing != origin.listing or held_out & file.positions):
        raise QuantkitError(
            "may hold samples that the report holds out. "
            "Give --holdout 0 or --eval-dataset, or observe with this run's options."
        )


def _check_is_current(file: StatisticsFile, origin: Origin, samples: Samples) -> None:
    """Refuse a file if a sample, or what --preprocess makes of it, has changed since."""
    if file.origin.contents and file.function_digests is None:  # They are added at the end.
        raise QuantkitError("is not finished. Run the same `quantkit observe` again.")
    is_same_list = file.origin.listing == origin.listing
    is_compared = is_same_list  # A listing holds the values of its first sample.
    known = zip(samples.items, samples.digests, samples.function_digests, strict=True)
    for sample, content, made in known:
        if file.digests is None:
            break
        is_there = content in file.digests
        if is_same_list and sample.position in file.positions and not is_there:
            raise QuantkitError(f"{sample.name} has changed since it was made. Observe again.")
        if is_there and file.function_digests:
            is_compared = True
            if made not in file.function_digests:
                raise QuantkitError(
                    f"--preprocess gave other values for {sample.name} when it was made. "
                    "Observe again, with a function that gives the same values at each call."
                )
    if file.origin.paths == origin.paths and not is_same_list:
        raise QuantkitError(
            "the samples have changed since it was made, or another version of quantkit read "
            "them in another way. Observe again."
        )
    has_same_source = origin.functions and file.origin.functions == origin.functions
    if any(samples.function_digests) and not (is_compared or has_same_source):
        raise QuantkitError(
            "may have been made with another version of the --preprocess function. Observe "
            "again, and give the function as file.py:function."
        )


def _covered_positions(
    files: Sequence[StatisticsFile], origin: Origin, split: DataSplit
) -> set[int]:
    same_list = [file for file in files if file.origin.listing == origin.listing]
    if same_list:
        return {position for file in same_list for position in file.positions}
    observed = {content for file in files for content in file.digests or ()}
    pairs = zip(split.calibration.items, split.calibration.digests, strict=True)
    shared = {sample.position for sample, content in pairs if content in observed}
    # Files of unrelated lists replace the dataset. A list that has grown keeps its new samples.
    return shared or {sample.position for sample in split.dataset}


def _without_default_normalization(model_input: Input, sample: Sample) -> Input:
    """Images are fed alike with --mean 0 --std 255, and without. Arrays are not."""
    gets_images = any(p.is_image and p.model_input.name == model_input.name for p in sample.parts)
    options = model_input.options.model_copy(update={"mean": None, "std": None})
    unstated = replace(model_input, options=options)
    is_default = dict(unstated.with_image_defaults().options) == dict(model_input.options)
    return unstated if gets_images and is_default else model_input


def _feeding_digest(inputs: Sequence[Input], feedback: Mapping[str, str]) -> str:
    feeding = [(each.name, each.shape, _preprocessing_fields(each.options)) for each in inputs]
    return _digest([feeding, sorted(feedback.items())])


def _preprocessing_fields(options: Preprocessing) -> dict[str, object]:
    """Return the options as a dict, of which statistics files store a digest.

    Its keys and their order must therefore never change. A preset is already resolved.
    """
    left_out = {"preset", *(key for key in ("white_level", "audio") if not getattr(options, key))}
    return {key: value for key, value in options if key not in left_out} | {
        "preprocess": options.function_name,
        "pad_value": float(options.pad_value),
    }


def _digest(items: Iterable[object]) -> str:
    sha256 = hashlib.sha256()
    for item in items:
        sha256.update(ascii(item).encode())
    return sha256.hexdigest()
