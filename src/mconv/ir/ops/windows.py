"""The geometry of sliding windows, which convolution and pooling share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim, Pads, Shape
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.support import limits

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

LOWEST = float(np.finfo("float32").min)


class Windowed(Node, abstract=True):
    """An op that slides a kernel over the axes after batch and channels. Pads are explicit, and sizes round down."""

    _: KW_ONLY
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    needs_elements = True

    def kernel_shape(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def spans(self) -> list[int]:
        """The sizes of the dilated kernel."""
        return extents(self.kernel_shape(), self.dilations)

    def window_counts(self) -> Shape:
        return window_counts(self.x.shape[2:], self.spans(), self.strides, self.pads)

    def has_static_pads(self) -> bool:
        return all(map(dims.is_static, self.pads))

    def has_plain_pads(self) -> bool:
        """Whether all pads are fixed, and none crops."""
        return all(isinstance(amount, int) and amount >= 0 for pair in self.pads for amount in pair)

    def same_mode(self) -> Literal["upper", "lower"] | None:
        """The mode of `same_pads` that gives its pads, if one does."""
        if self.pads == same_pads(self.x.shape[2:], self.spans(), self.strides, upper=True):
            return "upper"
        if self.pads == same_pads(self.x.shape[2:], self.spans(), self.strides, upper=False):
            return "lower"
        return None

    def nonempty_sizes(self) -> Shape:
        return (*self.x.shape[2:], *self.y.shape[2:])


def extents(kernel: Sequence[Any], dilations: Sequence[int]) -> list[int]:
    """The sizes of a dilated kernel, which the functions here call its spans."""
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def no_pads(count: int) -> Pads:
    return ((0, 0),) * count


def same_pads(sizes: Shape, spans: Sequence[int], strides: Sequence[int], upper: bool) -> Pads:
    """Pads that give ceil(size / stride) windows. With `upper` the odd element goes after the data."""
    pads = []
    for size, span, stride in zip(sizes, spans, strides, strict=True):
        whole = dims.maximum(span + (size - 1) // stride * stride - size, 0)
        pads.append((whole // 2, whole - whole // 2) if upper else (whole - whole // 2, whole // 2))
    return tuple(pads)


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


def _is_same_padding(size: Dim, span: int, stride: int, pair: tuple[Dim, Dim]) -> bool:
    return any(same_pads((size,), [span], [stride], upper) == (pair,) for upper in (True, False))


def window_counts(sizes: Shape, spans: Sequence[int], strides: Sequence[int], pads: Pads) -> Shape:
    if not len(sizes) == len(spans) == len(strides) == len(pads):
        raise Unsupported(f"it slides over {len(spans)} axes, but its input has {len(sizes)} beside batch and channels")
    _require_positive(spans, strides)
    counts = []
    for axis, (size, span, stride, pair) in enumerate(zip(sizes, spans, strides, pads)):
        if not dims.is_static(pair) and _is_same_padding(size, span, stride, pair):
            counts.append(dims.ceil_divide(size, stride))
        else:
            counts.append((size + (pair[0] + pair[1] - span + stride)) // stride)
        if dims.at_most(counts[axis], 0):
            raise Unsupported(f"its input of size {size} is smaller than its kernel of {span}")
    return tuple(counts)


def spread_sizes(sizes: Shape, spans: Sequence[int], strides: Sequence[int], extras: Sequence[int]) -> Shape:
    """The sizes that a transposed convolution gives before anything is cut."""
    _require_positive(spans, strides)
    return tuple((size - 1) * stride + span + extra for size, span, stride, extra in zip(sizes, spans, strides, extras))


def taps(b: Builder, x: Value, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> list[Value]:
    """For each kernel position, row by row, the element that every window has there."""
    counts = window_counts(x.shape[2:], extents(kernel, dilations), strides, no_pads(len(kernel)))
    limits.pieces(math.prod(kernel))
    parts = [x]
    for axis, (size, stride, dilation, count) in enumerate(zip(kernel, strides, dilations, counts), 2):
        starts = range(0, size * dilation, dilation)
        parts = [b.slice(part, axis, at, at + (count - 1) * stride + 1, stride) for part in parts for at in starts]
    return parts


def unfold(b: Builder, x: Value, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """im2col: (batch, channels, kernel positions, *windows)."""
    return b.stack(taps(b, x, kernel, strides, dilations), 2)
