import math
import operator
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from nets import Net

from quantkit.arrays import coprime_stride
from quantkit.engine.collect import Summarizer
from quantkit.engine.statistics import Statistics

tensors = arrays(np.float32, (1, 3, 7), elements=st.floats(-(2.0**90), 2.0**90, width=32))


def merged(samples):
    return reduce(operator.add, (Statistics.of(sample, 1) for sample in samples))


def fields(s):
    arrays = (s.lows, s.highs, s.sampled.counts, s.peaks.counts)
    return s.sampled.top, s.peaks.top, *(array.tolist() for array in arrays)


@given(st.lists(tensors, min_size=2, max_size=6), st.data())
def test_any_order_and_split_merge_to_the_same_statistics(samples, data):
    shuffled = data.draw(st.permutations(samples))
    cut = data.draw(st.integers(1, len(samples) - 1))
    assert fields(merged(shuffled[:cut]) + merged(shuffled[cut:])) == fields(merged(samples))


@given(st.lists(tensors, min_size=1, max_size=4))
def test_extremes_are_exact_and_no_value_is_lost(samples):
    statistics, whole = merged(samples), np.concatenate(samples)
    assert np.array_equal(statistics.lows, whole.min((0, 2)))
    assert np.array_equal(statistics.highs, whole.max((0, 2)))
    assert statistics.sampled.counts.sum() == whole.size


@given(st.lists(st.integers(1, 200), min_size=1, max_size=4))
def test_the_stride_aliases_with_no_axis(shape):
    stride = coprime_stride(math.prod(shape), 100)
    assert all(math.gcd(stride, size) == 1 for size in shape)


def test_the_distribution_has_the_moments_of_the_data():
    values = np.random.default_rng(0).normal(1, 2, (4, 1, 16, 64, 64)).astype(np.float32)
    distribution = merged(values).distribution()
    assert distribution.mass.sum() == pytest.approx(values.size, rel=0.01)
    assert np.average(distribution.values, weights=distribution.mass) == pytest.approx(1, abs=0.04)
    assert np.average(distribution.values**2, weights=distribution.mass) == pytest.approx(
        5, rel=0.03
    )


def test_a_single_large_value_is_counted_though_the_subsample_misses_it():
    values = np.ones((1, 4, 500, 500), np.float32)
    values[0, 2, 123, 457] = 1000
    statistics = Statistics.of(values, 1)
    assert statistics.sampled.counts[0, 0] == 0
    distribution = statistics.distribution()
    assert (distribution.values[-1], distribution.mass[-1]) == (pytest.approx(1000, rel=0.01), 1)


@pytest.mark.parametrize("opset", [11, 18])
def test_reducing_inside_the_graph_changes_nothing(opset):
    net = Net((1, 3, 70, 70), opset=opset)
    names = ["x", net.conv(net.x, 3, 8), net.op("Flatten", net.nodes[-1].output[0])]
    inside, outside = (
        Summarizer(net.network(), names, flag, "cpu")(net.feeds()[0]) for flag in (True, False)
    )
    for name in names:
        assert np.array_equal(inside[name].lows.ravel(), outside[name].lows.ravel())
        assert np.array_equal(inside[name].subsample, outside[name].subsample)


@pytest.mark.parametrize("opset", [11, 18])
def test_a_long_vector_of_channels_has_a_range_for_each(opset):
    net = Net((4,), opset=opset)
    name = net.op("MatMul", net.x, net.weights(4, 40_000))
    summary = Summarizer(net.network(), [name], True, "cpu")(net.feeds()[0])[name]
    assert summary.lows.shape == (1, 40_000)


def test_an_activations_statistics_follow_from_its_inputs():
    def swish(x):
        return np.float32(x / (1 + np.exp(-x)))

    values = np.random.default_rng(0).normal([[-4], [0], [9]], 1, (3, 20000)).astype(np.float32)
    derived, measured = Statistics.of(values, 0).mapped(swish), Statistics.of(swish(values), 0)
    assert np.allclose([derived.lows, derived.highs], [measured.lows, measured.highs], atol=1e-5)
    means = [
        np.average(d.values, weights=d.mass)
        for d in (derived.distribution(), measured.distribution())
    ]
    assert means[0] == pytest.approx(means[1], rel=0.01)
