"""Store equal weights once. Preparation gave each layer its own copy of a shared weight."""

import hashlib
from dataclasses import replace

from quantkit.graph.cut import without_dead_code
from quantkit.graph.network import Network


def with_shared_weights(model: Network) -> Network:
    """Each layer of a QDQ graph keeps its own DequantizeLinear, scale and bias."""
    first_names: dict[tuple[object, ...], str] = {}
    names = {}
    for name, array in model.constants.items():
        if array.ndim > 1 and array.size > 1 and not array.dtype.hasobject:
            key = (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
            if (first := first_names.setdefault(key, name)) != name:
                names[name] = first
    nodes = [
        node
        if names.keys().isdisjoint(node.inputs)
        else node.changed([names.get(n, n) for n in node.inputs])
        for node in model.nodes
    ]
    return without_dead_code(replace(model, nodes=nodes)) if names else model
