"""Small detectors with their decode in the graph, in the forms that exporters write."""

import numpy as np
from nets import Net

SIZE, STRIDES, BINS, CLASSES = 32, (8, 16), 4, 3
SIDES = [SIZE // stride for stride in STRIDES]
EXTRA_CHANNELS = {"detect": 0, "segment": 5, "pose": 6, "obb": 1}


def _features(net):
    first = net.swish(net.conv(net.x, 3, 8, strides=[8, 8], out="stem"), out="p3")
    return first, net.swish(net.conv(first, 8, 8, strides=[2, 2]), out="p4")


def _cells(side):
    return np.stack(np.meshgrid(np.arange(side), np.arange(side))).astype(float)


def anchor_based(shape=(1, 3, SIZE, SIZE)):
    """As YOLOv5 with one anchor. The last layers write head0 and head1."""
    net, rows = Net(shape), []
    for level, (features, side) in enumerate(zip(_features(net), SIDES, strict=True)):
        raw = net.conv(features, 8, 5 + CLASSES, 1, out=f"head{level}")
        values = net.op("Sigmoid", net.op("Transpose", raw, perm=[0, 2, 3, 1]))
        names = [f"{part}{level}" for part in ("xy", "wh", "conf")]
        xy, wh, conf = net.op("Split", values, [2, 2, 1 + CLASSES], axis=3, out=names)
        xy = net.op("Add", net.op("Mul", xy, 2.0), _cells(side).transpose(1, 2, 0) - 0.5)
        wh = net.op("Mul", net.op("Pow", net.op("Mul", wh, 2.0), 2.0), [10.0, 13.0])
        joined = net.op("Concat", net.op("Mul", xy, float(STRIDES[level])), wh, conf, axis=3)
        rows.append(net.op("Reshape", joined, [1, -1, 5 + CLASSES]))
    net.op("Concat", *rows, axis=1, out="y")
    return net


def anchor_free(kind="detect", dfl="Conv", joins_first=False):
    """As YOLOv8. The last layers write box0, cls0, extra0, box1 and so on, and `protos`.

    With `joins_first`, box and class logits pass through one Concat, as older exports have it.
    """
    net = Net((1, 3, SIZE, SIZE))
    features = _features(net)

    def heads(name, channels):
        return [net.conv(x, 8, channels, 1, out=f"{name}{i}") for i, x in enumerate(features)]

    def flat(levels, channels):
        return net.op("Concat", *(net.op("Reshape", x, [1, channels, -1]) for x in levels), axis=2)

    boxes, logits = heads("box", 4 * BINS), heads("cls", CLASSES)
    if joins_first:
        levels = [net.op("Concat", *pair, axis=1) for pair in zip(boxes, logits, strict=True)]
        both = flat(levels, 4 * BINS + CLASSES)
        boxes, logits = net.op("Split", both, [4 * BINS, CLASSES], axis=1, out=["bins", "logits"])
    else:
        boxes, logits = flat(boxes, 4 * BINS), flat(logits, CLASSES)
    bins, values = net.op("Reshape", boxes, [1, 4, BINS, -1]), np.arange(float(BINS))
    if dfl == "Conv":
        chances = net.op("Softmax", net.op("Transpose", bins, perm=[0, 2, 1, 3]), axis=1)
        sides = net.op("Conv", chances, values.reshape(1, -1, 1, 1), out="dfl")
    else:
        chances = net.op("Softmax", net.op("Transpose", bins, perm=[0, 1, 3, 2]), axis=3)
        sides = net.op("MatMul", chances, values[:, None], out="dfl")
    sides = net.op("Reshape", sides, [1, 4, -1])
    near, far = net.op("Split", sides, [2, 2], axis=1, out=["near", "far"])
    centres = np.hstack([_cells(side).reshape(2, -1) for side in SIDES])[None] + 0.5
    strides = np.repeat(STRIDES, np.square(SIDES)).astype(float)
    shift, parts = net.op("Div", net.op("Sub", far, near), 2.0), []
    if count := EXTRA_CHANNELS[kind]:
        parts = [flat(heads("extra", count), count)]
    if kind == "obb":
        parts = [net.op("Mul", net.op("Sub", net.op("Sigmoid", parts[0]), 0.25), np.pi)]
        shift = net.op("Mul", shift, net.op("Cos", parts[0]))
    if kind == "pose":
        points = net.op("Reshape", parts[0], [1, -1, 3, len(strides)])
        xy, seen = net.op("Split", points, [2, 1], axis=2, out=["xy", "seen"])
        xy = net.op("Mul", net.op("Add", net.op("Mul", xy, 2.0), centres), strides)
        points = net.op("Concat", xy, net.op("Sigmoid", seen), axis=2)
        parts = [net.op("Reshape", points, [1, count, -1])]
    if kind == "segment":
        net.swish(net.conv(features[0], 8, count), out="protos")
    boxes = net.op("Concat", net.op("Add", shift, centres), net.op("Add", near, far), axis=1)
    scores = net.op("Sigmoid", logits, out="scores")
    net.op("Concat", net.op("Mul", boxes, strides), scores, *parts, axis=1, out="y")
    return net
