"""Determinants and inverses of small matrices, by Laplace's expansion, as no target but one has an LU decomposition."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, reduce

from mconv.errors import Unsupported
from mconv.ir.builder import Builder
from mconv.ir.graph import Value, static

MAX_ROWS = 4  # with more, the terms cancel too many digits
_Places = tuple[int, ...]


def _minors(b: Builder, x: Value) -> tuple[_Places, Callable[[_Places, _Places], Value]]:
    """The places along a side, and a function for the determinant of some rows and columns."""
    size = static(b.same_size(x.shape[-2], x.shape[-1], "the sides of the matrix"), "the size of the matrix")
    if not 1 <= size <= MAX_ROWS:
        raise Unsupported(f"mconv spells it out for 1 to {MAX_ROWS} rows, and it has {size}")
    entries = [[b.take(row, -1, column) for column in range(size)] for row in (b.take(x, -2, at) for at in range(size))]

    @cache
    def minor(rows: _Places, columns: _Places) -> Value:
        if len(rows) < 2:
            return entries[rows[0]][columns[0]] if rows else b.full(x.shape[:-2], 1)
        terms = [
            b.mul(entries[rows[0]][column], minor(rows[1:], _without(columns, at))) for at, column in enumerate(columns)
        ]
        return reduce(lambda rest, term: b.sub(term, rest), reversed(terms))

    return tuple(range(size)), minor


def _without(places: _Places, at: int) -> _Places:
    return (*places[:at], *places[at + 1 :])


def determinant(b: Builder, x: Value) -> Value:
    places, minor = _minors(b, x)
    return minor(places, places)


def inverse(b: Builder, x: Value) -> Value:
    b.origins = tuple(origin._replace(needs_fp32=True) for origin in b.origins)
    places, minor = _minors(b, x)
    pairs = [(row, column) for column in places for row in places]
    minors = b.stack([minor(_without(places, row), _without(places, column)) for row, column in pairs], -1)
    cofactors = b.mul(minors, b.const([(-1) ** (row + column) for row, column in pairs], "float32"))
    return b.reshape(b.div(cofactors, b.unsqueeze(minor(places, places), -1)), x.shape)
