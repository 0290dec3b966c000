"""Models whose output feeds an input at the next step."""

import numpy as np
import pytest
from nets import Net, run_model, sqnr

import quantkit
from quantkit import QuantkitError

FEEDBACK = {"state": "next"}


def slow_memory():
    """The state decays so slowly that its quantization errors accumulate."""
    net = Net((1, 6))
    rotation = np.linalg.qr(net.rng.normal(size=(8, 8)))[0] * 0.99
    kept = net.op("MatMul", net.input("state", (1, 8)), rotation)
    net.op("Add", kept, net.op("MatMul", net.x, net.weights(6, 8)), out="next")
    net.op("MatMul", "next", net.weights(8, 4), out="y")
    return net


def sequences(count, seed):
    return list(np.random.default_rng(seed).normal(size=(count, 40, 6)).astype(np.float32))


def looped(model, steps):
    state, results = np.zeros((1, 8), np.float32), []
    for step in steps:
        y, state = run_model(model, {"x": step[None], "state": state})
        results.append(y)
    return results


def test_the_report_runs_the_quantized_model_on_its_own_state():
    path, eval_sequences = slow_memory().save("y", "next"), sequences(3, seed=1)
    run = quantkit.calibrate(
        path, sequences(6, 0), eval_dataset=eval_sequences, feedback="state=next"
    )
    pair = ([looped(model, steps) for steps in eval_sequences] for model in (path, run.model_path))
    assert run.report.outputs[0].sqnr_db == pytest.approx(sqnr(*pair), abs=0.01)
    time_slices = [time_slice for time_slice in run.report.over_time if time_slice.output == "y"]
    assert [time_slice.first_step for time_slice in time_slices] == list(range(40))
    assert run.encodings.tensors["state"] == run.encodings.tensors["next"]
    assert run.encodings.tensors["state"].scale > 20 / 255  # far larger than after one step
    assert "Over time" in repr(run)
    assert "Error over time" in (run.folder / "report.html").read_text()
    assert len(run.report.plot_over_time().axes[0].lines) == 2


def test_whole_sequences_are_held_out():
    run = quantkit.calibrate(slow_memory().save("y", "next"), sequences(7, 0), feedback=FEEDBACK)
    assert (run.report.samples.calibration, run.report.samples.report) == (240, 40)


def test_a_list_of_single_steps_is_one_sequence():
    steps = np.concatenate(sequences(2, 0))[:, None]
    run = quantkit.calibrate(slow_memory().save("y", "next"), list(steps), feedback=FEEDBACK)
    assert run.report.over_time[-1].last_step == run.report.samples.report - 1 == 9


def test_mixed_precision_meets_the_limit_in_the_loop():
    path, options = slow_memory().save("y", "next"), {"feedback": FEEDBACK, "effort": "fast"}
    plain = quantkit.calibrate(path, sequences(8, 0), **options).report.outputs[0].sqnr_db
    options |= {"mixed_precision": "float", "min_sqnr": plain + 5}
    run = quantkit.calibrate(path, sequences(8, 0), **options)
    assert quantkit.gate(run)
    assert run.report.share_in_8_bits > 0


@pytest.mark.parametrize(
    ("feedback", "message"),
    [("next=state", "no input 'next'"), ("state=nxt", "Did you mean 'next'"), ("state", "INPUT=")],
)
def test_wrong_names(feedback, message):
    with pytest.raises(QuantkitError, match=message):
        quantkit.calibrate(slow_memory().save("y", "next"), sequences(1, 0), feedback=feedback)
