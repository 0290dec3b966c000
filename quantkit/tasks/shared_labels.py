"""Find a sample's label by its file's name, and refuse a label that fits two samples."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Generic, TypeVar

from quantkit.data.paths import plain
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.utils.paths import real_path

Label = TypeVar("Label")


class NameIndex(Generic[Label]):
    """Labels under the paths that a labels file gives for them, in any letter case."""

    def __init__(self, labels: Iterable[tuple[str, Label]]) -> None:
        # Each label is filed under every ending of its path: c.png, b/c.png and a/b/c.png.
        self._by_ending: dict[tuple[str, ...], list[tuple[str, Label]]] = {}
        for path, label in labels:
            parts = PureWindowsPath(plain(path)).parts
            for start in range(len(parts)):
                self._by_ending.setdefault(parts[start:], []).append((path, label))

    def closest(self, sample: Sample) -> list[tuple[str, Label]]:
        """Return the paths that have the longest ending in common with the sample's."""
        parts = Path(plain(str(sample.file.absolute()))).parts
        endings = (parts[start:] for start in range(len(parts)))
        ending = next((ending for ending in endings if ending in self._by_ending), ())
        found = self._by_ending.get(ending, [])
        if len(found) > 1:  # A path that fits as a whole is better, and so is the same letter case.
            found = [f for f in found if len(PureWindowsPath(f[0]).parts) == len(ending)] or found
            found = [f for f in found if PureWindowsPath(f[0]).name == sample.file.name] or found
        return found


def check_not_shared(labels: Path, names: Iterable[str], samples: Sequence[Sample]) -> None:
    """Raise an error if files in two folders got their labels under one of these `names`."""
    owners: dict[str, Sample] = {}
    for name, sample in zip(names, samples, strict=True):
        owner = owners.setdefault(name, sample)
        if owner.file.parent != sample.file.parent and real_path(owner.file) != real_path(
            sample.file
        ):
            raise QuantkitError(
                f"{labels}: the label for {name} fits both {owner.name} and {sample.name}. "
                "Give the samples different names."
            )
