"""The program's samples: files or Python objects, which only the program itself reads."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import cloudpickle
import numpy as np

from quantkit.data.batches import plain_values
from quantkit.data.datasets import Dataset, Datasets, Subset
from quantkit.data.inputs import Input
from quantkit.data.kinds import ANY, USUAL
from quantkit.data.listing import read_entries, shuffled_indices
from quantkit.data.loaders import items_of
from quantkit.data.sample import DIGEST_LENGTH, InputSource, Sample
from quantkit.errors import SAMPLES, QuantkitError, located
from quantkit.files.paths import files_digest
from quantkit.loading.samples import TRAIN_SAMPLES, held_out_count
from quantkit.recipe import Preprocessing, Recipe
from quantkit.report.measure.samples import fingerprint
from quantkit.run.records.report import SampleCounts
from quantkit.tasks.labels import by_position, read_texts
from quantkit.tasks.text_recognition import read_transcripts

ANY_INPUT = Input("sample", np.dtype(object), None, Preprocessing())


@dataclass(frozen=True)
class Case:
    """One sample of the program."""

    sample: Sample  # its names, its place in the list, and the label that the list gives it
    value: Any  # what the program gets
    label: Any = None

    def digest(self) -> str:
        if isinstance(self.value, str | os.PathLike) and os.path.isfile(self.value):
            return files_digest([Path(self.value)])[:DIGEST_LENGTH]
        try:
            content = cloudpickle.dumps(self.value)
        except Exception:  # Such an object can only be told from others by its place.
            content = self.sample.name.encode()
        return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


@dataclass(frozen=True)
class CaseSplit:
    """The calibration samples and the report's, with what the report says about them."""

    calibration: Sequence[Case]
    report: Sequence[Case]
    digests: Sequence[str]  # of the report's
    counts: SampleCounts


def read_cases(datasets: Datasets, recipe: Recipe) -> CaseSplit:
    """Without an evaluation dataset, samples are held out as for a single model."""
    listed = _cases(datasets.calibration)
    source: Literal["held-out", "eval-dataset", "calibration"] = "eval-dataset"
    if datasets.evaluation is not None and not recipe.no_report:
        others = _labelled(_cases(datasets.evaluation), datasets, recipe)
        report, rest, available = _taken(others, recipe.max_eval_samples)[0], listed, len(others)
    else:
        listed = _labelled(listed, datasets, recipe)
        wanted = recipe.holdout or 0 if recipe.no_report else recipe.holdout
        report, rest = _taken(listed, held_out_count(wanted, len(listed), len(listed)))
        source, available = "held-out" if report else "calibration", 0
    calibration = _taken(rest, recipe.max_samples or TRAIN_SAMPLES)[0]
    report = report or calibration
    digests, seen = [case.digest() for case in report], {case.digest() for case in calibration}
    counts = SampleCounts(
        calibration=len(calibration),
        report=len(report),
        source=source,
        shared=sum(digest in seen for digest in digests),
        fingerprint=fingerprint(case.sample.short_name for case in report),
        content_fingerprint=fingerprint(digests),
        distinct=len(set(digests)),
        skipped=0,
        compared_by_content=True,
        calibration_available=len(rest) if len(rest) > len(calibration) else None,
        report_available=available if available > len(report) else None,
        subset=None,
    )
    return CaseSplit(calibration, report, digests, counts)


def _taken(cases: Sequence[Case], count: int | None) -> tuple[list[Case], list[Case]]:
    """Return the cases that the seeded shuffle picks, and the others, both in the list's order."""
    picked = set(shuffled_indices(len(cases))[:count])
    return (
        [case for index, case in enumerate(cases) if index in picked],
        [case for index, case in enumerate(cases) if index not in picked],
    )


def _cases(dataset: Dataset) -> list[Case]:
    assert not isinstance(dataset, Subset)
    found = _listed(dataset) if isinstance(dataset, Path) else _given(dataset)
    cases = list(islice(found, SAMPLES.maximum + 1))
    SAMPLES.check(len(cases), "the dataset")
    if not cases:
        raise QuantkitError("the dataset is empty. Give the samples of the program.")
    return [
        replace(case, sample=replace(case.sample, position=index, list_size=len(cases)))
        for index, case in enumerate(cases)
    ]


def _listed(path: Path) -> Iterator[Case]:
    for entry in read_entries(path, [ANY_INPUT.name], (*USUAL, *ANY)):
        if entry.error:
            raise QuantkitError(": ".join(filter(None, [entry.line, entry.error])))
        [file] = entry.files
        name = ": ".join(filter(None, [entry.line, str(file)]))
        sample = Sample(name, file.name, [_unread(str(file))], label=entry.label)
        sample = replace(sample, order_doubt=entry.order_doubt, label_doubt=entry.label_doubt)
        yield Case(sample, file)


def _given(dataset: Any) -> Iterator[Case]:
    for index, item in enumerate(items_of(dataset)):
        is_file = isinstance(item, str | os.PathLike) and os.path.isfile(item)
        name = f"item {index}"
        short_name = Path(item).name if is_file else name
        yield Case(Sample(name, short_name, [_unread(str(item) if is_file else name)]), item)


def _unread(location: str) -> InputSource:
    """With a function, a file is not taken for an image."""
    return InputSource(ANY_INPUT, location, function=Path)


def _labelled(cases: Sequence[Case], datasets: Datasets, recipe: Recipe) -> list[Case]:
    samples = [case.sample for case in cases]
    if recipe.no_labels or recipe.no_report:
        return list(cases)
    if datasets.labels is None:
        path = recipe.labels
        is_text = path and not (os.path.isdir(path) or path.suffix.lower() == ".npy")
        labels = (read_transcripts if is_text else read_texts)(path, samples) or {}
    elif len(datasets.labels) == len(cases):
        with located("labels="):
            values = list(map(plain_values, datasets.labels))
        labels = by_position(Path("labels="), values, samples)
    else:
        raise QuantkitError(
            f"labels= has {len(datasets.labels)} labels for {len(cases)} samples. Give one for "
            "each sample of eval_dataset, or of dataset if there is none."
        )
    return [replace(case, label=labels.get(case.sample.name)) for case in cases]
