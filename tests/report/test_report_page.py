"""report.html, as a browser sees it."""

import numpy as np
import pandas
import pytest
from browser import DRAWN, chromium
from nets import ROOT, Net, plain_net, write_images

import quantkit
from quantkit.analysis.records.common import ChannelSlice
from quantkit.analysis.records.report import Report
from quantkit.data.images import Placement
from quantkit.report import plots
from quantkit.report.html import framed, report_page
from quantkit.report.layer_graph import LayerGraph
from quantkit.tasks.mask_pictures import UNSEEN, decode_mask, encode_mask
from quantkit.tasks.results import Answer, Box

PHONE = 375
HOSTILE = "</script><!--<script>alert(1)</script>\"'><img src=x>$x^$ a|b" + "long" * 40
LAYER_NAMES = "#all-layers td:first-child"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("plain"))
        return plain_net().calibrate(task="embedding").report


def with_layers(report, count):
    """A residual network. The later a layer is, the larger its share and its SQNR."""
    names = ["x", *(f"conv{index}" for index in range(count))]
    layers = [
        report.layers[0].model_copy(
            update={
                "name": name,
                "output": name,
                "upstream": names[max(index - 1, 0) : index + 1],
                "share": index / count**2,
                "accumulated_db": index - 3.0 if index else None,
            }
        )
        for index, name in enumerate(names[1:])
    ]
    inputs = [report.inputs[0].model_copy(update={"share": 0})]
    return report.model_copy(update={"layers": layers, "inputs": inputs})


def with_answers(report, float_answer, quantized_answer, **fields):
    answers = {"float_answer": float_answer, "quantized_answer": quantized_answer}
    sample = report.worst_samples[0].model_copy(update=answers | fields)
    return report.model_copy(update={"worst_samples": [sample]})


def test_a_detectors_page_shows_everything_and_loads_nothing(tab):
    images = ROOT / "calibration/images/00*"
    run = quantkit.calibrate(recipe=ROOT / "pyproject.toml", dataset=images, effort="fast")
    for width in (1100, PHONE):
        tab.open((run.folder / "report.html").read_text("utf-8"), width)
        assert tab.each("h2")[:6] == [
            "Findings",
            "Outputs",
            "Error along depth",
            "Most sensitive layers",
            "Graph",
            "Worst samples",
        ]
        assert tab.each("#verdict", "e.offsetTop < 200") == [True]
        assert tab.each(".plot svg, .chart", "e.clientWidth > 300") == [True] * 4
        assert tab.each("img", "e.naturalWidth > 100") == [True] * 8
        boxes = tab.each(".box", "e.offsetWidth")
        assert len(boxes) >= 8
        assert min(boxes) > 5
        assert tab.each("#layer h3") == [run.report.ranking()[0].name]
        assert tab.each("table:not(.sortable)") == []
        tab.click("#classes summary")
        tab.click("#samples summary")
        assert tab.each("#classes td:first-child") == [c.name for c in run.report.task.classes]
        assert len(tab.each("#samples td:first-child")) == run.report.samples.report
        assert (tab.problems(), tab.scrolls_sideways()) == ([], False)


def test_a_table_sorts_numbers_as_numbers_and_missing_ones_last(tab, report):
    tab.open(report_page(with_layers(report, 15)))
    tab.click("#all-layers summary")
    ascending = [f"{value:.1f}" for value in range(-2, 12)]
    for expected in (ascending, ascending[::-1]):
        tab.click("#all-layers th:nth-child(8) button")
        shown = tab.each("#all-layers td:nth-child(8)")
        shown.remove(f"{report.inputs[0].accumulated_db:.1f}")
        assert shown == [*expected, "-"]
    tab.click("#all-layers th button")
    assert tab.each(LAYER_NAMES) == [*(f"conv{index}" for index in range(15)), "x"]


def test_channel_slices_stay_with_their_output(tab, report):
    part = ChannelSlice(axis=1, first=0, last=0, low=0, high=1, sqnr_db=99, cosine=1)
    outputs = [
        report.outputs[0].model_copy(update={"name": name, "sqnr_db": db, "runs": parts})
        for name, db, parts in (("a", 30, []), ("b", 4, [part]))
    ]
    tab.open(report_page(report.model_copy(update={"outputs": outputs})))
    tab.click("th:nth-child(2) button")
    assert tab.each("td:first-child")[:3] == ["b", "channel 0 of axis 1 (0 to 1)", "a"]


def test_a_long_table_has_a_filter(tab, report):
    tab.open(report_page(with_layers(report, 210)))
    assert tab.each(".filter") == []
    tab.click("#all-layers summary")
    assert tab.each(".filter span") == ["200 of 211 rows"]
    tab.click(".filter button")
    assert len(tab.each(LAYER_NAMES)) == 211
    tab.type(".filter input", "CONV20 v209")
    assert tab.each(LAYER_NAMES) == ["conv209"]


def test_a_click_a_key_and_a_link_each_choose_a_layer(tab, report):
    tab.open(report_page(with_layers(report, 30)), PHONE)
    tab.click(".node:nth-of-type(6) span")
    assert tab.each("#layer h3, #layer .link") == ["conv4", "conv2", "conv3"]
    assert tab.each("#layer .title") == ["Range of each channel, widest first", "Histogram"]
    assert tab.each(".chart", "e.querySelectorAll('.bar').length") == [8, 64]
    assert dict(zip(tab.each("dt"), tab.each("dd"), strict=True))["SQNR so far dB"] == "1.0"
    tab.press_down_arrow()
    assert tab.each("#layer h3, .chosen span") == ["conv5", "conv5"]
    tab.click("td button")
    assert tab.each("#layer h3, .chosen span") == ["conv29", "conv29"]
    assert tab.problems() == []


def test_values_outside_the_scales_range_are_marked(tab, report):
    layer = report.layers[0]
    for factor, is_clipped in ((2, False), (0.5, True)):
        covered = (factor * layer.histogram.low, factor * layer.histogram.high)
        histogram = layer.histogram.model_copy(update={"range": covered})
        layers = [layer.model_copy(update={"histogram": histogram, "share": 1})]
        tab.open(report_page(report.model_copy(update={"layers": layers})))
        assert tab.each(".chart", "!!e.querySelector('.clipped')") == [is_clipped] * 2


def test_names_stay_text(tab):
    net = Net()
    net.conv(net.x, 3, 2, out=HOSTILE)
    run = net.calibrate(tensors={HOSTILE: {"range": [0, 999]}}, min_sqnr={HOSTILE: 5})
    answer = Answer.ranking([(HOSTILE, "0.5")], boxes=[Box(corners=(0, 0, 1, 1), label=HOSTILE)])
    hostile = with_answers(run.report, answer, answer, name=HOSTILE, thumbnail="AAAA")
    tab.open(report_page(hostile), PHONE)
    assert tab.each("#layer h3, .node:last-child span") == [f"{HOSTILE}_node"] * 2
    assert f"Tensor {HOSTILE}." in tab.each("#layer")[0]
    assert tab.each(".box span, .tag") == [HOSTILE] * 4
    assert tab.value("[document.scripts.length, document.images.length]") == [4, 2]
    assert (tab.problems(), tab.scrolls_sideways()) == ([], False)
    assert "$x^$" in run.report.plot_layer(f"{HOSTILE}_node")._repr_svg_()


def test_the_policy_refuses_any_other_script(tab, report):
    tab.open(report_page(report).replace("</body>", "<script>document.title = 'ran'</script>"))
    assert tab.value("document.title") != "ran"
    assert ["script-src" in problem for problem in tab.problems()] == [True]


def test_the_page_can_be_read_without_scripts(tab, report):
    tab.open(report_page(with_layers(report, 210)), scripts=False)
    tab.click("#all-layers summary")
    counts = [len(tab.each(each)) for each in (LAYER_NAMES, ".node", ".plot", ".chart")]
    assert counts == [211, 211, 2, 0]


def test_the_scripts_run_in_a_notebooks_frame(tab, report):
    tab.open(framed(report_page(report), 640))
    frame = tab.events("Runtime.executionContextCreated")[-1]["context"]["id"]
    shown = f"{DRAWN}.then(() => [origin, document.querySelectorAll('.chart').length])"
    assert tab.value(shown, contextId=frame) == ["null", 2]
    assert tab.problems() == []


def test_a_released_report_without_edges_or_channel_ranges_is_shown(tab):
    stored = next((ROOT / "tests/compatibility").glob("release_*/runs/default/report.json"))
    old = Report.model_validate_json(stored.read_bytes())
    tab.open(report_page(old))
    assert "holds no edges" in tab.each("body", "e.innerText")[0]
    assert (tab.each("#layer .title"), tab.problems()) == (["Histogram"], [])


def test_five_thousand_layers_fit_a_phone(tab, report):
    page = report_page(with_layers(report, 5000))
    assert len(page) < 7e6
    tab.open(page, PHONE)
    tab.click("#all-layers summary")
    tab.type(".filter input", "conv4321")
    tab.click("#all-layers tr:not([hidden]) td button")
    assert tab.each("#layer h3") == ["conv4321"]
    assert (tab.problems(), tab.scrolls_sideways()) == ([], False)


def test_no_edge_runs_through_a_layer(report):
    rng, chain = np.random.default_rng(0), with_layers(report, 60)
    names = ["x", "not quantized", *(layer.output for layer in chain.layers)]
    layers = [
        layer.model_copy(update={"upstream": rng.choice(names[: index + 2], 2, False).tolist()})
        for index, layer in enumerate(chain.layers)
    ]
    nodes = LayerGraph(chain.model_copy(update={"layers": layers})).nodes
    assert sorted(node.layer.output for node in nodes) == sorted(names)
    for row, node in enumerate(nodes):
        assert [nodes[source].layer.output for source in node.upstream] == node.layer.upstream
        for source in node.upstream:
            assert nodes[source].lane not in [between.lane for between in nodes[source + 1 : row]]


def test_a_changed_top_class_is_marked(tab, report):
    answers = (
        Answer.ranking([("cat, tabby", "0.9"), ("dog", "1e-05")]),
        Answer.ranking([("dog", "0.6"), ("cat, tabby", "-3")]),
    )
    tab.open(report_page(with_answers(report, *answers, thumbnail="AAAA")))
    assert tab.each(".tag") == ["cat, tabby", "dog"]
    assert tab.each(".tag.changed") == ["dog"]
    assert tab.each(".classes span") == ["0.9", "1e-05", "0.6", "-3"]


def test_masks_lie_over_the_samples(tab):
    write_images(size=(12, 24))
    run = quantkit.calibrate(plain_net().save(), "dataset.txt", task="segmentation", effort="fast")
    tab.open((run.folder / "report.html").read_text("utf-8"))
    fits = "[e.naturalWidth, e.naturalHeight, e.height - e.previousElementSibling.height]"
    assert tab.each(".mask", fits) == [[24, 12, 0]] * 8
    assert len(tab.each(".classes i")) >= 8


def test_a_mask_undoes_padding_and_cropping():
    classes = np.arange(300, 316).reshape(4, 4)
    padded = Placement(size=(4, 2), canvas=(8, 8), resized=(8, 4), corner=(0, 2))
    assert decode_mask(encode_mask(classes, padded)).tolist() == classes[1:3].tolist()
    cropped = Placement(size=(6, 4), canvas=(8, 8), resized=(12, 8), corner=(-2, 0))
    assert decode_mask(encode_mask(classes, cropped))[0].tolist() == [UNSEEN, *classes[0], UNSEEN]


def test_every_layer_has_a_plot_with_titles_and_labels(report):
    figures = [report.plot_layer(layer.name) for layer in (*report.inputs, *report.layers)]
    figures += [report.plot_depth(), plots.share_plot(report.layers)]
    all_axes = [axes for figure in figures for axes in figure.axes]
    assert len(all_axes) == 9
    assert all(axes.get_title() and axes.get_xlabel() and axes.get_ylabel() for axes in all_axes)
    with pytest.raises(quantkit.QuantkitError, match="y_node"):
        report.plot_layer("y_nod")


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
