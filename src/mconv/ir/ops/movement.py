"""Ops that rearrange elements by position alone, and ops that turn sizes into data and back."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.dtypes import Array
from mconv.ir.graph import Node, Value, static
from mconv.ir.ops.registry import Type, defines, expands, with_axis

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

_TO_THE_END = 2**31 - 1  # exporters write the largest int32 or int64 for an open bound


@defines("Sizes", evaluate=lambda node: node.sizes)
def infer_sizes(b: Builder, node: Node) -> Type:
    return (len(node.sizes),), "int64"


@defines("Measure")
def infer_measure(b: Builder, node: Node) -> list[Type]:
    """Gives each element of a vector a symbol, so that it can serve as a size."""
    for _ in range(static(node.x.shape[0], "the length of a list of sizes")):
        b.unknown_size(node.low)
    return []


@defines("Iota", evaluate=lambda node: np.arange(node.count))
def infer_iota(b: Builder, node: Node) -> Type:
    return (node.count,), "int64"


@defines("Reshape", evaluate=lambda node, x: x.reshape(node.shape), moves=True)
def infer_reshape(b: Builder, node: Node) -> Type:
    counts = dims.product(node.x.shape), dims.product(node.shape)
    b.same_size(*counts, f"the element counts of {list(node.x.shape)} and {list(node.shape)}")
    return node.shape, node.x.dtype


@defines("Transpose", evaluate=lambda node, x: x.transpose(node.perm), moves=True)
def infer_transpose(b: Builder, node: Node) -> Type:
    return tuple(node.x.shape[axis] for axis in node.perm), node.x.dtype


@defines("Concat", evaluate=lambda node, *parts: np.concatenate(parts, node.axis), moves=True)
def infer_concat(b: Builder, node: Node) -> Type:
    shape = with_axis(node.x.shape, node.axis, 0)
    for part in node.inputs[1:]:
        if (part.rank, part.dtype) != (node.x.rank, node.x.dtype):
            raise Unsupported(f"it joins {node.x.dtype} {list(node.x.shape)} and {part.dtype} {list(part.shape)}")
        others = with_axis(part.shape, node.axis, 0)
        shape = tuple(b.same_size(*pair, "the sizes of the joined tensors") for pair in zip(shape, others))
    return with_axis(shape, node.axis, dims.total(part.shape[node.axis] for part in node.inputs)), node.x.dtype


@defines("Split", evaluate=lambda node, x: np.split(x, np.cumsum(node.sizes)[:-1], node.axis), moves=True)
def infer_split(b: Builder, node: Node) -> list[Type]:
    b.same_size(dims.total(node.sizes), node.x.shape[node.axis], "the sizes of the parts and of the whole")
    return [(with_axis(node.x.shape, node.axis, size), node.x.dtype) for size in node.sizes]


@expands("Split")
def expand_split(b: Builder, node: Node) -> list[Value]:
    return [b.slice(node.x, node.axis, end - size, end) for size, end in zip(node.sizes, accumulate(node.sizes))]


def _slice(node: Node, x: Array) -> Array:
    return x.take(np.arange(node.start, node.stop, node.step), node.axis)


@defines("Slice", evaluate=_slice, moves=True)
def infer_slice(b: Builder, node: Node) -> Type:
    span = node.stop - node.start if node.step > 0 else node.start - node.stop
    size = node.x.shape[node.axis]
    if node.step > 0 and span != 0 and (dims.at_most(node.start, -1) or dims.at_most(size + 1, node.stop)):
        raise Unsupported(f"the range {node.start} to {node.stop} lies outside an axis of size {size}")
    return with_axis(node.x.shape, node.axis, dims.ceil_divide(span, abs(node.step))), node.x.dtype


def python_slice(b: Builder, x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int) -> Value:
    """`x[start:stop:step]` along one axis: negative bounds count from the end, and all are clamped."""
    if step == 0:
        raise Unsupported("its step is 0")
    size = x.shape[b.axis(x, axis)]
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def position(bound: Dim | None, default: Dim) -> Dim:
        if bound is None:
            return default
        if isinstance(bound, int):
            if abs(bound) >= _TO_THE_END:
                return last if bound > 0 else first
            return dims.maximum(size + bound, first) if bound < 0 else bound and dims.minimum(bound, last)
        return dims.maximum(dims.minimum(bound + size * dims.is_less(bound, 0), last), first)

    if step > 0:
        begin, end = position(start, first), position(stop, last)
        return b.slice(x, axis, begin, end if begin == 0 else dims.maximum(begin, end), step)
    begin, end = position(start, last), position(stop, first)
    return b.slice(x, axis, begin, end if end == -1 else dims.minimum(begin, end), step)


def _pad(node: Node, x: Array) -> Array:
    options: dict[str, Any] = {"constant_values": node.value} if node.mode == "constant" else {}
    return np.pad(x, node.pads, node.mode, **options)


@defines("Pad", evaluate=_pad)
def infer_pad(b: Builder, node: Node) -> Type:
    """Modes are numpy's: constant, edge, reflect and symmetric."""
    return tuple(size + before + after for size, (before, after) in zip(node.x.shape, node.pads)), node.x.dtype


@expands("Pad")
def expand_pad(b: Builder, node: Node) -> Value:
    x = node.x
    for axis, (before, after) in enumerate(node.pads):
        parts = [_border(b, node, x, axis, before, True), x, _border(b, node, x, axis, after, False)]
        x = b.concat([part for part in parts if part], axis)
    return x


def _border(b: Builder, node: Node, x: Value, axis: int, width: Dim, leading: bool) -> Value | None:
    size, shape = x.shape[axis], with_axis(x.shape, axis, width)
    if width == 0:
        return None
    if node.mode == "constant":
        return b.full(shape, node.value, x.dtype)
    if node.mode == "edge":
        return b.expand(b.slice(x, axis, *((0, 1) if leading else (size - 1, size))), shape)
    skipped = int(node.mode == "reflect")
    start = skipped if leading else size - skipped - width
    return b.flip(b.slice(x, axis, start, start + width), axis)


@defines("Expand", evaluate=lambda node, x: np.broadcast_to(x, node.shape), moves=True)
def infer_expand(b: Builder, node: Node) -> Type:
    return node.shape, node.x.dtype


@defines("Tile", evaluate=lambda node, x: np.tile(x, node.repeats), moves=True)
def infer_tile(b: Builder, node: Node) -> Type:
    return tuple(size * count for size, count in zip(node.x.shape, node.repeats, strict=True)), node.x.dtype


@expands("Tile")
def expand_tile(b: Builder, node: Node) -> Value:
    spread = b.reshape(node.x, [dim for size in node.x.shape for dim in (1, size)])
    return b.reshape(b.expand(spread, [dim for pair in zip(node.repeats, node.x.shape) for dim in pair]), node.y.shape)


@defines("DepthToSpace")
def infer_depth_to_space(b: Builder, node: Node) -> Type:
    """Any number of spatial axes. In mode CRD the channel varies slowest, in DCR fastest."""
    batch, channels, *space = node.x.shape
    cells = node.blocksize ** len(space)
    b.same_size(channels // cells * cells, channels, "the channels and a multiple of the block")
    return (batch, channels // cells, *(size * node.blocksize for size in space)), node.x.dtype


@defines("SpaceToDepth")
def infer_space_to_depth(b: Builder, node: Node) -> Type:
    batch, channels, *space = node.x.shape
    for size in space:
        b.same_size(size // node.blocksize * node.blocksize, size, "a size and a multiple of the block")
    return (batch, channels * node.blocksize ** len(space), *(size // node.blocksize for size in space)), node.x.dtype


def _depth_order(rank: int, mode: str) -> list[int]:
    """For the axes (batch, channel, y, block y, x, block x, ...), their order on the deep side."""
    blocks, space = list(range(3, 2 * rank - 2, 2)), list(range(2, 2 * rank - 2, 2))
    return [0, 1, *blocks, *space] if mode == "CRD" else [0, *blocks, 1, *space]


def _block_shape(deep: Value, wide: Value, block: int) -> list[Dim]:
    return [*wide.shape[:2], *(dim for size in deep.shape[2:] for dim in (size, block))]


@expands("DepthToSpace")
def expand_depth_to_space(b: Builder, node: Node) -> Value:
    shape, order = _block_shape(node.x, node.y, node.blocksize), _depth_order(node.x.rank, node.mode)
    blocks = b.reshape(node.x, [shape[axis] for axis in order])
    return b.reshape(b.transpose(blocks, np.argsort(order).tolist()), node.y.shape)


@expands("SpaceToDepth")
def expand_space_to_depth(b: Builder, node: Node) -> Value:
    blocks = b.reshape(node.x, _block_shape(node.y, node.x, node.blocksize))
    return b.reshape(b.transpose(blocks, _depth_order(node.x.rank, node.mode)), node.y.shape)
