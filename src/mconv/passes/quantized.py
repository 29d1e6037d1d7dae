"""What the targets' passes for quantised models share."""

from __future__ import annotations

from collections.abc import Collection, Container

import numpy as np

from mconv.analysis.quantizers import (
    VALUES_IN_8_BITS,
    QuantizedValues,
    QuantizedWeights,
    picks_elements,
    quantized_weights,
    simplest,
)
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.ir.tensors import SMALL, Tensor, transposed
from mconv.passes.rewriter import sweep
from mconv.passes.rules.weights import as_vector, channel_axis

# Without VNNI, x86 kernels add two products of an input and a signed weight in 16 bits, and saturate there.
MAX_PRODUCT = (2**15 - 1) // 2
MAX_SIGNED_WEIGHT = MAX_PRODUCT // (VALUES_IN_8_BITS - 1)


class Survey(QuantizedValues):
    """Which layers have quantised weights, too. That takes reading them."""

    def __init__(self, graph: Graph, float_layers: Container[str]) -> None:
        super().__init__(graph)
        layers = (node for node in graph.nodes if isinstance(node, ops.WeightedLayer) and node.y.const is None)
        self.weights = {
            layer: found for layer in layers if not layer.comes_from(float_layers) and (found := weights_of(layer))
        }


def names_of(graph: Graph, nodes: Collection[Node]) -> list[str]:
    """Their names, in the order of the graph and without repeats."""
    return list(dict.fromkeys(node.name for node in graph.nodes if node in nodes))


def weights_of(node: ops.WeightedLayer) -> QuantizedWeights | None:
    """A layer's quantised weights, with a row for each of its results."""
    weights = node.weight.const
    if node.int8 or weights is None or node.x.dtype != "float32" or (node.bias and node.bias.const is None):
        return None
    if isinstance(node, ops.ConvTranspose):
        if node.group > 1:
            return None
        weights = transposed(weights, swapped(node.weight.rank))
    return quantized_weights(weights)


def is_depthwise(node: Node) -> bool:
    """Such a layer has int8 kernels of its own, which add in 32 bits."""
    return isinstance(node, ops.Conv) and node.group > 1 and node.weight.shape[:2] == (node.group, 1)


def swapped(rank: int) -> tuple[int, ...]:
    """The order of axes between a transposed convolution's weights and those with a row for each result."""
    return (1, 0, *range(2, rank))


def bias_of(layer: ops.WeightedLayer) -> Array:
    return layer.bias.array().astype("float64") if layer.bias else np.zeros(1)


def as_channels(vector: Array, layer: ops.WeightedLayer) -> Array:
    """One number for each of a layer's results, shaped to broadcast against them."""
    return vector.reshape(-1, *[1] * (layer.y.rank - channel_axis(layer) - 1))


def factors_after(layer: ops.WeightedLayer, factors: Array) -> Array | None:
    """Factors of a layer's input as factors of its results, where that is the same."""
    if not factors.ndim:
        return factors
    if isinstance(layer, ops.Conv) and layer.weight.const and layer.weight.shape[1] == 1:
        vector = as_vector(factors, layer.x, 1)
        return None if vector is None else np.repeat(vector, layer.weight.const.shape[0] // layer.group)
    return None


def clamped(b: Builder, x: Value, low: Array, high: Array) -> Value:
    if low.ndim or high.ndim:
        return b.apply(ops.Min, b.apply(ops.Max, x, low), high)
    return b.clip(x, float(low), float(high))


def dequantized(b: Builder, weights: QuantizedWeights, zero_point: int, dtype: str) -> Value:
    return kept_in_8_bits(b, weights.integers(dtype, zero_point), simplest(weights.scales), zero_point)


def kept_in_8_bits(b: Builder, values: Tensor, scales: Array, zero_point: int = 0) -> Value:
    """A DequantizeLinear of weights that stays in the graph, however small they are."""
    parameters = b.const(scales, "float32"), b.const(np.full(scales.shape, zero_point), values.dtype)
    node = ops.DequantizeLinear(b.const(values), *parameters, axis=0)
    (y,) = b.insert(node)
    if y.producer is None:
        y.producer = node
        b.graph.nodes.append(node)
    return y


def restore_small_weights(graph: Graph, float_layers: Container[str]) -> None:
    """Folding has made floats of small weights, for which a runtime would not take its integer kernels."""

    def restored(b: Builder, node: Node) -> Value | None:
        if not isinstance(node, ops.Conv | ops.Linear) or node.weight.producer or node.comes_from(float_layers):
            return None
        x = node.x.before(Node, where=lambda node: picks_elements(node) or isinstance(node, ops.Concat))
        is_small = node.weight.const is not None and node.weight.const.size <= SMALL
        if not is_small or not x.produced_by(ops.DequantizeLinear, ops.FakeQuantize):
            return None
        if not (weights := weights_of(node)):
            return None
        if weights.peak <= MAX_SIGNED_WEIGHT:
            weight = dequantized(b, weights.refined(MAX_SIGNED_WEIGHT), 0, "int8")
        elif weights.zero_point is not None:
            weight = dequantized(b, weights, weights.zero_point, "uint8")
        else:
            return None
        return b.rebuild(node, node.x, weight, node.bias)

    sweep(graph, restored)
