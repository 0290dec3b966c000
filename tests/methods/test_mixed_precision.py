"""Mixed precision: the cheapest promotion that meets the limits."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import tomli
from nets import Net, command, run_model, sqnr

import quantkit
from quantkit import QuantkitError
from quantkit.methods import fitting
from quantkit.methods.mixed_precision.order import PromotionOrder
from quantkit.targets.plan import PlanOptions
from quantkit.targets.planner import make_plan
from quantkit.targets.target import load_target

WIDTH, FRAGILE = 8, (6, 13)


def net_with_fragile_layers(layers=20):
    """Build a chain of well-conditioned layers. Two have a huge weight for an unused channel."""
    net = Net((1, WIDTH, 6, 6))
    x = net.x
    for index in range(layers):
        weight = np.linalg.qr(net.rng.normal(size=(WIDTH - 1, WIDTH - 1)))[0] * 1.05
        weight = np.pad(weight, (0, 1))
        if index in FRAGILE:
            weight[-1, 0] = 3000
        x = net.op("Conv", x, weight[..., None, None], out=f"layer{index}")
        x = net.op("Tanh", x)
    return net


def promoted_layers(run):
    return [layer.output for layer in run.report.layers if layer.float_reason or layer.bits > 8]


def search(net, **options):
    options = {"mixed_precision": "float", "min_sqnr": 20, "effort": "balanced"} | options
    options["max_overhead"] = 0  # Splitting would fix the fragile layers.
    return net.calibrate(feeds=net.feeds(40), **options)


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_two_fragile_layers_among_twenty_are_promoted_and_no_more(effort):
    net = net_with_fragile_layers()
    assert net.calibrate(feeds=net.feeds(40)).report.outputs[0].sqnr_db < 5
    run = search(net, effort=effort)
    assert promoted_layers(run) == [f"layer{index}" for index in FRAGILE]
    assert quantkit.gate(run)
    assert run.report.share_in_8_bits == 0.9
    [chosen] = (point for point in run.report.trade_off.points if point.chosen)
    assert (chosen.share_in_8_bits, chosen.promoted_layers, chosen.measured) == (0.9, 2, True)
    assert "Accuracy against multiply-adds" in (run.folder / "report.html").read_text()
    assert len(run.report.plot_trade_off().axes[0].lines) == 3


def test_the_recipe_reproduces_the_choice_with_no_search_and_can_be_edited(monkeypatch):
    net = net_with_fragile_layers()
    np.save("samples.npy", [feed["x"] for feed in net.feeds(40)])
    run = quantkit.calibrate(
        net.save(), "samples.npy", mixed_precision="float", min_sqnr=20, max_overhead=0
    )
    monkeypatch.delattr("quantkit.methods.mixed_precision.search.search_promotions")
    again = quantkit.calibrate(recipe=run.folder / "recipe.toml", out="again")
    assert again.model_path.read_bytes() == run.model_path.read_bytes()
    text = (recipe := run.folder / "recipe.toml").read_text()
    assert tomli.loads(text)["promoted"]
    recipe.write_text(text.replace("promoted = [", 'promoted = ["c0",'))
    assert "layer0" in promoted_layers(quantkit.calibrate(recipe=recipe, out="again"))
    recipe.write_text(text.replace("promoted = [", 'promoted = ["layr3",'))
    with pytest.raises(QuantkitError, match="Did you mean 'layer3'"):
        quantkit.calibrate(recipe=recipe, out="again")


def test_a_model_that_meets_the_limit_is_left_as_it_is():
    run = search(net_with_fragile_layers(3))
    assert (run.recipe.promoted, run.report.share_in_8_bits) == ((), 1)


def test_int16_keeps_every_layer_in_integers():
    net = net_with_fragile_layers(8)
    run, feed = search(net, mixed_precision="int16", min_sqnr=15), net.feeds(seed=9)[0]
    onnx.checker.check_model(run.model_path, full_check=True)
    assert not any(layer.float_reason for layer in run.report.layers)
    assert "layer6" in promoted_layers(run)
    assert any(layer.bits == 16 for layer in run.report.layers)
    assert sqnr(run_model(net.model(), feed), run_model(run.model_path, feed)) > 15


def test_one_noisy_layer_goes_to_float_before_many_tiny_ones():
    net = Net((1, 64))
    x = net.op("Gemm", net.x, net.weights(64, 64))
    for size in (64, 2, 2, 2, 2):
        x = net.op("Gemm", x, net.weights(size, 2))
    network = net.network()
    plan = make_plan(network, load_target("uint8"), PlanOptions())
    large, *tiny = (layer.weight for layer in plan.layers)
    noises = {large: 20.0} | dict.fromkeys(tiny, 1.0)
    _, first, *_ = PromotionOrder(network, plan, noises, None, True).points()
    assert large in first.names


def test_other_limits():
    net = net_with_fragile_layers(8)
    assert quantkit.gate(search(net, min_sqnr=None, min_cosine=0.995))
    net.op("Softmax", net.op("Flatten", net.op("Slice", net.nodes[-1].output[0], [0], [1], [1])))
    run = search(net, min_sqnr=None, max_drop=20, task="classification")
    assert "layer6" in promoted_layers(run)


def test_a_limit_that_cannot_be_met_writes_the_best_and_exits_1():
    net = net_with_fragile_layers()
    np.save("samples.npy", [feed["x"] for feed in net.feeds(40)])
    options = ["--mixed-precision=float", "--min-sqnr=20", "--max-float-layers=1", "--effort=fast"]
    done = command("calibrate", "--model", net.save(), "--dataset", "samples.npy", *options)
    assert (done.returncode, "No promotion" in done.stderr) == (1, True)
    assert not quantkit.load("quantkit-out").report.trade_off.met


def test_the_search_takes_a_few_reconstructions_for_any_number_of_layers(monkeypatch):
    calls, reconstruct = [], fitting.reconstruct
    monkeypatch.setattr(fitting, "reconstruct", lambda *args: calls.append(1) or reconstruct(*args))
    run = search(net_with_fragile_layers(40), min_sqnr=28)
    assert 2 < len(promoted_layers(run)) < 40
    assert len(calls) <= 8


def test_a_target_without_float_results_quantizes_every_integer_layer():
    run = search(net_with_fragile_layers(8), target="rk3588", min_sqnr=32)
    quantized = [layer.output for layer in run.report.layers if not layer.float_reason]
    assert set(quantized) <= run.encodings.tensors.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_sqnr": None}, "needs --min-sqnr"),
        ({"mixed_precision": "int16", "target": "rk3588"}, "cannot promote to int16"),
        ({"mixed_precision": None, "promoted": ["x"]}, "Give --mixed-precision"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(QuantkitError, match=message):
        search(net_with_fragile_layers(2), **options)
    assert not Path("quantkit-out").exists()
