"""Small networks that equalization cannot save: hard-swish blocks, and a transformer."""

import math

import numpy as np
from nets import Net

WIDTH, HEADS, TOKENS = 32, 2, 6
# A quarter of the channels are much wider than the others, and matter no more.
UNEVEN = np.where(np.arange(WIDTH) % 4 == 1, 40.0, 0.5)


def hard_swish(net, x, out=None):
    return net.op("Mul", x, net.op("HardSigmoid", x, alpha=1 / 6), out=out)


def mobile_block(opset=17):
    """Conv, hard-swish, depthwise Conv, hard-swish, Conv. Its tensors have names to refer to."""
    net = Net(opset=opset)
    x = hard_swish(net, net.conv(net.x, 3, WIDTH, gains=UNEVEN, out="expanded"), out="hidden")
    x = hard_swish(net, net.conv(x, WIDTH, WIDTH, group=WIDTH, out="depthwise"), out="mixed")
    weight = net.const(net.weights(8, WIDTH, 1, 1) / UNEVEN[:, None, None], "projection")
    net.op("Conv", x, weight, np.zeros(8), out="y")
    return net


def dense(net, x, inputs, outputs, gains=1.0, out=None):
    product = net.op("MatMul", x, net.weights(outputs, inputs).T * gains / 2)
    return net.op("Add", product, net.rng.normal(0, 0.1, outputs), out=out)


def layer_norm(net, x, out=None):
    gain, offset = net.rng.uniform(0.5, 1.5, WIDTH), net.rng.normal(0, 0.1, WIDTH)
    return net.op("LayerNormalization", x, gain, offset, out=out)


def attention(net, x, divide):
    """One projection for the queries, keys and values, which `divide` takes apart."""
    fused = dense(net, x, WIDTH, 3 * WIDTH, np.repeat([8, 1 / 8, 1 / 4], WIDTH), out="qkv")
    size = WIDTH // HEADS
    if divide == "Gather":
        stacked = net.op("Reshape", fused, [0, TOKENS, 3, HEADS, size])
        stacked = net.op("Transpose", stacked, perm=[2, 0, 3, 1, 4])
        q, k, v = (net.op("Gather", stacked, index) for index in range(3))
    else:
        parts = net.op("Split", fused, axis=-1, out=["q", "k", "v"])
        parts = (net.op("Reshape", part, [0, TOKENS, HEADS, size]) for part in parts)
        q, k, v = (net.op("Transpose", part, perm=[0, 2, 1, 3]) for part in parts)
    scores = net.op("MatMul", q, net.op("Transpose", k, perm=[0, 1, 3, 2]))
    mixed = net.op("MatMul", net.op("Softmax", net.op("Mul", scores, 1 / math.sqrt(size))), v)
    joined = net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, TOKENS, WIDTH])
    return dense(net, joined, WIDTH, WIDTH, 4.0)


def transformer(divide="Gather", post_norm=False):
    """One block. A channel of its residual stream is an outlier, and so is one token."""
    net = Net((1, TOKENS, 8))
    x = dense(net, net.x, 8, WIDTH, np.where(np.arange(WIDTH) == 5, 8, 1))
    positions = net.rng.normal(0, 0.3, (TOKENS, WIDTH)) * np.array([200, 1, 1, 1, 1, 1])[:, None]
    x = net.op("Add", x, positions, out="embedded")
    normal = layer_norm(net, x, out="normal")
    x = net.op("Add", normal if post_norm else x, attention(net, normal, divide), out="attended")
    hidden = net.swish(dense(net, layer_norm(net, x), WIDTH, 2 * WIDTH))
    x = net.op("Add", x, dense(net, hidden, 2 * WIDTH, WIDTH), out="stream")
    dense(net, layer_norm(net, x), WIDTH, 4, out="y")
    return net


def improved(net, **options):
    """Calibrate at the default effort. These networks are so small that any rewrite costs much."""
    defaults = {"effort": "balanced", "eval_dataset": net.feeds(seed=5), "max_overhead": 500}
    return net.calibrate(feeds=net.feeds(40), **defaults | options)


def kept_rewrites(run):
    return {rewrite.step for rewrite in run.report.priced_rewrites}


def output_db(run):
    return run.report.outputs[0].sqnr_db
