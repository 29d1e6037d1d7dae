"""Quantisation."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mconv.ir.dtypes import Array
from mconv.ir.graph import Node, Value
from mconv.ir.ops.registry import Type, defines, expands

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


def _dequantize(node: Node, codes: Array, scale: Array, zero: Array) -> Array:
    """Folding has shaped the scale and the zero point to broadcast."""
    return (codes.astype("float32") - zero) * scale


@defines("QuantizeLinear")
def infer_quantize(b: Builder, node: Node) -> Type:
    """Scale and zero point are scalars, or vectors along `axis`."""
    return node.x.shape, node.inputs[2].dtype


@defines("DequantizeLinear", evaluate=_dequantize)
def infer_dequantize(b: Builder, node: Node) -> Type:
    return node.x.shape, "float32"


def _scale_and_zero(b: Builder, node: Node) -> list[Value]:
    floats = [b.cast(value, "float32") for value in node.inputs[1:]]
    return [b.along(value, node.axis, node.x.rank) if value.rank else value for value in floats]


@expands("QuantizeLinear")
def expand_quantize(b: Builder, node: Node) -> Value:
    scale, zero = _scale_and_zero(b, node)
    limits = np.iinfo(node.y.dtype)
    return b.cast(b.clip(b.add(b.op("Round", b.div(node.x, scale)), zero), limits.min, limits.max), node.y.dtype)


@expands("DequantizeLinear")
def expand_dequantize(b: Builder, node: Node) -> Value:
    scale, zero = _scale_and_zero(b, node)
    return b.mul(b.sub(b.cast(node.x, "float32"), zero), scale)


@defines("FakeQuantize")
def infer_fake_quantize(b: Builder, node: Node) -> Type:
    """OpenVINO's op. Inputs are x, the low and high input, and the low and high output."""
    return b.broadcast_shape(*(value.shape for value in node.inputs)), node.x.dtype


@expands("FakeQuantize")
def expand_fake_quantize(b: Builder, node: Node) -> Value:
    x, low, high, out_low, out_high = node.inputs
    steps = node.levels - 1
    step = b.div(b.sub(out_high, out_low), steps)
    if low.const and high.const and (low.array() < high.array()).all():
        gain = b.div(steps, b.sub(high, low))
        level = b.op("Round", b.clip(b.sub(b.mul(x, gain), b.mul(low, gain)), 0, steps))
    else:  # the range may be empty or reversed
        width = b.where(b.op("Equal", low, high), 1, b.sub(high, low))
        level = b.op("Round", b.mul(b.div(b.sub(x, low), width), steps))
        level = b.where(b.op("Greater", x, b.op("Max", low, high)), steps, level)
        level = b.where(b.op("Greater", x, b.op("Min", low, high)), level, 0)
    return b.add(b.mul(level, step), out_low)
