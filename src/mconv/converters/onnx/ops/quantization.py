"""Quantisation."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from mconv.converters.onnx.importer import READERS, Importer, SourceNode, reads
from mconv.converters.onnx.loading import dtype_of
from mconv.converters.onnx.ops.windows import read_conv
from mconv.converters.onnx.writer import OnnxWriter, writes
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import with_axis
from mconv.ir.graph import Value
from mconv.ir.ops.linear import matmul


@writes(ops.QuantizeLinear, ops.DequantizeLinear)
def write_linear_quantization(w: OnnxWriter, node: ops.LinearQuantization) -> None:
    w.finish(node, node.op_type, *node.inputs, **{"axis": node.axis} if node.inputs[1].rank else {})


@writes(ops.FakeQuantize)
def write_fake_quantize(w: OnnxWriter, node: ops.FakeQuantize) -> Rewritten:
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
    return w.b.op(ops.DequantizeLinear, w.b.op(ops.QuantizeLinear, x, *pairs[0], axis=axis), *pairs[1], axis=axis)


# Reading


def _spread(b: Importer, op: SourceNode, x: Value, settings: Value) -> Value:
    """A scale or zero point in float32, shaped to broadcast against `x`."""
    floats, block = b.cast(settings, "float32"), op.get("block_size", 0)
    if dims.product(settings.shape) == 1:
        return b.reshape(floats, ())
    axis = b.axis(x, op.get("axis", 1))
    if not block:
        return b.along(floats, axis, x.rank)
    repeated = b.expand(b.unsqueeze(floats, axis + 1), with_axis(floats.shape, axis, floats.shape[axis], block))
    return b.slice(b.reshape(repeated, with_axis(floats.shape, axis, -1)), axis, 0, x.shape[axis])


def _is_plain(op: SourceNode, scale: Value, zero: Value) -> bool:
    return (
        not op.get("block_size", 0)
        and zero.dtype in ("int8", "uint8")
        and scale.const is not None
        and zero.const is not None
    )


def _plain_settings(b: Importer, op: SourceNode, x: Value, scale: Value, zero: Value) -> tuple[list[Value], int]:
    shape, axis = () if dims.product(scale.shape) == 1 else scale.shape, op.get("axis", 1)
    return [b.reshape(value, shape) for value in (scale, zero)], b.axis(x, axis) if shape else 0


@reads("QuantizeLinear", "com.microsoft.QuantizeLinear")
def read_quantize(b: Importer, op: SourceNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    op.ignore("saturate", "axis")  # the first is about 8-bit floats
    dtype = dtype_of(op.get("output_dtype", 0) or TensorProto.UINT8)
    zero, x, b.graph.compute_precision = zero or b.full(scale.shape, 0, dtype), b.cast(x, "float32"), "int8"
    if _is_plain(op, scale, zero):
        settings, axis = _plain_settings(b, op, x, scale, zero)
        return b.op(ops.QuantizeLinear, x, *settings, axis=axis)
    if zero.dtype not in ("int8", "uint8", "int16", "uint16"):
        raise Unsupported(f"mconv does not quantise to {zero.dtype} while a model runs")
    codes = b.add(b.op(ops.Round, b.div(x, _spread(b, op, x, scale))), _spread(b, op, x, zero))
    return b.cast(b.clip(codes, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max), zero.dtype)


@reads("DequantizeLinear", "com.microsoft.DequantizeLinear")
def read_dequantize(b: Importer, op: SourceNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    op.ignore("output_dtype", "axis")  # all floats are computed in float32
    if x.dtype in ("int8", "uint8") and _is_plain(op, scale, offset := zero or b.full(scale.shape, 0, x.dtype)):
        settings, axis = _plain_settings(b, op, x, scale, offset)
        return b.op(ops.DequantizeLinear, x, *settings, axis=axis)
    codes = b.cast(x, "float32")
    return b.mul(b.sub(codes, _spread(b, op, x, zero)) if zero else codes, _spread(b, op, x, scale))


def _plain_op(axis: int = 0) -> SourceNode:
    return SourceNode(helper.make_node("", [], [], axis=axis), {}, {})


def _real(b: Importer, codes: Value, scale: Value, zero: Value | None, axis: int = 0) -> Value:
    return read_dequantize(b, _plain_op(axis), codes, scale, zero)


@reads("QLinearConv")
def read_qlinear_conv(
    b: Importer,
    op: SourceNode,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    filters: Value,
    scale: Value,
    zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
) -> Value:
    real_bias = bias and b.mul(b.cast(bias, "float32"), b.mul(x_scale, scale))
    return read_quantize(
        b,
        _plain_op(),
        read_conv(b, op, _real(b, x, x_scale, x_zero), _real(b, filters, scale, zero), real_bias),
        y_scale,
        y_zero,
    )


@reads("QLinearMatMul", "com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def read_qlinear_binary(
    b: Importer,
    op: SourceNode,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y: Value,
    y_scale: Value,
    y_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    left, right = _real(b, x, x_scale, x_zero, -2), _real(b, y, y_scale, y_zero, -1)
    result = (
        matmul(b, left, right)
        if op.type == "QLinearMatMul"
        else b.op(ops.Add if op.type.endswith("Add") else ops.Mul, left, right)
    )
    return read_quantize(b, _plain_op(), result, scale, zero or b.const(0, x.dtype))


@reads(*(f"com.microsoft.QLinear{name}" for name in ("Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool")))
def read_qlinear_unary(
    b: Importer, op: SourceNode, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None
) -> Value:
    op.choice("channels_last", (0,), 0)
    op.type = op.type.removeprefix("com.microsoft.QLinear")
    return read_quantize(
        b, _plain_op(), READERS[op.type](b, op, _real(b, x, x_scale, x_zero)), scale, zero or b.const(0, x.dtype)
    )


@reads("com.microsoft.QLinearConcat")
def read_qlinear_concat(b: Importer, op: SourceNode, scale: Value, zero: Value, *parts: Value) -> Value:
    joined = b.concat([_real(b, *parts[start : start + 3]) for start in range(0, len(parts), 3)], op.get("axis"))  # type: ignore[arg-type]
    return read_quantize(b, _plain_op(), joined, scale, zero)


@reads("com.microsoft.QGemm")
def read_qgemm(
    b: Importer,
    op: SourceNode,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    real_bias = bias and b.mul(b.mul(b.cast(bias, "float32"), b.mul(x_scale, scale)), op.get("alpha", 1))
    y = READERS["Gemm"](
        b, op, _real(b, x, x_scale, x_zero), _real(b, weights, scale, zero, 0 if op.get("transB", 0) else 1), real_bias
    )
    return read_quantize(b, _plain_op(), y, y_scale, y_zero) if y_scale else y


@reads("MatMulInteger", "ConvInteger")
def read_integer_product(
    b: Importer, op: SourceNode, x: Value, weights: Value, x_zero: Value | None = None, zero: Value | None = None
) -> Value:
    """In float32, which holds the sums of all but the largest layers exactly."""
    axes = (-2, -1) if op.type == "MatMulInteger" else (0, 0)
    left, right = (
        _real(b, codes, b.full(offset.shape if offset else (), 1), offset, axis)
        for codes, offset, axis in zip((x, weights), (x_zero, zero), axes)
    )
    return b.cast(
        b.op(ops.Round, matmul(b, left, right) if op.type == "MatMulInteger" else read_conv(b, op, left, right)),
        "int32",
    )
