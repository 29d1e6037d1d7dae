"""Rules that choose a form which is quicker in onnxruntime."""

from __future__ import annotations

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.ir.ops.sampling import whole_factor
from mconv.ir.ops.windows import no_pads
from mconv.passes.op_patterns import Add, Div, Gather, Mish, Mul, PRelu, Resize, Softmax, Sub, Transpose
from mconv.passes.patterns import X, constant, only_use, rule
from mconv.passes.rules.weights import per_channel

_MAX_COLOURS = 4
_MIN_SIZE, _MIN_SOFTMAX_ROW, _MAX_SOFTMAX_CLASSES = 4096, 256, 256  # where the forms below begin to win
_MAX_FACTOR, _REACH = 8, 2  # of a bicubic resize, which looks so many pixels to each side
_OPERAND = constant("operand")
_STEP = Add(X, _OPERAND) | Sub(X, _OPERAND) | Mul(X, _OPERAND) | Div(X, _OPERAND) | Gather(X, _OPERAND, axis=3)


@rule(Transpose(only_use(_STEP).as_node("step"), perm=(0, 3, 1, 2)))
def preprocess_planes(b: Builder, node: ops.Transpose, step: Node, x: Value, operand: Value) -> Value | None:
    """onnxruntime takes the last axis in one go, so with the colours last it makes a call for each pixel."""
    if x.shape != step.y.shape or not dims.at_most(x.shape[3], _MAX_COLOURS):
        return None
    if isinstance(step, ops.Gather):
        return b.rebuild(step, b.transpose(x, node.perm), operand, axis=1) if operand.rank == 1 else None
    if any(size != 1 for size in operand.shape[:-1]):
        return None
    planes, operand = b.transpose(x, node.perm), b.reshape(operand, (1, -1, 1, 1))
    return b.rebuild(step, planes, operand)


@rule(PRelu(X, constant("slope")))
def prelu_to_relus(b: Builder, x: Value, slope: Value) -> Value | None:
    """onnxruntime's PRelu branches for each element, and leaves the blocked layout of the convolutions around it."""
    if x.rank != 4 or x.dtype != "float32" or dims.at_most(dims.product(x.shape[1:]), _MIN_SIZE):
        return None
    if x.produced_by(ops.DequantizeLinear) or not (slopes := per_channel(b, slope, x, 1)):
        return None
    # Only a factor for each channel keeps that layout.
    negated = b.op(ops.Mul, x, b.const(np.full((*slopes.shape, 1, 1), -1, "float32")))
    return b.add(b.op(ops.Relu, x), b.mul(b.op(ops.Relu, negated), b.op(ops.Neg, b.along(slopes, 0, 3))))


@rule(Softmax)
def softmax_by_planes(b: Builder, node: ops.Softmax) -> Value | None:
    """onnxruntime transposes the axis to the end, and then makes a call for each pixel."""
    x, axis = node.x, node.axis
    has_few_classes = isinstance(classes := x.shape[axis], int) and 1 < classes <= _MAX_SOFTMAX_CLASSES
    if not has_few_classes or dims.at_most(dims.product(x.shape[axis + 1 :]), _MIN_SOFTMAX_ROW - 1):
        return None
    if x.produced_by(ops.DequantizeLinear):
        return None
    powers = b.op(ops.Exp, b.sub(x, b.reduce(ops.ReduceMax, x, [axis])))
    return b.div(powers, b.reduce(ops.ReduceSum, powers, [axis]))


@rule(Mish(X))
def mish_from_sigmoid(b: Builder, x: Value) -> Value | None:
    """onnxruntime computes its softplus element by element. This form neither overflows nor cancels in fp16."""
    if dims.at_most(dims.product(x.shape), _MIN_SIZE) or x.produced_by(ops.DequantizeLinear):
        return None
    gate = b.op(ops.Sigmoid, x)
    share = b.mul(gate, b.sub(2, gate))
    return b.mul(x, b.div(share, b.sub(2, share)))


@rule(Resize(X, mode="cubic", exclude_outside=False))
def cubic_to_convolution(b: Builder, node: ops.Resize, x: Value) -> Value | None:
    """onnxruntime's bicubic kernel is slow. At a whole factor, each pixel of a block has a filter of its own."""
    if node.coordinates not in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):  # alike at a whole factor
        return None
    if x.rank != 4 or x.dtype != "float32" or node.resized_axes() != [2, 3] or x.produced_by(ops.DequantizeLinear):
        return None
    factor, across = map(whole_factor, x.shape[2:], node.sizes[2:])
    is_whole = factor == across and (node.scales is None or node.scales[2:] == (factor, factor))
    if not factor or not is_whole or factor > _MAX_FACTOR or dims.at_most(dims.product(node.sizes), _MIN_SIZE):
        return None
    positions = b.const(_REACH + (np.arange(factor) + 0.5) / factor - 0.5, "float32")
    taps = node.at_positions(b, b.const(np.eye(2 * _REACH + 1), "float32"), 0, positions, factor).array()
    filters = b.const(np.einsum("ai,bj->abij", taps, taps).reshape(factor**2, 1, *taps.shape[1:] * 2))
    planes = b.pad(b.reshape(x, (x.shape[0] * x.shape[1], 1, *x.shape[2:])), [(_REACH, _REACH)] * 2, "edge")
    blocks = b.op(ops.Conv, planes, filters, strides=(1, 1), dilations=(1, 1), pads=no_pads(2))
    return b.reshape(b.op(ops.DepthToSpace, blocks, blocksize=factor, mode="DCR"), node.y.shape)


RULES = preprocess_planes, prelu_to_relus, softmax_by_planes, mish_from_sigmoid, cubic_to_convolution
