import numpy as np
import pytest
from nets import Net, plain_net

from quantkit.engine import runner
from quantkit.engine.runner import batch_size, block_size, can_batch, joined, with_free_batch
from quantkit.graph.session import Session

GIB = 2**30


def classifier(target):
    net = Net((1, 4, 6, 6))
    features = net.op("GlobalAveragePool", net.op("Relu", net.conv(net.x, 4, 8)))
    flat = net.op("Reshape", features, np.array(target))
    net.op("Softmax", net.op("Gemm", flat, net.weights(8, 5), net.weights(5)), out="y")
    return net


@pytest.mark.parametrize("target", [[1, 8], [1, -1], [-1, 8]])
def test_a_batch_has_the_results_of_its_samples(target):
    net = classifier(target)
    network, feeds = net.network(), net.feeds(5)
    assert can_batch(network, *feeds[:2])
    apart = joined([Session(network).run(feed) for feed in feeds])
    together = Session(with_free_batch(network)).run(joined(feeds))
    np.testing.assert_allclose(together["y"], apart["y"], rtol=1e-5)


MIXING = {
    "a mean over all axes": lambda net: net.op("Sub", net.x, net.op("ReduceMean", net.x)),
    "the batch as the second axis": lambda net: net.op("Transpose", net.x, perm=[1, 0, 2, 3]),
    "a Concat on the first axis": lambda net: net.op("Concat", net.x, net.x, axis=0),
    "a fixed size": lambda net: net.op("Reshape", net.x, np.array([4, 36])),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_graph_that_mixes_samples_is_not_batched(name):
    net = Net((1, 4, 6, 6))
    MIXING[name](net)
    assert not can_batch(net.network(), *net.feeds(2))


def test_equal_samples_prove_nothing():
    net = classifier([1, 8])
    assert not can_batch(net.network(), *net.feeds(1) * 2)


def test_only_small_tensors_and_enough_memory_give_a_batch():
    small, large = (plain_net((1, 3, side, side)).network() for side in (16, 600))
    assert [block_size(small, count) for count in (8, 40, 100, 1000)] == [1, 4, 8, 16]
    assert block_size(large, 1000) == 1
    assert batch_size(16, 2**20, 4 * GIB) == 16
    assert batch_size(16, 2**23, GIB // 8) == 4


def test_batches_change_neither_the_accuracy_nor_the_bytes_with_the_threads(monkeypatch):
    net, proofs = classifier([1, -1]), []
    options = {"feeds": net.feeds(45), "eval_dataset": net.feeds(32, seed=5), "effort": "balanced"}

    def result(**more):
        run = net.calibrate(no_cache=True, **options, **more)
        return run.model_path.read_bytes(), run.report.outputs[0].sqnr_db

    def proven(*arguments):
        proofs.append(can_batch(*arguments))
        return proofs[-1]

    monkeypatch.setattr(runner, "can_batch", proven)
    batched = result(threads=3)
    assert set(proofs) == {True}
    assert result(threads=1) == batched
    monkeypatch.setattr(runner, "can_batch", lambda *arguments: False)
    assert result()[1] == pytest.approx(batched[1], abs=0.5)
