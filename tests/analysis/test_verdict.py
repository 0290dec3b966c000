import numpy as np
import pytest
from nets import Net

import quantkit
from quantkit.analysis.channel_slices import ErrorSums
from quantkit.analysis.grades import summarize
from quantkit.analysis.records.report import OutputLoss
from quantkit.tasks.results import MetricLoss, TaskLoss
from quantkit.utils.difference import mean_db

CLOSE = OutputLoss(
    name="y", sqnr_db=30, cosine=1, worst_error=0, runs=[], clipped_share=0, scale=1, zero_point=0
)


@pytest.mark.parametrize(
    ("against", "score", "drop", "margin", "grade", "words"),
    [
        ("labels", 80, 0.5, 0.3, "close", "drops by 0.5 points"),
        ("labels", 80, 2, 1.5, "fair", "drops by 2 points"),
        ("labels", 34, 5, 4, "damaged", "drops by 5 points, from 34"),
        ("labels", 20, 2, 1, "damaged", "drops by 2 points"),
        ("labels", 30, 15, 3, "ruined", "drops by 15 points"),
        ("labels", 80, 4, 6, "close", "not enough samples to tell"),
        ("float", 100, 8, 2, "fair", "lost a little"),
    ],
)
def test_the_grade_follows_the_measured_drop(against, score, drop, margin, grade, words):
    ends = {"drop_low": drop - margin, "drop_high": drop + margin}
    metric = MetricLoss(
        name="mAP", float_value=score, quantized_value=score - drop, drop=drop, **ends
    )
    task = TaskLoss(name="yolov5", against=against, metrics=[metric])
    found, summary = summarize([CLOSE], task, 200)
    assert (found, words in summary) == (grade, True)


@pytest.mark.parametrize(
    ("against", "samples", "high", "beats_chance", "grade"),
    [
        ("labels", 200, 0.5, True, "fair"),
        ("labels", 200, 4, True, "damaged"),
        ("labels", 20, 0.5, True, "damaged"),
        ("labels", 200, 0.5, False, "damaged"),
        ("float", 200, 0.5, True, "damaged"),
    ],
)
def test_enough_labels_outweigh_a_low_sqnr(against, samples, high, beats_chance, grade):
    drops = {"drop": 0, "drop_low": -high, "drop_high": high, "beats_chance": beats_chance}
    metric = MetricLoss(name="mAP", float_value=90, quantized_value=90, **drops)
    task = TaskLoss(name="yolov5", against=against, metrics=[metric])
    assert summarize([CLOSE.model_copy(update={"sqnr_db": 5})], task, samples)[0] == grade


def regression(spread):
    net = Net((1, 16))
    net.op("Gemm", net.x, net.rng.normal(0, spread, (16, 40)), np.linspace(99.9, 100, 40), out="y")
    return net.calibrate(feeds=net.feeds(32), eval_dataset=net.feeds(32, seed=2))


def test_an_output_is_judged_by_what_differs_between_samples():
    report = regression(0.1).report
    [output] = report.outputs
    # The answers have a variance of 16 * 0.1**2 / 3, and the step is about 0.4.
    assert output.varying_db == pytest.approx(10 * np.log10(0.0533 / (0.4**2 / 12)), abs=1.5)
    assert (output.sqnr_db > 50, report.grade) == (True, "damaged")
    assert "of what differs between samples" in report.summary
    assert f"only {output.levels} different values" in report.findings[0].evidence


def test_a_constant_output_is_named_and_fails_the_gate():
    run = regression(3e-3)
    assert "the same for all samples" in run.report.findings[0].evidence
    assert not quantkit.gate(run, min_sqnr=40)
    assert not quantkit.gate(run, min_cosine=0.9)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("ranges", [np.repeat([100, 2], 24), np.geomspace(1e4, 2, 48)])
def test_a_weak_slice_is_found_along_any_axis(axis, ranges):
    random = np.random.default_rng(0)
    expected = np.moveaxis(random.uniform(-1, 1, (3, 4, 5, 48)) * ranges, -1, axis)
    loss = ErrorSums.of(expected, expected + random.normal(size=expected.shape)).loss("y")
    assert (loss.worst.axis, loss.worst.last) == (axis, 47)
    assert loss.worst_db < loss.sqnr_db - 20


def test_exact_outputs_do_not_inflate_a_mean():
    assert mean_db([10, 20, 200, 140]) == 15
    assert mean_db([200]) == 100
    assert mean_db([20, np.nan]) < -50
