"""Float residual sums, rotation, and separate scales for queries, keys and values."""

from pathlib import Path

import numpy as np
import pytest
from modern_nets import WIDTH, dense, improved, kept_rewrites, layer_norm, output_db, transformer
from nets import Net, run_model, sqnr
from prepared_graphs import prepared

import quantkit
from quantkit.graph.provenance import rotation_matrix
from quantkit.graph.shapes import trace
from quantkit.methods import search
from quantkit.methods.rewrites.qkv import find_fused_projections, split_projections
from quantkit.methods.rewrites.quarot import rotate_streams
from quantkit.methods.standing import Standing
from quantkit.report.measure.comparison import TensorProbe
from quantkit.targets.plan import PlanOptions
from quantkit.targets.planner import make_plan
from quantkit.targets.target import load_target


def planned(net, *outputs):
    network = trace(prepared(net, *outputs), {})
    return network, make_plan(network, load_target("uint8"), PlanOptions())


@pytest.mark.parametrize("width", [2, 7, 192])
def test_the_rotation_is_orthogonal_and_keeps_the_mean(width):
    matrix = rotation_matrix(width)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(width), atol=1e-9)
    np.testing.assert_allclose(np.ones(width) @ matrix, 1)


def test_rotation_spreads_an_outlier_channel_and_can_be_undone():
    network, plan = planned(net := transformer())
    rotated, [feed] = rotate_streams(network, plan, ()).network, net.feeds(1)
    assert sqnr(run_model(network, feed), run_model(rotated, feed)) > 100
    before, after = (run_model(each, feed, ["embedded"])[0] for each in (network, rotated))
    assert np.abs(after[0, 1:]).max() < np.abs(before[0, 1:]).max() / 2
    assert sqnr(before, TensorProbe(rotated, ["embedded"]).read(feed)["embedded"]) > 100


def test_a_layer_without_a_bias_gets_one_for_the_offset():
    net = Net((1, 8, WIDTH))
    x = dense(net, net.x, WIDTH, WIDTH)
    x = net.op("Add", x, net.op("MatMul", layer_norm(net, x), net.weights(WIDTH, WIDTH)))
    net.op("MatMul", layer_norm(net, x), net.weights(WIDTH, 4))
    network, plan = planned(net)
    rotated, [feed] = rotate_streams(network, plan, ()).network, net.feeds(1)
    assert sqnr(run_model(network, feed), run_model(rotated, feed)) > 100
    layers = make_plan(trace(rotated, {}), load_target("uint8"), PlanOptions()).layers
    assert [bool(layer.bias) for layer in layers] == [True] * 3


def test_a_stream_that_is_an_output_or_frozen_is_not_rotated():
    assert rotate_streams(*planned(transformer(), "y", "attended"), ()) is None
    assert rotate_streams(*planned(transformer()), ["attended"]) is None


def test_a_normalization_that_feeds_the_stream_is_not_rotated():
    assert rotate_streams(*planned(transformer(post_norm=True)), ()) is None


@pytest.mark.parametrize("divide", ["Gather", "Split"])
def test_a_fused_projection_becomes_three_layers(divide):
    network, plan = planned(net := transformer(divide))
    split = split_projections(network, find_fused_projections(network, plan, ())).network
    [feed] = net.feeds(1)
    assert sqnr(run_model(network, feed), run_model(split, feed)) > 100
    counts = [sum(node.op == "MatMul" for node in each.nodes) for each in (network, split)]
    assert counts[1] == counts[0] + 2


def test_a_transformer_recovers_with_every_matmul_in_8_bits():
    net = transformer()
    plain, run = improved(net, max_overhead=0, out="plain"), improved(net)
    assert kept_rewrites(run) >= {"residual", "rotate", "qkv"}
    assert output_db(run) > output_db(plain) + 10
    assert [layer.name for layer in run.report.layers if layer.float_reason] == []
    sums = {node.output for node in run.report.float_nodes if node.float_kind == "residual-sum"}
    assert sums >= {"embedded", "attended", "stream"}
    assert len(run.encodings.tensors["qkv"].parts) == 3
    comparison = quantkit.compare("model.onnx", run.folder / "model.float.onnx", net.feeds(2))
    assert {"qkv", "attended"} < {gap.name for gap in comparison.tensors}
    assert min(gap.sqnr_db for gap in comparison.tensors) > 90


@pytest.mark.parametrize("options", [{"skip_steps": "residual"}, {"target": "chip.toml"}])
def test_the_user_or_the_target_keeps_the_sums_in_8_bits(options):
    Path("chip.toml").write_text('like = "uint8"\nforbidden_steps = ["residual"]')
    assert "attended" in improved(transformer(), **options).encodings.tensors


def test_float_sums_do_not_put_a_large_table_in_float():
    net = Net((1, 8), dtype=np.int64)
    net.dtype, outlier = np.float32, np.where(np.arange(WIDTH) == 3, 40.0, 0)
    looked_up = net.op("Gather", net.const(net.rng.normal(size=(8000, WIDTH)), "table"), net.x)
    x = net.op("Add", looked_up, net.rng.normal(size=(8, WIDTH)) + outlier * np.eye(8, 1) * 5)
    for _ in range(2):
        x = net.op("Add", x, dense(net, layer_norm(net, x), WIDTH, WIDTH))
    dense(net, layer_norm(net, x), WIDTH, 4)
    feeds = [{"x": ids} for ids in net.rng.integers(0, 8000, (40, 1, 8))]
    run = net.calibrate(feeds=feeds, effort="balanced", max_overhead=500)
    assert "residual" in kept_rewrites(run)
    assert run.encodings.tensors["table"].type == "uint8"


def test_a_rewrite_pays_for_the_bytes_that_it_adds(monkeypatch):
    monkeypatch.setattr(search, "SMALL_MODEL_BYTES", 1)
    monkeypatch.setattr(Standing, "overhead", lambda *_: 0)
    for limit, keeps_positions in ((500, False), (2, True)):
        run = improved(transformer(), max_overhead=limit)
        assert ("embedded" in run.encodings.tensors) == keeps_positions


def test_equalization_scales_a_stream_with_a_position_embedding():
    run = improved(transformer(), skip_steps="residual,rotate")
    assert any("stream" in each.tensors for each in run.encodings.equalization)


def patch_embedding(hidden):
    net = Net((1, 64, 4))
    x = layer_norm(net, net.op("MatMul", net.x, net.weights(4, WIDTH)))
    dense(net, net.op("Relu", dense(net, x, WIDTH, hidden)), hidden, 4)
    return net


def mostly_flat(count, seed):
    """Whole numbers, which the input's encoding holds exactly. One patch is an edge."""
    patches = np.random.default_rng(seed).integers(-4, 5, (count, 1, 64, 4))
    patches[:, :, 0] = [[127, -128, 127, -128]]
    return [{"x": np.float32(each)} for each in patches]


def test_flat_patches_get_a_finer_scale():
    data = {"feeds": mostly_flat(40, 0), "eval_dataset": mostly_flat(8, 1), "effort": "balanced"}
    plain, fine = (
        patch_embedding(512).calibrate(**data, max_overhead=500, skip_steps=skipped)
        for skipped in (["stem"], [])
    )
    assert "stem" in kept_rewrites(fine)
    assert output_db(fine) > output_db(plain) + 5
    mostly_stem = patch_embedding(8).calibrate(**data, max_overhead=500)
    assert "stem" not in kept_rewrites(mostly_stem)
