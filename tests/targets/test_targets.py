"""The built-in targets, and targets that a user declares."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import Net, command, mixed_net, plain_net, run_model, sqnr

import quantkit
from quantkit import QuantkitError
from quantkit.targets.target import BUILT_IN, load_target


def quantizers(run):
    return run.encodings.tensors.values()


def one_target_for_each_arithmetic():
    targets = map(load_target, reversed(BUILT_IN))
    return sorted({(each.specs, each.rounds): each.name for each in targets}.values())


@pytest.mark.parametrize("name", one_target_for_each_arithmetic())
def test_reconstruction_helps_on_every_target_and_the_report_is_true(name):
    net, target = mixed_net(), load_target(name)
    others = net.feeds(8, seed=5)
    options = {"feeds": net.feeds(48), "eval_dataset": others, "target": name}
    fast, run = (net.calibrate(effort=effort, **options) for effort in ("fast", "balanced"))
    assert run.report.outputs[0].sqnr_db > fast.report.outputs[0].sqnr_db + 0.5
    assert [step.kept for step in run.report.steps if step.step == "refit"] == [True]
    onnx.checker.check_model(run.model_path, full_check=True)
    pair = ([run_model(model, feed) for feed in others] for model in (net.model(), run.model_path))
    assert sqnr(*pair) == pytest.approx(run.report.outputs[0].sqnr_db, abs=0.01)
    weights = [tensor for tensor in quantizers(run) if tensor.role == "weight"]
    assert {tensor.type for tensor in weights} == {
        integers.removesuffix("-symmetric").replace("int7", "int8")  # ONNX has no 7-bit type.
        for integers in (target.weights, target.first_and_last_weights)
        if integers
    }
    assert {tensor.axis is None for tensor in weights} == {target.weight_scales == "tensor"}
    assert quantkit.load(run.folder).encodings.target == target


def test_a_scale_for_each_channel_beats_one_for_all():
    fine, coarse = (mixed_net().calibrate(target=t) for t in ("rk3588", "rk3588-per-tensor"))
    assert fine.report.layers[0].weight_db > coarse.report.layers[0].weight_db + 3
    data, weight, bias = (fine.encodings.tensors[name].scale for name in ("x", "c0", "c1"))
    assert np.array_equal(np.float32(data) * np.float32(weight), np.float32(bias))


def test_rockchip_never_gets_the_middle_zero_point_or_a_tiny_scale():
    net = Net()
    even = np.stack([[-1.28, 0, 1.27], [-1.28e-9, 0, 1.27e-9]])[..., None, None]
    net.op("Conv", net.x, net.const(even, "w"))
    feeds = [{"x": np.linspace(-1.28, 1.27, 432, dtype=np.float32).reshape(1, 3, 12, 12)}]
    plain = net.calibrate(feeds=feeds, observer="minmax")
    assert [plain.encodings.tensors[name].zero_point for name in "xw"] == [128, 128]
    run = net.calibrate(feeds=feeds, observer="minmax", target="rk3588")
    assert 128 not in np.hstack([tensor.zero_point for tensor in quantizers(run)])
    assert max(scales := run.encodings.tensors["w"].scale) <= 16384 * min(scales)


def test_the_gate_takes_the_worse_of_two_figures():
    run = mixed_net().calibrate(target="rk3588", holdout=2)
    figures = sorted(out.sqnr_db for out in (*run.report.outputs, *run.report.fused_outputs))
    assert figures[0] < figures[1]
    assert "Fused" in repr(run.report)
    assert quantkit.gate(run, min_sqnr=figures[0] - 0.001).checks[-1].passed
    assert not quantkit.gate(run, min_sqnr=figures[0] + 0.001).checks[-1].passed


def test_ncnn_quantizes_only_layer_inputs():
    run = mixed_net().calibrate(target="ncnn")
    graph = onnx.load(run.model_path).graph
    quantized = {
        name for name, tensor in run.encodings.tensors.items() if tensor.role == "activation"
    }
    readers = {n.op_type for n in graph.node if quantized.intersection(n.input[:2])}
    assert (len(quantized), readers) == (5, {"Conv", "Gemm", "QuantizeLinear"})
    assert not np.hstack([tensor.zero_point for tensor in quantizers(run)]).any()
    assert run.report.float_nodes == []


def test_rv1126_gets_an_old_opset_and_fixed_shapes():
    net = Net(("n", 4, 6, 6), opset=20)
    net.shapes["x"] = (1, 4, 6, 6)
    a, b = net.op("Split", net.conv(net.x, 4, 4), axis=1, num_outputs=2, out=["a", "b"])
    a = net.op("Resize", net.op("Softmax", net.op("HardSwish", a), axis=1), "", [1.0, 1, 2, 1])
    b = net.op("Unsqueeze", net.op("ReduceMean", net.op("Mish", b), [2], keepdims=0), [2])
    y = net.op("LayerNormalization", net.op("Gelu", net.op("Add", a, b)), np.ones(6), np.ones(6))
    net.op("Softmax", net.op("Reshape", y, [1, 24, 6], allowzero=0))
    run = net.calibrate(target="rv1126")
    model = onnx.load(run.model_path)
    assert (model.opset_import[0].version, model.ir_version) == (12, 6)
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    assert run.report.rewrites[-1].sqnr_db > 100


def test_inspect_says_what_a_chip_would_refuse():
    net = plain_net((1, 3, "h", "w"))
    found = net.op("NonZero", net.op("GridSample", "y", np.zeros((1, 2, 2, 2))))
    net.op("MatMul", net.op("Cast", net.op("Transpose", found), to=1), net.weights(4, 2))
    refusals = quantkit.inspect(net.save(), target="rv1126").refusals
    assert [
        word in text
        for word, text in zip(("GridSample", "NonZero", "fixed shapes"), refusals, strict=True)
    ] == [True] * 3
    assert quantkit.inspect(net.save()).refusals == []
    with pytest.raises(QuantkitError, match="rk3588 cannot run NonZero"):
        net.calibrate(feeds=plain_net().feeds(), target="rk3588")


def test_a_printed_target_can_be_edited_and_used():
    assert command("targets").stdout.count("\n") == len(BUILT_IN)
    Path("mine.toml").write_text(
        command("targets", "RK3588").stdout.replace('s = "uint8"', 's = "int8"')
    )
    run = mixed_net().calibrate(target="mine.toml")
    assert {tensor.type for tensor in quantizers(run)} == {"int8", "int32"}
    assert run.report.outputs[0].sqnr_db > 15


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('like = "npu"', "`like` must be one of"),
        ('weight_scales = "row"', "weight_scales: Input should be"),
        ('unsupported = ["Convv"]', "Did you mean 'Conv'"),
        ('like = "rv1126"\nweight-scales = "channel"', "max_opset of 13"),
    ],
)
def test_a_bad_declaration_is_refused(text, message):
    Path("chip.toml").write_text(text)
    with pytest.raises(QuantkitError, match=message):
        load_target("chip.toml")


def with_target(net, declaration, **options):
    Path("chip.toml").write_text(f'like = "uint8"\n{declaration}')
    return net.calibrate(feeds=net.feeds(24), target="chip.toml", **options)


def test_int8_is_uint8_with_its_zero_points_moved():
    net = mixed_net()
    unsigned = with_target(net, "").encodings.tensors
    signed = with_target(net, 'activations = "int8"\nweights = "int8"').encodings.tensors
    assert {name: e.scale for name, e in signed.items()} == {
        n: e.scale for n, e in unsigned.items()
    }
    moves = {unsigned[n].zero_point - e.zero_point for n, e in signed.items() if e.role != "bias"}
    assert moves == {128}


def test_power_of_two_scales():
    run = with_target(mixed_net(), "power_of_two_scales = true", effort="balanced")
    assert all(np.log2(tensor.scale).is_integer() for tensor in quantizers(run))
    assert run.report.outputs[0].sqnr_db > 15


def test_a_fixed_encoding_passes_through_moves_but_is_not_forced_on_other_tensors():
    net = Net()
    gate = net.op("Sigmoid", net.conv(net.x, 3, 4))
    moved = net.op("Transpose", gate, perm=[0, 1, 3, 2], out="moved")
    net.conv(net.op("Concat", moved, net.conv(net.x, 3, 4, gains=5), axis=1, out="both"), 8, 2)
    run = with_target(net, "fixed_encodings = { Sigmoid = [0.00390625, 0] }")
    tensors = run.encodings.tensors
    assert (tensors["moved"].scale, tensors["moved"].zero_point) == (1 / 256, 0)
    assert tensors["both"].scale > 10 / 256
    assert run.report.outputs[0].sqnr_db > 30
