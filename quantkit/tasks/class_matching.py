"""Match the classes of a dataset to those of the model by their names."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from quantkit.data.paths import plain
from quantkit.errors import QuantkitError, suggestion

SINGLE_CLASS = "item"  # Ultralytics' name for the one class of a model trained with `single_cls`

log = logging.getLogger(__name__)


def name_key(name: str) -> str:
    """Return the same text for `Traffic_Light` and `traffic light`."""
    return re.sub(r"[\s_-]+", " ", plain(name)).strip() or name


def find_names(names: Sequence[str], model_names: Sequence[str]) -> list[int | None]:
    """Return the model's class for each name, or None if the model has not exactly one such class.

    The exact spelling is tried first, because `a` and `A` may be two classes.
    """
    exact, loose = _indices(model_names), _indices([name_key(name) for name in model_names])
    spelled = {exact[name] for name in names if name in exact}
    loose = {key: index for key, index in loose.items() if index not in spelled}
    return [exact.get(name, loose.get(name_key(name))) for name in names]


def match_classes(
    source: Path, names: Sequence[str], model_names: Sequence[str], is_ordered: bool = True
) -> list[int | None]:
    """Return the model's class for each of the dataset's names. None leaves a class out.

    Names decide. Where they differ but are as many, as in a translation, the order decides,
    if it means something.
    """
    found = find_names(names, model_names)
    unknown = [name for name, index in zip(names, found, strict=True) if index is None]
    if not unknown:
        return found
    if list(model_names) == [SINGLE_CLASS]:
        return [0] * len(names)
    may_pair = is_ordered and len(names) == len(model_names)
    if may_pair and all(i in (None, n) for n, i in enumerate(found)):
        pairs = zip(names, model_names, strict=True)
        if other := next((pair for pair in pairs if name_key(pair[0]) != name_key(pair[1])), None):
            log.warning(
                "%s: its class names are not the model's, so they were paired in order: %r is "
                "taken for the model's %r.",
                *(source, *other),
            )
        return list(range(len(names)))
    if len(set(found) - {None}) == len(model_names):
        log.warning(
            "%s: the model lacks %d of its classes, such as %r. Their objects are left out.",
            *(source, len(unknown), unknown[0]),
        )
        return found
    raise QuantkitError(
        f"{source}: {len(unknown)} of its {len(names)} classes, such as {unknown[0]!r}, are not "
        f"among the model's {len(model_names)}.{suggestion(unknown[0], model_names)} Give --names "
        "with the model's classes in order, spelled as in the labels."
    )


def _indices(names: Sequence[str]) -> dict[str, int]:
    counts = Counter(names)
    return {name: index for index, name in enumerate(names) if counts[name] == 1}
