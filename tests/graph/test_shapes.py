"""Shape inference, where ONNX has none."""

import numpy as np
import pytest
from nets import Net, run_model

from quantkit.graph.network import Network, Tensor
from quantkit.graph.shapes import trace


@pytest.mark.parametrize(
    ("op", "opset", "constants", "attributes"),
    [
        ("GreaterOrEqual", 13, [np.zeros((2, 1, 1, 1))], {}),
        ("LessOrEqual", 13, [np.zeros((2, 1, 1, 1))], {}),
        ("GroupNormalization", 21, [np.ones(3), np.zeros(3)], {"num_groups": 1}),
        ("MeanVarianceNormalization", 13, [], {"axes": [2, 3]}),
    ],
)
def test_an_operator_that_onnx_cannot_infer(op, opset, constants, attributes):
    net = Net(opset=opset)
    net.op(op, net.x, *constants, out="y", **attributes)
    [actual] = run_model(net.model(), net.feeds(1)[0])
    assert trace(Network.of(net.model()), {}).tensors["y"] == Tensor(actual.dtype, actual.shape)
