"""Which dynamic input sizes of a graph may be 0."""

from __future__ import annotations

from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph


def never_empty(graph: Graph, names: set[str]) -> set[str]:
    """Those of the input sizes `names` without which the graph cannot run, whichever branches it takes."""
    needed = {size for node in graph.nodes for size in node.nonempty_sizes() if not isinstance(size, int)}
    equal = {pair for pair in graph.equalities if not dims.is_static(pair)}

    def fails_at_zero(name: str) -> bool:
        memo: dict[dims.Atom, Dim] = {}
        try:
            if any(dims.at_most(dims.substitute(size, {name: 0}, memo), 0) for size in needed):
                return True
            differences = (dims.substitute(a - b, {name: 0}, memo) for a, b in equal)
            return any(isinstance(difference, int) and difference != 0 for difference in differences)
        except ZeroDivisionError:
            return False

    return set(filter(fails_at_zero, names))
