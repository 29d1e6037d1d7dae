"""The warning about integers that may grow beyond what a target computes exactly."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from mconv.ir import ops
from mconv.ir.graph import Graph, Value
from mconv.ir.intervals import Range, type_range
from mconv.ir.node import Node
from mconv.ir.ranges import Ranges
from mconv.passes.driver import Pass
from mconv.passes.liveness import needed_nodes

# Nothing bounds an input, and a warning for every model would tell nothing. So inputs are taken to be ordinary.
ORDINARY_INTEGERS = Range(-(2**16), 2**16)
_MASK, _FLOATS = Range(0, 1), Range(-1, 1)
_ORDINARY_SIZE = 128
_MIN_HASH_BUCKETS = 256
_WIDE = ("int32", "int64")
_NEED_EXACT_OPERANDS = (ops.Division, ops.Bitwise)
_OPEN_BOUNDS = (2**31 - 1, 2**31, 2**63 - 1, 2**63)  # what exporters write for "no limit"


class IntegerLimit(NamedTuple):
    """How a runtime computes integers. Beyond `limit` it wraps around, or else rounds."""

    description: str
    limit: int
    wraps: bool


def large_integer_warning(target: IntegerLimit) -> Pass:
    return Pass("warn-of-large-integers", partial(_warn_of_large_integers, target=target))


def _warn_of_large_integers(graph: Graph, target: IntegerLimit) -> None:
    nodes = list(_live_nodes(graph))
    outputs = [output.value for output in graph.outputs if output.value.dtype in _WIDE]
    if not outputs and not any(value.dtype in _WIDE for node in nodes for value in node.operands()):
        return
    exact = [
        *outputs,
        *(value for node in nodes if isinstance(node, _NEED_EXACT_OPERANDS) for value in node.operands()),
    ]
    ranges = Ranges(graph, _input_ranges(graph, nodes, exact), _ORDINARY_SIZE, ORDINARY_INTEGERS)
    for node in nodes:
        if isinstance(node, ops.Comparison) or (isinstance(node, ops.Cast) and target.wraps):
            exact += node.operands()
    needed = _sources(nodes, exact)

    def is_too_large(value: Value) -> bool:
        return value in needed and ranges[value].magnitude > target.limit

    def candidates() -> Iterator[tuple[object, Value]]:
        for node in nodes:
            place = node.origins[-1] if node.origins else node.op_type
            yield from ((place, value) for value in node.outputs)
            if isinstance(node, (ops.Comparison, *_NEED_EXACT_OPERANDS)):
                for value in node.operands():
                    if value.const is None or ranges[value].magnitude not in _OPEN_BOUNDS:
                        yield place, value
        yield from ((f'output "{output.name}"', output.value) for output in graph.outputs)

    for place, value in candidates():
        if is_too_large(value):
            graph.note(
                f"at {place}, integers may reach {ranges[value].magnitude:.2g}, but {target.description}; "
                "check the model on your largest inputs, with --input"
            )
            return


def integer_input_ranges(graph: Graph, limit: int) -> dict[Value, Range]:
    """The assumed ranges of the wide integer inputs, for a type that rounds the integers beyond `limit`."""
    if not any(value.dtype in _WIDE for value in graph.inputs):
        return {}
    nodes = list(_live_nodes(graph))
    exact = [output.value for output in graph.outputs]
    for node in nodes:
        if isinstance(node, ops.Comparison):
            # Rounding cannot carry a number across a small constant.
            numbers = [value.splat_value() for value in node.operands()]
            if not any(number is not None and abs(number) < limit for number in numbers):
                exact += node.operands()
        elif isinstance(node, _NEED_EXACT_OPERANDS):
            exact += node.operands()
        elif isinstance(node, ops.Gathering):
            exact.append(node.inputs[1])
    return {value: found for value, found in _input_ranges(graph, nodes, exact).items() if value.dtype in _WIDE}


def _live_nodes(graph: Graph) -> Iterator[Node]:
    for node in needed_nodes(graph.nodes, [output.value for output in graph.outputs]):
        for body in node.bodies():
            yield from _live_nodes(body)
        yield node


def _sources(nodes: list[Node], values: Iterable[Value]) -> set[Value]:
    """The wide integers among `values`, and those that they are computed from."""
    operands_of: dict[Value, list[Value]] = {}
    for node in nodes:
        results = [output.value for body in node.bodies() for output in body.outputs]
        operands = [node.x] if isinstance(node, ops.Gathering) else list(node.operands())
        operands_of |= dict.fromkeys(node.outputs, operands + results)
        if isinstance(node, ops.If | ops.Loop):
            for body in node.bodies():  # the arguments are the last inputs of a body
                pairs = zip(reversed(body.inputs), reversed(node.arguments))
                operands_of |= {inner: [outer] for inner, outer in pairs}
    found: set[Value] = set()
    worklist = list(values)
    while worklist:
        if (value := worklist.pop()) not in found and value.dtype in _WIDE:
            found.add(value)
            worklist += operands_of.get(value, ())
    return found


def _before_movement(value: Value) -> Value:
    while producer := value.produced_by(ops.Reshape, ops.Transpose, ops.Slice, ops.Expand, ops.Cast):
        value = producer.x
    return value


def _input_ranges(graph: Graph, nodes: list[Node], exact: list[Value]) -> dict[Value, Range]:
    """The assumed range of each input. An integer is an index, a key to be hashed, a number or a mask, by its uses."""
    scaled = [
        value
        for node in nodes
        if isinstance(node, ops.Mul | ops.Pow) and any(abs(factor.splat_value() or 0) > 1 for factor in node.operands())
        for value in node.operands()
    ]
    counted = {_before_movement(node.x) for node in nodes if isinstance(node, ops.ReduceSum | ops.CumSum)}
    numbers = (_sources(nodes, exact) - counted) | _sources(nodes, scaled)
    ranges = {value: ORDINARY_INTEGERS if value in numbers else _MASK for value in graph.inputs if value.dtype in _WIDE}
    for node in nodes:
        if isinstance(node, ops.Mod | ops.FMod) and (key := _before_movement(node.x)) in ranges:
            if (node.right.splat_value() or 0) >= _MIN_HASH_BUCKETS:
                ranges[key] = type_range(key.dtype)
        elif isinstance(node, ops.Gather) and (index := _before_movement(node.indices)) in ranges:
            rows = node.x.shape[node.axis]
            if isinstance(rows, int):
                ranges[index] = Range(-rows, rows)
    return ranges | {value: _FLOATS for value in graph.inputs if value.dtype == "float32"}
