"""Mathematical functions of one number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.ir import dims, intervals
from mconv.ir.dims import Dim
from mconv.ir.graph import Value
from mconv.ir.intervals import Range
from mconv.ir.ops.elementwise import Unary
from mconv.ir.ops.logic import Less

if TYPE_CHECKING:
    from mconv.ir.builder import Builder
    from mconv.ir.node import KnownRanges


class Abs(Unary):
    """The absolute value."""

    evaluate = np.abs

    def evaluate_size(self, x: Dim) -> Dim:
        return dims.maximum(x, -x)

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.absolute(ranges[self.x])


class Neg(Unary):
    """-x."""

    evaluate = np.negative

    def evaluate_size(self, x: Dim) -> Dim:
        return -x

    def is_exact_in_float(self, items: list[Any]) -> bool:
        return True

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.negate(ranges[self.x])


class Sign(Unary):
    """The sign: -1, 0 or 1."""

    evaluate = np.sign
    bounds = Range(-1, 1)

    def evaluate_size(self, x: Dim) -> Dim | None:
        return dims.maximum(dims.minimum(x, 1), -1) if dims.is_whole(x) else None


class Rounding(Unary, abstract=True):
    """A rounding to whole numbers, which keeps the element type."""

    def is_exact_in_float(self, items: list[Any]) -> bool:
        return True

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.rounded(ranges[self.x])


class Floor(Rounding):
    """Rounding down."""

    evaluate = np.floor
    evaluate_size = staticmethod(math.floor)


class Ceil(Rounding):
    """Rounding up."""

    evaluate = np.ceil

    def evaluate_size(self, x: Any) -> Dim:
        return -math.floor(-x)


class Round(Rounding):
    """Rounding to the nearest, with ties to even."""

    evaluate = np.rint

    def evaluate_size(self, x: Any) -> Dim | None:
        if not dims.is_whole(x * 256):  # a quotient close to a half may have been rounded to it
            return None
        half = Fraction(1, 2)  # it steps up at 1.5, 3.5 and so on, but only after 0.5, 2.5 and so on
        return math.floor((x + half) * half) - math.floor((half - x) * half)


class Trunc(Rounding):
    """Rounding towards 0."""

    evaluate = np.trunc
    evaluate_size = staticmethod(dims.truncate)
    needs_signs = True

    def expand(self, b: Builder) -> Value:
        return b.mul(b.op(Sign, self.x), b.op(Floor, b.op(Abs, self.x)))


def round_half_away(b: Builder, x: Value) -> Value:
    return b.mul(b.op(Sign, x), b.op(Floor, b.add(b.op(Abs, x), 0.5)))


class Sqrt(Unary):
    """The square root."""

    evaluate = np.sqrt
    bounds = intervals.NOT_NEGATIVE


class Reciprocal(Unary):
    """1 / x."""

    evaluate = np.reciprocal


class Exp(Unary):
    """The exponential function."""

    evaluate = np.exp
    bounds = intervals.NOT_NEGATIVE


class Log(Unary):
    """The natural logarithm."""

    evaluate = np.log


class Expm1(Unary):
    """exp(x) - 1, with all its digits near 0."""

    evaluate = np.expm1

    def expand(self, b: Builder) -> Value:
        series = _series(b, self.x, (1 / 24, 1 / 6, 0.5, 1))
        return b.where(b.apply(Less, b.op(Abs, self.x), 0.05), series, b.sub(b.op(Exp, self.x), 1))


class Log1p(Unary):
    """log(1 + x), with all its digits near 0."""

    evaluate = np.log1p

    def expand(self, b: Builder) -> Value:
        series = _series(b, self.x, (-1 / 4, 1 / 3, -0.5, 1))
        return b.where(b.apply(Less, b.op(Abs, self.x), 0.02), series, b.op(Log, b.add(self.x, 1)))


def _series(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """A polynomial without a constant term, by Horner's rule. The highest power comes first."""
    total = b.mul(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = b.mul(x, b.add(total, coefficient))
    return total


class Sin(Unary):
    """The sine."""

    evaluate = np.sin
    bounds = Range(-1, 1)


class Cos(Unary):
    """The cosine."""

    evaluate = np.cos
    bounds = Range(-1, 1)


class Tan(Unary):
    """The tangent."""

    evaluate = np.tan


class Asin(Unary):
    """The inverse sine."""

    evaluate = np.arcsin


class Acos(Unary):
    """The inverse cosine."""

    evaluate = np.arccos


class Atan(Unary):
    """The inverse tangent."""

    evaluate = np.arctan


class Sinh(Unary):
    """The hyperbolic sine."""

    evaluate = np.sinh


class Cosh(Unary):
    """The hyperbolic cosine."""

    evaluate = np.cosh


class Tanh(Unary):
    """The hyperbolic tangent."""

    evaluate = np.tanh
    bounds = Range(-1, 1)


class Asinh(Unary):
    """The inverse hyperbolic sine."""

    evaluate = np.arcsinh


class Acosh(Unary):
    """The inverse hyperbolic cosine."""

    evaluate = np.arccosh


class Atanh(Unary):
    """The inverse hyperbolic tangent."""

    evaluate = np.arctanh


class Erf(Unary):
    """The error function."""

    evaluate = np.vectorize(math.erf, otypes=[float])
    bounds = Range(-1, 1)
