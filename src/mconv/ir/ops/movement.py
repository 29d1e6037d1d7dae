"""Ops that rearrange elements by position alone."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import dims, intervals
from mconv.ir.dims import Dim, Pads, Shape, with_axis
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value, static, static_shape
from mconv.ir.intervals import Range
from mconv.ir.node import KnownRanges, Node, Type
from mconv.ir.ops.elementwise import broadcast_axis
from mconv.ir.ops.reduction import AlongAxis
from mconv.ir.tensors import Sliced, Tensor, transposed

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]
BlockMode: TypeAlias = Literal["DCR", "CRD"]

_OPEN_BOUND = 2**31 - 1  # exporters write the largest int32 or int64 for it


class Movement(Node, abstract=True):
    """An op that copies elements of its inputs to fixed places."""

    moves_elements = True

    def passes_on(self, slot: int) -> bool:
        return True


class Reshape(Movement):
    """The same elements in another shape, which is spelled out: a 0 is a size, and there is no -1."""

    x: Value
    _: KW_ONLY
    shape: Shape

    keeps_quantization_range = True

    def infer(self, b: Builder) -> Type:
        counts = dims.product(self.x.shape), dims.product(self.shape)
        b.same_size(*counts, f"the element counts of {list(self.x.shape)} and {list(self.shape)}")
        return self.shape, self.x.dtype

    def evaluate(self, x: Array) -> Array:
        return x.reshape(static_shape(self.shape, "a constant"))

    def lazy_result(self, tensors: list[Any], index: int, shape: tuple[int, ...]) -> Tensor:
        return tensors[0].reshaped(shape)


class Transpose(Movement):
    """A permutation of the axes."""

    x: Value
    _: KW_ONLY
    perm: tuple[int, ...]

    keeps_quantization_range = True

    def infer(self, b: Builder) -> Type:
        return tuple(self.x.shape[axis] for axis in self.perm), self.x.dtype

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def lazy_result(self, tensors: list[Any], index: int, shape: tuple[int, ...]) -> Tensor:
        return transposed(tensors[0], self.perm)

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return self.perm.index(axis)


class Concat(Movement, AlongAxis):
    """Tensors joined along an axis."""

    parts: Sequence[Value]

    def infer(self, b: Builder) -> Type:
        first, *others = self.parts
        shape = with_axis(first.shape, self.axis, 0)
        for part in others:
            if (part.rank, part.dtype) != (first.rank, first.dtype):
                raise Unsupported(f"it joins {first.dtype} {list(first.shape)} and {part.dtype} {list(part.shape)}")
            pairs = zip(shape, with_axis(part.shape, self.axis, 0))
            shape = tuple(b.same_size(*pair, "the sizes of the joined tensors") for pair in pairs)
        return with_axis(shape, self.axis, dims.total(part.shape[self.axis] for part in self.parts)), first.dtype

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


class Split(Movement, AlongAxis):
    """A tensor cut into parts of these sizes along an axis."""

    x: Value
    _: KW_ONLY
    sizes: Shape

    keeps_quantization_range = True

    def infer(self, b: Builder) -> list[Type]:
        b.same_size(dims.total(self.sizes), self.x.shape[self.axis], "the sizes of the parts and of the whole")
        return [(with_axis(self.x.shape, self.axis, size), self.x.dtype) for size in self.sizes]

    def evaluate(self, x: Array) -> list[Array]:
        return np.split(x, np.cumsum(static_shape(self.sizes, "a constant"))[:-1], self.axis)

    def lazy_result(self, tensors: list[Any], index: int, shape: tuple[int, ...]) -> Tensor:
        start = static(dims.total(self.sizes[:index]), "a constant")
        return Sliced(tensors[0].storage_form, shape, self.axis, start).astype(self.x.dtype)

    def expand(self, b: Builder) -> list[Value]:
        ends = itertools.accumulate(self.sizes)
        return [b.slice(self.x, self.axis, end - size, end) for size, end in zip(self.sizes, ends)]


class Slice(Movement, AlongAxis):
    """A range of one axis. The bounds lie inside it and count from its start; going backwards, -1 is before it."""

    x: Value
    _: KW_ONLY
    start: Dim
    stop: Dim
    step: int = 1

    keeps_quantization_range = True

    def infer(self, b: Builder) -> Type:
        span = self.stop - self.start if self.step > 0 else self.start - self.stop
        size = self.x.shape[self.axis]
        if self.step > 0 and span != 0 and (dims.at_most(self.start, -1) or dims.at_most(size + 1, self.stop)):
            raise Unsupported(f"the range {self.start} to {self.stop} lies outside an axis of size {size}")
        return with_axis(self.x.shape, self.axis, dims.ceil_divide(span, abs(self.step))), self.x.dtype

    def evaluate(self, x: Array) -> Array:
        start, stop = static_shape((self.start, self.stop), "a constant")
        return x.take(np.arange(start, stop, self.step), self.axis)

    def lazy_result(self, tensors: list[Any], index: int, shape: tuple[int, ...]) -> Tensor | None:
        start, stop = static_shape((self.start, self.stop), "a constant")
        if self.step != 1 or start > stop:
            return None
        return Sliced(tensors[0].storage_form, shape, self.axis, start).astype(self.x.dtype)


def python_slice(b: Builder, x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int) -> Value:
    """`x[start:stop:step]` along one axis: negative bounds count from the end, and all are clamped."""
    if step == 0:
        raise Unsupported("its step is 0")
    size = x.shape[b.axis(x, axis)]
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def position(bound: Dim | None, default: Dim) -> Dim:
        if bound is None:
            return default
        if not isinstance(bound, int):
            return dims.maximum(dims.minimum(bound + size * dims.is_less(bound, 0), last), first)
        if abs(bound) >= _OPEN_BOUND:
            return last if bound > 0 else first
        if bound < 0:
            return dims.maximum(size + bound, first)
        return 0 if bound == 0 else dims.minimum(bound, last)

    if step > 0:
        begin, end = position(start, first), position(stop, last)
        return b.slice(x, axis, begin, end if begin == 0 else dims.maximum(begin, end), step)
    # Unlike Python, ONNX and OpenVINO take the first element for a start before it.
    begin, end = dims.maximum(position(start, last), dims.minimum(last, 0)), position(stop, first)
    return b.slice(x, axis, begin, end if end == -1 else dims.minimum(begin, end), step)


class Pad(Node):
    """A border around each axis, in one of numpy's modes."""

    x: Value
    _: KW_ONLY
    pads: Pads
    mode: PadMode = "constant"
    value: float = 0.0

    keeps_quantization_range = needs_elements = True

    def has_static_pads(self) -> bool:
        return all(map(dims.is_static, self.pads))

    def infer(self, b: Builder) -> Type:
        return tuple(size + before + after for size, (before, after) in zip(self.x.shape, self.pads)), self.x.dtype

    def evaluate(self, x: Array) -> Array:
        pads = [static_shape(pair, "a constant") for pair in self.pads]
        if self.mode == "constant":
            return np.pad(x, pads, constant_values=self.value)
        return np.pad(x, pads, self.mode)

    def expand(self, b: Builder) -> Value:
        x = self.x
        for axis, (before, after) in enumerate(self.pads):
            parts = [self._border(b, x, axis, before, True), x, self._border(b, x, axis, after, False)]
            x = b.concat([part for part in parts if part], axis)
        return x

    def _border(self, b: Builder, x: Value, axis: int, width: Dim, is_leading: bool) -> Value | None:
        size, shape = x.shape[axis], with_axis(x.shape, axis, width)
        if width == 0:
            return None
        if self.mode == "constant":
            return b.full(shape, self.value, x.dtype)
        if self.mode == "edge":
            edge = 0 if is_leading else size - 1
            return b.expand(b.slice(x, axis, edge, edge + 1), shape)
        skipped = 1 if self.mode == "reflect" else 0
        start = skipped if is_leading else size - skipped - width
        return b.flip(b.slice(x, axis, start, start + width), axis)

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return axis if tuple(self.pads[axis]) == (0, 0) else None

    def transposed_attributes(self, perm: Sequence[int]) -> dict[str, Any] | None:
        return {"pads": tuple(self.pads[axis] for axis in perm)}

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.union([ranges[self.x], Range(self.value, self.value)])

    def passes_on(self, slot: int) -> bool:
        return True


class Expand(Movement):
    """A tensor broadcast to a shape of the same rank."""

    x: Value
    _: KW_ONLY
    shape: Shape

    def infer(self, b: Builder) -> Type:
        return self.shape, self.x.dtype

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, static_shape(self.shape, "a constant"))

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return broadcast_axis(self, slot, axis)


class Tile(Movement):
    """A tensor repeated along each axis."""

    x: Value
    _: KW_ONLY
    repeats: Shape

    def infer(self, b: Builder) -> Type:
        return tuple(size * count for size, count in zip(self.x.shape, self.repeats, strict=True)), self.x.dtype

    def evaluate(self, x: Array) -> Array:
        return np.tile(x, static_shape(self.repeats, "a constant"))

    def transposed_attributes(self, perm: Sequence[int]) -> dict[str, Any] | None:
        return {"repeats": tuple(self.repeats[axis] for axis in perm)}

    def expand(self, b: Builder) -> Value:
        single = b.reshape(self.x, [dim for size in self.x.shape for dim in (1, size)])
        repeated = b.expand(single, [dim for pair in zip(self.repeats, self.x.shape) for dim in pair])
        return b.reshape(repeated, self.y.shape)


class BlockMove(Node, abstract=True):
    """A move between channels and blocks of any number of spatial axes.

    In mode CRD the channel varies slowest on the deep side, and in DCR fastest.
    """

    x: Value
    _: KW_ONLY
    blocksize: int
    mode: BlockMode

    keeps_range = True
    batched_inputs = ("x",)

    def _block_shape(self, deep: Value, wide: Value) -> list[Dim]:
        """(batch, channel, y, block y, x, block x, ...)."""
        return [*wide.shape[:2], *(dim for size in deep.shape[2:] for dim in (size, self.blocksize))]

    def _deep_order(self) -> list[int]:
        """The order that the axes of the block shape have on the deep side."""
        end = 2 * self.x.rank - 2
        blocks, space = range(3, end, 2), range(2, end, 2)
        return [0, 1, *blocks, *space] if self.mode == "CRD" else [0, *blocks, 1, *space]


class DepthToSpace(BlockMove):
    """A move of channels into blocks of pixels."""

    keeps_quantization_range = True

    def infer(self, b: Builder) -> Type:
        batch, channels, *space = self.x.shape
        cells = self.blocksize ** len(space)
        b.same_size(channels // cells * cells, channels, "the channels and a multiple of the block")
        return (batch, channels // cells, *(size * self.blocksize for size in space)), self.x.dtype

    def expand(self, b: Builder) -> Value:
        shape, order = self._block_shape(self.x, self.y), self._deep_order()
        blocks = b.reshape(self.x, [shape[axis] for axis in order])
        return b.reshape(b.transpose(blocks, np.argsort(order).tolist()), self.y.shape)


class SpaceToDepth(BlockMove):
    """A move of blocks of pixels into channels."""

    def infer(self, b: Builder) -> Type:
        batch, channels, *space = self.x.shape
        block = self.blocksize
        for size in space:
            b.same_size(size // block * block, size, "a size and a multiple of the block")
        return (batch, channels * block ** len(space), *(size // block for size in space)), self.x.dtype

    def expand(self, b: Builder) -> Value:
        blocks = b.reshape(self.x, self._block_shape(self.y, self.x))
        return b.reshape(b.transpose(blocks, self._deep_order()), self.y.shape)
