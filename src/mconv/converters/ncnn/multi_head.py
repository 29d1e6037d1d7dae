"""Tells which attention fits ncnn's SDPA, and which whole blocks fit its MultiHeadAttention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from mconv.converters.ncnn import layout, releases
from mconv.converters.profile import Profile
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, Shape
from mconv.ir.graph import Value
from mconv.ir.node import Node

_Op = TypeVar("_Op", bound=Node)
_PROJECTIONS = ("q", "k", "v", "out")
WEIGHT_NAMES = tuple(name + part for name in _PROJECTIONS for part in ("", "_bias"))


def fits_sdpa(node: ops.Attention, profile: Profile) -> bool:
    return bool(node.scale) and not node.broadcasts_operands() and profile.may_use(releases.first_with_layer("SDPA"))


class Block(NamedTuple):
    """Attention with its four dense layers, in the order of the layer's weights."""

    attention: ops.Attention
    projections: Sequence[ops.Linear]

    @property
    def sources(self) -> list[Value]:
        """The inputs for queries, keys and values, without those that repeat the one before."""
        sources = [linear.x for linear in self.projections[:3]]
        while len(sources) > 1 and sources[-1] is sources[-2]:
            sources.pop()
        return sources

    @property
    def settings(self) -> tuple[Shape, float]:
        """The axes of the heads, and the scale."""
        return self.attention.y.shape[:-2], self.attention.scale

    def weights(self, b: Builder) -> list[Value]:
        """In the order of `WEIGHT_NAMES`."""
        pairs = [(linear.weight, linear.bias or b.full(linear.y.shape[-1:], 0)) for linear in self.projections]
        return [value for pair in pairs for value in pair]


def find_block(out: ops.Linear, profile: Profile) -> Block | None:
    """The block whose output projection is `out`."""
    attention, transpose = _trace_through_heads(out.x, ops.Attention)
    if not attention or attention.past_key or not attention.scale:
        return None
    operands = attention.query, attention.key, attention.value
    is_known = profile.may_use(releases.first_with_param("MultiHeadAttention", "scale"))
    if not is_known or any(x.shape[:-2] != attention.y.shape[:-2] for x in operands):
        return None
    heads, tokens, size = layout.planes(attention.y.shape, 2)
    if not _swaps_outer_axes(transpose, heads, tokens, size) or out.x.shape[-1] != heads * size:
        return None
    projections = []
    for value in operands:
        linear, transpose = _trace_through_heads(value, ops.Linear)
        if not linear or not _swaps_outer_axes(transpose, value.shape[-2], heads, size):
            return None
        if linear.y.shape[-1] != heads * size or value.shape[-1] != size:
            return None
        projections.append(linear)
    projections.append(out)
    is_fixed = all(value.const is not None for linear in projections for value in filter(None, linear.inputs[1:]))
    if projections[0].weight.shape[1] != out.y.shape[-1] or not is_fixed or any(each.int8 for each in projections):
        return None
    return Block(attention, projections)


def _trace_through_heads(value: Value, op: type[_Op]) -> tuple[_Op | None, ops.Transpose | None]:
    """The node from which reshapes and at most one Transpose lead to `value`, each with a single use."""
    transpose = None
    while value.use_count == 1 and (producer := value.producer):
        if isinstance(producer, op):
            return producer, transpose
        if isinstance(producer, ops.Transpose) and transpose is None:
            transpose = producer
        elif not isinstance(producer, ops.Reshape):
            break
        value = producer.x
    return None, None


def _swaps_outer_axes(transpose: ops.Transpose | None, outer: Dim, middle: Dim, size: Dim) -> bool:
    """Whether it swaps the first two axes of (outer, middle, size). That takes no Transpose if one of them is 1."""
    if transpose is None:
        return 1 in (outer, middle)
    rank = transpose.x.rank
    if rank < 3 or transpose.x.shape != (*[1] * (rank - 3), outer, middle, size):
        return False
    return transpose.perm[-3:] == (rank - 2, rank - 3, rank - 1)
