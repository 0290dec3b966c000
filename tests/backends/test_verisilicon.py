"""Run the uint8 files in VeriSilicon's driver and NPU simulator."""

import json

import pytest
from nets import Net, plain_net
from tflite_cases import PARTLY_FLOAT, QUANTIZED, between_convs, case, layer, resize
from tflite_runs import cached_target, written

import quantkit
from quantkit import QuantkitError
from quantkit.backends.tflite import writer
from quantkit.backends.tflite.platforms import RK1808_CORE, RV1126_CORE
from quantkit.backends.tflite.refusals import unwritable
from quantkit.backends.tflite.verisilicon import npu_comparison
from quantkit.backends.tflite.verisilicon.program import TRANSLATED, Program
from quantkit.backends.tflite.verisilicon.simulator import (
    DRIVER,
    VARIABLE,
    Simulator,
    installed_sdk,
)

needs_simulator = pytest.mark.skipif(not installed_sdk(), reason="needs `make verisilicon`")


def clamp_in_a_concat(*clamp):
    """The shared range is wider than the clamp's, so that saturation does not do its work."""

    def write(net, x):
        wide = net.op("Mul", x, 3.0)
        net.op("Concat", net.op(clamp[0], net.conv(wide, 4, 4), *clamp[1:]), wide, axis=1)

    return between_convs(write)


def shuffle_and_split(net, x):
    groups = net.op("Transpose", net.op("Reshape", x, [1, 2, 2, 6, 7]), perm=[0, 2, 1, 3, 4])
    a, b = net.op("Split", net.op("Reshape", groups, [1, 4, 6, 7]), [2, 2], axis=1, out=["a", "b"])
    net.conv(net.op("Concat", a, net.conv(b, 2, 2), axis=1), 4, 4)


def swish(net, x):
    net.conv(net.swish(x), 4, 4)


CASES = {
    **QUANTIZED,
    **{name: PARTLY_FLOAT[name] for name in ("Resize by a third", "HardSigmoid that falls")},
    "Relu in a Concat": clamp_in_a_concat("Relu"),
    "Relu6 in a Concat": clamp_in_a_concat("Clip", 0.0, 6.0),
    "Clip in a Concat": clamp_in_a_concat("Clip", -1.0, 1.0),
    "A block of ShuffleNet": between_convs(shuffle_and_split),
    "Swish between layers": between_convs(swish),
    "Conv of stride 4": layer(
        "Conv", (5, 4, 7, 7), 5, (1, 4, 16, 16), strides=[4, 4], pads=[3] * 4
    ),
    "Resize to a half and a third": resize([1, 4, 3, 3], (1, 4, 6, 9), mode="linear"),
    "Pad with a negative value": case("Pad", [1, 2], -1.5, [2]),
    "Resize by four": resize([1, 4, 24, 14], mode="linear"),
    "Depthwise as large as its image": layer("Conv", (4, 1, 20, 20), 4, (1, 4, 20, 20), group=4),
}
# The first toolkit has no operator for these. Passes rewrite the last two before a calibration.
NOT_FOR_RV1126 = (
    *(
        "MatMul by a batch",
        "MatMul of six axes",
        "MatMul of two inputs",
        "Max",
        "Min",
        "Conv dilated",
    ),
    *("MaxPool dilated", "Resize 1-D", "BatchNormalization"),
)


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    return Simulator.build(installed_sdk(), tmp_path_factory.mktemp("verisilicon"))


def steps_on_npu(simulator, model, core=RV1126_CORE):
    model.comparison = npu_comparison(model.graph, model.network, model.encodings)
    program = Program.showing(model.graph, model.comparison.tensors)
    return model.steps_of(simulator.run(program, core, [model.inputs]).outputs[0])


@pytest.mark.parametrize("name", CASES)
def test_the_rv1126_gets_only_operators_of_its_toolkit(name):
    model = written(CASES[name](), "rv1126")
    refusals = list(unwritable(model.graph, cached_target("rv1126")))
    assert bool(refusals) == (name in NOT_FOR_RV1126)
    if not refusals:
        assert not any("fusedActivationFunction" in each.options for each in model.graph.operators)
        assert model.steps("built-in") <= 1


@needs_simulator
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"BatchNormalization"}))
def test_each_operator_is_within_one_step(simulator, name):
    targets = ["tflite-uint8", *([] if name in NOT_FOR_RV1126 else ["rv1126"])]
    models = [written(CASES[name](), target) for target in targets]
    for model in {model.file: model for model in models}.values():
        assert set(model.codes) <= TRANSLATED
        assert steps_on_npu(simulator, model) <= 1


@needs_simulator
@pytest.mark.parametrize("name", ["A block of ShuffleNet", "Swish between layers", "Concat", "Pad"])
def test_operators_that_the_driver_merges_stay_right(simulator, name):
    model = written(CASES[name](), "rv1126")
    [outputs] = simulator.run(Program.of(model.graph), RV1126_CORE, [model.inputs]).outputs
    assert model.sqnr_of(outputs) > 30


def detector_head(net, x):
    levels = [net.op("Transpose", net.conv(x, 4, 6), perm=[0, 2, 3, 1]) for _ in range(2)]
    rows = [net.op("Reshape", level, [1, -1, 3]) for level in levels]
    net.op("Sigmoid", net.op("Concat", *rows, axis=1))


def groups_after_other_groups(net, x):
    net.conv(net.conv(net.conv(x, 4, 8), 8, 8, group=4), 8, 8, group=2)


def broken_lines_around_a_concat(net, x):
    both = net.op("Concat", x, net.op("Mish", x), axis=1)
    net.conv(net.op("Mish", both), 8, 4)


def dense_block(net, x):
    for channels in (4, 8, 12):
        x = net.op("Concat", x, net.conv(net.op("Relu", x), channels, 4), axis=1)
    net.conv(x, 16, 4)


def concat_of_a_sliced_tensor(net, x):
    half = net.op("Slice", x, [2], [4], [1])
    net.conv(net.op("Concat", x, net.conv(half, 2, 4), axis=1), 8, 4)


def focus(net, x):
    parts = [net.op("Slice", x, [row, 0], [6, 7], [2, 3], [2, 2]) for row in (0, 1)]
    net.conv(net.op("Concat", *parts, axis=1), 8, 4)


def slice_of_a_broken_line(net, x):
    net.op("Tanh", net.op("Slice", net.op("Mish", x), [1], [3], [1]))


@needs_simulator
@pytest.mark.parametrize("target", ["rv1126", "tflite-uint8"])
@pytest.mark.parametrize(
    "write",
    [
        *(detector_head, groups_after_other_groups, broken_lines_around_a_concat, dense_block),
        *(concat_of_a_sliced_tensor, focus, slice_of_a_broken_line),
    ],
)
def test_views_of_views_stay_right(simulator, write, target):
    model = written(between_convs(write)(), target)
    [outputs] = simulator.run(Program.of(model.graph), RV1126_CORE, [model.inputs]).outputs
    assert model.sqnr_of(outputs) > 25
    assert model.steps("built-in") <= 1
    assert target == "rv1126" or "LEAKY_RELU" not in model.codes


@needs_simulator
@pytest.mark.parametrize("core", [RV1126_CORE, RK1808_CORE])
def test_a_lost_relu6_is_seen(simulator, core):
    model = written(CASES["Relu6 in a Concat"](), "tflite-uint8")
    assert steps_on_npu(simulator, model, core) <= 1
    for operator in model.graph.operators:
        operator.options.pop("fusedActivationFunction", None)
    assert steps_on_npu(simulator, model, core) > 1


@needs_simulator
def test_an_unknown_core_is_not_replaced_by_another(simulator):
    with pytest.raises(QuantkitError, match="does not have VIP_PID0X01"):
        steps_on_npu(simulator, written(CASES["Relu"](), "rv1126"), "VIP_PID0X01")


@needs_simulator
@pytest.mark.parametrize(("target", "format"), [("rv1126", "rknn"), ("tflite-uint8", "tflite")])
def test_an_export_says_where_each_operator_runs(target, format):
    net = plain_net()
    net.op("Softmax", net.op("Tanh", "y", out="squashed"), axis=1, out="scores")
    run = net.calibrate(target=target)
    export = quantkit.export(run, format)
    assert [check.passed for check in export.checks if "VeriSilicon" in check.name] == [True] * 2
    rows = json.loads((run.folder / format / "verisilicon.json").read_text())["operators"]
    engines = {row["operator"]: list(row["cycles"]) for row in rows}
    assert engines["CONV_2D"] == ["convolution cores"]
    assert (engines["TANH"], engines["SOFTMAX"]) == (["tensor processor"], ["shader"])
    assert any("slow shader runs" in note and "scores" in note for note in export.notes)
    contract = json.loads((run.folder / format / "deploy.json").read_text())
    cycles = sum(count for row in rows for count in row["cycles"].values())
    assert contract["estimates"]["npu_cycles"] == cycles > 0


@needs_simulator
def test_cycles_go_to_their_operators_where_the_driver_gives_no_trace(simulator):
    net = plain_net(opset=20)
    pooled = [net.op(op, "y", [1]) for op in ("ReduceMean", "ReduceMax")]
    net.conv(net.op("Concat", *pooled, axis=1), 2, 1, 7)
    model = written(net, "rv1126")
    cycles = simulator.run(Program.of(model.graph), RV1126_CORE, [model.inputs]).cycles
    assert {each.code: list(cycles[each]) for each in cycles}["SUM"][0] == "shader"


@needs_simulator
def test_a_graph_that_the_driver_gets_wrong_fails_the_export(monkeypatch):
    monkeypatch.setattr(writer, "separate_views", lambda *_, **__: None)
    export = quantkit.export(between_convs(detector_head)().calibrate(target="rv1126"), "rknn")
    failed = [check.name for check in export.checks if not check.passed]
    assert failed
    assert all("VeriSilicon" in name for name in failed)


def test_without_the_simulator_the_export_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    run = plain_net().calibrate(target="rv1126")
    export = quantkit.export(run, "rknn")
    assert not any("VeriSilicon" in check.name for check in export.checks)
    assert any("was not run" in note and "make verisilicon" in note for note in export.notes)
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    with pytest.raises(QuantkitError, match=f"{VARIABLE}: .* has no folder"):
        quantkit.export(run, "rknn")


@needs_simulator
def test_a_missing_compiler_is_a_note_and_a_broken_folder_is_named(monkeypatch, tmp_path):
    run = plain_net().calibrate(target="rv1126")
    (tmp_path / DRIVER).mkdir(parents=True)
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    with pytest.raises(QuantkitError, match=f"{tmp_path} may be incomplete. Run `make"):
        quantkit.export(run, "rknn")
    monkeypatch.setenv("PATH", "")
    assert any("not run, as it needs g++" in note for note in quantkit.export(run, "rknn").notes)


@pytest.mark.parametrize("op", ["Gelu", "Mish", "Elu", "Softplus", "Abs", "HardSwish"])
@pytest.mark.parametrize("largest", [0.3, 4, 60])
def test_a_broken_line_follows_its_function_at_every_level(op, largest):
    net = Net((1, 4, 32, 32), opset=20)
    net.op(op, net.op("Mul", net.x, largest / 4))
    model = written(net, "rv1126")
    assert model.codes.count("CONV_2D") == 2
    assert model.steps("reference") <= 1
    layers = [each for each in model.graph.operators if each.code == "CONV_2D"]
    assert layers[0].outputs[0].shape[-1] < 32
