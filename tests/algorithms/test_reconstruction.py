from pathlib import Path

import numpy as np
import pytest
from nets import Net, plain_net
from scipy import ndimage

from quantkit.algorithms.reconstruction.gptq import gptq, gptq_with_refinement
from quantkit.algorithms.reconstruction.moments import Moments, Rows
from quantkit.algorithms.reconstruction.regression import regress
from quantkit.graph.session import Session
from quantkit.quant.spec import QuantSpec
from quantkit.simulate.activation_store import ActivationStore


def smooth(net, count, seed):
    """Like real data, neighbouring values are alike; that is what lets errors cancel."""
    blurred = [
        ndimage.gaussian_filter(feed["x"], 3, mode="wrap") for feed in net.feeds(count, seed)
    ]
    return [{"x": values / np.abs(values).max()} for values in blurred]


def sqnr_of(net, feeds, others, **options):
    return net.calibrate(feeds=feeds, eval_dataset=others, **options).report.outputs[0].sqnr_db


@pytest.mark.parametrize(
    ("op", "data", "weight", "attributes"),
    [
        ("Conv", (1, 4, 16, 16), (8, 4, 3, 3), {"strides": [2, 2], "pads": [1] * 4}),
        ("Conv", (1, 4, 16, 16), (8, 2, 3, 3), {"group": 2, "dilations": [2, 2]}),
        ("Conv", (1, 8, 16, 16), (8, 1, 5, 5), {"group": 8}),
        ("Conv", (1, 4, 200), (8, 4, 7), {}),
        ("Conv", (1, 2, 6, 8, 8), (8, 2, 3, 3, 3), {}),
        ("ConvTranspose", (1, 8, 10, 10), (8, 8, 4, 4), {"strides": [2, 2]}),
        ("Gemm", (40, 32), (8, 32), {"transB": 1}),
        ("MatMul", (2, 40, 32), (32, 8), {}),
    ],
)
def test_the_refit_helps_every_kind_of_layer_with_eight_samples(op, data, weight, attributes):
    """One output channel is far stronger than the rest, and matters no more than they do."""
    net, gains = Net(data), np.array([40.0] + [1] * 7)
    axis = int(op in ("ConvTranspose", "MatMul"))
    values = np.moveaxis(np.moveaxis(net.weights(*weight), axis, -1) * gains, -1, axis)
    net.op("Clip", net.op(op, net.x, values, **attributes), -0.5, 0.5)
    feeds, others = smooth(net, 8, 1), smooth(net, 8, 2)
    refitted = sqnr_of(net, feeds, others, effort="balanced", skip_steps="equalize,ranges")
    assert refitted > sqnr_of(net, feeds, others) + 3


@pytest.mark.parametrize("method", [gptq, gptq_with_refinement])
def test_feedback_beats_rounding_to_nearest_and_knows_its_error(method):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2, 100, 500)).cumsum(axis=1)
    hessian = inputs @ inputs.swapaxes(1, 2)
    factor = np.linalg.cholesky(hessian[:, ::-1, ::-1])[:, ::-1, ::-1]
    exact = rng.uniform(0, 255, (2, 100, 5))
    codes, errors = method(exact, factor, 255)

    def error(rounded):
        return np.einsum("pio,pij,pjo->po", exact - rounded, hessian, exact - rounded)

    assert np.array_equal(codes, codes.clip(0, 255).round())
    assert errors == pytest.approx(error(codes))
    assert errors.sum() < error(exact.round()).sum() / 10


def test_a_clipped_weight_is_made_up_for_by_its_twin():
    factor = np.linalg.cholesky(np.array([[[1, 0.999], [0.999, 1]]]))[:, ::-1, ::-1]
    codes, _ = gptq_with_refinement(np.array([[[100.0], [300.0]]]), factor, 255)
    assert codes.ravel().tolist() == [145, 255]


def fitted_twins(values, is_minor=True):
    """The moments of a layer that adds two inputs, which are rounded to [0, 1]."""
    data, count = QuantSpec().encoding(0, 1), values.shape[-1]
    matrices = np.ones((1, 1, 2), np.float32)
    by_row = np.ones((1, 1, count)), np.arange(count), np.full(count, is_minor)
    rows = Rows(data.quantize(values), matrices @ values, *by_row)
    return Moments.of(rows, matrices, None, data), data.scale


def test_a_few_rows_that_were_clipped_by_far_bend_the_fit_only_if_they_matter():
    values = np.random.default_rng(0).random((1, 2, 1000), np.float32)
    values[0, 0, ::40] = 30
    assert regress(*fitted_twins(values)).weights.ravel() == pytest.approx([1, 1], abs=0.01)
    assert regress(*fitted_twins(values, is_minor=False)).weights.max() > 2


def test_the_few_rows_of_sparse_data_all_count():
    values = np.zeros((1, 2, 1000), np.float32)
    values[..., ::25] = np.random.default_rng(0).random((2, 40))
    moments, _ = fitted_twins(values)
    assert moments.hessian[0] == pytest.approx(values[0] @ values[0].T / 1000, rel=0.01)


@pytest.mark.parametrize("value", [0, 0.7])
def test_a_singular_gram_matrix_is_safe(value):
    net = plain_net()
    feeds = [{"x": np.full((1, 3, 12, 12), value, np.float32)}] * 8
    assert sqnr_of(net, feeds, feeds, effort="balanced") > 35


def test_a_wide_layer_with_one_row_a_sample_is_not_overfitted():
    net = Net((1, 300))
    net.op(
        "Gemm", net.op("Relu", net.op("Gemm", net.x, net.weights(300, 300))), net.weights(300, 50)
    )
    feeds, others = net.feeds(8), net.feeds(64, seed=5)
    run = net.calibrate(feeds=feeds, eval_dataset=others, effort="balanced")
    trial = run.report.steps[-1]
    assert (trial.step, trial.after_db > trial.before_db - 1.5) == ("refit", True)


def chain(depth, shape=(1, 3, 8, 8)):
    net = Net(shape)
    x = net.x
    for _ in range(depth):
        x = net.swish(net.conv(x, 3, 3))
    return net


def test_each_layer_is_run_a_fixed_number_of_times(monkeypatch):
    sizes = []

    def counted(model):
        sizes.append(sum(node.op == "Conv" for node in model.nodes))
        return Session(model)

    monkeypatch.setattr("quantkit.algorithms.reconstruction.reconstruct.Session", counted)
    chain(12).calibrate(effort="balanced")
    assert 12 < sum(sizes) <= 2 * 12


def test_spilling_to_disk_changes_nothing(monkeypatch):
    net, saved, save = chain(3, (1, 3, 64, 64)), [], np.save
    feeds = net.feeds(16)
    roomy = net.calibrate(feeds=feeds, effort="balanced").model_path.read_bytes()
    monkeypatch.setattr(np, "save", lambda file, array: saved.append(file) or save(file, array))
    tight = net.calibrate(feeds=feeds, effort="balanced", max_memory="1MiB")
    assert len(saved) > len(feeds)
    assert tight.model_path.read_bytes() == roomy


def test_a_stream_holds_no_more_than_its_budget():
    stream, array = ActivationStore(3, 250, Path()), np.arange(100, dtype=np.uint8)
    for sample in range(3):
        stream.put(sample, {"a": array + sample})
    assert len(list(Path().iterdir())) == 1
    assert [stream.get(sample, ["a"])["a"][0] for sample in range(3)] == [0, 1, 2]
    stream.keep_only(2, [])
    assert not list(Path().iterdir())


def test_a_layer_too_wide_for_the_memory_is_rounded_to_nearest(caplog):
    net = Net((1, 3000))
    net.op("Gemm", net.x, net.weights(3000, 4), out="y")
    run = net.calibrate(effort="balanced", max_memory="64MiB")
    assert "'y_node' is too wide to refit" in caplog.text
    assert run.report.layers[0].float_reason is None
