"""Scales and shifts that a pass leaves between layers, and the rules that merge them into their neighbours."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mconv.analysis.quantizers import VALUES_IN_8_BITS, simplest
from mconv.converters.ncnn.own_ops import Affine
from mconv.converters.ncnn.weights import MIN_TABLE_WEIGHTS
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import FP16_MAX, Array
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.ir.ops.linear import Int8
from mconv.passes.op_patterns import (
    Add,
    DepthToSpace,
    Div,
    LeakyRelu,
    Mul,
    Relu,
    Reshape,
    Sub,
    Transpose,
    WeightedLayer,
)
from mconv.passes.patterns import ANY, CONSTANT, OpPattern, X, constant, only_use, optional, rule
from mconv.passes.quantized import bias_of
from mconv.passes.rules.norms import as_batch_norm
from mconv.passes.rules.weights import as_vector, channel_axis

_MIN_TABLE_ROW = 16  # a shorter row saves less than the layer that scales it takes
_CANCELLED = 1e-9  # what float64 leaves of numbers that cancel


AFFINE = OpPattern(Affine)


def affine(b: Builder, x: Value, scale: Array | float, shift: Array | float = 0) -> Value:
    if inner := x.produced_by(Affine):
        inner_scale, inner_shift = inner.numbers()
        total = inner_shift * scale + shift
        x, scale, shift = inner.x, inner_scale * scale, np.where(np.abs(total) < _CANCELLED * np.abs(shift), 0, total)
    scale = np.where(np.abs(np.abs(scale) - 1) < _CANCELLED, np.sign(scale), scale)
    if (scale == 1).all() and not np.any(shift):
        return x
    return b.op(Affine, x, b.const(simplest(scale)), b.const(simplest(shift)))


@rule(AFFINE(OpPattern(Affine).as_value("x"), constant("scale"), constant("shift")))
def merge_affines(b: Builder, x: Value, scale: Value, shift: Value) -> Value:
    return affine(b, x, scale.array(), shift.array())


_ARITHMETIC = Mul(X, constant("operand")) | Add(X, constant("operand"))
_ARITHMETIC = _ARITHMETIC | Sub(X, constant("operand")) | Div(X, constant("operand"))


@rule(AFFINE(only_use(_ARITHMETIC).as_node("step"), constant("scale"), constant("shift")))
def absorb_arithmetic(b: Builder, step: Node, x: Value, operand: Value, scale: Value, shift: Value) -> Value | None:
    shapes = [value.shape for value in (operand, scale, shift)]
    if x.shape != step.y.shape or sum(size != 1 for size in b.broadcast_shape(*shapes)) > 1:
        return None
    numbers = operand.array().astype("float64")
    if not np.isfinite(numbers).all() or (isinstance(step, ops.Div) and not numbers.all()):
        return None
    if isinstance(step, ops.Add | ops.Sub):
        before = affine(b, x, 1, numbers if isinstance(step, ops.Add) else -numbers)
    else:
        before = affine(b, x, numbers if isinstance(step, ops.Mul) else 1 / numbers)
    return affine(b, before, scale.array(), shift.array())


_SCALABLE = only_use(AFFINE | WeightedLayer).as_value("x")


@rule(AFFINE(only_use(Relu(_SCALABLE) | LeakyRelu(_SCALABLE)).as_node("relu"), constant("scale"), constant("shift")))
def scale_before_relu(b: Builder, relu: Node, x: Value, scale: Value, shift: Value) -> Value | None:
    """There the scale joins a layer for nothing."""
    signs, sizes = simplest(np.sign(scale.array())), np.abs(scale.array())
    if signs.ndim or not signs or shift.rank or (sizes == 1).all():
        return None
    return affine(b, b.rebuild(relu, affine(b, x, sizes)), signs, shift.array())


@rule(
    AFFINE(only_use(Reshape(X) | Transpose(X) | DepthToSpace(X)).as_node("move"), constant("scale"), constant("shift"))
)
def scale_before_moving(b: Builder, move: Node, x: Value, scale: Value, shift: Value) -> Value | None:
    return None if scale.rank or shift.rank else b.rebuild(move, affine(b, x, scale.array(), shift.array()))


def int8_filters(b: Builder, int8: Int8) -> Value:
    """The float weights of a convolution that these stand for."""
    return b.mul(b.const(int8.values.astype("float32")), int8.scales.reshape(-1, 1, 1, 1))


def suits_table(shape: dims.Shape) -> bool:
    """Whether such weights should keep one scale for all rows, so that the file can hold them as a table."""
    return dims.at_most(MIN_TABLE_WEIGHTS, dims.product(shape)) and dims.at_most(
        _MIN_TABLE_ROW, dims.product(shape[1:])
    )


_LAYER = only_use(WeightedLayer(ANY, CONSTANT, optional(CONSTANT))).as_node("layer")


@rule(AFFINE(_LAYER, CONSTANT, CONSTANT))
def fold_affine(b: Builder, node: Affine, layer: ops.WeightedLayer) -> Value | None:
    scale, shift = (as_vector(numbers, layer.y, channel_axis(layer)) for numbers in node.numbers())
    if scale is None or shift is None:
        return None
    bias = b.const(bias_of(layer) * scale + shift, "float32")
    if layer.int8:
        int8 = replace(layer.int8, scales=layer.int8.scales * scale)
        return b.rebuild(layer, layer.x, int8_filters(b, int8), bias, int8=int8)
    if (factors := _weight_factors(b, layer, simplest(scale))) is None or np.abs(bias.array()).max() > FP16_MAX:
        return None
    return b.rebuild(layer, layer.x, b.mul(layer.weight, factors), bias if bias.array().any() else None)


def _weight_factors(b: Builder, layer: ops.WeightedLayer, scale: Array) -> Array | None:
    """The scale of a float layer's results, shaped for its weights, if it neither makes them grow nor overflow."""
    weights = layer.weight.const
    assert weights
    if weights.storage_form is not weights or layer.weight.use_count > 1:
        return None
    axis = int(isinstance(layer, ops.ConvTranspose))
    if scale.ndim:
        if suits_table(weights.shape) or (axis and weights.shape[axis] != scale.size):
            return None
        scale = scale.reshape(-1, *[1] * (layer.weight.rank - axis - 1))
    peak = max(float(np.abs(chunk).max()) for chunk in weights.chunks())
    return scale if peak * np.abs(scale).max() * VALUES_IN_8_BITS < FP16_MAX else None


@rule(AFFINE(ANY, CONSTANT, CONSTANT))
def spell_out_affine(b: Builder, node: Affine) -> Value:
    """As a batch norm where that makes one pass of two."""
    scale, shift = node.numbers()
    has_two_passes = shift.any() and (scale.ndim or abs(scale) != 1)
    return (as_batch_norm(b, node.x, scale, shift) if has_two_passes else None) or node.expand(b)


# Each set would hide what the one before it looks for.
MERGING_RULES = (merge_affines, scale_before_moving, absorb_arithmetic, scale_before_relu)
FOLDING_RULES = (fold_affine,)
SPELLING_RULES = (spell_out_affine,)
