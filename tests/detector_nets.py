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


def query_based(outputs=("labels", "boxes", "scores")):
    """As a DETR: one TopK picks the queries, and another sorts the detections.

    It finds the squares of `scenes`. `outputs` are the names of its labels, boxes and scores.
    """
    net, side, width = Net((1, 3, SIZE, SIZE)), SIZE // 4, 8
    colours = net.weights(width, 3, 4, 4) / 4
    colours[:CLASSES] = np.eye(3)[..., None, None] / 16
    cells = net.op("Relu", net.op("Conv", net.x, colours, strides=[4, 4]))
    cells = net.op("Transpose", net.op("Reshape", cells, [1, width, -1]), perm=[0, 2, 1])
    merit = net.op("MatMul", cells, (np.arange(width) < CLASSES)[:, None] * 1.0, out="merit")
    _, picked = net.op("TopK", merit, [16], axis=1, out=["best", "picked"])

    def rows(table, indices, columns, out=None):
        tiled = net.op("Tile", indices, [1, 1, columns])
        return net.op("GatherElements", table, tiled, axis=1, out=out)

    def dense(x, weight, bias, out=None):
        return net.op("Add", net.op("MatMul", x, weight), np.full(weight.shape[1], bias), out=out)

    mixing = np.eye(width) + net.weights(width, width) / 20
    hidden = net.op("Relu", dense(rows(cells, picked, width, "queries"), mixing, 0.0), out="hidden")
    chances = net.op("Sigmoid", dense(hidden, 10 * np.eye(width, CLASSES), -6.0, "logits"))
    centres = np.tile(4 * _cells(side).reshape(2, -1).T + 2, 2)[None]
    anchors = rows(centres + np.array([-4, -4, 4, 4]), picked, 4)
    corners = net.op("Add", dense(hidden, net.weights(width, 4), 0.0), anchors)
    labels, boxes, scores = outputs
    _, best = net.op("TopK", net.op("Flatten", chances), [20], out=[scores, "best_pairs"])
    net.op("Mod", best, np.int64(CLASSES), out=labels)
    rows(corners, net.op("Unsqueeze", net.op("Div", best, np.int64(CLASSES)), [2]), 4, boxes)
    return net


def scenes(count, seed=0):
    """Three bright squares on a dim background. The colour of a square is its class."""
    random, feeds = np.random.default_rng(seed), []
    for _ in range(count):
        image = random.uniform(0, 0.2, (1, 3, SIZE, SIZE)).astype(np.float32)
        for top, left in 8 * np.transpose(np.divmod(random.choice(16, 3, replace=False), 4)):
            image[0, random.integers(3), top : top + 4, left : left + 4] = random.uniform(0.7, 1)
        feeds.append({"x": image})
    return feeds
