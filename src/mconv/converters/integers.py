"""Which integers of a graph must be exact, and how large those of its inputs are in ordinary use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mconv.analysis.liveness import needed_nodes
from mconv.ir import ops
from mconv.ir.graph import Graph, Value
from mconv.ir.intervals import Range, type_range
from mconv.ir.node import Node

ORDINARY_INTEGERS = Range(-(2**16), 2**16)
IN_FLOAT32 = Range(-(2**24), 2**24)
WIDE = ("int32", "int64")
_MASK = Range(0, 1)
_MIN_HASH_BUCKETS = 256
_NEED_EXACT_OPERANDS = (ops.Division, ops.Bitwise)
_OPEN_BOUNDS = (2**31 - 1, 2**31, 2**63 - 1, 2**63)  # what exporters write for "no limit"


class IntegerLimit(NamedTuple):
    """How a runtime computes integers. Outside `exact` it wraps around, or else rounds.

    It computes the ops `in_floats` in float32 instead, and whatever it fuses with them.
    """

    description: str
    exact: Range
    wraps: bool
    in_floats: tuple[type[Node], ...] = ()


class ExactIntegers(NamedTuple):
    """`places` has each integer on which a result depends to the last digit, with the place to name in a refusal."""

    places: dict[Value, object]
    ordinary_inputs: dict[Value, Range]
    limit: IntegerLimit | None = None


def exact_integers(graph: Graph, target: IntegerLimit) -> ExactIntegers:
    nodes = list(_live_nodes(graph))
    exact = [output.value for output in graph.outputs if output.value.dtype in WIDE]
    if not exact and not any(value.dtype in WIDE for node in nodes for value in node.operands()):
        return ExactIntegers({}, {})
    exact += [value for node in nodes if isinstance(node, _NEED_EXACT_OPERANDS) for value in node.operands()]
    inputs = _input_ranges(graph, nodes, exact)
    for node in nodes:
        if isinstance(node, ops.Comparison) or (isinstance(node, ops.Cast) and target.wraps):
            exact += node.operands()
    needed, places = _sources(nodes, exact), dict[Value, object]()
    for node in nodes:
        # A large constant that is only compared stays larger than all exact numbers, so the result stays.
        operands = [value for value in node.operands() if isinstance(node, _NEED_EXACT_OPERANDS) or not value.const]
        for value in (*operands, *node.outputs):
            if value in needed and abs(value.splat_value() or 0) not in _OPEN_BOUNDS:
                places.setdefault(value, node.origins[-1] if node.origins else node.op_type)
    for output in graph.outputs:
        if output.value in needed:
            places.setdefault(output.value, f'output "{output.name}"')
    for node in nodes:
        if isinstance(node, target.in_floats) and not needed.isdisjoint((*node.operands(), *node.outputs)):
            description = f"the runtime computes {node.op_type} in floats, which count only up to 2^24"
            return ExactIntegers(places, inputs, target._replace(description=description, exact=IN_FLOAT32))
    return ExactIntegers(places, inputs, target)


def integer_input_ranges(graph: Graph, limit: int) -> dict[Value, Range]:
    """The assumed ranges of the wide integer inputs, for a type that rounds the integers beyond `limit`."""
    if not any(value.dtype in WIDE for value in graph.inputs):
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
    return _input_ranges(graph, nodes, exact)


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
        if (value := worklist.pop()) not in found and value.dtype in WIDE:
            found.add(value)
            worklist += operands_of.get(value, ())
    return found


def _before_movement(value: Value) -> Value:
    return value.before(ops.Reshape, ops.Transpose, ops.Slice, ops.Expand, ops.Cast)


def _input_ranges(graph: Graph, nodes: list[Node], exact: list[Value]) -> dict[Value, Range]:
    """For each wide integer input, its stated range, or that of an index, a key, a number or a mask, by its uses."""
    scaled = [
        value
        for node in nodes
        if isinstance(node, ops.Mul | ops.Pow) and any(abs(factor.splat_value() or 0) > 1 for factor in node.operands())
        for value in node.operands()
    ]
    counted = {_before_movement(node.x) for node in nodes if isinstance(node, ops.ReduceSum | ops.CumSum)}
    numbers = (_sources(nodes, exact) - counted) | _sources(nodes, scaled)
    ranges = {value: ORDINARY_INTEGERS if value in numbers else _MASK for value in graph.inputs if value.dtype in WIDE}
    for node in nodes:
        if isinstance(node, ops.Mod | ops.FMod) and (key := _before_movement(node.x)) in ranges:
            if (node.right.splat_value() or 0) >= _MIN_HASH_BUCKETS:
                ranges[key] = type_range(key.dtype)
        elif isinstance(node, ops.Gather) and (index := _before_movement(node.indices)) in ranges:
            rows = node.x.shape[node.axis]
            if isinstance(rows, int):
                ranges[index] = Range(-rows, rows)
    return {value: graph.input_ranges.get(value.name, found) for value, found in ranges.items()}
