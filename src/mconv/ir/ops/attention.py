"""Scaled dot-product attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.ir.graph import Node, Value
from mconv.ir.ops.registry import Type, defines, expands

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


@defines("Attention")
def infer_attention(b: Builder, node: Node) -> Type:
    """softmax(scale * q @ k.T + mask) @ v, on (..., tokens, features). The mask is optional."""
    q, k, v, mask = node.inputs
    b.same_size(q.shape[-1], k.shape[-1], "the feature sizes of queries and keys")
    keys = b.same_size(k.shape[-2], v.shape[-2], "the numbers of keys and values")
    scores = (*b.broadcast_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], keys)
    return (*b.broadcast_shape(scores, mask.shape if mask else ())[:-1], v.shape[-1]), q.dtype


@expands("Attention")
def expand_attention(b: Builder, node: Node) -> Value:
    q, k, v, mask = node.inputs
    scores = b.op("MatMul", b.mul(q, node.scale), b.move_axis(k, -1, -2))
    scores = b.add(scores, mask) if mask else scores
    return b.op("MatMul", b.op("Softmax", scores, axis=scores.rank - 1), v)


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    """(batch, tokens, heads * size) to (batch, heads, tokens, size)."""
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * size))
