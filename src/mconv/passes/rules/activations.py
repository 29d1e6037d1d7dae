"""Rules that fuse activations which an exporter has decomposed."""

from __future__ import annotations

import math

from numpy import polyadd, polymul

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dims import with_axis
from mconv.ir.graph import Value
from mconv.passes.op_patterns import (
    Add,
    Clip,
    Div,
    Exp,
    HardSigmoid,
    Max,
    Min,
    Mul,
    Neg,
    PRelu,
    ReduceLogSumExp,
    ReduceSum,
    Relu,
    Reshape,
    Sigmoid,
    Softplus,
    Sub,
    Tanh,
)
from mconv.passes.patterns import X, capture, constant, only_use, operand_orders, rule, splat
from mconv.passes.rules.factors import Scaled, is_inexact, split_factor

# The argument of tanh in the approximate GELU, with the highest power first.
_GELU_CUBIC = (0.044715 * math.sqrt(2 / math.pi), 0, math.sqrt(2 / math.pi), 0)
_MAX_POLYNOMIAL_DEPTH = 6


@rule(Mul(X, only_use(Sigmoid(X))))
def fuse_swish(b: Builder, x: Value) -> Value:
    return b.op(ops.Swish, x)


@rule(Mul(X, only_use(HardSigmoid(X).as_node("gate"))))
def fuse_hard_swish(b: Builder, x: Value, gate: ops.HardSigmoid) -> Value:
    return b.op(ops.HardSwish, x, alpha=gate.alpha, beta=gate.beta)


_RAMP = only_use(Clip(only_use(Add(X, splat("shift"))), low=0).as_node("ramp"))


@rule(Mul(_RAMP, splat("factor")) | Div(_RAMP, splat("divisor")))
def fuse_hard_sigmoid(
    b: Builder, x: Value, shift: float, ramp: ops.Clip, factor: float | None, divisor: float | None
) -> Value | None:
    """relu6(x + 3) / 6."""
    is_unit_high = ramp.high == divisor or math.isclose(ramp.high * (factor or 0), 1, rel_tol=1e-7)
    if not is_inexact(x) or not is_unit_high or not 0 < ramp.high < math.inf:
        return None
    return b.op(ops.HardSigmoid, x, alpha=1 / ramp.high, beta=shift / ramp.high)


@rule(Mul(Scaled(X, "first"), Scaled(_RAMP, "second")))
def fuse_clipped_swish(b: Builder, x: Value, first: float, second: float, shift: float, ramp: ops.Clip) -> Value | None:
    """x * relu6(x + 3). The factor that this leaves cancels the division by 6, wherever that stands."""
    if not is_inexact(x) or not 0 < ramp.high < math.inf:
        return None
    factor = first * second * ramp.high
    swish = b.op(ops.HardSwish, x, alpha=1 / ramp.high, beta=shift / ramp.high)
    return swish if math.isclose(factor, 1, rel_tol=1e-7) else b.mul(swish, factor)


_SHARE = Mul(Sigmoid(X).as_value("gate"), Sub(2, capture("gate"))).as_value("share")


@rule(Mul(X, only_use(Tanh(Softplus(X)) | Div(_SHARE, Sub(2, capture("share"))))))
def fuse_mish(b: Builder, x: Value) -> Value:
    """The second form is the one that mconv writes for onnxruntime."""
    return b.op(ops.Mish, x)


@rule(Mul)
def fuse_gelu(b: Builder, node: ops.Mul) -> Value | None:
    """x / 2 * (1 + erf(x / sqrt(2))), or the same with tanh of a cubic, wherever the half stands."""
    unscaled, outer_factor = split_factor(node.y)
    product = unscaled.produced_by(ops.Mul)
    if not product:
        return None
    for left, right in operand_orders(product):
        gate, gate_factor = split_factor(right)
        if curve := _curve_plus_one(gate):
            x, x_factor = split_factor(left)
            is_exact = isinstance(curve, ops.Erf)
            found, wanted = _polynomial(curve.x, x), (math.sqrt(0.5), 0) if is_exact else _GELU_CUBIC
            fits = len(found) == len(wanted) and all(math.isclose(*pair, rel_tol=1e-6) for pair in zip(found, wanted))
            if fits and outer_factor * x_factor * gate_factor == 0.5 and x.shape == node.y.shape:
                return b.op(ops.Gelu, x, approximate="none" if is_exact else "tanh")
    return None


def _curve_plus_one(value: Value) -> ops.Erf | ops.Tanh | None:
    if total := value.produced_by(ops.Add):
        for curve, one in operand_orders(total):
            if curve.produced_by(ops.Erf, ops.Tanh) and one.splat_value() == 1:
                return curve.producer
    return None


def _polynomial(value: Value, x: Value, depth: int = _MAX_POLYNOMIAL_DEPTH) -> list[float]:
    """The coefficients of a value in `x`, with the highest power first. Empty if it is no polynomial."""
    if value is x:
        return [1, 0]
    if (number := value.splat_value()) is not None:
        return [number]
    node = value.produced_by(ops.Add, ops.Mul, ops.Div, ops.Pow)
    if node is None or not depth:
        return []
    left, right = (_polynomial(operand, x, depth - 1) for operand in node.inputs)
    if not left or not right:
        return []
    if isinstance(node, ops.Pow):
        return list(polymul(left, polymul(left, left))) if right == [3] else []
    if isinstance(node, ops.Div):
        return [each / right[0] for each in left] if len(right) == 1 and right[0] else []
    return list(polyadd(left, right) if isinstance(node, ops.Add) else polymul(left, right))


@rule(Max(X, splat("limit")) | Min(X, splat("limit")))
def limit_to_clip(b: Builder, node: ops.Max | ops.Min, x: Value, limit: float) -> Value | None:
    """A Clip can join the layer before it."""
    if limit == (-math.inf if isinstance(node, ops.Max) else math.inf):
        return x
    if not is_inexact(x) or not math.isfinite(limit):
        return None
    if isinstance(node, ops.Min):
        return b.clip(x, high=limit)
    return b.clip(x, low=limit) if limit else b.op(ops.Relu, x)


@rule(Max(X, only_use(Mul(X, splat("slope")))))
def fuse_leaky_relu(b: Builder, x: Value, slope: float) -> Value | None:
    return b.op(ops.LeakyRelu, x, alpha=slope) if x.dtype == "float32" and 0 < slope < 1 else None


@rule(Add(only_use(Relu(X)), only_use(Mul(only_use(Relu(Neg(X) | Mul(X, -1))), constant("negated")))))
def fuse_prelu(b: Builder, x: Value, negated: Value) -> Value | None:
    """Keras's form, relu(x) - slope * relu(-x)."""
    return b.op(ops.PRelu, x, b.op(ops.Neg, negated)) if x.dtype == "float32" else None


@rule(PRelu(X, splat("slope")))
def prelu_to_leaky_relu(b: Builder, x: Value, slope: float) -> Value:
    return b.op(ops.LeakyRelu, x, alpha=slope)


@rule(Sub(X, Reshape(ReduceLogSumExp(X).as_node("total")) | ReduceLogSumExp(X).as_node("total")))
def fuse_log_softmax(b: Builder, node: ops.Sub, x: Value, total: ops.ReduceLogSumExp) -> Value | None:
    """The difference cancels most digits of large scores, and runtimes round its two sides differently."""
    axis, *others = total.axes
    if others or node.right.shape != with_axis(x.shape, axis, 1):
        return None
    return b.op(ops.LogSoftmax, x, axis=axis)


@rule(Div(Exp(X).as_value("powers"), only_use(ReduceSum(capture("powers"), keepdims=True).as_node("total"))))
def fuse_softmax(b: Builder, x: Value, total: ops.ReduceSum) -> Value | None:
    """With or without the shift by the maximum. OpenVINO fuses both, so an IR source does not overflow there."""
    if x.dtype != "float32" or len(total.axes) > 1:
        return None
    if (shift := x.produced_by(ops.Sub)) and (peak := shift.right.produced_by(ops.ReduceMax)):
        x = shift.left if peak.x is shift.left and peak.keepdims and peak.axes == total.axes else x
    return b.op(ops.Softmax, x, axis=total.axes[0])
