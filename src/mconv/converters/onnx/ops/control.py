"""Loops and branches. A nested ONNX graph sees the tensors around it, so shared inputs need no passing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, repeat

from onnx import GraphProto

from mconv.converters.onnx.importer import Importer, SourceNode, TensorSequence, captured_names, reads
from mconv.converters.onnx.writer import OnnxWriter, writes
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.graph import Value, static
from mconv.ir.ops.control import branch, loop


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


def _captured(b: Importer, *graphs: GraphProto) -> dict[str, Value]:
    values = {name: b.visible[name] for graph in graphs for name in captured_names(graph)}
    _require_tensors(values.values())
    return values


def _require_tensors(values: Iterable[object]) -> None:
    if not all(isinstance(value, Value) for value in values):
        raise Unsupported("a sequence goes into or out of its body")


@reads("If")
def read_if(b: Importer, op: SourceNode, condition: Value) -> list[Value]:
    graphs = op.get("then_branch"), op.get("else_branch")
    if condition.const is not None:
        chosen = graphs[0 if condition.splat_value() else 1]
        return b.import_graph(op, chosen, [], {name: b.visible[name] for name in captured_names(chosen)})
    captured = _captured(b, *graphs)

    def build(graph: GraphProto, values: list[Value]) -> list[Value]:
        results = b.import_graph(op, graph, [], dict(zip(captured, values)))
        _require_tensors(results)
        return results

    return branch(b, condition, list(captured.values()), [partial(build, graph) for graph in graphs])


@reads("Loop")
def read_loop(
    b: Importer, op: SourceNode, count: Value | None = None, condition: Value | None = None, *carried: Value
) -> list[Value]:
    graph = op.get("body")
    captured = _captured(b, graph)
    _require_tensors(carried)

    def build(values: list[Value]) -> list[Value]:
        iteration, *rest = values
        keep_going, *results = b.import_graph(
            op, graph, [iteration, b.const(True), *rest[: len(carried)]], dict(zip(captured, rest[len(carried) :]))
        )
        _require_tensors(results)
        return [b.reshape(keep_going, ()) if condition else b.const(True), *results]

    trips = dims.maximum(b.as_sizes(count)[0], 0) if count else None
    first_condition = b.reshape(condition, ()) if condition else None
    return loop(b, trips, first_condition, carried, list(captured.values()), build)


@reads("Scan")
def read_scan(b: Importer, op: SourceNode, *inputs: Value) -> list[Value]:
    if op.version < 9:
        raise Unsupported("mconv does not handle its form of opset 8")
    graph = op.get("body")
    captured, count = _captured(b, graph), len(inputs) - op.get("num_scan_inputs")

    def settings(side: str) -> Iterator[tuple[int, int]]:
        return zip(*(chain(op.get(f"scan_{side}_{name}", ()), repeat(0)) for name in ("axes", "directions")))

    def build(values: list[Value]) -> list[Value]:
        iteration, *rest = values
        items = [b.gather(stack, iteration, 0) for stack in rest[count : len(inputs)]]
        return [
            b.const(True),
            *b.import_graph(op, graph, rest[:count] + items, dict(zip(captured, rest[len(inputs) :]))),
        ]

    stacks = [
        b.move_axis(b.flip(x, axis) if backwards else x, axis, 0)
        for x, (axis, backwards) in zip(inputs[count:], settings("input"))
    ]
    results = loop(b, stacks[0].shape[0], None, inputs[:count], [*stacks, *captured.values()], build)
    return results[:count] + [
        b.move_axis(b.flip(y, 0) if backwards else y, 0, axis)
        for y, (axis, backwards) in zip(results[count:], settings("output"))
    ]


@reads("SequenceConstruct", "SequenceEmpty")
def read_sequence(b: Importer, op: SourceNode, *items: Value) -> TensorSequence:
    op.ignore("dtype")
    return TensorSequence(items)


@reads("SequenceInsert")
def read_sequence_insert(
    b: Importer, op: SourceNode, items: TensorSequence, item: Value, position: Value | None = None
) -> TensorSequence:
    index = position.integers("its position")[0] if position else len(items)
    return TensorSequence((*items[:index], item, *items[index:]))


@reads("SequenceAt")
def read_sequence_at(b: Importer, op: SourceNode, items: TensorSequence, position: Value) -> Value:
    return items[position.integers("its position")[0]]


@reads("SequenceLength")
def read_sequence_length(b: Importer, op: SourceNode, items: TensorSequence) -> Value:
    return b.const(len(items), "int64")


@reads("SplitToSequence")
def read_split_to_sequence(b: Importer, op: SourceNode, x: Value, lengths: Value | None = None) -> TensorSequence:
    axis, keepdims = b.axis(x, op.get("axis", 0)), op.get("keepdims", 1)
    if lengths and lengths.rank:
        return TensorSequence(b.split(x, b.as_sizes(lengths, low=0), axis))
    size = static(x.shape[axis], "the size of an axis that becomes a sequence")
    step = lengths.integers("its length")[0] if lengths else 1
    parts = b.split(x, [min(step, size - start) for start in range(0, size, step)], axis)
    return TensorSequence(parts if lengths or keepdims else [b.squeeze(part, axis) for part in parts])


@reads("ConcatFromSequence")
def read_concat_from_sequence(b: Importer, op: SourceNode, items: TensorSequence) -> Value:
    if op.get("new_axis", 0):
        return b.stack(items, op.get("axis"))
    return b.concat(items, op.get("axis"))
