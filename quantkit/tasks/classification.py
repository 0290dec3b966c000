"""Classification, measured by top-1 and top-5 accuracy."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantkit.arrays import Array, Feed
from quantkit.data.images import Placement
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.tasks.classes import find_names, match_classes
from quantkit.tasks.labels import (
    UnclearListLabelsError,
    folder_names,
    read_folder_texts,
    read_texts,
    whole_number,
)
from quantkit.tasks.postprocessing import Postprocessing, ValueTable, positions_in
from quantkit.tasks.results import Answer
from quantkit.tasks.task import (
    ClassScore,
    Example,
    Task,
    UnsupportedOutputsError,
    batch_size,
    only_output,
)

EXPECTED_OUTPUTS = "one output of [batch, classes], or the class ids of its ArgMax"

SYNSET = re.compile(r"n\d{8}")  # an ImageNet folder, whose class is `n01440764 tench` in synset.txt


class Ranking(NamedTuple):
    """The five best classes of each row of one sample, best first, and their scores."""

    classes: Array
    scores: Array


class Hits(NamedTuple):
    """The true class of each row of one sample, and whether the model found it."""

    classes: Array
    top1: Array
    top5: Array


class Classification(Task):
    """Top-1 and top-5 accuracy of a model with one output of class scores, or of class ids."""

    name = "classification"

    def __init__(self, example: Example) -> None:
        self._output, scores = only_output(example.outputs, EXPECTED_OUTPUTS)
        self._shape = scores.shape
        sizes = scores.shape[1:] if scores.ndim > 1 else scores.shape
        long_sizes = [size for size in sizes if size > 1]
        self._has_ids = self._output in example.class_counts
        if self._has_ids:
            self.class_count = example.class_counts[self._output]
            if self.class_count < 2 or scores.size != batch_size(example):
                raise UnsupportedOutputsError(EXPECTED_OUTPUTS)
        elif len(long_sizes) == 1:
            self.class_count = long_sizes[0]
        else:
            raise UnsupportedOutputsError(EXPECTED_OUTPUTS)

    @staticmethod
    def may_be_guessed(example: Example) -> bool:
        # Without labels, a Softmax or an ArgMax, the output may be an embedding.
        return example.has_labels or example.ends_in_softmax or bool(example.class_counts)

    def _describe(self) -> Postprocessing:
        holds, width = ("classes", 1) if self._has_ids else ("scores", self.class_count)
        positions = positions_in(self._shape).reshape(-1, width)[:1]
        table = ValueTable.at(positions, holds=holds, output=self._output)
        return Postprocessing.of_one(table, self._shape)

    def predict(self, outputs: Feed) -> Ranking:
        """The lower index wins a tie."""
        if self._has_ids:
            ids = outputs[self._output].reshape(-1, 1).astype(int)
            return Ranking(ids, np.ones(ids.shape))
        scores = outputs[self._output].reshape(-1, self.class_count)
        best = np.argsort(-scores.astype(float), axis=1, kind="stable")[:, :5]
        return Ranking(best, np.take_along_axis(scores, best, axis=1))

    def as_truth(self, prediction: Ranking) -> Array:
        return prediction.classes[:, :1]

    def read_labels(self, path: Path | None, samples: Sequence[Sample]) -> Mapping[str, int] | None:
        return read_classes(path, samples, self.class_count, self.class_names)

    def given_label(self, value: object) -> int:
        """Take a class number of any type, or a one-hot row."""
        values = np.ravel(np.asarray(value))
        if values.dtype.kind in "biuf":
            if len(values) == 1 and values[0] in range(self.class_count):
                return int(values[0])
            if len(values) == self.class_count and np.count_nonzero(values) == values.sum() == 1:
                return int(values.argmax())
        raise QuantkitError(
            f"its label is not one of {self.class_count} classes. Give a number or a one-hot row."
        )

    def score_sample(
        self, prediction: Ranking, truth: Array | int, placement: Placement | None
    ) -> Hits:
        hits = (prediction.classes == truth) & np.isfinite(prediction.scores)
        return Hits(np.broadcast_to(np.ravel(truth), len(hits)), hits[:, 0], hits.any(axis=1))

    def metrics(self, sample_scores: Sequence[Hits], repeats: Array) -> dict[str, Array]:
        points = [
            {"top-1": 100 * hits.top1.mean(), "top-5": 100 * hits.top5.mean()}
            for hits in sample_scores
        ]
        values = super().metrics(points, repeats)
        if self.class_count <= 5 or self._has_ids:
            del values["top-5"]
        return values

    def by_class(self, sample_scores: Sequence[Hits]) -> dict[int, ClassScore]:
        classes = np.concatenate([hits.classes for hits in sample_scores])
        top1 = np.concatenate([hits.top1 for hits in sample_scores])
        counts, right = np.bincount(classes).tolist(), np.bincount(classes, top1).tolist()
        return {
            i: ClassScore(count, 100 * right[i] / count) for i, count in enumerate(counts) if count
        }

    def chance_value(self, metric: str) -> float:
        return 100 * (5 if metric == "top-5" else 1) / self.class_count

    def show(self, prediction: Ranking, placement: Placement | None) -> Answer:
        if self._has_ids:
            return Answer(text=self.class_name(prediction.classes[0, 0]))
        pairs = zip(prediction.classes[0, :3], prediction.scores[0], strict=False)
        return Answer.ranking((self.class_name(index), f"{score:.3g}") for index, score in pairs)

    def show_label(self, label: int, placement: Placement | None) -> Answer:
        return Answer(text=self.class_name(label))


def read_classes(
    path: Path | None, samples: Sequence[Sample], classes: int, names: Sequence[str] = ()
) -> dict[str, int] | None:
    """Return each sample's class number by sample name, or None if there are none.

    A label is a class number, or one of the model's class `names`.
    """
    if path and os.path.isdir(path):
        return read_folder_classes(path, samples, classes, names)
    texts = read_texts(path, samples) or {}
    numbers = {name: whole_number(text) for name, text in texts.items()}
    if names and None in numbers.values():
        numbers = dict(zip(texts, find_names(list(texts.values()), names), strict=True))
    if path is None and texts and all(number is None for number in numbers.values()):
        raise UnclearListLabelsError(
            f"The list's labels, such as {next(iter(texts.values()))!r}, are neither numbers nor "
            "names of the model's classes. Give --names with the model's classes in order."
        )
    for name, number in numbers.items():
        if number is None or not 0 <= number < classes:
            raise QuantkitError(
                f"{path or 'the list'}: {texts[name]!r}, the label of {name}, is not one of the "
                f"model's classes. Give numbers from 0 to {classes - 1}, or names as in --names."
            )
    return {name: number for name, number in numbers.items() if number is not None} or None


def read_folder_classes(
    folder: Path, samples: Sequence[Sample], classes: int, model_names: Sequence[str]
) -> dict[str, int]:
    """Return each sample's class number by sample name."""
    texts, names = read_folder_texts(folder, samples), folder_names(folder)
    class_of = dict(
        zip(names, _classes_of_folders(folder, names, classes, model_names), strict=True)
    )
    labels = {}
    for sample, name in texts.items():
        index = class_of[name]
        if index is None:
            raise QuantkitError(
                f"{folder}: the model has no class {name!r}. Remove or rename that folder."
            )
        labels[sample] = index
    return labels


def names_in_class_order(folder: Path, classes: int) -> list[str]:
    """Return the folders' names as those of the model's classes, or [] if they may not be."""
    names = folder_names(folder)
    return names if len(names) == classes and not _is_order_in_doubt(names) else []


def _classes_of_folders(
    folder: Path, names: Sequence[str], classes: int, model_names: Sequence[str]
) -> Sequence[int | None]:
    """Return the model's class for each of the folders' `names`."""
    if model_names:
        found = find_names(names, model_names)
        if all(map(SYNSET.fullmatch, names)) and None in found:
            found = find_names(names, [name.partition(" ")[0] for name in model_names])
        if None not in found or (any(i is not None for i in found) and len(names) > classes):
            return found
    if len(names) == classes and _is_order_in_doubt(names):
        raise QuantkitError(
            f"{folder}: its folders are numbers, which torchvision sorts as text (10 before 2), so "
            "it is unclear which class each is. Give --names with the folders' names in the order "
            "of the model's classes."
        )
    is_imagenet = len(names) == classes and all(map(SYNSET.fullmatch, names))  # always sorted
    if model_names and not is_imagenet:
        return match_classes(folder, names, model_names)
    if len(names) == classes:
        return range(classes)
    raise QuantkitError(
        f"{folder}: has {len(names)} folders, but the model has {classes} classes, so it is "
        "unclear which is which. Give --names with the model's classes in order, spelled as the "
        "folders are."
    )


def _is_order_in_doubt(names: Sequence[str]) -> bool:
    return all(map(str.isdecimal, names)) and list(names) != sorted(names, key=int)
