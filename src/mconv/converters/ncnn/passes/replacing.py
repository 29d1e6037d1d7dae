"""A walk over a graph that replaces nodes with any number of results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mconv.analysis.liveness import drop_dead_nodes
from mconv.ir.builder import Builder
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node


def replace_nodes(graph: Graph, replacement: Callable[[Builder, Node], Sequence[Value] | None]) -> bool:
    """`replacement` gives None to keep a node. Returns whether any was replaced."""
    b, nodes, replaced = Builder(graph), graph.nodes, dict[Value, Value]()
    graph.nodes = []
    for node in nodes:
        node.inputs, b.origins = [replaced.get(value, value) for value in node.inputs], node.origins
        results = replacement(b, node)
        if results is None:
            graph.nodes.append(node)
            continue
        for old, new in zip(node.outputs, results, strict=True):
            new.name, replaced[old] = new.name or old.name, new
    graph.substitute(replaced)
    drop_dead_nodes(graph)
    return bool(replaced)
