"""Loops and branches. A nested ONNX graph sees the tensors around it, so shared inputs need no passing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, permutations, repeat
from typing import Any

from onnx import GraphProto

from mconv.converters.onnx.importer import Importer, SourceNode, TensorSequence, captured_names
from mconv.converters.onnx.merged_decoders import read_merged_decoder
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.ops.sequences import Growing, Listed, Stacked, extended, tensors_of, with_tensors
from mconv.converters.onnx.ranks import squeezed_name
from mconv.converters.onnx.writer import OnnxWriter
from mconv.errors import Mismatch, NeedsShape, Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.graph import Value, static
from mconv.ir.idioms import unless_whole
from mconv.ir.ops.control import UnequalRanks, branch, unroll
from mconv.passes.loops.building import loop
from mconv.passes.loops.counters import as_formula
from mconv.support import limits
from mconv.support.notes import note_detail


@writes(ops.Loop)
def write_loop(w: OnnxWriter, node: ops.Loop) -> None:
    condition = w.get(node.condition) if node.condition else None
    arguments = [*map(w.get, node.arguments)]
    iteration, *inner = node.body.inputs
    trips = None if node.trips is None else w.scalar(node.trips)
    with w.nested("body") as body:
        for value in (iteration, Value((), "bool"), *inner[: node.carried]):
            w.declare(value)
        for value, name in list(zip(inner, arguments))[node.carried :]:
            w.bind(value, name)
        w.write_nested(node.body)
    w.finish(node, "Loop", trips, condition or w.numbers(True, "bool"), *arguments[: node.carried], body=body)


@writes(ops.If)
def write_if(w: OnnxWriter, node: ops.If) -> None:
    condition, *arguments = map(w.get, node.inputs)
    branches = {}
    for key, graph in (("then_branch", node.then_body), ("else_branch", node.else_body)):
        with w.nested(key) as branches[key]:
            for value, name in zip(graph.inputs, arguments):
                w.bind(value, name)
            w.write_nested(graph)
    w.finish(node, "If", condition, **branches)


# Reading


class _Captured:
    """What nested graphs take from the graph around them. A body gets the `tensors`, those in sequences too."""

    def __init__(self, b: Importer, *graphs: GraphProto) -> None:
        self.outside = {name: b.visible[name] for graph in graphs for name in captured_names(graph)}
        self.tensors = [tensor for item in self.outside.values() for tensor in tensors_of(item)]

    def inside(self, tensors: Sequence[Value]) -> dict[str, Any]:
        given = iter(tensors)
        return {name: with_tensors(item, given) for name, item in self.outside.items()}


def _require_tensors(values: Iterable[object]) -> None:
    if not all(isinstance(value, Value) for value in values):
        raise Unsupported("it gives a sequence that depends on the data")


@reads("If")
def read_if(b: Importer, op: SourceNode, condition: Value) -> list[Value]:
    graphs = op.get("then_branch"), op.get("else_branch")
    captured = _Captured(b, *graphs)
    if condition.const is not None:
        return b.import_graph(op, graphs[0 if condition.splat_value() else 1], [], captured.outside)
    if not b.keeps_loops and (merged := read_merged_decoder(b, op, condition, captured.outside)):
        return merged

    invalid: list[GraphProto] = []

    def build(graph: GraphProto, values: list[Value]) -> list[Value]:
        try:
            results = b.import_graph(op, graph, [], captured.inside(values))
        except Mismatch:
            invalid.append(graph)
            raise
        _require_tensors(results)
        return results

    try:
        with b.attempt():
            return branch(b, condition, captured.tensors, [partial(build, graph) for graph in graphs])
    except Mismatch:
        if not invalid or b.ranks.answers:  # then it is a guessed rank that does not fit
            raise
        holds = invalid[0] is not graphs[0]
        _note_only_branch(b, condition, holds)
    except UnequalRanks:
        name, other = map(squeezed_name, graphs)
        if name == other and name in captured.outside and b.keeps_axes(op):
            return [captured.outside[name]]
        if (test := as_formula(condition)) is None:
            raise
        holds = b.decides_rank(test, "the rank of one of its results depends on the input size")
    return b.import_graph(op, graphs[0 if holds else 1], [], captured.outside)


def _note_only_branch(b: Importer, condition: Value, holds: bool) -> None:
    taken, other = ("then", "else") if holds else ("else", "then")
    note_detail(f"the {other} branch of {b.origins[-1]} cannot run at these sizes, so the {taken} branch always runs")
    condition = condition.before(ops.Cast, ops.Reshape)
    if holds and condition in b.main.inputs:
        b.main.required_values[condition.name] = 1
    elif holds and (test := condition.produced_by(ops.Equal)):
        for switch, number in permutations(test.inputs):
            if switch in b.main.inputs and (required := as_formula(number)) is not None:
                b.main.required_values[switch.name] = required


@reads("Loop")
def read_loop(
    b: Importer, op: SourceNode, count: Value | None = None, condition: Value | None = None, *carried: Any
) -> list[Any]:
    graph = op.get("body")
    captured = _Captured(b, graph)
    trips = dims.maximum(b.as_sizes(count)[0], 0) if count else None
    condition = b.reshape(condition, ()) if condition else None

    def step(number: Value, values: Sequence[Any], visible: dict[str, Any]) -> list[Any]:
        # onnxruntime heeds the body's condition even in a loop that has no first one.
        goes_on, *results = b.import_graph(op, graph, [number, b.const(True), *values], visible)
        _require_tensors(results[len(carried) :])
        return [b.reshape(goes_on, ()), *results]

    try:
        with b.attempt():
            return _loop_with_sequences(b, trips, condition, carried, captured, step)
    except Unsupported as error:  # what differs from step to step may be fixed in each one
        try:
            collected = len(graph.output) - 1 - len(carried)
            return unroll(b, trips, condition, carried, partial(step, visible=captured.outside), collected)
        except NeedsShape:
            raise NeedsShape(str(error)) from None
        except Unsupported:
            raise error from None


def _loop_with_sequences(
    b: Importer,
    trips: Dim | None,
    condition: Value | None,
    carried: Sequence[Any],
    captured: _Captured,
    step: Callable[[Value, Sequence[Any], dict[str, Any]], list[Any]],
) -> list[Any]:
    """A loop that only appends to its sequences collects what it appends."""
    tensors = [item for item in carried if isinstance(item, Value)]
    appended: dict[int, Sequence[Value]] = {}

    def build(values: list[Value]) -> list[Value]:
        given = iter(values[1:])
        before = [next(given) if isinstance(item, Value) else Growing(place) for place, item in enumerate(carried)]
        goes_on, *results = step(values[0], before, captured.inside(list(given)))
        for old, new in zip(before, results):
            if isinstance(old, Growing):
                appended[old.place] = old.appended_in(new)
        items = [b.stack(each, 0) for each in appended.values() if each]
        if dims.symbols_in([item.shape for item in items]) - dims.symbols_in([value.shape for value in outer]):
            raise Unsupported("it appends tensors of different sizes to a sequence")
        return [goes_on, *(each for each in results if isinstance(each, Value)), *items]

    outer = [*tensors, *captured.tensors]
    results = loop(b, trips, condition, tensors, captured.tensors, build)
    count = len(results) - sum(map(bool, appended.values()))
    own, collected = iter(results[:count]), iter(results[count:])
    last = [next(own) if isinstance(item, Value) else item for item in carried]
    for place in (place for place, items in appended.items() if items):
        steps = next(collected)
        rows = b.reshape(steps, (steps.shape[0] * steps.shape[1], *steps.shape[2:]))
        last[place] = extended(b, carried[place], rows)
    return [*last, *own]


@reads("Scan")
def read_scan(b: Importer, op: SourceNode, *inputs: Any) -> list[Value]:
    if op.version >= 9:
        return _scan(b, op, inputs, "scan_input_directions")
    lengths, *batched = inputs
    if unless_whole(lengths, batched[-1].shape[1]):
        raise Unsupported("its sequences have lengths of their own")
    count = limits.pieces(static(batched[0].shape[0], "the batch of a Scan of opset 8"))
    samples = [_scan(b, op, [b.take(x, 0, at) for x in batched], "directions") for at in range(count)]
    return [b.stack(results, 0) for results in zip(*samples)]


def _scan(b: Importer, op: SourceNode, inputs: Sequence[Value], input_directions: str) -> list[Value]:
    graph = op.get("body")
    captured, count = _Captured(b, graph), len(inputs) - op.get("num_scan_inputs")

    def settings(*names: str) -> Iterator[tuple[int, ...]]:
        return zip(*(chain(op.get(name, ()), repeat(0)) for name in names))

    def build(values: list[Value]) -> list[Value]:
        iteration, *rest = values
        items = [b.gather(stack, iteration, 0) for stack in rest[count : len(inputs)]]
        return [b.const(True), *b.import_graph(op, graph, rest[:count] + items, captured.inside(rest[len(inputs) :]))]

    stacks = [
        b.move_axis(b.flip(x, axis) if backwards else x, axis, 0)
        for x, (axis, backwards) in zip(inputs[count:], settings("scan_input_axes", input_directions))
    ]
    results = loop(b, stacks[0].shape[0], None, inputs[:count], [*stacks, *captured.tensors], build)
    return results[:count] + [
        b.move_axis(b.flip(y, 0) if backwards else y, 0, axis)
        for (axis, backwards), y in zip(settings("scan_output_axes", "scan_output_directions"), results[count:])
    ]


@reads("SequenceMap")
def read_sequence_map(b: Importer, op: SourceNode, first: Listed | Stacked, *others: Any) -> list[TensorSequence]:
    graph = op.get("body")
    captured = _Captured(b, graph)

    def mapped(number: Value, inputs: Sequence[Any], visible: dict[str, Any]) -> list[Value]:
        items = [each if isinstance(each, Value) else each.at(b, number) for each in inputs]
        return b.import_graph(op, graph, items, visible)

    def build(values: list[Value]) -> list[Value]:
        given = iter(values[1:])
        inputs = [with_tensors(each, given) for each in (first, *others)]
        return [b.const(True), *mapped(values[0], inputs, captured.inside(list(given)))]

    if isinstance(first, Listed):
        steps = [mapped(b.const(at, "int64"), (first, *others), captured.outside) for at in range(first.length)]
        return [Listed([results[at] for results in steps]) for at in range(len(graph.output))]
    shared = [tensor for each in (first, *others) for tensor in tensors_of(each)]
    return [*map(Stacked, loop(b, first.length, None, [], [*shared, *captured.tensors], build))]
