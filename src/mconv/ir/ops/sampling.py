"""Ops that read an image between its pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.errors import NeedsShape, Unsupported
from mconv.ir.dims import Dim
from mconv.ir.graph import Node, Value
from mconv.ir.ops.registry import Type, defines, expands
from mconv.ir.ops.windows import infer_conv

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


def resize(b: Builder, x: Value, sizes: Sequence[Dim], mode: str, coordinates: str, **options: Any) -> Value:
    """ONNX's Resize to `sizes`, one per axis. `scales`, if given, replace out/in in the coordinates."""
    defaults: dict[str, Any] = {
        "scales": None,
        "rounding": "floor",
        "cubic_a": -0.75,
        "antialias": False,
        "exclude_outside": False,
    }
    attrs = defaults | options
    scales = attrs["scales"]
    if scales and all(size * scale == new for size, scale, new in zip(x.shape, scales, sizes) if isinstance(size, int)):
        # Scales that give whole sizes say nothing that the sizes do not.
        exact = all(isinstance(size, int) or float(scale).is_integer() for size, scale in zip(x.shape, scales))
        attrs["scales"] = None if exact else scales
    if tuple(sizes) == x.shape and not attrs["scales"] and coordinates != "tf_half_pixel_for_nn":
        return x
    return b.op("Resize", x, sizes=tuple(sizes), mode=mode, coordinates=coordinates, **attrs)


@defines("Resize")
def infer_resize(b: Builder, node: Node) -> Type:
    return node.sizes, node.x.dtype


def resized_axes(node: Node) -> list[int]:
    scales = node.scales or (1,) * node.x.rank
    return [axis for axis in range(node.x.rank) if node.x.shape[axis] != node.sizes[axis] or scales[axis] != 1]


def scaled_size(size: Dim, scale: float) -> Dim:
    """Rounded down from a product in float32."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    if Fraction(scale).denominator > 256:
        raise NeedsShape(f"it scales by {scale:g}, so its output size depends on float rounding")
    return math.floor(size * Fraction(scale))


def whole_factor(size: Dim, new: Dim) -> int | None:
    factor = new // size
    return factor if isinstance(factor, int) and factor * size == new else None


def source_positions(b: Builder, coordinates: str, size: Dim, new: Dim, scale: float | None) -> Value:
    """Where in an axis of `size` each of the `new` elements lies, in float32 as the runtimes compute it."""
    target = b.iota(new)
    scale = scale or whole_factor(size, new)
    ratio = b.const(scale, "float32") if scale else b.div(b.value(new, "float32"), size)
    if coordinates == "align_corners":
        return b.div(b.mul(target, size - 1), b.apply("Max", b.value(new - 1, "float32"), 1))
    if coordinates == "asymmetric":
        return b.div(target, ratio)
    centres = b.div(b.add(target, 0.5), ratio)
    if coordinates == "tf_half_pixel_for_nn":
        return centres
    positions = b.sub(centres, 0.5)
    if coordinates == "half_pixel_symmetric":  # what rounding the size down lost is shared by both ends
        return b.add(positions, b.mul(b.sub(b.value(size, "float32"), b.div(b.value(new, "float32"), ratio)), 0.5))
    if coordinates == "pytorch_half_pixel":  # a single element comes from position 0
        return b.mul(positions, b.apply("Min", b.value(new - 1, "float32"), 1))
    return positions


def nearest_indices(b: Builder, positions: Value, rounding: str, size: Dim) -> Value:
    op, shift = {
        "floor": ("Floor", 0),
        "ceil": ("Ceil", 0),
        "round_prefer_floor": ("Ceil", -0.5),
        "round_prefer_ceil": ("Floor", 0.5),
    }[rounding]
    return b.cast(_inside(b, b.op(op, b.add(positions, shift)), size), "int64")


def _inside(b: Builder, positions: Value, size: Dim) -> Value:
    return b.apply("Min", b.apply("Max", positions, 0), size - 1)


@expands("Resize")
def expand_resize(b: Builder, node: Node) -> Value:
    """Axis by axis, as a product with a matrix of shares."""
    x = node.x
    for axis in resized_axes(node):
        size = x.shape[axis]
        positions = source_positions(b, node.coordinates, size, node.sizes[axis], node.scales and node.scales[axis])
        if node.mode == "nearest":
            x = b.gather(x, nearest_indices(b, positions, node.rounding, size), axis)
            continue
        new, scale = node.sizes[axis], node.scales and node.scales[axis]
        if node.antialias:
            shrink = b.apply("Min", b.const(scale, "float32") if scale else b.div(b.value(new, "float32"), size), 1)
            matrix = _widened_taps(b, node, positions, size, shrink)
        else:
            matrix = reduce(
                b.add,
                (
                    _tap(b, node, positions, size, offset)
                    for offset in ((0, 1) if node.mode == "linear" else (-1, 0, 1, 2))
                ),
            )
        matrix = b.div(matrix, b.reduce("Sum", matrix, [0])) if node.exclude_outside or node.antialias else matrix
        rows = b.move_axis(x, axis, -1)
        y = b.op("MatMul", b.reshape(rows, (-1, size)), matrix)
        x = b.move_axis(b.reshape(y, (*rows.shape[:-1], new)), -1, axis)
    return x


def _widened_taps(b: Builder, node: Node, positions: Value, size: Dim, shrink: Value) -> Value:
    """(size, new) for a filter that is as much wider as the axis shrinks. Edge pixels stand in for those outside."""
    margin = 0 if node.exclude_outside else int(2 / shrink.array("the scale of an antialiased axis")) + 1
    pixels = b.sub(b.iota(size + 2 * margin), margin)
    shares = _filter(b, node, b.op("Abs", b.mul(b.sub(b.unsqueeze(pixels, 1), positions), shrink)))
    return (
        b.op("MatMul", b.cast(b.op("Equal", b.unsqueeze(b.iota(size), 1), _inside(b, pixels, size)), "float32"), shares)
        if margin
        else shares
    )


def _tap(b: Builder, node: Node, positions: Value, size: Dim, offset: int) -> Value:
    """(size, new): what one neighbour of each position contributes."""
    neighbours = b.add(b.op("Floor", positions), offset)
    places = neighbours if node.exclude_outside else _inside(b, neighbours, size)
    share = _filter(b, node, b.op("Abs", b.sub(positions, neighbours)))
    return b.mul(b.cast(b.op("Equal", b.unsqueeze(b.iota(size), 1), places), "float32"), share)


def _filter(b: Builder, node: Node, distance: Value) -> Value:
    if node.mode == "linear":
        return b.op("Relu", b.sub(1, distance))
    a, distance = node.cubic_a, b.clip(distance, high=2)
    near, far = (
        reduce(lambda total, coefficient: b.add(b.mul(total, distance), coefficient), rest, b.const(first, "float32"))
        for first, *rest in ((a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a))
    )
    return b.where(b.apply("Less", distance, 1), near, far)


@defines("GridSample")
def infer_grid_sample(b: Builder, node: Node) -> Type:
    x, grid = node.inputs
    if grid.rank != x.rank:
        raise Unsupported(f"its image has rank {x.rank}, but its grid has rank {grid.rank}")
    b.same_size(grid.shape[-1], x.rank - 2, "the coordinates in its grid and the axes of its image")
    return (*x.shape[:2], *grid.shape[1:-1]), x.dtype


def sample_pixels(b: Builder, x: Value, columns: Value, rows: Value, padding: str) -> Value:
    """Bilinear samples of (batch, channels, h, w) at pixel positions of shape (batch, h', w')."""
    grid = [b.sub(b.div(b.add(b.mul(at, 2), 1), size), 1) for at, size in ((columns, x.shape[3]), (rows, x.shape[2]))]
    return b.op("GridSample", x, b.stack(grid, -1), mode="linear", padding=padding, align_corners=False)


defines("DeformConv")(infer_conv)


@expands("DeformConv")
def expand_deform_conv(b: Builder, node: Node) -> Value:
    """Inputs are x, weight, offsets (y before x for each kernel position), bias and mask."""
    x, weight, offsets, bias, mask = node.inputs
    (batch, channels), space, groups = x.shape[:2], node.y.shape[2:], node.offset_group
    cells = weight.shape[2] * weight.shape[3]
    offsets = b.reshape(offsets, (batch * groups, cells, 2, *space))
    positions = []
    for axis, taps in enumerate(np.indices(weight.shape[2:]).reshape(2, cells, 1, 1)):
        windows = b.along(b.sub(b.mul(b.iota(space[axis]), node.strides[axis]), node.pads[axis][0]), axis, 2)
        moved = b.add(b.take(offsets, 2, axis), b.add(windows, taps * node.dilations[axis]))
        positions.append(b.reshape(moved, (batch * groups, cells * space[0], space[1])))
    images = b.reshape(x, (batch * groups, channels // groups, *x.shape[2:]))
    samples = sample_pixels(b, images, positions[1], positions[0], "zeros")
    if mask:
        samples = b.mul(samples, b.reshape(mask, (batch * groups, 1, *samples.shape[2:])))
    columns = b.reshape(samples, (batch, channels * cells, *space))
    plain = {"strides": (1, 1), "dilations": (1, 1), "pads": ((0, 0), (0, 0)), "group": node.group}
    return b.op("Conv", columns, b.reshape(weight, (weight.shape[0], -1, 1, 1)), bias, **plain)


@defines("RoiAlign", "MaxRoiPool")
def infer_roi(b: Builder, node: Node) -> Type:
    """ONNX's ops, with `size` for the pooled height and width."""
    return (node.inputs[1].shape[0], node.x.shape[1], *node.size), node.x.dtype
