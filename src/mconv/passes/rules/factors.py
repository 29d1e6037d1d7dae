"""Looks through the scalar factors that exporters put in varying places."""

from __future__ import annotations

from collections import Counter

from mconv.ir import ops
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.passes.patterns import Match, Pattern, operand_orders

_MAX_STEPS = 12


def split_factor(value: Value) -> tuple[Value, float]:
    """A value without the scalars that multiply or divide it, and the factor that they amount to."""
    node = value.produced_by(ops.Mul, ops.Div)
    if node and value.dtype == "float32":
        for x, scalar in operand_orders(node):
            number = scalar.splat_value()
            if number and x.shape == value.shape:
                inner, inner_factor = split_factor(x)
                factor = number if isinstance(node, ops.Mul) else 1 / number
                return inner, inner_factor * factor
    return value, 1.0


def is_inexact(value: Value) -> bool:
    """Whether it comes from a layer with weights or a norm, whose last digits already differ between runtimes.

    Only there may arithmetic be regrouped. Elsewhere a float may be an index, or an input that is about to be rounded.
    """
    for _ in range(_MAX_STEPS):
        node = value.producer
        if value.dtype != "float32" or node is None or isinstance(node, ops.Rounding | ops.FakeQuantize | ops.Cast):
            return False
        if isinstance(node, ops.WeightedLayer | ops.Normalization):
            return True
        computed = [operand for operand in node.operands() if operand.const is None]
        if not computed or not (isinstance(node, ops.Elementwise) or node.moves_elements or node.keeps_range):
            return False
        value = computed[0]
    return False


class Scaled(Pattern):
    """A pattern times any number of scalars. `name` captures their factor, which is 1 if there are none."""

    def __init__(self, inner: Pattern, name: str) -> None:
        self.inner, self.name = inner, name

    def match(self, value: Value | None, user: Node, state: Match) -> list[Match]:
        if value is None:
            return []
        unscaled, factor = split_factor(value)
        return [bound for inner in self.inner.match(unscaled, user, state) for bound in inner.bind(self.name, factor)]

    def capture_counts(self) -> Counter[str]:
        return self.inner.capture_counts() + Counter([self.name])
