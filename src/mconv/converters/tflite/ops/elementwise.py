"""Arithmetic, logic, activations and reductions."""

from __future__ import annotations

from functools import reduce

from mconv.converters.tflite.importer import Importer
from mconv.converters.tflite.model import Layer
from mconv.converters.tflite.ops import reads
from mconv.ir import idioms, ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.ir.ops.reduction import top_k

_UNARY: dict[str, type[Node]] = {
    "ABS": ops.Abs, "CEIL": ops.Ceil, "COS": ops.Cos, "EXP": ops.Exp, "FLOOR": ops.Floor, "LOG": ops.Log,
    "LOGISTIC": ops.Sigmoid, "NEG": ops.Neg, "RELU": ops.Relu, "ROUND": ops.Round, "SIGN": ops.Sign, "SIN": ops.Sin,
    "SQRT": ops.Sqrt, "TANH": ops.Tanh, "ELU": ops.Elu,
}  # fmt: skip
_BINARY: dict[str, type[Node]] = {
    "ADD": ops.Add, "ADD_N": ops.Add, "SUB": ops.Sub, "MUL": ops.Mul, "DIV": ops.Div, "FLOOR_DIV": ops.FloorDiv,
    "FLOOR_MOD": ops.Mod, "POW": ops.Pow, "MAXIMUM": ops.Max, "MINIMUM": ops.Min, "ATAN2": ops.Atan2,
    "EQUAL": ops.Equal, "LESS": ops.Less, "LESS_EQUAL": ops.LessOrEqual, "GREATER": ops.Greater,
    "GREATER_EQUAL": ops.GreaterOrEqual, "LOGICAL_AND": ops.And, "LOGICAL_OR": ops.Or, "PRELU": ops.PRelu,
}  # fmt: skip
_CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_REDUCTIONS: dict[str, type[ops.Reduction]] = {
    "MEAN": ops.ReduceMean, "SUM": ops.ReduceSum, "REDUCE_PROD": ops.ReduceProd, "REDUCE_MAX": ops.ReduceMax,
    "REDUCE_MIN": ops.ReduceMin, "REDUCE_ANY": ops.ReduceMax, "REDUCE_ALL": ops.ReduceMin,
}  # fmt: skip
_MIN_NORM = 1e-6


def _number(b: Importer, x: Value) -> Value:
    return x if x.dtype == "bool" else idioms.widened(b, x)


@reads("QUANTIZE", "DEQUANTIZE", "DENSIFY")
def read_same_numbers(b: Importer, layer: Layer, x: Value) -> Value:
    return x


@reads("CAST")
def read_cast(b: Importer, layer: Layer, x: Value) -> Value:
    """It takes the stored integers as they are, whatever scales the tensors state."""
    x = b.stored(x, layer.input(0)) if layer.input(0).scales else x
    if layer.result.dtype == "float16":
        return b.cast(x, "float16")
    return b.real(idioms.wrapping_cast(b, x, layer.result.dtype), layer.result)


@reads(*_UNARY)
def read_unary(b: Importer, layer: Layer, x: Value) -> Value:
    op = _UNARY[layer.kind]
    return b.op(op, x) if is_float(x.dtype) else idioms.integer_unary(b, op, x)


@reads(*_BINARY)
def read_binary(b: Importer, layer: Layer, x: Value, *others: Value) -> Value:
    return reduce(lambda total, other: b.op(_BINARY[layer.kind], total, _number(b, other)), others, _number(b, x))


@reads("LOGICAL_NOT", "NOT_EQUAL")
def read_not(b: Importer, layer: Layer, x: Value, other: Value | None = None) -> Value:
    return b.op(ops.Not, b.op(ops.Equal, _number(b, x), _number(b, other)) if other else x)


@reads("SQUARE", "SQUARED_DIFFERENCE")
def read_square(b: Importer, layer: Layer, x: Value, other: Value | None = None) -> Value:
    x = b.sub(x, other) if other else x
    return b.mul(x, x)


@reads("RSQRT")
def read_inverse_root(b: Importer, layer: Layer, x: Value) -> Value:
    return b.op(ops.Reciprocal, b.op(ops.Sqrt, x))


@reads(*_CLIPS)
def read_clip(b: Importer, layer: Layer, x: Value) -> Value:
    return b.clip(x, *_CLIPS[layer.kind])


@reads("LEAKY_RELU")
def read_leaky_relu(b: Importer, layer: Layer, x: Value) -> Value:
    return b.op(ops.LeakyRelu, x, alpha=layer.get("alpha"))


@reads("HARD_SWISH")
def read_hard_swish(b: Importer, layer: Layer, x: Value) -> Value:
    return b.op(ops.HardSwish, x, alpha=1 / 6, beta=0.5)


@reads("GELU")
def read_gelu(b: Importer, layer: Layer, x: Value) -> Value:
    return b.op(ops.Gelu, x, approximate="tanh" if layer.get("approximate") else "none")


@reads("SELECT", "SELECT_V2")
def read_select(b: Importer, layer: Layer, condition: Value, x: Value, other: Value) -> Value:
    if layer.kind == "SELECT" and condition.rank == 1:
        condition = b.along(condition, 0, x.rank)
    return b.where(condition, x, other)


@reads("SOFTMAX")
def read_softmax(b: Importer, layer: Layer, x: Value) -> Value:
    return b.op(ops.Softmax, b.mul(x, layer.get("beta")), axis=x.rank - 1)


@reads("LOG_SOFTMAX")
def read_log_softmax(b: Importer, layer: Layer, x: Value) -> Value:
    return b.op(ops.LogSoftmax, x, axis=x.rank - 1)


@reads("L2_NORMALIZATION")
def read_l2_normalization(b: Importer, layer: Layer, x: Value) -> Value:
    return b.div(x, b.clip(b.reduce(ops.ReduceL2, x, [-1]), _MIN_NORM))


@reads(*_REDUCTIONS)
def read_reduction(b: Importer, layer: Layer, x: Value, axes: Value) -> Value:
    x = b.cast(x, "float32") if x.dtype == "bool" else _number(b, x)
    return b.reduce(_REDUCTIONS[layer.kind], x, axes.integers("its axes"), bool(layer.get("keepDims")))


@reads("ARG_MAX", "ARG_MIN")
def read_arg_max(b: Importer, layer: Layer, x: Value, axes: Value) -> Value:
    axis, x = b.axis(x, axes.integers("its axis")[0]), idioms.widened(b, x)
    return b.squeeze(b.op(ops.ArgMax, x if layer.kind == "ARG_MAX" else b.op(ops.Neg, x), axis=axis), axis)


@reads("TOPK_V2")
def read_top_k(b: Importer, layer: Layer, x: Value, count: Value) -> list[Value]:
    return top_k(b, _number(b, x), b.as_sizes(count, low=0)[0], x.rank - 1, largest=True)


@reads("CUMSUM")
def read_running_sum(b: Importer, layer: Layer, x: Value, axes: Value) -> Value:
    return idioms.running_sum(b, x, axes.integers("its axis")[0], layer.get("exclusive"), layer.get("reverse"))
