"""The driver of rewrite rules.

A rule is rooted at the last op of its pattern and looks back from there. It builds the replacement
with the builder that it gets, or returns None. What it leaves unused is dropped afterwards.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from mconv.ir.builder import Builder
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.passes.liveness import count_uses, drop_dead_nodes

Rule: TypeAlias = "Callable[[Rewriter, Any], Value | None]"
_Op = TypeVar("_Op", bound=Node)

_RULES: dict[type[Node], list[Rule]] = defaultdict(list)
_MAX_SWEEPS = 12


def rule(*roots: type[Node]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for root in roots:
            _RULES[root].append(function)
        return function

    return register


class Rewriter(Builder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.uses = count_uses(graph.nodes, (output.value for output in graph.outputs))
        self.seen: dict[tuple[object, ...], Value] = {}

    def single_use_producer(self, value: Value, *ops: type[_Op]) -> _Op | None:
        """The producer of `value`, if it is one of `ops` and nothing else needs its result."""
        node = value.produced_by(*ops)
        if node is None or self.uses[value] > 1:
            return None
        self.origins = tuple(dict.fromkeys(node.origins + self.origins))
        return node


def both_orders(node: Node) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative op, each of them first once."""
    a, b = node.inputs
    yield a, b
    yield b, a


def rewrite(graph: Graph) -> None:
    drop_dead_nodes(graph)
    for _ in range(_MAX_SWEEPS):
        if not sweep(graph, _first_match):
            return


def sweep(graph: Graph, replacement: Rule) -> bool:
    """Offers each node to `replacement` once. True if it took any."""
    b = Rewriter(graph)
    nodes, graph.nodes = graph.nodes, []
    replaced: dict[Value, Value] = {}
    for node in nodes:
        node.inputs = [replaced.get(value, value) for value in node.inputs]
        b.origins, known = node.origins, len(graph.nodes)
        result = replacement(b, node) if node.outputs and node.y.const is None else None
        if result is None:
            graph.nodes.append(node)
            continue
        b.uses.update(value for new in graph.nodes[known:] for value in new.operands())
        replaced[node.y] = result
        result.name = result.name or node.y.name
        b.uses[result] += b.uses[node.y]
    for output in graph.outputs:
        output.value = replaced.get(output.value, output.value)
    if replaced:
        drop_dead_nodes(graph)
    return bool(replaced)


def _first_match(b: Rewriter, node: Node) -> Value | None:
    for function in _RULES.get(type(node), ()):
        b.origins = node.origins
        if (result := function(b, node)) is not None:
            return result
    return None
