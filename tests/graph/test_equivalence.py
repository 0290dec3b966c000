import numpy as np
import pytest
from nets import Net

from quantkit.graph.equivalence import EquivalenceCheck


def check_of(net, shape):
    net.shapes["x"] = shape
    network = net.network()
    return EquivalenceCheck.of(network, net.feeds(2)).with_other_sizes(network)


def shapes(check):
    return [feed["x"].shape for feed in check.feeds[2:]]


@pytest.mark.parametrize(
    "other",
    [
        (lambda net: net.op("Slice", net.x, [0], [4], [1])),
        (lambda net: net.op("Gather", net.x, [0, 1, 2, 3], axis=1)),
        (lambda net: net.op("ReduceMean", net.x, axes=[0])),
    ],
)
def test_a_rewrite_that_holds_only_at_the_samples_size_is_refused(other):
    original, rewritten = Net(("batch", "steps")), Net(("batch", "steps"))
    original.op("Relu", original.x, out="y")
    rewritten.op("Relu", other(rewritten), out="y")
    check = check_of(original, (1, 4))
    at_one_size = EquivalenceCheck(check.feeds[:2], check.expected[:2])
    assert at_one_size.check("", [], rewritten.network()).kept
    assert not check.check("", [], rewritten.network()).kept
    assert check.check("", [], original.network()).kept


def test_rows_of_a_larger_batch_differ():
    net = Net(("batch", 4))
    net.op("Relu", net.x)
    [rows] = [feed["x"] for feed in check_of(net, (1, 4)).feeds[2:]]
    assert not np.array_equal(*rows)


def test_only_sizes_that_the_model_accepts_are_used():
    net = Net(("batch", 1, "rows", 2))
    pooled = net.op("MaxPool", net.x, kernel_shape=[32, 1], strides=[32, 1])
    joined = net.op("Add", net.x, net.op("Resize", pooled, "", [1.0, 1, 32, 1]))
    net.op("Reshape", net.op("GlobalMaxPool", joined), [1])  # The batch is not really dynamic.
    assert shapes(check_of(net, (1, 1, 96, 2))) == [(1, 1, 128, 2), (1, 1, 64, 2)]


def test_fixed_shapes_get_no_other_size():
    net = Net((1, 4))
    net.op("Relu", net.x)
    assert not shapes(check_of(net, (1, 4)))


def test_a_size_smaller_than_a_window_is_not_used():
    net = Net((1, 1, "rows", 2))
    net.op("MaxPool", net.x, kernel_shape=[2, 2], strides=[2, 2])
    assert shapes(check_of(net, (1, 1, 2, 2))) == [(1, 1, 3, 2)]
