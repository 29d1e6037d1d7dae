"""Writes dynamic sizes as ncnn's shape expressions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Literal, NamedTuple

from mconv.converters.ncnn.assembly import Blob
from mconv.converters.ncnn.layout import named_sizes
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim, Sym
from mconv.schemas.ncnn_layers import MAX_EXPRESSION_LENGTH

_MAX_BLOBS = 10  # an expression names a blob by one digit
_SPARE_LENGTH = 12  # for the shift of a stored size, and the height beside it


class SizeSource(NamedTuple):
    """An axis of a blob whose size is a dynamic size plus `offset`."""

    blob: Blob
    letter: str
    offset: int


class SizeSources(dict[Dim, SizeSource]):
    """For each dynamic size without its constant term, the first blob from which it can be read."""

    def add(self, blob: Blob) -> None:
        for letter, size in named_sizes(blob.shape).items():
            if isinstance(size, Sym):
                core, offset = dims.split_offset(size)
                self.setdefault(core, SizeSource(blob, letter, offset))

    def forget(self, blob: Blob) -> None:
        for size in [size for size, source in self.items() if source.blob is blob]:
            del self[size]

    def solve(self, symbol: Dim) -> tuple[Literal["-", "//"], Dim, Dim]:
        """A symbol that no axis has, from two sizes that can be read.

        The cached tokens are the mask less the new ones, and an input of five axes has a product as its first.
        """
        for whole in self:
            if whole - symbol in self:
                return "-", whole, whole - symbol
        for whole in self:
            factor = whole // symbol
            if factor * symbol == whole and (isinstance(factor, int) or factor in self) and dims.at_most(1, factor):
                return "//", whole, factor
        raise Unsupported("one of its sizes depends on the data")


class ExpressionWriter:
    """The shape expressions of one layer. `blobs` are those that they refer to, which the layer needs as inputs.

    `store` adds a blob of the given size to the sources.
    """

    def __init__(self, first: Blob, sources: SizeSources, store: Callable[[Dim], None]) -> None:
        self.blobs = [first]
        self._sources, self._store = sources, store
        self._own_sources = {}
        for letter, size in named_sizes(first.shape).items():
            core, offset = dims.split_offset(size)
            self._own_sources[core] = SizeSource(first, letter, offset)

    def format(self, sizes: Sequence[Dim]) -> str:
        """Where a formula is too long, parts of it become the sizes of further blobs."""
        while (written := self._written(sizes)) is None:
            self._store(self._longest_part(sizes))
        text, self.blobs = written
        return text

    def needs_other_blobs(self, size: Dim) -> bool:
        try:
            written = self._written([size])
        except Unsupported:  # no blob has it, but a Reshape can still infer it
            return True
        return written is None or len(written[1]) > 1

    def _written(self, sizes: Sequence[Dim], spare: int = 0) -> tuple[str, list[Blob]] | None:
        """The text and its blobs, if ncnn can read them with `spare` more characters."""
        trial = copy(self)
        trial.blobs = [*self.blobs]
        text = ",".join(map(trial._size, sizes))
        fits = len(text) + spare <= MAX_EXPRESSION_LENGTH and len(trial.blobs) <= _MAX_BLOBS
        return (text, trial.blobs) if fits else None

    def _longest_part(self, sizes: Sequence[Dim]) -> Dim:
        """A part of these formulas that is short enough for a layer of its own, shifted so that it is at least 1."""
        alone = ExpressionWriter(Blob((1,)), self._sources, self._store)
        parts = dict.fromkeys(part for size in sizes for part in self._computed_parts(size))
        texts = {part: written[0] for part in parts if (written := alone._written([part], _SPARE_LENGTH))}
        for part in sorted(texts, key=lambda part: -len(texts[part])):
            most_negative = dims.upper_bound(-part)
            # A large constant, such as that of an open slice, could make a huge blob.
            if most_negative is not None and not re.search(r"\d{5}", f"{texts[part]},{most_negative}"):
                return part + most_negative + 1
        raise NeedsShape("its dynamic sizes need a longer shape expression than ncnn reads")

    def _computed_parts(self, size: Dim) -> Iterator[Dim]:
        core = dims.split_offset(size)[0]
        if isinstance(core, Sym) and core not in self._sources and core not in self._own_sources:
            yield core
            atoms = (dims.from_atom(atom) for monomial in core.terms for atom in monomial)
            for part in core.atom.args if core.atom else atoms:
                yield from self._computed_parts(part)

    def _size(self, size: Dim) -> str:
        if isinstance(size, int):
            return str(size)
        core, offset = dims.split_offset(size)
        assert isinstance(core, Sym)
        if source := self._own_sources.get(core, self._sources.get(core)):
            if source.blob not in self.blobs:
                self.blobs.append(source.blob)
            text = f"{self.blobs.index(source.blob)}{source.letter}"
            offset -= source.offset
        elif atom := core.atom:
            text = self._atom(atom)
        else:
            text = self._polynomial(core)
        return f"+({text},{offset})" if offset else text

    def _polynomial(self, size: Sym) -> str:
        terms = []
        for monomial, coefficient in size.terms.items():
            factors = [self._size(dims.from_atom(atom)) for atom in monomial]
            if coefficient != 1:
                factors.append(str(coefficient))
            terms.append(_nested("*", factors))
        return _nested("+", terms)

    def _atom(self, atom: dims.Atom) -> str:
        if atom.kind == "symbol":
            operator, whole, rest = self._sources.solve(dims.from_atom(atom))
            return f"{operator}({self._size(whole)},{self._size(rest)})"
        if atom.kind == "broadcast":
            return self._size(dims.broadcast_formula(atom))
        a, b = map(self._size, atom.args)
        if atom.kind != "div":
            return f"{atom.kind}({a},{b})"
        if all(dims.at_most(0, arg) for arg in atom.args):
            return f"//({a},{b})"
        return f"floor(/({a},{b}))"


def _nested(operator: str, operands: Sequence[str]) -> str:
    if len(operands) == 1:
        return operands[0]
    return f"{operator}({operands[0]},{_nested(operator, operands[1:])})"
