"""Which nodes take a value, and which values it comes from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node


def users_in(graph: Graph) -> defaultdict[Value, list[Node | None]]:
    """The nodes that take each value. None stands for an output of the graph."""
    users: defaultdict[Value, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.operands():
            users[value].append(node)
    for output in graph.outputs:
        users[output.value].append(None)
    return users


def count_uses(nodes: Sequence[Node], results: Iterable[Value]) -> Counter[Value]:
    return Counter([*(value for node in nodes for value in node.operands()), *results])


def with_bodies(node: Node) -> Iterator[Node]:
    yield node
    for body in node.bodies():
        yield from body.walk()


def ancestors(*results: Value) -> set[Value]:
    """The results and all values that they are computed from, those inside loops and branches too."""
    found, waiting = set(results), list(results)
    while waiting:
        if producer := waiting.pop().producer:
            new = {value for node in with_bodies(producer) for value in node.operands()} - found
            waiting += new
            found |= new
    return found
