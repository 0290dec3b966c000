"""Load a user's function from `module:function` or `file.py:function`."""

import importlib
import runpy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.utils.text_files import module_file


@cache
def _run_file(path: Path, modified: int) -> dict[str, Any]:
    return runpy.run_path(str(path))


def load_function(reference: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(reference):
        return reference
    module, _, name = reference.rpartition(":")
    file = module_file(module)
    try:
        if file.is_file():
            function: Callable[..., Any] = _run_file(file.resolve(), file.stat().st_mtime_ns)[name]
        else:
            function = getattr(importlib.import_module(module), name)
    except Exception as error:  # The user's module may raise anything.
        raise QuantkitError(
            f"cannot load the function {reference!r}: {type(error).__name__}: {error}. "
            "Give module:function or file.py:function."
        ) from error
    if not callable(function):
        raise QuantkitError(f"{reference!r} is not a function. Give module:function.")
    return function
