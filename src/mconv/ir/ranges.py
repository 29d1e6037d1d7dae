"""Interval analysis: the least and the greatest number that each value of a graph can hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.dtypes import is_float, numpy_type
from mconv.ir.graph import Graph, Node, Value
from mconv.ir.ops import OPS
from mconv.ir.tensors import SMALL

_LOOP_PASSES = 8
_MAX_READ_INTEGERS = 1 << 22


class Range(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: Range) -> Range:
        return Range(*(min(max(end, other.low), other.high) for end in self))


EVERYTHING = Range(-math.inf, math.inf)


def union(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges)
    return Range(min(lows), max(highs))


def type_range(dtype: str) -> Range:
    if is_float(dtype):
        return EVERYTHING
    if dtype == "bool":
        return Range(0, 1)
    limits = np.iinfo(numpy_type(dtype))
    return Range(limits.min, limits.max)


class Ranges:
    """The ranges of a graph's values, those in its bodies too: `ranges[value]`. Rounding and NaN are left out.

    By default every bound is proven. The arguments are assumptions: `inputs` has ranges of inputs, `max_size`
    bounds the dynamic sizes, and `unknown_integers` stands in for integers of which nothing is known.
    Large constants are not read, so weights stay on disk.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[Value, Range] | None = None,
        max_size: int | None = None,
        unknown_integers: Range = EVERYTHING,
    ) -> None:
        self._known = dict(inputs or {})
        self._max_size, self._unknown_integers = max_size, unknown_integers
        self._visit(graph, _LOOP_PASSES)

    def __getitem__(self, value: Value) -> Range:
        if value not in self._known:
            self._record(value, _constant_range(value))
        return self._known[value]

    def size(self, size: Dim) -> Range:
        if self._max_size is not None:
            limited = {
                atom.name: dims.symbol(atom.name, max(atom.low, -self._max_size), _capped(atom, self._max_size))
                for atom in dims.symbol_atoms(size)
            }
            size = dims.substitute(size, limited)
        return Range(*map(float, dims.bounds(size)))

    def _record(self, value: Value, found: Range) -> None:
        if not is_float(value.dtype):
            low, high = self._unknown_integers
            found = Range(
                found.low if math.isfinite(found.low) else min(low, found.high),
                found.high if math.isfinite(found.high) else max(high, found.low),
            )
            whole = type_range(value.dtype)
            if found.low < whole.low or found.high > whole.high:  # it wraps around
                found = whole
        self._known[value] = found

    def _visit(self, graph: Graph, passes: int) -> None:
        for node in graph.nodes:
            for value, found in zip(node.outputs, self._results(node, passes)):
                if value.sizes is not None:
                    found = union(map(self.size, value.sizes.ravel().tolist()))
                self._record(value, found)

    def _body(self, body: Graph, arguments: Sequence[Range], passes: int) -> list[Range]:
        for value, found in zip(body.inputs, arguments):
            self._record(value, found)
        self._visit(body, passes)
        return [self[output.value] for output in body.outputs]

    def _loop(self, node: Node, passes: int) -> list[Range]:
        steps = self.size(node.trips).high if node.trips is not None else math.inf
        counter = Range(0, max(steps - 1, 0))
        given = [self[value] for value in node.inputs[1:]]
        carried, shared = given[: node.carried], given[node.carried :]
        for step in range(1, passes + 1):
            results = self._body(node.body, [counter, *carried, *shared], 0)[1:]
            wider = [union(pair) for pair in zip(carried, results)]
            if wider == carried or step >= steps:
                return wider + results[node.carried :]
            carried = wider
        # What has not settled may be anything.
        carried = [
            union([found, EVERYTHING if is_float(value.dtype) else self._unknown_integers])
            for found, value in zip(carried, node.outputs)
        ]
        results = self._body(node.body, [counter, *carried, *shared], 0)[1:]
        return [union(pair) for pair in zip(carried, results)] + results[node.carried :]

    def _results(self, node: Node, passes: int) -> list[Range]:
        if node.op == "Loop":
            return self._loop(node, passes)
        if node.op == "If":
            arguments = [self[value] for value in node.inputs[1:]]
            return [*map(union, zip(*(self._body(body, arguments, passes) for body in node.bodies())))]
        if node.op == "TopK":
            return [self[node.x], self._positions(node.x.shape[node.axis])]
        return [self._result(node)] * len(node.outputs)

    def _positions(self, size: Dim) -> Range:
        return Range(0, max(self.size(size).high - 1, 0))

    def _count(self, sizes: Iterable[Dim]) -> Range:
        return self.size(dims.product(sizes)).within(Range(0, math.inf))

    def _result(self, node: Node) -> Range:
        op = node.op
        if op in _FIXED:
            return _FIXED[op]
        if op in _RULES:
            return _RULES[op](*(self[value] for value in node.operands()))
        if op == "Iota":
            return self._positions(node.count)
        if op == "ArgMax":
            return self._positions(node.x.shape[node.axis])
        if op in ("NonZero", "NonMaxSuppression"):
            return union(map(self._positions, (1, *node.x.shape)))
        if op == "Sizes":
            return union(map(self.size, node.sizes or (0,)))
        if op == "Cast":
            return self[node.x] if is_float(node.to) else _rounded(self[node.x])
        if op == "Clip":
            return self[node.x].within(Range(node.low, node.high))
        if op in ("Div", "FloorDiv"):
            quotient = _divide(self[node.x], self[node.inputs[1]], is_float(node.y.dtype))
            return quotient if op == "Div" and is_float(node.y.dtype) else _rounded(quotient)
        if op == "Pad":
            return union([self[node.x], Range(node.value, node.value)])
        if op in ("ReduceSum", "ReduceL1", "ReduceSumSquare", "ReduceProd"):
            return _reduced(op, self[node.x], self._count(node.x.shape[axis] for axis in node.axes))
        if op == "CumSum":
            return _multiply(self[node.x], Range(1, max(self._count([node.x.shape[node.axis]]).high, 1)))
        if op in ("MatMul", "Linear"):
            left, right, *bias = (self[value] for value in node.operands())
            total = _multiply(_multiply(left, right), self._count(node.x.shape[-1:]))
            return _add(total, bias[0]) if bias else total
        if op.startswith("Scatter"):
            is_plain = node.attrs.get("reduction") in ("none", "min", "max")
            return union([self[node.x], self[node.inputs[2]]]) if is_plain else EVERYTHING
        if op.startswith("Gather"):
            return union([self[node.x], Range(0, 0)]) if node.attrs.get("zero_outside") else self[node.x]
        if op in _SELECTING or OPS[op].moves:
            return union(self[value] for value in node.operands())
        return EVERYTHING


def _capped(atom: dims.Atom, max_size: int) -> float:
    return min(atom.high, max(atom.low, max_size))


def _constant_range(value: Value) -> Range:
    is_wide_integer = value.dtype in ("int32", "int64")
    if value.const is None or not 0 < value.const.size <= (_MAX_READ_INTEGERS if is_wide_integer else SMALL):
        return EVERYTHING if is_wide_integer else type_range(value.dtype)
    numbers = value.const.array()
    low, high = numbers.min().item(), numbers.max().item()
    return Range(low, high) if low <= high else EVERYTHING  # NaN


def _add(a: Range, b: Range) -> Range:
    low, high = a.low + b.low, a.high + b.high
    return Range(low, high) if low <= high else EVERYTHING  # opposite infinities


def _negate(a: Range) -> Range:
    return Range(-a.high, -a.low)


def _absolute(a: Range) -> Range:
    return Range(max(a.low, -a.high, 0), a.magnitude)


def _multiply(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return Range(min(corners), max(corners))


def _divide(a: Range, b: Range, are_floats: bool) -> Range:
    if b.low <= 0 <= b.high:
        return EVERYTHING if are_floats else Range(-a.magnitude, a.magnitude)
    return _multiply(a, Range(1 / b.high, 1 / b.low))


def _rounded(a: Range) -> Range:
    return Range(float(np.floor(float(a.low))), float(np.ceil(float(a.high))))


def _power(base: Range, exponent: Range) -> Range:
    if exponent.low < 0:
        return EVERYTHING
    with np.errstate(over="ignore"):
        peak = float(np.power(float(max(base.magnitude, 1)), float(exponent.high)))
    if math.isfinite(base.magnitude) and math.isfinite(exponent.high):
        peak = min(peak, 1e300)  # still known to be large, rather than unknown
    return Range(0 if base.low >= 0 else -peak, peak)


def _bitwise(a: Range, b: Range) -> Range:
    peak = 2 * max(a.magnitude, b.magnitude) + 1
    return Range(0 if min(a.low, b.low) >= 0 else -peak, peak)


def _bitwise_and(a: Range, b: Range) -> Range:
    masks = [side.high for side in (a, b) if side.low >= 0]
    return Range(0, min(masks)) if masks else _bitwise(a, b)


def _reduced(op: str, a: Range, count: Range) -> Range:
    if op == "ReduceProd":
        return _power(a, count)
    if op == "ReduceSumSquare":
        a = _multiply(_absolute(a), _absolute(a))
    return _multiply(_absolute(a) if op == "ReduceL1" else a, count)


# Each of their results is one of their elements, or lies between them.
_SELECTING = ("ReduceMax", "ReduceMin", "ReduceMean", "MaxPool", "DepthToSpace", "SpaceToDepth", "Detections")
_FIXED = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), Range(0, 1)),
    **dict.fromkeys(("Tanh", "Sin", "Cos", "Erf", "Sign"), Range(-1, 1)),
    **dict.fromkeys(("Exp", "Softplus", "Sqrt", "ReduceL2"), Range(0, math.inf)),
}
_RULES: dict[str, Callable[..., Range]] = {
    "Add": _add,
    "Sub": lambda a, b: _add(a, _negate(b)),
    "Mul": _multiply,
    "Neg": _negate,
    "Abs": _absolute,
    "Pow": _power,
    "Relu": lambda a: a.within(Range(0, math.inf)),
    "Max": lambda a, b: Range(max(a.low, b.low), max(a.high, b.high)),
    "Min": lambda a, b: Range(min(a.low, b.low), min(a.high, b.high)),
    "Mod": lambda a, b: union([b, Range(0, 0)]),
    "FMod": lambda a, b: union([a, Range(0, 0)]).within(Range(-b.magnitude, b.magnitude)),
    "Where": lambda condition, a, b: union([a, b]),
    "BitwiseAnd": _bitwise_and,
    "BitwiseOr": _bitwise,
    "BitwiseXor": _bitwise,
    "BitwiseNot": lambda a: Range(-a.high - 1, -a.low - 1),
    **dict.fromkeys(("Floor", "Ceil", "Round", "Trunc"), _rounded),
}
