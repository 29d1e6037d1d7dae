"""The families of ops that treat each element alone, and the ops that convert, clamp and choose."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import dims, intervals
from mconv.ir.dtypes import Array, bits, is_float, numpy_type
from mconv.ir.graph import Value
from mconv.ir.intervals import Range
from mconv.ir.node import KnownRanges, Node, Type
from mconv.ir.tensors import Mapped, Tensor

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

_NO_BOUND = 2**31 - 1  # exporters write the largest number of a type for it


class Elementwise(Node, abstract=True):
    """An op that computes each element from the same element of its inputs, with numpy's broadcasting."""

    # A method that is like `evaluate` for one symbolic size per input. It may return None.
    evaluate_size: ClassVar[Any] = None

    def is_exact_in_float(self, items: list[Any]) -> bool:
        """Whether float rounding cannot change the floor of the result, so that exact algebra may stand in."""
        return all(map(dims.is_whole, items))

    def evaluate_sizes(self, sizes: list[Array]) -> Any:
        if self.evaluate_size is None:
            return None
        columns = zip(*(array.ravel().tolist() for array in np.broadcast_arrays(*sizes)))
        if is_float(self.x.dtype) and not all(self.is_exact_in_float(list(items)) for items in columns):
            return None
        return np.frompyfunc(self.evaluate_size, len(sizes), 1)(*sizes)

    def lazy_result(self, tensors: list[Any], index: int, shape: tuple[int, ...]) -> Tensor:
        return Mapped(shape, self.y.dtype, tensors, self.evaluate)

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return broadcast_axis(self, slot, axis)

    def transposed_attributes(self, perm: Sequence[int]) -> dict[str, Any] | None:
        return {}


class Unary(Elementwise, abstract=True):
    """An element-wise op whose result has the type of its one input."""

    x: Value


class Binary(Elementwise, abstract=True):
    """An element-wise op on two inputs of one type."""

    left: Value
    right: Value

    def infer(self, b: Builder) -> Type:
        return broadcast_type(b, self.left, self.right)


def broadcast_type(b: Builder, left: Value, right: Value) -> Type:
    if left.dtype != right.dtype:
        raise Unsupported(f"its inputs differ in type: {left.dtype} and {right.dtype}")
    return b.broadcast_shape(left.shape, right.shape), left.dtype


def broadcast_axis(node: Node, slot: int, axis: int) -> int:
    """The axis of the result that an axis of an input lines up with, counting from the last."""
    return axis + node.y.rank - node.inputs[slot].rank


class Cast(Elementwise):
    """A conversion to the element type `to`."""

    x: Value
    _: KW_ONLY
    to: str

    folds_to_view = needs_signs = True

    def infer(self, b: Builder) -> Type:
        return self.x.shape, self.to

    def evaluate(self, x: Array) -> Array:
        return x

    def lazy_result(self, tensors: list[Any], index: int, shape: tuple[int, ...]) -> Tensor:
        return tensors[0].astype(self.to)

    def evaluate_size(self, size: Any) -> Any:
        if self.to == "bool":
            return 1 - dims.is_equal(size, 0) if dims.is_whole(size) else None
        if self.to in ("float32", "float64") or (self.to in ("int32", "int64") and dims.is_whole(size)):
            return size
        return dims.truncate(size) if self.to in ("int32", "int64") else None

    def is_exact_in_float(self, items: list[Any]) -> bool:
        return True

    def result_range(self, ranges: KnownRanges) -> Range:
        return ranges[self.x] if is_float(self.to) else intervals.rounded(ranges[self.x])

    def passes_on(self, slot: int) -> bool:
        return self.to != "bool"

    def is_lossless_cast(self) -> bool:
        """Indices and sizes are taken to fit int32."""
        if {self.x.dtype, self.to} <= {"int32", "int64"}:
            return True
        return bits(self.x.dtype) < bits(self.to) and np.can_cast(numpy_type(self.x.dtype), numpy_type(self.to))


class Clip(Unary):
    """x, clamped between `low` and `high`."""

    _: KW_ONLY
    low: float = -math.inf
    high: float = math.inf

    def infer(self, b: Builder) -> Type:
        self.low = min(self.low, self.high)  # of crossed bounds `high` wins, which some runtimes refuse
        return self.x.shape, self.x.dtype

    def evaluate(self, x: Array) -> Array:
        return np.clip(x, self.low, self.high)

    def evaluate_size(self, x: Any) -> Any:
        for bound, pick in ((self.low, dims.maximum), (self.high, dims.minimum)):
            if abs(bound) < _NO_BOUND:
                if bound != int(bound):
                    return None
                x = pick(x, int(bound))
        return x

    def result_range(self, ranges: KnownRanges) -> Range:
        return ranges[self.x].within(Range(self.low, self.high))

    def passes_on(self, slot: int) -> bool:
        return True


class Where(Elementwise):
    """A choice between two tensors, element by element."""

    condition: Value
    if_true: Value
    if_false: Value

    def infer(self, b: Builder) -> Type:
        return b.broadcast_shape(*(value.shape for value in self.inputs)), self.if_true.dtype

    def evaluate(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return np.where(condition, if_true, if_false)

    def evaluate_size(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return condition * if_true + (1 - condition) * if_false

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.union([ranges[self.if_true], ranges[self.if_false]])

    def passes_on(self, slot: int) -> bool:
        return slot > 0
