"""Rules that recognise activations which an exporter spelled out."""

from __future__ import annotations

import math

from mconv.ir import ops
from mconv.ir.graph import Value
from mconv.passes.rewrite import Rewriter, both_orders, rule


def scaled(value: Value) -> tuple[Value, float]:
    """A value without the plain numbers that multiply or divide it, and their product."""
    node = value.produced_by(ops.Mul, ops.Div)
    if node and value.dtype == "float32":
        for x, number in both_orders(node) if isinstance(node, ops.Mul) else [node.inputs]:
            if (factor := number.splat_value()) and x.shape == value.shape:
                inner, inner_factor = scaled(x)
                return inner, inner_factor * (factor if isinstance(node, ops.Mul) else 1 / factor)
    return value, 1.0


def shifted(value: Value) -> tuple[Value, float]:
    """A value without a plain number that is added to it, and that number."""
    if node := value.produced_by(ops.Add):
        for x, number in both_orders(node):
            if (shift := number.splat_value()) is not None and x.shape == value.shape:
                return x, shift
    return value, 0.0


@rule(ops.Mul)
def recognize_gated(b: Rewriter, node: ops.Mul) -> Value | None:
    for x, gate in both_orders(node):
        maker = b.single_use_producer(gate, ops.Sigmoid, ops.HardSigmoid, ops.Tanh)
        if maker and isinstance(maker, ops.Tanh):
            if (soft := maker.x.produced_by(ops.Softplus)) and soft.x is x:
                return b.op(ops.Mish, x)
        elif maker and maker.x is x:
            if isinstance(maker, ops.HardSigmoid):
                return b.op(ops.HardSwish, x, alpha=maker.alpha, beta=maker.beta)
            return b.op(ops.Swish, x)
    return None


@rule(ops.Mul)
def recognize_gelu(b: Rewriter, node: ops.Mul) -> Value | None:
    """x / 2 * (1 + erf(x / sqrt(2))), wherever the half stands."""
    core, factor = scaled(node.y)
    product = core.produced_by(ops.Mul)
    for left, right in both_orders(product) if product else ():
        (x, x_factor), (gate, gate_factor) = scaled(left), scaled(right)
        curve, shift = shifted(gate)
        if shift == 1 and (erf := curve.produced_by(ops.Erf)) and factor * x_factor * gate_factor == 0.5:
            argument, inner = scaled(erf.x)
            if argument is x and math.isclose(inner, math.sqrt(0.5), rel_tol=1e-6):
                return b.op(ops.Gelu, x, approximate="none")
    return None


@rule(ops.PRelu)
def recognize_leaky_relu(b: Rewriter, node: ops.PRelu) -> Value | None:
    slope = node.inputs[1].splat_value()
    return None if slope is None or node.x.shape != node.y.shape else b.op(ops.LeakyRelu, node.x, alpha=slope)
