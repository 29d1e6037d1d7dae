"""Rules that recognise activations which an exporter spelled out."""

from __future__ import annotations

import math

from mconv.ir.graph import Node, Value
from mconv.passes.rewrite import Rewriter, both_orders, rule


def scaled(value: Value) -> tuple[Value, float]:
    """A value without the plain numbers that multiply or divide it, and their product."""
    node = value.made_by("Mul", "Div")
    if node and value.dtype == "float32":
        for x, number in both_orders(node) if node.op == "Mul" else [node.inputs]:
            if (factor := number.splat_value()) and x.shape == value.shape:
                inner, inner_factor = scaled(x)
                return inner, inner_factor * (factor if node.op == "Mul" else 1 / factor)
    return value, 1.0


def shifted(value: Value) -> tuple[Value, float]:
    """A value without a plain number that is added to it, and that number."""
    if node := value.made_by("Add"):
        for x, number in both_orders(node):
            if (shift := number.splat_value()) is not None and x.shape == value.shape:
                return x, shift
    return value, 0.0


@rule("Mul")
def recognize_gated(b: Rewriter, node: Node) -> Value | None:
    for x, gate in both_orders(node):
        maker = b.single_use_producer(gate, "Sigmoid", "HardSigmoid", "Tanh")
        if maker and maker.op == "Tanh":
            if (soft := maker.x.made_by("Softplus")) and soft.x is x:
                return b.op("Mish", x)
        elif maker and maker.x is x:
            return b.op("Swish" if maker.op == "Sigmoid" else "HardSwish", x, **maker.attrs)
    return None


@rule("Mul")
def recognize_gelu(b: Rewriter, node: Node) -> Value | None:
    """x / 2 * (1 + erf(x / sqrt(2))), wherever the half stands."""
    core, factor = scaled(node.y)
    product = core.made_by("Mul")
    for left, right in both_orders(product) if product else ():
        (x, x_factor), (gate, gate_factor) = scaled(left), scaled(right)
        curve, shift = shifted(gate)
        if shift == 1 and (erf := curve.made_by("Erf")) and factor * x_factor * gate_factor == 0.5:
            argument, inner = scaled(erf.x)
            if argument is x and math.isclose(inner, math.sqrt(0.5), rel_tol=1e-6):
                return b.op("Gelu", x, approximate="none")
    return None


@rule("PRelu")
def recognize_leaky_relu(b: Rewriter, node: Node) -> Value | None:
    slope = node.inputs[1].splat_value()
    return None if slope is None or node.x.shape != node.y.shape else b.op("LeakyRelu", node.x, alpha=slope)
