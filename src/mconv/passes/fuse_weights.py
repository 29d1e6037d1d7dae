"""Rules that fold pads, scales and biases into convolutions and dense layers."""

from __future__ import annotations

import numpy as np

from mconv.ir import dims
from mconv.ir.builder import Builder
from mconv.ir.graph import Node, Value
from mconv.ir.ops.normalization import batch_norm_affine
from mconv.ir.ops.windows import has_static_pads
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
    return node.y.rank - 1 if node.op == "Linear" else 1


@rule("MatMul")
def recognize_linear(b: Rewriter, node: Node) -> Value | None:
    x, weight = node.inputs
    if weight.const is None or weight.dtype != "float32" or dims.product(weight.shape[:-2]) != 1:
        return None
    y = b.op("Linear", x, b.transpose(b.reshape(weight, weight.shape[-2:]), (1, 0)), None)
    return b.reshape(y, node.y.shape)


@rule("Add")
def fold_bias(b: Rewriter, node: Node) -> Value | None:
    for y, operand in both_orders(node):
        layer = b.single_use_producer(y, "Conv", "ConvTranspose", "Linear") if operand.const else None
        if layer and (bias := per_channel(b, operand, y, _channel_axis(layer))):
            x, weight, old = layer.inputs
            if old is None or old.const:
                return b.op(layer.op, x, weight, b.add(old, bias) if old else bias, **layer.attrs)
    return None


@rule("Mul")
def fold_scale(b: Rewriter, node: Node) -> Value | None:
    for y, operand in both_orders(node):
        layer = b.single_use_producer(y, "Conv", "Linear") if operand.const else None
        if layer and (scale := per_channel(b, operand, y, _channel_axis(layer))):
            x, weight, bias = layer.inputs
            if _may_change(b, weight):
                scaled = b.mul(weight, b.along(scale, 0, weight.rank))
                return b.op(layer.op, x, scaled, bias and b.mul(bias, scale), **layer.attrs)
    return None


@rule("Add")
def fold_bias_past_scale(b: Rewriter, node: Node) -> Value | None:
    """Where compressed weights could not take a scale, the bias after it can still go before it."""
    for scaled, operand in both_orders(node):
        product = b.single_use_producer(scaled, "Mul") if operand.const and scaled.shape == node.y.shape else None
        for y, factor in both_orders(product) if product else ():
            layer = b.single_use_producer(y, "Conv", "Linear") if y.shape == scaled.shape else None
            shift, scale = (layer and per_channel(b, value, y, _channel_axis(layer)) for value in (operand, factor))
            if layer and shift and scale and np.abs((bias := b.div(shift, scale)).array()).max() < _LARGEST_MOVED_BIAS:
                x, weight, old = layer.inputs
                return b.mul(b.op(layer.op, x, weight, b.add(old, bias) if old else bias, **layer.attrs), factor)
    return None


def _may_change(b: Rewriter, weight: Value) -> bool:
    """Compressed weights would have to be rounded again or grow, and shared ones be stored twice."""
    return (
        weight.const is not None
        and weight.const.storage_form is weight.const
        and not weight.producer
        and b.uses[weight] <= 1
    )


@rule("BatchNormalization")
def fold_batch_norm(b: Rewriter, node: Node) -> Value | None:
    layer = b.single_use_producer(node.x, "Conv", "Linear")
    if (
        not layer
        or _channel_axis(layer) != 1
        or not _may_change(b, layer.inputs[1])
        or any(value.const is None for value in node.inputs[1:])
    ):
        return None
    (x, weight, bias), (gain, shift) = layer.inputs, batch_norm_affine(b, node)
    return b.op(
        layer.op,
        x,
        b.mul(weight, b.along(gain, 0, weight.rank)),
        b.add(b.mul(bias, gain), shift) if bias else shift,
        **layer.attrs,
    )


@rule("Conv")
def fold_pad(b: Rewriter, node: Node) -> Value | None:
    pad = b.single_use_producer(node.x, "Pad")
    if not pad or (pad.mode, pad.value, pad.pads[:2]) != ("constant", 0, ((0, 0), (0, 0))):
        return None
    if not has_static_pads(pad) or not has_static_pads(node):
        return None
    pads = tuple((a[0] + other[0], a[1] + other[1]) for a, other in zip(pad.pads[2:], node.pads))
    return b.op("Conv", pad.x, *node.inputs[1:], **node.attrs | {"pads": pads})
