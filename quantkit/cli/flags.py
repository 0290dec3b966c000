"""Command-line flags generated from the fields of `Recipe`, which also validates their values."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import typer
from typer.core import TyperCommand

from quantkit.formatting import hyphenated
from quantkit.recipe import Recipe

Command = TypeVar("Command", bound=Callable[..., None])
REPEATED = (
    "model", "audio", "input_shape", "keep_float", "feedback", "statistics", "min_sqnr",
    "min_cosine",
)  # fmt: skip
SAMPLES, WRITTEN = "Model and samples", "What is written"
TASK, LIMITS = "Task metric", "Limits, as in `quantkit gate`"
# The headings of the help, each with the options at which it starts. Any other option belongs to
# the group of the field before it in `Recipe`, so a new option needs no entry here.
GROUPS = {
    SAMPLES: ("model",),
    "Preprocessing": ("preset",),
    "Inputs and outputs of the graph": ("input_shape", "feedback"),
    "Chip and method": ("target",),
    TASK: ("task",),
    LIMITS: ("min_sqnr",),
    "Memory, threads and many samples": ("max_memory",),
    WRITTEN: ("out", "no_report"),
}

OTHER = "Other options"


class GroupedCommand(TyperCommand):
    """A command whose flags are listed by group. Typer does that only with rich, which is slow."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Leave out the hidden argument that takes the further files of --statistics."""
        return ["[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {heading: [] for heading in (*GROUPS, OTHER)}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                groups[getattr(parameter, "rich_help_panel", None) or OTHER].append(record)
        width = max(len(flag) for records in groups.values() for flag, _ in records)
        for heading, records in groups.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl([(flag.ljust(width), text) for flag, text in records])


def _headings() -> Iterator[tuple[str, str]]:
    starts = {name: heading for heading, names in GROUPS.items() for name in names}
    heading = ""
    for name, field in Recipe.model_fields.items():
        heading = starts.get(name, heading)
        if field.description:
            yield name, heading


HEADINGS = dict(_headings())  # of each option that is a flag


def recipe_flags(*names: str) -> Callable[[Command], Command]:
    """Add these options to a command, which gets them in `**options`. An absent flag is None."""

    def decorate(command: Command) -> Command:
        declared = list(inspect.signature(command).parameters.values())[:-1]
        positional = [item for item in declared if item.kind is not item.KEYWORD_ONLY]
        parameters = [
            *positional,
            *(_parameter(name) for name in names if name in HEADINGS),
            *declared[len(positional) :],
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    field = Recipe.model_fields[name]
    kind: Any = bool if field.annotation is bool else list[str] if name in REPEATED else str
    default = field.default if field.default and "Default" not in str(field.description) else None
    help_text = f"{field.description} Default: {default}." if default else field.description
    option = typer.Option(
        None,
        f"--{hyphenated(name)}",
        metavar=field.title or None,
        help=help_text,
        rich_help_panel=HEADINGS[name],
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None
    )
