"""Induction variables, and the number of steps that a loop's condition allows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.folding import sizes_of
from mconv.ir.graph import Graph, Value
from mconv.ir.ops.elementwise import Elementwise

_STEP = "#step"
# For each comparison, the sign of left - right while it holds, and whether it holds at 0.
_ORDERS = {ops.Less: (-1, False), ops.LessOrEqual: (-1, True), ops.Greater: (1, False), ops.GreaterOrEqual: (1, True)}


def as_formula(value: Value) -> Dim | None:
    """The content of a tensor of one element, if it is a whole number that is known from sizes alone."""
    known = sizes_of(value) if dims.product(value.shape) == 1 else None
    return known.item() if known is not None and dims.is_whole(known.item()) else None


class _Formulas:
    """The numbers in a body as formulas of symbols that stand for some of its inputs."""

    def __init__(self, body: Graph, given: dict[Value, Dim]) -> None:
        self.known = given
        for node in body.nodes:
            if isinstance(node, Elementwise | ops.Reshape) and not node.symbols() and dims.product(node.y.shape) == 1:
                operands = [self[value] for value in node.operands()]
                if None not in operands:
                    arrays = [np.array([each], object) for each in operands]
                    result = np.asarray(node.evaluate_sizes(arrays), object).item()
                    if result is not None and dims.is_whole(result):
                        self.known[node.y] = result

    def __getitem__(self, value: Value) -> Dim | None:
        return self.known[value] if value in self.known else as_formula(value)


def find_counters(body: Graph, count: int) -> dict[int, int]:
    """The places of those of the `count` carried values that grow by a fixed amount, and that amount."""
    symbols: dict[Value, Dim] = {
        value: dims.symbol(f"#carried{place}", -math.inf)
        for place, value in enumerate(body.inputs[1 : 1 + count])
        if value.dtype in ("int32", "int64") and dims.product(value.shape) == 1
    }
    formulas, strides = _Formulas(body, dict(symbols)), {}
    for place, (value, output) in enumerate(zip(body.inputs[1 : 1 + count], body.outputs[1:])):
        after = formulas[output.value]
        is_number = value in symbols and output.value.shape == value.shape
        if is_number and after is not None and isinstance(stride := after - symbols[value], int):
            strides[place] = stride
    return strides


def step_limits(body: Graph, first_condition: Dim) -> tuple[Sequence[Dim], bool]:
    """The limits that a body's condition sets on the number of steps, and whether it says nothing else.

    `first_condition` is 1 where the loop starts at all, and else 0.
    """
    formulas = _Formulas(body, {body.inputs[0]: dims.symbol(_STEP, 0)})
    limits = [_limit(formulas, *term, first_condition) for term in _conjuncts(body.outputs[0].value, False)]
    return [limit for limit in limits if limit is not None], None not in limits


def _conjuncts(condition: Value, is_negated: bool) -> Iterator[tuple[Value, bool]]:
    """The terms that must all hold, or not hold where they are negated."""
    node = condition.producer
    if condition.const is not None and bool(condition.splat_value()) != is_negated:
        return
    if isinstance(node, ops.Not):
        yield from _conjuncts(node.x, not is_negated)
    elif isinstance(node, (ops.Reshape, ops.Or if is_negated else ops.And)):
        for operand in node.operands():
            yield from _conjuncts(operand, is_negated)
    else:
        yield condition, is_negated


def _limit(formulas: _Formulas, term: Value, is_negated: bool, first_condition: Dim) -> Dim | None:
    margin = _margin(formulas, term, is_negated)
    if margin is None:
        return None
    start = dims.substitute(margin, {_STEP: 0})
    stride = start - dims.substitute(margin, {_STEP: 1})
    if not isinstance(stride, int) or stride <= 0 or margin != start - stride * dims.symbol(_STEP, 0):
        return None
    further_steps = dims.ceil_divide(start, stride)
    if first_condition == dims.is_less(0, start + stride):  # the same test comes before the first step
        return dims.maximum(further_steps + 1, 0)
    return first_condition * (dims.maximum(further_steps, 0) + 1)


def _margin(formulas: _Formulas, term: Value, is_negated: bool) -> Dim | None:
    """A formula that is above 0 until the term first fails."""
    node = term.produced_by(ops.Equal, *_ORDERS)
    left, right = (formulas[value] for value in node.inputs) if node else (None, None)
    if node is None or left is None or right is None:
        return None
    if isinstance(node, ops.Equal):  # a counter must meet its bound, and not jump past it
        for gap in (left - right, right - left):
            start = dims.substitute(gap, {_STEP: 0})
            if is_negated and gap == start - dims.symbol(_STEP, 0) and dims.at_most(0, start):
                return gap
        return None
    sign, holds_at_zero = _ORDERS[type(node)]
    if is_negated:
        sign, holds_at_zero = -sign, not holds_at_zero
    return (left - right) * sign + int(holds_at_zero)
