"""Pooling of windows and of regions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from mconv.ir import dims
from mconv.ir.dims import Dim, Pads, with_axis
from mconv.ir.graph import Value, static
from mconv.ir.node import Node, Type
from mconv.ir.ops.arithmetic import FloorDiv, Max, Min
from mconv.ir.ops.indexing import GatherElements
from mconv.ir.ops.logic import GreaterOrEqual
from mconv.ir.ops.reduction import ArgMax, ReduceMax, ReduceMean, Reduction
from mconv.ir.ops.sampling import Resize
from mconv.ir.ops.windows import LOWEST, Windowed, no_pads, taps, unfold
from mconv.support import limits

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Pool(Windowed, abstract=True):
    """An op that reduces each window of each channel to one number."""

    x: Value
    _: KW_ONLY
    kernel: tuple[int, ...]

    keeps_quantization_range = True
    # The reduction that it applies to a window.
    reduction: ClassVar[type[Reduction]]

    def kernel_shape(self) -> tuple[int, ...]:
        return self.kernel

    def infer(self, b: Builder) -> Type:
        return (*self.x.shape[:2], *self.window_counts()), self.x.dtype

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return axis if axis < 2 else None


class MaxPool(Pool):
    """The greatest element of each window."""

    keeps_range = True
    reduction = ReduceMax

    def may_see_only_pads(self) -> bool:
        """Such a window gives the lowest float."""
        return any(
            pad != 0 and (dilation > 1 or (isinstance(pad, int) and pad >= size))
            for pair, size, dilation in zip(self.pads, self.kernel, self.dilations)
            for pad in pair
        )

    def expand(self, b: Builder) -> Value:
        """Moves the pads out, and takes a dilated window apart."""
        padded = b.pad(self.x, self.pads, value=LOWEST)
        if set(self.dilations) == {1}:
            y = b.rebuild(self, padded, pads=no_pads(len(self.pads)))
        else:
            y, *others = taps(b, padded, self.kernel, self.strides, self.dilations)
            for other in others:
                y = b.op(Max, y, other)
        return b.reshape(y, self.y.shape)


class AveragePool(Pool):
    """The mean of each window. It divides by the whole kernel if `count_pads`, else by the part inside the input."""

    _: KW_ONLY
    count_pads: bool = False

    reduction = ReduceMean

    def expand(self, b: Builder) -> Value:
        """Moves the pads out, and takes a dilated window apart."""
        y = self._padded_mean(b, self.x)
        if not self.count_pads:
            y = b.div(y, self._padded_mean(b, b.full((1, 1, *self.x.shape[2:]), 1)))
        return b.reshape(y, self.y.shape)

    def _padded_mean(self, b: Builder, x: Value) -> Value:
        padded = b.pad(x, self.pads)
        if set(self.dilations) == {1}:
            return b.rebuild(self, padded, pads=no_pads(len(self.pads)))
        total = reduce(b.add, taps(b, padded, self.kernel, self.strides, self.dilations))
        return b.div(total, math.prod(self.kernel))


def adaptive_pool(b: Builder, op: type[Pool], x: Value, counts: Sequence[Dim]) -> Value:
    """Pools to `counts` windows. Window i of n covers floor(i * size / n) up to ceil((i + 1) * size / n)."""
    x = b.reduce(op.reduction, x, [axis for axis, count in enumerate(counts, 2) if count == 1 and x.shape[axis] != 1])
    for axis, count in enumerate(counts, 2):
        size = x.shape[axis]
        if size == count:
            continue
        count = static(count, "the size of its result")
        if isinstance(size, int) and size % count == 0:
            windows = b.reshape(x, with_axis(x.shape, axis, count, size // count))
            x = b.reduce(op.reduction, windows, [axis + 1], keepdims=False)
        else:
            limits.pieces(count)
            cells = (b.slice(x, axis, size * i // count, dims.ceil_divide(size * (i + 1), count)) for i in range(count))
            x = b.concat([b.reduce(op.reduction, cell, [axis]) for cell in cells], axis)
    return x


def adaptive_max_indices(b: Builder, x: Value, counts: Sequence[Dim]) -> Value:
    """For each window of `adaptive_pool`, the place of its first greatest element in the flattened channel."""
    sizes, indices = x.shape[2:], None
    # The last axis comes first, as among equals the row counts before the column.
    for axis, count in reversed(list(enumerate(counts, 2))):
        size, cells = x.shape[axis], b.iota(count, "int64")
        starts = b.apply(FloorDiv, b.mul(cells, size), count)
        lasts = b.apply(FloorDiv, b.sub(b.mul(b.add(cells, 1), size), 1), count)
        # Short windows repeat their last element.
        steps = b.iota(dims.ceil_divide(size, count) + 1, "int64")
        members = b.op(Min, b.add(b.unsqueeze(starts, 1), steps), b.unsqueeze(lasts, 1))
        windows = b.gather(x, members, axis)
        best = b.add(b.squeeze(b.op(ArgMax, windows, axis=axis + 1), axis + 1), b.along(starts, axis, x.rank))
        offsets = b.mul(best, dims.product(sizes[axis - 1 :]))
        indices = offsets if indices is None else b.add(offsets, b.op(GatherElements, indices, best, axis=axis))
        x = b.reduce(ReduceMax, windows, [axis + 1], keepdims=False)
    return indices or b.full(x.shape, 0, "int64")


def max_pool_indices(b: Builder, x: Value, indices: Value, kernel: Sequence[int], pads: Pads, **steps: Any) -> Value:
    """For each window, the entry of `indices` at its first greatest element."""
    indices = b.expand(indices, x.shape)
    windows = unfold(b, b.pad(x, pads, value=LOWEST), kernel, **steps)
    candidates = unfold(b, b.pad(indices, pads, value=0), kernel, **steps)
    return b.squeeze(b.op(GatherElements, candidates, b.op(ArgMax, windows, axis=2), axis=2), 2)


def unpool(b: Builder, values: Value, pool: MaxPool) -> Value:
    """Each value at the first greatest element of its window, among zeros. The windows tile the input of `pool`."""
    x = pool.x

    def spread(each: Value) -> Value:
        return b.op(Resize, each, sizes=x.shape, mode="nearest", coordinates="asymmetric")

    order = np.arange(math.prod(pool.kernel), 0, -1).reshape(1, 1, *pool.kernel)
    ranks = b.mul(
        b.cast(b.op(GreaterOrEqual, x, spread(pool.y)), "float32"),
        b.tile(b.const(order, "float32"), (1, 1, *pool.y.shape[2:])),
    )
    is_first = b.clip(b.sub(ranks, spread(b.sub(b.rebuild(pool, ranks), 1))), 0, 1)
    return b.mul(is_first, spread(values))


class RegionPool(Node, abstract=True):
    """An op that pools each region of images to the height and width `size`. `scale` turns regions into pixels."""

    x: Value
    regions: Value
    _: KW_ONLY
    size: tuple[int, ...]
    scale: float

    def infer(self, b: Builder) -> Type:
        return (self.regions.shape[0], self.x.shape[1], *self.size), self.x.dtype


class MaxRoiPool(RegionPool):
    """The greatest element of each cell of each region, whose first number names its image."""

    batched_inputs = ("regions",)


class RoiAlign(RegionPool):
    """Pooling of regions from bilinear samples, as in ONNX. With `aligned`, coordinates are shifted by half a pixel."""

    batch_indices: Value
    _: KW_ONLY
    samples: int
    aligned: bool
    mode: Literal["avg", "max"] = "avg"

    needs_elements = True
    batched_inputs = ("regions", "batch_indices")
