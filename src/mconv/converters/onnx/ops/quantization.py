"""Quantisation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper

from mconv.analysis.ranges import may_be_negative
from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.loading import dtype_of
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.ops.windows import read_conv
from mconv.converters.onnx.passes.quantized import IntegerBias
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import with_axis
from mconv.ir.graph import Value
from mconv.ir.idioms import fake_quantize
from mconv.ir.ops.linear import matmul


@writes(ops.QuantizeLinear, ops.DequantizeLinear)
def write_linear_quantization(w: OnnxWriter, node: ops.LinearQuantization) -> None:
    attrs = {"axis": node.axis} if node.scale.rank else {}
    w.finish(node, node.op_type, *node.inputs, **attrs)


@writes(IntegerBias)
def write_integer_bias(w: OnnxWriter, node: IntegerBias) -> None:
    w.finish(node, "DequantizeLinear", node.values, node.scale, **({"axis": 0} if node.scale.rank else {}))


@writes(ops.FakeQuantize)
def write_fake_quantize(w: OnnxWriter, node: ops.FakeQuantize) -> Rewritten:
    """A pair of QuantizeLinear and DequantizeLinear where that has the same integers and the same ties."""
    x, limits = node.x, (node.input_low, node.input_high, node.output_low, node.output_high)
    if node.levels != 256 or x.shape != node.y.shape or any(limit.const is None for limit in limits):
        return w.expand(node)
    low, high, out_low, out_high = np.broadcast_arrays(*(limit.array().astype("float64") for limit in limits))
    varying = [axis for axis, size in enumerate(low.shape, x.rank - low.ndim) if size != 1]
    if len(varying) > 1 or (high <= low).any() or (out_high <= out_low).any():
        return w.expand(node)
    pairs = []
    for bottom, top in ((low, high), (out_low, out_high)):
        scale = (top - bottom).squeeze() / 255
        zero_point = -bottom.squeeze() / scale
        # FakeQuantize rounds a tie to an even distance from its low end, and QuantizeLinear from zero.
        if (
            np.abs(zero_point - np.rint(zero_point / 2) * 2).max() > 1e-4
            or zero_point.min() < -1e-4
            or zero_point.max() > 255
        ):
            return w.expand(node)
        pairs.append([w.b.const(scale, "float32"), w.b.const(np.rint(zero_point), "uint8")])
    axis = varying[0] if varying else 0
    return w.b.op(ops.DequantizeLinear, w.b.op(ops.QuantizeLinear, x, *pairs[0], axis=axis), *pairs[1], axis=axis)


@writes(ops.Native)
def write_kept(w: OnnxWriter, node: ops.Native) -> None:
    (op, is_given), present = node.layer, iter(node.arguments)
    attrs = {name: helper.get_attribute_value(attr) for name, attr in op.attrs.items()}
    inputs = [next(present) if each else None for each in is_given]
    w.finish(node, op.proto.op_type, *inputs, **attrs, **({"domain": op.domain} if op.domain else {}))


# Reading


def kept(b: Importer, op: SourceNode, inputs: Sequence[Value | None], *results: Value) -> Sequence[Value]:
    """From ONNX to ONNX, the op itself in the place of its `results` in floats, as onnxruntime has integer kernels."""
    if not (b.form.keeps_layers and b.form.keeps_kernels) or results[0].const:
        return results
    layer, types = (op, tuple(x is not None for x in inputs)), tuple((y.shape, y.dtype) for y in results)
    return b.node(ops.Native, [x for x in inputs if x is not None], layer=layer, types=types)


def _broadcastable(b: Importer, op: SourceNode, x: Value, parameters: Value) -> Value:
    """A scale or zero point in float32, shaped to broadcast against `x`."""
    floats, block = b.cast(parameters, "float32"), op.get("block_size", 0)
    if dims.product(parameters.shape) == 1:
        return b.reshape(floats, ())
    axis = b.axis(x, op.get("axis", 1))
    if not block:
        return b.along(floats, axis, x.rank)
    repeated = b.expand(b.unsqueeze(floats, axis + 1), with_axis(floats.shape, axis, floats.shape[axis], block))
    return b.slice(b.reshape(repeated, with_axis(floats.shape, axis, -1)), axis, 0, x.shape[axis])


def _fits_ir_op(op: SourceNode, scale: Value, zero_point: Value) -> bool:
    return (
        not op.get("block_size", 0)
        and zero_point.dtype in ("int8", "uint8")
        and scale.const is not None
        and zero_point.const is not None
    )


def _scale_and_zero_point(
    b: Importer, op: SourceNode, x: Value, scale: Value, zero_point: Value
) -> tuple[list[Value], int]:
    axis = op.get("axis", 1)
    if dims.product(scale.shape) == 1:
        return [b.reshape(scale, ()), b.reshape(zero_point, ())], 0
    return [scale, b.expand(b.reshape(zero_point, (-1,)), scale.shape)], b.axis(x, axis)


@reads("QuantizeLinear")
def read_quantize(b: Importer, op: SourceNode, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    op.ignore("saturate", "axis")  # the first is about 8-bit floats
    dtype = dtype_of(op.get("output_dtype", 0) or TensorProto.UINT8)
    zero_point = zero_point or b.full(scale.shape, 0, dtype)
    x = b.cast(x, "float32")
    b.round_to("int8")
    if _fits_ir_op(op, scale, zero_point):
        parameters, axis = _scale_and_zero_point(b, op, x, scale, zero_point)
        return b.op(ops.QuantizeLinear, x, *parameters, axis=axis)
    if zero_point.dtype not in ("int8", "uint8", "int16", "uint16"):
        raise Unsupported(f"mconv does not quantise to {zero_point.dtype} while a model runs")
    integers = b.add(b.op(ops.Round, b.div(x, _broadcastable(b, op, x, scale))), _broadcastable(b, op, x, zero_point))
    return b.cast(b.clip(integers, np.iinfo(zero_point.dtype).min, np.iinfo(zero_point.dtype).max), zero_point.dtype)


@reads("DequantizeLinear")
def read_dequantize(b: Importer, op: SourceNode, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    op.ignore("output_dtype", "axis")  # all floats are computed in float32
    if x.dtype in ("int8", "uint8") and _fits_ir_op(op, scale, offset := zero_point or b.full(scale.shape, 0, x.dtype)):
        parameters, axis = _scale_and_zero_point(b, op, x, scale, offset)
        return b.op(ops.DequantizeLinear, x, *parameters, axis=axis)
    integers = b.cast(x, "float32")
    return b.mul(
        b.sub(integers, _broadcastable(b, op, x, zero_point)) if zero_point else integers,
        _broadcastable(b, op, x, scale),
    )


def quantized(b: Importer, x: Value, scale: Value, zero_point: Value | None) -> Value:
    return read_quantize(b, SourceNode.of("QuantizeLinear"), x, scale, zero_point)


def dequantized(b: Importer, x: Value, scale: Value, zero_point: Value | None, axis: int = 0) -> Value:
    return read_dequantize(b, SourceNode.of("DequantizeLinear", axis=axis), x, scale, zero_point)


def dequantized_bias(b: Importer, bias: Value, x_scale: Value, weight_scale: Value) -> Value:
    return b.mul(b.cast(bias, "float32"), b.mul(x_scale, weight_scale))


@reads("DynamicQuantizeLinear")
def read_dynamic_quantize(b: Importer, op: SourceNode, x: Value) -> Sequence[Value]:
    integers, scale, zero_point = b.once(dynamically_quantized, x)
    return kept(b, op, [x], b.cast(integers, "uint8"), scale, b.cast(zero_point, "uint8"))


def dynamically_quantized(b: Importer, x: Value) -> tuple[Value, Value, Value]:
    """`x` in 256 integers that span its values and 0, with their scale and zero point. All three are floats."""
    b.round_to("int8")
    span = b.clip(b.reduce(ops.ReduceMax, x, range(x.rank), keepdims=False), low=0)
    low = b.clip(b.reduce(ops.ReduceMin, x, range(x.rank), keepdims=False), high=0) if may_be_negative(x) else None
    span = b.sub(span, low or 0)
    scale = b.where(b.apply(ops.Greater, span, 0), b.div(span, 255), 1)
    zero_point = b.op(ops.Round, b.div(b.op(ops.Neg, low), scale)) if low else None
    integers = b.clip(b.add(b.op(ops.Round, b.div(x, scale)), zero_point or 0), 0, 255)
    return integers, scale, zero_point or b.const(0, "float32")


@reads("QLinearConv")
def read_qlinear_conv(
    b: Importer,
    op: SourceNode,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    filters: Value,
    scale: Value,
    zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
) -> Value:
    float_bias = dequantized_bias(b, bias, x_scale, scale) if bias else None
    y = read_conv(
        b, op, dequantized(b, x, x_scale, x_zero_point), dequantized(b, filters, scale, zero_point), float_bias
    )
    return quantized(b, y, y_scale, y_zero_point)


@reads("QLinearMatMul")
def read_qlinear_matmul(
    b: Importer,
    op: SourceNode,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    y: Value,
    y_scale: Value,
    y_zero_point: Value,
    scale: Value,
    zero_point: Value,
) -> Value:
    left, right = dequantized(b, x, x_scale, x_zero_point, -2), dequantized(b, y, y_scale, y_zero_point, -1)
    return quantized(b, matmul(b, left, right), scale, zero_point)


@reads("MatMulInteger", "ConvInteger")
def read_integer_product(
    b: Importer,
    op: SourceNode,
    x: Value,
    weights: Value,
    x_zero_point: Value | None = None,
    zero_point: Value | None = None,
) -> Value:
    # float32 holds the sums of all but the largest layers exactly.
    axes = (-2, -1) if op.type == "MatMulInteger" else (0, 0)
    left, right = (
        dequantized(b, integers, b.full(offset.shape if offset else (), 1), offset, axis)
        for integers, offset, axis in zip((x, weights), (x_zero_point, zero_point), axes)
    )
    is_matrix = op.type == "MatMulInteger"
    y = b.cast(b.op(ops.Round, matmul(b, left, right) if is_matrix else read_conv(b, op, left, right)), "int32")
    has_kernel = is_matrix or (weights.dtype == "uint8" and not (zero_point and zero_point.rank))
    return kept(b, op, [x, weights, x_zero_point, zero_point], y)[0] if has_kernel and x.produced_by(ops.Native) else y


@reads("org.openvinotoolkit.FakeQuantize")
def read_fake_quantize(
    b: Importer, op: SourceNode, x: Value, low: Value, high: Value, out_low: Value, out_high: Value
) -> Value:
    """As NNCF exports it. Only OpenVINO runs such a file."""
    return fake_quantize(b, [x, low, high, out_low, out_high], op.get("levels"))
