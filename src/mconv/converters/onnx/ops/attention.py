"""Attention and rotary embedding, which ONNX has from opset 23."""

from __future__ import annotations

from collections.abc import Sequence

from mconv.converters.onnx.importer import READ_FORMS, Importer, SourceNode
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import TRANSFORMER_OPSET, OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.ir import ops
from mconv.ir.graph import Value
from mconv.ir.ops.attention import attention_or_zero


@writes(ops.Attention)
def write_attention(w: OnnxWriter, node: ops.Attention) -> Rewritten:
    q, mask = node.query, node.mask
    if w.opset < TRANSFORMER_OPSET or q.rank != 4 or node.broadcasts_operands() or not node.scale > 0:
        return w.expand(node)
    if mask:  # a shorter mask would be padded, not broadcast
        mask = w.b.expand(mask, (q.shape[2], node.key_count))
    return w.finish(node, "Attention", q, node.key, node.value, mask, node.past_key, node.past_value, scale=node.scale)


@writes(ops.RotaryEmbedding)
def write_rotary(w: OnnxWriter, node: ops.RotaryEmbedding) -> Rewritten:
    x, tables = node.x, (node.cos, node.sin)
    if w.opset < TRANSFORMER_OPSET or x.rank != 4 or node.y.shape != x.shape:
        return w.expand(node)
    if any(table.shape[-3:-2] not in ((), (1,)) for table in tables):  # the heads have angles of their own
        return w.expand(node)
    batch, _, tokens, size = x.shape
    return w.finish(
        node,
        "RotaryEmbedding",
        x,
        *(w.b.squeeze(w.b.expand(table, (batch, 1, tokens, size // 2)), 1) for table in tables),
    )


# Reading


def _is_plain_attention(op: SourceNode, inputs: Sequence[Value | None]) -> bool:
    """From opset 24 on, a mask may be too short."""
    mask = inputs[3] if len(inputs) > 3 else None
    has_heads = all(x and x.rank == 4 and x.dtype == "float32" for x in inputs[:3])
    is_plain = op.attrs.keys() == {"scale"} and not any(op.proto.output[3:]) and not any(inputs[6:])
    return has_heads and is_plain and (not mask or (op.version < 24 and mask.dtype == "float32"))


@reads("Attention")
def read_attention(
    b: Importer,
    op: SourceNode,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
) -> list[Value]:
    if past_key and past_value:
        key, value = b.concat([past_key, key], 2), b.concat([past_value, value], 2)
    return [attention_or_zero(b, query, key, value, mask, op.get("scale")), key, value]


def _is_plain_rotary(op: SourceNode, inputs: Sequence[Value | None]) -> bool:
    return not op.attrs and inputs[0] is not None and inputs[0].rank == 4 and inputs[0].dtype == "float32"


@reads("RotaryEmbedding")
def read_rotary(b: Importer, op: SourceNode, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
    tables = [b.gather(table, positions, 0) if positions else table for table in (cos, sin)]
    return b.op(ops.RotaryEmbedding, x, *(b.unsqueeze(table, 1) for table in tables))


READ_FORMS.update({"Attention": _is_plain_attention, "RotaryEmbedding": _is_plain_rotary})
