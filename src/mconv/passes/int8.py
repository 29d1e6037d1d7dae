"""Turns convolutions and dense layers into int8, from the range of each one's input."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.ir.ops.linear import Int8
from mconv.ir.tensors import Mapped, MemoryTensor, Tensor
from mconv.passes.copying import copy_graph
from mconv.passes.quantized import is_depthwise, kept_in_8_bits
from mconv.passes.rewriter import sweep

Range: TypeAlias = tuple[float, float]
_MAX_INT8, _MAX_UINT8 = 127, 255
_CLIPPING_RATIOS = 2.0 ** -np.arange(0, 8, 1 / 16)  # of the largest magnitude


class Scheme(NamedTuple):
    """How a target takes int8."""

    # int8 is a mode of the layer, which quantises its input itself, as in ncnn. Otherwise the result has the QDQ form.
    as_layers: bool
    # The largest weight for kernels that sum over channels.
    max_weight: int = _MAX_INT8


def quantizable(graph: Graph, as_layers: bool, float_layers: Container[str]) -> list[Node]:
    """The layers that can be int8."""
    layers: list[Node] = []
    for node in graph.nodes:
        if not isinstance(node, ops.Linear | ops.Conv) or node.comes_from(float_layers):
            continue
        if as_layers and isinstance(node, ops.Conv) and node.x.rank != 4:
            continue
        has_constant_weights = node.weight.const is not None and (node.bias is None or node.bias.const is not None)
        if has_constant_weights and node.x.const is None:
            layers.append(node)
    return layers


# Ranges


def stated_range(value: Value) -> Range | None:
    """The range that the Clips before a value give it."""
    while (producer := value.producer) and producer.keeps_quantization_range:
        if isinstance(producer, ops.Pad) and producer.value:  # a pad that may lie outside
            return None
        value = producer.x
    if clip := value.produced_by(ops.Clip):
        return (clip.low, clip.high) if math.isfinite(clip.high - clip.low) else None
    if concat := value.produced_by(ops.Concat):
        parts = [part for part in map(stated_range, concat.parts) if part]
        if len(parts) == len(concat.parts):
            return min(low for low, _ in parts), max(high for _, high in parts)
    return None


def best_range(values: Array, counts: Array, is_symmetric: bool) -> Range | None:
    """Of these values, the range whose rounding and clipping together make the least squared error."""
    if not values.size or np.abs(values).max() < 1e-30:
        return None
    peak = np.abs(values).max()
    lows = np.maximum(-peak * _CLIPPING_RATIOS, min(values.min(), 0))
    highs = np.minimum(peak * _CLIPPING_RATIOS, max(values.max(), 0))
    scales = np.maximum(-lows, highs) / _MAX_INT8 if is_symmetric else (highs - lows) / _MAX_UINT8
    rounded = np.round(np.clip(values, lows[:, None], highs[:, None]) / scales[:, None]) * scales[:, None]
    squared_errors = (rounded - values) ** 2 @ counts
    best = int(squared_errors.argmin())
    return float(lows[best]), float(highs[best])


# Quantising


def quantize(graph: Graph, ranges: Mapping[Node, Range], scheme: Scheme) -> None:
    rounded_inputs: dict[Value, Value] = {}

    def quantized(b: Builder, node: Node) -> Value | None:
        if node not in ranges:
            return None
        return _quantize_layer(b, node, ranges[node], scheme, rounded_inputs)

    sweep(graph, quantized)
    graph.compute_precision = "int8"


def switchable(graph: Graph, ranges: Mapping[Node, Range], scheme: Scheme) -> Graph:
    """A copy with one more input in front, whose entries choose between float (0) and int8 (1) for each layer."""
    copied = copy_graph(graph)
    originals = dict(zip(copied.nodes, graph.nodes))
    positions = {node: position for position, node in enumerate(ranges)}
    switches = Value((1, len(ranges)), "float32", "switches")
    copied.inputs.insert(0, switches)

    def switched(b: Builder, node: Node) -> Value | None:
        original = originals[node]
        if original not in ranges:
            return None
        in_float = b.rebuild(node, *node.inputs)
        in_int8 = _quantize_layer(b, node, ranges[original], scheme, {})
        return b.add(in_float, b.mul(b.sub(in_int8, in_float), b.take(switches, 1, positions[original])))

    sweep(copied, switched)
    return copied


def _quantize_layer(
    b: Builder, node: Node, input_range: Range, scheme: Scheme, rounded_inputs: dict[Value, Value]
) -> Value:
    x, weight, bias = node.inputs
    low, high = input_range
    scale_count = weight.shape[0]
    if scheme.as_layers and isinstance(node, ops.Conv) and node.group > 1:  # ncnn has one scale for each group
        scale_count = node.group
    values, scales = _quantize_weights(
        weight.const, scale_count, _MAX_INT8 if is_depthwise(node) else scheme.max_weight
    )
    if scheme.as_layers:
        return b.rebuild(node, *node.inputs, int8=Int8(values, scales, max(-low, high) / _MAX_INT8))
    if x not in rounded_inputs:
        rounded_inputs[x] = _quantize_and_dequantize(b, x, min(low, 0), max(high, 0))
    return b.rebuild(node, rounded_inputs[x], kept_in_8_bits(b, values, scales), bias)


def _quantize_and_dequantize(b: Builder, x: Value, low: float, high: float) -> Value:
    scale = (high - low) / _MAX_UINT8
    parameters = b.const(scale, "float32"), b.const(round(-low / scale), "uint8")
    return b.op(ops.DequantizeLinear, b.op(ops.QuantizeLinear, x, *parameters), *parameters)


def _quantize_weights(weights: Tensor, scale_count: int, limit: int) -> tuple[Tensor, Array]:
    """The quantised values, and the scales of that many equal parts."""
    length = weights.size // scale_count
    scales = np.concatenate([_row_scales(chunk.reshape(-1, length), limit) for chunk in weights.chunks(length)])
    channel_scales = np.repeat(scales, weights.shape[0] // scale_count).reshape(-1, *[1] * (len(weights.shape) - 1))
    return Mapped(weights.shape, "int8", [weights, MemoryTensor(channel_scales)], _round_to_int8), scales


def _round_to_int8(weights: Array, scales: Array) -> Array:
    return np.clip(np.round(weights / scales), -_MAX_INT8, _MAX_INT8)


def _row_scales(rows: Array, limit: int) -> Array:
    """Weights that were quantised before keep their scale, since a second rounding would add to the first's error."""
    magnitudes = np.abs(rows)
    peaks = magnitudes.max(axis=1)
    smallest = magnitudes.min(axis=1, where=magnitudes > 0, initial=np.inf)
    levels = np.round(peaks / np.maximum(smallest, 1e-37))
    earlier_scales = peaks / np.clip(levels, 1, _MAX_INT8 + 1)
    earlier_scales[peaks == 0] = 1
    multiples = rows / earlier_scales[:, None]
    was_quantized = np.abs(multiples - np.round(multiples)).max(axis=1) < 0.02
    scales = np.where(was_quantized, earlier_scales, peaks / limit)
    # A row that is all but zero would have a scale beyond float32.
    return np.where(peaks < 1e-20, 1, scales).astype("float32")
