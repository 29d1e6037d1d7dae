"""Gives a quantised model ncnn's int8 layers, and makes its other roundings cheap.

An int8 layer takes the numbers from -127 to 127 and has no zero point. So it gets the source's integers less a centre,
which its bias makes up for. Every scale is first left as an Affine, and later joins a layer where it can.
docs/internals/quantization.md has the rules.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mconv.analysis.quantizers import (
    VALUES_IN_8_BITS,
    QuantizedWeights,
    Quantizer,
    quantizer_of,
)
from mconv.converters.ncnn.own_ops import Affine
from mconv.converters.ncnn.passes.affine import affine, int8_filters, suits_table
from mconv.converters.profile import Findings, Profile
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.ir.ops.linear import Int8
from mconv.ir.ops.windows import no_pads
from mconv.ir.quantization import Quantization
from mconv.passes.driver import RuleSet
from mconv.passes.quantized import (
    Survey,
    as_channels,
    bias_of,
    clamped,
    factors_after,
    names_of,
    swapped,
)
from mconv.passes.rewriter import sweep
from mconv.passes.rules.quantization import PAIRING_RULES

_MAX_CODE = 127
# With fewer input channels or dense weights than this, ncnn's float kernels are as fast.
_MIN_CHANNELS, _MIN_DENSE_WEIGHTS = 8, 256 * 256


class _Coding(NamedTuple):
    """How an int8 layer sees quantised values: as the codes sign * (integer - centre).

    With 256 integers, the end that is further from 0 falls on its neighbour. The sign keeps the code of 0 from being
    negative, as quirks.INT8_PAD_SPILLS_SIGN needs.
    """

    centre: float
    sign: int

    @classmethod
    def of(cls, quantization: Quantization) -> _Coding:
        lowest, highest = min(float(quantization.lowest), 0), max(float(quantization.highest), 0)
        if highest > _MAX_CODE:
            centre = min(highest - _MAX_CODE, lowest + _MAX_CODE)
        else:
            centre = max(min(lowest + _MAX_CODE, 0), highest - _MAX_CODE)
        return cls(centre, -1 if centre > 0 else 1)

    def code(self, integer: Array | float) -> float:
        return self.sign * (float(integer) - self.centre)


def _lost_values(quantization: Quantization) -> float:
    coding = _Coding.of(quantization)
    return max(abs(coding.code(quantization.lowest)), abs(coding.code(quantization.highest)), _MAX_CODE) - _MAX_CODE


def lower_quantization(graph: Graph, profile: Profile, findings: Findings) -> None:
    RuleSet(PAIRING_RULES, enters_bodies=False)(graph)
    lowering = _Lowering(graph, profile)
    findings.inexact_layers = names_of(graph, {*lowering.int8_inputs, *lowering.quantizers})
    sweep(graph, lowering.replacement)


class _Lowering(Survey):
    """What each quantiser and layer becomes. It is decided on the graph as it was."""

    def __init__(self, graph: Graph, profile: Profile) -> None:
        super().__init__(graph, profile.float_layers)
        free = [node for node in graph.nodes if not profile.needs_exact(node)]
        self.int8_inputs: dict[Node, Quantization] = {
            node: quantization
            for node in free
            if isinstance(node, ops.WeightedLayer)
            and (quantization := node.x.quantization)
            and self._can_be_int8(node, quantization)
        }
        # On plain inputs the ties count, and the writer's own form of a quantiser keeps them.
        self.quantizers = {
            node for node in free if quantizer_of(node) and (node in self.idle or node.y in self.weighted)
        }
        self._codes: dict[Value, Value] = {}

    def _can_be_int8(self, node: ops.WeightedLayer, quantization: Quantization) -> bool:
        weights = self.weights.get(node)
        if weights is None or not weights.fits(-_MAX_CODE - 1, _MAX_CODE):
            return False
        if _lost_values(quantization) > (
            1 if node.x in self.weighted else 0
        ):  # an image often lies at the ends of its range
            return False
        if isinstance(node, ops.Linear):
            return weights.weights.size >= _MIN_DENSE_WEIGHTS
        # ncnn's grouped int8 kernels are several times slower than its float ones.
        if not isinstance(node, ops.Conv) or node.group > 1 or node.x.rank > 4:
            return False
        if node.pads != no_pads(len(node.pads)) and (
            quantization.offset or (_Coding.of(quantization).centre and not node.has_plain_pads())
        ):
            return False
        return weights.weights.shape[1] >= _MIN_CHANNELS

    def replacement(self, b: Builder, node: Node) -> Value | None:
        if isinstance(node, ops.WeightedLayer):
            if node in self.int8_inputs:
                return self._int8_layer(b, node)
            return _float_layer(b, node, self.weights[node]) if node in self.weights else None
        if node not in self.quantizers or not (quantizer := quantizer_of(node)):
            return None
        if node in self.idle:
            return quantizer.x
        quantizer = quantizer.with_clamps()
        quantization = quantizer.result
        if all(user in self.int8_inputs for user in node.y.consumers) and _is_free_of_ties(quantizer.x):
            return _left_to_int8_layers(b, quantizer)
        integers = clamped(
            b, affine(b, quantizer.x, quantizer.gain, quantizer.shift), quantization.lowest, quantization.highest
        )
        return affine(b, b.op(ops.Round, integers), quantization.scale, quantization.offset * quantization.scale)

    def _int8_layer(self, b: Builder, node: ops.WeightedLayer) -> Value:
        quantization, weights = self.int8_inputs[node], self.weights[node]
        coding = _Coding.of(quantization)
        middle = coding.centre + quantization.offset
        if node.x not in self._codes:
            self._codes[node.x] = affine(b, node.x, coding.sign / quantization.scale, -coding.sign * middle)
        scales = weights.scales * quantization.scale
        int8 = Int8(weights.integers("int8"), scales * coding.sign, 1.0)
        bias = b.const(bias_of(node) + scales * middle * weights.sums, "float32")
        return _int8_convolution(b, node, self._codes[node.x], coding.code(0), int8, bias)


def _is_free_of_ties(x: Value) -> bool:
    """Whether it is a layer's result. Sums and means of a few integers are often ties, which ncnn rounds outwards."""
    while (node := x.produced_by(Affine, ops.Unary, ops.PRelu, ops.Binary)) and not isinstance(node, ops.Round):
        variables = [value for value in node.operands() if value.const is None]
        if len(variables) != 1:
            return False
        x = variables[0]
    return x.produced_by(ops.WeightedLayer) is not None


def _left_to_int8_layers(b: Builder, quantizer: Quantizer) -> Value:
    """The result of a quantiser before its rounding, for layers that round and saturate their input themselves."""
    quantization = quantizer.result
    coding = _Coding.of(quantization)
    codes = affine(b, quantizer.x, coding.sign * quantizer.gain, coding.sign * (quantizer.shift - coding.centre))
    low, high = sorted((coding.code(quantization.lowest), coding.code(quantization.highest)))
    if low > -_MAX_CODE or high < _MAX_CODE:
        codes = b.clip(codes, low, high)
    return affine(
        b, codes, coding.sign * quantization.scale, (coding.centre + quantization.offset) * quantization.scale
    )


def _int8_convolution(b: Builder, node: ops.WeightedLayer, codes: Value, zero: float, int8: Int8, bias: Value) -> Value:
    """The layer as a convolution of images, since ncnn's other int8 kernels are slow or missing."""
    count, channels, *kernel = int8.values.shape
    int8 = replace(int8, values=int8.values.reshaped((count, channels, *[1] * (2 - len(kernel)), *kernel)))
    filters = int8_filters(b, int8)
    if isinstance(node, ops.Conv):
        ones, images = (1,) * (4 - codes.rank), b.unsqueeze(codes, 2) if codes.rank == 3 else codes
        window = {"strides": ones + node.strides, "dilations": ones + node.dilations}
        pads = no_pads(len(ones)) + node.pads
        if zero:  # as a layer of its own, since Vulkan has no int8 convolution with a pad value
            images, pads = b.pad(images, pads, value=zero), no_pads(2)
        return b.reshape(b.rebuild(node, images, filters, bias, pads=pads, int8=int8, **window), node.y.shape)
    rows = dims.product(codes.shape[:-1])
    images = b.reshape(b.transpose(b.reshape(codes, (rows, codes.shape[-1])), (1, 0)), (1, codes.shape[-1], 1, rows))
    y = b.op(ops.Conv, images, filters, bias, strides=(1, 1), dilations=(1, 1), pads=no_pads(2), int8=int8)
    return b.reshape(b.transpose(b.reshape(y, (count, rows)), (1, 0)), node.y.shape)


def _float_layer(b: Builder, node: ops.WeightedLayer, weights: QuantizedWeights) -> Value:
    """The exact form. Its weights have one scale for all rows, so that the file can hold them as a table."""
    x, scales = node.x, weights.scales
    inner = x.produced_by(Affine)
    if inner and not inner.shift.array().any() and (factors := factors_after(node, inner.scale.array())) is not None:
        x, scales = inner.x, scales * factors
    # For fp16: the results stay near their own size, and a power of 2 rounds no weight.
    unit = 2.0 ** np.rint(np.log2(np.abs(scales).max()))
    is_one_range = weights.highest.max() - weights.lowest.min() < VALUES_IN_8_BITS
    needs_zero_points = not is_one_range and suits_table(weights.weights.shape) and getattr(node, "group", 1) == 1

    def product(integers: Value) -> Value:
        filters = b.const(b.mul(integers, unit).const)
        if isinstance(node, ops.ConvTranspose):
            filters = b.transpose(filters, swapped(filters.rank))
        return b.rebuild(node, x, filters, None)

    if needs_zero_points:  # each row has its own, so what they take away is a multiple of the input's sum
        zero_points = -weights.lowest - VALUES_IN_8_BITS // 2
        sums = product(b.const(np.ones((1, *weights.weights.shape[1:])), "float32"))
        y = b.sub(
            product(b.const(weights.integers("float32", zero_points))), b.mul(sums, as_channels(zero_points, node))
        )
    else:
        y = product(b.const(weights.integers("float32")))
    return affine(b, y, as_channels(scales / unit, node), as_channels(bias_of(node), node))
