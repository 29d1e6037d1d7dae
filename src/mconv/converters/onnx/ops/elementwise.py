"""Arithmetic, logic and activations."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np
from onnx import TensorProto

from mconv.converters.onnx import quirks
from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.loading import dtype_of
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.payloads import ELEMENT_TYPES
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.dtypes import bits, is_float
from mconv.ir.graph import Value
from mconv.ir.idioms import integer_unary, shrink, widened, wrapping_cast
from mconv.ir.node import Node
from mconv.support.notes import note_detail

# These have the same name and the same attributes in ONNX.
_SAME_UNARY = (
    ops.Abs, ops.Neg, ops.Sign, ops.Floor, ops.Ceil, ops.Round, ops.Sqrt, ops.Reciprocal, ops.Exp, ops.Log, ops.Sin,
    ops.Cos, ops.Tan, ops.Asin, ops.Acos, ops.Atan, ops.Sinh, ops.Cosh, ops.Tanh, ops.Asinh, ops.Acosh, ops.Atanh,
    ops.Erf, ops.Relu, ops.Sigmoid, ops.Softplus, ops.IsNaN,
)  # fmt: skip
_SAME_ACTIVATIONS = (ops.LeakyRelu, ops.Elu, ops.Selu, ops.Celu, ops.HardSigmoid, ops.IsInf)
_SAME_ARITHMETIC = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Max, ops.Min)
_SAME_COMPARISONS = (ops.Equal, ops.Less, ops.LessOrEqual, ops.Greater, ops.GreaterOrEqual)
_SAME_LOGIC = (ops.Not, ops.And, ops.Or, ops.Xor, ops.BitwiseNot, ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor)


@writes(*_SAME_UNARY, *_SAME_ACTIVATIONS, *_SAME_ARITHMETIC, *_SAME_COMPARISONS, *_SAME_LOGIC, ops.Pow)
def write_unchanged(w: OnnxWriter, node: Node) -> None:
    if isinstance(node, ops.Bitwise | ops.BitwiseNot):
        w.require_opset(18)
    is_inverse = isinstance(node, ops.Div) and node.y.dtype in ("int32", "int64") and node.left.splat_value() == 1
    if is_inverse and w.profile.has(quirks.OPTIMIZER_REGROUPS_INTEGERS):
        w.finish(node, "Div", w.b.op(ops.Neg, node.x), w.b.op(ops.Neg, node.inputs[1]))
        return
    w.finish(node, node.op_type, *node.inputs, **node.attributes())


@writes(ops.Mod, ops.FMod)
def write_mod(w: OnnxWriter, node: ops.Mod | ops.FMod) -> Rewritten:
    x, y = node.left, node.right
    if isinstance(node, ops.Mod) and is_float(x.dtype):
        rest = w.b.op(ops.FMod, x, y)
        return w.b.where(w.b.apply(ops.Less, w.b.mul(w.b.op(ops.Sign, rest), y), 0), w.b.add(rest, y), rest)
    return w.finish(node, "Mod", x, y, fmod=int(isinstance(node, ops.FMod)))


@writes(ops.PRelu)
def write_prelu(w: OnnxWriter, node: ops.PRelu) -> Rewritten:
    return w.finish(node, "PRelu", *node.inputs) if node.x.shape == node.y.shape else w.expand(node)


@writes(ops.HardSwish)
def write_hard_swish(w: OnnxWriter, node: ops.HardSwish) -> Rewritten:
    return w.finish(node, "HardSwish", node.x) if node.is_standard() and w.opset >= 14 else w.expand(node)


@writes(ops.Gelu, ops.Mish)
def write_recent_activation(w: OnnxWriter, node: ops.Gelu | ops.Mish) -> Rewritten:
    first_opset = 20 if isinstance(node, ops.Gelu) else 18
    if w.opset < first_opset:
        return w.expand(node)
    return w.finish(node, node.op_type, node.x, **node.attributes())


@writes(ops.Clip)
def write_clip(w: OnnxWriter, node: ops.Clip) -> None:
    w.finish(
        node,
        "Clip",
        node.x,
        *(w.b.const(limit, node.x.dtype) if math.isfinite(limit) else None for limit in (node.low, node.high)),
    )


@writes(ops.Cast)
def write_cast(w: OnnxWriter, node: ops.Cast) -> Rewritten:
    if bits(node.x.dtype) != 4:
        return w.finish(node, "Cast", node.x, to=ELEMENT_TYPES[node.to])
    if w.opset < 21 and w.profile.opset is not None:
        note_detail("4-bit weights are stored in 8 bits, as ONNX holds them only from opset 21")
        return w.b.cast(w.b.const(node.x.const.astype("int8")), node.to)  # type: ignore[union-attr]
    # Runtimes unpack 4 bits in DequantizeLinear, but few do in Cast.
    floats = w.emit("DequantizeLinear", node.x, w.numbers(1, "float32"))
    return w.finish(node, "Cast", floats, to=ELEMENT_TYPES[node.to])


@writes(ops.Where)
def write_where(w: OnnxWriter, node: ops.Where) -> Rewritten:
    if node.y.dtype in ("bool", "int8", "int16", "uint16") and w.profile.has(quirks.WHERE_LACKS_TYPES):
        wide = w.b.where(node.condition, w.b.cast(node.if_true, "int32"), w.b.cast(node.if_false, "int32"))
        return w.b.cast(wide, node.y.dtype)
    return w.finish(node, "Where", *node.inputs)


# Reading

_FLOAT_UNARY = [op.op_type for op in (*_SAME_UNARY, ops.Mish, ops.Expm1, ops.Log1p)]
_ACTIVATION_DEFAULTS: dict[str, dict[str, object]] = {
    "LeakyRelu": {"alpha": 0.01}, "Elu": {"alpha": 1.0}, "Celu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Selu": {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}, "Gelu": {"approximate": "none"},
    "IsInf": {"detect_negative": 1, "detect_positive": 1},
}  # fmt: skip


@reads("Constant")
def read_constant(b: Importer, op: SourceNode) -> Value:
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if name in op.attrs:
            return b.const(op.get(name), "float32" if "float" in name else "int64")
    if "value_strings" in op.attrs:
        return b.strings(op.get("value_strings"), b.iota(len(op.get("value_strings")), "int64"))
    return b.tensor(op.get("value"))


@reads("Identity", "MemcpyFromHost", "MemcpyToHost")
def read_identity(b: Importer, op: SourceNode, x: Value) -> Value:
    return x


@reads("Dropout")
def read_dropout(
    b: Importer, op: SourceNode, x: Value, ratio: Value | None = None, training: Value | None = None
) -> list[Value]:
    op.ignore("ratio", "seed")
    if training and training.splat_value() != 0 and not (ratio and ratio.splat_value() == 0):
        raise Unsupported("it may drop elements at random; export the model for inference")
    return [x, b.full(x.shape, True, "bool")]


def _cast(b: Importer, x: Value, dtype: str) -> Value:
    if dtype == "bfloat16" or bits(dtype) < 8:
        raise Unsupported(f"mconv does not cast to {dtype}")
    if dtype == "float16":  # arithmetic goes on in float32, from the rounded values
        b.round_to("fp16")
        return b.cast(b.cast(x, dtype), "float32")
    return wrapping_cast(b, x, dtype)


@reads("Cast")
def read_cast(b: Importer, op: SourceNode, x: Value) -> Value:
    op.ignore("saturate", "round_mode")  # they are about 8-bit floats
    if x in b.labels:
        if op.get("to") != TensorProto.STRING:
            raise Unsupported("it reads numbers from strings")
        return x
    return _cast(b, x, dtype_of(op.get("to")))


@reads("CastLike")
def read_cast_like(b: Importer, op: SourceNode, x: Value, like: Value) -> Value:
    op.ignore("saturate", "round_mode")
    return _cast(b, x, like.dtype)


@reads(*_FLOAT_UNARY)
def read_unary(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.op(ops.OPS[op.type], x) if is_float(x.dtype) else b.cast(integer_unary(b, ops.OPS[op.type], x), x.dtype)


@reads(*_ACTIVATION_DEFAULTS)
def read_activation(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.op(
        ops.OPS[op.type], x, **{name: op.get(name, default) for name, default in _ACTIVATION_DEFAULTS[op.type].items()}
    )


@reads("HardSwish")
def read_hard_swish(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.op(ops.HardSwish, x, alpha=1 / 6, beta=0.5)


@reads("Softsign")
def read_softsign(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.div(x, b.add(b.op(ops.Abs, x), 1))


@reads("ThresholdedRelu")
def read_thresholded_relu(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.where(b.apply(ops.Greater, x, op.get("alpha", 1.0)), x, 0)


@reads("Shrink")
def read_shrink(b: Importer, op: SourceNode, x: Value) -> Value:
    return shrink(b, x, op.get("lambd", 0.5), op.get("bias", 0.0))


@reads("Not", "And", "Or", "Xor", "BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def read_unchanged(b: Importer, op: SourceNode, x: Value, y: Value | None = None) -> Value:
    return b.op(ops.OPS[op.type], *filter(None, (x, y)))


@reads("PRelu")
def read_prelu(b: Importer, op: SourceNode, x: Value, slope: Value) -> Value:
    """MXNet writes the slopes of the channels as a flat list, which by the standard would not fit."""
    if slope.rank == 1 and x.rank > 2 and slope.shape[0] == x.shape[1] != 1:
        # Once one list fits no last axis, later ones fit only by chance.
        b.has_flat_slopes |= isinstance(x.shape[-1], int) and slope.shape != x.shape[-1:]
        if b.has_flat_slopes:
            slope = b.along(slope, 1, x.rank)
    return b.op(ops.PRelu, x, slope)


@reads("Where")
def read_where(b: Importer, op: SourceNode, condition: Value, x: Value, y: Value) -> Value:
    return b.where(condition, x, y)


@reads("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "Mod", *(op.op_type for op in _SAME_COMPARISONS))
def read_arithmetic(b: Importer, op: SourceNode, x: Value, *others: Value) -> Value:
    kind = ops.Add if op.type in ("Sum", "Mean") else ops.OPS[op.type]
    if kind is ops.Mod and op.get("fmod", 0):
        kind = ops.FMod
    result = reduce(lambda total, other: b.op(kind, total, widened(b, other)), others, widened(b, x))
    if issubclass(kind, ops.Comparison):
        return result
    if op.type == "Mean":
        result = b.div(result, len(others) + 1)
    return b.cast(result, x.dtype)


@reads("Pow")
def read_pow(b: Importer, op: SourceNode, x: Value, exponent: Value) -> Value:
    if is_float(x.dtype) or not is_float(exponent.dtype):
        return b.op(ops.Pow, x, b.cast(exponent, x.dtype))
    # A power that should be whole may come out just below it.
    return b.cast(b.mul(b.op(ops.Pow, b.cast(x, "float32"), exponent), 1 + 1e-6), x.dtype)


@reads("BitShift")
def read_bit_shift(b: Importer, op: SourceNode, x: Value, shift: Value) -> Value:
    is_small = shift.const is not None and bool(((shift.array() >= 0) & (shift.array() < 16)).all())
    if x.dtype not in ("uint8", "uint16") and not (is_small and op.get("direction") == "RIGHT"):
        raise Unsupported("mconv shifts wide or signed integers only to the right, by a constant below 16")
    factor = b.gather(
        b.const(2 ** np.arange(31), "int64"), b.clip(b.cast(shift, "int64"), 0, min(bits(x.dtype), 30)), 0
    )
    is_left = op.choice("direction", ("LEFT", "RIGHT"), None) == "LEFT"
    return wrapping_cast(b, b.op(ops.Mul if is_left else ops.FloorDiv, b.cast(x, "int64"), factor), x.dtype)


@reads("Clip")
def read_clip(b: Importer, op: SourceNode, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    y = widened(b, x)
    if all(limit is None or limit.const is not None for limit in (low, high)):
        lowest, highest = (
            limit.array().item() if limit else op.get(name, default)
            for limit, name, default in ((low, "min", -math.inf), (high, "max", math.inf))
        )
        return b.cast(b.clip(y, min(lowest, highest), highest), x.dtype)
    for kind, limit in ((ops.Max, low), (ops.Min, high)):
        if limit:
            y = b.op(kind, y, widened(b, limit))
    return b.cast(y, x.dtype)
