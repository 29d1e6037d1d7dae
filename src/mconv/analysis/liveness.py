"""Which nodes a result depends on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node


def needed_nodes(nodes: Sequence[Node], results: Iterable[Value], unpack: bool = True) -> list[Node]:
    """Those of `nodes` that `results` need, in order. Without `unpack`, a constant needs no node."""

    def is_computed(value: Value) -> bool:
        return value.const is None or (unpack and value.producer is not None)

    wanted = set(filter(is_computed, results))
    symbols: set[str] = set()
    has_defined_symbols = any(node.defines for node in nodes)  # rare, and collecting symbols is slow
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs) or not symbols.isdisjoint(node.defines):
            kept.append(node)
            wanted.update(filter(is_computed, node.operands()))
            if has_defined_symbols:
                symbols |= node.symbols()
    return kept[::-1]


def drop_dead_nodes(graph: Graph) -> None:
    graph.nodes = needed_nodes(graph.nodes, [output.value for output in graph.outputs])


def drop_all_dead_nodes(graph: Graph) -> None:
    """In the bodies of loops and branches too."""
    for node in graph.nodes:
        for body in node.bodies():
            drop_all_dead_nodes(body)
    drop_dead_nodes(graph)
