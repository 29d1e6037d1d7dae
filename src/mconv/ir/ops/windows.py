"""Convolution and pooling. Pads are explicit (before, after) pairs, and sizes round down."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim, Shape
from mconv.ir.graph import Node, Value, static
from mconv.ir.ops.registry import Type, defines, expands, with_axis
from mconv.support import limits

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

Pads: TypeAlias = "tuple[tuple[Dim, Dim], ...]"
LOWEST = float(np.finfo("float32").min)


def extents(kernel: Sequence[Any], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def kernel_of(node: Node) -> tuple[int, ...]:
    return node.attrs.get("kernel") or node.inputs[1].shape[2:]


def no_pads(count: int) -> Pads:
    return ((0, 0),) * count


def same_pads(sizes: Shape, spans: Sequence[int], strides: Sequence[int], upper: bool) -> Pads:
    """Pads that give ceil(size / stride) windows. With `upper` the odd element goes after the data."""
    pads = []
    for size, span, stride in zip(sizes, spans, strides, strict=True):
        whole = dims.maximum(span + (size - 1) // stride * stride - size, 0)
        pads.append((whole // 2, whole - whole // 2) if upper else (whole - whole // 2, whole // 2))
    return tuple(pads)


def same_mode(node: Node) -> str | None:
    """ "upper" or "lower" if the node's pads are those of `same_pads`."""
    spans = extents(kernel_of(node), node.dilations)
    modes = [
        mode
        for mode in ("upper", "lower")
        if node.pads == same_pads(node.x.shape[2:], spans, node.strides, mode == "upper")
    ]
    return modes[0] if modes else None


def has_static_pads(node: Node) -> bool:
    return dims.is_static(itertools.chain(*node.pads))


def ceil_pads(sizes: Shape, spans: Sequence[int], strides: Sequence[int], pads: Pads) -> Pads:
    """Pads under which rounding down gives the windows that rounding up gives under `pads`."""
    wider = []
    for size, span, stride, (before, after) in zip(sizes, spans, strides, pads, strict=True):
        missing = (span - size - before - after) % stride
        wider.append((before, after + (missing if isinstance(missing, int) else stride - 1)))
    return tuple(wider)


def ceil_pads_within(sizes: Shape, spans: Sequence[int], strides: Sequence[int], pads: Pads) -> Pads:
    """Like `ceil_pads`, but as in ONNX and PyTorch no window starts in the padding at the end."""
    return tuple(
        (before, dims.minimum(after, span - 1))
        for (before, after), span in zip(ceil_pads(sizes, spans, strides, pads), spans)
    )


def _require_positive(spans: Sequence[int], strides: Sequence[int]) -> None:
    if min(*spans, *strides) < 1:
        raise Unsupported("its kernel, stride and dilation must be positive")


def window_counts(sizes: Shape, spans: Sequence[int], strides: Sequence[int], pads: Pads) -> Shape:
    if not len(sizes) == len(spans) == len(strides) == len(pads):
        raise Unsupported(f"it slides over {len(spans)} axes, but its input has {len(sizes)} beside batch and channels")
    _require_positive(spans, strides)
    counts = []
    for axis, (size, span, stride, pair) in enumerate(zip(sizes, spans, strides, pads)):
        if not dims.is_static(pair) and any(
            pair in same_pads((size,), [span], [stride], upper) for upper in (True, False)
        ):
            counts.append(dims.ceil_divide(size, stride))
        else:
            counts.append((size + (pair[0] + pair[1] - span + stride)) // stride)
        if dims.at_most(counts[axis], 0):
            raise Unsupported(f"its input of size {size} is smaller than its kernel of {span}")
    return tuple(counts)


def _windows(node: Node) -> Shape:
    return window_counts(node.x.shape[2:], extents(kernel_of(node), node.dilations), node.strides, node.pads)


@defines("Conv")
def infer_conv(b: Builder, node: Node) -> Type:
    """Weights are (outputs, inputs / group, *kernel)."""
    x, weight = node.inputs[:2]
    space = _windows(node)
    b.same_size(x.shape[1], weight.shape[1] * node.group, "the channels of its input and of its weights")
    return (x.shape[0], weight.shape[0], *space), x.dtype


@defines("ConvTranspose")
def infer_conv_transpose(b: Builder, node: Node) -> Type:
    """Weights are (inputs, outputs / group, *kernel). `output_padding` adds to the end before pads cut."""
    x, weight = node.inputs[:2]
    if x.rank != weight.rank:
        raise Unsupported(f"its input has rank {x.rank}, but its weights have rank {weight.rank}")
    b.same_size(x.shape[1], weight.shape[0], "the channels of its input and of its weights")
    full = spread_sizes(x.shape[2:], extents(weight.shape[2:], node.dilations), node.strides, node.output_padding)
    space = (size - before - after for size, (before, after) in zip(full, node.pads))
    return (x.shape[0], weight.shape[1] * node.group, *space), x.dtype


def spread_sizes(sizes: Shape, spans: Sequence[int], strides: Sequence[int], extras: Sequence[int]) -> Shape:
    """The sizes that a transposed convolution gives before anything is cut."""
    _require_positive(spans, strides)
    return tuple((size - 1) * stride + span + extra for size, span, stride, extra in zip(sizes, spans, strides, extras))


@expands("Conv")
def expand_conv(b: Builder, node: Node) -> Value:
    """Moves the pads out of the convolution."""
    attrs = node.attrs | {"pads": no_pads(len(node.pads))}
    return b.reshape(b.op("Conv", b.pad(node.x, node.pads), *node.inputs[1:], **attrs), node.y.shape)


@expands("ConvTranspose")
def expand_conv_transpose(b: Builder, node: Node) -> Value:
    """Moves pads and output padding out of the convolution."""
    x, weight, bias = node.inputs
    plain = {"pads": no_pads(len(node.pads)), "output_padding": (0,) * len(node.pads)}
    y = b.op("ConvTranspose", x, weight, None, **node.attrs | plain)
    y = b.pad(y, [(-before, extra - after) for (before, after), extra in zip(node.pads, node.output_padding)])
    return b.add(y, b.along(bias, 1, y.rank)) if bias else y


@defines("MaxPool", "AveragePool")
def infer_pool(b: Builder, node: Node) -> Type:
    """AveragePool divides by the whole kernel if `count_pads`, else by the elements inside the input."""
    return (*node.x.shape[:2], *_windows(node)), node.x.dtype


def taps(b: Builder, x: Value, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> list[Value]:
    """For each kernel position, row by row, the element that every window has there."""
    counts = window_counts(x.shape[2:], extents(kernel, dilations), strides, no_pads(len(kernel)))
    limits.pieces(math.prod(kernel))
    parts = [x]
    for axis, (size, stride, dilation, count) in enumerate(zip(kernel, strides, dilations, counts), 2):
        starts = range(0, size * dilation, dilation)
        parts = [b.slice(part, axis, at, at + (count - 1) * stride + 1, stride) for part in parts for at in starts]
    return parts


@expands("MaxPool", "AveragePool")
def expand_pool(b: Builder, node: Node) -> Value:
    """Moves the pads out, and takes a dilated window apart."""
    is_max = node.op == "MaxPool"

    def pool(x: Value) -> Value:
        padded = b.pad(x, node.pads, value=LOWEST if is_max else 0.0)
        if set(node.dilations) == {1}:
            return b.op(node.op, padded, **node.attrs | {"pads": no_pads(len(node.pads))})
        y, *others = taps(b, padded, node.kernel, node.strides, node.dilations)
        for other in others:
            y = b.op("Max" if is_max else "Add", y, other)
        return y if is_max else b.div(y, math.prod(node.kernel))

    y = pool(node.x)
    if not is_max and not node.count_pads:
        y = b.div(y, pool(b.full((1, 1, *node.x.shape[2:]), 1)))
    return b.reshape(y, node.y.shape)


def pool(
    b: Builder, op: str, x: Value, kernel: Sequence[int], strides: Sequence[int], pads: Pads, **attrs: Any
) -> Value:
    defaults = {"dilations": (1,) * len(kernel)} | ({"count_pads": False} if op == "AveragePool" else {})
    return b.op(op, x, kernel=tuple(kernel), strides=tuple(strides), pads=pads, **defaults | attrs)


def adaptive_pool(b: Builder, op: str, x: Value, counts: Sequence[Dim]) -> Value:
    """Window i of n covers floor(i * size / n) up to ceil((i + 1) * size / n)."""
    kind = "Max" if op == "MaxPool" else "Mean"
    x = b.reduce(kind, x, [axis for axis, count in enumerate(counts, 2) if count == 1 and x.shape[axis] != 1])
    for axis, count in enumerate(counts, 2):
        size = x.shape[axis]
        if size == count:
            continue
        count = static(count, "the size of its result")
        if isinstance(size, int) and size % count == 0:
            x = b.reduce(kind, b.reshape(x, with_axis(x.shape, axis, count, size // count)), [axis + 1], False)
        else:
            limits.pieces(count)
            cells = (b.slice(x, axis, size * i // count, dims.ceil_divide(size * (i + 1), count)) for i in range(count))
            x = b.concat([b.reduce(kind, cell, [axis]) for cell in cells], axis)
    return x


def unfold(b: Builder, x: Value, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """im2col: (batch, channels, kernel positions, *windows)."""
    return b.stack(taps(b, x, kernel, strides, dilations), 2)


def max_pool_indices(b: Builder, x: Value, places: Value, kernel: Sequence[int], pads: Pads, **steps: Any) -> Value:
    """For each window, the entry of `places` at its first largest element."""
    values, places = (
        unfold(b, b.pad(value, pads, value=fill), kernel, **steps)
        for value, fill in ((x, LOWEST), (b.expand(places, x.shape), 0))
    )
    return b.squeeze(b.op("GatherElements", places, b.op("ArgMax", values, axis=2), axis=2), 2)


def fold(
    b: Builder,
    columns: Value,
    sizes: Shape,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Pads,
) -> Value:
    """col2im: adds (batch, channels * kernel positions, windows) up into (batch, channels, *sizes)."""
    counts = window_counts(sizes, extents(kernel, dilations), strides, pads)
    cells = math.prod(kernel)
    spots = b.const(np.eye(cells, dtype="float32").reshape(cells, 1, *kernel))
    plain = {"pads": no_pads(len(kernel)), "output_padding": (0,) * len(kernel), "group": 1}
    images = b.reshape(columns, (columns.shape[0] * (columns.shape[1] // cells), cells, *counts))
    y = b.op("ConvTranspose", images, spots, None, strides=tuple(strides), dilations=tuple(dilations), **plain)
    y = b.pad(y, [(-before, size + before - full) for size, full, (before, _) in zip(sizes, y.shape[2:], pads)])
    return b.reshape(y, (columns.shape[0], -1, *sizes))
