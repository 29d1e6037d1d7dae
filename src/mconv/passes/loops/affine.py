"""Normal forms of the arithmetic in a recurrent cell, which exporters spell in many ways."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value

_MAX_FEATURES = 8192  # each costs a row of an identity matrix
_MAX_TERMS = 16


@dataclass(frozen=True)
class Affine:
    """The sum of `value @ matrix` over `terms`, plus a bias."""

    terms: dict[Value, Array]
    bias: Array

    def map(self, change: Callable[[Array], Array]) -> Affine:
        """After a linear change of the last axis."""
        return Affine({value: change(matrix) for value, matrix in self.terms.items()}, change(self.bias))

    def __add__(self, other: Affine) -> Affine:
        shared = {value: matrix + other.terms[value] for value, matrix in self.terms.items() if value in other.terms}
        return Affine(self.terms | other.terms | shared, self.bias + other.bias)


@dataclass(frozen=True)
class Factor:
    """The features from `start` to `stop` of a value."""

    value: Value
    start: int
    stop: int


# Coefficients by the factors of each term.
Polynomial: TypeAlias = dict[frozenset[Factor], float]


class NoForm(Exception):
    """The value is no batch of vectors like the cell's state."""


class Forms:
    """The forms of values that have `rows` vectors. Any axes of size 1 between them do not matter."""

    def __init__(self, rows: Dim) -> None:
        self.rows = rows
        self.affine = cache(self._affine)

    def features(self, value: Value) -> int:
        size = value.shape[-1] if value.rank else None
        if not isinstance(size, int) or size > _MAX_FEATURES or value.dtype != "float32":
            raise NoForm
        if dims.product(value.shape[:-1]) != self.rows:
            raise NoForm
        return size

    def factor(self, value: Value) -> Factor:
        """Where a value comes from, behind reshapes and cuts of its last axis."""
        size, node = self.features(value), value.producer
        if isinstance(node, ops.Reshape) and node.x.shape[-1:] == (size,):
            return self.factor(node.x)
        if isinstance(node, ops.Split) and node.axis == value.rank - 1:
            start = dims.total(node.sizes[: node.outputs.index(value)])
        elif isinstance(node, ops.Slice) and node.axis == value.rank - 1 and node.step == 1:
            start = node.start
        else:
            return Factor(value, 0, size)
        if not isinstance(start, int):
            raise NoForm
        whole = self.factor(node.x)
        return Factor(whole.value, whole.start + start, whole.start + start + size)

    def part(self, value: Value, factor: Factor) -> Affine:
        """The form of those features of `value` that `factor` has of its own."""
        return self.affine(value).map(lambda matrix: matrix[..., factor.start : factor.stop])

    def _affine(self, value: Value) -> Affine:
        factor = self.factor(value)
        if factor.value is not value:
            return self.part(factor.value, factor)
        size = factor.stop
        return self._linear_op(value, size) or Affine({value: np.eye(size, dtype="float32")}, np.zeros(size, "float32"))

    def _linear_op(self, value: Value, size: int) -> Affine | None:
        node = value.producer
        if isinstance(node, ops.Add | ops.Sub):
            left, right = (self._operand(operand, size) for operand in node.inputs)
            return left + (right if isinstance(node, ops.Add) else right.map(np.negative))
        if isinstance(node, ops.Neg):
            return self.affine(node.x).map(np.negative)
        if isinstance(node, ops.Mul):
            for x, other in (node.inputs, node.inputs[::-1]):
                if (gains := _vector(other, size)) is not None:
                    return self._operand(x, size).map(gains.__mul__)
        if isinstance(node, ops.Linear) and node.weight.const:
            product = self.affine(node.x).map(node.weight.array().T.__rmatmul__)
            return product + self._operand(node.bias, size) if node.bias else product
        if isinstance(node, ops.MatMul) and node.right.const and node.right.rank == 2:
            return self.affine(node.left).map(node.right.array().__rmatmul__)
        if isinstance(node, ops.Concat) and node.axis == value.rank - 1:
            return side_by_side([self.affine(part) for part in node.parts])
        return None

    def _operand(self, value: Value, size: int) -> Affine:
        if (bias := _vector(value, size)) is not None:
            return Affine({}, bias)
        if self.features(value) != size:
            raise NoForm
        return self.affine(value)

    def polynomial(self, value: Value) -> Polynomial:
        """`value` multiplied out, down to what is no sum or product."""
        if (number := value.splat_value()) is not None:
            return {frozenset(): number}
        factor = self.factor(value)
        node = factor.value.produced_by(ops.Add, ops.Sub, ops.Mul)
        if node is None or factor != self.factor(factor.value):
            return {frozenset([factor]): 1}
        left, right = (self.polynomial(operand) for operand in node.inputs)
        terms: Polynomial = defaultdict(float)
        if isinstance(node, ops.Mul):
            for first, a in left.items():
                for second, c in right.items():
                    if first & second:
                        raise NoForm
                    terms[first | second] += a * c
        else:
            terms.update(left)
            for term, coefficient in right.items():
                terms[term] += coefficient if isinstance(node, ops.Add) else -coefficient
        is_broadcast = any(each.stop - each.start != factor.stop for term in terms for each in term)
        if is_broadcast or len(terms) > _MAX_TERMS:
            raise NoForm
        return {term: coefficient for term, coefficient in terms.items() if coefficient}


def side_by_side(parts: Sequence[Affine]) -> Affine:
    """The form of a concatenation."""
    heights = {value: len(matrix) for part in parts for value, matrix in part.terms.items()}
    terms = {
        value: np.hstack([part.terms.get(value, np.zeros((height, part.bias.size), "float32")) for part in parts])
        for value, height in heights.items()
    }
    return Affine(terms, np.hstack([part.bias for part in parts]))


def _vector(value: Value, size: int) -> Array | None:
    """A constant that is the same for all rows."""
    if value.const is None or dims.product(value.shape[:-1]) != 1:
        return None
    return np.broadcast_to(value.array().ravel(), size)
