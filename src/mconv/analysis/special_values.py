"""Where a model tests for NaN or infinity, and which of its inputs may therefore hold those special values."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mconv.ir import ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node

# Before a test, every target gives what IEEE 754 asks for on these, on x86 and on ARM.
KEEPING = (
    ops.Cast, ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Reciprocal, ops.Neg, ops.Abs, ops.Sqrt, ops.Log, ops.Exp,
    ops.Where, ops.Reshape, ops.Transpose, ops.Slice, ops.Split, ops.Concat, ops.Expand, ops.Tile, ops.Pad,
    ops.Gathering, ops.ReduceSum, ops.ReduceMean, ops.ReduceL1, ops.ReduceSumSquare, ops.MatMul, ops.Linear,
)  # fmt: skip


def is_test(node: Node) -> bool:
    """IsNaN and IsInf, and their other spellings: x == x, x - x == 0, and a comparison with an infinity."""
    if not isinstance(node, ops.Comparison) or not is_float(node.left.dtype):
        return isinstance(node, ops.FloatTest)
    pairs = [node, *filter(None, (value.produced_by(ops.Sub) for value in node.operands()))]
    if isinstance(node, ops.Less | ops.Greater):  # these are false for equal numbers and for NaN alike
        pairs = pairs[1:]
    return any(pair.left is pair.right for pair in pairs) or any(map(is_special_constant, node.operands()))


def is_special_constant(value: Value) -> bool:
    return value.const is not None and not all(np.isfinite(chunk).all() for chunk in value.const.chunks())


def with_special_operands(graph: Graph, special: set[Value], tests: set[Node]) -> Iterator[Node]:
    """The nodes that `special` values reach. A Where that follows one of the `tests` removes them."""
    special, verdicts = set(special), set[Value]()
    for node in graph.nodes:
        is_informed = node in tests or not verdicts.isdisjoint(node.operands())
        if is_informed and not isinstance(node, ops.Where):
            verdicts.update(node.outputs)
        if not special.isdisjoint(node.operands()):
            yield node
            if not (isinstance(node, ops.Where) and node.condition in verdicts):
                special.update(value for value in node.outputs if is_float(value.dtype))


def inputs_with_special_values(graph: Graph) -> set[str]:
    """Those that the model tests, and gives to no other layer that might lose such a value before it is removed."""
    tests, found = set(filter(is_test, graph.nodes)), set()
    for value in graph.inputs if tests else ():
        reached = set(with_special_operands(graph, {value}, tests))
        if reached & tests and all(isinstance(node, (*KEEPING, ops.Comparison, ops.FloatTest)) for node in reached):
            found.add(value.name)
    return found
