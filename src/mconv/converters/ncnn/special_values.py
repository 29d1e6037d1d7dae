"""Where a model tests for NaN or infinity, and whether ncnn can carry those special values up to the test.

Most of ncnn's kernels turn them into other numbers, and each processor into different ones.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from mconv.analysis.ranges import Ranges
from mconv.analysis.special_values import KEEPING, is_special_constant
from mconv.ir import ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.schemas.ncnn_layers import FLOAT_MAX

MAX_EXPONENT = float(np.log(FLOAT_MAX))
# These may make a special value out of finite numbers, and `makes_one` does not know where.
_PARTIAL = (
    ops.Asin, ops.Acos, ops.Acosh, ops.Atanh, ops.Log1p, ops.Expm1, ops.Sinh, ops.Cosh, ops.ReduceLogSum,
    ops.Native, ops.ControlFlow,
)  # fmt: skip


def floats_of(node: Node) -> list[Value]:
    return [value for value in node.operands() if is_float(value.dtype)]


def may_be_nan(x: Value) -> bool:
    """Whether it comes straight from a root, a logarithm or a quotient, wherever its elements have moved since."""
    pending, seen = [x], set[Node]()
    while pending:
        maker = pending.pop().before(ops.Add, ops.Sub, ops.Mul, ops.Neg, ops.Abs, ops.Reshape).producer
        if maker is None or maker in seen:
            continue
        if _may_make_nan(maker):
            return True
        seen.add(maker)
        pending += floats_of(maker) if maker.moves_elements else []
    return False


def _may_make_nan(node: Node) -> bool:
    if isinstance(node, ops.Division) and is_float(node.y.dtype):
        return node.right.const is None or not node.right.array().all()
    return isinstance(node, ops.Sqrt | ops.Log)


def ancestors(graph: Graph, values: Iterable[Value]) -> list[Node]:
    """The nodes through which floats come to these values, in the graph's order."""
    reached, found = set(values), []
    for node in reversed(graph.nodes):
        if any(value in reached and value.const is None for value in node.outputs):
            found.append(node)
            reached.update(floats_of(node))
    return found[::-1]


class SpecialValues:
    """What may be special among the `tested` values and those before them. Weights are taken not to overflow."""

    def __init__(self, graph: Graph, tested: list[Value]) -> None:
        stated = {value: graph.input_ranges[value.name] for value in graph.inputs if value.name in graph.input_ranges}
        states = [graph.input_of(state) for state in graph.state]
        fed = [value for value in graph.inputs if is_float(value.dtype) and value not in (*stated, *states)]
        self._ranges = Ranges(graph, stated)
        # The values that may be special, each with the inputs that may be the cause.
        self.causes: dict[Value, set[Value]] = {value: {value} for value in fed}
        self.causes |= {value: set(fed) for value in states if fed and is_float(value.dtype)}
        # Those of them that ncnn would get wrong, each with the first node at fault.
        self.losses: dict[Value, Node] = {}
        self.nodes = [node for node in ancestors(graph, tested) if self._follow(node)]

    def _follow(self, node: Node) -> bool:
        operands = floats_of(node)
        self.causes |= {value: set() for value in operands if is_special_constant(value)}
        special = [value for value in operands if value in self.causes]
        if not special and not self.makes_one(node):
            return False
        has_plain_exponent = isinstance(node, ops.Pow) and node.right.splat_value() is not None
        losses = [self.losses[value] for value in special if value in self.losses]
        losses += [] if isinstance(node, KEEPING) or has_plain_exponent else [node]
        for result in node.outputs:
            self.causes[result] = set().union(*(self.causes[value] for value in special))
            if losses:
                self.losses[result] = losses[0]
        return True

    def makes_one(self, node: Node) -> bool:
        if isinstance(node, _PARTIAL) or FLOAT_MAX < self._ranges[node.y].magnitude < np.inf:
            return True
        if isinstance(node, ops.Pad):
            return not np.isfinite(node.value)
        if not isinstance(node, ops.Division | ops.Reciprocal | ops.Pow | ops.Sqrt | ops.Log | ops.Exp):
            return False
        if isinstance(node, ops.Division) and node.right.const is not None:
            return not node.right.array().all()
        low, high = self._ranges[node.right if isinstance(node, ops.Division) else node.x]
        if isinstance(node, ops.Pow):
            power = node.right.splat_value()
            return low <= 0 and (power is None or power < 0 or (low < 0 and power % 1 != 0))
        if isinstance(node, ops.Exp):
            return high > MAX_EXPONENT
        if isinstance(node, ops.Sqrt):
            return low < 0
        return low <= 0 and (high >= 0 or isinstance(node, ops.Log))


def may_turn_special(graph: Graph, x: Value) -> bool:
    """Whether finite inputs may give NaN or infinity there, or on the way."""
    found = SpecialValues(graph, [x])
    return any(found.makes_one(node) or any(map(is_special_constant, floats_of(node))) for node in found.nodes)


def why_untestable(graph: Graph, x: Value) -> str:
    found = SpecialValues(graph, [x])
    loss = found.losses.get(x)
    place = loss.origins[-1] if loss and loss.origins else "a layer before it"
    reason = f"it looks for NaN or infinity, which ncnn does not keep through {place}"
    flags = " ".join(
        f"--input-range {value.name}=LOW..HIGH" for value in graph.inputs if value in found.causes.get(x, ())
    )
    return f"{reason}; if the model is fed neither, state its values with {flags}" if flags else reason
