"""Ops that pick or place elements by an index tensor."""

from __future__ import annotations

from dataclasses import KW_ONLY
from functools import reduce
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from mconv.errors import Mismatch
from mconv.ir import dims, intervals
from mconv.ir.dims import Dim, Shape, with_axis
from mconv.ir.dtypes import Array
from mconv.ir.graph import Graph, Value, Weight, static
from mconv.ir.intervals import Range
from mconv.ir.node import KnownRanges, Node, Type
from mconv.ir.ops.arithmetic import Max, Min
from mconv.ir.ops.elementwise import Cast, Clip, broadcast_axis
from mconv.ir.ops.logic import Equal, Less
from mconv.ir.ops.movement import Reshape
from mconv.ir.ops.reduction import AlongAxis

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

ScatterReduction: TypeAlias = Literal["none", "add", "mul", "min", "max"]

_MAX_CHECKED_INDICES = 2**16
_SCATTER_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


class Gathering(Node, abstract=True):
    """An op that picks elements of `x` by `indices`. Negative indices count from the end."""

    keeps_range = True


class Gather(Gathering):
    """The entries of one axis at `indices`. With `zero_outside`, an index outside the axis gives 0."""

    x: Weight
    indices: Value
    _: KW_ONLY
    axis: int
    zero_outside: bool = False

    moves_elements = True

    def infer(self, b: Builder) -> Type:
        size, fixed = self.x.shape[self.axis], self.indices.const
        if isinstance(size, int) and fixed and 0 < fixed.size <= _MAX_CHECKED_INDICES and not self.zero_outside:
            for index in (int(fixed.array().min()), int(fixed.array().max())):
                if not -size <= index < size:
                    raise Mismatch(f"the index {index} lies outside an axis of size {size}")
        return with_axis(self.x.shape, self.axis, *self.indices.shape), self.x.dtype

    def evaluate(self, x: Array, indices: Array) -> Array:
        if not self.zero_outside:
            return x.take(indices, self.axis)
        is_inside = (-x.shape[self.axis] <= indices) & (indices < x.shape[self.axis])
        picked = np.asarray(x.take(np.where(is_inside, indices, 0), self.axis))
        return np.where(
            is_inside.reshape(indices.shape + (1,) * (x.ndim - self.axis - 1)), picked, np.zeros_like(picked)
        )

    def evaluate_sizes(self, sizes: list[Array]) -> Array | None:
        return self.evaluate(sizes[0], self.indices.array()) if self.indices.const else None

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        if slot == 1:
            return self.axis + axis
        if axis == self.axis:
            return None
        return axis if axis < self.axis else axis + self.indices.rank - 1

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.union([ranges[self.x], intervals.ZERO]) if self.zero_outside else ranges[self.x]

    def passes_on(self, slot: int) -> bool:
        return slot == 0

    def indexed_size(self, slot: int) -> Dim | None:
        return self.x.shape[self.axis] if slot == 1 else None

    def nonempty_sizes(self) -> Shape:
        picks_some = self.indices.const is not None and self.indices.const.size > 0
        return (self.x.shape[self.axis],) if picks_some and not self.zero_outside else ()


def gather_or_zero(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    size = x.shape[axis]
    inside = b.apply(Min, b.apply(Max, indices, -size), size - 1)
    is_valid = b.reshape(b.op(Equal, inside, indices), indices.shape + (1,) * (x.rank - axis - 1))
    return b.where(is_valid, b.gather(x, inside, axis), 0)


def one_hot(b: Builder, indices: Value, depth: dims.Dim) -> Value:
    """True where a new last axis equals the index."""
    return b.op(Equal, b.unsqueeze(indices, -1), b.iota(depth, indices.dtype))


def from_the_start(b: Builder, indices: Value, size: dims.Dim) -> Value:
    """Indices with `size` added to the negative ones."""
    return b.where(b.apply(Less, indices, 0), b.add(indices, size), indices)


def _element_places(indices: Array, axis: int) -> tuple[Array, ...]:
    return with_axis(np.indices(indices.shape, sparse=True), axis, indices)


class GatherElements(Gathering):
    """For each index, the element at its own position, but for one axis along which the index says where."""

    x: Value
    indices: Value
    _: KW_ONLY
    axis: int

    def infer(self, b: Builder) -> Type:
        return self.indices.shape, self.x.dtype

    def evaluate(self, x: Array, indices: Array) -> Array:
        return x[_element_places(indices, self.axis)]

    def cropped(self, b: Builder) -> Value:
        """`x` without what lies beyond `indices` on the other axes."""
        x = self.x
        for axis, size in enumerate(self.indices.shape):
            if axis != self.axis:
                x = b.slice(x, axis, 0, size)
        return x

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return axis if slot == 1 or axis != self.axis else None

    def indexed_size(self, slot: int) -> Dim | None:
        return self.x.shape[self.axis] if slot == 1 else None


class GatherND(Gathering):
    """The slices at the coordinates along the last axis of `indices`. The first `batch_dims` axes are shared."""

    x: Value
    indices: Value
    _: KW_ONLY
    batch_dims: int = 0

    def first_kept_axis(self) -> int:
        """The first axis of `x` that is neither shared nor indexed."""
        return self.batch_dims + static(self.indices.shape[-1], "the length of an index")

    def infer(self, b: Builder) -> Type:
        return (*self.indices.shape[:-1], *self.x.shape[self.first_kept_axis() :]), self.x.dtype

    def evaluate(self, x: Array, indices: Array) -> Array:
        shared = np.indices(indices.shape[:-1], sparse=True)[: self.batch_dims]
        return x[(*shared, *np.moveaxis(indices, -1, 0))]

    def expand(self, b: Builder) -> Value:
        x, end = self.x, self.first_kept_axis()
        offsets = flat_offsets(b, self.indices, x.shape[:end], self.batch_dims)
        return b.gather(b.reshape(x, (-1, *x.shape[end:])), offsets, 0)

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        if slot == 1:
            return axis if axis < self.indices.rank - 1 else None
        if axis < self.batch_dims:
            return axis
        return broadcast_axis(self, slot, axis) if axis >= self.first_kept_axis() else None

    def indexed_size(self, slot: int) -> Dim | None:
        return _smallest_indexed(self.x.shape[self.batch_dims :], self.indices) if slot == 1 else None


def flat_offsets(b: Builder, indices: Value, sizes: Shape, batch_dims: int = 0) -> Value:
    """The coordinates along the last axis of `indices` as one index, into axes of these sizes that are merged."""
    offsets = b.full(indices.shape[:-1], 0, indices.dtype)
    for axis, size in enumerate(sizes):
        if axis < batch_dims:
            index = b.along(b.iota(size, indices.dtype), axis, offsets.rank)
        else:
            index = from_the_start(b, b.take(indices, -1, axis - batch_dims), size)
        offsets = b.add(b.mul(offsets, size), index)
    return offsets


def _smallest_indexed(sizes: Shape, indices: Value) -> Dim | None:
    count = indices.shape[-1]
    return reduce(dims.minimum, sizes[:count]) if isinstance(count, int) and count else None


class Scattering(Node, abstract=True):
    """A copy of `x` in which `updates` replace the elements at `indices`, or are combined with them."""

    x: Value
    indices: Value
    updates: Value
    _: KW_ONLY
    reduction: ScatterReduction = "none"

    def places(self, indices: Array) -> tuple[Array, ...]:
        """The numpy index of the elements that it writes."""
        raise NotImplementedError

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        result = x.copy()
        if self.reduction == "none":
            result[self.places(indices)] = updates
        else:
            _SCATTER_UFUNCS[self.reduction].at(result, self.places(indices), updates)
        return result

    def evaluate_sizes(self, sizes: list[Array]) -> Array | None:
        if self.indices.const is None or self.reduction in ("min", "max"):
            return None
        return self.evaluate(sizes[0], self.indices.array(), sizes[2])

    def result_range(self, ranges: KnownRanges) -> Range:
        if self.reduction in ("add", "mul"):
            return intervals.EVERYTHING
        return intervals.union([ranges[self.x], ranges[self.updates]])


class ScatterND(Scattering):
    """The counterpart of GatherND that writes."""

    moves_elements = True

    def places(self, indices: Array) -> tuple[Array, ...]:
        return tuple(np.moveaxis(indices, -1, 0))

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        depth, aligned = self.indices.shape[-1], broadcast_axis(self, slot, axis)
        return aligned if slot != 1 and isinstance(depth, int) and aligned >= depth else None

    def indexed_size(self, slot: int) -> Dim | None:
        return _smallest_indexed(self.x.shape, self.indices) if slot == 1 else None


class ScatterElements(Scattering, AlongAxis):
    """The counterpart of GatherElements that writes."""

    def places(self, indices: Array) -> tuple[Array, ...]:
        return _element_places(indices, self.axis)


class NonZero(Node):
    """The coordinates of the true elements, one row for each axis."""

    x: Value

    is_decision = True

    def infer(self, b: Builder) -> Type:
        if self.x.const is not None:
            return (self.x.rank, int(np.count_nonzero(self.x.array()))), "int64"
        return (self.x.rank, b.unknown_size()), "int64"

    def evaluate(self, x: Array) -> Any:
        return np.nonzero(x)

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.union(map(ranges.indices, (1, *self.x.shape)))


def compress(b: Builder, x: Value, keep: Value) -> Value:
    """The rows of `x` for which the vector `keep` is true."""
    return b.gather(x, b.take(b.op(NonZero, keep), 0, 0), 0)


def table_sizes(graph: Graph) -> dict[Value, int]:
    """For each integer input whose numbers pick rows of a constant table, how many rows it has."""
    sizes = {value: graph.table_rows[value.name] for value in graph.inputs if value.name in graph.table_rows}
    for node in graph.nodes:
        if isinstance(node, Gather) and node.axis == 0 and node.x.const is not None:
            indices, rows, is_clipped = node.indices, node.x.const.shape[0], False
            while (step := indices.produced_by(Reshape, Cast, Clip)) and step.x.dtype in ("int32", "int64"):
                indices, is_clipped = step.x, is_clipped or isinstance(step, Clip)
            if indices not in graph.inputs or indices.dtype not in ("int32", "int64"):
                continue
            # Numbers outside the table are meant if they count from its end, or are clipped for this use alone.
            counts_back = graph.input_ranges.get(indices.name, (0,))[0] < 0
            if not counts_back and not (is_clipped and sum(indices in other.inputs for other in graph.nodes) > 1):
                sizes[indices] = min(sizes.get(indices, rows), rows)
    return sizes
