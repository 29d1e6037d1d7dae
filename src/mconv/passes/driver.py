"""Runs lists of passes. After each pass, MCONV_DUMP writes the graph and MCONV_VERIFY or MCONV_DEBUG verifies it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from mconv.analysis.liveness import drop_dead_nodes
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.passes.patterns import Rule, index_key
from mconv.passes.rewriter import Rewriter, sweep

if TYPE_CHECKING:
    from mconv.passes.dump import Dump

Run: TypeAlias = Callable[[Graph], Counter[str] | None]

_MAX_SWEEPS = 12

# Several packages run passes on one graph in turn, and its files are numbered throughout.
_dumps: WeakKeyDictionary[Graph, Dump] = WeakKeyDictionary()


class Pass(NamedTuple):
    """A named step that changes a graph in place. `run` may return how often each of its rules fired."""

    name: str
    run: Run


def on_demand(name: str, is_needed: Callable[[Graph], object], /, **arguments: object) -> Run:
    """The `run` of a pass, named "module:function". Its module is imported only for a graph that needs it."""
    return lambda graph: resolve_name(name)(graph, **arguments) if is_needed(graph) else None


def has_any(*ops: type[Node]) -> Callable[[Graph], bool]:
    return lambda graph: any(isinstance(node, ops) for node in graph.walk())


class RuleFamily:
    """Rules, named "module:attribute", that are imported only for a node that is or directly follows one of `ops`."""

    def __init__(self, name: str, *ops: type[Node]) -> None:
        self.name, self.ops = name, ops

    def may_match(self, node: Node) -> bool:
        return any(isinstance(each, self.ops) for each in (node, *(value.producer for value in node.operands())))


class RuleSet:
    """The `run` of a pass that applies rules until none fires. At each node, the first rule that fits wins."""

    def __init__(self, entries: Sequence[Rule | RuleFamily], enters_bodies: bool = True) -> None:
        self.entries, self.enters_bodies = entries, enters_bodies
        self._index: dict[tuple[object, ...], list[Rule]] = {}

    def candidates(self, node: Node) -> list[Rule]:
        """The rules that may fit a node. They are worked out once for each kind of node."""
        key = index_key(node)
        rules = self._index.get(key)
        if rules is None:
            rules = self._index[key] = [rule for rule in self.rules(node) if rule.pattern.may_match(node)]
        return rules

    def rules(self, node: Node | None = None) -> Iterator[Rule]:
        """All in their order, or without the families that cannot fit `node`."""
        for entry in self.entries:
            if isinstance(entry, Rule):
                yield entry
            elif node is None or entry.may_match(node):
                yield from resolve_name(entry.name)

    def __call__(self, graph: Graph) -> Counter[str]:
        fired: Counter[str] = Counter()
        if self.enters_bodies:
            for node in graph.nodes:
                for body in node.bodies():
                    fired += self(body)
        if fired:  # a body may no longer need some size
            drop_dead_nodes(graph)

        def first_replacement(b: Rewriter, node: Node) -> Value | None:
            for rule in self.candidates(node):
                if (result := rule.apply(b, node)) is not None:
                    fired[rule.name] += 1
                    return result
            return None

        for _ in range(_MAX_SWEEPS):
            if not sweep(graph, first_replacement):
                return fired
        if _is_verifying():
            raise RuntimeError(f"rules still fire after {_MAX_SWEEPS} sweeps: {dict(fired)}")
        return fired


def _is_verifying() -> bool:
    return bool(os.environ.get("MCONV_VERIFY") or os.environ.get("MCONV_DEBUG"))


def after_reading(graph: Graph, subject: str, whole: Graph | None = None) -> None:
    """Dumps and verifies a graph that was just read. One that is to be joined shares the dump of the `whole`."""
    dump = None
    if folder := os.environ.get("MCONV_DUMP"):
        from mconv.passes.dump import Dump

        dump = _dumps.setdefault(whole or graph, Dump(Path(folder)))
        dump.subject = subject
    _dump_and_verify(graph, dump, "read", Counter())


def run_passes(graph: Graph, passes: Iterable[Pass]) -> Counter[str]:
    """Returns how often each rule fired."""
    total: Counter[str] = Counter()
    for each in passes:
        fired = each.run(graph) or Counter()
        _dump_and_verify(graph, _dumps.get(graph), each.name, fired)
        total += fired
    return total


def _dump_and_verify(graph: Graph, dump: Dump | None, step: str, fired: Counter[str]) -> None:
    if dump:  # first, so that a broken graph can be seen
        dump.write(graph, step, fired)
    if _is_verifying():
        from mconv.ir.verifier import InvalidGraph, verify

        try:
            verify(graph)
        except InvalidGraph as fault:
            raise InvalidGraph(f'after "{step}": {fault}') from None
