"""Arithmetic on two tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.ir import dims, intervals
from mconv.ir.dims import Dim
from mconv.ir.dtypes import Array, is_float
from mconv.ir.graph import Value
from mconv.ir.intervals import Range
from mconv.ir.ops.elementwise import Binary
from mconv.ir.ops.logic import Equal, Less
from mconv.ir.ops.unary import Atan, Floor

if TYPE_CHECKING:
    from mconv.ir.builder import Builder
    from mconv.ir.node import KnownRanges

# Of a ratio by which sizes up to 2^16 are scaled in float32, without a rounding error that reaches the next integer.
_MAX_NUMERATOR, _MAX_DENOMINATOR = 128, 4096


def _have_few_binary_places(items: Iterable[Any]) -> bool:
    return all(dims.is_whole(item * 256) for item in items)


def _is_exact_sum(items: list[Any]) -> bool:
    """A quotient such as W/3 is exact wherever it is whole or a half, so one exact number may be added to it."""
    rounded = [item for item in items if not _have_few_binary_places([item])]
    return not rounded or (len(rounded) == 1 and isinstance(rounded[0], dims.Sym))


def simple_ratio(factor: float | Fraction, may_exceed: bool = False) -> Fraction | None:
    """The ratio, such as 1/300, for which a float32 factor stands: its whole products with sizes come out exactly.

    With `may_exceed`, they may also come out a little higher, which rounding down undoes.
    """
    exact = Fraction(factor)
    ratio = exact.limit_denominator(_MAX_DENOMINATOR)
    if _have_few_binary_places([exact]):
        return exact
    if not 0 < ratio.numerator <= _MAX_NUMERATOR:
        return None
    error = (exact / ratio - 1) * 2**25  # in units of the least that float32 rounds away
    return ratio if -1 < error < (2 if may_exceed else 1) else None


class Add(Binary):
    """left + right."""

    is_commutative = True
    evaluate = np.add

    def evaluate_size(self, left: Dim, right: Dim) -> Dim:
        return left + right

    def is_exact_in_float(self, items: list[Any]) -> bool:
        # Exporters add a tiny number before a floor, which is harmless.
        return _is_exact_sum([item for item in items if not (isinstance(item, Fraction) and 0 < item < 1e-3)])

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.add(ranges[self.left], ranges[self.right])


class Sub(Binary):
    """left - right."""

    evaluate = np.subtract

    def evaluate_size(self, left: Dim, right: Dim) -> Dim:
        return left - right

    def is_exact_in_float(self, items: list[Any]) -> bool:
        return _is_exact_sum(items)

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.add(ranges[self.left], intervals.negate(ranges[self.right]))


class Mul(Binary):
    """left * right."""

    is_commutative = True
    evaluate = np.multiply

    def evaluate_size(self, left: Any, right: Any) -> Any:
        if not is_float(self.x.dtype) or _have_few_binary_places([left, right]):
            return left * right
        size, factor = (left, right) if isinstance(left, dims.Sym) else (right, left)
        if self.x.dtype != "float32" or isinstance(factor, dims.Sym) or not dims.is_whole(size):
            return None
        ratio = simple_ratio(factor)
        return size * ratio if ratio and isinstance(size, dims.Sym) else None

    def is_exact_in_float(self, items: list[Any]) -> bool:
        return True

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.multiply(ranges[self.left], ranges[self.right])


class Division(Binary, abstract=True):
    """A quotient or a remainder."""

    needs_signs = True

    def quotient_range(self, ranges: KnownRanges) -> Range:
        return intervals.divide(ranges[self.left], ranges[self.right], is_float(self.y.dtype))


class Div(Division):
    """left / right, which for integers rounds towards 0."""

    def evaluate(self, left: Array, right: Array) -> Array:
        return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right

    def evaluate_size(self, left: Any, right: Any) -> Any:
        if not is_float(self.x.dtype):
            return dims.divide_towards_zero(left, right)
        if isinstance(right, dims.Sym) or right <= 0:
            return None
        # A quotient of exact numbers is never rounded across an integer.
        is_exact = isinstance(left, dims.Sym) and _have_few_binary_places([left]) and dims.is_whole(right)
        return left * (1 / Fraction(right)) if is_exact or math.frexp(right)[0] == 0.5 else None

    def is_exact_in_float(self, items: list[Any]) -> bool:
        return True

    def result_range(self, ranges: KnownRanges) -> Range:
        quotient = self.quotient_range(ranges)
        return quotient if is_float(self.y.dtype) else intervals.rounded(quotient)


class FloorDiv(Division):
    """left / right, rounded down."""

    evaluate = np.floor_divide

    def evaluate_size(self, left: Dim, right: Dim) -> Dim | None:
        return left // right if right != 0 else None

    def expand(self, b: Builder) -> Value:
        if is_float(self.left.dtype):
            return b.op(Floor, b.div(self.left, self.right))
        return b.div(b.sub(self.left, b.op(Mod, self.left, self.right)), self.right)

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.rounded(self.quotient_range(ranges))


class Mod(Division):
    """The remainder with the sign of the divisor."""

    evaluate = np.mod

    def evaluate_size(self, left: Dim, right: Dim) -> Dim | None:
        return left % right if right != 0 else None

    def expand(self, b: Builder) -> Value:
        return b.sub(self.left, b.mul(b.op(FloorDiv, self.left, self.right), self.right))

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.union([ranges[self.right], intervals.ZERO])


class FMod(Division):
    """The remainder with the sign of the dividend."""

    evaluate = np.fmod

    def finite_divisor(self, b: Builder) -> Value:
        """For a runtime that subtracts quotient times divisor, which for 0 times infinity is NaN."""
        limit = float(np.finfo("float32").max)
        return b.clip(self.right, -limit, limit) if is_float(self.x.dtype) and self.right.const is None else self.right

    def evaluate_size(self, left: Dim, right: Dim) -> Dim | None:
        quotient = dims.divide_towards_zero(left, right)
        return None if quotient is None else left - quotient * right

    def result_range(self, ranges: KnownRanges) -> Range:
        limit = ranges[self.right].magnitude
        return intervals.union([ranges[self.left], intervals.ZERO]).within(Range(-limit, limit))


class Pow(Binary):
    """left to the power of right."""

    def evaluate(self, left: Array, right: Array) -> Array:
        return np.power(left.astype(float), right)

    def evaluate_size(self, left: Dim, right: Dim) -> Dim | None:
        return dims.product([left] * right) if isinstance(right, int) and 0 <= right <= 3 else None

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.power(ranges[self.left], ranges[self.right])


class Max(Binary):
    """The greater of two numbers."""

    is_commutative = True
    evaluate = np.maximum
    evaluate_size = staticmethod(dims.maximum)

    def result_range(self, ranges: KnownRanges) -> Range:
        left, right = ranges[self.left], ranges[self.right]
        return Range(max(left.low, right.low), max(left.high, right.high))


class Min(Binary):
    """The smaller of two numbers."""

    is_commutative = True
    evaluate = np.minimum
    evaluate_size = staticmethod(dims.minimum)

    def result_range(self, ranges: KnownRanges) -> Range:
        left, right = ranges[self.left], ranges[self.right]
        return Range(min(left.low, right.low), min(left.high, right.high))


class Atan2(Binary):
    """The angle of the point whose y is left and whose x is right."""

    evaluate = np.arctan2

    def expand(self, b: Builder) -> Value:
        y, x = self.inputs
        angle = b.where(b.apply(Equal, y, 0), 0, b.op(Atan, b.div(y, x)))
        half_turn = b.where(b.apply(Less, y, 0), -math.pi, math.pi)
        return b.where(b.apply(Less, x, 0), b.add(angle, half_turn), angle)
