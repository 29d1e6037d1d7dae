"""Sizes: integers, or polynomials over named sizes with floor division, minimum and maximum."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeAlias, cast
from weakref import WeakValueDictionary

# Coefficients are fractions only while a size passes through float arithmetic, before its floor.
Number: TypeAlias = int | Fraction
Monomial: TypeAlias = "tuple[Atom, ...]"

_LONGEST_PRINTED = 24
_PROOF_DEPTH = 8


class Atom:
    """What a polynomial cannot take apart: a name, `div`, `min`, `max` or `broadcast`. Equal atoms are one object."""

    __slots__ = ("__weakref__", "args", "high", "key", "kind", "low", "name", "symbols", "weight")

    def __init__(self, kind: str, name: str, args: Shape, low: float, high: float) -> None:
        self.kind, self.name, self.args, self.low, self.high = kind, name, args, low, high
        # Orders atoms the same way in every process, which hash(str) does not.
        self.key: int = hash((zlib.crc32(f"{kind} {name}".encode(errors="replace")), args))
        self.weight: int = 1 + sum(map(weight, args))
        self.symbols: frozenset[str] = symbols_in(args) if args else frozenset([name])

    def __hash__(self) -> int:
        return self.key

    def __str__(self) -> str:
        if self.kind == "div":
            left, right = (f"({arg})" if _is_compound(arg) else str(arg) for arg in self.args)
            return f"{left}//{right}"
        return f"{self.kind}({','.join(map(str, self.args))})" if self.args else self.name


_ATOMS: WeakValueDictionary[tuple[Any, ...], Atom] = WeakValueDictionary()


class Sym:
    """A size that is not known until the model runs. `==` means provably equal."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, Number]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: Dim | Fraction) -> Dim:
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _polynomial(terms)

    def __mul__(self, other: Dim | Fraction) -> Dim:
        if other == 1:
            return self
        terms: dict[Monomial, Number] = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right, key=hash))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim | Fraction) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __floor__(self) -> Dim:
        common = math.lcm(*(factor.denominator for factor in self.terms.values()))
        return (self * common) // common

    @property
    def atom(self) -> Atom | None:
        """The atom that this size consists of, if it is no more than that."""
        (monomial, factor), *others = self.terms.items()
        return monomial[0] if not others and factor == 1 and len(monomial) == 1 else None

    def __repr__(self) -> str:
        if weight(self) > _LONGEST_PRINTED:
            return "?"
        text = ""
        for monomial, factor in sorted(self.terms.items(), key=lambda term: (not term[0], [*map(str, term[0])])):
            alone = len(monomial) == 1 and factor == 1
            parts = sorted(f"({atom})" if atom.kind == "div" and not alone else str(atom) for atom in monomial)
            number = [str(abs(factor))] if abs(factor) != 1 or not parts else []
            text += ("-" if factor < 0 else "+") + "*".join(number + parts)
        return text.removeprefix("+")


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]
# For each axis, the amounts before and after it.
Pads: TypeAlias = tuple[tuple[Dim, Dim], ...]


def with_axis(shape: Sequence[Any], axis: int, *sizes: Any) -> tuple[Any, ...]:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def symbol(name: str, low: float = 1, high: float = math.inf) -> Sym:
    return _atom("symbol", name, (), low, high)


def name_of(dim: Dim) -> str | None:
    """The name of a size that is a bare symbol."""
    atom = dim.atom if isinstance(dim, Sym) else None
    return atom.name if atom and atom.kind == "symbol" else None


def from_atom(atom: Atom) -> Sym:
    return Sym({(atom,): 1})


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


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else _extreme("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else _extreme("max", a, b)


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
        result = _atom("broadcast", "", (result, other), 0, max(bounds(result)[1], bounds(other)[1]))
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
    return 1 if at_most(a + 1, b) else 0 if at_most(b, a) else -maximum(minimum(a - b, 0), -1)


def is_equal(a: Dim, b: Dim) -> Dim:
    """1 where a == b, else 0."""
    if at_most(a + 1, b) or at_most(b + 1, a):
        return 0
    return 1 - is_less(a, b) - is_less(b, a)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b holds for every value of the symbols."""
    return _never_negative(b - a, _PROOF_DEPTH)


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Sym) for dim in dims)


def split_offset(dim: Dim) -> tuple[Dim, int]:
    """A size as a part without a constant term, and that term."""
    offset = int(_terms(dim).get((), 0))
    return dim - offset, offset


def is_whole(size: Dim | Fraction) -> bool:
    return all(factor.denominator == 1 for factor in _terms(size).values())


def weight(dim: Dim) -> int:
    """How long the formula is."""
    return sum(atom.weight for monomial in dim.terms for atom in monomial) if isinstance(dim, Sym) else 0


def symbols_in(item: object) -> frozenset[str]:
    """The names that a size, or nested sequences of sizes, depend on."""
    if isinstance(item, Sym):
        return frozenset().union(*(atom.symbols for monomial in item.terms for atom in monomial))
    if isinstance(item, tuple | list):
        return frozenset().union(*(symbols_in(part) for part in item if not isinstance(part, int)))
    return frozenset()


def symbol_atoms(item: object) -> set[Atom]:
    """The symbols of a size, or of nested sequences of sizes, with their bounds."""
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
    return {atom for atom in found if not atom.args}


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


def bounds(dim: Dim) -> tuple[float, float]:
    low: Any = 0
    high: Any = 0
    for monomial, factor in _terms(dim).items():
        ends: list[Any] = [factor]
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
            ends = [min(corners), max(corners)]
        low, high = low + ends[0], high + ends[-1]
    return low, high


def _terms(size: Dim | Fraction) -> dict[Monomial, Number]:
    return size.terms if isinstance(size, Sym) else {(): size}


def _is_compound(dim: Dim) -> bool:
    return isinstance(dim, Sym) and (dim.atom is None or dim.atom.kind == "div")


def _polynomial(terms: dict[Monomial, Number]) -> Any:
    kept = {
        monomial: int(factor) if factor.denominator == 1 else factor for monomial, factor in terms.items() if factor
    }
    return Sym(kept) if any(kept) else kept.get((), 0)


def _atom(kind: str, name: str, args: Shape, low: float, high: float) -> Sym:
    return from_atom(_ATOMS.setdefault((kind, name, args, low, high), Atom(kind, name, args, low, high)))


def _extreme(kind: str, a: Dim, b: Dim) -> Sym:
    pick = min if kind == "min" else max
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _atom(kind, "", tuple(sorted((a, b), key=hash)), pick(a_low, b_low), pick(a_high, b_high))


def _never_negative(dim: Any, depth: int) -> bool:
    """Replaces atoms by linear bounds, the longest first, until plain intervals prove the claim."""
    low, high = bounds(dim)
    if low > -1:  # sizes are whole, so above -1 is enough
        return True
    linear = [(m[0], factor) for m, factor in _terms(dim).items() if len(m) == 1 and m[0].args]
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
    return (any if one_suffices else all)(_never_negative(rest + arg * factor, depth - 2) for arg in (a, b))


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Sym):
        return _divide_by_symbolic(a, b)
    if isinstance(a, int):
        return a // b
    if b < 0:
        return _floor_divide(-a, -b)
    whole = _polynomial({m: f // b for m, f in a.terms.items() if not m or f % b == 0})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    offset = int(rest.terms.get((), 0))
    common = math.gcd(b, *(int(factor) for monomial, factor in rest.terms.items() if monomial))
    core: Any = (rest - offset) * Fraction(1, common)
    offset, b = offset // common, b // common
    if (inner := core.atom) and inner.kind == "div" and isinstance(step := inner.args[1], int):
        return whole + (inner.args[0] + offset * step) // (step * b)
    low, high = (end // b if math.isfinite(end) else end for end in bounds(core + offset))
    return whole + (int(low) if low == high else _atom("div", "", (core + offset, b), low, high))


def _divide_by_symbolic(a: Dim, b: Sym) -> Dim:
    quotient: Any = 0
    rest: Any = a
    lead, lead_factor = max(b.terms.items(), key=_graded)
    while rest != 0:
        monomial, factor = max(_terms(rest).items(), key=_graded)
        left = list(monomial)
        if any(left.count(atom) < lead.count(atom) for atom in lead):
            positive = bounds(a)[0] >= 0 and bounds(b)[0] >= 0
            return _atom("div", "", (a, b), 0 if positive else -math.inf, math.inf)
        for atom in lead:
            left.remove(atom)
        step = _polynomial({tuple(left): Fraction(factor, lead_factor)})
        quotient, rest = quotient + step, rest - b * step
    return math.floor(quotient)


def _graded(term: tuple[Monomial, Number]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.key for atom in term[0]]


_APPLY = {"div": _floor_divide, "min": minimum, "max": maximum, "broadcast": broadcast}
