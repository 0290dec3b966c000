"""The estimate of the time on the chip follows the compilers' estimates in docs/benchmarks.md."""

import numpy as np
import pytest
from nets import Net

from quantkit.targets.cost import estimated_time
from quantkit.targets.plan import PlanOptions
from quantkit.targets.planner import make_plan
from quantkit.targets.target import load_target


def block_time(target, side, inputs, channels, groups):
    """Depthwise, then 1x1 and depthwise in groups, then a Concat and a 1x1 convolution."""
    net = Net((1, inputs, side, side))
    x = net.conv(net.x, inputs, inputs, group=inputs)
    sizes = [len(part) for part in np.array_split(range(channels), groups)]
    parts = [net.conv(net.conv(x, inputs, size, 1), size, size, group=size) for size in sizes]
    net.conv(net.op("Concat", *parts, axis=1), channels, inputs, 1)
    network, target = net.network(), load_target(target)
    return estimated_time(network, make_plan(network, target, PlanOptions()), target)


# Percent, as estimated by Vela for a U55, by RKNN's toolkit, and by VeriSilicon's simulator.
@pytest.mark.parametrize(
    ("target", "block", "groups", "measured"),
    [
        ("ethos-u55", (28, 32, 192), 4, 3),
        ("ethos-u55", (64, 8, 16), 2, 2),
        ("ethos-u55", (64, 8, 16), 4, 120),
        ("rk3588", (8, 128, 128), 4, 42),
        ("rk3588", (64, 8, 16), 4, 196),
        ("tflite-uint8", (8, 128, 128), 4, 43),
        ("rv1126", (14, 40, 240), 4, 22),
        ("rv1126", (64, 8, 16), 4, 22),
    ],
)
def test_the_price_of_groups_is_near_the_compilers(target, block, groups, measured):
    ratio = block_time(target, *block, groups) / block_time(target, *block, 1)
    assert ratio == pytest.approx(1 + measured / 100, rel=0.11)
