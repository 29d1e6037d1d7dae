"""Recognises what a quantised model holds: quantisers of activations, and weights that are multiples of a step."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mconv.ir import ops
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.ir.tensors import Mapped, MemoryTensor, Tensor

MAX_LEVELS = 256
# A range that was stored in fp16 misses its zero point by up to this share of a step.
_ZERO_POINT_SLACK = 0.1
_WEIGHT_SLACK = 1e-5  # of the span of a row, for float32's rounding of products


def simplest(numbers: Array | float) -> Array:
    """One number where all are equal."""
    numbers = np.asarray(numbers, "float64")
    return numbers.ravel()[:1].reshape(()) if numbers.size and not np.ptp(numbers) else numbers


@dataclass(frozen=True, eq=False)
class Grid:
    """The numbers (level + offset) * step, for whole levels from `lowest` to `highest`. The offset is below 1.

    Each part is one number, or broadcasts against the tensor.
    """

    step: Array
    offset: Array
    lowest: Array
    highest: Array

    @property
    def is_per_tensor(self) -> bool:
        return not any(part.ndim for part in (self.step, self.offset, self.lowest, self.highest))

    def has_points_of(self, other: Grid) -> bool:
        """Whether both are per tensor, and differ in their ends at most."""
        are_alike = self.is_per_tensor and other.is_per_tensor and np.isclose(self.step, other.step, 1e-6, 0)
        return bool(are_alike and np.isclose(self.offset, other.offset))


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Takes `x` to the level round(x * gain + shift) of a grid, or to the nearer of its ends."""

    x: Value
    gain: Array
    shift: Array
    grid: Grid

    @property
    def is_per_tensor(self) -> bool:
        return self.grid.is_per_tensor and not self.gain.ndim and not self.shift.ndim

    def with_clamps(self) -> Quantizer:
        """The same from further back: a Relu or Clip before it only moves the ends."""
        clamp = self.x.produced_by(ops.Relu, ops.Clip)
        if clamp is None:
            return self
        limits = (clamp.low, clamp.high) if isinstance(clamp, ops.Clip) else (0, np.inf)
        grid = self.grid
        lowest, highest = (
            simplest(np.clip(np.rint(limit * self.gain + self.shift), grid.lowest, grid.highest)) for limit in limits
        )
        if (lowest > highest).any():
            return self
        return replace(self, x=clamp.x, grid=replace(grid, lowest=lowest, highest=highest)).with_clamps()

    def changes(self, grid: Grid) -> bool:
        """Whether it moves any point of this grid."""
        own = self.grid
        if not own.has_points_of(grid) or grid.lowest < own.lowest or grid.highest > own.highest:
            return True
        return not (np.allclose(self.gain * own.step, 1) and np.allclose(self.shift, -own.offset))


def quantizer_of(node: Node | None) -> Quantizer | None:
    """A FakeQuantize, or the DequantizeLinear after a QuantizeLinear, with fixed ranges of at most 8 bits."""
    if isinstance(node, ops.FakeQuantize):
        x, top = node.x, node.levels - 1
        if node.levels > MAX_LEVELS or x.shape != node.y.shape or not _are_fixed(node):
            return None
        low, high, out_low, out_high = (limit.array().astype("float64") for limit in node.inputs[1:])
        steps = (high - low) / top, (out_high - out_low) / top
        with np.errstate(all="ignore"):
            zeros = _snapped(-low / steps[0]), _snapped(-out_low / steps[1])
    elif isinstance(node, ops.DequantizeLinear) and (quantize := node.x.produced_by(ops.QuantizeLinear)):
        x, top = quantize.x, MAX_LEVELS - 1
        if not _are_fixed(node) or not _are_fixed(quantize):
            return None
        first = np.iinfo(node.x.dtype).min
        steps = _along_axis(quantize, quantize.scale), _along_axis(node, node.scale)
        zeros = _along_axis(quantize, quantize.zero_point) - first, _along_axis(node, node.zero_point) - first
    else:
        return None
    if x.const is not None or not all(((step > 0) & (step < np.inf)).all() for step in steps):
        return None
    whole = np.rint(zeros[1])
    grid = Grid(*map(simplest, (steps[1], whole - zeros[1], -whole, top - whole)))
    return Quantizer(x, simplest(1 / steps[0]), simplest(zeros[0] - whole), grid)


def _are_fixed(node: Node) -> bool:
    return all(value.const is not None and value.const.size for value in node.inputs[1:])


def _snapped(zero_points: Array) -> Array:
    return np.where(np.abs(zero_points - np.rint(zero_points)) < _ZERO_POINT_SLACK, np.rint(zero_points), zero_points)


def _along_axis(node: ops.LinearQuantization, parameter: Value) -> Array:
    numbers = parameter.array().astype("float64")
    return numbers.reshape(-1, *[1] * (node.x.rank - node.axis - 1)) if numbers.ndim else numbers


def before_picks(value: Value) -> Value:
    return value.before(Node, where=picks_elements)


def picks_elements(node: Node | None) -> bool:
    """Whether each element of its results is one of its first input, so that it commutes with a quantiser."""
    if isinstance(node, ops.Resize):
        return node.mode == "nearest"
    if isinstance(node, ops.Gather):
        return not node.zero_outside
    movement = ops.Reshape | ops.Transpose | ops.Slice | ops.Split | ops.Expand | ops.Tile | ops.BlockMove
    return isinstance(node, movement | ops.MaxPool | ops.ReduceMax)


# Weights


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    """Weights that are whole multiples of a step for each row. `lowest` and `highest` have each row's extremes."""

    weights: Tensor
    steps: Array
    lowest: Array
    highest: Array
    sums: Array

    def fits(self, low: int, high: int) -> bool:
        return bool(low <= self.lowest.min() and self.highest.max() <= high)

    @property
    def peak(self) -> float:
        return float(max(-self.lowest.min(), self.highest.max()))

    def refined(self, limit: int) -> QuantizedWeights:
        """The same weights in the finest steps that keep them within the limit. A runtime rounds the bias to those."""
        peaks = np.maximum(-self.lowest, self.highest) if np.ptp(self.steps) else np.array(self.peak)
        return self.subdivided(np.maximum(limit // np.maximum(peaks, 1), 1))

    def subdivided(self, factors: Array) -> QuantizedWeights:
        counts = (each * factors for each in (self.lowest, self.highest, self.sums))
        return QuantizedWeights(self.weights, self.steps / factors, *counts)

    def levels(self, dtype: str, zero_points: Array | float = 0) -> Tensor:
        """The multiples, raised by a zero point for each row."""
        column = (-1,) + (1,) * (len(self.weights.shape) - 1)
        parts = (MemoryTensor(np.asarray(part, "float32").reshape(column)) for part in (self.steps, zero_points))
        return Mapped(self.weights.shape, dtype, [self.weights, *parts], _levels)


def _levels(weights: Array, steps: Array, zero_points: Array) -> Array:
    return np.rint(weights / steps) + zero_points


def quantized_weights(weights: Tensor) -> QuantizedWeights | None:
    """The steps of weights in 8 bits. They are found from the numbers, which serves however the source spells them."""
    if not weights.size:
        return None
    length = weights.size // weights.shape[0]
    parts = []
    for chunk in weights.chunks(length):
        rows = chunk.reshape(-1, length)
        if (steps := _row_steps(rows)) is None:
            return None
        ends = [np.minimum(rows.min(axis=1), 0), np.maximum(rows.max(axis=1), 0)]
        parts.append([steps, *(np.rint(each / steps) for each in ends), np.rint(rows / steps[:, None]).sum(axis=1)])
    steps, lowest, highest, sums = np.concatenate(parts, axis=1, dtype="float64")
    is_used = lowest < highest
    common = steps[is_used].min(initial=np.inf) if is_used.any() else 1.0
    # With one step for the whole tensor, a short row may still hold only multiples of several steps.
    factors = np.where(is_used, np.rint(steps / common), 1)
    steps = np.where(is_used, steps, common)
    is_per_tensor = np.allclose(factors * common, steps, _WEIGHT_SLACK, 0)
    if is_per_tensor and (highest * factors).max() - (lowest * factors).min() < MAX_LEVELS:
        return QuantizedWeights(
            weights, np.full_like(steps, common), lowest * factors, highest * factors, sums * factors
        )
    return QuantizedWeights(weights, steps, lowest, highest, sums)


def _row_steps(rows: Array) -> Array | None:
    """For each row, the largest step of which all its numbers are multiples, if at most 255 of them span it and 0."""
    spans = np.maximum(rows.max(axis=1), 0) - np.minimum(rows.min(axis=1), 0)
    if not np.isfinite(spans).all():
        return None
    spans[spans < np.finfo("float32").tiny * MAX_LEVELS] = 1  # as good as empty
    shares, counts = rows / spans[:, None], np.arange(1, MAX_LEVELS, dtype="float32")
    is_possible = np.ones((len(rows), len(counts)), bool)
    # Each round tries the fewest steps that are still possible. The number that fits worst rules out others too.
    pending, witnesses = np.arange(len(rows)), shares[:, 0]
    while pending.size:
        is_possible[pending] &= _misfit(witnesses[:, None], counts) <= _WEIGHT_SLACK
        if not is_possible[pending].any(axis=1).all():
            return None
        misfits = _misfit(shares[pending], counts[is_possible[pending].argmax(axis=1), None])
        is_open = misfits.max(axis=1) > _WEIGHT_SLACK
        pending = pending[is_open]
        witnesses = shares[pending, misfits.argmax(axis=1)[is_open]]
    return np.asarray(spans / counts[is_possible.argmax(axis=1)])


def _misfit(shares: Array, counts: Array) -> Array:
    multiples = shares * counts
    return np.asarray(np.abs(multiples - np.rint(multiples)) / counts)
