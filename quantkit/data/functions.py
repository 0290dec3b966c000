"""Load a user's function from `module:function` or `file.py:function`."""

import importlib
import inspect
import runpy
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.utils.hashing import files_digest
from quantkit.utils.text_files import module_file


@cache
def _run_file(path: Path, content: str) -> dict[str, Any]:
    """Run the file, unless it has run with this digest of its content."""
    return runpy.run_path(str(path))


def load_function(reference: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(reference):
        return reference
    module, _, name = reference.rpartition(":")
    file = module_file(module)
    try:
        if file.is_file():
            function: Callable[..., Any] = _run_file(file.resolve(), files_digest([file]))[name]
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


def source_digest(reference: str | Callable[..., Any]) -> str | None:
    """Return the digest of the file that defines a function that is given by its name."""
    if isinstance(reference, str):  # An object may hold any state besides its code.
        with suppress(TypeError, QuantkitError):
            file = inspect.getsourcefile(inspect.unwrap(load_function(reference)))
            return files_digest([Path(file)]) if file else None
    return None
