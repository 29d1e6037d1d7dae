"""Rules that fold pads, scales and biases into convolutions and dense layers."""

from __future__ import annotations

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.passes.rewrite import Rewriter, both_orders, rule

_LARGEST_MOVED_BIAS = 1e3  # it must not overflow where a device computes in fp16


def per_channel(b: Builder, operand: Value, like: Value, axis: int) -> Value | None:
    """A constant as a vector along one axis of `like`, if it varies along no other."""
    channels = like.shape[axis]
    if operand.const is None or operand.rank > like.rank or not isinstance(channels, int):
        return None
    shape = (1,) * (like.rank - operand.rank) + operand.shape
    if shape[axis] not in (1, channels) or shape[axis] != operand.const.size:
        return None
    vector = b.expand(b.reshape(operand, (-1,)), (channels,))
    return b.const(vector.const)


def _channel_axis(node: Node) -> int:
    return node.y.rank - 1 if isinstance(node, ops.Linear) else 1


@rule(ops.MatMul)
def recognize_linear(b: Rewriter, node: ops.MatMul) -> Value | None:
    x, weight = node.inputs
    if weight.const is None or weight.dtype != "float32" or dims.product(weight.shape[:-2]) != 1:
        return None
    y = b.op(ops.Linear, x, b.transpose(b.reshape(weight, weight.shape[-2:]), (1, 0)), None)
    return b.reshape(y, node.y.shape)


@rule(ops.Add)
def fold_bias(b: Rewriter, node: ops.Add) -> Value | None:
    for y, operand in both_orders(node):
        layer = b.single_use_producer(y, ops.WeightedLayer) if operand.const else None
        if layer and (bias := per_channel(b, operand, y, _channel_axis(layer))):
            x, weight, old = layer.inputs
            if old is None or old.const:
                return b.rebuild(layer, x, weight, b.add(old, bias) if old else bias)
    return None


@rule(ops.Mul)
def fold_scale(b: Rewriter, node: ops.Mul) -> Value | None:
    for y, operand in both_orders(node):
        layer = b.single_use_producer(y, ops.Conv, ops.Linear) if operand.const else None
        if layer and (scale := per_channel(b, operand, y, _channel_axis(layer))):
            x, weight, bias = layer.inputs
            if _may_change(b, weight):
                scaled = b.mul(weight, b.along(scale, 0, weight.rank))
                return b.rebuild(layer, x, scaled, bias and b.mul(bias, scale))
    return None


@rule(ops.Add)
def fold_bias_past_scale(b: Rewriter, node: ops.Add) -> Value | None:
    """Where compressed weights could not take a scale, the bias after it can still go before it."""
    for scaled, operand in both_orders(node):
        product = b.single_use_producer(scaled, ops.Mul) if operand.const and scaled.shape == node.y.shape else None
        for y, factor in both_orders(product) if product else ():
            layer = b.single_use_producer(y, ops.Conv, ops.Linear) if y.shape == scaled.shape else None
            shift, scale = (layer and per_channel(b, value, y, _channel_axis(layer)) for value in (operand, factor))
            if layer and shift and scale and np.abs((bias := b.div(shift, scale)).array()).max() < _LARGEST_MOVED_BIAS:
                x, weight, old = layer.inputs
                return b.mul(b.rebuild(layer, x, weight, b.add(old, bias) if old else bias), factor)
    return None


def _may_change(b: Rewriter, weight: Value) -> bool:
    """Compressed weights would have to be rounded again or grow, and shared ones be stored twice."""
    return (
        weight.const is not None
        and weight.const.storage_form is weight.const
        and not weight.producer
        and b.uses[weight] <= 1
    )


@rule(ops.BatchNormalization)
def fold_batch_norm(b: Rewriter, node: ops.BatchNormalization) -> Value | None:
    layer = b.single_use_producer(node.x, ops.Conv, ops.Linear)
    if (
        not layer
        or _channel_axis(layer) != 1
        or not _may_change(b, layer.inputs[1])
        or any(value.const is None for value in node.inputs[1:])
    ):
        return None
    (x, weight, bias), (gain, shift) = layer.inputs, node.as_affine(b)
    scaled = b.mul(weight, b.along(gain, 0, weight.rank))
    return b.rebuild(layer, x, scaled, b.add(b.mul(bias, gain), shift) if bias else shift)


@rule(ops.Conv)
def fold_pad(b: Rewriter, node: ops.Conv) -> Value | None:
    pad = b.single_use_producer(node.x, ops.Pad)
    if not pad or (pad.mode, pad.value, pad.pads[:2]) != ("constant", 0, ((0, 0), (0, 0))):
        return None
    if not pad.has_static_pads() or not node.has_static_pads():
        return None
    pads = tuple((a[0] + other[0], a[1] + other[1]) for a, other in zip(pad.pads[2:], node.pads))
    return b.rebuild(node, pad.x, node.weight, node.bias, pads=pads)
