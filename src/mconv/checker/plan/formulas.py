"""Gives the checker a symbolic size as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from mconv.checker.specs import Formula
from mconv.ir import dims
from mconv.ir.dims import Dim, Shape


def formula(size: Dim, shapes: Sequence[Shape]) -> Formula:
    """Each symbol of `size` must be a size in one of the `shapes`."""

    def of_atom(atom: dims.Atom) -> Formula:
        if atom.kind == "broadcast":
            return formula(dims.broadcast_formula(atom), shapes)
        if atom.args:
            return atom.kind, formula(atom.args[0], shapes), formula(atom.args[1], shapes)
        return next(
            ("size", at, axis - len(shape))  # counted from the end, as ncnn gets no batch axis
            for at, shape in enumerate(shapes)
            for axis, dim in enumerate(shape)
            if dims.name_of(dim) == atom.name
        )

    def joined(operator: str, parts: Sequence[Formula]) -> Formula:
        return reduce(lambda first, second: (operator, first, second), parts)

    if isinstance(size, int):
        return size
    terms = dims.terms_of(size).items()
    return joined("+", [joined("*", [int(factor), *map(of_atom, monomial)]) for monomial, factor in terms])
