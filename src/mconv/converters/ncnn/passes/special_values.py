"""Builds the tests for NaN and infinity, and what leads to them, from the layers that get those values right.

A strict comparison is false for NaN, and a gather drops what it does not pick, which a product with 0 does not. All of
it stays in fp32 on the CPU. A test that no special value can reach is a constant. The writer refuses any other.
"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial, reduce

from mconv.analysis.special_values import is_test, with_special_operands
from mconv.converters.ncnn.own_ops import ExactReciprocal
from mconv.converters.ncnn.passes.replacing import replace_nodes
from mconv.converters.ncnn.special_values import MAX_EXPONENT, SpecialValues, floats_of, may_be_nan
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder, Operand
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.passes.rewriter import sweep
from mconv.schemas.ncnn_layers import FLOAT_MAX


def guard_comparisons(graph: Graph) -> None:
    """`==`, `>=` and `<=` are written as "not", and so would hold for the NaN of a root, a logarithm or a quotient."""

    def is_unsafe(node: Node) -> bool:
        is_negation = isinstance(node, ops.Equal | ops.GreaterOrEqual | ops.LessOrEqual)
        return is_negation and any(map(may_be_nan, floats_of(node))) and not is_test(node)

    if any(map(is_unsafe, graph.nodes)):
        sweep(graph, lambda b, node: _exact_form(b, node) if is_unsafe(node) else None)


def lower_tests(graph: Graph) -> None:
    if not any(map(is_test, graph.walk())):
        return
    while any(node.bodies() for node in graph.nodes) and replace_nodes(graph, _written_out):
        pass
    tests = {node: [value for value in floats_of(node) if value.const is None] for node in graph.nodes if is_test(node)}
    found = SpecialValues(graph, [value for values in tests.values() for value in values])
    refused = {node: at for node in tests for at, value in enumerate(node.inputs) if value in found.losses}
    exact = _exact_nodes(graph, found, set(tests))

    def replacement(b: Builder, node: Node) -> list[Value] | None:
        if node in refused:
            return None if isinstance(node, ops.FloatTest) else [_refusable(b, node, node.inputs[refused[node]])]
        if node not in exact:
            return [b.full(node.y.shape, False, "bool")] if isinstance(node, ops.FloatTest) else None
        node.origins = b.origins = tuple(origin._replace(needs_fp32=True) for origin in node.origins)
        result = _exact_form(b, node)
        return [result] if result else None

    replace_nodes(graph, replacement)


def _written_out(b: Builder, node: Node) -> list[Value] | None:
    """Branches and loops choose with a Where too."""
    if isinstance(node, ops.If | ops.Loop):
        with suppress(Unsupported), b.attempt():
            return node.expand(b)
    return None


def _refusable(b: Builder, node: Node, x: Value) -> Value:
    return b.expand(b.op(ops.IsNaN, x), node.y.shape)


def _exact_nodes(graph: Graph, found: SpecialValues, tests: set[Node]) -> set[Node]:
    """Those on the way to a test, and those that compare or choose a special value before a test has removed it."""
    exact, special = set(found.nodes), set(found.causes)
    # Of the inputs, only those count that the model tests.
    special -= set(graph.inputs) - {value for node in exact | tests for value in node.operands()}
    for node in with_special_operands(graph, special, tests):
        if isinstance(node, ops.FloatTest | ops.Comparison | ops.Where) or _is_cast_to_bool(node):
            exact.add(node)
    return exact - {node for node in tests if found.causes.keys().isdisjoint(node.operands())}


def _is_cast_to_bool(node: Node) -> bool:
    return isinstance(node, ops.Cast) and node.to == "bool"


def _exact_form(b: Builder, node: Node) -> Value | None:
    if isinstance(node, ops.IsNaN):
        return b.op(ops.Not, _is_number(b, node.x))
    if isinstance(node, ops.IsInf):
        sides = {(1, 1): b.op(ops.Abs, node.x), (1, 0): b.op(ops.Neg, node.x), (0, 1): node.x}
        side = sides.get((bool(node.detect_negative), bool(node.detect_positive)))
        return b.apply(ops.Greater, side, FLOAT_MAX) if side else b.full(node.y.shape, False, "bool")
    if isinstance(node, ops.Equal | ops.GreaterOrEqual | ops.LessOrEqual):  # they are written as "not"
        numbers = [_is_number(b, value) for value in dict.fromkeys(node.inputs)]
        return reduce(partial(b.apply, ops.And), numbers, b.rebuild(node, *node.inputs))
    if _is_cast_to_bool(node):
        return b.op(ops.Or, b.rebuild(node, node.x), b.op(ops.Not, _is_number(b, node.x)))
    if isinstance(node, ops.Where):
        return _select(b, node.condition, node.if_true, node.if_false)
    if isinstance(node, ops.Reciprocal):
        return b.op(ExactReciprocal, node.x)
    if isinstance(node, ops.Div) and (node.right.const is None or not node.right.array().all()):
        return b.mul(node.left, b.op(ExactReciprocal, node.right))
    return _exact_function(b, node) if isinstance(node, ops.Sqrt | ops.Log | ops.Exp) else None


def _exact_function(b: Builder, node: ops.Sqrt | ops.Log | ops.Exp) -> Value:
    """ncnn's own function for the ordinary numbers, and constants for the rest."""
    x, y = node.x, b.rebuild(node, node.x)
    y = _select(b, b.apply(ops.Greater, x, MAX_EXPONENT if isinstance(node, ops.Exp) else FLOAT_MAX), math.inf, y)
    if isinstance(node, ops.Exp):
        return _select(b, b.apply(ops.Less, x, -MAX_EXPONENT), 0, _select(b, _is_number(b, x), y, x))
    is_zero = b.op(ops.And, _is_number(b, x), b.op(ops.Not, b.apply(ops.Less, x, 0)))
    outside = _select(b, is_zero, -math.inf if isinstance(node, ops.Log) else 0, math.nan)
    return _select(b, b.apply(ops.Greater, x, 0), y, outside)


def _is_number(b: Builder, x: Value) -> Value:
    return b.apply(ops.Greater, b.op(ops.Abs, x), -1)


def _select(b: Builder, condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """A Where, as a gather from the rows of both branches."""
    dtype = next((side.dtype for side in (if_true, if_false) if isinstance(side, Value)), "float32")
    sides = [b.value(side, dtype) for side in (if_false, if_true)]
    shape = b.broadcast_shape(condition.shape, *(side.shape for side in sides))
    width = shape[-1] if shape else 1
    counts = [dims.product(side.shape[:-1]) for side in sides]
    rows = [b.reshape(b.expand(side, (width,)), (count, width)) for side, count in zip(sides, counts)]
    first, second = (b.reshape(b.iota(count, "int64"), (*x.shape[:-1], 1)) for x, count in zip(sides, counts))
    places = b.expand(b.where(condition, b.add(second, counts[0]), first), shape)
    places = b.reshape(places, (dims.product(shape[:-1]), width))
    return b.reshape(b.op(ops.GatherElements, b.concat(rows, 0), places, axis=0), shape)
