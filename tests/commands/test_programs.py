"""Programs as users write them, on models of one layer."""

import numpy as np
import pytest
from nets import Net

import quantkit
from quantkit import QuantkitError

SAMPLES = np.random.default_rng(0).normal(size=(28, 1, 16)).astype(np.float32)


def layer(activation="Identity", shape=(1, 16), **options):
    net = Net(shape, **options)
    net.op(activation, net.op("MatMul", net.x, net.weights(16, 16)), out="y")
    return net.model()


def calibrate(program, models=None, **options):
    options = {"eval_dataset": list(SAMPLES[16:]), "effort": "fast", "pipeline": program} | options
    return quantkit.calibrate(models or {"a": layer()}, list(SAMPLES[:16]), **options)


def scores(models, sample):
    for model in models.values():
        [sample] = model.run(None, {"x": sample})
    return sample


def best(models, sample):
    return int(scores(models, sample).argmax())


def error(answer, label):
    return float(np.abs(answer - label).mean())


def test_a_program_may_keep_its_models_and_change_its_sample_and_its_last_answer():
    kept, answer = {}, np.zeros((1, 16))

    def untidy(models, sample):
        sample *= 2
        answer[:] = scores(kept.setdefault("models", models), sample)
        return answer

    first, second = (
        calibrate(program, task=error, lower_is_better=True).report
        for program in (untidy, lambda models, sample: scores(models, sample * 2))
    )
    assert first.task.metrics[0].drop == pytest.approx(second.task.metrics[0].drop)
    assert first.pipeline.changed_count == 12


def test_remembered_answers_are_refused():
    known = {}

    def remembering(models, sample):
        if sample.tobytes() not in known:
            known[sample.tobytes()] = best(models, sample)
        return known[sample.tobytes()]

    with pytest.raises(QuantkitError, match=r"item 0: .* fewer calls to the model 'a'"):
        calibrate(remembering)


def test_changed_answers_do_not_ship_by_their_sqnr():
    def digits(models, sample):  # The first sample's answer shows the least noise.
        values = scores(models, sample)
        return str(values.tolist()) if np.array_equal(sample, SAMPLES[16]) else str(sample[0, 0])

    report = calibrate(digits, task="accuracy").report
    assert report.outputs[0].sqnr_db > 30
    assert (report.pipeline.changed_count, report.decision) == (1, "check first")


def test_labels_that_fit_no_better_than_a_guess_pass_no_gate():
    run = calibrate(lambda models, sample: best(models, sample) % 2, labels=[0] * 6 + [1] * 6)
    assert "guessing scores" in run.report.verdict
    assert not quantkit.gate(run, max_drop=50)


def test_an_error_of_each_answer_is_weighed_against_another_samples_answer():
    def noise(models, sample):
        return scores(models, sample) * 1000 % 1

    options = {"task": error, "lower_is_better": True}
    assert calibrate(scores, **options).report.decision == "ship"
    assert calibrate(noise, **options).report.decision == "do not ship"
    assert "give --lower-is-better" in calibrate(noise, task=error).report.verdict


def test_a_metric_may_need_answers_of_their_labels_sizes():
    def some(models, sample):
        return (scores(models, sample)[0, : 1 + sample.argmax()] > 0).tolist()

    def share(answers, labels):
        pairs = (zip(*pair, strict=True) for pair in zip(answers, labels, strict=True))
        return np.mean([found == true for pair in pairs for found, true in pair])

    metric = calibrate(some, metric=share).report.task.metrics[0]
    assert (metric.float_value, metric.chance_value) == (1, None)


def test_a_call_may_have_no_rows_or_a_mask_of_infinities():
    net = Net(("n", 16))
    masked = net.op("Add", net.op("MatMul", net.x, net.weights(16, 16)), net.input("mask", (16,)))
    net.op("Softmax", masked)

    def program(models, sample):
        mask = np.float32([0] * 8 + [-np.inf] * 8)
        feeds = ({"x": sample[:rows], "mask": mask} for rows in (0, 1))
        return [models["a"].run(None, feed)[0].argmax(1).tolist() for feed in feeds]

    report = calibrate(program, {"a": net.model()}).report
    assert [(each.calls, each.kept_calls) for each in report.pipeline.models] == [(32, 16)]
    assert report.outputs[0].sqnr_db > 25


def test_an_error_names_a_call_by_its_sample():
    def program(models, sample):
        return best(models, sample) + best(models, sample.repeat(2, 0))

    with pytest.raises(QuantkitError, match=r"but item \d+, call 1 and item \d+, call 2 differ"):
        calibrate(program, {"a": layer(shape=("n", 16))}, target="tflite")


@pytest.mark.parametrize(
    ("activation", "dtype", "target"),
    [("Identity", np.float16, "uint8"), ("Sigmoid", np.float32, "tflite-16x8")],
)
def test_float16_and_fixed_scales_are_shared(activation, dtype, target):
    models = {"a": layer(activation, dtype=dtype), "b": layer(dtype=dtype)}
    run = calibrate(lambda both, x: best(both, x.astype(dtype)), models, target=target)
    assert [each.encoding for each in run.report.pipeline.handovers] == ["shared"]


def test_a_fixed_scale_is_not_forced_on_an_input_that_also_gets_larger_values():
    def twice(models, sample):
        return best(models, scores(models, sample))

    run = calibrate(twice, {"a": layer("Sigmoid")}, target="tflite")
    assert [each.encoding for each in run.report.pipeline.handovers] == ["converted"]
    assert run.report.outputs[0].sqnr_db > 30


def test_wrong_inputs_are_blamed_on_the_program():
    net = Net((1, 1, 4, 4))
    net.conv(net.conv(net.x, 1, 8), 8, 4)
    net.save(path="my model.v2.onnx")
    run = calibrate(lambda one, x: best(one, x.reshape(1, 1, 4, 4) / 999), "my model.v2.onnx")
    [finding] = [x for x in run.models["model"].report.findings if x.kind == "normalization"]
    assert finding.mend.startswith("Make the program")
