"""Attention with and without its projections, and rotary embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads
from mconv.converters.onnx.ops.microsoft.qlinear import dequantized_factor
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.graph import Value, static
from mconv.ir.ops.attention import join_heads, split_heads
from mconv.ir.ops.linear import matmul
from mconv.ir.ops.windows import LOWEST


def score_scale(op: SourceNode, query: Value) -> float:
    return op.get("scale", 0.0) or 1 / math.sqrt(static(query.shape[-1], "the size of a head"))


def _padding_mask(b: Importer, mask: Value, batch: Dim, keys: Dim, fill: float) -> Value:
    """What is added to the scores, for a mask of 0 and 1, or for the ends and then the starts of the sequences."""
    if mask.rank in (2, 3):
        b.same_size(mask.shape[-1], keys, "the lengths of its mask and of its keys")
        return b.where(b.unsqueeze(b.apply(ops.Greater, mask, 0), *range(1, 5 - mask.rank)), 0, fill)
    if mask.rank != 1 or mask.shape[0] == 3 * batch + 2:
        raise Unsupported(f"mconv does not handle its mask of the shape {list(mask.shape)}")
    ends, *starts = (b.unsqueeze(part, 1, 2, 3) for part in b.split(mask, 2 if mask.shape[0] == 2 * batch else 1, 0))
    b.same_size(ends.shape[0], batch, "the batch sizes of its mask and of its input")
    positions = b.iota(keys, mask.dtype)
    is_kept = b.op(ops.Less, positions, ends)
    if starts:
        is_kept = b.op(ops.And, is_kept, b.op(ops.GreaterOrEqual, positions, starts[0]))
    return b.where(is_kept, 0, fill)


def _mask(
    b: Importer, mask: Value | None, batch: Dim, tokens: Dim, keys: Dim, past: Dim | None, fill: float
) -> Value | None:
    """`past` is the number of keys before the first query, if the attention is causal."""
    padding = _padding_mask(b, mask, batch, keys, fill) if mask else None
    if past is None or tokens == 1:
        return padding
    rows = b.unsqueeze(b.add(b.iota(tokens, "int64"), past), 1)
    if keys != past + tokens:  # onnxruntime hides nothing from the last query
        rows = b.where(b.apply(ops.Equal, rows, past + tokens - 1), keys, rows)
    return b.where(b.op(ops.LessOrEqual, b.iota(keys, "int64"), rows), padding or 0, LOWEST)


def _attend(
    b: Importer,
    op: SourceNode,
    heads: Sequence[Value],
    past: Sequence[Value],
    mask: Value | None,
    score_bias: Value | None,
) -> list[Value]:
    """The result, and all keys and values. `heads` has the queries and the new keys and values."""
    query, key, value = heads
    past_length = past[0].shape[2] if past else 0
    if past:
        key, value = b.concat([past[0], key], 2), b.concat([past[1], value], 2)
    is_causal, fill = op.get("unidirectional", 0), op.get("mask_filter_value", -10000.0)
    added = b.once(_mask, mask, query.shape[0], query.shape[2], key.shape[2], past_length if is_causal else None, fill)
    if score_bias:
        added = b.once(Importer.add, score_bias, added) if added else score_bias
    return [join_heads(b, b.op(ops.Attention, query, key, value, added, scale=score_scale(op, query))), key, value]


def _self_attention(
    b: Importer,
    op: SourceNode,
    x: Value,
    weights: Sequence[Value],
    bias: Value | None,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None = None,
) -> list[Value | None]:
    op.choice("do_rotary", (0,), 0)
    op.choice("past_present_share_buffer", (0,), 0)
    op.ignore("rotary_embedding_dim")
    projected = [matmul(b, x, part) for part in weights]
    if bias:
        projected = [*map(b.add, projected, b.split(bias, [part.shape[1] for part in weights], 0))]
    heads = [split_heads(b, part, op.get("num_heads")) for part in projected]
    earlier = [b.take(past, 0, index) for index in (0, 1)] if past else []
    y, *present = _attend(b, op, heads, earlier, mask, score_bias)
    return [y, b.stack(present, 0) if op.has_output(1) else None]


@reads("com.microsoft.Attention")
def read_attention(
    b: Importer,
    op: SourceNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
) -> list[Value | None]:
    parts = b.split(weights, op.get("qkv_hidden_sizes", ()) or 3, 1)
    return _self_attention(b, op, x, parts, bias, mask, past, score_bias)


@reads("com.microsoft.QAttention")
def read_quantized_attention(
    b: Importer,
    op: SourceNode,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    scale: Value,
    mask: Value | None = None,
    x_zero_point: Value | None = None,
    zero_point: Value | None = None,
    past: Value | None = None,
) -> list[Value | None]:
    def third(whole: Value, index: int) -> Value:
        return whole if dims.product(whole.shape) == 1 else b.split(whole, 3, -1)[index]

    parts = [
        dequantized_factor(b, third(weights, index), third(scale, index), zero_point and third(zero_point, index))
        for index in range(3)
    ]
    return _self_attention(b, op, dequantized_factor(b, x, x_scale, x_zero_point), parts, bias, mask, past)


@reads("com.microsoft.MultiHeadAttention")
def read_multi_head_attention(
    b: Importer,
    op: SourceNode,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
) -> list[Value]:
    if not key or not value:
        raise Unsupported("its inputs are packed into one tensor, a form that onnxruntime runs on GPUs only")
    count, parts = op.get("num_heads"), [query, key, value]
    if bias:
        width = query.shape[2]
        biases = b.split(bias, [width, width, bias.shape[0] - 2 * width], 0)
        # Keys and values that come in heads are from an earlier call, and have their bias.
        parts = [b.add(part, own) if part.rank == 3 else part for part, own in zip(parts, biases)]
    heads = [split_heads(b, part, count) if part.rank == 3 else part for part in parts]
    return _attend(b, op, heads, [past_key, past_value] if past_key and past_value else [], mask, score_bias)


def _angles(b: Importer, table: Value, positions: Value, half: Dim) -> Value:
    """The rows of a table of cosines or sines, shaped (batch, 1, tokens, half)."""
    return b.unsqueeze(b.slice(b.gather(table, positions, 0), -1, 0, half), 1)


def rotated(
    b: Importer, x: Value, positions: Value, tables: Sequence[Value], width: Dim, is_interleaved: bool
) -> Value:
    """Heads with their first `width` features rotated. `tables` are those of the cosines and the sines."""
    cos, sin = (b.once(_angles, table, positions, width // 2) for table in tables)
    turning, rest = b.slice(x, 3, 0, width), b.slice(x, 3, width, x.shape[3])
    first, second = (b.slice(turning, 3, at, width, 2) for at in (0, 1)) if is_interleaved else b.split(turning, 2, 3)
    halves = [b.sub(b.mul(first, cos), b.mul(second, sin)), b.add(b.mul(second, cos), b.mul(first, sin))]
    turned = b.reshape(b.stack(halves, -1), turning.shape) if is_interleaved else b.concat(halves, 3)
    return b.concat([turned, rest], 3)


def consecutive_positions(b: Importer, first: Value, tokens: Dim) -> Value:
    return b.add(b.reshape(first, (-1, 1)), b.iota(tokens, first.dtype))


@reads("com.microsoft.RotaryEmbedding")
def read_rotary(b: Importer, op: SourceNode, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    op.choice("scale", (1.0,), 1.0)
    op.ignore("is_packed_batching")  # it only lifts a check of the length
    width, count = op.get("rotary_embedding_dim", 0), op.get("num_heads", 0)
    heads = x
    if x.rank == 3:
        size = x.shape[2] // count if width and count else 2 * cos.shape[1]
        heads = split_heads(b, x, static(x.shape[2] // size, "the number of heads"))
    if positions.rank < 2:
        positions = b.once(consecutive_positions, positions, heads.shape[2])
    y = rotated(b, heads, positions, (cos, sin), width or heads.shape[3], bool(op.get("interleaved", 0)))
    return join_heads(b, y) if x.rank == 3 else y
