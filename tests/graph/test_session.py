import numpy as np
import pytest
from nets import Net, run_model

from quantkit.graph.network import Network
from quantkit.graph.session import Session


@pytest.mark.parametrize("optimize", [False, True])
def test_a_session_leaves_the_weights_that_it_borrows_as_they_were(optimize):
    net = Net()
    net.const(net.weights(64, 64), "unread")
    fusable = net.op("BatchNormalization", net.conv(net.x, 3, 64), *np.full((4, 64), 2.0))
    model = net.model(net.op("Mul", net.conv(fusable, 64, 8), 3.0))
    stored = Network.of(model).large_constants
    lent = {
        name: np.array(array, order="F" if name == "c1" else "C") for name, array in stored.items()
    }
    feed = net.feeds(1)[0]
    (found,) = Session(Network.of(model, lent), optimize).run(feed).values()
    np.testing.assert_allclose(found, run_model(model, feed)[0], atol=1e-4)
    assert len(lent) == 3
    np.testing.assert_equal(lent, stored)
