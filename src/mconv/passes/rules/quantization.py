"""Rules on a source's own rounding of activations."""

from __future__ import annotations

import numpy as np

from mconv.analysis.quantizers import picks_elements
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.passes.op_patterns import Cast, Clip, Concat, DequantizeLinear, FakeQuantize, QuantizeLinear, WeightedLayer
from mconv.passes.patterns import ANY, CONSTANT, X, optional, rule, splat
from mconv.passes.rewriter import Rewriter

_MIN_INT8_LEVELS = 255

# Pairing each DequantizeLinear with its QuantizeLinear


@rule(DequantizeLinear(X, CONSTANT, CONSTANT))
def dequantize_early(b: Rewriter, node: ops.DequantizeLinear, x: Value) -> Value | None:
    """Ops that only pick integers may as well pick their floats."""
    steps = x.steps_back(ops.Node, where=lambda step: picks_elements(step) and len(step.outputs) == 1)
    x = steps[-1].x if steps else x
    if not x.produced_by(ops.QuantizeLinear) or (steps and (node.scale.rank or node.scale.array() <= 0)):
        return None
    parameters = node.axis, node.scale.array().tobytes(), node.zero_point.array().tobytes()
    if not steps and (x, parameters) not in b.seen:
        b.seen[x, parameters] = node.y
        return None
    for step in (None, *reversed(steps)):
        source = step.y if step else x
        if (source, parameters) not in b.seen:
            b.origins = step.origins if step else node.origins
            b.seen[source, parameters] = (
                b.rebuild(step, b.seen[step.x, parameters], *step.inputs[1:])
                if step
                else b.rebuild(node, x, node.scale, node.zero_point)
            )
    return b.seen[node.x, parameters]


_QUANTIZED = QuantizeLinear(X, splat("scale"), splat("zero_point")).as_node("quantize")


@rule(Cast(Clip(Cast(_QUANTIZED, to="int32")).as_node("clip")))
def clip_before_quantizing(
    b: Builder, node: ops.Cast, clip: ops.Clip, quantize: ops.QuantizeLinear, x: Value, scale: float, zero_point: float
) -> Value | None:
    """A Clip of the integers is how ONNX says that there are fewer quantised values than the type has."""
    integers = np.iinfo(quantize.y.dtype)
    if scale <= 0 or node.to != quantize.y.dtype or clip.low > integers.max or clip.high < integers.min:
        return None
    low, high = ((float(level) - zero_point) * scale for level in (clip.low, clip.high))
    return b.rebuild(quantize, b.clip(x, low, high), quantize.scale, quantize.zero_point)


PAIRING_RULES = (clip_before_quantizing, dequantize_early)

# A layer whose weights were split in two, so that int8 kernels cannot saturate


@rule(WeightedLayer(Concat.as_node("concat"), CONSTANT, optional(ANY), int8=None))
def join_split_weights(b: Builder, node: ops.WeightedLayer, concat: ops.Concat) -> Value | None:
    """A layer that reads its input twice needs only the sum of the halves of its weights."""
    channels = node.x.rank - 1 if isinstance(node, ops.Linear) else 1
    if list(concat.parts) != [concat.x] * 2 or concat.axis != channels or getattr(node, "group", 1) > 1:
        return None
    axis = 0 if isinstance(node, ops.ConvTranspose) else 1

    def joined(weight: Value, dtype: str) -> Value:
        half = weight.shape[axis] // 2
        return b.add(*(b.cast(b.slice(weight, axis, start, start + half), dtype) for start in (0, half)))

    weight = joined(node.weight, node.weight.dtype)
    if (scaling := node.weight.produced_by(ops.Mul)) and (cast := scaling.x.produced_by(ops.Cast)):
        scale = scaling.inputs[1]
        if cast.x.dtype == "int8" and scale.rank == cast.x.rank and scale.shape[axis] == 1:
            sums = joined(cast.x, "int16").array()
            if (sums == sums.astype("int8")).all():  # so they stay in 8 bits
                weight = b.mul(b.cast(b.const(sums, "int8"), weight.dtype), scale)
    return b.rebuild(node, concat.x, weight, node.bias)


# Dropping the rounding. Its ranges stay, as they often do the work of a ReLU.


@rule(DequantizeLinear(QuantizeLinear(X, CONSTANT, CONSTANT).as_node("quantize"), CONSTANT, CONSTANT))
def qdq_to_clip(b: Builder, node: ops.DequantizeLinear, x: Value, quantize: ops.QuantizeLinear) -> Value | None:
    integers = np.iinfo(quantize.y.dtype)
    limits = []
    for step in (quantize, node):
        for integer in (integers.min, integers.max):
            limit = (integer - step.zero_point.array().astype("float64")) * step.scale.array()
            if limit.ndim:
                limit = limit.reshape(-1, *[1] * (x.rank - node.axis - 1))
            limits.append(limit)
    return _map_range(b, x, *limits)


@rule(FakeQuantize(X, CONSTANT, CONSTANT, CONSTANT, CONSTANT))
def fake_quantize_to_clip(b: Builder, node: ops.FakeQuantize, x: Value) -> Value | None:
    if node.levels < _MIN_INT8_LEVELS or x.shape != node.y.shape:
        return None
    return _map_range(b, x, *(limit.array().astype("float64") for limit in node.inputs[1:]))


def _map_range(b: Builder, x: Value, low: Array, high: Array, out_low: Array, out_high: Array) -> Value | None:
    """Clamps to the input range and maps that to the output range. The last Clip states the range for later."""
    if (high <= low).any():
        return None
    is_same_range = np.allclose(low, out_low, atol=0) and np.allclose(high, out_high, atol=0)
    if np.ptp(low) or np.ptp(high) or not is_same_range:
        x = b.apply(ops.Min, b.apply(ops.Max, x, low), high)
    if not is_same_range:
        gain = (out_high - out_low) / (high - low)
        x = b.add(b.mul(x, gain), out_low - low * gain)
    return b.clip(x, float(min(out_low.min(), out_high.min())), float(max(out_low.max(), out_high.max())))


JOINING_RULES = (join_split_weights,)
ROUNDING_RULES = (*PAIRING_RULES, qdq_to_clip, fake_quantize_to_clip)
