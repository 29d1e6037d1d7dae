"""Gives a quantised model the patterns that onnxruntime fuses into integer kernels, where those are right and fast.

Such a layer has a DequantizeLinear on each input, and a convolution also a QuantizeLinear right after it. Any other
layer is kept from looking like one, because of quirks.OPTIMIZER_ROUNDS_WEIGHTS.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mconv.analysis.quantizers import (
    QuantizedWeights,
    Quantizer,
    before_picks,
    picks_elements,
    quantizer_of,
    simplest,
)
from mconv.analysis.uses import link_consumers, sole_consumers
from mconv.converters.onnx.passes.integer_kernels import (
    MAX_UINT8,
    fits_uint8,
    has_enough_channels,
    signed_limit,
    zero_point_of,
)
from mconv.converters.onnx.passes.quantizer_moves import move_quantizers
from mconv.converters.profile import Findings, Profile
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node, Type
from mconv.ir.quantization import Quantization
from mconv.passes.driver import RuleSet
from mconv.passes.quantized import (
    Survey,
    bias_of,
    dequantized,
    names_of,
    restore_small_weights,
)
from mconv.passes.rewriter import Rewriter, sweep
from mconv.passes.rules.quantization import PAIRING_RULES
from mconv.passes.rules.weights import as_vector

_MAX_BIAS, _MAX_BIAS_ERROR = 2**30, 0.1  # in the scales of the sums, and in those of the result
_ALSO_FUSED = ("Pad", "Relu", "Clip", "QuantizeLinear", "DequantizeLinear")


class IntegerBias(Node):
    """values * scale for values in int32, which is how an integer kernel takes its bias."""

    values: Value
    scale: Value

    def infer(self, b: Builder) -> Type:
        return self.values.shape, "float32"


def to_integer_patterns(graph: Graph, profile: Profile, findings: Findings) -> None:
    if profile.is_same_format and profile.stays_quantized(graph):  # its author has chosen the patterns
        restore_small_weights(graph, profile.float_layers)
        _hide_new_patterns(graph)
    elif graph.compute_precision == "int8" and not graph.decoder:
        # ncnn adds a bias in float, where the integer kernels would round it.
        keeps_integers = profile.precision == "int8" or (
            profile.stays_quantized(graph) and profile.source_format != "ncnn"
        )
        RuleSet(PAIRING_RULES, enters_bodies=False)(graph)
        if keeps_integers:
            move_quantizers(graph, profile)
        patterns = _Patterns(graph, profile, keeps_integers)
        paired = (node for node in patterns.quantizers if isinstance(node, ops.FakeQuantize))
        findings.inexact_layers = names_of(
            graph, {node for node in (*patterns.integer, *paired) if not profile.needs_exact(node)}
        )
        sweep(graph, patterns.replacement)


def _hide_new_patterns(graph: Graph) -> None:
    """A layer that computes in float in the source still does so after a rewrite has completed its pattern.

    An integer kernel would round its bias, and float weights too, and may saturate.
    """
    link_consumers(graph)
    new = {
        node
        for node in graph.nodes
        if isinstance(node, ops.Conv | ops.Linear | ops.MatMul | ops.Einsum)
        and _is_new_pattern(node, list(_followers(node)))
    }

    def spelled_out(b: Builder, x: Value) -> Value:
        node = x.producer
        assert node
        if isinstance(node, ops.DequantizeLinear):
            return node.expand(b)
        return b.insert(node.with_inputs([spelled_out(b, node.x), *node.inputs[1:]]))[node.outputs.index(x)]

    sweep(graph, lambda b, node: b.rebuild(node, spelled_out(b, node.x), *node.inputs[1:]) if node in new else None)


def _is_new_pattern(layer: Node, followers: Sequence[Node]) -> bool:
    """Whether onnxruntime would fuse it, and the source's layers that it stands for are not known to be fused."""
    if not isinstance(before_picks(layer.x).producer, ops.DequantizeLinear):
        return False
    clamps = (node for node in followers if isinstance(node, ops.Relu | ops.Clip))
    origins = {origin for node in (layer, *clamps) for origin in node.origins}
    kinds = [origin.kind for origin in origins if origin.kind not in _ALSO_FUSED]
    has_8_bit_weights = any(isinstance(before_picks(x).producer, ops.DequantizeLinear) for x in layer.inputs[1:2])
    if has_8_bit_weights and not isinstance(layer, ops.Conv):
        return any(kind == "Einsum" or kind.startswith("Fused") for kind in kinds)  # others fuse, whatever follows
    is_rounded = any(isinstance(node, ops.QuantizeLinear) for node in followers)
    return is_rounded and kinds not in (["Conv"], ["QLinearConv"], ["Gemm"])


def _followers(layer: Node) -> Iterator[Node]:
    """The nodes that follow a layer in a line, up to the first that neither clamps nor picks."""
    for node in sole_consumers(layer):
        yield node
        if not isinstance(node, ops.Relu | ops.Clip | ops.QuantizeLinear) and not picks_elements(node):
            return


class _Patterns(Survey):
    """What each quantiser and layer becomes. It is decided on the graph as it was."""

    def __init__(self, graph: Graph, profile: Profile, keeps_integers: bool) -> None:
        super().__init__(graph, profile.float_layers)
        self.quantizers = {
            node: found for node in graph.nodes if (found := self._as_pair(node, profile.needs_exact(node)))
        }
        self.integer = {
            layer: (quantization, weights)
            for layer in self.weights
            if keeps_integers and not profile.needs_exact(layer) and (quantization := layer.x.quantization)
            if (weights := self._integer_weights(layer, quantization))
        }
        # The quantisers that a float layer reads, and those that wait until after a MaxPool.
        self.hidden: set[Node | None] = set()
        self.pooled: dict[Node, Node] = {}
        # The float layers that hide their input for themselves, as onnxruntime would fuse it into a pooling and fail.
        self.hiding: dict[Node, Quantization] = {}
        for node in graph.nodes:
            if isinstance(node, ops.WeightedLayer) and node not in self.integer and self._is_rounded_later(node):
                source, quantization = before_picks(node.x), node.x.quantization
                if quantization and fits_uint8(quantization) and _feeds_average(source):
                    self.hiding[node] = quantization
                else:
                    self.hidden.add(source.producer)
            if isinstance(node, ops.MaxPool) and (before := node.x.producer) and self._is_float_until(before):
                self.pooled[node] = before

    def _is_float_until(self, node: Node) -> bool:
        """Whether it is a quantiser with one use that follows no integer layer."""
        quantizer = self.quantizers.get(node)
        if not quantizer or node.y.use_count > 1 or not quantizer.is_per_tensor:
            return False
        return quantizer.x.producer not in self.integer

    def _as_pair(self, node: Node, is_exact: bool) -> Quantizer | None:
        """A quantiser that a QuantizeLinear and a DequantizeLinear in uint8 can stand for."""
        if not (quantizer := quantizer_of(node)):
            return None
        quantizer = quantizer.with_clamps()
        parts = (quantizer.gain, quantizer.result.scale, quantizer.result.lowest)
        if quantizer.shift.any() or not fits_uint8(quantizer.result) or len(_varying_axes(node.y, *parts)) > 1:
            return None
        if isinstance(node, ops.FakeQuantize) and (is_exact or node.y not in self.weighted):
            # Its ties count. FakeQuantize rounds them to an even distance from its low end, and QuantizeLinear from 0.
            values_below_0 = -node.input_low.array() * quantizer.gain
            if np.abs(values_below_0 - 2 * np.rint(values_below_0 / 2)).max() > 1e-4:
                return None
        return quantizer

    def _is_rounded_later(self, layer: Node) -> bool:
        return any(isinstance(node, ops.QuantizeLinear | ops.FakeQuantize) for node in _followers(layer))

    def _quantizer_after(self, layer: Node) -> Quantizer | None:
        """The quantiser that alone takes a layer's result, at most through clamps."""
        found = (self.quantizers[node] for node in _followers(layer) if node in self.quantizers)
        return next((quantizer for quantizer in found if quantizer.x is layer.y), None)

    def _integer_weights(self, layer: ops.WeightedLayer, quantization: Quantization) -> QuantizedWeights | None:
        """The weights for an integer kernel, if the layer can have one."""
        weights, after = self.weights[layer], self._quantizer_after(layer)
        if not fits_uint8(quantization) or weights.zero_point is None or layer.weight.use_count > 1:
            return None
        if isinstance(layer, ops.ConvTranspose):
            return None
        if isinstance(layer, ops.Conv) and not (after and after.is_per_tensor and has_enough_channels(layer)):
            return None
        limit = signed_limit(quantization)
        weights = weights.refined(limit if weights.peak <= limit else 127)
        units = weights.scales * quantization.scale
        is_coarse = after is not None and units.max() / 2 * after.gain.max() > _MAX_BIAS_ERROR
        if layer.bias and (is_coarse or np.abs(bias_of(layer) / units).max() > _MAX_BIAS):
            return None
        return weights

    def replacement(self, b: Rewriter, node: Node) -> Value | None:
        if isinstance(node, ops.WeightedLayer):
            if node in self.integer:
                return _integer_layer(b, node, *self.integer[node])
            return self._float_layer(b, node)
        if node in self.quantizers:
            return _pair(b, self._on_new_input(node), is_hidden=node in self.hidden)
        if node in self.hidden and isinstance(node, ops.DequantizeLinear):
            return _hidden(b, node)
        if node in self.pooled:  # there MaxPool would be many times slower on integers than on floats
            quantizer = self._on_new_input(self.pooled[node])
            return _pair(b, replace(quantizer, x=b.rebuild(node, quantizer.x)), is_hidden=True, hides_both=True)
        return None

    def _on_new_input(self, node: Node) -> Quantizer:
        quantizer = quantizer_of(node)
        assert quantizer
        return replace(self.quantizers[node], x=quantizer.with_clamps().x)

    def _float_layer(self, b: Rewriter, layer: ops.WeightedLayer) -> Value | None:
        """onnxruntime folds a Cast and a Mul as it loads, but would run a DequantizeLinear on every call."""
        x, weight, stored = layer.x, layer.weight, layer.weight.before(ops.Reshape)
        if quantization := self.hiding.pop(layer, None):
            x = _pair(b, Quantizer(x, 1 / quantization.scale, np.zeros(()), quantization), is_hidden=True)
        if (unpacking := stored.produced_by(ops.DequantizeLinear)) and stored.const is not None:
            if ("weight", stored) not in b.seen:
                b.seen["weight", stored] = unpacking.expand(b)
            weight = b.reshape(b.seen["weight", stored], weight.shape)
        return None if x is layer.x and weight is layer.weight else b.rebuild(layer, x, weight, layer.bias)


def _feeds_average(x: Value) -> bool:
    """Whether it is averaged, at most after ops that pick."""
    users = [node for node in x.consumers if node]
    picked = (y for node in users if picks_elements(node) for y in node.outputs)
    return any(isinstance(node, ops.AveragePool | ops.ReduceMean) for node in users) or any(map(_feeds_average, picked))


def _varying_axes(like: Value, *parts: Array) -> list[int]:
    shape = np.broadcast_shapes(*(part.shape for part in parts))
    return [axis for axis, size in enumerate(shape, like.rank - len(shape)) if size != 1]


def _long_axes(x: Value) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if isinstance(size, int) and size > 1]


def _hidden(b: Builder, node: ops.DequantizeLinear) -> Value | None:
    """One that is no part of a pair, such as after a Pad of integers, with a scale for each channel."""
    if node.scale.rank:
        return None
    if not (axes := _long_axes(node.x)):
        return node.expand(b)
    scale, zero_point = (b.expand(b.reshape(part, (1,)), (node.x.shape[axes[0]],)) for part in node.inputs[1:])
    return b.rebuild(node, node.x, scale, zero_point, axis=axes[0])


def _pair(b: Builder, quantizer: Quantizer, is_hidden: bool, hides_both: bool = False) -> Value:
    """A QuantizeLinear and a DequantizeLinear. A scale for each channel hides one from the optimiser, at no cost."""
    x, quantization, zero_point = quantizer.x, quantizer.result, zero_point_of(quantizer.result)
    varying = _varying_axes(x, quantizer.gain, quantization.scale, zero_point)
    spare = varying or _long_axes(x)

    def half(op: type[ops.LinearQuantization], operand: Value, scale: Array, axes: list[int]) -> Node:
        parts = [as_vector(part, x, axes[0]) if axes else part for part in (scale, zero_point)]
        return op(operand, b.const(parts[0], "float32"), b.const(parts[1], "uint8"), axis=axes[0] if axes else 0)

    (codes,) = b.insert(half(ops.QuantizeLinear, x, 1 / quantizer.gain, spare if hides_both else varying))
    low, high = (float((end + zero_point).max()) for end in (quantization.lowest, quantization.highest))
    if (low, high) != (0, MAX_UINT8):  # before the QuantizeLinear it would keep a convolution from fusing
        codes = b.clip(codes, low, high)
    if is_hidden and not spare:
        return b.mul(b.sub(b.cast(codes, "float32"), zero_point), quantization.scale)
    return b.insert(half(ops.DequantizeLinear, codes, quantization.scale, spare if is_hidden else varying))[0]


def _integer_layer(
    b: Builder, layer: ops.WeightedLayer, quantization: Quantization, weights: QuantizedWeights
) -> Value:
    x, zero_point = layer.x, zero_point_of(quantization)
    parameters = b.const(quantization.scale, "float32"), b.const(zero_point, "uint8")
    given = x.produced_by(ops.DequantizeLinear)
    if given and given.x.dtype == "uint8" and (given.zero_point.array() == zero_point).all():
        x = b.op(ops.DequantizeLinear, given.x, *parameters) if given.scale.rank else x
    else:
        x = b.op(ops.DequantizeLinear, b.op(ops.QuantizeLinear, x, *parameters), *parameters)
    is_signed = weights.peak <= signed_limit(quantization)
    weight = (
        dequantized(b, weights, 0, "int8") if is_signed else dequantized(b, weights, weights.zero_point or 0, "uint8")
    )
    bias = layer.bias
    if bias and (isinstance(layer, ops.Conv) or x.rank == 2):
        units = simplest(weights.scales).astype("float32") * np.float32(quantization.scale)
        bias = b.op(IntegerBias, b.const(np.rint(bias.array() / units), "int32"), b.const(units, "float32"))
    return b.rebuild(layer, x, weight, bias)
