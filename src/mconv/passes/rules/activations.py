"""Rules that fuse activations which an exporter has decomposed."""

from __future__ import annotations

import math

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dims import with_axis
from mconv.ir.graph import Value
from mconv.passes.op_patterns import HardSigmoid, Mul, PRelu, ReduceLogSumExp, Reshape, Sigmoid, Softplus, Sub, Tanh
from mconv.passes.patterns import X, only_use, operand_orders, rule, splat
from mconv.passes.rules.factors import split_factor


@rule(Mul(X, only_use(Sigmoid(X))))
def fuse_swish(b: Builder, x: Value) -> Value:
    return b.op(ops.Swish, x)


@rule(Mul(X, only_use(HardSigmoid(X).as_node("gate"))))
def fuse_hard_swish(b: Builder, x: Value, gate: ops.HardSigmoid) -> Value:
    return b.op(ops.HardSwish, x, alpha=gate.alpha, beta=gate.beta)


@rule(Mul(X, only_use(Tanh(Softplus(X)))))
def fuse_mish(b: Builder, x: Value) -> Value:
    return b.op(ops.Mish, x)


@rule(Mul)
def fuse_gelu(b: Builder, node: ops.Mul) -> Value | None:
    """x / 2 * (1 + erf(x / sqrt(2))), wherever the half stands."""
    unscaled, outer_factor = split_factor(node.y)
    product = unscaled.produced_by(ops.Mul)
    if not product:
        return None
    for left, right in operand_orders(product):
        gate, gate_factor = split_factor(right)
        if erf := _erf_plus_one(gate):
            x, x_factor = split_factor(left)
            argument, argument_factor = split_factor(erf.x)
            is_halved = outer_factor * x_factor * gate_factor == 0.5
            if is_halved and argument is x and math.isclose(argument_factor, math.sqrt(0.5), rel_tol=1e-6):
                return b.op(ops.Gelu, x, approximate="none")
    return None


def _erf_plus_one(value: Value) -> ops.Erf | None:
    if total := value.produced_by(ops.Add):
        for curve, one in operand_orders(total):
            if curve.produced_by(ops.Erf) and one.splat_value() == 1 and curve.shape == value.shape:
                return curve.producer
    return None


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
