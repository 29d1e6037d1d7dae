"""Arithmetic, logic, activations and reductions."""

from __future__ import annotations

import math
from functools import reduce

from mconv.converters.paddle.ops import reads
from mconv.converters.paddle.program import Layer, integers
from mconv.errors import Unsupported
from mconv.ir import idioms, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import computed_as, is_float
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.ir.ops.reduction import top_k

_UNARY: dict[str, type[Node]] = {
    "abs": ops.Abs, "ceil": ops.Ceil, "cos": ops.Cos, "erf": ops.Erf, "exp": ops.Exp, "floor": ops.Floor,
    "log": ops.Log, "reciprocal": ops.Reciprocal, "relu": ops.Relu, "sigmoid": ops.Sigmoid, "sign": ops.Sign,
    "silu": ops.Swish, "sin": ops.Sin, "sqrt": ops.Sqrt, "swish": ops.Swish, "tanh": ops.Tanh,
}  # fmt: skip
_BINARY: dict[str, type[Node]] = {
    "add": ops.Add, "subtract": ops.Sub, "multiply": ops.Mul, "divide": ops.Div, "floor_divide": ops.FloorDiv,
    "remainder": ops.Mod, "elementwise_pow": ops.Pow, "maximum": ops.Max, "minimum": ops.Min, "equal": ops.Equal,
    "less_than": ops.Less, "less_equal": ops.LessOrEqual, "greater_than": ops.Greater,
    "greater_equal": ops.GreaterOrEqual,
}  # fmt: skip
_LOGIC: dict[str, type[Node]] = {
    "logical_and": ops.And, "logical_or": ops.Or, "logical_xor": ops.Xor, "logical_not": ops.Not,
}  # fmt: skip
_REDUCTIONS: dict[str, type[ops.Reduction]] = {
    "mean": ops.ReduceMean, "sum": ops.ReduceSum, "prod": ops.ReduceProd, "max": ops.ReduceMax, "min": ops.ReduceMin,
    "any": ops.ReduceMax, "all": ops.ReduceMin,
}  # fmt: skip
_LINEAR_SOFTPLUS = 15  # from here on, float32 cannot tell softplus from its input


@reads("assign", "fetch")
def read_identity(b: Builder, layer: Layer, x: Value) -> Value:
    return x


@reads("cast")
def read_cast(b: Builder, layer: Layer, x: Value) -> Value:
    return b.cast(x, "float16") if layer.dtype == "float16" else idioms.wrapping_cast(b, x, layer.dtype)


@reads("dropout")
def read_dropout(b: Builder, layer: Layer, x: Value, seed: Value | None = None, share: Value | None = None) -> Value:
    dropped = share.array("its probability").item() if share else layer.get("p")
    if dropped and not layer.get("is_test"):
        raise Unsupported("it drops elements at random; export the model after calling eval()")
    return x if layer.get("mode") == "upscale_in_train" else b.mul(x, 1 - dropped)


@reads(*_UNARY)
def read_unary(b: Builder, layer: Layer, x: Value) -> Value:
    op = _UNARY[layer.kind]
    return b.op(op, b.cast(x, "float32")) if is_float(layer.dtype) else idioms.integer_unary(b, op, x)


@reads(*_BINARY)
def read_binary(b: Builder, layer: Layer, x: Value, other: Value) -> Value:
    dtype = (
        "float32" if is_float(x.dtype) or is_float(other.dtype) or is_float(layer.dtype) else idioms.widened(b, x).dtype
    )
    return b.op(_BINARY[layer.kind], b.cast(x, dtype), b.cast(other, dtype))


@reads("add_n")
def read_sum(b: Builder, layer: Layer, parts: list[Value]) -> Value:
    return reduce(b.add, parts)


@reads("not_equal")
def read_not_equal(b: Builder, layer: Layer, x: Value, other: Value) -> Value:
    return b.op(ops.Not, b.op(ops.Equal, x, other))


@reads(*_LOGIC)
def read_logic(b: Builder, layer: Layer, *operands: Value) -> Value:
    return b.op(_LOGIC[layer.kind], *(b.cast(each, "bool") for each in operands))


@reads("where")
def read_where(b: Builder, layer: Layer, condition: Value, x: Value, other: Value) -> Value:
    return b.where(condition, x, other)


@reads("scale")
def read_scale(b: Builder, layer: Layer, x: Value, scale: Value | None = None) -> Value:
    factor = b.cast(b.reshape(scale or b.const(layer.get("scale"), "float32"), ()), x.dtype)
    bias = layer.get("bias") if is_float(x.dtype) else int(layer.get("bias"))
    return b.add(b.mul(x, factor), bias) if layer.get("bias_after_scale") else b.mul(b.add(x, bias), factor)


@reads("pow", "square", "rsqrt")
def read_power(b: Builder, layer: Layer, x: Value) -> Value:
    if layer.kind == "rsqrt":
        return b.op(ops.Reciprocal, b.op(ops.Sqrt, x))
    return b.mul(x, x) if layer.kind == "square" else b.apply(ops.Pow, x, layer.get("y"))


@reads("clip")
def read_clip(b: Builder, layer: Layer, x: Value, low: Value, high: Value) -> Value:
    if low.const and high.const:
        limits = (limit.array().item() for limit in (low, high))
        return b.clip(x, *(limit if abs(limit) < 3e38 else limit * math.inf for limit in limits))
    low, high = (b.cast(b.reshape(limit, ()), x.dtype) for limit in (low, high))
    return b.op(ops.Min, b.op(ops.Max, x, low), high)


@reads("relu6", "hardtanh")
def read_fixed_clip(b: Builder, layer: Layer, x: Value) -> Value:
    return b.clip(x, layer.get("t_min", 0), layer.get("t_max", 6))


@reads("leaky_relu")
def read_leaky_relu(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.LeakyRelu, x, alpha=layer.get("negative_slope"))


@reads("prelu")
def read_prelu(b: Builder, layer: Layer, x: Value, slopes: Value) -> Value:
    is_last = layer.get("data_format").endswith("C")
    if layer.choice("mode", ("all", "channel", "element")) == "element":
        return b.op(ops.PRelu, x, b.reshape(slopes, x.shape[1:]))
    return b.op(ops.PRelu, x, b.along(slopes, x.rank - 1 if is_last else 1, x.rank))


@reads("elu")
def read_elu(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.Elu, x, alpha=layer.get("alpha"))


@reads("gelu")
def read_gelu(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.Gelu, x, approximate="tanh" if layer.get("approximate") else "none")


@reads("hardsigmoid")
def read_hard_sigmoid(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.HardSigmoid, x, alpha=layer.get("slope"), beta=layer.get("offset"))


@reads("hardswish")
def read_hard_swish(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.HardSwish, x, alpha=1 / 6, beta=0.5)


@reads("softplus", "mish")
def read_softplus(b: Builder, layer: Layer, x: Value) -> Value:
    if layer.get("threshold" if layer.kind == "softplus" else "lambda") < _LINEAR_SOFTPLUS:
        raise Unsupported(f"mconv handles it only with a threshold of {_LINEAR_SOFTPLUS} or more")
    if layer.kind == "mish":
        return b.op(ops.Mish, x)
    return b.div(b.op(ops.Softplus, b.mul(x, layer.get("beta"))), layer.get("beta"))


@reads("softmax", "log_softmax")
def read_softmax(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.Softmax if layer.kind == "softmax" else ops.LogSoftmax, x, axis=b.axis(x, layer.get("axis")))


@reads(*_REDUCTIONS)
def read_reduction(b: Builder, layer: Layer, x: Value, axes: Value | list[Value] | None = None) -> Value:
    chosen = integers(axes, "its axes") if axes else layer.get("axis")
    if layer.get("reduce_all", False) or not chosen:
        chosen = range(x.rank)
    x = b.cast(x, "float32" if layer.dtype == "bool" else computed_as(layer.dtype))
    return b.reduce(_REDUCTIONS[layer.kind], x, chosen, layer.get("keepdim"))


@reads("p_norm")
def read_norm(b: Builder, layer: Layer, x: Value) -> Value:
    layer.ignore("epsilon")  # it serves the gradient
    op: type[ops.Reduction] = ops.ReduceL1 if layer.choice("porder", (1, 2)) == 1 else ops.ReduceL2
    axis = layer.get("axis")
    return b.reduce(op, x, range(x.rank) if layer.get("asvector") else [axis], layer.get("keepdim"))


@reads("argmax", "argmin")
def read_arg_max(b: Builder, layer: Layer, x: Value, axes: Value) -> Value:
    scores = x if layer.kind == "argmax" else b.op(ops.Neg, x)
    if layer.get("flatten"):
        return b.reshape(b.op(ops.ArgMax, b.reshape(scores, (-1,)), axis=0), (1,) * x.rank * layer.get("keepdims"))
    axis = b.axis(x, axes.integers("its axis")[0])
    y = b.op(ops.ArgMax, scores, axis=axis)
    return y if layer.get("keepdims") else b.squeeze(y, axis)


@reads("topk")
def read_top_k(b: Builder, layer: Layer, x: Value, count: Value) -> list[Value]:
    layer.ignore("sorted")
    return top_k(b, x, b.as_sizes(count, low=0)[0], b.axis(x, layer.get("axis")), layer.get("largest"))


@reads("cumsum")
def read_running_sum(b: Builder, layer: Layer, x: Value, axes: Value) -> Value:
    x, axis = (b.reshape(x, (-1,)), 0) if layer.get("flatten") else (x, axes.integers("its axis")[0])
    return idioms.running_sum(b, x, axis, layer.get("exclusive"), layer.get("reverse"))
