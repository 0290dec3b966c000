"""The character dictionary of a CTC model. Every line is a character: none is a comment."""

import re
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Self

from quantkit.errors import QuantkitError
from quantkit.utils.text_files import read_text, read_yaml

BLANK = re.compile(r"[<\[]?(ctc[ _-]?)?(blank|blk)[>\]]?|<eps>|<pad>|\[pad\]", re.IGNORECASE)
SPACE = re.compile(r"[<\[]?space[>\]]?", re.IGNORECASE)
WORD = re.compile(r"#?\w{2,}:?")
NUMBERED = re.compile(r"(.+?)[ \t]+([0-9]{1,9})\s*")  # as in `<blk> 0`


@dataclass(frozen=True)
class Dictionary:
    """The entries in the order of the classes. The blank and a last space may be left out."""

    source: str
    entries: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        if path.suffix.lower() in (".yml", ".yaml", ".json"):
            return cls(str(path), _listed_entries(path))
        return cls.of_lines(str(path), [text for _, text in read_text(path).all_lines()])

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
        words = [
            i
            for i, entry in enumerate(entries)
            if WORD.fullmatch(entry) and not BLANK.fullmatch(entry)
        ]
        if words == [0]:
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


def _entry(location: str, line: str) -> str:
    entry = line.strip(" \t") or line[:1]
    if len(entry) > 2 and entry[0] == entry[-1] == '"':  # Spreadsheets quote commas and quotes.
        entry = entry[1:-1].replace('""', '"')
    if len(entry.split()) > 1:
        raise _no_character(location, entry)
    return " " if SPACE.fullmatch(entry) else entry


def _no_character(location: str, entry: str) -> QuantkitError:
    return QuantkitError(
        f"{location}: {entry[:40]!r} is not a character. Give one character on each line, "
        "without a title: # is a character too."
    )


def _listed_entries(path: Path) -> tuple[str, ...]:
    """Read a list, or the inference.yml that PaddleOCR 3 exports beside a model."""
    match read_yaml(path):
        case {"PostProcess": {"character_dict": list(entries)}} | list(entries) if all(
            isinstance(entry, str) for entry in entries
        ):
            return tuple(entries)
    raise QuantkitError(
        f"{path}: is no list of characters, and has no PostProcess.character_dict. "
        "Give the dictionary, with one character on each line."
    )
