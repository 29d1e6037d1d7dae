"""Ops that combine or rank the elements along axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import dims, intervals
from mconv.ir.dims import Dim, with_axis
from mconv.ir.dtypes import Array, is_float
from mconv.ir.graph import Value, static
from mconv.ir.intervals import Range
from mconv.ir.node import KnownRanges, Node, Type
from mconv.ir.ops.logic import GreaterOrEqual
from mconv.ir.ops.unary import Exp, Log

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Reduction(Node, abstract=True):
    """An op that combines all elements along `axes`, which are sorted. With `keepdims` they stay, with size 1."""

    x: Value
    _: KW_ONLY
    axes: tuple[int, ...]
    keepdims: bool = True

    # The function that combines two symbolic sizes.
    combine_sizes: ClassVar[Any] = None

    def infer(self, b: Builder) -> Type:
        if self.keepdims:
            return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.x.shape)), self.x.dtype
        return tuple(size for axis, size in enumerate(self.x.shape) if axis not in self.axes), self.x.dtype

    def evaluate_sizes(self, sizes: list[Array]) -> Any:
        if self.combine_sizes is None or self.x.rank != 1:
            return None
        if is_float(self.x.dtype) and not all(map(dims.is_whole, sizes[0].tolist())):
            return None
        return np.frompyfunc(self.combine_sizes, 2, 1).reduce(sizes[0])

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        if axis in self.axes:
            return None
        return axis if self.keepdims else axis - sum(other < axis for other in self.axes)

    def transposed_attributes(self, perm: Sequence[int]) -> dict[str, Any] | None:
        return {"axes": tuple(sorted(map(perm.index, self.axes)))} if self.keepdims else None

    def count_range(self, ranges: KnownRanges) -> Range:
        """How many elements go into each of the result."""
        return ranges.count(self.x.shape[axis] for axis in self.axes)


class ReduceSum(Reduction):
    """The sum."""

    combine_sizes = operator.add

    def evaluate(self, x: Array) -> Any:
        return np.sum(x, self.axes, keepdims=self.keepdims)

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.multiply(ranges[self.x], self.count_range(ranges))


class ReduceProd(Reduction):
    """The product."""

    combine_sizes = operator.mul

    def evaluate(self, x: Array) -> Any:
        return np.prod(x, self.axes, keepdims=self.keepdims)

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.power(ranges[self.x], self.count_range(ranges))


class ReduceMax(Reduction):
    """The greatest element."""

    keeps_range = keeps_quantization_range = needs_elements = True
    combine_sizes = staticmethod(dims.maximum)

    def evaluate(self, x: Array) -> Any:
        return np.max(x, self.axes, keepdims=self.keepdims)


class ReduceMin(Reduction):
    """The smallest element."""

    keeps_range = needs_elements = True
    combine_sizes = staticmethod(dims.minimum)

    def evaluate(self, x: Array) -> Any:
        return np.min(x, self.axes, keepdims=self.keepdims)


class ReduceMean(Reduction):
    """The mean."""

    keeps_range = keeps_quantization_range = needs_elements = True

    def evaluate(self, x: Array) -> Any:
        return np.mean(x, self.axes, keepdims=self.keepdims)


class ReduceL1(Reduction):
    """The sum of the absolute values."""

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.multiply(intervals.absolute(ranges[self.x]), self.count_range(ranges))


class ReduceL2(Reduction):
    """The square root of the sum of squares."""

    bounds = intervals.NOT_NEGATIVE


class ReduceSumSquare(Reduction):
    """The sum of squares."""

    def result_range(self, ranges: KnownRanges) -> Range:
        magnitude = intervals.absolute(ranges[self.x])
        return intervals.multiply(intervals.multiply(magnitude, magnitude), self.count_range(ranges))


class ReduceLogSum(Reduction):
    """The logarithm of the sum."""


class ReduceLogSumExp(Reduction):
    """The logarithm of the sum of exponentials."""

    needs_elements = True

    def expand(self, b: Builder) -> Value:
        peak = b.reduce(ReduceMax, self.x, self.axes)
        rest = b.op(Log, b.reduce(ReduceSum, b.op(Exp, b.sub(self.x, peak)), self.axes))
        return b.reshape(b.add(peak, rest), self.y.shape)


class AlongAxis(Node, abstract=True):
    """An op that works along one axis, and treats the entries of all other axes alike."""

    _: KW_ONLY
    axis: int

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return axis if axis != self.axis else None

    def transposed_attributes(self, perm: Sequence[int]) -> dict[str, Any] | None:
        return {"axis": perm.index(self.axis)}


class Softmax(AlongAxis):
    """exp(x), divided by its sum along the axis."""

    x: Value

    bounds = Range(0, 1)


class LogSoftmax(AlongAxis):
    """The logarithm of Softmax."""

    x: Value

    def expand(self, b: Builder) -> Value:
        return b.sub(self.x, b.reduce(ReduceLogSumExp, self.x, [self.axis]))


class CumSum(AlongAxis):
    """The inclusive cumulative sum."""

    x: Value

    def evaluate(self, x: Array) -> Array:
        return np.cumsum(x, self.axis)

    def result_range(self, ranges: KnownRanges) -> Range:
        longest = ranges.count([self.x.shape[self.axis]]).high
        return intervals.multiply(ranges[self.x], Range(1, max(longest, 1)))


class Ranking(AlongAxis, abstract=True):
    """A search for the extreme elements along an axis. Its last result holds their indices."""

    x: Value

    is_decision = needs_elements = True

    def result_range(self, ranges: KnownRanges) -> Range:
        return ranges.indices(self.x.shape[self.axis])


class ArgMax(Ranking):
    """The index of the first greatest element. The axis stays, with size 1."""

    def infer(self, b: Builder) -> Type:
        return with_axis(self.x.shape, self.axis, 1), "int64"

    def evaluate(self, x: Array) -> Any:
        return np.argmax(x, self.axis, keepdims=True)

    def expand(self, b: Builder) -> Value:
        size = self.x.shape[self.axis]
        is_peak = b.cast(b.op(GreaterOrEqual, self.x, b.reduce(ReduceMax, self.x, [self.axis])), "int64")
        from_end = b.along(b.sub(size, b.iota(size, "int64")), self.axis, self.x.rank)
        first = b.reduce(ReduceMax, b.mul(is_peak, from_end), [self.axis])
        # ncnn's maximum is finite, so a row of -inf has no peak.
        return b.mul(b.sub(size, first), b.clip(first, 0, 1))


class TopK(Ranking):
    """The k greatest or smallest elements and their indices, best first. Among equals the lower index comes first."""

    _: KW_ONLY
    k: Dim
    largest: bool = True

    def infer(self, b: Builder) -> list[Type]:
        shape = with_axis(self.x.shape, self.axis, self.k)
        return [(shape, self.x.dtype), (shape, "int64")]

    def evaluate(self, x: Array) -> list[Array]:
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # unlike x, they can always be negated
        order = np.argsort(-ranks if self.largest else ranks, self.axis, kind="stable")
        indices = order.take(np.arange(static(self.k, "a constant")), self.axis)
        return [np.take_along_axis(x, indices, self.axis), indices]

    def result_ranges(self, ranges: KnownRanges) -> list[Range]:
        return [ranges[self.x], self.result_range(ranges)]


def top_k(b: Builder, x: Value, k: Dim, axis: int, largest: bool) -> list[Value]:
    """A TopK, unless there is nothing to sort, as where the sequences of a batch of 1 are packed."""
    if x.shape[axis] == k == 1:
        return [x, b.full(x.shape, 0, "int64")]
    if dims.at_most(x.shape[axis] + 1, k):
        raise Unsupported(f"it picks {k} of only {x.shape[axis]} elements")
    return b.node(TopK, x, k=k, axis=axis, largest=largest)
