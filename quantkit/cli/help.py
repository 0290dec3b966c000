"""The help of commands with many flags, which lists them under headings."""

from typing import Any

from typer.core import TyperCommand

from quantkit.cli.flags import GROUPS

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
