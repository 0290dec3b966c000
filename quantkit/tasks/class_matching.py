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

    Names decide. Where some differ but they are as many, the order decides, if it means something
    and the other names confirm it.
    """
    found = find_names(names, model_names)
    unknown = [name for name, index in zip(names, found, strict=True) if index is None]
    if not unknown:
        return found
    if list(model_names) == [SINGLE_CLASS]:
        return [0] * len(names)
    if is_ordered and len(names) == len(model_names) and _have_one_order(names, model_names, found):
        log.info("%s: %r is taken for the model's class at its position", source, unknown[0])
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


def _have_one_order(
    names: Sequence[str], model_names: Sequence[str], found: Sequence[int | None]
) -> bool:
    """Return whether two lists of as many names show that they are in the same order."""
    if any(index not in (None, position) for position, index in enumerate(found)):
        return False
    if len(names) == 1 or 2 * found.count(None) <= len(names):
        return True
    return _are_placeholders(names) or _are_placeholders(model_names)


def _are_placeholders(names: Sequence[str]) -> bool:
    """Return whether the names only count the classes, as `0`, `1` or `class0`, `class1` do."""
    return all(
        re.fullmatch(rf"(class|label)? ?{index}", name_key(name))
        for index, name in enumerate(names)
    )


def _indices(names: Sequence[str]) -> dict[str, int]:
    counts = Counter(names)
    return {name: index for index, name in enumerate(names) if counts[name] == 1}
