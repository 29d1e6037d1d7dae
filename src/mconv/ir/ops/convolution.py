"""Convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim, Pads, Shape
from mconv.ir.graph import Value, Weight, static
from mconv.ir.node import Type
from mconv.ir.ops.linear import WeightedLayer
from mconv.ir.ops.warping import sample_pixels
from mconv.ir.ops.windows import Windowed, extents, no_pads, spread_sizes, window_counts

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Convolution(WeightedLayer, Windowed, abstract=True):
    """A convolution or its transpose, over any number of axes, in `group` independent groups of channels."""

    _: KW_ONLY
    group: int = 1

    batched_inputs = ("x",)

    def kernel_shape(self) -> Shape:
        return self.weight.shape[2:]


def _infer_convolution(b: Builder, node: Conv | DeformConv) -> Type:
    space = node.window_counts()
    b.same_size(node.x.shape[1], node.weight.shape[1] * node.group, "the channels of its input and of its weights")
    return (node.x.shape[0], node.weight.shape[0], *space), node.x.dtype


class Conv(Convolution):
    """A convolution, with a weight of shape (outputs, inputs / group, *kernel)."""

    def infer(self, b: Builder) -> Type:
        return _infer_convolution(b, self)

    def expand(self, b: Builder) -> Value:
        """Moves the pads out of the convolution."""
        y = b.rebuild(self, b.pad(self.x, self.pads), self.weight, self.bias, pads=no_pads(len(self.pads)))
        return b.reshape(y, self.y.shape)


class ConvTranspose(Convolution):
    """A transposed convolution, with a weight of shape (inputs, outputs / group, *kernel).

    `output_padding` adds to the end of each axis, before the pads crop it.
    """

    _: KW_ONLY
    output_padding: tuple[int, ...]

    def infer(self, b: Builder) -> Type:
        x, weight = self.x, self.weight
        if x.rank != weight.rank:
            raise Unsupported(f"its input has rank {x.rank}, but its weights have rank {weight.rank}")
        b.same_size(x.shape[1], weight.shape[0], "the channels of its input and of its weights")
        full = spread_sizes(x.shape[2:], self.spans(), self.strides, self.output_padding)
        space = (size - before - after for size, (before, after) in zip(full, self.pads))
        return (x.shape[0], weight.shape[1] * self.group, *space), x.dtype

    def expand(self, b: Builder) -> Value:
        """Moves pads and output padding out of the convolution."""
        count = len(self.pads)
        y = b.rebuild(self, self.x, self.weight, None, pads=no_pads(count), output_padding=(0,) * count)
        y = b.pad(y, [(-before, extra - after) for (before, after), extra in zip(self.pads, self.output_padding)])
        return b.add(y, b.along(self.bias, 1, y.rank)) if self.bias else y

    def multiplications(self) -> Dim:
        return dims.product(self.x.shape + self.weight.shape[1:])


class DeformConv(Windowed):
    """A convolution of images whose kernel positions are moved by `offsets`, which have y before x."""

    x: Value
    weight: Weight
    offsets: Value
    bias: Value | None = None
    mask: Value | None = None
    _: KW_ONLY
    group: int = 1
    offset_group: int = 1

    batched_inputs = ("x", "offsets", "mask")

    def kernel_shape(self) -> Shape:
        return self.weight.shape[2:]

    def infer(self, b: Builder) -> Type:
        return _infer_convolution(b, self)

    def expand(self, b: Builder) -> Value:
        x, (batch, channels), space, groups = self.x, self.x.shape[:2], self.y.shape[2:], self.offset_group
        kernel = [static(size, "its kernel") for size in self.kernel_shape()]
        cells = math.prod(kernel)
        offsets = b.reshape(self.offsets, (batch * groups, cells, 2, *space))
        positions = []
        for axis, taps in enumerate(np.indices(kernel).reshape(2, cells, 1, 1)):
            starts = b.along(b.sub(b.mul(b.iota(space[axis]), self.strides[axis]), self.pads[axis][0]), axis, 2)
            moved = b.add(b.take(offsets, 2, axis), b.add(starts, taps * self.dilations[axis]))
            positions.append(b.reshape(moved, (batch * groups, cells * space[0], space[1])))
        images = b.reshape(x, (batch * groups, channels // groups, *x.shape[2:]))
        samples = sample_pixels(b, images, positions[1], positions[0], "zeros")
        if self.mask:
            samples = b.mul(samples, b.reshape(self.mask, (batch * groups, 1, *samples.shape[2:])))
        columns = b.reshape(samples, (batch, channels * cells, *space))
        weight = b.reshape(self.weight, (self.weight.shape[0], -1, 1, 1))
        return b.op(
            Conv, columns, weight, self.bias, strides=(1, 1), dilations=(1, 1), pads=no_pads(2), group=self.group
        )

    def multiplications(self) -> Dim:
        return dims.product(self.y.shape + self.weight.shape[1:])


def col2im(
    b: Builder,
    columns: Value,
    sizes: Shape,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Pads,
) -> Value:
    """Adds (batch, channels * kernel positions, windows) up into (batch, channels, *sizes)."""
    counts = window_counts(sizes, extents(kernel, dilations), strides, pads)
    cells = math.prod(kernel)
    one_hot_kernels = b.const(np.eye(cells, dtype="float32").reshape(cells, 1, *kernel))
    images = b.reshape(columns, (columns.shape[0] * (columns.shape[1] // cells), cells, *counts))
    y = b.op(
        ConvTranspose,
        images,
        one_hot_kernels,
        strides=tuple(strides),
        dilations=tuple(dilations),
        pads=no_pads(len(kernel)),
        output_padding=(0,) * len(kernel),
    )
    y = b.pad(y, [(-before, size + before - full) for size, full, (before, _) in zip(sizes, y.shape[2:], pads)])
    return b.reshape(y, (columns.shape[0], -1, *sizes))
