"""Which dynamic input sizes of a graph may be 0."""

from __future__ import annotations

from collections.abc import Iterator

from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph

_ON_IMAGES = ("Conv", "ConvTranspose", "DeformConv", "MaxPool", "AveragePool")


def never_empty(graph: Graph, names: set[str]) -> set[str]:
    """Those of the input sizes `names` without which the graph cannot run, whichever branches it takes."""
    needed = {size for size in _needed_sizes(graph) if not isinstance(size, int)}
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


def _needed_sizes(graph: Graph) -> Iterator[Dim]:
    """Sizes that must be above 0: the sides of an image that a window slides over, and an axis that is indexed."""
    for node in graph.nodes:
        if node.op in _ON_IMAGES:
            yield from node.x.shape[2:]
        elif node.op == "Gather" and not node.attrs.get("zero_outside"):
            indices = node.inputs[1].const
            if indices is not None and indices.size:
                yield node.x.shape[node.axis]
