"""Show a diff in the terminal, as Markdown and in a notebook."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from quantkit.analysis.records.diff import RunDiff
from quantkit.report import layout
from quantkit.report.ci import markdown_text
from quantkit.report.diff_tables import TextTable, diff_tables
from quantkit.report.notebook import Tables
from quantkit.report.terminal import as_text
from quantkit.utils.units import printable

MOST_LAYERS = 8  # The HTML page and the JSON have all.


class NotebookDiff(Tables, RunDiff):
    """A diff that displays itself in a terminal or a notebook."""

    def __repr__(self) -> str:
        return as_text(diff_view(self))

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from quantkit.report.html import diff_page, framed

        return framed(diff_page(self), 560)


def diff_view(diff: RunDiff) -> RenderableType:
    return layout.paragraphs(
        Text(printable(diff.summary)),
        layout.facts(_facts(diff)),
        *(
            Group(Text(table.title, "bold"), layout.table(table.headers, table.rows, table.words))
            for table in diff_tables(diff, MOST_LAYERS)
        ),
    )


def diff_markdown(diff: RunDiff) -> str:
    lines = ["### quantkit diff", "", markdown_text(diff.summary), ""]
    lines += [f"- {label}: {markdown_text(text)}" for label, text in _facts(diff)]
    for table in diff_tables(diff, MOST_LAYERS):
        lines += ["", f"#### {table.title}", "", *_markdown_table(table)]
    return "\n".join(lines) + "\n"


def _facts(diff: RunDiff) -> list[tuple[str, str]]:
    a, b = diff.runs
    return [
        ("A", f"{a.folder}: {a.verdict}"),
        ("B", f"{b.folder}: {b.verdict}"),
        *(("Note", note) for note in diff.notes),
    ]


def _markdown_table(table: TextTable) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(markdown_text, cells))} |"

    yield line(table.headers)
    yield "|---|" + ("---|" if table.words else "--:|") * (len(table.headers) - 1)
    yield from map(line, table.rows)
