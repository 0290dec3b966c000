"""Command-line flags generated from the fields of `Recipe`, which also validates their values."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import typer

from quantkit.recipe import Limits, Recipe

Command = TypeVar("Command", bound=Callable[..., None])
REPEATED = ("input_shape", "keep_float", "feedback", "statistics", "min_sqnr", "min_cosine")
ALL = [name for name, field in Recipe.model_fields.items() if field.description]
# In the help, the model and its data come first, and the limits last.
ALL.sort(key=lambda name: name not in ("model", "dataset", "eval_dataset", "holdout", "out"))
ALL.sort(key=lambda name: name in Limits.model_fields)


def recipe_flags(*names: str) -> Callable[[Command], Command]:
    """Add these options to a command, which gets them in `**options`. An absent flag is None."""

    def decorate(command: Command) -> Command:
        declared = list(inspect.signature(command).parameters.values())[:-1]
        positional = [item for item in declared if item.kind is not item.KEYWORD_ONLY]
        parameters = [
            *positional,
            *(_parameter(name) for name in names if name in ALL),
            *declared[len(positional) :],
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    field = Recipe.model_fields[name]
    kind: Any = bool if field.annotation is bool else list[str] if name in REPEATED else str
    default = field.default if field.default and "Default" not in str(field.description) else None
    option = typer.Option(
        None,
        f"--{name.replace('_', '-')}",
        metavar=field.title or None,
        help=f"{field.description}{f' Default: {default}.' if default else ''}",
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None
    )
