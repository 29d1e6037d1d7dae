"""Which dynamic input sizes of a graph may be 0, and at which of them a tensor inside it is empty."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from mconv.analysis.sizing import growing_symbols
from mconv.ir import dims, ops
from mconv.ir.dims import Atom, Dim
from mconv.ir.graph import Graph
from mconv.ir.least_sizes import least_sizes
from mconv.ir.node import Node

MAX_SIZE, _TRIED_SIZES = 2**24, 130
_SMALL_VALUES = 16
_MAX_SYMBOLS, _FLOORS = 4, (1, 2, 3, 4, 8, 16, 32, 64)
_CUTS = ops.Slice | ops.Split | ops.Resize | ops.Expand | ops.Tile | ops.Iota | ops.Pad | ops.ConvTranspose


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


def _sizes_after_cut(node: Node) -> Sequence[Dim]:
    return [size for value in node.outputs for size in value.shape] if isinstance(node, _CUTS) else ()


def sizes_without_empty_tensors(
    nodes: Sequence[Node], graph: Graph, sizes_of: Callable[[Node], Sequence[Dim]] = _sizes_after_cut
) -> Iterator[tuple[Node, Atom, range | None]]:
    """Where one of those sizes may be 0: the values of each input size behind it for which it is not.

    The range is None where they keep having gaps. It holds MAX_SIZE where no value is too large.
    """
    lengths = {
        size: node
        for node in reversed(nodes)
        for size in sizes_of(node)
        if 0 < len(dims.symbol_atoms(size)) <= _MAX_SYMBOLS and not dims.at_most(1, size)
    }
    caches = growing_symbols(graph)
    least = least_sizes([[size - 1 for size in lengths]], nodes)
    for size, node in lengths.items():
        atom, *others = atoms = sorted(dims.symbol_atoms(size), key=lambda each: each.name)
        if any(each.name in caches or (each.low < 1 and graph.decoder) or each.name.startswith("#") for each in atoms):
            continue
        if others:
            lows = {each: least.get(each, int(each.low)) for each in atoms}
            floor = next((floor for floor in _FLOORS if _is_positive_from(size, lows, floor)), None)
            for each in atoms if floor != 1 else ():
                yield node, each, range(max(floor, lows[each]), MAX_SIZE + 1) if floor else None
            continue
        first = max(least.get(atom, int(atom.low)), 1)
        tried = [value for value in (*range(first, first + _TRIED_SIZES), MAX_SIZE) if value <= atom.high]
        good = [at for at, value in enumerate(tried) if _is_positive(size, {atom.name: value})]
        if len(good) < len(tried):
            last_gap = max({*range(len(tried))} - {*good})
            if last_gap < len(tried) - _TRIED_SIZES // 2:  # gaps among the small values only, as in a Roll
                good = [at for at in good if at > last_gap]
            is_run = good and good[-1] - good[0] == len(good) - 1
            yield node, atom, range(tried[good[0]], _last_positive(size, atom, tried[good[-1]]) + 1) if is_run else None


def _is_positive_from(size: Dim, lows: dict[Atom, int], floor: int) -> bool:
    """Tried on a grid, in which each symbol is small and large beside the others. Two get all their small values."""
    grid = [[int(min(max(low, floor) * factor, atom.high)) for factor in (1, 2, 3, 16)] for atom, low in lows.items()]
    if len(grid) == 2:
        grid = [[*each, *range(each[0] + 1, min(each[0] + _SMALL_VALUES, each[-1]))] for each in grid]
    return all(_is_positive(size, {atom.name: value for atom, value in zip(lows, point)}) for point in product(*grid))


def _is_positive(size: Dim, values: dict[str, int]) -> bool:
    try:
        return dims.evaluate((size,), values)[0] > 0
    except ZeroDivisionError:  # the source does not run there
        return True


def _last_positive(size: Dim, atom: Atom, known: int) -> int:
    values = range(known, MAX_SIZE + 1)
    return known - 1 + bisect_left(values, True, key=lambda value: not _is_positive(size, {atom.name: value}))
