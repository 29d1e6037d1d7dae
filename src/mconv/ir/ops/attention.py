"""Scaled dot-product attention, and rotary position embedding."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

from mconv.ir import dims, intervals
from mconv.ir.dims import Dim, Shape
from mconv.ir.graph import Value
from mconv.ir.intervals import Range
from mconv.ir.node import KnownRanges, Node, Type
from mconv.ir.ops.elementwise import broadcast_axis
from mconv.ir.ops.linear import MatMul
from mconv.ir.ops.logic import GreaterOrEqual
from mconv.ir.ops.reduction import ReduceMax, Softmax
from mconv.ir.ops.windows import LOWEST

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Attention(Node):
    """softmax(scale * query @ key.T + mask) @ value, on (..., heads, tokens, features).

    Keys and values may have fewer heads, each of which serves a group of consecutive queries' heads. With a cache,
    `key` and `value` are appended to it first, and the longer cache is the second and the third result.
    """

    query: Value
    key: Value
    value: Value
    mask: Value | None = None
    past_key: Value | None = None
    past_value: Value | None = None
    _: KW_ONLY
    scale: float

    needs_elements = True

    @property
    def group_size(self) -> int:
        """How many heads of the queries share one of the keys."""
        if min(self.query.rank, self.key.rank, self.value.rank) < 3:
            return 1
        heads, shared = self.query.shape[-3], self.key.shape[-3]
        if isinstance(heads, int) and isinstance(shared, int) and self.value.shape[-3] == shared:
            return heads // shared if 0 < shared < heads and heads % shared == 0 else 1
        return 1

    @property
    def key_count(self) -> Dim:
        return self.key.shape[-2] + (self.past_key.shape[-2] if self.past_key else 0)

    def outer_shape(self, operand: Value) -> Shape:
        """The axes before the tokens, with shared heads counted once for each query's head."""
        outer = operand.shape[:-2]
        return outer if operand is self.query or self.group_size == 1 else (*outer[:-1], self.query.shape[-3])

    def broadcasts_operands(self) -> bool:
        return any(self.outer_shape(x) != self.y.shape[:-2] for x in (self.query, self.key, self.value))

    def infer(self, b: Builder) -> list[Type]:
        q, k, v = self.query, self.key, self.value
        b.same_size(q.shape[-1], k.shape[-1], "the feature sizes of queries and keys")
        new = b.same_size(k.shape[-2], v.shape[-2], "the numbers of keys and values")
        keys = self.key_count if self.past_key else new
        scores = (*b.broadcast_shape(*map(self.outer_shape, (q, k, v))), q.shape[-2], keys)
        masked = b.broadcast_shape(scores, self.mask.shape if self.mask else ())
        caches = [((*x.shape[:-2], keys, x.shape[-1]), x.dtype) for x in (k, v) if self.past_key]
        return [((*masked[:-1], v.shape[-1]), q.dtype), *caches]

    def expand(self, b: Builder) -> list[Value]:
        q, k, v, mask = self.query, self.key, self.value, self.mask
        if self.past_key and self.past_value:
            k, v = b.concat([self.past_key, k], -2), b.concat([self.past_value, v], -2)
            return [b.op(Attention, q, k, v, mask, scale=self.scale), k, v]
        if self.group_size > 1 and k.shape[-3] != 1:  # an axis for the groups spares a copy of the keys for each
            q, k, v = (self._in_groups(b, x) for x in (q, k, v))
            mask = mask and self._in_groups(b, mask)
        scores = b.op(MatMul, b.mul(q, self.scale), b.move_axis(k, -1, -2))
        if mask:
            scores = b.add(scores, mask)
        return [b.reshape(b.op(MatMul, b.op(Softmax, scores, axis=scores.rank - 1), v), self.y.shape)]

    def _in_groups(self, b: Builder, x: Value) -> Value:
        if x.rank < 3:
            return x
        size = self.group_size if x.shape[-3] == self.query.shape[-3] else 1
        return b.reshape(x, (*x.shape[:-3], x.shape[-3] // size, size, *x.shape[-2:]))

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        tokens = self.inputs[slot].rank - 2
        has_queries = self.signature.input_at(slot).name in ("query", "mask")
        if not has_queries and self.group_size > 1 and axis == tokens - 1:
            return None
        is_apart = axis < tokens or (axis == tokens and has_queries and index == 0)
        return broadcast_axis(self, slot, axis) if is_apart else None

    def multiplications(self) -> Dim:
        return dims.product(self.y.shape[:-1]) * self.key_count * (self.query.shape[-1] + self.y.shape[-1])


class RotaryEmbedding(Node):
    """A rotation of each feature in the first half of x with its partner in the second, by half-width cos and sin."""

    x: Value
    cos: Value
    sin: Value

    def infer(self, b: Builder) -> Type:
        for table in (self.cos, self.sin):
            b.same_size(2 * table.shape[-1], self.x.shape[-1], "twice the width of its angles and that of its input")
        outer = b.broadcast_shape(*(value.shape[:-1] for value in self.operands()))
        return (*outer, self.x.shape[-1]), self.x.dtype

    def expand(self, b: Builder) -> Value:
        """As the transformers library writes it, which is the form that OpenVINO fuses."""
        half = self.cos.shape[-1]
        first, second = b.slice(self.x, -1, 0, half), b.slice(self.x, -1, half, 2 * half)
        cos, sin = (b.concat([table, table], -1) for table in (self.cos, self.sin))
        return b.add(b.mul(self.x, cos), b.mul(b.concat([b.mul(second, -1), first], -1), sin))

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return broadcast_axis(self, slot, axis) if axis != self.inputs[slot].rank - 1 else None

    def result_range(self, ranges: KnownRanges) -> Range:
        terms = (intervals.multiply(ranges[self.x], ranges[table]).magnitude for table in (self.cos, self.sin))
        return Range(-(limit := sum(terms)), limit)


def attention_or_zero(b: Builder, query: Value, key: Value, value: Value, mask: Value | None, scale: float) -> Value:
    """Attention that gives 0, and not NaN, for a query whose mask is -inf throughout."""
    if mask is None:
        return b.op(Attention, query, key, value, scale=scale)
    is_visible = b.cast(b.apply(GreaterOrEqual, mask, LOWEST), "float32")
    sees_any_key = b.reduce(ReduceMax, is_visible, [-1]) if mask.rank else is_visible
    return b.mul(b.op(Attention, query, key, value, b.clip(mask, LOWEST), scale=scale), sees_any_key)


def repeat_heads(b: Builder, x: Value, count: int) -> Value:
    """(..., heads, tokens, size) with each head `count` times in a row."""
    *outer, heads, tokens, size = x.shape
    repeated = b.expand(b.unsqueeze(x, -3), (*outer, heads, count, tokens, size))
    return b.reshape(repeated, (*outer, heads * count, tokens, size))


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    """(batch, tokens, heads * size) to (batch, heads, tokens, size)."""
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * size))
