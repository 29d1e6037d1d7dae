"""What a graph demands of its dynamic input sizes: which are fixed after all, and which are tied together."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction

from mconv.ir import dims, ops
from mconv.ir.dims import Dim, Sym
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, limit_float_size

_HUGE_SIZE = 2**20


def input_symbols(graph: Graph) -> list[str]:
    """The names of the dynamic input sizes, in the order of the inputs and their axes."""
    sizes = [dim for value in graph.inputs for dim in value.shape]
    return list(dict.fromkeys(name for dim in sizes for name in sorted(dims.symbols_in(dim))))


def stated_bounds(graph: Graph) -> dict[str, tuple[int, float]]:
    """The least and the most that the user or the file allows for input sizes, by their names."""
    found: dict[str, tuple[int, float]] = {}
    for value in graph.inputs:
        for size, low, high in graph.description.port(value.name, value.shape).size_bounds(value.shape):
            if name := dims.name_of(size):
                least, most = found.get(name, (0, math.inf))
                found[name] = max(low, least), min(high, most)
    return found


def limit_sizes_in_floats(graph: Graph) -> None:
    """Records a limit for each size that the source computes in floats and then rounds or compares."""
    for node in graph.walk():
        is_rounding = isinstance(node, ops.Floor | ops.Ceil | ops.Round | ops.Trunc | ops.Cast | ops.Comparison)
        if not is_rounding or node.y.sizes is None or (isinstance(node, ops.Cast) and is_float(node.to)):
            continue
        for value in node.operands():
            for size in value.sizes.ravel().tolist() if value.sizes is not None and value.dtype == "float32" else ():
                limit_float_size(graph, size, node.origins)


def growing_symbols(graph: Graph) -> frozenset[str]:
    """The lengths of caches, which are 0 on the first call. Other sizes may be 0 too, but need not be."""
    caches = [state for state in graph.state if state.is_hidden or graph.decoder or graph.opaque_outputs]
    lengths = [graph.input_of(state).shape[state.axis] for state in caches if state.axis is not None]
    return frozenset(atom.name for atom in dims.symbol_atoms(lengths) if atom.low == 0)


def forced_sizes(graph: Graph, unify_broadcasts: bool = False) -> dict[str, Dim]:
    """Input symbols that can only be one number, or only equal to an earlier symbol."""
    order = input_symbols(graph)
    forced: dict[str, Dim] = {}
    alike = [pair for pair in graph.broadcasts if unify_broadcasts and all(map(dims.name_of, pair))]
    for a, b in [*graph.equalities, *alike]:
        difference = dims.substitute(a - b, forced)
        if not isinstance(difference, Sym) or not dims.symbols_in(difference) <= set(order):
            continue
        if solution := _solve(difference, order):
            forced = {name: dims.substitute(size, solution) for name, size in forced.items()} | solution
    return forced


def _solve(difference: Sym, order: list[str]) -> dict[str, Dim] | None:
    """Solves `difference == 0` for its last symbol, if that gives a positive number or an earlier symbol."""
    terms = {monomial: factor for monomial, factor in difference.terms.items() if monomial}
    if any(len(monomial) > 1 or monomial[0].args for monomial in terms):
        return None
    *earlier, last = sorted(terms, key=lambda monomial: order.index(monomial[0].name))
    constant = difference.terms.get((), 0)
    if not earlier:
        size = Fraction(-constant, terms[last])
        return {last[0].name: int(size)} if size.denominator == 1 and size > 0 else None
    if len(earlier) == 1 and not constant and terms[earlier[0]] == -terms[last]:
        return {last[0].name: dims.from_atom(earlier[0][0])}
    return None


def pinned_symbols(graph: Graph) -> set[frozenset[str]]:
    """Input symbols that the graph holds to a narrow range, as a dense layer does: alone, or by their product."""
    pinned = [pair for pair in graph.equalities + graph.broadcasts if any(isinstance(side, int) for side in pair)]
    known = set(input_symbols(graph))
    groups = {pair: names for pair in pinned if (names := dims.symbols_in(pair)) and names <= known}
    # What also holds for huge sizes, as after a crop, only sets a least size.
    huge = dict.fromkeys(known, _HUGE_SIZE)
    return {names for pair, names in groups.items() if _difference(pair, huge) != 0}


def are_ruled_out(graph: Graph, sizes: Mapping[str, int]) -> bool:
    """Whether the graph plainly cannot run at these sizes for some of its symbols, whatever the others are."""
    differences = [_difference(pair, sizes) for pair in graph.equalities]
    for pair in graph.broadcasts:
        others = [_difference((side, 1), sizes) for side in pair]
        if all(isinstance(other, int) and other for other in others):
            differences.append(_difference(pair, sizes))
    return any(difference != 0 and not isinstance(difference, Sym) for difference in differences)


def _difference(pair: tuple[Dim, Dim], sizes: Mapping[str, int]) -> Dim | None:
    try:
        return dims.substitute(pair[0] - pair[1], sizes)
    except ZeroDivisionError:
        return None


def multiplications(graph: Graph) -> Dim:
    """The cost of one run, in multiplications of its convolutions and matrix products."""
    return dims.total(node.multiplications() for node in graph.nodes)
