"""Render a report, a comparison or a diff as one HTML page that loads no other file."""

import base64
import hashlib
import html
import re
from collections.abc import Sequence
from colorsys import hsv_to_rgb
from functools import cache
from importlib.resources import files
from itertools import count
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from quantkit.engine.cache import Cache
from quantkit.formatting import shape_text
from quantkit.report.views import phrases
from quantkit.report.views.diff import diff_tables
from quantkit.report.views.layer_graph import LayerGraph
from quantkit.run.records.report import Report
from quantkit.run.records.results import Comparison, Overview, RunDiff
from quantkit.tasks.results import Answer
from quantkit.tasks.segmentation import UNSEEN, decode_mask, png_text

COMMON_SCRIPTS = ("tables.js", "copy.js")

# Of the masks of classes.
OPACITY = 130  # of 255
DIFFERENT = (255, 255, 255, 255)
GOLDEN_RATIO = 0.618  # As a step in hue, it keeps the colours of any number of classes apart.


def report_page(report: Report, results: Cache | None = None) -> str:
    if report.pipeline:
        return _render("pipeline.html", report=report)
    if not report.layers:
        return _render("report.html", report=report, graph=None)
    scripts = (*COMMON_SCRIPTS, "charts.js", "layers.js")
    return _render("report.html", scripts, results, report=report, graph=LayerGraph(report))


def comparison_page(comparison: Comparison) -> str:
    return _render("comparison.html", comparison=comparison)


def diff_page(diff: RunDiff | Overview) -> str:
    is_pair = isinstance(diff, RunDiff)
    return _render("diff.html", diff=diff, is_pair=is_pair, tables=diff_tables(diff))


def framed(page: str, height: int) -> str:
    """Wrap a page in an iframe, so that its styles do not affect the notebook around it."""
    style = f"width: 100%; height: {height}px; border: 1px solid #ddd; resize: vertical"
    return f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(page)}" style="{style}"></iframe>'


def _render(
    template: str,
    scripts: Sequence[str] = COMMON_SCRIPTS,
    results: Cache | None = None,
    **values: Any,
) -> str:
    folder = files("quantkit.report.views") / "templates"
    source = Markup("\n".join((folder / name).read_text("utf-8") for name in scripts))
    plot_cache, numbers = results or Cache(), count()

    def plot(name: str, figures: object) -> Markup:
        """Draw with this function of `plots.py`. Ids get a prefix, to be unique in the page."""
        svg = plot_cache.call(_svg, name, figures)
        svg = re.sub(r'(id="|href="#|url\(#)', rf"\1p{next(numbers)}-", svg)
        return Markup(f'<figure class="plot">{svg}</figure>')

    return _templates().get_template(template).render(plot=plot, script=source, **values)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("quantkit.report.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": phrases.figure, "shape": shape_text, "sha256": _sha256}
    templates.globals |= {"phrases": phrases, "top_class": _top_class}
    templates.globals |= {"colour": _colour, "coloured_mask": _coloured_mask}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates


def _sha256(script: str) -> str:
    """Return the digest by which a page's Content-Security-Policy allows this script."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _svg(name: str, figures: object) -> str:
    import matplotlib  # It is slow to import.

    from quantkit.report.views import plots

    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # The user's style is not part of the cache's key.
        svg: str = getattr(plots, name)(figures)._repr_svg_()
    # The page's theme gives the colours of the background and the ink.
    theme = {"#ffffff": "none", "#000000": "currentColor", plots.INK: "var(--ink)"}
    for colour, themed in theme.items():
        svg = re.sub(rf"(fill|stroke): {colour}", rf"\1: {themed}", svg)
    return svg


def _top_class(answer: Answer) -> str | None:
    return answer.classes[0].label if answer.classes else None


def _colour(class_id: int) -> tuple[int, ...]:
    hue = (GOLDEN_RATIO * (class_id + 1)) % 1
    return tuple(round(255 * part) for part in hsv_to_rgb(hue, 0.9, 0.95))


def _coloured_mask(mask: str, float_mask: str) -> str:
    """Return a translucent PNG in base64. It is white where the float model has another class."""
    classes, expected = decode_mask(mask), decode_mask(float_mask)
    pixels = np.zeros((*classes.shape, 4), np.uint8)
    for class_id in set(np.unique(classes).tolist()) - {UNSEEN}:
        pixels[classes == class_id] = (*_colour(class_id), OPACITY)
    if classes.shape == expected.shape:
        pixels[classes != expected] = DIFFERENT
    return png_text(pixels)
