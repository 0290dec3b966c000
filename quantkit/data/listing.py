"""Read a list or a folder of samples. docs/samples.md describes the list format."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.data.fields import (
    LONGEST_PREAMBLE,
    SUFFIXES,
    candidate_splits,
    could_be_path,
    find_label,
    headings,
    is_sample_name,
    unquoted,
)
from quantkit.data.paths import FileFinder
from quantkit.errors import QuantkitError, located
from quantkit.utils import capacity
from quantkit.utils.text_files import read_lines

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    """One entry of a list: a file for all inputs, a file for each input, or an error message."""

    files: tuple[Path, ...]
    line: str = ""  # such as dataset.txt:3
    label: str | None = None
    error: str = ""


def read_entries(source: Path, inputs: Sequence[str], any_suffix: bool = False) -> Iterator[Entry]:
    """Yield the entries of a list file, a folder, a glob pattern or a single sample file.

    With `any_suffix`, files of every type count as samples, because the user's function reads them.
    """
    suffixes, count = () if any_suffix else SUFFIXES, 0
    if source.is_file() and not is_sample_name(source.name):
        entries = _ListReader(FileFinder([source.parent, Path()], suffixes), inputs).read(source)
    else:
        with located(source):
            if (files := FileFinder([Path()], suffixes).files(str(source))) is None:
                raise QuantkitError("no such list or folder. Check the path.")
        entries = (Entry((file,)) for file in files)
    for count, entry in enumerate(entries, 1):
        capacity.SAMPLES.check(count, str(source))
        yield entry
    if not count:
        raise QuantkitError(f"{source}: holds no samples. Give images, or .npy or .npz arrays.")


class _ListReader:
    def __init__(self, finder: FileFinder, inputs: Sequence[str]) -> None:
        self._finder, self._inputs = finder, inputs
        self._columns: list[str] = []

    def read(self, source: Path) -> Iterator[Entry]:
        lines, has_begun = read_lines(source), False
        capacity.SAMPLES.check(len(lines), str(source))
        for index, (number, text) in enumerate(lines):
            location = f"{source}:{number}"
            may_be_preamble = not has_begun and index < LONGEST_PREAMBLE
            try:
                entries = self._entries(text, location)
                if not entries and not (may_be_preamble and self._is_preamble(text, location)):
                    raise QuantkitError(self._why_unreadable(text))
            except QuantkitError as error:
                entries = [Entry((), location, error=str(error))]
            has_begun |= bool(entries)
            yield from entries

    def _entries(self, text: str, location: str) -> list[Entry]:
        if (files := self._finder.files(unquoted(text))) is not None:
            if not files:
                raise QuantkitError(f"{text} holds no images or arrays. Check the path.")
            return [Entry((file,), location) for file in files]
        for fields in candidate_splits(text):
            if files_by_index := self._files_among(fields):
                label = find_label(fields, self._columns, files_by_index)
                return [Entry(tuple(files_by_index.values()), location, label or None)]
        return []

    def _files_among(self, fields: Sequence[str]) -> dict[int, Path] | None:
        """Return the line's files by field index, in the order of the model's inputs."""
        named = [i for i, field in enumerate(fields) if is_sample_name(field)]
        is_archive = len(named) == 1 and fields[named[0]].lower().endswith(".npz")
        count = 1 if is_archive else len(self._inputs)
        if len(fields) == len(self._columns) and set(self._inputs) <= set(self._columns):
            indices = [self._columns.index(name) for name in self._inputs]
        elif len(named) >= count:
            indices = named[:count]
        else:
            indices = [i for i, field in enumerate(fields) if field][:count]
        files = {i: file for i in indices if (file := self._finder.file(fields[i]))}
        if len(files) == count and set(named) - files.keys():
            raise QuantkitError(
                f"the line names more files than the model has inputs ({len(self._inputs)}). "
                "Put one sample on each line."
            )
        return files if len(files) == count else None

    def _is_preamble(self, text: str, location: str) -> bool:
        """Return whether a line before the samples is a header or a title.

        The name of a missing file never counts as one.
        """
        if re.fullmatch(r'"?sep=.?"?', text, re.IGNORECASE):
            return True
        if columns := headings(text, self._inputs):
            self._columns = columns
            return True
        if is_title := len(text.split()) > 1 and not could_be_path(text):
            log.warning("%s names no file, and was read as a title.", location)
        return is_title

    def _why_unreadable(self, text: str) -> str:
        names = [field for field in re.split(r"[\s,;\"]+", text) if is_sample_name(field)]
        missing = [name for name in names if not self._finder.file(name)]
        if len(names) != len(self._inputs) and names and not missing:
            return (
                f"the line names {len(names)} files, but the model has {len(self._inputs)} inputs. "
                "Give one file for each input."
            )
        return (
            f"no such file: {missing[0] if len(names) > 1 and missing else text[:300]}. "
            "Paths are relative to the list, or else to the current folder. Start a title with #."
        )
