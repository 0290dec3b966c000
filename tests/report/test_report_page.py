"""report.html, as a browser sees it."""

import json
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pandas
import pytest
from nets import ROOT, Net, plain_net

import quantkit

# The test's own script, in a copy of the page whose policy lets scripts run.
PROBE = """<script>onload = () => { document.title = JSON.stringify({
  heads: [...document.querySelectorAll("h2")].map(h => h.textContent),
  verdictTop: document.querySelector("#verdict").getBoundingClientRect().top,
  plots: [...document.querySelectorAll("svg")].map(s => s.getBoundingClientRect().width),
  pictures: [...document.images].map(i => i.naturalWidth),
  boxes: [...document.querySelectorAll(".box")].map(b => b.getBoundingClientRect().width),
  scripts: document.scripts.length,
  loaded: performance.getEntriesByType("resource").length,
  overflow: document.documentElement.scrollWidth - innerWidth,
  text: document.body.innerText,
}) }</script>"""


def in_browser(run):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    page = re.sub(r"<meta http-equiv.*?>", "", (run.folder / "report.html").read_text("utf-8"))
    Path("page.html").write_text(page.replace("</head>", PROBE + "</head>"), "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1000,800 --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    paths = [f"--user-data-dir={Path('profile').resolve()}", Path("page.html").resolve().as_uri()]
    done = subprocess.run(
        [browser, *flags.split(), *paths], capture_output=True, timeout=90, check=True
    )
    return json.loads(unescape(re.search("<title>(.*?)</title>", done.stdout.decode())[1]))


def test_a_detectors_page_shows_everything_and_loads_nothing():
    images = ROOT / "calibration/images/00*"
    rendered = in_browser(
        quantkit.calibrate(recipe=ROOT / "pyproject.toml", dataset=images, effort="fast")
    )
    assert rendered["heads"][:5] == [
        "Findings",
        "Outputs",
        "Error along depth",
        "Most sensitive layers",
        "Worst samples",
    ]
    assert rendered["verdictTop"] < 200
    assert (len(rendered["plots"]), len(rendered["pictures"])) == (7, 8)
    assert min(rendered["plots"]) > 300
    assert min(rendered["pictures"]) > 100
    assert len(rendered["boxes"]) >= 8
    assert min(rendered["boxes"]) > 5
    assert (rendered["loaded"], rendered["overflow"] <= 0) == (0, True)


def test_names_stay_text():
    net, name = Net(), "<script>alert(1)</script>$x^$ a|b" + "long" * 40
    net.conv(net.x, 3, 2, out=name)
    rendered = in_browser(net.calibrate(tensors={name: {"range": [0, 999]}}, min_sqnr={name: 5}))
    assert (rendered["scripts"], rendered["overflow"] <= 0) == (1, True)
    assert rendered["text"].count(name) >= 5


def test_the_page_of_a_thousand_nodes_stays_small():
    net = Net((1, 3, 4, 4))
    x = net.x
    for _ in range(334):
        x = net.op("Add", x, net.op("Relu", net.conv(x, 3, 3, 1, gains=0.01)))
    run = net.calibrate(feeds=net.feeds(2))
    assert len(run.report.layers) == 334
    assert (run.folder / "report.html").stat().st_size < 1e6


def test_tables_and_plots_for_a_notebook():
    run = plain_net().calibrate(task="embedding")
    layers = pandas.DataFrame(run.report.table("layers"))
    assert list(layers["name"]) == ["first_node", "y_node"]
    assert layers["effect_db"].dtype == float
    assert run.report.table("metrics")[0]["name"] == "cosine"
    assert list(run.report.plot_depth().axes[0].lines[0].get_ydata()) == list(
        layers["accumulated_db"]
    )
    assert run.report.plot_layer("y_node")._repr_svg_().startswith("<svg")
    assert run.report.summary.split(".")[0] in run._repr_html_()
    with pytest.raises(quantkit.QuantkitError, match="The tables are"):
        run.report.table("nothing")
