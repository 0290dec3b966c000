"""Find the options in which two runs differ."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli

from quantkit.analysis.records.diff import SettingChange
from quantkit.recipe.toml_file import recipe_text
from quantkit.run.stored import StoredRun
from quantkit.utils.paths import real_path


def setting_changes(a: StoredRun, b: StoredRun) -> list[SettingChange]:
    """Return the options that differ, with paths as they are from the current folder."""
    old, new = (_settings(run, Path.cwd()) for run in (a, b))
    # A run that was moved, as CI does with a baseline, still has the same paths in its recipe.
    stored_old, stored_new = (_settings(run, real_path(run.folder)) for run in (a, b))
    return [
        SettingChange(name=name, a=old.get(name), b=new.get(name))
        for name in sorted(old | new)
        if old.get(name) != new.get(name) and stored_old.get(name) != stored_new.get(name)
    ]


def _settings(run: StoredRun, folder: Path) -> dict[str, str]:
    """Return each option as text, with its default if it was not given."""
    # `promoted` is not a choice of the user, but the result of a search.
    recipe = run.recipe.model_copy(update=dict(run.recipe) | {"promoted": None})
    return dict(_flattened(tomli.loads(recipe_text(recipe, folder))))


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        name = ".".join(filter(None, [prefix, key]))
        if isinstance(value, Mapping):
            yield from _flattened(value, name)
        elif value != []:
            yield name, _text(value)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
