"""The least values of dynamic sizes at which some nodes can run."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache

from mconv.ir import dims
from mconv.ir.dims import Atom, Dim, Sym
from mconv.ir.node import Node

_MAX_LEAST_SIZE = 2**16


def least_sizes(formulas: Sequence[Sequence[Dim]], nodes: Sequence[Node]) -> dict[Atom, int]:
    """For the symbols of those formulas that may be negative, the lower bounds that the nodes raise."""
    unsure = [size for row in formulas for size in row if isinstance(size, Sym) and dims.bounds(size)[0] < 0]
    atoms = {atom for atom in dims.symbol_atoms(unsure) if math.isfinite(atom.low)}
    if not atoms:
        return {}
    sizes = {size for node in nodes for value in node.outputs for size in value.shape}
    sizes |= {size - 1 for node in nodes for size in node.nonempty_sizes()}
    least: dict[Atom, int] = {}
    for size in sizes:
        if len(own := dims.symbol_atoms(size)) == 1 and own <= atoms:
            (atom,) = own
            if least.get(atom, atom.low) < (low := first_not_negative(size, atom)) <= atom.high:
                least[atom] = low
    return least


@lru_cache(1024)
def first_not_negative(size: Dim, atom: Atom) -> int:
    low = math.ceil(atom.low)

    def may_run_up_to(high: int) -> bool:
        try:
            return not dims.at_most(dims.substitute(size, {atom.name: dims.symbol(atom.name, low, high)}), -1)
        except ZeroDivisionError:
            return True

    return low if may_run_up_to(low) else low + bisect_left(range(low, _MAX_LEAST_SIZE), True, key=may_run_up_to)
