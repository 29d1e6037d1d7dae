"""Interval arithmetic. Rounding and NaN are left out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mconv.ir.dtypes import is_float, numpy_type


class Range(NamedTuple):
    """A closed interval."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: Range) -> Range:
        """This interval, clamped to another."""
        return Range(*(min(max(end, other.low), other.high) for end in self))


EVERYTHING, NOT_NEGATIVE, ZERO = Range(-math.inf, math.inf), Range(0, math.inf), Range(0, 0)


def union(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges)
    return Range(min(lows), max(highs))


def type_range(dtype: str) -> Range:
    if is_float(dtype):
        return EVERYTHING
    if dtype == "bool":
        return Range(0, 1)
    limits = np.iinfo(numpy_type(dtype))
    return Range(limits.min, limits.max)


def add(a: Range, b: Range) -> Range:
    low, high = a.low + b.low, a.high + b.high
    return Range(low, high) if low <= high else EVERYTHING  # opposite infinities


def negate(a: Range) -> Range:
    return Range(-a.high, -a.low)


def absolute(a: Range) -> Range:
    return Range(max(a.low, -a.high, 0), a.magnitude)


def multiply(a: Range, b: Range) -> Range:
    # Python's integers would outgrow every float.
    corners = [(x if abs(x) < 2**64 > abs(y) else float(x)) * y if x and y else 0 for x in a for y in b]
    return Range(min(corners), max(corners))


def divide(a: Range, b: Range, are_floats: bool) -> Range:
    if b.low <= 0 <= b.high:
        return EVERYTHING if are_floats else Range(-a.magnitude, a.magnitude)
    return multiply(a, Range(1 / b.high, 1 / b.low))


def rounded(a: Range) -> Range:
    return Range(float(np.floor(float(a.low))), float(np.ceil(float(a.high))))


def power(base: Range, exponent: Range) -> Range:
    if exponent.low < 0:
        return EVERYTHING
    with np.errstate(over="ignore"):
        peak = float(np.power(float(max(base.magnitude, 1)), float(exponent.high)))
    if math.isfinite(base.magnitude) and math.isfinite(exponent.high):
        peak = min(peak, 1e300)  # still known to be large, rather than unknown
    return Range(0 if base.low >= 0 else -peak, peak)
