"""GroupQueryAttention: causal attention with a cache, in which several heads share their keys and values."""

from __future__ import annotations

from functools import partial, reduce

from mconv.converters.onnx.importer import Importer, SourceNode, reads
from mconv.converters.onnx.ops.microsoft.attention import consecutive_positions, rotated, score_scale
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.dims import Dim
from mconv.ir.folding import sizes_of
from mconv.ir.graph import Value
from mconv.ir.ops.attention import join_heads, split_heads
from mconv.ir.ops.windows import LOWEST

# Settings that only these values leave without effect.
_PLAIN_SETTINGS = {"sliding_window_cache": 0, "qk_output": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}


def _lengths(b: Importer, last: Value, total: Value, batch: Dim, past: Dim, tokens: Dim) -> tuple[Value, Value]:
    """For each sequence, where its new tokens start and end in the cache. Those of a batch may be padded."""
    if (stated := sizes_of(total)) is not None:
        b.same_size(stated.item(), past + tokens, "its total length and that of its past and its new tokens")
    _require_value(b, total, past + tokens)
    _require_value(b, last, past + tokens - 1)
    b.graph.note("the cache of a GroupQueryAttention grows with each call; do not feed a past of the greatest length")
    if batch == 1:  # the longest sequence has no padding
        return b.sizes([past]), b.sizes([past + tokens])
    ends = b.add(b.cast(b.reshape(last, (batch,)), "int64"), 1)
    return b.apply(ops.Max, b.sub(ends, tokens), 0), ends


def _require_value(b: Importer, length: Value, value: Dim) -> None:
    """Tells the check what to feed, if the length is an input or the sum of a mask. Other values are invalid."""
    while step := length.produced_by(ops.Cast, ops.Reshape, ops.Sub, ops.ReduceSum):
        length = step.x
        if isinstance(step, ops.ReduceSum):
            value = 1
    if length in b.graph.inputs:
        b.graph.required_values[length.name] = value


def _distances(b: Importer, starts: Value, tokens: Dim, keys: Dim) -> Value:
    """How far each place of the cache lies before each new token, shaped (batch, 1, tokens, keys)."""
    return b.sub(b.unsqueeze(b.once(consecutive_positions, starts, tokens), 1, 3), b.iota(keys, "int64"))


def _mask(
    b: Importer, starts: Value, ends: Value, tokens: Dim, keys: Dim, window: int, is_causal: bool
) -> Value | None:
    distances, tests = b.once(_distances, starts, tokens, keys), []
    if is_causal:
        tests.append(b.apply(ops.GreaterOrEqual, distances, 0))
    if window >= 0:
        tests.append(b.apply(ops.Less, distances, window))
    if ends.shape != (1,):
        tests.append(b.op(ops.Less, b.iota(keys, "int64"), b.unsqueeze(ends, 1, 2, 3)))
    return b.where(reduce(partial(b.apply, ops.And), tests), 0, LOWEST) if tests else None


def _placement(b: Importer, starts: Value, tokens: Dim, keys: Dim) -> tuple[Value, Value]:
    """The factor that keeps the past of each sequence, and the matrix that puts its new tokens right after it."""
    is_past = b.op(ops.Less, b.unsqueeze(b.iota(keys, "int64"), 1), b.unsqueeze(starts, 1, 2, 3))
    is_place = b.apply(ops.Equal, b.once(_distances, starts, tokens, keys), 0)
    return b.cast(is_past, "float32"), b.move_axis(b.cast(is_place, "float32"), 2, 3)


def _appended(b: Importer, past: Value | None, new: Value, starts: Value) -> Value:
    if not past:
        return new
    joined = b.concat([past, new], 2)
    if starts.shape == (1,):
        return joined
    kept, places = b.once(_placement, starts, new.shape[2], joined.shape[2])
    return b.add(b.mul(joined, kept), b.op(ops.MatMul, places, new))


def _for_each_head(b: Importer, x: Value, heads: int) -> Value:
    batch, groups, *rest = x.shape
    return b.reshape(b.expand(b.unsqueeze(x, 2), (batch, groups, heads // groups, *rest)), (batch, heads, *rest))


def _attention(
    b: Importer, op: SourceNode, query: Value, key: Value, value: Value, mask: Value | None, sink: Value | None
) -> Value:
    """`sink` is one more score for each head, which takes a share of the softmax but has no value."""
    scale, limit = score_scale(op, query), op.get("softcap", 0.0)
    if op.get("smooth_softmax", 0) == 1 and not sink:
        sink = b.const([0], "float32")
    if not limit and not sink:
        return b.op(ops.Attention, query, key, value, mask, scale=scale)
    scores = b.op(ops.MatMul, b.mul(query, scale), b.move_axis(key, 3, 2))
    if limit:
        scores = b.mul(b.op(ops.Tanh, b.div(scores, limit)), limit)
    if mask:
        scores = b.add(scores, mask)
    if sink:
        scores = b.concat([scores, b.expand(b.along(sink, 1, 4), (*scores.shape[:3], 1))], 3)
    return b.op(ops.MatMul, b.slice(b.op(ops.Softmax, scores, axis=3), 3, 0, key.shape[2]), value)


@reads("com.microsoft.GroupQueryAttention")
def read_grouped_attention(
    b: Importer,
    op: SourceNode,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    sink: Value | None = None,
    *others: Value | None,
) -> list[Value]:
    if others:
        raise Unsupported("mconv does not handle its quantised cache, its norms of heads or its padded chunks")
    for name, plain in _PLAIN_SETTINGS.items():
        op.choice(name, (plain,), plain)
    op.ignore("kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    heads, groups = op.get("num_heads"), op.get("kv_num_heads")
    if not key or not value:
        size = query.shape[2] // (heads + 2 * groups)
        query, key, value = b.split(query, [heads * size, groups * size, groups * size], 2)
    query, key, value = split_heads(b, query, heads), split_heads(b, key, groups), split_heads(b, value, groups)
    batch, _, tokens, _ = query.shape
    b.same_size(tokens, key.shape[2], "the numbers of its queries and of its new keys")
    starts, ends = b.once(_lengths, last, total, batch, past_key.shape[2] if past_key else 0, tokens)
    is_interleaved = bool(op.get("rotary_interleaved", 0))
    if op.get("do_rotary", 0):
        if not cos or not sin:
            raise Unsupported("it lacks the tables for its rotation")
        positions = positions or b.once(consecutive_positions, starts, tokens)
        query, key = (rotated(b, x, positions, (cos, sin), 2 * cos.shape[1], is_interleaved) for x in (query, key))
    key, value = _appended(b, past_key, key, starts), _appended(b, past_value, value, starts)
    mask = b.once(_mask, starts, ends, tokens, key.shape[2], op.get("local_window_size", -1), bool(op.get("causal", 1)))
    if score_bias:
        mask = b.once(Importer.add, score_bias, mask) if mask else score_bias
    y = _attention(b, op, query, _for_each_head(b, key, heads), _for_each_head(b, value, heads), mask, sink)
    return [join_heads(b, y), key, value]
