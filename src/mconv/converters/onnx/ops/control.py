"""Loops and branches. A nested ONNX graph sees the tensors around it, so shared inputs need no passing."""

from __future__ import annotations

from mconv.converters.onnx.writer import Writer, writes
from mconv.ir.graph import Node, Value


@writes("Loop")
def write_loop(w: Writer, node: Node) -> None:
    condition, *arguments = map(w.get, node.inputs)
    step, *inner = node.body.inputs
    trips = None if node.trips is None else w.scalar(node.trips)
    with w.nested("body") as body:
        for value in (step, Value((), "bool"), *inner[: node.carried]):
            w.declare(value)
        for value, name in list(zip(inner, arguments))[node.carried :]:
            w.bind(value, name)
        w.write_body(node.body)
    w.finish(node, "Loop", trips, condition or w.numbers(True, "bool"), *arguments[: node.carried], body=body)


@writes("If")
def write_if(w: Writer, node: Node) -> None:
    condition, *arguments = map(w.get, node.inputs)
    branches = {}
    for key, graph in (("then_branch", node.then_body), ("else_branch", node.else_body)):
        with w.nested(key) as branches[key]:
            for value, name in zip(graph.inputs, arguments):
                w.bind(value, name)
            w.write_body(graph)
    w.finish(node, "If", condition, **branches)
