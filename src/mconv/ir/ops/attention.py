"""Scaled dot-product attention."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.graph import Value
from mconv.ir.node import Node, Type
from mconv.ir.ops.elementwise import broadcast_axis
from mconv.ir.ops.linear import MatMul
from mconv.ir.ops.reduction import Softmax

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Attention(Node):
    """softmax(scale * query @ key.T + mask) @ value, on (..., tokens, features)."""

    query: Value
    key: Value
    value: Value
    mask: Value | None = None
    _: KW_ONLY
    scale: float

    needs_elements = True

    def infer(self, b: Builder) -> Type:
        q, k, v = self.query.shape, self.key.shape, self.value.shape
        b.same_size(q[-1], k[-1], "the feature sizes of queries and keys")
        keys = b.same_size(k[-2], v[-2], "the numbers of keys and values")
        scores = (*b.broadcast_shape(q[:-2], k[:-2], v[:-2]), q[-2], keys)
        masked = b.broadcast_shape(scores, self.mask.shape if self.mask else ())
        return (*masked[:-1], v[-1]), self.query.dtype

    def expand(self, b: Builder) -> Value:
        scores = b.op(MatMul, b.mul(self.query, self.scale), b.move_axis(self.key, -1, -2))
        if self.mask:
            scores = b.add(scores, self.mask)
        return b.op(MatMul, b.op(Softmax, scores, axis=scores.rank - 1), self.value)

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        tokens = self.inputs[slot].rank - 2
        has_queries = self.signature.input_at(slot).name in ("query", "mask")
        return broadcast_axis(self, slot, axis) if axis < tokens or (axis == tokens and has_queries) else None

    def multiplications(self) -> Dim:
        return dims.product(self.y.shape[:-1]) * self.key.shape[-2] * (self.query.shape[-1] + self.y.shape[-1])


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    """(batch, tokens, heads * size) to (batch, heads, tokens, size)."""
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * size))
