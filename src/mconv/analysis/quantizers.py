"""Recognises what a quantised model holds: quantisers of activations, and weights that are multiples of a scale."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mconv.analysis.uses import link_consumers
from mconv.ir import ops
from mconv.ir.dtypes import Array
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.ir.quantization import Quantization
from mconv.ir.tensors import Mapped, MemoryTensor, Tensor

VALUES_IN_8_BITS = 256
# A range that was stored in fp16 misses its zero point by up to this share of a scale.
_ZERO_POINT_SLACK = 0.1
_WEIGHT_SLACK = 1e-5  # of the span of a row, for float32's rounding of products


def simplest(numbers: Array | float) -> Array:
    """One number where all are equal."""
    numbers = np.asarray(numbers, "float64")
    return numbers.ravel()[:1].reshape(()) if numbers.size and not np.ptp(numbers) else numbers


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Takes `x` to the integer round(x * gain + shift) of its `result`, or to the nearer of its ends."""

    x: Value
    gain: Array
    shift: Array
    result: Quantization

    @property
    def is_per_tensor(self) -> bool:
        return self.result.is_per_tensor and not self.gain.ndim and not self.shift.ndim

    def with_clamps(self) -> Quantizer:
        """The same from further back: a Relu or Clip before it only moves the ends."""
        clamp = self.x.produced_by(ops.Relu, ops.Clip)
        if clamp is None:
            return self
        limits = (clamp.low, clamp.high) if isinstance(clamp, ops.Clip) else (0, np.inf)
        quantization = self.result
        lowest, highest = (
            simplest(np.clip(np.rint(limit * self.gain + self.shift), quantization.lowest, quantization.highest))
            for limit in limits
        )
        if (lowest > highest).any():
            return self
        return replace(self, x=clamp.x, result=replace(quantization, lowest=lowest, highest=highest)).with_clamps()

    def changes(self, quantization: Quantization) -> bool:
        """Whether it changes any value that is quantised so."""
        own = self.result
        if not own.has_scale_of(quantization) or quantization.lowest < own.lowest or quantization.highest > own.highest:
            return True
        return not (np.allclose(self.gain * own.scale, 1) and np.allclose(self.shift, -own.offset))


def quantizer_of(node: Node | None) -> Quantizer | None:
    """A FakeQuantize, or the DequantizeLinear after a QuantizeLinear, with fixed ranges of at most 8 bits."""
    if isinstance(node, ops.FakeQuantize):
        x, top = node.x, node.levels - 1
        if node.levels > VALUES_IN_8_BITS or x.shape != node.y.shape or not _are_fixed(node):
            return None
        low, high, out_low, out_high = (limit.array().astype("float64") for limit in node.inputs[1:])
        scales = (high - low) / top, (out_high - out_low) / top
        with np.errstate(all="ignore"):
            zeros = _snapped(-low / scales[0]), _snapped(-out_low / scales[1])
    elif isinstance(node, ops.DequantizeLinear) and (quantize := node.x.produced_by(ops.QuantizeLinear)):
        x, top = quantize.x, VALUES_IN_8_BITS - 1
        if not _are_fixed(node) or not _are_fixed(quantize):
            return None
        first = np.iinfo(node.x.dtype).min
        scales = _along_axis(quantize, quantize.scale), _along_axis(node, node.scale)
        zeros = _along_axis(quantize, quantize.zero_point) - first, _along_axis(node, node.zero_point) - first
    else:
        return None
    if x.const is not None or not all(((scale > 0) & (scale < np.inf)).all() for scale in scales):
        return None
    whole = np.rint(zeros[1])
    quantization = Quantization(*map(simplest, (scales[1], whole - zeros[1], -whole, top - whole)))
    return Quantizer(x, simplest(1 / scales[0]), simplest(zeros[0] - whole), quantization)


def _are_fixed(node: Node) -> bool:
    return all(value.const is not None and value.const.size for value in node.inputs[1:])


def _snapped(zero_points: Array) -> Array:
    return np.where(np.abs(zero_points - np.rint(zero_points)) < _ZERO_POINT_SLACK, np.rint(zero_points), zero_points)


def _along_axis(node: ops.LinearQuantization, parameter: Value) -> Array:
    numbers = parameter.array().astype("float64")
    return numbers.reshape(-1, *[1] * (node.x.rank - node.axis - 1)) if numbers.ndim else numbers


class QuantizedValues:
    """Gives each value its `quantization`, where one holds for the whole tensor. Values that come later have none."""

    def __init__(self, graph: Graph) -> None:
        # The values that a convolution or a product has had a part in. Any other comes plainly from the inputs,
        # and so may lie on a quantiser's ties and ends as a rule, as pixels do.
        self.weighted: set[Value] = set()
        # The quantisers that change nothing.
        self.idle: set[Node] = set()
        link_consumers(graph)
        for node in graph.nodes:
            if not node.outputs or node.y.const is not None:
                continue
            if node.multiplications() != 0 or not self.weighted.isdisjoint(node.operands()):
                self.weighted.update(node.outputs)
            found = self._quantization_after(node)
            for value in node.outputs:
                value.quantization = found

    def _quantization_after(self, node: Node) -> Quantization | None:
        if quantizer := quantizer_of(node):
            if (earlier := quantizer.x.quantization) and not quantizer.changes(earlier):
                self.idle.add(node)
                return earlier
            quantization = quantizer.with_clamps().result
            return quantization if quantization.is_per_tensor else None
        given = [value.quantization for value in node.operands()]
        if not given or not (first := given[0]):
            return None
        if picks_elements(node):
            return first
        if isinstance(node, ops.Relu) and not first.offset:
            return replace(first, lowest=np.maximum(first.lowest, 0), highest=np.maximum(first.highest, 0))
        parts = [quantization for quantization in given if quantization and quantization.has_scale_of(first)]
        if isinstance(node, ops.Concat) and len(parts) == len(given):
            ends = (
                min(float(quantization.lowest) for quantization in parts),
                max(float(quantization.highest) for quantization in parts),
            )
            if ends[1] - ends[0] < VALUES_IN_8_BITS:
                return replace(first, lowest=simplest(ends[0]), highest=simplest(ends[1]))
        return None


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
    """Weights that are whole multiples of a scale for each row. `lowest` and `highest` have each row's extremes."""

    weights: Tensor
    scales: Array
    lowest: Array
    highest: Array
    sums: Array

    def fits(self, low: int, high: int) -> bool:
        return bool(low <= self.lowest.min() and self.highest.max() <= high)

    @property
    def zero_point(self) -> int | None:
        """One for all rows with which they fit uint8, if there is any."""
        if self.fits(-128, 127):
            return 128
        return -int(self.lowest.min()) if self.highest.max() - self.lowest.min() < VALUES_IN_8_BITS else None

    @property
    def peak(self) -> float:
        return float(max(-self.lowest.min(), self.highest.max()))

    def refined(self, limit: int) -> QuantizedWeights:
        """The same weights in the finest scales that keep them within the limit. A runtime rounds the bias to those."""
        peaks = np.maximum(-self.lowest, self.highest) if np.ptp(self.scales) else np.array(self.peak)
        return self.subdivided(np.maximum(limit // np.maximum(peaks, 1), 1))

    def subdivided(self, factors: Array) -> QuantizedWeights:
        counts = (each * factors for each in (self.lowest, self.highest, self.sums))
        return QuantizedWeights(self.weights, self.scales / factors, *counts)

    def integers(self, dtype: str, zero_points: Array | float = 0) -> Tensor:
        """The multiples, raised by a zero point for each row."""
        column = (-1,) + (1,) * (len(self.weights.shape) - 1)
        parts = (MemoryTensor(np.asarray(part, "float32").reshape(column)) for part in (self.scales, zero_points))
        return Mapped(self.weights.shape, dtype, [self.weights, *parts], _integers)


def _integers(weights: Array, scales: Array, zero_points: Array) -> Array:
    return np.rint(weights / scales) + zero_points


def quantized_weights(weights: Tensor) -> QuantizedWeights | None:
    """The scales of weights in 8 bits. They are found from the numbers, which serves however the source spells them."""
    if not weights.size:
        return None
    length = weights.size // weights.shape[0]
    parts = []
    for chunk in weights.chunks(length):
        rows = chunk.reshape(-1, length)
        if (scales := _row_scales(rows)) is None:
            return None
        ends = [np.minimum(rows.min(axis=1), 0), np.maximum(rows.max(axis=1), 0)]
        parts.append([scales, *(np.rint(each / scales) for each in ends), np.rint(rows / scales[:, None]).sum(axis=1)])
    scales, lowest, highest, sums = np.concatenate(parts, axis=1, dtype="float64")
    is_used = lowest < highest
    common = scales[is_used].min(initial=np.inf) if is_used.any() else 1.0
    # With one scale for the whole tensor, a short row may still hold only multiples of several scales.
    factors = np.where(is_used, np.rint(scales / common), 1)
    scales = np.where(is_used, scales, common)
    is_per_tensor = np.allclose(factors * common, scales, _WEIGHT_SLACK, 0)
    if is_per_tensor and (highest * factors).max() - (lowest * factors).min() < VALUES_IN_8_BITS:
        return QuantizedWeights(
            weights, np.full_like(scales, common), lowest * factors, highest * factors, sums * factors
        )
    return QuantizedWeights(weights, scales, lowest, highest, sums)


def _row_scales(rows: Array) -> Array | None:
    """For each row, the largest scale of which all its numbers are multiples, if at most 255 of them span it and 0."""
    spans = np.maximum(rows.max(axis=1), 0) - np.minimum(rows.min(axis=1), 0)
    if not np.isfinite(spans).all():
        return None
    spans[spans < np.finfo("float32").tiny * VALUES_IN_8_BITS] = 1  # as good as empty
    shares, counts = rows / spans[:, None], np.arange(1, VALUES_IN_8_BITS, dtype="float32")
    is_possible = np.ones((len(rows), len(counts)), bool)
    # Each round tries the largest scale that is still possible. The number that fits worst rules out others too.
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
