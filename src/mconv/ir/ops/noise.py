"""Random numbers."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

from mconv.ir.dims import Shape
from mconv.ir.graph import Value
from mconv.ir.intervals import Range
from mconv.ir.node import KnownRanges, Node, Type

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Random(Node, abstract=True):
    """New float32 noise on each call. `draw` names the op of the source, which all copies in an unrolled loop share."""

    _: KW_ONLY
    shape: Shape
    draw: str
    seed: float | None = None

    def infer(self, b: Builder) -> Type:
        return self.shape, "float32"

    def from_standard(self, b: Builder, noise: Value) -> Value:
        """Its result, from noise of its kind with the default attributes."""
        raise NotImplementedError


class RandomNormal(Random):
    """Noise from a normal distribution."""

    _: KW_ONLY
    mean: float = 0.0
    scale: float = 1.0

    def from_standard(self, b: Builder, noise: Value) -> Value:
        return b.add(b.mul(noise, self.scale), self.mean)


class RandomUniform(Random):
    """Noise that is spread evenly from `low` up to `high`."""

    _: KW_ONLY
    low: float = 0.0
    high: float = 1.0

    def from_standard(self, b: Builder, noise: Value) -> Value:
        return b.add(b.mul(noise, self.high - self.low), self.low)

    def result_range(self, ranges: KnownRanges) -> Range:
        return Range(min(self.low, self.high), max(self.low, self.high))
