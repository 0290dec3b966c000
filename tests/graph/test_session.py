import numpy as np
import onnx
import pytest
from nets import Net, run_model

from quantkit.graph.network import Network
from quantkit.graph.session import Session


@pytest.mark.parametrize("optimize", [False, True])
def test_a_session_does_not_change_the_weights_that_it_shares(optimize):
    net = Net()
    net.const(net.weights(64, 64), "unread")
    fusable = net.op("BatchNormalization", net.conv(net.x, 3, 64), *np.full((4, 64), 2.0))
    model = net.model(net.op("Mul", net.conv(fusable, 64, 8), 3.0))
    stored = Network.of(model).large_constants
    shared = {
        name: np.array(array, order="F" if name == "c1" else "C") for name, array in stored.items()
    }
    feed = net.feeds(1)[0]
    (actual,) = Session(Network.of(model, shared), optimize).run(feed).values()
    np.testing.assert_allclose(actual, run_model(model, feed)[0], atol=1e-4)
    assert len(shared) == 3
    np.testing.assert_equal(shared, stored)


def test_a_term_of_a_sum_of_convolutions_can_be_an_output():
    """With 50 channels, onnxruntime would fuse the first Conv with the Add, and lose its output."""
    net = Net((1, 50, 1, 1))
    terms = [net.conv(net.x, 50, 64, 1) for _ in range(2)]
    total, feed = net.op("Add", *terms), net.feeds(1)[0]
    actual = Session(net.network().with_outputs([terms[0], total])).run(feed)
    np.testing.assert_allclose(actual[terms[0]], run_model(net.model(), feed, terms)[0], atol=1e-5)


def test_a_resize_with_negative_axes_is_run_and_written_with_positive_ones():
    """Up to 1.26, onnxruntime crashes on negative ones."""
    net = Net(opset=19)
    net.op("Resize", net.conv(net.x, 3, 4), "", "", [5, 11], axes=[-1, 2], mode="linear")
    run = net.calibrate(target="onnxruntime")
    [resize] = [node for node in Network.of(onnx.load(run.model_path)).nodes if node.op == "Resize"]
    assert resize.attributes.get("axes") in (None, [3, 2])
    assert run_model(run.model_path, net.feeds(1)[0])[0].shape == (1, 4, 11, 5)
