"""Ops that only the passes and handlers for ncnn make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY

from mconv.ir import dims
from mconv.ir.builder import Builder
from mconv.ir.dims import Shape
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.ir.node import Node, Type


class Affine(Node):
    """x * scale + shift. Both are constants in float64, so that steps cancel."""

    x: Value
    scale: Value
    shift: Value

    def numbers(self) -> tuple[Array, Array]:
        return self.scale.array(), self.shift.array()

    def expand(self, b: Builder) -> Value:
        scale, shift = self.numbers()
        if not shift.any():
            return b.mul(self.x, scale)
        if not scale.ndim and abs(scale) == 1:
            return b.add(self.x, shift) if scale > 0 else b.sub(shift, self.x)
        return b.add(b.mul(self.x, scale), shift)


class ExactReciprocal(Node):
    """1 / x, also where x is 0 or infinite."""

    x: Value

    def infer(self, b: object) -> Type:
        return self.x.shape, self.x.dtype


class Unfolded(Node):
    """A constant as a computed value. What is broadcast from it is made at run time, and not stored."""

    x: Value

    moves_elements = True

    def infer(self, b: object) -> Type:
        return self.x.shape, self.x.dtype

    def expand(self, b: Builder) -> Value:
        return self.x


class Threshold(Node):
    """1 where x is above the limit, else 0. For NaN it is either, but always the same."""

    x: Value
    _: KW_ONLY
    limit: float

    def infer(self, b: object) -> Type:
        return self.x.shape, "float32"


class CachedCrossAttention(Node):
    """A block of attention from x to `memory`. Its keys and values are computed only while the cache is empty."""

    x: Value
    memory: Value
    past_key: Value
    past_value: Value
    mask: Value | None
    weights: Sequence[Value]
    _: KW_ONLY
    heads: Shape
    scale: float

    def infer(self, b: Builder) -> list[Type]:
        keys = dims.product(self.memory.shape[:-1])
        caches = [((*self.heads, keys, past.shape[-1]), past.dtype) for past in (self.past_key, self.past_value)]
        return [(self.x.shape, self.x.dtype), *caches]
