"""NVIDIA's rules for explicit quantization, on the written file. TensorRT itself is not run."""

import numpy as np
import pytest
from nets import Net, needs_opset_24, run_model, sqnr

from quantkit.graph.load import load_network

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def residual_net():
    net = Net()
    stem = net.swish(net.conv(net.x, 3, 8), out="stem")
    inner = net.op("Relu", net.conv(stem, 8, 8), out="inner")
    block = net.op("Relu", net.op("Add", stem, net.conv(inner, 8, 8)), out="block")
    projected = net.conv(block, 8, 8, kernel=1, out="projected")
    joined = net.op("Add", net.conv(block, 8, 8, group=8), projected, out="joined")
    larger = net.op("ConvTranspose", joined, net.weights(8, 6, 2, 2), strides=[2, 2])
    pooled = net.op("Flatten", net.op("GlobalAveragePool", larger), out="pooled")
    net.op("Gemm", pooled, net.weights(5, 6), net.weights(5), transB=1, out="y")
    return net


def test_the_file_follows_nvidias_rules():
    net = residual_net()
    run = net.calibrate(target="tensorrt", effort="balanced", no_report=True)
    model, feed = load_network(run.model_path), net.feeds(seed=2)[0]
    assert sqnr(run_model(net.model(), feed), run_model(model, feed)) > 30

    for node in (node for node in model.nodes if node.op.endswith("uantizeLinear")):
        scale, zero_point = (model.constants[name] for name in node.inputs[1:])
        assert (scale.dtype, zero_point.dtype) == (np.float32, np.int8)
        assert (scale > 0).all()
        assert not zero_point.any()
        assert scale.ndim == (node.inputs[0] in model.constants)

    layers = [node for node in model.nodes if node.op in LAYERS]
    assert len(layers) == 7
    for layer in layers:
        data, weight = (model.producer[name] for name in layer.inputs[:2])
        assert (data.op, weight.op) == ("DequantizeLinear", "DequantizeLinear")
        assert weight.attributes["axis"] == (layer.op == "ConvTranspose")
        assert model.constants[layer.inputs[2]].dtype == np.float32

    # One quantizer for each tensor. `projected` is the only output of a layer: it is a residual.
    quantized = [n.name.split("__")[0] for n in model.nodes if n.op == "QuantizeLinear"]
    assert quantized == ["x", "stem", "inner", "block", "projected", "joined", "pooled"]
    for add in (node for node in model.nodes if node.op == "Add"):
        assert sorted(model.producer[n].op for n in add.inputs) == ["Conv", "DequantizeLinear"]


@needs_opset_24
@pytest.mark.parametrize("opset", [24, 25])
def test_the_file_has_no_swish_and_an_opset_that_the_parser_knows(opset):
    net = Net(opset=opset)
    net.conv(net.op("Swish", net.conv(net.x, 3, 8), alpha=1.5), 8, 4)
    model = load_network(net.calibrate(target="tensorrt", no_report=True).model_path)
    assert model.opset == 24
    assert [node.op for node in model.nodes if node.op in ("Sigmoid", "Swish")] == ["Sigmoid"]
