"""Text recognition with CTC, measured by line accuracy and by the character error rate (CER)."""

import logging
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy
from typing_extensions import Self

from quantkit.arrays import Array, Feed
from quantkit.data.columns import csv_fields
from quantkit.data.images import Placement
from quantkit.data.kinds import SUFFIXES
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.files.structured import read_yaml
from quantkit.files.text import TextFile, read_any_text, read_text
from quantkit.formatting import listed, shape_text
from quantkit.tasks.labels import NameIndex, by_position, read_texts
from quantkit.tasks.postprocessing import Postprocessing, ValueTable, positions_in
from quantkit.tasks.results import Answer
from quantkit.tasks.task import (
    Example,
    Task,
    UnsupportedOutputsError,
    batch_size,
    check_one_item,
    only_output,
)

log = logging.getLogger(__name__)


# Between tabs, quotes belong to the text, unless it holds what makes a spreadsheet add them.
QUOTED_BY_SPREADSHEET = re.compile(r'"(?=.*(?:,|"").*"$)(?:[^"]|"")*"')

METADATA_KEY = "character"  # RapidOCR stores the dictionary's lines under it.

EXPECTED_OUTPUTS = "one output of [batch, time, classes], in any order, or the ids of its ArgMax"
CLEAR_LEAD = 2  # how many times more often the blank must win than the class at the other end

BLANK = re.compile(r"[<\[]?(ctc[ _-]?)?(blank|blk)[>\]]?|<eps>|<pad>|\[pad\]", re.IGNORECASE)
SPACE = re.compile(r"[<\[]?space[>\]]?", re.IGNORECASE)
WORD = re.compile(r"#?\w{2,}:?")
NUMBERED = re.compile(r"(.+?)[ \t]+([0-9]{1,9})\s*")  # as in `<blk> 0`


class TextRecognition(Task):
    """A prediction has the classes that remain after CTC decoding, for each item of the batch."""

    name = "ctc"
    error_metrics = ("character error rate",)
    reads_names = True

    def __init__(self, example: Example) -> None:
        self._output, output = only_output(example.outputs, EXPECTED_OUTPUTS)
        self._batch, self._ignores_case = batch_size(example), False
        self._shape, dictionary = output.shape, _find_dictionary(example)
        counts = dictionary.class_counts if dictionary else ()
        if classes := example.class_counts.get(self._output):
            self._axes = Axes.of_ids(output, self._batch)
        else:
            self._axes = Axes.of_scores(output, self._batch, counts)
            classes = output.shape[self._axes.classes or 0]
        if dictionary and classes not in counts:
            raise _misfit(dictionary, classes, example)
        self._classes = classes
        blank = dictionary.blank_class(classes) if dictionary else None
        self._blank = self._find_blank(example) if blank is None else blank
        self._characters = dictionary.characters(classes, self._blank) if dictionary else []
        source = f", with the characters of {dictionary.source}" if dictionary else ""
        log.info("CTC decoding: class %d of %d is the blank%s.", self._blank, classes, source)

    def _find_blank(self, example: Example) -> int:
        outputs = (each[self._output] for each in (example.outputs, *example.more_outputs))
        paths = np.concatenate([self._axes.best_paths(output).ravel() for output in outputs])
        blank = find_blank(paths, self._classes)
        if blank is not None:
            return blank
        if METADATA_KEY in example.properties:
            return 0  # as in all models of PaddleOCR
        raise QuantkitError(
            "--task ctc: the samples do not show whether the blank is the first or the last class. "
            "Give the dictionary with --names, and write <blank> on its line."
        )

    @staticmethod
    def may_be_guessed(example: Example) -> bool:
        return METADATA_KEY in example.properties

    def postprocessing(self) -> Postprocessing:
        """A cell is a time step, and a class's name is its character."""
        kept = (self._axes.time, self._axes.classes)
        first_item = tuple(slice(None if axis in kept else 1) for axis in range(len(self._shape)))
        positions = np.moveaxis(positions_in(self._shape)[first_item], self._axes.time, 0)
        holds = "classes" if self._axes.classes is None else "scores"
        return Postprocessing.of_one(
            ValueTable.at(positions.reshape(len(positions), -1), holds=holds, output=self._output),
            self._shape,
            task=self.name,
            blank_class=self._blank,
            class_count=self._classes,
            class_names=self._characters,
        )

    def predict(self, outputs: Feed) -> list[Array]:
        paths = self._axes.best_paths(outputs[self._output])
        return [collapse(path, self._blank) for path in paths]

    def useless_prediction(self, prediction: list[Array]) -> list[Array]:
        """Read nothing. That is right on empty lines, which thus cannot show a loss."""
        return [line[:0] for line in prediction]

    def read_labels(self, path: Path | None, samples: Sequence[Sample]) -> Mapping[str, str] | None:
        texts = read_transcripts(path, samples)
        if not texts:
            return None
        if not self._characters:
            raise QuantkitError(
                f"{path or 'the list'}: its texts cannot be compared with the model's classes "
                "without the character dictionary. Give it with --names."
            )
        check_one_item(samples, self._batch)
        wanted, known = "".join(texts.values()), "".join(self._characters)
        self._ignores_case = _has_one_case(wanted) or _has_one_case(known)
        if self._ignores_case:
            owner = "the labels have" if _has_one_case(wanted) else "the dictionary has"
            log.info("Letter case is ignored, because %s only one case.", owner)
        if unknown := set(self._compared(wanted)) - set(self._compared(known)):
            log.warning(
                "The dictionary lacks %s of the labels, so lines with these count as wrong.",
                listed(map(chr, sorted(unknown))),
            )
        return texts

    def score_sample(
        self, prediction: list[Array], truth: list[Array] | str, placement: Placement | None
    ) -> Array:
        """Return the numbers of right lines, of lines, of edits and of true characters."""
        wanted = [self._compared(line) for line in ([truth] if isinstance(truth, str) else truth)]
        edits = [
            edit_distance(self._compared(line), true_line)
            for line, true_line in zip(prediction, wanted, strict=False)
        ]
        return np.array([edits.count(0), len(edits), sum(edits), sum(map(len, wanted))])

    def _compared(self, line: Array | str) -> list[int]:
        """Return the code points that count, or the classes if there is no dictionary."""
        if not isinstance(line, str):
            if not self._characters:
                return list(line)
            line = self._text(line)
        line = line.lower() if self._ignores_case else line
        # PaddleOCR's own evaluation leaves out spaces too.
        return [ord(char) for char in unicodedata.normalize("NFC", line) if not char.isspace()]

    def _text(self, line: Array) -> str:
        if not self._characters:
            return " ".join(map(str, line))
        return "".join(self._characters[index] for index in line)

    def metrics(self, sample_scores: Sequence[Array], repeats: Array) -> dict[str, Array]:
        right, lines, edits, characters = (repeats @ np.stack(sample_scores)).T
        return {
            "line accuracy": 100 * right / lines,
            "character error rate": 100 * edits / characters.clip(1),
        }

    def show(self, prediction: list[Array], placement: Placement | None) -> Answer:
        return Answer(text=f"“{self._text(prediction[0])}”")


@dataclass(frozen=True)
class Axes:
    """The axes of a CTC output. Any other axis has a length of 1, or is the batch."""

    time: int
    classes: int | None  # None if the output holds ids

    @classmethod
    def of_ids(cls, ids: Array, batch: int) -> Self:
        [time] = _long_axes(ids, batch, 1)
        return cls(time, None)

    @classmethod
    def of_scores(cls, scores: Array, batch: int, class_counts: Collection[int]) -> Self:
        """Find the classes by a Softmax, or else by the dictionary's `class_counts`."""
        axes = _long_axes(scores, batch, 2)
        found = [axis for axis in axes if _is_softmax(scores, axis)]
        found = found or [axis for axis in axes if scores.shape[axis] in class_counts]
        if not (found or class_counts) and scores.shape[axes[0]] > scores.shape[axes[1]]:
            raise QuantkitError(
                f"--task ctc: it is unclear which axis of the output {shape_text(scores.shape)} "
                "holds the classes. Give the dictionary with --names."
            )
        classes = (found or axes)[-1]
        return cls(next(axis for axis in axes if axis != classes), classes)

    def best_paths(self, output: Array) -> Array:
        """Return the best class at each time step, with one row for each item of the batch."""
        ids = output if self.classes is None else output.argmax(self.classes, keepdims=True)
        return np.moveaxis(ids, self.time, -1).reshape(-1, ids.shape[self.time]).astype(int)


@dataclass(frozen=True)
class Dictionary:
    """The entries in the order of the classes. The blank and a last space may be left out.

    In its file, every line is a character: none is a comment.
    """

    source: str
    entries: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        if path.suffix.lower() in (".yml", ".yaml", ".json"):
            return cls(str(path), _listed_entries(path))
        return cls.of_lines(str(path), [line.text for line in read_text(path).all_lines()])

    @classmethod
    def of_lines(cls, source: str, lines: list[str]) -> Self:
        while lines and not lines[-1]:
            lines = lines[:-1]
        numbered = [match for match in map(NUMBERED.fullmatch, lines) if match]
        if numbered and [int(match[2]) for match in numbered] == list(range(len(lines))):
            lines = [match[1] for match in numbered]
        elif len(lines) == 1:  # CRNN's repositories keep the alphabet on one line.
            lines = list(lines[0])
        entries = tuple(_entry(f"{source}:{n}", line) for n, line in enumerate(lines, 1))
        # A title would shift every class by one, and the count cannot show that.
        if [index for index, entry in enumerate(entries) if _is_word(entry)] == [0]:
            raise _no_character(f"{source}:1", entries[0])
        return cls(source, entries)

    @property
    def blank(self) -> int | None:
        """The index of the entry that is named as the blank."""
        return next((i for i, entry in enumerate(self.entries) if BLANK.fullmatch(entry)), None)

    @property
    def class_counts(self) -> range:
        """The numbers of classes that fit: as listed, with the blank, and with a space too."""
        return range(len(self.entries), len(self.entries) + (3 if self.blank is None else 2))

    def blank_class(self, classes: int) -> int | None:
        """Return the class of the blank, if the dictionary names it."""
        return classes - 1 if self.blank == len(self.entries) - 1 else self.blank

    def characters(self, classes: int, blank: int) -> list[str]:
        """Return the text of each class. That of the blank is empty."""
        characters = list(self.entries)
        if self.blank is not None or len(characters) == classes:
            del characters[blank if self.blank is None else self.blank]
        # An editor may have stripped a space. The count shows that only if it needs the line.
        if "" in characters and classes < self.class_counts[-1]:
            raise QuantkitError(
                f"{self.source}:{self.entries.index('') + 1}: is empty, and it is unclear whether "
                "it is a class. Remove the line, or write <space> or <blank> on it."
            )
        characters += " " * (classes - 1 - len(characters))
        return [*characters[:blank], "", *characters[blank:]]


def read_transcripts(path: Path | None, samples: Sequence[Sample]) -> dict[str, str] | None:
    """Return each sample's text by sample name, or None if there are no labels.

    Each line holds a file name and its text, or only a text, in the order of the list. A text may
    hold any character, so fewer are special than in other labels.
    """
    if path is None:
        return read_texts(None, samples)
    file = read_any_text(path)
    texts = _transcripts_in(file, samples)
    file.check_encoding(texts.values(), (sample.file for sample in samples))
    return texts


def edit_distance(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the Levenshtein distance: the fewest insertions, deletions and substitutions."""
    row = positions = np.arange(len(second) + 1)
    others = np.array(second)
    for index, item in enumerate(first, 1):
        row = np.concatenate([[index], np.minimum(row[1:] + 1, row[:-1] + (others != item))])
        row = np.minimum.accumulate(row - positions) + positions  # insertions
    return int(row[-1])


def find_blank(paths: Array, classes: int) -> int | None:
    """Return the first or the last class, if it clearly wins more time steps, as a blank does."""
    first, last = np.count_nonzero(paths == 0), np.count_nonzero(paths == classes - 1)
    if max(first, last) <= CLEAR_LEAD * min(first, last):
        return None
    return 0 if first > last else classes - 1


def collapse(path: Array, blank: int) -> Array:
    """Decode greedily: merge repeated classes, and then remove the blanks."""
    return np.asarray(path[(path != blank) & (np.diff(path, prepend=blank) != 0)])


def _find_dictionary(example: Example) -> Dictionary | None:
    if example.names:
        return Dictionary.read(example.names)
    if text := example.properties.get(METADATA_KEY):
        lines = text.replace("\r\n", "\n").split("\n")
        return Dictionary.of_lines("the model's metadata", lines)
    return None


def _misfit(dictionary: Dictionary, classes: int, example: Example) -> Exception:
    count = len(dictionary.entries)
    if not example.names:  # A task that was only guessed must not stop the run.
        return UnsupportedOutputsError(f"--names, or a class for each of {count} in the metadata")
    return QuantkitError(
        f"{dictionary.source}: has {count} characters, but the model has {classes} classes. Give "
        "the dictionary that it was trained with. Only the blank and a last space may be left out."
    )


def _has_one_case(text: str) -> bool:
    return text.isupper() or text.islower()


def _named_line(own_suffix: str) -> re.Pattern[str]:
    """Match a file and its text. The user's function may read files of any other kind."""
    suffix = "|".join(map(re.escape, sorted(filter(None, {*SUFFIXES, own_suffix}))))
    return re.compile(
        rf'(?P<quote>"?)(?P<file>[^\t"]+?(?:{suffix}))(?P=quote)'
        r" *(?P<separator>[\t,;]| |$)(?P<text>.*)",
        re.IGNORECASE,
    )


def _transcripts_in(file: TextFile, samples: Sequence[Sample]) -> dict[str, str]:
    lines = {number: text for number, text in file.all_lines() if text.strip()}
    pattern = _named_line(samples[0].file.suffix)
    matches = {number: pattern.fullmatch(text.lstrip(" ")) for number, text in lines.items()}
    named = {number: match for number, match in matches.items() if match}

    def transcript(number: int) -> str:
        with located(f"{file.path}:{number}"):
            return _transcript(named[number])

    # A transcript may mention a file too, but hardly the file of the first sample.
    index = NameIndex(file, {number: match["file"] for number, match in named.items()})
    if index.closest(samples[0]) or 2 * len(named) > len(lines):
        complaint = "texts for {sample.name}. Give it one line, with its file, a tab and its text."
        return index.one_for_each(samples, transcript, complaint)
    for number, text in lines.items():
        if samples[0].file.name in text:
            raise QuantkitError(
                f"{file.path}:{number}: names a sample, but not in its first column. Start each "
                "line with the file, and then give a tab and the text."
            )
    last_line, count = max(lines, default=0), samples[0].list_size
    if last_line != count:  # No line is skipped: it may be an empty text.
        raise QuantkitError(
            f"{file.path}: has {last_line} lines for {count} samples. Give each sample one line, "
            "best with its file, a tab and its text. A title or an empty line counts as a text."
        )
    return by_position(file.path, [line.text.strip() for line in file.all_lines()], samples)


def _transcript(match: re.Match[str]) -> str:
    """Return the text as it is written, unless the line is CSV, where quotes enclose a text."""
    text, separator = match["text"], match["separator"]
    if separator not in (",", ";") and not (match["quote"] and separator):
        text = text.split("\t")[0].strip()
        return text[1:-1].replace('""', '"') if QUOTED_BY_SPREADSHEET.fullmatch(text) else text
    first, *others = csv_fields(text, separator) or [""]
    if any(others):
        raise QuantkitError(
            f"it is unclear whether the {separator!r} in {text[:60]!r} belongs to the text. "
            "Put a tab between the file and its text, or put the text in quotes."
        )
    return first.strip()


def _long_axes(output: Array, batch: int, count: int) -> list[int]:
    """Return the `count` axes that are longer than 1 and are not the batch."""
    axes = [axis for axis, size in enumerate(output.shape) if size > 1]
    if len(axes) > count:
        axes = [axis for axis in axes if output.shape[axis] != batch or axis > 1]
    if len(axes) != count:
        unclear = batch > 1 and output.shape[:2] == (batch, batch)
        raise UnsupportedOutputsError(
            "a batch size that differs from the other axes" if unclear else EXPECTED_OUTPUTS
        )
    return axes


def _is_softmax(scores: Array, axis: int) -> bool:
    """Return whether the scores along this axis are probabilities, or their logarithms."""
    scores = scores.astype(float)
    are_logarithms = scores.min() < 0
    totals = np.exp(scipy.special.logsumexp(scores, axis)) if are_logarithms else scores.sum(axis)
    return bool(np.allclose(totals, 1, atol=0.01))


def _entry(location: str, line: str) -> str:
    entry = line.strip(" \t") or line[:1]
    if len(entry) > 2 and entry[0] == entry[-1] == '"':  # Spreadsheets quote commas and quotes.
        entry = entry[1:-1].replace('""', '"')
    if len(entry.split()) > 1:
        raise _no_character(location, entry)
    return " " if SPACE.fullmatch(entry) else entry


def _is_word(entry: str) -> bool:
    return bool(WORD.fullmatch(entry) and not BLANK.fullmatch(entry))


def _no_character(location: str, entry: str) -> QuantkitError:
    return QuantkitError(
        f"{location}: {entry[:40]!r} is not a character. Give one character on each line, "
        "without a title: # is a character too."
    )


def _listed_entries(path: Path) -> tuple[str, ...]:
    """Read a list, or the inference.yml that PaddleOCR 3 exports beside a model."""
    match read_yaml(path):
        case {"PostProcess": {"character_dict": list(entries)}} | list(entries):
            if all(isinstance(entry, str) for entry in entries):
                return tuple(entries)
    raise QuantkitError(
        f"{path}: is no list of characters, and has no PostProcess.character_dict. "
        "Give the dictionary, with one character on each line."
    )
