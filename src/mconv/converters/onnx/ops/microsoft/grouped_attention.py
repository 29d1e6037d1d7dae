"""GroupQueryAttention: causal attention with a cache, in which several heads share their keys and values.

The lengths are inputs. The new tokens of each sequence go right after its real past, over any padding, and the cache
grows only when the total length passes its size.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from mconv.analysis.state import CacheSlots, before_reordering
from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads
from mconv.converters.onnx.ops.microsoft.attention import consecutive_positions, rotated, score_scale
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.folding import sizes_of
from mconv.ir.graph import Value
from mconv.ir.ops.attention import join_heads, split_heads
from mconv.ir.ops.windows import LOWEST

# Settings that only these values leave without effect.
_PLAIN_SETTINGS = {"sliding_window_cache": 0, "qk_output": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}


class _Cache(NamedTuple):
    """For each sequence, the slots at which its new tokens start and its real ones end. Then each entry's slot."""

    starts: Value
    ends: Value
    slots: Value
    is_appended: bool


def _cache(
    b: Importer, last: Value, total: Value, batch: Dim, past: Dim, tokens: Dim, size: int | None, is_carried: bool
) -> _Cache:
    """`size` is the length that the file states for the new cache."""
    grown = used = past + tokens
    if (stated := sizes_of(total)) is not None:
        used = stated.item()
        for least, most in ((tokens, used), (used, grown)):
            b.same_size(dims.is_less(most, least), 0, "its total length and that of its past and its new tokens")
    elif size and size != grown:
        used = dims.maximum(size - 1, tokens)
    _require_value(b, total, used)
    _require_value(b, last, used - 1)
    is_unpadded = (known := sizes_of(last)) is not None and all(at == grown - 1 for at in known.ravel().tolist())
    # onnxruntime refuses any other length. The limits show a target that the numbers are small.
    ends = b.add(b.apply(ops.Min, b.apply(ops.Max, b.cast(b.reshape(last, (batch,)), "int64"), 0), grown - 1), 1)
    if past == 0 or is_unpadded:
        return _Cache(b.sizes([past]), ends, b.iota(grown, "int64"), is_appended=True)
    starts = b.apply(ops.Max, b.sub(ends, tokens), 0)
    if is_carried and batch == 1 and dims.symbols_in(past):
        return _Cache(starts, ends, b.op(CacheSlots, starts, past=past, tokens=tokens), is_appended=True)
    length = size or dims.maximum(b.as_sizes(b.reshape(total, (1,)), low=1)[0], past)
    return _Cache(starts, ends, b.iota(length, "int64"), is_appended=False)


def _stated_size(b: Importer, op: SourceNode) -> int | None:
    shapes = [info.type.tensor_type.shape.dim for info in b.model.graph.output if info.name in op.proto.output[1:2]]
    return next((shape[2].dim_value for shape in shapes if len(shape) == 4 and shape[2].dim_value > 0), None)


def _is_carried(b: Importer, op: SourceNode, past: Value | None) -> bool:
    """Whether the cache only passes from call to call, and its layout is free."""
    outputs = {info.name for info in b.model.graph.output}
    is_port = past is not None and before_reordering(past) in b.main.inputs
    return not b.form.keeps_cache_layout and is_port and len(outputs.intersection(op.proto.output[1:3])) == 2


def _require_value(b: Importer, length: Value, value: Dim) -> None:
    """Tells the check what to feed, if the length is an input or the sum of a mask. Random values are invalid."""
    while step := length.produced_by(ops.Cast, ops.Reshape, ops.Sub, ops.ReduceSum):
        length = step.x
        if isinstance(step, ops.ReduceSum):
            value = 1
    if length in b.graph.inputs:
        b.graph.required_values[length.name] = value


def _mask(b: Importer, cache: _Cache, tokens: Dim, window: int, is_causal: bool) -> Value:
    ends = b.unsqueeze(cache.ends, 1, 2, 3)
    own = b.unsqueeze(b.once(consecutive_positions, cache.starts, tokens), 1, 3)
    # How far each entry lies before each new token. Padding sees what the last real token does.
    distances = b.sub(b.op(ops.Min, own, b.sub(ends, 1)), cache.slots)
    tests = [b.apply(ops.GreaterOrEqual, distances, 0) if is_causal else b.op(ops.Less, cache.slots, ends)]
    if cache.slots.produced_by(CacheSlots):
        tests.append(b.apply(ops.GreaterOrEqual, cache.slots, 0))
    if window >= 0:
        tests.append(b.apply(ops.Less, distances, window))
    return b.where(reduce(partial(b.apply, ops.And), tests), 0, LOWEST)


def _given_positions(b: Importer, positions: Value, total: Value, tokens: Dim) -> Value:
    """For a first prompt, onnxruntime reads one position and counts on from there."""
    counted = consecutive_positions(b, b.slice(b.reshape(positions, (-1,)), 0, 0, 1), tokens)
    return b.where(b.apply(ops.Equal, b.reshape(total, ()), tokens), counted, positions)


def _rows(b: Importer, cache: _Cache, heads: Dim, past: Dim, tokens: Dim) -> Value:
    """For each slot of each head, its row among those of the past, of the new tokens and one of zeros."""
    batch, count = cache.starts.shape[0], past + tokens + 1
    offsets = b.sub(cache.slots, b.unsqueeze(cache.starts, 1, 2))
    later = b.add(b.apply(ops.Min, offsets, tokens), past)
    firsts = b.reshape(b.mul(b.iota(batch * heads, "int64"), count), (batch, heads, 1))
    return b.add(b.where(b.apply(ops.Less, offsets, 0), cache.slots, later), firsts)


def _updated(b: Importer, past: Value | None, new: Value, cache: _Cache) -> Value:
    if not past or cache.is_appended:
        return b.concat([past, new], 2) if past else new
    batch, heads, tokens, size = new.shape
    joined = b.concat([past, new, b.full((batch, heads, 1, size), 0)], 2)
    return b.gather(b.reshape(joined, (-1, size)), b.once(_rows, cache, heads, past.shape[2], tokens), 0)


def _biased(b: Importer, mask: Value, bias: Value, cache: _Cache) -> Value:
    """The bias has a column for each slot that is in use."""
    if bias.shape[3] != cache.slots.shape[0] or cache.slots.produced_by(CacheSlots):
        bias = b.gather(bias, b.apply(ops.Min, cache.slots, bias.shape[3] - 1), 3)
    return b.add(bias, mask)


def _for_each_head(b: Importer, x: Value, heads: int) -> Value:
    batch, groups, *rest = x.shape
    return b.reshape(b.expand(b.unsqueeze(x, 2), (batch, groups, heads // groups, *rest)), (batch, heads, *rest))


def _attention(
    b: Importer, op: SourceNode, query: Value, key: Value, value: Value, mask: Value | None, sink: Value | None
) -> Value:
    """`sink` is one more score for each head, which takes a share of the softmax but has no value."""
    scale, limit = score_scale(op, query), max(op.get("softcap", 0.0), 0)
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
    past = past_key.shape[2] if past_key else 0
    cache = b.once(_cache, last, total, batch, past, tokens, _stated_size(b, op), _is_carried(b, op, past_key))
    is_interleaved = bool(op.get("rotary_interleaved", 0))
    if op.get("do_rotary", 0):
        if not cos or not sin:
            raise Unsupported("it lacks the tables for its rotation")
        if positions:
            positions = b.once(_given_positions, positions, total, tokens)
        else:
            positions = b.once(consecutive_positions, cache.starts, tokens)
        query, key = (rotated(b, x, positions, (cos, sin), 2 * cos.shape[1], is_interleaved) for x in (query, key))
    key, value = _updated(b, past_key, key, cache), _updated(b, past_value, value, cache)
    if (window := op.get("local_window_size", -1)) == 0:
        raise Unsupported("its window holds no token")
    mask = b.once(_mask, cache, tokens, window, bool(op.get("causal", 1)))
    if score_bias:
        mask = b.once(_biased, mask, score_bias, cache)
    y = _attention(b, op, query, _for_each_head(b, key, heads), _for_each_head(b, value, heads), mask, sink)
    return [join_heads(b, y), key, value]
