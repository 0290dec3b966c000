"""What the written file holds, and that it runs as its user will run it."""

import numpy as np
import onnx
import pytest
from modern_nets import transformer
from nets import Net, plain_net, run_model, sqnr
from onnx import numpy_helper

import quantkit
from quantkit import QuantkitError
from quantkit.commands import calibrate as pipeline
from quantkit.graph.session import optimized_nodes
from quantkit.methods.rewrites.gates import find_gated_activations, scale_gates
from quantkit.methods.rewrites.rewriting import observed, planned
from quantkit.quant.lowering import lower


def constants(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def muls_by_ones(run):
    """The float model has the same nodes as the quantized one, with plain constants."""
    path = run.folder / "model.float.onnx"
    ones = {name for name, array in constants(path).items() if (array == 1).all()}
    muls = [
        [n for n in onnx.load(p).graph.node if n.op_type == "Mul"] for p in (path, run.model_path)
    ]
    assert len(muls[0]) == len(muls[1])
    return [node.name for node in muls[0] if ones.intersection(node.input)]


def between_convs(op, *inputs, opset=19, **attributes):
    net = Net((1, 4, 8, 8), opset)
    net.conv(net.op(op, net.conv(net.x, 4, 4), *inputs, **attributes), 4, 4, out="y")
    return net


def agreement(run, feed, optimize=False):
    return sqnr(
        run_model("model.onnx", feed)[0], run_model(run.model_path, feed, None, optimize)[0]
    )


def test_the_domain_alias_gives_one_opset():
    model = (net := plain_net()).model()
    model.opset_import[0].domain = "ai.onnx"
    onnx.save(model, "model.onnx")
    run = quantkit.calibrate("model.onnx", net.feeds(), target="rv1126", effort="fast")
    assert [(i.domain, i.version) for i in onnx.load(run.model_path).opset_import] == [("", 12)]


@pytest.mark.parametrize(("input_size", "output_size"), [(1, -1), (1, 0), (-1, -1), (-1, 1)])
def test_a_dynamic_axis_that_is_declared_as_a_number(input_size, output_size):
    model = (net := plain_net()).model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = input_size
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = output_size
    onnx.save(model, "model.onnx")
    run = quantkit.calibrate("model.onnx", net.feeds(), effort="fast", no_report=True)
    assert agreement(run, net.feeds()[0]) > 30


@pytest.mark.parametrize(("source", "written"), [(13, 11), (13, 13), (13, 21), (18, 13)])
@pytest.mark.parametrize("axes", [None, [2, 3]])
def test_mean_variance_normalization(source, written, axes):
    net = between_convs("MeanVarianceNormalization", opset=source, axes=axes)
    model = net.model()
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, "model.onnx")
    run = quantkit.calibrate(
        "model.onnx", net.feeds(), effort="fast", no_report=True, opset=written
    )
    assert agreement(run, net.feeds()[0]) > 28


FRAGILE = {
    "cubic": ("Resize", ["", [1, 1, 0.5, 0.5]], {"mode": "cubic"}),
    "cubic sizes": ("Resize", ["", "", [1, 4, 5, 11]], {"mode": "cubic"}),
    "Resize axes": ("Resize", ["", [2.0, 1.5]], {"axes": [2, 3]}),
    "Resize ratio": (
        "Resize",
        ["", "", [5, 7]],
        {"mode": "linear", "axes": [2, 3], "keep_aspect_ratio_policy": "not_larger"},
    ),
    "Pad axes": ("Pad", [[1, 1, 1, 1], "", [2, 3]], {}),
    "CenterCropPad": ("CenterCropPad", [[5, 9]], {"axes": [2, 3]}),
    "dilated": ("AveragePool", [], {"kernel_shape": [2, 2], "dilations": [2, 2]}),
    "overhanging": (
        "AveragePool",
        [],
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
    ),
}


@pytest.mark.parametrize("name", FRAGILE)
def test_a_file_for_onnxruntime_runs_with_its_optimizations(name):
    op, inputs, attributes = FRAGILE[name]
    net = between_convs(op, *inputs, **attributes)
    run = net.calibrate(target="onnxruntime")
    assert agreement(run, net.feeds()[0], optimize=True) > 28
    assert [node.op for node in run.report.float_nodes] == [op]


def test_the_optimizer_does_not_quantize_a_layer_that_was_left_in_float(tmp_path):
    net = between_convs("Conv", np.eye(4).reshape(4, 4, 1, 1), out="kept")
    run = net.calibrate(target="onnxruntime", keep_float="kept_node", no_report=True)
    ops = [node.op_type for node in optimized_nodes(run.model_path, tmp_path)]
    assert (ops.count("QLinearConv"), ops.count("Conv")) == (2, 1)


def test_a_file_that_fails_with_the_optimizations_is_not_written(tmp_path):
    (tmp_path / "own.toml").write_text('like = "onnxruntime"\nunsupported = []')
    net = between_convs("Resize", "", [1, 1, 0.5, 0.5], mode="cubic")
    with pytest.raises(QuantkitError, match=r"default optimizations.*Cubic.*--keep-float"):
        net.calibrate(target="own.toml")
    assert not (tmp_path / "quantkit-out" / "model.quant.onnx").exists()


def test_other_results_with_the_optimizations_must_be_checked_first(monkeypatch):
    monkeypatch.setattr(
        "quantkit.commands.new_run.run_with_defaults",
        lambda path, feeds: [{"y": run_model(path, feed)[0] / 2} for feed in feeds],
    )
    net = plain_net()
    report = net.calibrate(target="onnxruntime", eval_dataset=net.feeds(seed=3)).report
    assert (report.decision, report.reasons[0].kind) == ("check first", "runtime")
    assert "has 6 dB on this CPU" in report.findings[0].evidence


def shared_weight_net():
    net = Net((1, 8, 6, 6))
    weight, x = net.const(net.weights(8, 8, 3, 3), "w"), net.x
    for _ in range(3):
        x = net.op("Relu", net.op("Conv", x, weight, pads=[1] * 4))
    return net


@pytest.mark.parametrize("target", ["uint8", "onnxruntime", "ncnn"])
def test_equal_weights_are_stored_once(target):
    run = (net := shared_weight_net()).calibrate(target=target)
    assert [array.ndim for array in constants(run.model_path).values()].count(4) == 1
    assert agreement(run, net.feeds()[0], optimize=target == "onnxruntime") > 28
    assert [layer.float_reason for layer in quantkit.inspect(run.model_path).layers] == [None] * 3
    assert quantkit.compare("model.onnx", run.model_path, net.feeds()).outputs[0].sqnr_db > 28


def test_a_run_with_shared_weights_is_exported():
    net = shared_weight_net()
    np.save("samples.npy", np.concatenate([feed["x"] for feed in net.feeds()]))
    run = net.calibrate(feeds="samples.npy", target="rv1126")
    assert {check.passed for check in quantkit.export(run, format="rknn").checks} == {True}


@pytest.mark.parametrize(("ones", "left"), [((), []), ((4, 1, 1), []), ((2, 1, 1, 1), ["Expand"])])
def test_the_users_mul_by_ones_is_removed(ones, left):
    net = Net()
    net.op("Mul", np.ones(ones), net.op("Tanh", net.conv(net.x, 3, 4)))
    run = net.calibrate()
    nodes = onnx.load(run.folder / "model.float.onnx").graph.node
    assert [node.op_type for node in nodes] == ["Conv", "Tanh", *left]
    assert agreement(run, net.feeds()[0]) > 28


@pytest.fixture
def removals(monkeypatch):
    """The quantized model before and after its Muls by ones were removed."""
    models, remove = [], pipeline.without_unit_scales

    def recording(before):
        models.extend(lower(each.network, each.encodings) for each in (before, remove(before)))
        return remove(before)

    monkeypatch.setattr(pipeline, "without_unit_scales", recording)
    return models


@pytest.mark.parametrize("target", ["uint8", "ncnn"])
def test_norms_keep_no_mul_by_ones(removals, target):
    net = Net((1, 5, 8))
    x = net.op("MatMul", net.x, net.weights(8, 8))
    for offset in ([], [np.full(8, 0.1)]):
        x = net.op(
            "MatMul", net.op("LayerNormalization", x, np.ones(8), *offset), net.weights(8, 8)
        )
    net.op("LayerNormalization", x, np.ones(8), out="y")
    # Equalization would put its factors in the place of the ones.
    run = net.calibrate(effort="balanced", opset=13, target=target, skip_steps=["equalize"])
    assert muls_by_ones(run) == []
    before, after = (run_model(model, net.feeds()[0]) for model in removals)
    np.testing.assert_array_equal(before, after)
    assert len(removals[0].nodes) - len(removals[1].nodes) >= 3
    assert {n.name for n in run.report.float_nodes} <= {n.name for n in removals[1].nodes}


def test_a_transformer_keeps_no_mul_by_ones():
    net = transformer()
    assert muls_by_ones(net.calibrate(feeds=net.feeds(24), effort="balanced")) == []


def test_a_gate_scale_that_stays_one_only_requantizes(monkeypatch, removals):
    first_candidate = pipeline.first_candidate

    def with_scaled_gate(graph, target, recipe, split, *others):
        model = first_candidate(graph, target, recipe, split, *others).model
        gates = find_gated_activations(model.network, model.plan, ())
        model = planned(model, scale_gates(model.network, gates))
        return observed(model, split.fitting, split.validation).quantized()

    monkeypatch.setattr(pipeline, "first_candidate", with_scaled_gate)
    net = Net()
    net.conv(net.swish(net.conv(net.x, 3, 4)), 4, 4)
    assert muls_by_ones(net.calibrate()) == []
    before, after = (run_model(model, net.feeds()[0]) for model in removals)
    assert sqnr(before, after) > 50
