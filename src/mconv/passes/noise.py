"""Turns random ops into inputs, for a target that has none."""

from __future__ import annotations

import itertools

from mconv.analysis.liveness import drop_dead_nodes
from mconv.analysis.sizing import input_symbols
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.description import listed
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.support.notes import note


def noise_to_inputs(graph: Graph) -> None:
    """The new inputs come before the states. What cannot become one stays, for the writer to refuse."""
    _unroll_around_noise(graph)
    taken = {value.name for value in graph.inputs} | {output.name for output in graph.outputs}
    candidates = itertools.chain(["noise"], (f"noise_{number}" for number in itertools.count(1)))
    names = (name for name in candidates if name not in taken)
    known, b = set(input_symbols(graph)), Builder(graph)
    nodes, graph.nodes, replaced = graph.nodes, [], {}
    for node in nodes:
        if isinstance(node, ops.Random) and dims.symbols_in(node.shape) <= known:
            b.origins, noise = node.origins, Value(node.shape, "float32", next(names))
            graph.inputs.insert(len(graph.inputs) - graph.hidden_states, noise)
            graph.noise[noise.name], replaced[node.y] = node, node.from_standard(b, noise)
        else:
            graph.nodes.append(node)
    graph.substitute(replaced)
    for op, kind in ((ops.RandomNormal, "standard normal noise"), (ops.RandomUniform, "uniform noise from 0 to 1")):
        if inputs := [name for name, node in graph.noise.items() if isinstance(node, op)]:
            note(f"ncnn has no random numbers, so feed new {kind} on each call to {listed(inputs)}")


def _has_noise(graph: Graph) -> bool:
    return any(isinstance(node, ops.Random) for node in graph.walk())


def _unroll_around_noise(graph: Graph) -> None:
    """Each step of a loop needs an input of its own."""
    b, replaced = Builder(graph), dict[Value, Value]()
    waiting: list[Node] = graph.nodes[::-1]
    graph.nodes = []
    while waiting:
        node = waiting.pop()
        node.inputs = [replaced.get(value, value) for value in node.inputs]
        b.origins, first = node.origins, len(graph.nodes)
        try:
            results = node.expand(b) if any(map(_has_noise, node.bodies())) else None
        except Unsupported:
            results = None
        graph.nodes[first:], made = [], graph.nodes[first:]
        if isinstance(results, list):
            new = dict(zip(node.outputs, results))
            replaced = {old: new.get(value, value) for old, value in replaced.items()} | new
            waiting += made[::-1]
        else:
            graph.nodes.append(node)
    graph.substitute(replaced)
    drop_dead_nodes(graph)
