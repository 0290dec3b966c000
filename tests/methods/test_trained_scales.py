import shutil

import numpy as np
import onnx
import pytest
from nets import Net, mixed_net, run_model, sqnr
from onnx import numpy_helper

import quantkit
from quantkit import QuantkitError
from quantkit.quant.encoding import Encoding, QuantSpec
from quantkit.quant.trained import held_encoding
from quantkit.run.stored_model import stored_encodings


def rounded(net, x, scale, zero=None, out=None, **axis):
    scale = np.asarray(scale, np.float32)
    parameters = (
        net.const(scale),
        net.const(np.zeros(scale.shape, np.int8) if zero is None else zero),
    )
    integers = net.op("QuantizeLinear", x, *parameters, **axis)
    return net.op("DequantizeLinear", integers, *parameters, out=out, **axis)


def trained_conv(net, x, inputs, outputs, per_channel=False, steps=127):
    """Return the convolution's result, and the integers of its weight."""
    weight = net.weights(outputs, inputs, 3, 3) * np.geomspace(0.5, 2, outputs)[:, None, None, None]
    scale = np.abs(weight).max(axis=(1, 2, 3) if per_channel else None) / steps
    integers = np.rint(weight.astype("f4").T / scale.astype("f4")).T.clip(-128, 127)
    return net.op("Conv", x, rounded(net, weight, scale, axis=0), pads=[1] * 4), integers


def two_layers(between=lambda net, x: rounded(net, net.op("Relu", x), 1 / 64), **options):
    net = Net()
    first, integers = trained_conv(net, rounded(net, net.x, 1 / 100), 3, 8, **options)
    second, _ = trained_conv(net, between(net, first), 8, 4, **options)
    net.op("Identity", second, out="y")
    return net, integers


def has_weight(run, integers):
    stored = map(numpy_helper.to_array, onnx.load(run.model_path).graph.initializer)
    return any(np.array_equal(each, integers) for each in stored)


def agreement(net, run):
    [feed] = net.feeds(1, seed=9)
    return sqnr(*(run_model(model, feed)[0] for model in ("model.onnx", run.model_path)))


def activation_scales(run):
    return {each.scale for each in stored_encodings(run).tensors.values()}


def reasons(run):
    return [each.reason for each in run.report.trained_scales.changed]


@pytest.mark.parametrize("target", ["uint8", "tflite"])
def test_a_quantized_model_comes_back_with_the_same_results(target):
    net = mixed_net()
    shutil.copy(net.calibrate(target=target, out="first").model_path, "given.onnx")
    run = quantkit.calibrate("given.onnx", net.feeds(8, seed=5), target=target)
    assert (reasons(run), run.report.trained_scales.calibrated) == ([], 0)
    [feed] = net.feeds(1, seed=9)
    assert np.array_equal(*(run_model(model, feed)[0] for model in ("given.onnx", run.model_path)))
    assert run.report.outputs[0].sqnr_db > 100  # The reference is the given model.


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_only_what_has_no_scale_is_calibrated(effort):
    net, integers = two_layers(per_channel=True, steps=90)
    run = net.calibrate(target="tflite", effort=effort)
    assert has_weight(run, integers)
    assert {float(np.float32(1 / 100)), 1 / 64} < activation_scales(run)
    result = run.report.trained_scales
    assert (result.kept, result.calibrated, result.changed) == (4, 1, [])
    assert agreement(net, run) > 33
    assert "4 scales kept" in repr(run)
    assert quantkit.export(run, "tflite")


def test_a_weight_is_not_taken_for_one_with_half_its_scale():
    net, integers = Net(), np.arange(-108, 108).reshape(8, 3, 3, 3)
    x = rounded(net, net.x, 1 / 127)
    net.op("Add", *(net.op("Conv", x, rounded(net, integers * s, s)) for s in (1 / 512, 1 / 256)))
    assert not reasons(net.calibrate(target="tflite"))


def test_int8_becomes_uint8_by_its_zero_point():
    net, integers = two_layers(steps=90)
    run = net.calibrate()
    assert has_weight(run, integers + 128) or has_weight(run, integers + 127)
    assert not reasons(run)


def test_a_quantizer_that_stands_for_a_relu_still_clips():
    net, _ = two_layers(lambda net, x: rounded(net, x, 1 / 64, np.uint8(0)))
    run = net.calibrate(target="int8-symmetric")
    assert any("cannot have its scale" in reason for reason in reasons(run))
    assert agreement(net, run) > 28


def test_a_name_stays_on_the_clipped_value_so_that_compare_finds_no_gap():
    net, _ = two_layers(lambda net, x: rounded(net, x, 1 / 64, np.uint8(0)))
    comparison = quantkit.compare("model.onnx", net.calibrate(target="tflite"), net.feeds(2))
    assert len(comparison.tensors) == 2
    assert min(gap.sqnr_db for gap in comparison.tensors) > 30


def test_scales_in_float16_are_kept():
    net = Net(opset=19, dtype=np.float16)
    trained_conv(net, rounded(net, net.x, 1 / 128), 3, 8, per_channel=True)
    run = net.calibrate(target="tflite")
    assert (run.report.trained_scales.kept, reasons(run)) == (2, [])


@pytest.mark.parametrize("target", ["uint8", "tflite"])
def test_a_float_layer_with_one_weight_a_channel_has_no_trained_scale(target):
    net = Net()
    net.conv(rounded(net, net.x, 1 / 100), 3, 3, kernel=1, group=3)
    run = net.calibrate(target=target)
    assert (run.report.trained_scales.kept, reasons(run)) == (1, [])


def test_a_mean_that_is_always_zero_passes_the_check_of_the_export():
    net = Net((1, 64, 16))
    x = rounded(net, net.x, 0.037)
    shuffled = net.op("Gather", x, net.rng.permutation(16), axis=2)
    mean = net.op("ReduceMean", rounded(net, net.op("Sub", x, shuffled), 0.037), axes=[2])
    net.op("Add", rounded(net, mean, 2e-9), x)
    assert quantkit.export(net.calibrate(target="tflite"), "tflite", allow_unfit=True)


def test_inspect_shows_what_a_chip_makes_of_it():
    net, _ = two_layers()
    net.op("MatMul", "y", "y")
    fits = quantkit.inspect(net.save(), target="rv1126,uint8").targets
    assert [bool(fit.refusals) for fit in fits] == [True, False]
    assert quantkit.inspect("model.onnx", target="rv1126").refusals == fits[0].refusals
    assert quantkit.inspect("model.onnx").target is None


def test_a_quantizer_that_cuts_nothing_leaves_no_operator():
    net, _ = two_layers(lambda net, x: rounded(net, x, 1 / 8))
    run = net.calibrate(target="tflite")
    assert [node.op_type for node in onnx.load(run.folder / "model.float.onnx").graph.node] == [
        "Conv"
    ] * 2


def test_a_scale_reaches_up_through_a_pool():
    def between(net, x):
        pooled = net.op("MaxPool", net.op("Relu", x), kernel_shape=[2, 2], strides=[2, 2])
        return rounded(net, pooled, 1 / 128)

    net, _ = two_layers(between)
    assert len(activation_scales(net.calibrate(target="tflite"))) == 3


def test_a_batch_norm_folds_into_the_scales_and_keeps_the_integers():
    gains = np.linspace(0.3, 1.7, 8)

    def between(net, x):
        normalized = net.op("BatchNormalization", x, gains, gains / 9, gains / 7, gains)
        return rounded(net, net.op("Relu", normalized), 1 / 32)

    net, integers = two_layers(between, steps=101)
    run = net.calibrate(target="tflite")
    assert has_weight(run, integers)
    assert not reasons(run)


def test_minus_128_is_narrowed_and_reported():
    net, integers = two_layers(per_channel=True, steps=127.9)
    run = net.calibrate(target="tflite")
    assert integers.min() == -128
    assert has_weight(run, integers.clip(-127))
    assert "-128" in reasons(run)[0]


def test_scales_per_channel_are_fitted_again_for_a_chip_with_one():
    net, _ = two_layers(per_channel=True)
    run = net.calibrate(effort="balanced", feeds=net.feeds(24))
    assert ["for each channel" in reason for reason in reasons(run)] == [True, True]
    assert run.report.trained_scales.kept == 2
    assert next(step.kept for step in run.report.steps if step.step == "refit")
    assert agreement(net, run) > 30


def test_all_scales_are_given_up_only_where_that_clearly_helps():
    net, gains = Net(), np.geomspace(0.01, 2, 8)[:, None, None, None]
    first, second = net.weights(8, 3, 3, 3) * gains, net.weights(8, 1, 3, 3) / gains
    x = rounded(net, net.x, 1 / 127)
    for weight, group in ((first, 1), (second, 8)):
        scale = np.abs(weight).max(axis=(1, 2, 3)) / 127
        x = net.op("Conv", x, rounded(net, weight, scale, axis=0), group=group)
    options = {"effort": "balanced", "feeds": net.feeds(24)}
    assert agreement(net, net.calibrate(skip_steps="recalibrate", **options)) < 15
    run = net.calibrate(**options)
    assert agreement(net, run) > 23
    assert any("all tensors again" in reason for reason in reasons(run))


def test_mixed_precision_aims_at_the_given_model_and_reports_what_it_frees():
    net, _ = two_layers(per_channel=True)
    rounded(net, "y", 1 / 8, out="z")
    options = {"target": "tflite", "mixed_precision": "float"}
    run = net.calibrate(min_sqnr=40, **options)
    assert not run.recipe.promoted
    promoted = list(run.encodings.tensors)
    result = net.calibrate(promoted=promoted, **options).report.trained_scales
    assert (result.kept, len(result.changed)) == (0, 5)


def test_a_model_that_its_own_quantizers_ruin_does_not_ship():
    net, _ = two_layers()
    rounded(net, "y", 20, out="z")
    report = net.calibrate(
        target="tflite", feeds=net.feeds(8), eval_dataset=net.feeds(20, 2)
    ).report
    assert "given-model" in [reason.kind for reason in report.reasons]


def test_ports_in_integers_and_moves_between_a_pair():
    net = Net(dtype=np.float32)
    net.inputs.clear()
    pixels = net.op(
        "DequantizeLinear", net.input("x", (1, 3, 12, 12), np.uint8), 1 / 255, np.uint8(0)
    )
    integers = net.op("QuantizeLinear", trained_conv(net, pixels, 3, 4)[0], 1 / 32, np.int8(0))
    limited = net.op("Transpose", net.op("Clip", integers, np.int8(-9), np.int8(60)))
    net.op(
        "QuantizeLinear",
        net.op("DequantizeLinear", limited, 1 / 32, np.int8(0)),
        1 / 16,
        np.int8(3),
    )
    feeds = [np.random.default_rng(i).integers(0, 256, (1, 3, 12, 12), np.uint8) for i in range(6)]
    run = net.calibrate(feeds=feeds)
    given, actual = (
        run_model(model, {"x": feeds[0]})[0] for model in ("model.onnx", run.model_path)
    )
    assert np.abs((given - 3) / 16 - actual).max() <= 1 / 16


def test_weights_alone_in_integers_make_a_float_model():
    net = Net()
    trained_conv(net, net.x, 3, 4)
    run = net.calibrate()
    assert run.report.trained_scales is None
    assert agreement(net, run) > 30


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net: net.op("DynamicQuantizeLinear", net.x, out=["q", "s", "z"]), "DynamicQuant"),
        (
            lambda net: net.op("QuantizeLinear", net.x, net.op("ReduceMax", net.x, keepdims=0)),
            "computes its scale at run time",
        ),
        (lambda net: net.op("Neg", net.op("QuantizeLinear", net.x, 0.1, np.int8(0))), "Neg"),
        (lambda net: rounded(net, net.x, 0), "not above 0"),
    ],
)
def test_what_is_no_plain_qdq_model_is_refused_by_name(build, message):
    build(net := Net())
    with pytest.raises(QuantkitError, match=rf"model\.onnx: .*{message}"):
        net.calibrate()


@pytest.mark.parametrize(
    ("given", "spec", "zero_point"),
    [
        (Encoding(0.1, -3, "int8"), QuantSpec(), 125),
        (Encoding(0.1, 0, "uint8"), QuantSpec(signed=True), -128),
        (Encoding(0.1, 128, "uint8"), QuantSpec(signed=True, symmetric=True), 0),
        (Encoding(0.1, 0, "uint8"), QuantSpec(signed=True, symmetric=True), None),
        (Encoding(0.1, 0, "uint8"), QuantSpec(16, signed=True, symmetric=True), 0),
        (Encoding(0.1, 0, "int16"), QuantSpec(), None),
        (Encoding(0.1, 0, "int8"), QuantSpec(power_of_two=True), None),
        (Encoding(0.1, 0, "uint8"), QuantSpec(fixed=(1 / 256, 0)), None),
    ],
)
def test_which_encodings_a_target_holds(given, spec, zero_point):
    held = held_encoding(given, spec)
    assert (held and held.zero_point) == zero_point
