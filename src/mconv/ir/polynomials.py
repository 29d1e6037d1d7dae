"""Symbolic sizes as polynomials in a normal form. Other modules use them through `dims`."""

from __future__ import annotations

import math
import zlib
from fractions import Fraction
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

# Coefficients are fractions only while a size passes through float arithmetic, before its floor.
Number: TypeAlias = int | Fraction
Monomial: TypeAlias = "tuple[Atom, ...]"

_MAX_PRINTED_ATOMS = 24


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
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _polynomial(terms)

    def __mul__(self, other: Dim | Fraction) -> Dim:
        if other == 1:
            return self
        terms: dict[Monomial, Number] = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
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
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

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
        if weight(self) > _MAX_PRINTED_ATOMS:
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


def symbol(name: str, low: float = 1, high: float = math.inf) -> Sym:
    return new_atom("symbol", name, (), low, high)


def from_atom(atom: Atom) -> Sym:
    return Sym({(atom,): 1})


def weight(dim: Dim) -> int:
    """The number of atoms in a formula, as a measure of its complexity."""
    return sum(atom.weight for monomial in dim.terms for atom in monomial) if isinstance(dim, Sym) else 0


def symbols_in(item: object) -> frozenset[str]:
    """The names that a size, or nested sequences of sizes, depend on."""
    if isinstance(item, Sym):
        return frozenset().union(*(atom.symbols for monomial in item.terms for atom in monomial))
    if isinstance(item, tuple | list):
        return frozenset().union(*(symbols_in(part) for part in item if not isinstance(part, int)))
    return frozenset()


def bounds(dim: Dim) -> tuple[float, float]:
    low: Any = 0
    high: Any = 0
    for monomial, factor in terms_of(dim).items():
        ends: list[Any] = [factor]
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
            ends = [min(corners), max(corners)]
        low, high = low + ends[0], high + ends[-1]
    return low, high


def terms_of(size: Dim | Fraction) -> dict[Monomial, Number]:
    return size.terms if isinstance(size, Sym) else {(): size}


def _is_compound(dim: Dim) -> bool:
    return isinstance(dim, Sym) and (dim.atom is None or dim.atom.kind == "div")


def _polynomial(terms: dict[Monomial, Number]) -> Any:
    kept = {
        monomial: int(factor) if factor.denominator == 1 else factor for monomial, factor in terms.items() if factor
    }
    return Sym(kept) if any(kept) else kept.get((), 0)


def new_atom(kind: str, name: str, args: Shape, low: float, high: float) -> Sym:
    return from_atom(_ATOMS.setdefault((kind, name, args, low, high), Atom(kind, name, args, low, high)))


def floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Sym):
        return _divide_by_symbolic(a, b)
    if isinstance(a, int):
        return a // b
    if b < 0:
        return floor_divide(-a, -b)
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
    return whole + (int(low) if low == high else new_atom("div", "", (core + offset, b), low, high))


def _divide_by_symbolic(a: Dim, b: Sym) -> Dim:
    quotient: Any = 0
    rest: Any = a
    lead, lead_factor = max(b.terms.items(), key=_graded)
    while rest != 0:
        monomial, factor = max(terms_of(rest).items(), key=_graded)
        left = list(monomial)
        if any(left.count(atom) < lead.count(atom) for atom in lead):
            positive = bounds(a)[0] >= 0 and bounds(b)[0] >= 0
            return new_atom("div", "", (a, b), 0 if positive else -math.inf, math.inf)
        for atom in lead:
            left.remove(atom)
        step = _polynomial({tuple(left): Fraction(factor, lead_factor)})
        quotient, rest = quotient + step, rest - b * step
    return math.floor(quotient)


def _graded(term: tuple[Monomial, Number]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.key for atom in term[0]]
