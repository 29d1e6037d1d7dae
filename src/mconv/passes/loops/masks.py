"""Recurrent layers that skip the steps at which a mask is false, as those of Keras do."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value


class Selection(NamedTuple):
    mask: Value
    if_true: Value
    if_false: Value


def selection(value: Value) -> Selection | None:
    """`value` as a Where, or as the sum of two masked terms into which tf2onnx turns one."""
    if where := value.produced_by(ops.Where):
        return Selection(_unspread(where.condition), where.if_true, where.if_false)
    total = value.produced_by(ops.Add)
    for first, second in itertools.permutations(total.inputs if total else (), 2):
        for (mask, if_true), (other, if_false) in itertools.product(_masked(first), _masked(second)):
            if (negation := other.produced_by(ops.Not)) and _unspread(negation.x) is mask:
                return Selection(mask, if_true, if_false)
    return None


def _masked(value: Value) -> list[tuple[Value, Value]]:
    product = value.produced_by(ops.Mul)
    pairs = itertools.permutations(product.inputs if product else (), 2)
    return [
        (_unspread(cast.x), x) for mask, x in pairs if (cast := mask.produced_by(ops.Cast)) and cast.x.dtype == "bool"
    ]


def _unspread(mask: Value) -> Value:
    """A mask before it was repeated for each feature."""
    copy = mask.produced_by(ops.Tile, ops.Expand)
    return copy.x if copy and copy.x.shape == (*mask.shape[:-1], 1) else mask


class Packing:
    """Moves the steps that count to the front of each sequence, and back. `mask` is (steps, batch, 1)."""

    def __init__(self, b: Builder, mask: Value) -> None:
        self.b = b
        self.counts = b.op(ops.CumSum, b.cast(mask, "int64"), axis=0)

    def lengths(self) -> Value:
        return self.b.reshape(self.b.take(self.counts, 0, self.counts.shape[0] - 1), (-1,))

    def packed(self, x: Value) -> Value:
        b, steps = self.b, x.shape[0]
        is_earlier = b.op(ops.LessOrEqual, b.unsqueeze(self.counts, 0), b.along(b.iota(steps, "int64"), 0, 4))
        places = b.reduce(ops.ReduceSum, b.cast(is_earlier, "int64"), [1], keepdims=False)
        return self._rows(x, b.apply(ops.Min, places, steps - 1))

    def latest(self, packed: Value, initial: Value) -> Value:
        """At each step the result of the last step that counted, or `initial` before the first."""
        return self._rows(self.b.concat([self.b.reshape(initial, (1, *packed.shape[1:])), packed], 0), self.counts)

    def _rows(self, x: Value, places: Value) -> Value:
        b = self.b
        if x.shape[1] == 1:
            return b.gather(x, b.reshape(places, (-1,)), 0)
        return b.op(ops.GatherElements, x, b.expand(places, dims.with_axis(x.shape, 0, places.shape[0])), axis=0)
