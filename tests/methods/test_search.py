"""A step is kept only if it helps."""

from dataclasses import replace

import numpy as np
import pytest
from nets import IMAGE, Net, plain_net

from quantkit.methods.search import search


def test_fisher_weighted_ranges_clip_a_channel_that_hardly_matters():
    net, gains = Net(), np.array([50.0] + [1] * 7)
    hidden = net.op("Relu", net.conv(net.x, 3, 8, 1, gains=gains))
    net.op("Conv", hidden, net.weights(4, 8, 1, 1) / gains[:, None, None] ** 3)
    options = {"feeds": net.feeds(24), "eval_dataset": net.feeds(seed=5), "effort": "balanced"}
    runs = [net.calibrate(skip_steps=steps, **options) for steps in ("equalize", "equalize,ranges")]
    assert runs[0].report.steps[1].kept
    assert runs[0].report.outputs[0].sqnr_db > runs[1].report.outputs[0].sqnr_db + 3


def test_harmful_steps_are_dropped_and_the_fast_result_is_kept(monkeypatch):
    def harmful_reconstruction(network, plan, encodings, *_):
        zeroed = {
            n: replace(array, integers=0 * array.integers)
            for n, array in encodings.constants.items()
        }
        return replace(encodings, constants=zeroed)

    def harmful_factors(noises, lowest, highest):
        return np.clip(np.where(np.arange(len(lowest)) % 2, 0.01, 1), lowest, highest)

    net = plain_net()
    fast = net.calibrate().model_path.read_bytes()
    monkeypatch.setattr("quantkit.methods.fitting.reconstruct", harmful_reconstruction)
    monkeypatch.setattr("quantkit.methods.equalization.solve_factors", harmful_factors)
    monkeypatch.setattr("quantkit.methods.search.FISHER_CLIP_PENALTY", 1e-6)
    run = net.calibrate(effort="balanced")
    assert [trial.step for trial in run.report.steps] == ["equalize", "ranges", "refit"]
    assert all(t.after_db < t.before_db and not t.kept for t in run.report.steps)
    assert run.model_path.read_bytes() == fast
    assert repr(run.report).count("dropped") == 3


def test_no_step_is_fitted_to_the_validation_set(monkeypatch):
    seen = []

    def watched(start, rules, fitter, evaluator):
        seen.extend({sample.name for sample in each.samples.items} for each in (fitter, evaluator))
        return search(start, rules, fitter, evaluator)

    monkeypatch.setattr("quantkit.commands.calibrate.search", watched)
    plain_net().calibrate(feeds=plain_net().feeds(48), effort="balanced")
    fitting, validation = seen
    assert (len(fitting), len(validation), len(fitting | validation)) == (37, 5, 42)


def test_with_too_few_samples_to_validate_nothing_is_tried():
    [trial] = plain_net().calibrate(feeds=plain_net().feeds(3), effort="balanced").report.steps
    assert (trial.kept, trial.note) == (False, "fewer than 4 samples")


def test_max_tries_more_and_keeps_the_best():
    steps = plain_net().calibrate(feeds=plain_net().feeds(16), effort="max").report.steps
    reconstructions = [trial for trial in steps if trial.step.startswith("refit")]
    assert len(reconstructions) >= 3
    assert [t for t in reconstructions if t.kept][-1].after_db == max(
        trial.after_db for trial in reconstructions
    )


def test_a_confident_two_class_model_is_scored_by_its_logits():
    """Its probabilities round to 0 and 1 with or without the step, so they show no difference."""
    net, gains = Net((1, 16)), np.geomspace(0.01, 1, 8)
    hidden = net.op("Relu", net.op("Gemm", net.x, net.weights(16, 8) * gains))
    net.op("Softmax", net.op("Gemm", hidden, net.weights(8, 2) / gains[:, None], [15.0, -15.0]))
    trial = net.calibrate(feeds=net.feeds(39), effort="balanced").report.steps[0]
    assert (trial.step, trial.kept) == ("equalize", True)
    assert trial.after_db > trial.before_db + 5


@pytest.mark.parametrize("shape", [(1, 3, "h", "w"), None])
def test_the_size_of_the_evaluation_samples_does_not_change_the_model(shape):
    net = plain_net(shape)
    net.shapes["x"] = IMAGE
    files = {
        net.calibrate(
            feeds=net.feeds(48),
            eval_dataset=[{"x": np.ones((1, 3, side, side), np.float32)}],
            effort="balanced",
            no_cache=True,
        ).model_path.read_bytes()
        for side in (6, 640)
    }
    assert len(files) == 1
