"""Ground truth for text recognition. A transcript may hold any character, so few are special."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from quantkit.data.fields import SUFFIXES
from quantkit.data.order import check_order_is_clear
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError, located
from quantkit.tasks.shared_labels import NameIndex, check_not_shared
from quantkit.tasks.text_labels import read_texts
from quantkit.utils.text_files import TextFile, read_any_text

_SUFFIX = "|".join(map(re.escape, sorted(SUFFIXES)))
NAMED = re.compile(
    rf'(?P<quote>"?)(?P<file>[^\t"]+?(?:{_SUFFIX}))(?P=quote)'
    r" *(?P<separator>[\t,;]| |$)(?P<text>.*)",
    re.IGNORECASE,
)
# Between tabs, quotes belong to the text, unless it holds what makes a spreadsheet add them.
QUOTED_BY_SPREADSHEET = re.compile(r'"(?=.*(?:,|"").*"$)(?:[^"]|"")*"')


def read_transcripts(path: Path | None, samples: Sequence[Sample]) -> dict[str, str] | None:
    """Return each sample's text by sample name, or None if there are no labels.

    Each line holds a file name and its text, or only a text, in the order of the list.
    """
    if path is None:
        return read_texts(None, samples)
    file = read_any_text(path)
    texts = _texts_of(file, samples)
    file.check_encoding(texts.values(), (sample.file for sample in samples))
    return texts


def _texts_of(file: TextFile, samples: Sequence[Sample]) -> dict[str, str]:
    lines = {number: line for number, line in file.all_lines() if line.strip()}
    named = {n: match for n, line in lines.items() if (match := NAMED.fullmatch(line.lstrip(" ")))}
    # A transcript may mention a file too, but hardly the file of the first sample.
    index = NameIndex((match["file"], number) for number, match in named.items())
    if index.closest(samples[0]) or 2 * len(named) > len(lines):
        return _by_file_name(file, named, index, samples)
    for number, line in lines.items():
        if samples[0].file.name in line:
            raise QuantkitError(
                f"{file.path}:{number}: names a sample, but not in its first column. Start each "
                "line with the file, and then give a tab and the text."
            )
    return _by_position(file, max(lines, default=0), samples)


def _by_file_name(
    file: TextFile,
    named: Mapping[int, re.Match[str]],
    index: NameIndex[int],
    samples: Sequence[Sample],
) -> dict[str, str]:
    texts, sources = {}, []
    for sample in samples:
        found = {}
        for source, number in index.closest(sample):
            with located(f"{file.path}:{number}"):
                found[_text(named[number])] = source
        if len(found) != 1:
            raise QuantkitError(
                f"{file.path}: has {len(found) or 'no'} texts for {sample.name}. Give it one line, "
                f"with its file, a tab and its text. {file.encoding_note}"
            )
        [(texts[sample.name], source)] = found.items()
        sources.append(source)
    check_not_shared(file.path, sources, samples)
    return texts


def _text(match: re.Match[str]) -> str:
    """Return the text as it is written, unless the line is CSV, where quotes enclose a text."""
    text, separator = match["text"], match["separator"]
    if separator not in (",", ";") and not (match["quote"] and separator):
        text = text.split("\t")[0].strip()
        return text[1:-1].replace('""', '"') if QUOTED_BY_SPREADSHEET.fullmatch(text) else text
    rows = csv.reader([text[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
    first, *others = next(rows) or [""]
    if any(others):
        raise QuantkitError(
            f"it is unclear whether the {separator!r} in {text[:60]!r} belongs to the text. "
            "Put a tab between the file and its text, or put the text in quotes."
        )
    return first.strip()


def _by_position(file: TextFile, last_line: int, samples: Sequence[Sample]) -> dict[str, str]:
    """Give each sample the line at its position. No line is skipped: it may be an empty text."""
    if last_line != (count := samples[0].position[1]):
        raise QuantkitError(
            f"{file.path}: has {last_line} lines for {count} samples. Give each sample one line, "
            "best with its file, a tab and its text. A title or an empty line counts as a text."
        )
    check_order_is_clear(file.path, samples)
    lines = file.all_lines()
    return {sample.name: lines[sample.position[0]][1].strip() for sample in samples}
