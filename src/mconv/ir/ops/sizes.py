"""Ops that turn sizes into data, and data into sizes."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

import numpy as np

from mconv.ir import intervals
from mconv.ir.dims import Dim, Shape
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value, static
from mconv.ir.intervals import Range
from mconv.ir.node import KnownRanges, Node, Type

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Sizes(Node):
    """An int64 vector of sizes."""

    _: KW_ONLY
    sizes: Shape

    def infer(self, b: Builder) -> Type:
        return (len(self.sizes),), "int64"

    def evaluate(self) -> Shape:
        return self.sizes

    def evaluate_sizes(self, sizes: list[Array]) -> Array:
        return np.array(self.sizes, object)

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.union(map(ranges.size, self.sizes or (0,)))


class Measure(Node):
    """A definition of one symbol for each element of a vector, none of which is below `low`. It has no results."""

    x: Value
    _: KW_ONLY
    low: float = -math.inf

    def infer(self, b: Builder) -> list[Type]:
        for _ in range(static(self.x.shape[0], "the length of a list of sizes")):
            b.unknown_size(self.low)
        return []


class Iota(Node):
    """The int64 vector 0, 1, ..., count - 1."""

    _: KW_ONLY
    count: Dim

    def infer(self, b: Builder) -> Type:
        return (self.count,), "int64"

    def evaluate(self) -> Array:
        return np.arange(static(self.count, "a constant"))

    def result_range(self, ranges: KnownRanges) -> Range:
        return ranges.indices(self.count)
