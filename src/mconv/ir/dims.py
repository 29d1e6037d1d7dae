"""Sizes: integers, or polynomials over named sizes with floor division, minimum and maximum."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeAlias, cast

from mconv.ir.polynomials import (  # noqa: F401 (other modules take these from here)
    Atom,
    Dim,
    Shape,
    Sym,
    bounds,
    floor_divide,
    from_atom,
    new_atom,
    symbol,
    symbols_in,
    terms_of,
    weight,
)

# For each axis, the amounts before and after it.
Pads: TypeAlias = tuple[tuple[Dim, Dim], ...]

_PROOF_DEPTH = 8
_MAX_BOUND = 2**20


def with_axis(shape: Sequence[Any], axis: int, *sizes: Any) -> tuple[Any, ...]:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def name_of(dim: Dim) -> str | None:
    """The name of a size that is a bare symbol."""
    atom = dim.atom if isinstance(dim, Sym) else None
    return atom.name if atom and atom.kind == "symbol" else None


def is_data_dependent(dim: Dim) -> bool:
    """Whether a size is a bare symbol that a node defines, rather than an input."""
    return (name_of(dim) or "").startswith("#")


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for dim in dims:
        result = result + dim
    return result


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def truncate(size: Any) -> Dim:
    """A size with fractions, rounded towards 0."""
    return maximum(math.floor(size), 0) + minimum(-math.floor(-size), 0)


def divide_towards_zero(a: Dim, b: Dim) -> Dim | None:
    """None where the sign of `b` is not known."""
    if at_most(b, 0):
        a, b = -a, -b
    if b == 0 or not at_most(0, b):
        return None
    return maximum(a, 0) // b - maximum(-a, 0) // b


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else _extreme("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else _extreme("max", a, b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two broadcast to. That is the greater, except that 0 wins against 1."""
    if a == 0 or b == 0:
        return 0
    if a == 1 or b == 1:
        return b if a == 1 else a
    zeros = [{atom.name: 0} for atom in symbol_atoms((a, b)) if atom.low < 1]
    if not (may_be_zero(a) or may_be_zero(b)) or all(_agree_at(a, b, zero) for zero in zeros):
        return maximum(a, b)
    parts = {*_broadcast_parts(a), *_broadcast_parts(b)}
    result, *others = sorted(parts, key=hash)
    for other in others:
        result = new_atom("broadcast", "", (result, other), 0, max(bounds(result)[1], bounds(other)[1]))
    return result


def _agree_at(a: Dim, b: Dim, sizes: Mapping[str, Dim]) -> bool:
    try:
        return substitute(a, sizes) == substitute(b, sizes)
    except ZeroDivisionError:
        return False


def _broadcast_parts(size: Dim) -> list[Dim]:
    atom = size.atom if isinstance(size, Sym) else None
    if atom and atom.kind == "broadcast":
        return [part for arg in atom.args for part in _broadcast_parts(arg)]
    return [size]


def broadcast_formula(atom: Atom) -> Dim:
    """A `broadcast` in terms of minimum and maximum."""
    return maximum(*atom.args) * minimum(minimum(*atom.args), 1)


def is_less(a: Dim, b: Dim) -> Dim:
    """1 where a < b, else 0."""
    if at_most(a + 1, b):
        return 1
    return 0 if at_most(b, a) else -maximum(minimum(a - b, 0), -1)


def is_equal(a: Dim, b: Dim) -> Dim:
    """1 where a == b, else 0."""
    if at_most(a + 1, b) or at_most(b + 1, a):
        return 0
    return 1 - is_less(a, b) - is_less(b, a)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b holds for every value of the symbols."""
    return _never_negative(b - a, _PROOF_DEPTH)


def upper_bound(size: Dim) -> int | None:
    """A tight bound, also where the terms have none, as in the rest up to a multiple."""
    high = bounds(size)[1]
    low, high = math.floor(max(bounds(size)[0], -_MAX_BOUND)), math.ceil(min(high, _MAX_BOUND))
    if not at_most(size, high):
        return None
    return low + bisect_left(range(low, high), True, key=lambda bound: at_most(size, bound))


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Sym) for dim in dims)


def split_offset(dim: Dim) -> tuple[Dim, int]:
    """A size as a part without a constant term, and that term."""
    offset = int(terms_of(dim).get((), 0))
    return dim - offset, offset


def is_whole(size: Dim | Fraction) -> bool:
    return all(factor.denominator == 1 for factor in terms_of(size).values())


def symbol_atoms(item: object) -> set[Atom]:
    """The symbols of a size, or of nested sequences of sizes, with their bounds."""
    return {atom for atom in atoms_in(item) if not atom.args}


def atoms_in(item: object) -> set[Atom]:
    found: set[Atom] = set()
    waiting = [item]
    while waiting:
        part = waiting.pop()
        if isinstance(part, tuple | list):
            waiting += part
        elif isinstance(part, Sym):
            new = {atom for monomial in part.terms for atom in monomial} - found
            found |= new
            waiting += [atom.args for atom in new]
    return found


def may_be_zero(size: Dim) -> bool:
    """Whether a size can be 0 through an empty input, or through the data."""
    return size == 0 or (not at_most(1, size) and any(atom.low < 1 for atom in symbol_atoms(size)))


def substitute(dim: Dim, sizes: Mapping[str, Dim], memo: dict[Atom, Dim] | None = None) -> Dim:
    if not isinstance(dim, Sym):
        return dim
    known = {} if memo is None else memo
    result: Any = 0
    for monomial, factor in dim.terms.items():
        for atom in monomial:
            if atom not in known:
                args = [substitute(arg, sizes, known) for arg in atom.args]
                known[atom] = _APPLY[atom.kind](*args) if args else sizes.get(atom.name, from_atom(atom))
        result = result + product(known[atom] for atom in monomial) * factor
    return result


def evaluate(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """`sizes` must hold all the symbols of the shape."""
    return tuple(cast(int, substitute(dim, sizes)) for dim in shape)


def _extreme(kind: str, a: Dim, b: Dim) -> Sym:
    pick = min if kind == "min" else max
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return new_atom(kind, "", tuple(sorted((a, b), key=hash)), pick(a_low, b_low), pick(a_high, b_high))


def _never_negative(dim: Any, depth: int) -> bool:
    """Replaces atoms by linear bounds, the longest first, until plain intervals prove the claim."""
    low, high = bounds(dim)
    if low > -1:  # sizes are whole, so above -1 is enough
        return True
    linear = [(m[0], factor) for m, factor in terms_of(dim).items() if len(m) == 1 and m[0].args]
    if high < 0 or depth <= 0 or not linear:
        return False
    atom, factor = max(linear, key=lambda term: term[0].weight)
    rest = dim - from_atom(atom) * factor
    a: Any
    a, b = atom.args
    if atom.kind == "broadcast":  # it equals one of the two
        return all(_never_negative(rest + arg * factor, depth - 2) for arg in (a, b))
    if atom.kind == "div":
        if not isinstance(b, int):
            return False
        return _never_negative(rest + (a - (b - 1 if factor > 0 else 0)) * Fraction(factor, b), depth - 1)
    one_suffices = (atom.kind == "max") == (factor > 0)
    proofs = (_never_negative(rest + arg * factor, depth - 2) for arg in (a, b))
    return any(proofs) if one_suffices else all(proofs)


_APPLY = {"div": floor_divide, "min": minimum, "max": maximum, "broadcast": broadcast}
