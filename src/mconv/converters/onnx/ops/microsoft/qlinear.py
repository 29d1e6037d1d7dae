"""Ops on 8-bit integers. They are computed in floats, between the roundings of the source."""

from __future__ import annotations

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import READERS, reads
from mconv.converters.onnx.ops.linear import read_gemm
from mconv.converters.onnx.ops.quantization import dequantized, dequantized_bias, dynamically_quantized, kept, quantized
from mconv.converters.onnx.ops.recurrent import read_recurrent
from mconv.converters.onnx.ops.windows import read_max_pool
from mconv.ir import ops
from mconv.ir.graph import Value
from mconv.ir.ops.linear import matmul
from mconv.support.notes import note_detail


def _channels_first(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.move_axis(x, -1, 1) if op.get("channels_last", 0) else x


def _channels_back(b: Importer, op: SourceNode, y: Value) -> Value:
    return b.move_axis(y, 1, -1) if op.get("channels_last", 0) else y


@reads("com.microsoft.QLinearConv")
def read_qlinear_conv(b: Importer, op: SourceNode, x: Value, *others: Value) -> Value:
    return _channels_back(b, op, READERS["QLinearConv"](b, op, _channels_first(b, op, x), *others))


@reads("com.microsoft.NhwcMaxPool")
def read_channels_last_max_pool(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.move_axis(read_max_pool(b, op, b.move_axis(x, -1, 1))[0], 1, -1)


@reads("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def read_qlinear_binary(
    b: Importer,
    op: SourceNode,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y: Value,
    y_scale: Value,
    y_zero_point: Value | None,
    scale: Value,
    zero_point: Value | None = None,
) -> Value:
    left, right = dequantized(b, x, x_scale, x_zero_point), dequantized(b, y, y_scale, y_zero_point)
    result = b.op(ops.Add if op.type.endswith("Add") else ops.Mul, left, right)
    return quantized(b, result, scale, zero_point or b.const(0, x.dtype))


@reads(
    *(
        f"com.microsoft.QLinear{name}"
        for name in ("Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool", "AveragePool")
    )
)
def read_qlinear_unary(
    b: Importer,
    op: SourceNode,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    scale: Value,
    zero_point: Value | None = None,
) -> Value:
    op.type = op.type.removeprefix("com.microsoft.QLinear")
    if op.type == "Softmax":
        op.version = op.get("opset")
        op.set("axis", op.get("axis", -1))
    y = READERS[op.type](b, op, dequantized(b, _channels_first(b, op, x), x_scale, x_zero_point))
    return _channels_back(b, op, quantized(b, y, scale, zero_point or b.const(0, x.dtype)))


def _dequantized_parts(b: Importer, triples: tuple[Value, ...]) -> list[Value]:
    parts = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return [dequantized(b, x, scale, zero_point) for x, scale, zero_point in parts]


@reads("com.microsoft.QLinearConcat")
def read_qlinear_concat(b: Importer, op: SourceNode, scale: Value, zero_point: Value, *parts: Value) -> Value:
    return quantized(b, b.concat(_dequantized_parts(b, parts), op.get("axis")), scale, zero_point)


@reads("com.microsoft.QLinearWhere")
def read_qlinear_where(b: Importer, op: SourceNode, condition: Value, *others: Value) -> Value:
    (if_true, if_false), (scale, zero_point) = _dequantized_parts(b, others[:6]), others[6:]
    return quantized(b, b.where(condition, if_true, if_false), scale, zero_point)


@reads("com.microsoft.QGemm")
def read_qgemm(
    b: Importer,
    op: SourceNode,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    weights: Value,
    scale: Value,
    zero_point: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
) -> Value:
    float_bias = b.mul(dequantized_bias(b, bias, x_scale, scale), op.get("alpha", 1)) if bias else None
    right = dequantized(b, weights, scale, zero_point, 0 if op.get("transB", 0) else 1)
    y = read_gemm(b, op, dequantized(b, x, x_scale, x_zero_point), right, float_bias)
    return quantized(b, y, y_scale, y_zero_point) if y_scale else y


def dequantized_factor(b: Importer, x: Value, scale: Value, zero_point: Value | None) -> Value:
    """A factor of a matrix product. Its scale and zero point are vectors along its columns, or else broadcast."""
    if scale.rank <= 1 and (zero_point is None or zero_point.shape in (scale.shape, (), (1,))):
        return dequantized(b, x, scale, zero_point, -1)
    integers = b.cast(x, "float32")
    return b.mul(b.sub(integers, b.cast(zero_point, "float32")) if zero_point else integers, scale)


@reads("com.microsoft.MatMulIntegerToFloat")
def read_integer_matmul(
    b: Importer,
    op: SourceNode,
    x: Value,
    weights: Value,
    x_scale: Value,
    scale: Value,
    x_zero_point: Value | None = None,
    zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    inputs = [x, weights, x_scale, scale, x_zero_point, zero_point, bias]
    # The optimiser takes any two factors of the result for the scales, so they need not fit their matrices.
    if x_scale.shape not in ((), (1,)) and scale.shape in ((), (1,)):
        x_scale, scale = scale, x_scale
    left = dequantized_factor(b, x, x_scale if x_scale.shape in ((), (1,)) else b.const(1, "float32"), x_zero_point)
    y = matmul(b, left, dequantized_factor(b, weights, scale, zero_point))
    if x_scale.shape not in ((), (1,)):
        y = b.mul(y, x_scale)
    y = b.add(y, bias) if bias else y
    return kept(b, op, inputs, y)[0] if x.produced_by(ops.Native) else y


def _rounded(b: Importer, x: Value) -> Value:
    integers, scale, zero_point = b.once(dynamically_quantized, x)
    return b.mul(b.sub(integers, zero_point), scale)


@reads("com.microsoft.DynamicQuantizeMatMul")
def read_dynamic_matmul(
    b: Importer,
    op: SourceNode,
    x: Value,
    weights: Value,
    scale: Value,
    zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = matmul(b, b.once(_rounded, x), dequantized_factor(b, weights, scale, zero_point))
    return kept(b, op, [x, weights, scale, zero_point, bias], b.add(y, bias) if bias else y)[0]


@reads("com.microsoft.MatMulInteger16")
def read_wide_integer_matmul(b: Importer, op: SourceNode, left: Value, right: Value) -> Value:
    return matmul(b, b.cast(left, "int32"), b.cast(right, "int32"))


@reads("com.microsoft.DynamicQuantizeLSTM")
def read_dynamic_lstm(
    b: Importer,
    op: SourceNode,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    cell: Value | None,
    peepholes: Value | None,
    weight_scale: Value,
    weight_zero_point: Value,
    recurrence_scale: Value,
    recurrence_zero_point: Value,
) -> list[Value]:
    def restored(integers: Value, scale: Value, zero_point: Value) -> Value:
        """The rows are the inputs here, and each direction has one scale, or one for each column."""
        scale, zero_point = (b.reshape(each, (integers.shape[0], 1, -1)) for each in (scale, zero_point))
        return b.transpose(dequantized_factor(b, integers, scale, zero_point), (0, 2, 1))

    b.round_to("int8")
    note_detail("a DynamicQuantizeLSTM rounds its activations to int8 as it runs; the result is more exact")
    op.choice("input_forget", (0,), 0)
    op.type = "LSTM"
    weights = restored(weights, weight_scale, weight_zero_point)
    recurrence = restored(recurrence, recurrence_scale, recurrence_zero_point)
    return read_recurrent(b, op, x, weights, recurrence, bias, lengths, hidden, cell, peepholes)
