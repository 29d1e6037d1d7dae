"""Comparisons, logic and bitwise ops."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

import numpy as np

from mconv.ir import dims, intervals
from mconv.ir.dims import Dim
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.ir.intervals import Range
from mconv.ir.node import KnownRanges, Type
from mconv.ir.ops.elementwise import Binary, Elementwise, Unary

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Comparison(Binary, abstract=True):
    """A comparison of two tensors, which gives booleans."""

    is_decision = True

    def infer(self, b: Builder) -> Type:
        shape, _ = super().infer(b)
        return shape, "bool"


class Equal(Comparison):
    """left == right."""

    is_commutative = True
    evaluate = np.equal
    evaluate_size = staticmethod(dims.is_equal)


class Less(Comparison):
    """left < right."""

    evaluate = np.less
    evaluate_size = staticmethod(dims.is_less)


class LessOrEqual(Comparison):
    """left <= right."""

    evaluate = np.less_equal

    def evaluate_size(self, left: Dim, right: Dim) -> Dim:
        return dims.is_less(left, right + 1)


class Greater(Comparison):
    """left > right."""

    evaluate = np.greater

    def evaluate_size(self, left: Dim, right: Dim) -> Dim:
        return dims.is_less(right, left)


class GreaterOrEqual(Comparison):
    """left >= right."""

    evaluate = np.greater_equal

    def evaluate_size(self, left: Dim, right: Dim) -> Dim:
        return dims.is_less(right, left + 1)


class FloatTest(Elementwise, abstract=True):
    """A test for special floats, which gives booleans."""

    x: Value

    def infer(self, b: Builder) -> Type:
        return self.x.shape, "bool"


class IsNaN(FloatTest):
    """The test for NaN."""

    evaluate = np.isnan


class IsInf(FloatTest):
    """The test for the infinities whose attribute is 1."""

    _: KW_ONLY
    detect_negative: int = 1
    detect_positive: int = 1

    def evaluate(self, x: Array) -> Array:
        return np.isinf(x) & np.where(x < 0, bool(self.detect_negative), bool(self.detect_positive))


class Not(Unary):
    """Logical not."""

    evaluate = np.logical_not

    def evaluate_size(self, x: Dim) -> Dim:
        return 1 - x


class And(Binary):
    """Logical and."""

    is_commutative = True
    evaluate = np.logical_and
    evaluate_size = staticmethod(dims.minimum)


class Or(Binary):
    """Logical or."""

    is_commutative = True
    evaluate = np.logical_or
    evaluate_size = staticmethod(dims.maximum)


class Xor(Binary):
    """Logical exclusive or."""

    is_commutative = True
    evaluate = np.logical_xor


class BitwiseNot(Unary):
    """The complement of each bit."""

    evaluate = np.invert

    def result_range(self, ranges: KnownRanges) -> Range:
        low, high = ranges[self.x]
        return Range(-high - 1, -low - 1)


class Bitwise(Binary, abstract=True):
    """Logic on each pair of bits of two integers."""

    is_commutative = True

    def result_range(self, ranges: KnownRanges) -> Range:
        both = intervals.union([ranges[self.left], ranges[self.right]])
        peak = 2 * both.magnitude + 1
        return Range(0 if both.low >= 0 else -peak, peak)


class BitwiseAnd(Bitwise):
    """Bitwise and."""

    evaluate = np.bitwise_and

    def result_range(self, ranges: KnownRanges) -> Range:
        masks = [ranges[value].high for value in self.inputs if ranges[value].low >= 0]
        return Range(0, min(masks)) if masks else super().result_range(ranges)


class BitwiseOr(Bitwise):
    """Bitwise or."""

    evaluate = np.bitwise_or


class BitwiseXor(Bitwise):
    """Bitwise exclusive or."""

    evaluate = np.bitwise_xor
