"""Where the graph is cut for a chip without float operators, and what the two halves compute."""

import math

import numpy as np
import pytest
from detector_nets import anchor_based, anchor_free
from nets import Net, plain_net, run_model

import quantkit
from quantkit.graph.cut import cut, halves, joined
from quantkit.graph.operators.table import FloatReason
from quantkit.targets.plan import PlanOptions
from quantkit.targets.planner import make_plan
from quantkit.targets.target import BUILT_IN, load_target

HEADS = {"box0", "box1", "cls0", "cls1"}
WITH_EXTRAS = HEADS | {"extra0", "extra1"}


def plan_of(network, target="rv1106"):
    return make_plan(network, load_target(target), PlanOptions())


def assert_same_function(network, first, second, feed):
    chip_feed = {name: feed[name] for name in first.inputs}
    between = feed | dict(zip(first.outputs, run_model(first, chip_feed), strict=True))
    in_turn = run_model(second, {name: between[name] for name in second.inputs})
    for results in (in_turn, run_model(joined(first, second), feed)):
        for expected, actual in zip(run_model(network, feed), results, strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("net", "outputs", "between"),
    [
        (anchor_based(), ["y"], {"head0", "head1"}),
        (anchor_free(), ["y"], HEADS),
        (anchor_free(dfl="MatMul"), ["y"], HEADS),
        (anchor_free(joins_first=True), ["y"], HEADS),
        (anchor_free("segment"), ["y", "protos"], WITH_EXTRAS | {"protos"}),
        (anchor_free("pose"), ["y"], WITH_EXTRAS),
        (anchor_free("obb"), ["y"], WITH_EXTRAS),
    ],
)
def test_a_detector_is_cut_behind_its_last_layers(net, outputs, between):
    network = net.network(*outputs)
    plan = plan_of(network)
    first, second = halves(network, plan.decoded)
    assert set(first.outputs) == set(second.inputs) == between
    assert list(second.outputs) == outputs
    assert not any(fused.float_reason for fused in plan.fused_ops if not fused.in_decode)
    groups = [set(group.tensors) & between for group in plan.groups]
    assert sorted(map(len, filter(None, groups))) == [1] * len(between)  # Each has its own scale.
    assert_same_function(network, first, second, net.feeds(1)[0])


@pytest.mark.parametrize("dfl", ["Conv", "MatMul"])
@pytest.mark.parametrize("target", ["uint8", "rk3588"])
def test_dfl_is_part_of_the_float_decoding(dfl, target):
    plan = plan_of(anchor_free(dfl=dfl).network(), target)
    reasons = {fused.nodes[0].op: fused.float_reason for fused in plan.fused_ops}
    assert reasons["Softmax"] is reasons[dfl] is FloatReason.DECODING
    assert {layer.output for layer in plan.layers} >= HEADS


@pytest.mark.parametrize("joins_first", [False, True])
def test_strides_share_no_scale_in_front_of_a_float_decode(joins_first):
    groups = plan_of(anchor_free("pose", joins_first=joins_first).network(), "rk3588").groups
    heads = [(set(group.tensors) & WITH_EXTRAS, group.logit_limit) for group in groups]
    assert [len(names) for names, limit in heads if names and limit] == [1] * len(WITH_EXTRAS)


def test_a_sigmoid_that_shares_no_scale_stays_in_8_bits():
    plan = plan_of(anchor_based().network(), "rk3588")
    assert not any(fused.float_reason for fused in plan.fused_ops if fused.nodes[0].op == "Sigmoid")


@pytest.mark.parametrize("target", ["uint8", "rv1106"])
def test_a_model_that_was_cut_by_hand_stays_in_8_bits(target):
    network = cut(anchor_free().network(), ["dfl", "scores"])
    assert not any(fused.float_reason for fused in plan_of(network, target).fused_ops)


def test_only_chips_without_float_have_a_decode():
    network = anchor_based().network()
    assert [name for name in BUILT_IN if plan_of(network, name).decoded] == [
        "rv1103",
        "rv1106",
        "rv1126",
    ]


@pytest.mark.parametrize("last", ["Softmax", "Sigmoid", "Flatten"])
def test_a_model_without_float_operators_is_not_cut(last):
    net = plain_net()
    net.op(last, "y")
    assert not plan_of(net.network()).decoded


def test_a_softmax_in_front_of_a_real_layer_stays_on_the_chip():
    net = plain_net()
    net.op("Exp", net.conv(net.op("Softmax", "y", axis=1), 4, 4, 1), out="z")
    assert plan_of(net.network()).decoded == {"z"}


def test_shape_arithmetic_and_inputs_follow_the_decode():
    net = plain_net((1, 3, "h", "w"))
    net.shapes["x"] = (1, 3, 6, 9)
    scaled = net.op("Div", net.op("Exp", "y"), net.input("factor", (1,)))
    net.op("Reshape", scaled, net.op("Shape", "y"), out="a")
    net.op("Reshape", net.conv("hidden", 8, 4, out="other"), net.op("Shape", scaled), out="b")
    network = net.network("a", "b")
    first, second = halves(network, plan_of(network).decoded)
    assert {node.op for node in first.nodes} == {"Conv", "Relu"}
    assert (list(first.inputs), set(second.inputs)) == (["x"], {"y", "other", "factor"})
    assert_same_function(network, first, second, net.feeds(1)[0])


def test_only_logits_of_a_sigmoid_may_be_clipped():
    groups = plan_of(anchor_free("pose").network()).groups
    limits = {group.tensors[0]: group.logit_limit for group in groups}
    names = ("cls0", "box0", "extra0", "stem")
    assert [limits[name] for name in names] == [10, math.inf, math.inf, None]


def test_the_decode_may_hold_what_the_toolchain_refuses():
    net = plain_net()
    net.op("NonZero", "y")
    assert quantkit.inspect(net.model(), target="rk3588").refusals
    inspection = quantkit.inspect(net.model(), target="rv1106")
    assert (inspection.refusals, [port.name for port in inspection.chip_outputs]) == ([], ["y"])


def test_a_model_without_layers_is_not_cut():
    net = Net()
    net.op("Exp", net.x)
    assert not plan_of(net.network()).decoded
