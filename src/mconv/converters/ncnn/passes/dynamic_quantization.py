"""Gives the layers of a dynamically quantised model real numbers again, since ncnn runs them in float."""

from __future__ import annotations

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.passes.op_patterns import Cast, Conv, Linear, Mul, Round
from mconv.passes.patterns import CONSTANT, X, capture, constant, only_use, rule
from mconv.passes.rules.weights import channel_axis, per_channel

_LAYER = only_use(Conv(X, CONSTANT, int8=None) | Linear(X, CONSTANT, int8=None)).as_node("layer")
_SUMS = only_use(Cast(only_use(Cast(only_use(Round(_LAYER)), to="int32")), to="float32"))


@rule(Mul(_SUMS, Mul(capture("scale"), constant("weight_scale"))))
def scale_before_layer(
    b: Builder, node: ops.Mul, layer: ops.WeightedLayer, x: Value, scale: Value, weight_scale: Value
) -> Value | None:
    """The sums of integers would overflow fp16, and keep the bias and the activation out of the layer."""
    if b.graph.decoder:  # its weights have been given their form already
        return None
    scales = per_channel(b, weight_scale, layer.y, channel_axis(layer))
    if scale.rank or scale.const or not scales or node.y.shape != layer.y.shape or not _is_quantized(x):
        return None
    assert layer.weight.const
    if any((chunk != chunk.round()).any() for chunk in layer.weight.const.chunks()):
        return None
    return b.rebuild(layer, b.mul(x, scale), b.mul(layer.weight, b.along(scales, 0, layer.weight.rank)), None)


def _is_quantized(x: Value) -> bool:
    """Whether it is 8-bit integers less their zero point. With whole weights, a Round then changes nothing."""
    if node := x.produced_by(ops.DequantizeLinear):
        return node.scale.splat_value() == 1
    difference = x.produced_by(ops.Sub)
    casts = [value.produced_by(ops.Cast) for value in difference.operands()] if difference else [None]
    return all(cast and cast.x.dtype in ("int8", "uint8") for cast in casts)


RULES = (scale_before_layer,)
