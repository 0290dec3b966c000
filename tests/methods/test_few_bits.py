"""What reconstruction and equalization do differently for weights with few bits."""

import numpy as np
import pytest
from nets import Net

from quantkit.methods.equalization import ChannelWeightNoise, Weight, solve_factors
from quantkit.methods.reconstruction.gptq import search_weight_ranges
from quantkit.methods.reconstruction.layer_fit import fit_to_activation
from quantkit.methods.reconstruction.regression import Solution
from quantkit.methods.reconstruction.rows import Rows
from quantkit.quant.encoding import Encoding, QuantSpec
from quantkit.quant.weights import Layer, WeightScales

DATA = Encoding(1 / 128, 128)


def layer_with(**spec):
    net = Net((1, 1))
    net.op("Gemm", net.x, [[1.0]])
    return Layer(net.network().nodes[0], "b", "y", QuantSpec(4, True, True, **spec), 2)


def test_the_range_search_clips_4_bit_weights_and_can_use_the_lowest_level():
    weights = np.random.default_rng(0).laplace(size=(1, 512, 2)).astype(np.float32)
    solution = Solution(weights, np.eye(512, dtype=np.float32)[None], np.arange(512), np.zeros(2))
    layer = layer_with(narrow_range=False)
    scales, integers = search_weight_ranges(solution, np.ones((1, 2)), 4, layer, DATA, None)
    whole = WeightScales.of(layer, DATA, weights[0].min(axis=0), weights[0].max(axis=0), None)
    assert (integers.min(), integers.max(), *scales.zero_point) == (-8, 7, 0, 0)
    assert scales.errors(weights[0].T).sum() < 0.8 * whole.errors(weights[0].T).sum()


@pytest.mark.parametrize("power_of_two", [False, True])
def test_an_output_is_fitted_where_its_activation_passes_it(power_of_two):
    patches = np.random.default_rng(0).integers(0, 256, (1, 1, 2000), np.uint8)
    x = DATA.dequantize(patches)
    targets = np.concatenate([1.2 * x - 0.3, 0 * x - 5], axis=1)  # The second is never active.
    rows = Rows(patches, targets, np.ones(2000), np.zeros(2000), np.zeros(2000, bool))
    old = WeightScales(layer_with(power_of_two=power_of_two), DATA, np.ones(2), np.zeros(2))
    matrices, bias = np.ones((1, 2, 1), np.float32), np.float32([-0.3, -4])
    new, bias = fit_to_activation(lambda y: y.clip(0), [rows], matrices, old, bias)
    # With no gain, the shift is the mean error of the active rows: 0.2 x, for x over about 0.2.
    expected = [1, 1, -0.18, -4] if power_of_two else [1.2, 1, -0.3, -4]
    assert [*new.scale, *bias] == pytest.approx(expected, abs=0.015)


def test_equalization_evens_out_the_columns_of_a_weight_with_a_scale_per_row():
    weight = np.outer([1, 100], [1, 16])[None].astype(float)
    ids = np.array([0, 1])
    noise = ChannelWeightNoise([Weight(ids + 2, ids, weight**8, np.ones(2), np.ones(2))])
    first, second, *rows = solve_factors([noise], np.full(4, 1e-3), np.full(4, 1e3))
    assert 4 < second / first < 16  # Between even inputs and even weights.
    assert rows == [1, 1]
