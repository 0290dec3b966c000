"""Render a report or a comparison as one HTML page that loads no other file."""

import html
import re
from functools import cache
from itertools import count
from typing import Any

import jinja2
from markupsafe import Markup

from quantkit.analysis.records.comparison import Comparison
from quantkit.analysis.records.report import Report
from quantkit.report import phrases, plots
from quantkit.utils.units import size_text


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("quantkit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": phrases.figure, "size": size_text}
    templates.globals |= {"phrases": phrases, "plots": plots}
    return templates


def _render(template: str, **values: Any) -> str:
    numbers = count()

    def inline(plot: plots.Figure) -> Markup:
        """Return a plot as SVG with prefixed ids, because ids must be unique in a page."""
        return Markup(re.sub(r'(id="|href="#|url\(#)', rf"\1p{next(numbers)}-", plot._repr_svg_()))

    return _templates().get_template(template).render(inline=inline, **values)


def report_page(report: Report) -> str:
    return _render("report.html", report=report)


def comparison_page(comparison: Comparison) -> str:
    return _render("comparison.html", comparison=comparison)


def framed(page: str, height: int) -> str:
    """Wrap a page in an iframe, so that its styles do not affect the notebook around it."""
    style = f"width: 100%; height: {height}px; border: 1px solid #ddd; resize: vertical"
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="{style}"></iframe>'
