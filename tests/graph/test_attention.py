"""Attention and RotaryEmbedding become single operators, which every target can quantize."""

import numpy as np
import pytest
from nets import Net, needs_opset_24, run_model, sqnr
from onnx.reference import ReferenceEvaluator

import quantkit
from quantkit.graph.equivalence import EquivalenceCheck
from quantkit.graph.passes.prepare import PASSES, Preparation

pytestmark = needs_opset_24

RANDOM = np.random.default_rng(0)
ALLOWED = RANDOM.random((5, 7)) < 0.6
ALLOWED[1] = False  # This query sees no key.
BIAS = RANDOM.normal(size=(1, 4, 5, 7))
ANGLES = RANDOM.normal(size=(9, 3))
POSITIONS = RANDOM.integers(0, 9, (2, 5))


def attention(*extra, key_heads=4, is_flat=False, opset=24, **attributes):
    """Four heads of six channels, with five queries and seven keys. A tuple is a further input."""
    shapes = [(2, 4, 5, 6), (2, key_heads, 7, 6), (2, key_heads, 7, 3)]
    if is_flat:
        shapes = [(batch, tokens, heads * size) for batch, heads, tokens, size in shapes]
        attributes |= {"q_num_heads": 4, "kv_num_heads": key_heads}
    net = Net(shapes[0], opset=opset)
    inputs = [
        net.input(f"input{number}", item) if isinstance(item, tuple) else item
        for number, item in enumerate([*shapes[1:], *extra])
    ]
    net.op("Attention", net.x, *inputs, **attributes)
    return net


def with_a_computed_mask():
    net = attention("allowed", is_causal=1)
    net.op("Greater", net.input("mask", (2, 1, 5, 7)), 0.3, out="allowed")
    net.nodes.reverse()
    return net


def rotary(shape, angles, *positions, **attributes):
    net = Net(shape, opset=23)
    net.op("RotaryEmbedding", net.x, np.cos(angles), np.sin(angles), *positions, **attributes)
    return net


ALL_OUTPUTS = ["y", "keys", "values", "scores"]
PAST = (2, 2, 3, 6), (2, 2, 3, 3)
WITHOUT_A_MASK = {
    "plain": attention(),
    "flat": attention(is_flat=True, scale=0.3),
    "grouped": attention(key_heads=2),
    "one head of keys": attention(key_heads=1, is_flat=True),
    "capped": attention(softcap=0.5),
    "rotary": rotary((2, 4, 5, 6), ANGLES, POSITIONS),
    "rotary interleaved": rotary((2, 4, 5, 6), ANGLES[POSITIONS], interleaved=1),
    "rotary in part": rotary((2, 5, 32), ANGLES, POSITIONS, num_heads=4, rotary_embedding_dim=6),
}
MASKED = {
    "causal": attention(is_causal=1, key_heads=2, is_flat=True),
    "booleans": attention(ALLOWED),
    "floats": attention(BIAS, key_heads=2),
    "floats and causal": attention(BIAS.shape, is_causal=1),
    "computed booleans": with_a_computed_mask(),
    "padded keys": attention("", "", "", [3, 7], is_causal=1),
    "window": attention(left_window_size=1, right_window_size=2, opset=25),
    "past": attention("", *PAST, key_heads=2, is_causal=1, out=ALL_OUTPUTS[:3]),
    "weights": attention("", *PAST, key_heads=2, qk_matmul_output_mode=3, out=ALL_OUTPUTS),
}


def spelled_out(net, opset):
    """The prepared network, after a check against ONNX's reference."""
    [feed] = net.feeds(1)
    network = Preparation(net.network(), opset, EquivalenceCheck([], []), PASSES).network
    expected = ReferenceEvaluator(net.model()).run(None, feed)
    assert min(map(sqnr, expected, run_model(network, feed))) > 100
    return network


@pytest.mark.parametrize("name", WITHOUT_A_MASK)
def test_without_a_mask_only_integer_operators_remain(name):
    network = spelled_out(WITHOUT_A_MASK[name], 24)
    moves = {"Concat", "Reshape", "Slice", "Transpose"}
    assert {node.op for node in network.nodes} - moves <= {
        *("Add", "MatMul", "Mul", "Softmax", "Sub", "Tanh")
    }
    assert max(network.tensors[name].rank for name in network.producer) == 4


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_keeps_its_meaning(name):
    net = MASKED[name]
    assert "Attention" not in {node.op for node in spelled_out(net, net.opset).nodes}


def test_a_causal_mask_is_one_constant():
    ops = [node.op for node in spelled_out(attention(is_causal=1), 12).nodes]
    assert ops == ["Mul", "Transpose", "MatMul", "Add", "Softmax", "MatMul"]


def block(**attributes):
    net = Net((2, 5, 24), opset=23)
    q, k, v = (net.op("MatMul", net.x, net.weights(size, 24).T) for size in (24, 12, 12))
    q = net.op("RotaryEmbedding", q, np.cos(ANGLES), np.sin(ANGLES), POSITIONS, num_heads=4)
    y = net.op("Attention", q, k, v, q_num_heads=4, kv_num_heads=2, **attributes)
    net.op("MatMul", y, net.weights(24, 4))
    return net


def masked_fill():
    net = Net((2, 5, 24))
    scores = net.op("MatMul", net.x, net.weights(5, 24).T)
    weights = net.op("Softmax", net.op("Where", ~np.tri(5, dtype=bool), -np.inf, scores))
    net.op("MatMul", weights, net.weights(5, 4))
    return net


@pytest.mark.parametrize("net", [block(), block(is_causal=1), masked_fill()])
def test_a_chip_without_float_runs_attention(net):
    [output] = net.calibrate(target="rv1106").report.outputs
    assert output.sqnr_db > 20


def test_causal_attention_is_exported_to_tflite():
    assert quantkit.export(block(is_causal=1).calibrate(target="tflite", no_report=True), "tflite")
