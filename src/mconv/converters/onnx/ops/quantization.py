"""Quantisation."""

from __future__ import annotations

import numpy as np

from mconv.converters.onnx.writer import Writer, writes
from mconv.converters.target import Rewritten
from mconv.ir.graph import Node


@writes("QuantizeLinear", "DequantizeLinear")
def write_linear_quantization(w: Writer, node: Node) -> None:
    w.finish(node, node.op, *node.inputs, **{"axis": node.axis} if node.inputs[1].rank else {})


@writes("FakeQuantize")
def write_fake_quantize(w: Writer, node: Node) -> Rewritten:
    """A pair of QuantizeLinear and DequantizeLinear where that has the same levels and the same ties."""
    x, *limits = node.inputs
    if node.levels != 256 or x.shape != node.y.shape or any(limit.const is None for limit in limits):
        return w.expand(node)
    low, high, out_low, out_high = np.broadcast_arrays(*(limit.array().astype("float64") for limit in limits))
    varying = [axis for axis, size in enumerate(low.shape, x.rank - low.ndim) if size != 1]
    if len(varying) > 1 or (high <= low).any() or (out_high <= out_low).any():
        return w.expand(node)
    pairs = []
    for bottom, top in ((low, high), (out_low, out_high)):
        scale = (top - bottom).squeeze() / 255
        zero = -bottom.squeeze() / scale
        # FakeQuantize rounds a tie to an even level, and QuantizeLinear to an even distance from zero.
        if np.abs(zero - np.rint(zero / 2) * 2).max() > 1e-4 or zero.min() < -1e-4 or zero.max() > 255:
            return w.expand(node)
        pairs.append([w.b.const(scale, "float32"), w.b.const(np.rint(zero), "uint8")])
    axis = varying[0] if varying else 0
    return w.b.op("DequantizeLinear", w.b.op("QuantizeLinear", x, *pairs[0], axis=axis), *pairs[1], axis=axis)
