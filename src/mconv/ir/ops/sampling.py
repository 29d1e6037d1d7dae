"""Resizing, which reads an image between its pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from fractions import Fraction
from functools import reduce
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from mconv.errors import NeedsShape, Unsupported
from mconv.ir.dims import Dim, Shape, maximum, product, with_axis
from mconv.ir.graph import Value, limit_float_size, static
from mconv.ir.node import Node, Type
from mconv.ir.ops.activations import Relu
from mconv.ir.ops.arithmetic import Max, Min, simple_ratio
from mconv.ir.ops.linear import MatMul
from mconv.ir.ops.logic import Equal, Less
from mconv.ir.ops.movement import Concat
from mconv.ir.ops.reduction import ReduceSum
from mconv.ir.ops.unary import Abs, Ceil, Floor

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]
Coordinates: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn", "align_corners", "asymmetric"
]
NearestRounding: TypeAlias = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]

TIE_MARGIN = 1e-6  # of onnxruntime; OpenVINO has none
_EDGE_MARGIN = 2.0**-22  # of an axis


class Resize(Node):
    """ONNX's Resize to `sizes`, one per axis. `scales`, if given, replace out / in in the coordinates."""

    x: Value
    _: KW_ONLY
    sizes: Shape
    mode: Interpolation
    coordinates: Coordinates
    scales: tuple[float, ...] | None = None
    rounding: NearestRounding = "floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    # How far from a half a position still counts as a tie, for the roundings that prefer a side.
    tie_margin: float = 0.0

    keeps_quantization_range = needs_elements = True

    def resized_axes(self) -> list[int]:
        scales = self.scales or (1,) * self.x.rank
        return [axis for axis, size in enumerate(self.x.shape) if size != self.sizes[axis] or scales[axis] != 1]

    def infer(self, b: Builder) -> Type:
        return self.sizes, self.x.dtype

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return None if axis in self.resized_axes() else axis

    def transposed_attributes(self, perm: Sequence[int]) -> dict[str, Any] | None:
        """Runtimes resize the last two axes quickly, and others slowly or not at all."""
        if not set(self.resized_axes()) <= set(perm[-2:]):
            return None
        scales = self.scales and tuple(self.scales[axis] for axis in perm)
        return {"sizes": tuple(self.sizes[axis] for axis in perm), "scales": scales}

    def expand(self, b: Builder) -> Value:
        """Axis by axis, as a product with a matrix of interpolation weights."""
        x = self.x
        for axis in self.resized_axes():
            size, new, scale = x.shape[axis], self.sizes[axis], self.scales[axis] if self.scales else None
            if size == 1:
                x = b.expand(x, with_axis(x.shape, axis, new))
                continue
            if (self.mode, self.coordinates) == ("nearest", "align_corners"):
                x = b.gather(x, _aligned_indices(b, self.rounding, size, new), axis)
                continue
            x = self.at_positions(b, x, axis, source_positions(b, self.coordinates, size, new, scale), scale)
        return x

    def at_positions(self, b: Builder, x: Value, axis: int, positions: Value, scale: float | None = None) -> Value:
        """`x`, read in this op's mode at these positions of one axis."""
        size, (new,) = x.shape[axis], positions.shape
        if self.mode == "nearest":
            return b.gather(x, nearest_indices(b, positions, self.rounding, size, self.tie_margin), axis)
        matrix = self._weights(b, positions, size, new, scale)
        rows = b.move_axis(x, axis, -1)
        y = b.op(MatMul, b.reshape(rows, (-1, size)), matrix)
        return b.move_axis(b.reshape(y, (*rows.shape[:-1], new)), -1, axis)

    def has_near_ties(self, b: Builder) -> bool:
        """Whether `TIE_MARGIN` may change which pixels it takes."""
        if self.mode != "nearest" or not self.rounding.startswith("round"):
            return False
        for axis in self.resized_axes():
            size, new, scale = self.x.shape[axis], self.sizes[axis], self.scales[axis] if self.scales else None
            if isinstance(size, int) and isinstance(new, int):
                positions = source_positions(b, self.coordinates, size, new, scale)
                indices = [nearest_indices(b, positions, self.rounding, size, each) for each in (0, TIE_MARGIN)]
                if not np.array_equal(indices[0].array(), indices[1].array()):
                    return True
            elif not _has_few_digits(scale or whole_factor(size, new) or (whole_factor(new, size) in (2, 4, 8, 16))):
                return True
        return False

    def on_images(self, b: Builder) -> Value:
        """Axis by axis, as the height or the width of an image. Runtimes have kernels for those."""
        x = self.x
        if self.coordinates == "tf_half_pixel_for_nn":  # it also moves the axes that keep their size
            return self.expand(b)
        for axis in self.resized_axes():
            before, size, after = product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])
            at, shape = (3, (1, before, 1, size)) if after == 1 else (2, (1, before, size, after))
            scales = with_axis((1.0,) * 4, at, self.scales[axis]) if self.scales else None
            y = b.rebuild(self, b.reshape(x, shape), sizes=with_axis(shape, at, self.sizes[axis]), scales=scales)
            x = b.reshape(y, with_axis(x.shape, axis, self.sizes[axis]))
        return x

    def _weights(self, b: Builder, positions: Value, size: Dim, new: Dim, scale: float | None) -> Value:
        """(size, new): what each pixel contributes to each position."""
        if self.antialias:
            ratio = b.const(scale, "float32") if scale else b.div(b.value(new, "float32"), size)
            matrix = self._antialiased_weights(b, positions, size, b.apply(Min, ratio, 1))
        else:
            offsets = (0, 1) if self.mode == "linear" else (-1, 0, 1, 2)
            matrix = reduce(b.add, (self._neighbour_weights(b, positions, size, offset) for offset in offsets))
        if self.exclude_outside or self.antialias:
            matrix = b.div(matrix, b.reduce(ReduceSum, matrix, [0]))
        return matrix

    def _antialiased_weights(self, b: Builder, positions: Value, size: Dim, shrink: Value) -> Value:
        """The weights of a filter that is as much wider as the axis shrinks. Edge pixels stand in for those outside."""
        margin = 0 if self.exclude_outside else int(2 / shrink.array("the scale of an antialiased axis")) + 1
        pixels = b.sub(b.iota(size + 2 * margin), margin)
        weights = self._filter(b, b.op(Abs, b.mul(b.sub(b.unsqueeze(pixels, 1), positions), shrink)))
        if not margin:
            return weights
        stands_in = b.op(Equal, b.unsqueeze(b.iota(size), 1), _inside(b, pixels, size))
        return b.op(MatMul, b.cast(stands_in, "float32"), weights)

    def _neighbour_weights(self, b: Builder, positions: Value, size: Dim, offset: int) -> Value:
        """The weights of one neighbour of each position."""
        neighbours = b.add(b.op(Floor, positions), offset)
        pixels = neighbours if self.exclude_outside else _inside(b, neighbours, size)
        weights = self._filter(b, b.op(Abs, b.sub(positions, neighbours)))
        return b.mul(b.cast(b.op(Equal, b.unsqueeze(b.iota(size), 1), pixels), "float32"), weights)

    def _filter(self, b: Builder, distance: Value) -> Value:
        if self.mode == "linear":
            return b.op(Relu, b.sub(1, distance))
        a, distance = self.cubic_a, b.clip(distance, high=2)
        near = _polynomial(b, distance, (a + 2, -a - 3, 0, 1))
        far = _polynomial(b, distance, (a, -5 * a, 8 * a, -4 * a))
        return b.where(b.apply(Less, distance, 1), near, far)


class ScaledResize(Node):
    """A Resize whose `scales`, one for each of its `axes`, are computed while the model runs.

    `sizes` are the scaled ones, rounded down after `size_slack` was added to each scale.
    """

    x: Value
    scales: Value
    _: KW_ONLY
    axes: tuple[int, ...]
    sizes: Shape
    mode: Interpolation
    coordinates: Coordinates
    rounding: NearestRounding = "floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False
    tie_margin: float = 0.0
    size_slack: float = 0.0

    needs_elements = True

    def infer(self, b: Builder) -> Type:
        return self.sizes, self.x.dtype

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return None if slot or axis in self.axes else axis

    def expand(self, b: Builder) -> Value:
        settings = {name: value for name, value in self.attributes().items() if name not in ("axes", "size_slack")}
        x, plain = self.x, Resize(self.x, **settings)
        for at, axis in enumerate(self.axes):
            positions = source_positions(
                b, self.coordinates, x.shape[axis], self.sizes[axis], b.take(self.scales, 0, at)
            )
            x = plain.at_positions(b, x, axis, positions)
        return x


def entries_of(b: Builder, vector: Value) -> list[Value]:
    """Each as a vector of one. Where it is joined from parts, those of a constant part are constants."""
    parts = joined.parts if (joined := vector.produced_by(Concat)) else [vector]
    return [b.slice(part, 0, at, at + 1) for part in parts for at in range(static(part.shape[0], "a list of settings"))]


def resize_by(b: Builder, x: Value, scales: Value, axes: Sequence[int], size_slack: float = 0, **options: Any) -> Value:
    """For scales that are no constant."""
    scaled = {axis: entry for axis, entry in zip(axes, entries_of(b, scales), strict=True) if entry.splat_value() != 1}
    if options.pop("antialias", False):
        raise NeedsShape("it has antialias, and its scales are computed while the model runs")
    factors = b.concat([*scaled.values()], 0)
    old = b.cast(b.sizes(x.shape[axis] for axis in scaled), "float32")
    new = dict(zip(scaled, b.as_sizes(b.op(Floor, b.mul(old, b.add(factors, size_slack))), low=0)))
    sizes = tuple(new.get(axis, size) for axis, size in enumerate(x.shape))
    if options["coordinates"] == "align_corners":  # they follow from the sizes alone
        return b.op(Resize, x, sizes=sizes, **options)
    return b.op(ScaledResize, x, factors, axes=tuple(scaled), sizes=sizes, size_slack=size_slack, **options)


def crop_and_resize(b: Builder, resizing: Resize, regions: Mapping[int, tuple[Value, Value]], outside: float) -> Value:
    """TensorFlow's. `regions` has the start and the end on each axis, as shares of its length."""
    x, is_outside = resizing.x, []
    for axis, (start, end) in regions.items():
        size, new = x.shape[axis], resizing.sizes[axis]
        if (start.splat_value(), end.splat_value(), size) == (0, 1, new):
            continue
        first, length = b.mul(start, size - 1), b.sub(end, start)
        if static(new, "the size of a crop") > 1:
            positions = b.add(first, b.div(b.mul(b.mul(b.iota(new), length), size - 1), new - 1))
        else:
            positions = b.reshape(b.mul(b.mul(b.add(start, end), 0.5), size - 1), (1,))
        x = resizing.at_positions(b, x, axis, positions)
        # The end of a region that reaches the edge may be rounded beyond it.
        beyond = b.op(Abs, b.sub(positions, _inside(b, positions, size)))
        is_outside.append(b.along(b.op(Less, b.mul(b.value(size, "float32"), _EDGE_MARGIN), beyond), axis, x.rank))
    return reduce(lambda y, condition: b.where(condition, outside, y), is_outside, x)


def _has_few_digits(scale: float) -> bool:
    """Then the scale is exact in float32, and so is each position that lies on a half."""
    return scale > 0 and scale * 256 % 1 == 0


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """A polynomial by Horner's rule. The highest power comes first."""
    total = b.const(coefficients[0], "float32")
    for coefficient in coefficients[1:]:
        total = b.add(b.mul(total, x), coefficient)
    return total


def resize(
    b: Builder,
    x: Value,
    sizes: Sequence[Dim],
    mode: Interpolation,
    coordinates: Coordinates,
    scales: tuple[float, ...] | None = None,
    **options: Any,
) -> Value:
    """A Resize in canonical form: none if nothing changes, and without scales that the sizes imply."""
    if scales and all(map(_is_implied, scales, x.shape, sizes)):
        scales = None
    if tuple(sizes) == x.shape and not scales and coordinates != "tf_half_pixel_for_nn":
        return x
    return b.op(Resize, x, sizes=tuple(sizes), mode=mode, coordinates=coordinates, scales=scales, **options)


def _is_implied(scale: float, size: Dim, new: Dim) -> bool:
    if isinstance(size, int):
        return size * scale == new or (size > 0 and np.float32(scale) == np.float32(static(new, "its size") / size))
    return size * (simple_ratio(scale, may_exceed=True) or Fraction(scale)) == new


def scaled_size(b: Builder, size: Dim, scale: float) -> Dim:
    """Rounded down from a product in float32."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    if ratio := simple_ratio(scale, may_exceed=True):
        limit_float_size(b.graph, size * ratio, b.origins)
        return math.floor(size * ratio)
    # The size depends on float rounding, so the converted model has to repeat the computation.
    return b.as_sizes(b.mul(b.value(size, "float32"), scale), low=0)[0]


def whole_factor(size: Dim, new: Dim) -> int | None:
    if size == 0:
        if new != 0:
            raise Unsupported("it resizes an axis without elements")
        return 1
    factor = new // size
    return factor if isinstance(factor, int) and factor * size == new else None


def source_positions(
    b: Builder,
    coordinates: str,
    size: Dim,
    new: Dim,
    scale: Value | float | None,
    divide: Callable[[Value, Value], Value] | None = None,
) -> Value:
    """Where in an axis of `size` each of the `new` elements lies, in float32 as the runtimes compute it."""
    target, divide = b.iota(new), divide or b.div
    scale = scale or whole_factor(size, new)
    ratio = b.value(scale, "float32") if scale else divide(b.value(new, "float32"), b.value(size, "float32"))
    if coordinates == "align_corners":
        return divide(b.mul(target, size - 1), b.apply(Max, b.value(new - 1, "float32"), 1))
    if coordinates == "asymmetric":
        return divide(target, ratio)
    centres = divide(b.add(target, 0.5), ratio)
    if coordinates == "tf_half_pixel_for_nn":
        return centres
    positions = b.sub(centres, 0.5)
    if coordinates == "half_pixel_symmetric":  # what rounding the size down lost is shared by both ends
        return b.add(positions, b.mul(b.sub(b.value(size, "float32"), divide(b.value(new, "float32"), ratio)), 0.5))
    if coordinates == "pytorch_half_pixel":  # a single element comes from position 0
        return b.mul(positions, b.apply(Min, b.value(new - 1, "float32"), 1))
    return positions


def nearest_indices(b: Builder, positions: Value, rounding: str, size: Dim, tie_margin: float = 0) -> Value:
    if tie_margin and rounding.startswith("round"):
        whole = b.op(Floor, positions)
        edge = 0.5 + tie_margin if rounding == "round_prefer_floor" else 0.5 - tie_margin
        rounded = b.add(whole, b.op(Ceil, b.sub(b.sub(positions, whole), edge)))
    elif rounding == "round_prefer_floor":
        rounded = b.op(Ceil, b.add(positions, -0.5))
    elif rounding == "round_prefer_ceil":
        rounded = b.op(Floor, b.add(positions, 0.5))
    else:
        rounded = b.op(Floor if rounding == "floor" else Ceil, positions)
    return b.cast(_inside(b, rounded, size), "int64")


def _aligned_indices(b: Builder, rounding: str, size: Dim, new: Dim) -> Value:
    """In integers, as many positions are whole and some runtimes divide floats inexactly."""
    steps = maximum(new - 1, 1)
    offset = {"floor": 0, "ceil": 2 * steps - 1, "round_prefer_floor": steps - 1, "round_prefer_ceil": steps}[rounding]
    return b.div(b.add(b.mul(b.iota(new, "int64"), 2 * (size - 1)), offset), 2 * steps)


def _inside(b: Builder, positions: Value, size: Dim) -> Value:
    return b.apply(Min, b.apply(Max, positions, 0), size - 1)
