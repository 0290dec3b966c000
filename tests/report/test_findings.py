import numpy as np
import pytest
from nets import Net, plain_net

from quantkit import Recipe
from quantkit.report.findings import find
from quantkit.run.records.report import SampleHealth


def kinds(run):
    return [finding.kind for finding in run.report.findings]


def uneven_net():
    net, gains = Net(), np.geomspace(1e-3, 1, 8)
    hidden = net.op("Relu", net.conv(net.x, 3, 8, gains=gains, out="first"))
    net.op("Conv", hidden, net.weights(4, 8, 1, 1) / gains[:, None, None], out="y")
    return net


def test_a_healthy_model_has_no_findings():
    net = plain_net()
    assert kinds(net.calibrate(feeds=net.feeds(48))) == []


def test_uneven_channels_come_first_and_their_fix_works():
    net = uneven_net()
    first = net.calibrate(feeds=net.feeds(48)).report.findings[0]
    assert first.kind == "uneven-channels"
    assert "'first_node'" in first.cause
    assert "--effort balanced" in first.mend
    assert kinds(net.calibrate(feeds=net.feeds(48), effort="balanced")) == []


def test_pixels_and_probabilities_under_one_scale():
    net = Net()
    boxes, scores = net.conv(net.x, 3, 4, gains=300), net.op("Sigmoid", net.conv(net.x, 3, 3))
    net.conv(net.op("Concat", boxes, scores, axis=1, out="y"), 7, 2, out="further")
    run = net.calibrate("y", "further", feeds=net.feeds(48))
    output = run.report.outputs[0]
    assert [(r.first, r.last) for r in output.runs] == [(0, 3), (4, 6)]
    assert output.runs[1].sqnr_db < 1 < 35 < output.sqnr_db
    assert (run.report.grade, kinds(run)[0]) == ("ruined", "mixed-scales")
    assert "channels 4-6 of axis 1 collapsed" in run.report.findings[-1].cause
    assert kinds(net.calibrate(feeds=net.feeds(48), keep_float="y")) == []


def test_probabilities_are_one_channel_slice_however_rare_some_are():
    net = Net()
    net.op("Sigmoid", net.op("Conv", net.x, net.weights(4, 3, 1, 1), [0.0, 0, -12, -12]))
    assert net.calibrate().report.outputs[0].runs == []


def test_heavy_clipping():
    net = plain_net()
    run = net.calibrate(feeds=net.feeds(48), tensors={"hidden": {"range": [0, 0.7]}})
    assert kinds(run)[0] == "clipping"
    assert "'first_node'" in run.report.findings[0].cause


def test_evaluation_data_outside_the_calibrated_ranges():
    net = plain_net()
    larger = [{"x": feed["x"] * 3} for feed in net.feeds(seed=4)]
    assert kinds(net.calibrate(feeds=net.feeds(20), eval_dataset=larger)) == ["unseen-values"]


def test_too_few_repeated_or_blank_samples():
    net = plain_net()
    blanks = [{"x": np.full((1, 3, 12, 12), level, np.float32)} for level in (0, 0.1, 0.2)]
    assert kinds(net.calibrate(feeds=net.feeds(8))) == ["few-samples"]
    assert kinds(net.calibrate(feeds=net.feeds(10) * 2)) == ["duplicate-samples"]
    assert kinds(net.calibrate(feeds=net.feeds(20) + blanks)) == ["blank-samples"]


@pytest.mark.parametrize(("factor", "word"), [(255, "large"), (1 / 255, "small")])
def test_inputs_that_look_wrongly_normalized(factor, word):
    net = Net()
    hidden = net.op("Clip", net.conv(net.x, 3, 8), 0.0, 6.0)
    net.op("Conv", hidden, net.weights(4, 8, 1, 1), [1.0, -1, 0.5, 0])
    run = net.calibrate(feeds=[{"x": feed["x"] * factor} for feed in net.feeds(20)])
    assert f"far too {word}" in run.report.findings[0].cause
    assert "--mean" in run.report.findings[0].mend
    health = SampleHealth(checked=20, duplicates=[], blank=[], signal_to_bias=[0.001])
    [finding, *_] = find(run.report, health, Recipe(preset="whisper"))
    assert finding.mend == "Give the front end used in training, with --preset or --audio."


def test_an_operator_in_float_is_a_finding_only_between_layers():
    net = plain_net()
    net.op("Sin", "y", out="odd")
    assert kinds(net.calibrate(feeds=net.feeds(20))) == []
    net.conv("odd", 4, 2)
    [finding] = net.calibrate(feeds=net.feeds(20)).report.findings
    assert "1 Sin" in finding.cause


def test_one_quiet_channel_is_not_a_channel_slice():
    net = Net()
    net.conv(net.x, 3, 6, gains=np.array([5, 5, 1e-3, 5, 5, 5]))
    assert net.calibrate().report.outputs[0].runs == []
