"""Ranges by what the reader sees, and keeping a step only if it helps."""

from dataclasses import replace

import numpy as np
import pytest
from nets import Net, plain_net

from quantkit.arithmetic import Encoding, Grid
from quantkit.observe.align import aligned
from quantkit.observe.distribution import Distribution
from quantkit.observe.observers.reader import Reading
from quantkit.search import candidates, improve


def span(run, name):
    stored = run.encodings.tensors[name]
    encoding = Encoding(stored.scale, stored.zero_point)
    return encoding.low, encoding.high


def both_observers(net):
    options = {"feeds": net.feeds(32), "eval_dataset": net.feeds(seed=5)}
    return (net.calibrate(observer=name, **options) for name in ("auto", "minmax"))


def test_few_codes_go_where_swish_is_flat():
    net = Net()
    net.swish(
        net.op("Conv", net.x, net.weights(8, 3, 1, 1) * 4, [-60.0] * 4 + [0] * 4, out="before")
    )
    auto, plain = both_observers(net)
    assert span(plain, "before")[0] < -60 < -12 < span(auto, "before")[0] < -4
    assert auto.report.outputs[0].sqnr_db > plain.report.outputs[0].sqnr_db + 4


def test_a_shared_range_serves_all_its_readers():
    net = Net()
    both = net.op("Concat", net.conv(net.x, 3, 2, gains=30), net.conv(net.x, 3, 2), axis=1)
    logits, small = net.op("Split", both, axis=1, out=["logits", "small"])
    net.conv(net.op("Add", net.op("Sigmoid", logits), small), 2, 2)
    auto, plain = both_observers(net)
    assert span(auto, "logits") == span(auto, "small")
    assert span(plain, "small")[1] > 60 > 10 > span(auto, "small")[1] > 2.5


def test_what_a_pool_discards_needs_no_codes():
    net = Net()
    net.op("MaxPool", net.conv(net.x, 3, 4, out="before"), kernel_shape=[6, 6], strides=[6, 6])
    auto, plain = both_observers(net)
    assert span(plain, "before")[0] < -2 < -0.1 < span(auto, "before")[0]


def test_an_aligned_function_is_not_rounded_twice():
    before, values = Encoding(0.1, 20), np.linspace(-2, 23.5, 500)
    reading = Reading(Distribution(values, np.ones(500), -2, 23.5), lambda x: 3 * x)
    after = aligned(Encoding(0.283, 21), [(before, reading)], 4, Grid())
    assert (after.scale, after.zero_point) == (pytest.approx(0.3, rel=1e-4), 20)


def test_weighed_ranges_clip_a_channel_that_hardly_matters():
    net, gains = Net(), np.array([50.0] + [1] * 7)
    hidden = net.op("Relu", net.conv(net.x, 3, 8, 1, gains=gains))
    net.op("Conv", hidden, net.weights(4, 8, 1, 1) / gains[:, None, None] ** 3)
    options = {"feeds": net.feeds(24), "eval_dataset": net.feeds(seed=5), "effort": "balanced"}
    runs = [net.calibrate(skip_steps=steps, **options) for steps in ("equalize", "equalize,ranges")]
    assert runs[0].report.steps[1].kept
    assert runs[0].report.outputs[0].sqnr_db > runs[1].report.outputs[0].sqnr_db + 3


def test_harmful_steps_are_dropped_and_the_fast_result_stands(monkeypatch):
    def ruinous_refit(network, plan, encodings, *_):
        spoilt = {n: replace(own, codes=0 * own.codes) for n, own in encodings.constants.items()}
        return replace(encodings, constants=spoilt)

    def ruinous_factors(noises, lowest, highest):
        return np.clip(np.where(np.arange(len(lowest)) % 2, 0.01, 1), lowest, highest)

    net = plain_net()
    fast = net.calibrate().model_path.read_bytes()
    monkeypatch.setattr(candidates, "refit", ruinous_refit)
    monkeypatch.setattr("quantkit.refine.equalize.balance", ruinous_factors)
    monkeypatch.setattr(improve, "WEIGHED_CAUTION", 1e-6)
    run = net.calibrate(effort="balanced")
    assert [trial.step for trial in run.report.steps] == ["equalize", "ranges", "refit"]
    assert all(t.after_db < t.before_db and not t.kept for t in run.report.steps)
    assert run.model_path.read_bytes() == fast
    assert repr(run).count("dropped") == 3


def test_no_step_is_fitted_to_the_samples_that_judge_it(monkeypatch):
    settings, search = [], improve.Search.__init__
    monkeypatch.setattr(
        improve.Search,
        "__init__",
        lambda *given: settings.append(given[1].setting) or search(*given),
    )
    plain_net().calibrate(feeds=plain_net().feeds(48), effort="balanced")
    fitting, judging = (
        {s.name for s in part.items} for part in (settings[0].fitting, settings[0].judging)
    )
    assert (len(fitting), len(judging), len(fitting | judging)) == (37, 5, 42)


def test_with_too_few_samples_to_judge_nothing_is_tried():
    [trial] = plain_net().calibrate(feeds=plain_net().feeds(3), effort="balanced").report.steps
    assert (trial.kept, trial.note) == (False, "fewer than 4 samples")


def test_max_tries_more_and_keeps_the_best():
    steps = plain_net().calibrate(feeds=plain_net().feeds(16), effort="max").report.steps
    refits = [trial for trial in steps if trial.step.startswith("refit")]
    assert len(refits) >= 3
    assert [t for t in refits if t.kept][-1].after_db == max(trial.after_db for trial in refits)


def test_logits_get_headroom_for_what_new_samples_will_bring():
    net = Net((1, 64))
    net.op("Softmax", net.op("Gemm", net.x, net.weights(64, 10), out="y"))
    feeds = net.feeds(32)
    auto, plain = (net.calibrate(feeds=feeds, observer=name) for name in ("auto", "minmax"))
    assert 1.05 < span(auto, "y")[1] / span(plain, "y")[1] < 2


def test_a_confident_two_class_model_is_judged_by_its_logits():
    """Its probabilities round to 0 and 1 with or without the step, and so tell nothing."""
    net, gains = Net((1, 16)), np.geomspace(0.01, 1, 8)
    hidden = net.op("Relu", net.op("Gemm", net.x, net.weights(16, 8) * gains))
    net.op("Softmax", net.op("Gemm", hidden, net.weights(8, 2) / gains[:, None], [15.0, -15.0]))
    trial = net.calibrate(feeds=net.feeds(39), effort="balanced").report.steps[0]
    assert (trial.step, trial.kept) == ("equalize", True)
    assert trial.after_db > trial.before_db + 5
