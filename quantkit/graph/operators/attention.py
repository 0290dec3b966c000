"""The decompositions of Attention and RotaryEmbedding, in tensors of four axes at most.

What depends only on sizes and constants, such as a causal mask, is folded afterwards.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np

from quantkit.graph.operators.decompositions import MissingFeatureError, known_shape

if TYPE_CHECKING:
    from onnx_ir import Value

    from quantkit.graph.editing import Replacement

SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def attention(
    new: Replacement,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 1,
    **window: int,
) -> list[Value]:
    """The optional outputs are all keys, all values, and the scores at one of four stages."""
    is_flat = len(known_shape(new)) == 3
    heads = q_num_heads if is_flat else _fixed_size(new, q, 1)
    key_heads = kv_num_heads if is_flat else _fixed_size(new, k, 1)
    if scale is None:
        scale = _head_size(new, heads) ** -0.5

    def regrouped(x: Value, count: int) -> Value:
        """The queries that share a key's head become more rows of it, so no key is copied."""
        return x if heads == key_heads else new.op("Reshape", x, [0, count, -1, 0])

    if is_flat:
        q, k, v = _by_head(new, q, heads), _by_head(new, k, key_heads), _by_head(new, v, key_heads)
    if past_key and past_value:
        k, v = new.op("Concat", past_key, k, axis=2), new.op("Concat", past_value, v, axis=2)
    queries = regrouped(new.op("Mul", q, scale), key_heads)
    scores = regrouped(new.op("MatMul", queries, new.op("Transpose", k, perm=[0, 1, 3, 2])), heads)
    capped = scores
    if softcap:
        capped = new.op("Mul", new.op("Tanh", new.op("Mul", scores, 1 / softcap)), softcap)

    rules = _position_rules(new, q, k, past_key, key_counts, **window)
    bias = mask
    if mask and new.tensor(mask).dtype == bool:
        bias, rules = None, [mask, *rules]
    hidden = float(np.finfo(new.tensor(new.x).dtype or np.float32).min)
    if rules:
        bias = new.op("Where", reduce(partial(new.op, "And"), rules), bias or 0.0, hidden)
    masked = new.op("Add", capped, bias) if bias else capped
    weights = new.op("Softmax", masked, axis=-1)
    if bias and rules and (mask or key_counts):  # A query that sees no key gives zeros.
        sees_a_key = new.op("Greater", new.along("ReduceMax", bias, [-1]), hidden)
        weights = new.op("Mul", weights, new.op("Where", sees_a_key, 1.0, 0.0))

    y = regrouped(new.op("MatMul", regrouped(weights, key_heads), v), heads)
    if is_flat:
        y = new.op("Reshape", new.op("Transpose", y, perm=SWAP_HEADS_AND_TOKENS), [0, 0, -1])
    others = [k, v, (scores, capped, masked, weights)[qk_matmul_output_mode]]
    return [y, *(new.op("Identity", each) for each in others[: len(new.node.outputs) - 1])]


def _position_rules(
    new: Replacement,
    q: Value,
    k: Value,
    past_key: Value | None,
    key_counts: Value | None,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    """Return the boolean masks that limit the keys of each query by their positions."""
    ahead = 0 if is_causal else right_window_size
    if max(ahead, left_window_size) < 0 and not key_counts:
        return []
    keys = new.op("Range", 0, _token_count(new, k), 1)
    queries = new.along("Unsqueeze", new.op("Range", 0, _token_count(new, q), 1), [1])
    rules = []
    if key_counts:  # The queries are the last of these keys, and the other keys are padding.
        counts = new.op("Reshape", key_counts, [-1, 1, 1, 1])
        queries = new.op("Add", queries, new.op("Sub", counts, _token_count(new, q)))
        rules.append(new.op("Less", keys, counts))
    elif past_key:
        queries = new.op("Add", queries, _token_count(new, past_key))
    if ahead >= 0:
        rules.append(new.op("Less", keys, new.op("Add", queries, ahead + 1)))
    if left_window_size >= 0:
        rules.append(new.op("Greater", keys, new.op("Sub", queries, left_window_size + 1)))
    return rules


def rotary_embedding(
    new: Replacement,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """Turn pairs of channels: neighbours if `interleaved`, or else one from each half."""
    is_flat, size = len(known_shape(new)) == 3, _head_size(new, num_heads)
    turned = rotary_embedding_dim or size
    if is_flat:
        x = new.op("Reshape", x, [0, 0, num_heads, size])
    if positions:
        cos, sin = (new.op("Gather", table, positions) for table in (cos, sin))
    cos, sin = (new.along("Unsqueeze", table, [2 if is_flat else 1]) for table in (cos, sin))

    def channels(start: int, stop: int, step: int = 1) -> Value:
        return new.op("Slice", x, [start], [stop], [3], [step])

    if interleaved:
        first, second = channels(0, turned, 2), channels(1, turned, 2)
    else:
        first, second = channels(0, turned // 2), channels(turned // 2, turned)
    parts = [
        new.op("Sub", new.op("Mul", first, cos), new.op("Mul", second, sin)),
        new.op("Add", new.op("Mul", first, sin), new.op("Mul", second, cos)),
    ]
    if interleaved:
        pairs = new.op("Concat", *(new.op("Reshape", p, [0, 0, -1, 1]) for p in parts), axis=3)
        parts = [new.op("Reshape", pairs, [0, 0, -1, turned])]
    if turned < size:
        parts.append(channels(turned, size))
    y = new.op("Concat", *parts, axis=3) if len(parts) > 1 else parts[0]
    return new.op("Reshape", y, [0, 0, -1]) if is_flat else y


def _by_head(new: Replacement, x: Value, heads: int) -> Value:
    """Turn batch x tokens x channels into batch x heads x tokens x channels."""
    return new.op("Transpose", new.op("Reshape", x, [0, 0, heads, -1]), perm=SWAP_HEADS_AND_TOKENS)


def _token_count(new: Replacement, x: Value) -> Value:
    return new.op("Gather", new.op("Shape", x), 2)


def _head_size(new: Replacement, heads: int) -> int:
    size = _fixed_size(new, new.x, -1)
    return size // heads if len(known_shape(new)) == 3 else size


def _fixed_size(new: Replacement, x: Value, axis: int) -> int:
    shape = new.tensor(x).shape
    size = shape[axis] if shape else None
    if size is None:
        raise MissingFeatureError("this operator for heads of unknown size or number")
    return size
