"""Render a report or a comparison as one HTML page that loads no other file."""

import base64
import hashlib
import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import count
from typing import Any

import jinja2
from markupsafe import Markup

from quantkit.analysis.records.comparison import Comparison
from quantkit.analysis.records.diff import RunDiff
from quantkit.analysis.records.report import Report
from quantkit.report import answers, phrases
from quantkit.report.diff_tables import diff_tables
from quantkit.report.layer_graph import LayerGraph
from quantkit.run.upgrade import upgraded
from quantkit.utils.cache.memo import Cache
from quantkit.utils.units import shape_text, size_text

COMMON_SCRIPTS = ("tables.js", "copy.js")


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("quantkit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": phrases.figure, "sha256": _sha256}
    templates.filters |= {"size": size_text, "shape": shape_text}
    templates.globals |= {"answers": answers, "phrases": phrases}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates


def _sha256(script: str) -> str:
    """Return the digest by which a page's Content-Security-Policy allows this script."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


@dataclass(frozen=True)
class _Plots:
    """Gives a template the functions of `plots.py`. Here they return SVG, which is cached."""

    results: Cache

    def __getitem__(self, name: str) -> Callable[[object], str]:
        return lambda figures: self.results.call(_svg, name, figures)


def _svg(name: str, figures: object) -> str:
    import matplotlib  # It is slow to import.

    from quantkit.report import plots

    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # The user's style is not part of the cache's key.
        svg: str = getattr(plots, name)(figures)._repr_svg_()
    # The page's theme gives the colours of the background and the ink.
    theme = {"#ffffff": "none", "#000000": "currentColor", plots.INK: "var(--ink)"}
    for colour, themed in theme.items():
        svg = re.sub(rf"(fill|stroke): {colour}", rf"\1: {themed}", svg)
    return svg


def _render(
    template: str,
    scripts: Sequence[str] = COMMON_SCRIPTS,
    results: Cache | None = None,
    **values: Any,
) -> str:
    folder = files("quantkit.report") / "templates"
    source = Markup("\n".join((folder / name).read_text("utf-8") for name in scripts))
    numbers = count()

    def inline(plot: str) -> Markup:
        """Return a plot as SVG with prefixed ids, because ids must be unique in a page."""
        svg = re.sub(r'(id="|href="#|url\(#)', rf"\1p{next(numbers)}-", plot)
        return Markup(f'<figure class="plot">{svg}</figure>')

    values["plots"] = _Plots(results or Cache())
    return _templates().get_template(template).render(inline=inline, script=source, **values)


def report_page(report: Report, results: Cache | None = None) -> str:
    report = upgraded(report)
    if not report.layers:
        return _render("report.html", report=report, graph=None)
    scripts = (*COMMON_SCRIPTS, "charts.js", "layers.js")
    return _render("report.html", scripts, results, report=report, graph=LayerGraph(report))


def comparison_page(comparison: Comparison) -> str:
    return _render("comparison.html", comparison=comparison)


def diff_page(diff: RunDiff) -> str:
    return _render("diff.html", diff=diff, tables=diff_tables(diff))


def framed(page: str, height: int) -> str:
    """Wrap a page in an iframe, so that its styles do not affect the notebook around it."""
    style = f"width: 100%; height: {height}px; border: 1px solid #ddd; resize: vertical"
    return f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(page)}" style="{style}"></iframe>'
