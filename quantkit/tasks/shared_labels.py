"""Refuse a label that fits two samples, because their files have the same name."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.utils.paths import real_path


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
