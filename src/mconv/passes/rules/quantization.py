"""Rules that drop a source's own rounding of activations. Its ranges stay, as they often do the work of a ReLU."""

from __future__ import annotations

import numpy as np

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.passes.op_patterns import DequantizeLinear, FakeQuantize, QuantizeLinear
from mconv.passes.patterns import CONSTANT, X, rule

_MIN_INT8_LEVELS = 255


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
