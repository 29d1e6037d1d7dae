"""Turns convolutions and dense layers into int8, from the range of each one's input."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from mconv.ir import ops
from mconv.ir.dtypes import Array
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.ir.ops.linear import Int8
from mconv.ir.tensors import Mapped, MemoryTensor, Tensor
from mconv.passes.rewrite import Rewriter, sweep

Range: TypeAlias = tuple[float, float]
LARGEST_CODE = 127
_CUTS_TRIED = 2.0 ** -np.arange(0, 8, 1 / 16)


def quantizable(graph: Graph, for_ncnn: bool) -> list[Node]:
    return [
        node
        for node in graph.nodes
        if (isinstance(node, ops.Linear) or (isinstance(node, ops.Conv) and (node.x.rank == 4 or not for_ncnn)))
        and node.x.const is None
        and all(value is None or value.const is not None for value in node.inputs[1:])
        and not graph.keeps_float(node)
    ]


# Ranges


def clamp_instead_of_rounding(graph: Graph) -> None:
    """Of a source's own quantisation, keeps the ranges, which often do the work of a ReLU as well."""
    sweep(graph, _clamped)


def _clamped(b: Rewriter, node: Node) -> Value | None:
    if isinstance(node, ops.DequantizeLinear) and (rounding := node.x.produced_by(ops.QuantizeLinear)):
        codes, x = np.iinfo(node.x.dtype), rounding.x
        limits = [
            (code - step.inputs[2].array().astype("float64")) * step.inputs[1].array()
            for step in (rounding, node)
            for code in (codes.min, codes.max)
        ]
        limits = [limit.reshape(-1, *[1] * (x.rank - node.axis - 1)) if limit.ndim else limit for limit in limits]
    elif isinstance(node, ops.FakeQuantize) and node.levels >= 255 and all(limit.const for limit in node.inputs[1:]):
        x, limits = node.x, [limit.array().astype("float64") for limit in node.inputs[1:]]
    else:
        return None
    low, high, out_low, out_high = limits
    if (high <= low).any() or x.shape != node.y.shape:
        return None
    is_same = np.allclose(low, out_low, atol=0) and np.allclose(high, out_high, atol=0)
    if np.ptp(low) or np.ptp(high) or not is_same:
        x = b.apply(ops.Min, b.apply(ops.Max, x, low), high)
    if not is_same:
        gain = (out_high - out_low) / (high - low)
        x = b.add(b.mul(x, gain), out_low - low * gain)
    return b.clip(x, float(min(out_low.min(), out_high.min())), float(max(out_low.max(), out_high.max())))


def stated_range(value: Value) -> Range | None:
    while (step := value.producer) and step.keeps_quantization_range:
        if isinstance(step, ops.Pad) and step.value:  # a pad that may lie outside
            return None
        value = step.x
    if clip := value.produced_by(ops.Clip):
        return (clip.low, clip.high) if math.isfinite(clip.high - clip.low) else None
    if joined := value.produced_by(ops.Concat):
        parts = [part for part in map(stated_range, joined.inputs) if part]
        if len(parts) == len(joined.inputs):
            return min(low for low, _ in parts), max(high for _, high in parts)
    return None


def best_range(values: Array, counts: Array, is_symmetric: bool) -> Range | None:
    """Of these values, the range whose rounding and clipping together make the least squared error."""
    if not values.size or np.abs(values).max() < 1e-30:
        return None
    peak = np.abs(values).max()
    lows, highs = (
        np.maximum(-peak * _CUTS_TRIED, min(values.min(), 0)),
        np.minimum(peak * _CUTS_TRIED, max(values.max(), 0)),
    )
    steps = np.maximum(-lows, highs) / LARGEST_CODE if is_symmetric else (highs - lows) / 255
    rounded = np.round(np.clip(values, lows[:, None], highs[:, None]) / steps[:, None]) * steps[:, None]
    best = int(((rounded - values) ** 2 @ counts).argmin())
    return float(lows[best]), float(highs[best])


# Rounding


def quantize(graph: Graph, ranges: Mapping[Node, Range], for_ncnn: bool) -> None:
    rounded: dict[Value, Value] = {}
    sweep(graph, lambda b, node: _in_int8(b, node, ranges[node], for_ncnn, rounded) if node in ranges else None)
    graph.compute_precision = "int8"


def switchable(graph: Graph, ranges: Mapping[Node, Range], for_ncnn: bool) -> Graph:
    """A copy with one more input in front, whose entries choose between float (0) and int8 (1) for each layer."""
    switches, places = Value((1, len(ranges)), "float32", "switches"), {node: at for at, node in enumerate(ranges)}
    originals = {copy.copy(node): node for node in graph.nodes}
    outputs = [replace(output) for output in graph.outputs]
    switched = replace(graph, inputs=[switches, *graph.inputs], outputs=outputs, nodes=list(originals), notes=[])

    def blended(b: Rewriter, node: Node) -> Value | None:
        if (original := originals[node]) not in ranges:
            return None
        exact, coarse = b.rebuild(node, *node.inputs), _in_int8(b, node, ranges[original], for_ncnn, {})
        return b.add(exact, b.mul(b.sub(coarse, exact), b.take(switches, 1, places[original])))

    sweep(switched, blended)
    return switched


def _in_int8(b: Rewriter, node: Node, limits: Range, for_ncnn: bool, rounded: dict[Value, Value]) -> Value:
    """ncnn's int8 layers round their input themselves. Other targets get the QDQ form."""
    (x, weight, bias), (low, high) = node.inputs, limits
    groups = node.group if for_ncnn and isinstance(node, ops.Conv) else 1  # ncnn has one scale for each group
    codes, steps = _weight_codes(weight.const, groups if groups > 1 else weight.shape[0])
    if for_ncnn:
        return b.rebuild(node, *node.inputs, int8=Int8(codes, steps, max(-low, high) / LARGEST_CODE))
    if x not in rounded:
        step = (max(high, 0) - min(low, 0)) / 255
        grid = b.const(step, "float32"), b.const(round(-min(low, 0) / step), "uint8")
        rounded[x] = b.op(ops.DequantizeLinear, b.op(ops.QuantizeLinear, x, *grid, axis=0), *grid, axis=0)
    grid = b.const(steps, "float32"), b.const(np.zeros(steps.shape), "int8")
    return b.rebuild(node, rounded[x], b.op(ops.DequantizeLinear, b.const(codes), *grid, axis=0), bias)


def _weight_codes(weights: Tensor, rows: int) -> tuple[Tensor, Array]:
    length = weights.size // rows
    steps = np.concatenate([_steps(chunk.reshape(-1, length)) for chunk in weights.chunks(length)])
    along = np.repeat(steps, weights.shape[0] // rows).reshape(-1, *[1] * (len(weights.shape) - 1))
    codes = Mapped(weights.shape, "int8", [weights, MemoryTensor(along)], _codes)
    return codes, steps


def _codes(weights: Array, steps: Array) -> Array:
    return np.clip(np.round(weights / steps), -LARGEST_CODE, LARGEST_CODE)


def _steps(rows: Array) -> Array:
    """Weights that lie on a grid already keep it, since a second rounding would add to the error of the first."""
    sizes = np.abs(rows)
    peaks = sizes.max(axis=1)
    counts = np.round(peaks / np.maximum(sizes.min(axis=1, where=sizes > 0, initial=np.inf), 1e-37))
    own = peaks / np.clip(counts, 1, LARGEST_CODE + 1) + (peaks == 0)
    fits = np.abs(rows / own[:, None] - np.round(rows / own[:, None])).max(axis=1) < 0.02
    # A row that is all but zero would have a scale beyond float32.
    return np.where(peaks < 1e-20, 1, np.where(fits, own, peaks / LARGEST_CODE)).astype("float32")
