"""Interval analysis: the least and the greatest number that each value of a graph can hold."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Value
from mconv.ir.intervals import EVERYTHING, NOT_NEGATIVE, Range, type_range, union
from mconv.ir.node import Node
from mconv.ir.tensors import SMALL

_LOOP_PASSES = 8
_MAX_TRACED = 64
_MAX_READ_INTEGERS = 1 << 22


class Ranges:
    """The ranges of a graph's values, those in its bodies too: `ranges[value]`. Rounding and NaN are left out.

    By default every bound is proven. The arguments are assumptions: `inputs` has ranges of inputs, `max_size`
    bounds the dynamic sizes that `size_limits` lacks, and `unknown_integers` and `unknown_floats` stand in for the
    bounds that are not known. Large constants are not read, so weights stay on disk.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[Value, Range] | None = None,
        max_size: int | None = None,
        unknown_integers: Range = EVERYTHING,
        unknown_floats: Range = EVERYTHING,
        size_limits: Mapping[str, int] | None = None,
    ) -> None:
        self._known, self._size_limits = dict(inputs or {}), size_limits or {}
        self._max_size, self._unknown_integers, self._unknown_floats = max_size, unknown_integers, unknown_floats
        self._visit(graph, _LOOP_PASSES)

    def __getitem__(self, value: Value) -> Range:
        if value not in self._known:
            self._record(value, _constant_range(value))
        return self._known[value]

    def add(self, node: Node) -> None:
        """Takes in a node that is not in the graph. Those that make its inputs come first."""
        self._visit_node(node, _LOOP_PASSES)

    def assume(self, value: Value, found: Range) -> None:
        """Sets the range of a value, for the nodes that are added from now on."""
        self._known[value] = found

    def size(self, size: Dim) -> Range:
        limited = {
            atom.name: dims.symbol(atom.name, max(atom.low, -most), _capped(atom, most))
            for atom in dims.symbol_atoms(size)
            if (most := self._size_limits.get(atom.name, self._max_size)) is not None
        }
        with suppress(ZeroDivisionError):  # the model does not run within these limits
            size = dims.substitute(size, limited) if limited else size
        return Range(*map(float, dims.bounds(size)))

    def indices(self, size: Dim) -> Range:
        """The range of the indices into an axis of this size."""
        return Range(0, max(self.size(size).high - 1, 0))

    def count(self, sizes: Iterable[Dim]) -> Range:
        """The range of the number of elements in axes of these sizes."""
        return self.size(dims.product(sizes)).within(NOT_NEGATIVE)

    def _record(self, value: Value, found: Range) -> None:
        low, high = self._unknown_floats if is_float(value.dtype) else self._unknown_integers
        found = Range(
            found.low if math.isfinite(found.low) else min(low, found.high),
            found.high if math.isfinite(found.high) else max(high, found.low),
        )
        if not is_float(value.dtype):
            whole = type_range(value.dtype)
            if found.low < whole.low or found.high > whole.high:  # it wraps around
                found = whole
        self._known[value] = found

    def _visit(self, graph: Graph, passes: int) -> None:
        for node in graph.nodes:
            self._visit_node(node, passes)

    def _visit_node(self, node: Node, passes: int) -> None:
        for value, found in zip(node.outputs, self._results(node, passes)):
            if value.sizes is not None and value.sizes.size:
                found = union(map(self.size, value.sizes.ravel().tolist()))
            self._record(value, found)

    def _body(self, body: Graph, arguments: Sequence[Range], passes: int) -> list[Range]:
        for value, found in zip(body.inputs, arguments):
            self._record(value, found)
        self._visit(body, passes)
        return [self[output.value] for output in body.outputs]

    def _loop(self, node: ops.Loop, passes: int) -> list[Range]:
        steps = self.size(node.trips).high if node.trips is not None else math.inf
        counter = Range(0, max(steps - 1, 0))
        given = [self[value] for value in node.arguments]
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
        if isinstance(node, ops.Loop):
            return self._loop(node, passes)
        if isinstance(node, ops.If):
            arguments = [self[value] for value in node.arguments]
            branches = [self._body(body, arguments, passes) for body in node.bodies()]
            return [union(pair) for pair in zip(*branches)]
        return node.result_ranges(self)


def may_be_negative(indices: Value) -> bool:
    """Judged by the nearest nodes that compute them."""
    ranges = Ranges(Graph())
    seen: set[Node] = set()

    def visit(value: Value) -> None:
        node = value.producer
        if node and value.const is None and node not in seen and len(seen) < _MAX_TRACED:
            seen.add(node)
            for operand in () if node.is_decision else node.operands():
                visit(operand)
            ranges.add(node)

    visit(indices)
    return ranges[indices].low < 0


def _capped(atom: dims.Atom, max_size: int) -> float:
    return min(atom.high, max(atom.low, max_size))


def _constant_range(value: Value) -> Range:
    is_wide_integer = value.dtype in ("int32", "int64")
    if value.const is None or not 0 < value.const.size <= (_MAX_READ_INTEGERS if is_wide_integer else SMALL):
        return EVERYTHING if is_wide_integer else type_range(value.dtype)
    numbers = value.const.array()
    low, high = numbers.min().item(), numbers.max().item()
    return Range(low, high) if low <= high else EVERYTHING  # NaN
