"""Recognises `x[a:b, c:d:e] = updates`, which exporters write as a scatter with an index for each element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, Shape, with_axis
from mconv.ir.dtypes import Array, is_float
from mconv.ir.folding import sizes_of
from mconv.ir.graph import Value
from mconv.ir.node import Node

_MAX_JOINED = 256  # parts of a Concat that are looked through

COMBINING_OPS: dict[str, type[Node]] = {"add": ops.Add, "mul": ops.Mul, "min": ops.Min, "max": ops.Max}


class Span(NamedTuple):
    """`length` evenly spaced positions of an axis."""

    start: Dim
    length: Dim
    step: int = 1


class Coordinate(NamedTuple):
    """The positions that are written on one axis. They vary along `grid_axis` of the indices, or not at all."""

    grid_axis: int | None
    positions: Span | Value


class Assignment(NamedTuple):
    """A scatter whose places are all combinations of some positions on each of the first axes of `shape`.

    `shape` is a view of its data, and `grid` one of its indices.
    """

    node: ops.Scattering
    shape: Shape
    grid: Shape
    coordinates: Sequence[Coordinate]

    def listed_positions(self) -> dict[int, Value]:
        """The positions that are not evenly spaced, by axis."""
        return {axis: found for axis, (_, found) in enumerate(self.coordinates) if isinstance(found, Value)}

    def build(self, b: Builder, combine: Callable[[Value, Value], Value]) -> Value:
        """The result. `combine` gets what the slice holds and the updates, with an axis of listed positions whole."""
        rest = self.shape[len(self.coordinates) :]
        grid_axes = [axis for axis, _ in self.coordinates if axis is not None]
        order = grid_axes + [axis for axis in range(len(self.grid) + len(rest)) if axis not in grid_axes]
        lengths = [1 if axis is None else self.grid[axis] for axis, _ in self.coordinates]
        updates = b.reshape(b.transpose(b.reshape(self.node.updates, (*self.grid, *rest)), order), (*lengths, *rest))
        spans = {axis: found for axis, (_, found) in enumerate(self.coordinates) if isinstance(found, Span)}
        return b.reshape(assign(b, b.reshape(self.node.x, self.shape), spans, updates, combine), self.node.y.shape)


def assign(
    b: Builder,
    x: Value,
    spans: dict[int, Span],
    updates: Value,
    combine: Callable[[Value, Value], Value] = lambda old, new: new,
) -> Value:
    """`x` with the slice that has these spans, by axis, replaced. It is built from crops and concatenations."""
    if not spans:
        return combine(x, updates)
    (axis, (start, length, step)), *others = spans.items()
    if step < 0:
        updates, start, step = b.flip(updates, axis), start + (length - 1) * step, -step
    # The positions are one column of a window that has `step` of them.
    size, column = x.shape[axis], start % step if isinstance(start, int) else 0
    before, after = _margin(start - column, 1), _margin(size - (start - column + length * step), step)
    x = b.pad(x, with_axis(((0, 0),) * x.rank, axis, (before, after)))
    low = before + start - column
    high = low + length * step
    window = b.concat(cut(b, x, axis, low, high), axis)
    if step == 1:
        window = assign(b, window, dict(others), updates, combine)
    else:
        columns = b.reshape(window, with_axis(x.shape, axis, length, step))
        inner = assign(b, b.take(columns, axis + 1, column), dict(others), updates, combine)
        left, right = b.slice(columns, axis + 1, 0, column), b.slice(columns, axis + 1, column + 1, step)
        window = b.reshape(b.concat([left, b.unsqueeze(inner, axis + 1), right], axis + 1), window.shape)
    joined = b.concat([*cut(b, x, axis, 0, low), window, *cut(b, x, axis, high, x.shape[axis])], axis)
    return b.slice(joined, axis, before, before + size)


def _margin(room: Dim, step: int) -> int:
    """The pad on one side of a window. It lets the window fit, and leaves no rest that is empty at some sizes only."""
    if isinstance(room, int):
        return max(-room, 0)
    return 0 if dims.at_most(1, room) else step


def cut(b: Builder, x: Value, axis: int, start: Dim, stop: Dim) -> list[Value]:
    """A range of an axis in pieces, which come from the parts of `x` if that was joined there."""
    return [b.slice(part, axis, low, high) for part, low, high in sources_of_range(x, axis, start, stop)]


def sources_of_range(x: Value, axis: int, start: Dim, stop: Dim) -> list[tuple[Value, Dim, Dim]]:
    """The tensors that a range of an axis comes from, each with its own range."""
    joined, whole = x.produced_by(ops.Concat), [(x, start, stop)]
    if not joined or joined.axis != axis or x.const is not None or len(joined.parts) > _MAX_JOINED:
        return whole
    found: list[tuple[Value, Dim, Dim]] = []
    end: Dim = 0
    for part in joined.parts:
        begin, end = end, end + part.shape[axis]
        if dims.at_most(end, start) or dims.at_most(stop, begin):
            continue
        low, high = dims.maximum(start, begin), dims.minimum(stop, end)
        if low not in (start, begin) or high not in (stop, end) or not dims.at_most(low, high):
            return whole
        found.append((part, low - begin, high - begin))
    # The parts may name the sizes of the other axes differently.
    is_alike = all(with_axis(part.shape, axis) == with_axis(x.shape, axis) for part, _, _ in found)
    return found if found and is_alike else whole


def find_assignment(b: Builder, node: ops.Scattering) -> Assignment | None:
    """What a scatter assigns to, if each of its coordinates varies by itself. It adds no node."""
    if 0 in node.updates.shape:
        return None
    found = _from_numbered_elements(node)
    if found is None:
        found = _from_constants(b, node) if node.indices.const is not None else _from_formulas(b, node)
    if found is None:
        return None
    grid_axes = sorted(axis for axis, _ in found.coordinates if axis is not None and found.grid[axis] != 1)
    return found if grid_axes == _long_axes(found.grid) else None


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _from_numbered_elements(node: ops.Scattering) -> Assignment | None:
    """OpenVINO flattens the data, and slices a tensor that numbers its elements."""
    if node.x.rank != 1:
        return None
    indices, spans = node.indices.unchanged_before(ops.Reshape), {}
    grid = indices.shape
    while (part := indices.produced_by(ops.Slice)) and part.axis not in spans:
        spans[part.axis] = Span(part.start, part.y.shape[part.axis], part.step)
        indices = part.x
    numbers = indices.unchanged_before(ops.Reshape).produced_by(ops.Iota)
    if not numbers or numbers.count != node.x.shape[0]:
        return None
    coordinates = [Coordinate(axis, spans.get(axis, Span(0, size))) for axis, size in enumerate(indices.shape)]
    return Assignment(node, indices.shape, grid, coordinates)


def _keeps_integers(node: Node) -> bool:
    return {node.x.dtype, node.y.dtype} <= {"int32", "int64"}


def constant_columns(node: ops.Scattering) -> list[Array] | None:
    """For each axis that a scatter indexes, all its constant coordinates. None if one lies outside a fixed size."""
    places = node.places(node.indices.array().astype("int64"))
    columns = [column.ravel() for column in np.broadcast_arrays(*places)]
    for axis, (column, size) in enumerate(zip(columns, node.x.shape)):
        if isinstance(size, int):
            if column.min() < -size or column.max() >= size:
                return None
            columns[axis] = column % size
    return columns


def _from_constants(b: Builder, node: ops.Scattering) -> Assignment | None:
    columns = constant_columns(node)
    if not columns:
        return None
    found = _from_columns(b, node, node.x.shape, columns)
    sizes = [size for size in node.x.shape[: len(columns)] if isinstance(size, int)]
    if (found and not found.listed_positions()) or len(sizes) < len(columns):
        return found
    # The data may have been flattened. Then the distances between the places tell its axes.
    offsets = np.ravel_multi_index(columns, sizes)
    shape = _shape_for_offsets(offsets, math.prod(sizes))
    view = shape and _from_columns(
        b, node, (*shape, *node.x.shape[len(columns) :]), list(np.unravel_index(offsets, shape))
    )
    return view if view and not view.listed_positions() else found


def _shape_for_offsets(offsets: Array, size: int) -> tuple[int, ...] | None:
    """A shape of `size` elements in which these offsets may be a slice."""
    steps = []
    while offsets.size > 1:
        differences = np.diff(offsets)
        steps.append(abs(int(differences[0])))
        breaks = np.flatnonzero(differences != differences[0])
        offsets = offsets[:: breaks[0] + 1 if breaks.size else offsets.size]
    strides = [size]
    for step in [*sorted(steps, reverse=True), 1]:
        strides.append(math.gcd(strides[-1], step))
    return tuple(outer // inner for outer, inner in pairwise(strides) if outer != inner) or None


def _from_columns(b: Builder, node: ops.Scattering, shape: Shape, columns: Sequence[Array]) -> Assignment | None:
    # A coordinate first changes after as many places as those that change faster have combinations.
    periods = [int(np.argmax(column != column[0])) for column in columns]
    strides = [columns[0].size, *sorted(filter(None, periods), reverse=True)]
    if strides[-1] != 1 or any(outer % inner or outer == inner for outer, inner in pairwise(strides)):
        return None
    grid = tuple(outer // inner for outer, inner in pairwise(strides))
    coordinates = []
    for column, period, size in zip(columns, periods, shape):
        axis = strides.index(period) - 1 if period else None
        vector = column[:1]
        if axis is not None:
            lines = column.reshape(-1, grid[axis], period)
            vector = lines[0, :, 0]
            if (lines != vector[:, None]).any():
                return None
        coordinates.append(_coordinate(axis, b.const(vector), size))
    return Assignment(node, shape, grid, coordinates)


def _from_formulas(b: Builder, node: ops.Scattering) -> Assignment | None:
    """Indices that the graph computes, from ranges of dynamic sizes or from the data."""
    shape, indices = node.x.shape, node.indices
    if isinstance(node, ops.ScatterElements):
        line = varying_line(b, indices)
        if line is None:
            return None
        whole = [Coordinate(axis, Span(0, size)) for axis, size in enumerate(indices.shape)]
        return Assignment(node, shape, indices.shape, with_axis(whole, node.axis, _coordinate(*line, shape[node.axis])))
    indices = indices.unchanged_before()
    joined = indices.produced_by(ops.Concat)
    parts = joined.parts if joined and joined.axis == indices.rank - 1 else [indices]
    lines = [line for part in parts if part.shape[-1] == 1 and (line := varying_line(b, part))]
    if len(lines) < len(parts):
        return None
    return Assignment(node, shape, indices.shape[:-1], [_coordinate(*line, size) for line, size in zip(lines, shape)])


def varying_line(b: Builder, indices: Value) -> tuple[int | None, Value] | None:
    """For indices that vary along one axis at most, that axis and a tensor with just one line of them."""
    long_axes = _long_axes(indices.shape)
    if indices.const is not None and indices.const.size:
        array = indices.array()
        axes = [axis for axis in long_axes if (array != array.take([0], axis)).any()]
        numbers = array[tuple(slice(None) if axis in axes else 0 for axis in range(array.ndim))]
        return (next(iter(axes), None), b.const(numbers)) if len(axes) <= 1 else None
    step = indices.produced_by(ops.Reshape, ops.Cast, ops.Expand, ops.Tile)
    if step and _keeps_integers(step) and (inner := varying_line(b, step.x)):
        axis, line = inner
        if axis is None:
            return inner
        if isinstance(step, ops.Reshape):
            before = _long_axes(step.x.shape)
            if [step.x.shape[each] for each in before] == [indices.shape[each] for each in long_axes]:
                return long_axes[before.index(axis)], line
        elif step.x.shape[axis] == indices.shape[axis]:
            return inner
    return (next(iter(long_axes), None), indices) if len(long_axes) <= 1 else None


def _coordinate(grid_axis: int | None, positions: Value, size: Dim) -> Coordinate:
    return Coordinate(grid_axis, span_of(positions, size) or positions)


def span_of(positions: Value, size: Dim) -> Span | None:
    """Positions on an axis of this size as a span, if they are known to be one."""
    length, found = dims.product(positions.shape), _progression(positions)
    if found is None or (found[1] == 0 and length != 1):
        return None
    start, step = found[0], 1 if length == 1 else found[1]
    low, high = (start, start + (length - 1) * step)[:: 1 if step > 0 else -1]
    if dims.at_most(high, -1) and not dims.may_be_zero(length):
        start, low, high = start + size, low + size, high + size
    elif not dims.at_most(0, low):
        return None
    return None if dims.at_most(low, -1) or dims.at_most(size, high) else Span(start, length, step)


def _progression(value: Value) -> tuple[Dim, int] | None:
    """The first of some integers, and the step between them if that is always the same."""
    if is_float(value.dtype):
        return None
    if value.const is not None:
        numbers = value.array().ravel().astype("int64")
        steps = np.unique(np.diff(numbers)).tolist() or [0]
        return (int(numbers[0]), steps[0]) if numbers.size and len(steps) == 1 else None
    if value.sizes is not None and value.sizes.size == 1:
        return value.sizes.item(), 0
    node = value.producer
    if isinstance(node, ops.Iota):
        return 0, 1
    if isinstance(node, ops.Reshape | ops.Cast) and _keeps_integers(node):
        return _progression(node.x)
    if isinstance(node, ops.Slice) and _long_axes(node.x.shape) == [node.axis] and (inner := _progression(node.x)):
        return inner[0] + node.start * inner[1], inner[1] * node.step
    if isinstance(node, ops.Add | ops.Mul):
        for vector, other in (node.inputs, node.inputs[::-1]):
            number = sizes_of(other)
            if number is None or number.size != 1 or not (inner := _progression(vector)):
                continue
            if isinstance(node, ops.Add):
                return inner[0] + number.item(), inner[1]
            if isinstance(number.item(), int):
                return inner[0] * number.item(), inner[1] * number.item()
    return None
