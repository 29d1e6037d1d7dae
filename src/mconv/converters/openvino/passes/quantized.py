"""Gives a quantised model a form that OpenVINO's default int8 transformations compute rightly on every processor.

They run in any model with a FakeQuantize, and give an int8 kernel to each product whose input they can trace back to
8 bits. So such a product either gets weights that cannot saturate, or an input that they cannot trace.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import reduce

from mconv.analysis.quantizers import (
    VALUES_IN_8_BITS,
    QuantizedValues,
    QuantizedWeights,
    Quantizer,
    picks_elements,
    quantizer_of,
)
from mconv.converters.openvino import quirks
from mconv.converters.profile import Findings, Profile
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import bits
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node, Type
from mconv.ir.quantization import Quantization
from mconv.ir.tensors import transposed
from mconv.passes.driver import RuleSet
from mconv.passes.quantized import MAX_SIGNED_WEIGHT, clamped, is_depthwise, names_of, swapped, weights_of
from mconv.passes.rewriter import Rewriter, sweep
from mconv.passes.rules.quantization import PAIRING_RULES
from mconv.support.notes import note

_MAX_PARTS = 4  # each is a pass over the result


class IntegerWeights(Node):
    """values * scale for values in int8, which is not folded however small it is.

    With a `split_axis`, each value becomes two of at most 7 bits that add up to it, in the two halves of that axis.
    """

    values: Value
    scale: Value
    _: KW_ONLY
    split_axis: int | None = None

    def infer(self, b: Builder) -> Type:
        shape, axis = self.values.shape, self.split_axis
        return shape if axis is None else dims.with_axis(shape, axis, 2 * shape[axis]), "float32"


class KeepFloat(Node):
    """Its input, behind a layer that the int8 transformations do not look through."""

    x: Value

    def infer(self, b: Builder) -> Type:
        return self.x.shape, self.x.dtype


def to_safe_int8(graph: Graph, profile: Profile, findings: Findings) -> None:
    RuleSet(PAIRING_RULES, enters_bodies=False)(graph)
    forms = _Forms(graph, profile)
    findings.inexact_layers = names_of(graph, {*forms.integer, *forms.quantizers})
    if profile.compressed_weights == "fast" and any(_may_saturate(*pair) for pair in forms.integer.items()):
        note("with --compressed-weights fast, the int8 layers are not for x86 without VNNI, where they saturate")
    sweep(graph, forms.replacement)
    _keep_the_rest_float(graph)


class _Forms(QuantizedValues):
    """What each quantiser and layer becomes. It is decided on the graph as it was."""

    def __init__(self, graph: Graph, profile: Profile) -> None:
        self.graph, self.profile = graph, profile
        # Those whose results may stay in 8 bits.
        self.quantizers: set[Node] = set()
        super().__init__(graph)
        layers = (node for node in graph.nodes if isinstance(node, ops.WeightedLayer) and self._has_int8_input(node))
        self.integer = {layer: weights for layer in layers if (weights := self._integer_weights(layer))}
        self.in_parts = {layer for layer in self.integer if len(self._parts(layer)) > 1}

    def _quantization_after(self, node: Node) -> Quantization | None:
        if quantizer := quantizer_of(node):
            if self.profile.needs_exact(node) or not self._suits_int8(node, quantizer):
                return None
            self.quantizers.add(node)
        if isinstance(node, ops.Relu) and node.x.quantization and not self._is_unsigned(node.x):
            return None  # the transformations stop there
        if isinstance(node, ops.Gather):
            return None  # they would misplace the axis of a scale there
        return super()._quantization_after(node)

    def _suits_int8(self, node: Node, quantizer: Quantizer) -> bool:
        quantization = quantizer.result
        # The transformations would round a zero point to one of the 256 integers.
        if (
            quantization.offset.any()
            or (quantization.lowest > 0).any()
            or (quantization.lowest <= -VALUES_IN_8_BITS).any()
        ):
            return False
        if isinstance(node, ops.FakeQuantize) or node.y in self.weighted or self.profile.precision == "int8":
            return True
        # Its ties count. FakeQuantize rounds them to an even distance from its low end, and QuantizeLinear from 0.
        return not ((quantizer.shift - quantization.lowest) % 2).any()

    def _has_int8_input(self, layer: ops.WeightedLayer) -> bool:
        if is_depthwise(layer) and layer.x.rank <= 4 and layer.x.producer in self.quantizers:
            return True  # with a scale for each channel, too
        parts = self._parts(layer)
        takes_signed = isinstance(layer, ops.ConvTranspose) or (isinstance(layer, ops.Conv) and layer.x.rank > 4)
        needs_unsigned = takes_signed and self.profile.has(quirks.SIGNED_INPUT_HALVES_WEIGHTS)
        return all(x.quantization and (not needs_unsigned or self._is_unsigned(x)) for x in parts)

    def _parts(self, layer: ops.WeightedLayer) -> Sequence[Value]:
        """Its input, or the runs of channels with scales of their own, which the transformations would round again."""
        concat = layer.x.produced_by(ops.Concat)
        if layer.x.quantization or not concat or not isinstance(layer, ops.Conv):
            return [layer.x]
        is_plain = concat.axis == layer.group == 1 and all(isinstance(x.shape[1], int) for x in concat.parts)
        return concat.parts if is_plain and len(concat.parts) <= _MAX_PARTS else [layer.x]

    def _integer_weights(self, layer: ops.WeightedLayer) -> QuantizedWeights | None:
        """The weights for an int8 kernel, if the layer can have one."""
        if (
            self.profile.precision in ("fp16", "fp32")
            or self.profile.keeps_float(layer)
            or self.profile.needs_exact(layer)
        ):
            return None
        if not (weights := weights_of(layer)) or not weights.fits(-128, 127):
            return None
        return None if getattr(layer, "group", 1) > 1 and self._must_split(layer, weights) else weights

    def _is_unsigned(self, x: Value) -> bool:
        """Whether its quantisers start at 0."""
        if quantizer := quantizer_of(x.producer):
            return not quantizer.result.lowest.any()
        assert x.producer
        return all(self._is_unsigned(value) for value in x.producer.operands() if value.quantization)

    def _must_split(self, layer: ops.WeightedLayer, weights: QuantizedWeights) -> bool:
        is_for_all = self.profile.has(quirks.INT8_SUMS_SATURATE) and self.profile.compressed_weights != "fast"
        return is_for_all and _may_saturate(layer, weights)

    def replacement(self, b: Rewriter, node: Node) -> Value | None:
        if isinstance(node, ops.WeightedLayer) and node in self.integer:
            concat, weights = node.x.produced_by(ops.Concat), self.integer[node]
            parts = concat.parts if concat and node in self.in_parts else [node.x]
            return _integer_layer(b, node, parts, weights, self._must_split(node, weights))
        quantizer = quantizer_of(node)
        if not quantizer or node not in self.quantizers:
            is_quantizer = quantizer or isinstance(node, ops.FakeQuantize)
            return b.op(KeepFloat, b.rebuild(node, *node.inputs)) if is_quantizer else None
        is_ready = isinstance(node, ops.FakeQuantize) and node.levels == VALUES_IN_8_BITS
        return None if is_ready else _fake_quantize(b, quantizer)


def _may_saturate(layer: ops.WeightedLayer, weights: QuantizedWeights) -> bool:
    return weights.peak > MAX_SIGNED_WEIGHT and not is_depthwise(layer)


def _fake_quantize(b: Builder, quantizer: Quantizer) -> Value:
    """One with 256 quantised values, as the transformations miss the zero point of one with 255."""
    x, quantization = quantizer.x, quantizer.result
    ends = quantization.lowest, quantization.lowest + VALUES_IN_8_BITS - 1
    low, high, highest_kept = (
        (integer - quantizer.shift) / quantizer.gain for integer in (*ends, quantization.highest)
    )
    if (quantization.highest < ends[1]).any():
        x = clamped(b, x, low, highest_kept)
    limits = low, high, *(integer * quantization.scale for integer in ends)
    return b.op(ops.FakeQuantize, x, *(b.const(limit, "float32") for limit in limits), levels=VALUES_IN_8_BITS)


def _integer_layer(
    b: Rewriter, layer: ops.WeightedLayer, parts: Sequence[Value], weights: QuantizedWeights, is_split: bool
) -> Value:
    """The sum of a layer on each part of the input. A split one reads its part twice, for the halves of its weights."""
    values, rank = weights.integers("int8"), layer.weight.rank
    scale, weight_axis = weights.scales.reshape(-1, *[1] * (rank - 1)), 1
    if isinstance(layer, ops.ConvTranspose):
        values, scale, weight_axis = transposed(values, swapped(rank)), scale.swapaxes(0, 1), 0
    axis = layer.x.rank - 1 if isinstance(layer, ops.Linear) else 1
    start: dims.Dim = 0
    results = []
    for x in parts:
        stop = start + x.shape[axis] if len(parts) > 1 else values.shape[weight_axis]
        if (key := (layer.weight, weight_axis, start, stop, is_split)) not in b.seen:
            operands = b.slice(b.const(values), weight_axis, start, stop), b.const(scale, "float32")
            b.seen[key] = b.op(IntegerWeights, *operands, split_axis=weight_axis if is_split else None)
        if is_split and (x, axis) not in b.seen:
            b.seen[x, axis] = b.concat([x, x], axis)
        results.append(b.rebuild(layer, b.seen[x, axis] if is_split else x, b.seen[key], None if start else layer.bias))
        start = stop
    return reduce(b.add, results)


def _keep_the_rest_float(graph: Graph) -> None:
    b, nodes, graph.nodes = Builder(graph), graph.nodes, []
    # The values that the transformations may hold in 8 bits, and the floats that stand in for values.
    traced = {value for value in graph.inputs if bits(value.dtype) == 8}
    floats: dict[Value | None, Value] = {}
    for node in nodes:
        variables = dict.fromkeys(value for value in node.operands() if value.const is None)
        given = [value for value in variables if value in traced]
        passes_on = _passes_on_8_bits(node, len(variables))
        if isinstance(node, ops.FakeQuantize) or any(bits(y.dtype) == 8 for y in node.outputs) or (given and passes_on):
            traced.update(node.outputs)
        elif not _takes_8_bits(node):
            b.origins = node.origins
            # These two go wrong on any scale that reaches them, even that of an int8 layer's sums: the one by
            # quirks.TRANSPOSED_MISREADS_ZERO_POINT, and the other as its epsilon is not scaled along.
            hidden = variables if isinstance(node, ops.ConvTranspose | ops.Normalization) else given
            floats |= {x: b.op(KeepFloat, x) for x in hidden if x.dtype == "float32" and x not in floats}
            node.inputs = [floats.get(value, value) if value in hidden else value for value in node.inputs]
        graph.nodes.append(node)


def _passes_on_8_bits(node: Node, variables: int) -> bool:
    """Whether the transformations rightly move a scale and a zero point past it, or take it into them."""
    if isinstance(node, ops.Add | ops.Sub | ops.Mul | ops.Div):
        return variables == 1
    if isinstance(node, ops.Gather):
        return False
    return picks_elements(node) or isinstance(node, ops.Concat | ops.Relu | ops.Cast | ops.DequantizeLinear)


def _takes_8_bits(node: Node) -> bool:
    """Whether it rightly makes floats of them. A Clip, a Pad or an average would round, or miss the zero point."""
    if isinstance(node, ops.WeightedLayer):
        return node.weight.produced_by(IntegerWeights) is not None
    return isinstance(node, KeepFloat | ops.Binary | ops.Unary) and not isinstance(node, ops.Clip)
