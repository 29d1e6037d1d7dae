"""Matrix products."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.graph import Node, Value
from mconv.ir.ops.registry import Type, defines, expands

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


@defines("MatMul", evaluate=lambda node, a, b: a @ b)
def infer_matmul(b: Builder, node: Node) -> Type:
    """Both operands have at least two axes."""
    left, right = (value.shape for value in node.inputs)
    b.same_size(left[-1], right[-2], "the inner sizes of the matrices")
    return (*b.broadcast_shape(left[:-2], right[:-2]), left[-2], right[-1]), node.x.dtype


def matmul(b: Builder, left: Value, right: Value) -> Value:
    """numpy's matmul, which also takes vectors."""
    if right.rank == 1:
        return b.squeeze(matmul(b, left, b.unsqueeze(right, 1)), -1)
    if left.rank == 1:
        return b.squeeze(matmul(b, b.unsqueeze(left, 0), right), -2)
    return b.op("MatMul", left, right)


@defines("Linear")
def infer_linear(b: Builder, node: Node) -> Type:
    """x @ weight.T + bias, for a weight of shape (outputs, inputs) and an optional bias vector."""
    outputs, inputs = node.inputs[1].shape
    b.same_size(node.x.shape[-1], inputs, "the size of its input and the size that its weights expect")
    return (*node.x.shape[:-1], outputs), node.x.dtype


@expands("Linear")
def expand_linear(b: Builder, node: Node) -> Value:
    x, weight, bias = node.inputs
    y = matmul(b, x, b.transpose(weight, (1, 0)))
    return b.add(y, bias) if bias else y


@defines("Einsum")
def infer_einsum(b: Builder, node: Node) -> Type:
    """`terms` has the letters of each input and `result` those of the output. There is no ellipsis."""
    sizes: dict[str, Dim] = {}
    for term, value in zip(node.terms, node.inputs, strict=True):
        if len(term) != value.rank:
            raise Unsupported(f'the term "{term}" does not fit an input of rank {value.rank}')
        for letter, size in zip(term, value.shape):
            (sizes[letter],) = b.broadcast_shape((sizes.get(letter, 1),), (size,))
    return tuple(sizes[letter] for letter in node.result), node.x.dtype


@expands("Einsum")
def expand_einsum(b: Builder, node: Node) -> Value:
    operands = [_diagonals(b, value, term) for value, term in zip(node.inputs, node.terms)]
    x, letters = operands[0]
    for index, (other, other_letters) in enumerate(operands[1:], 2):
        wanted = node.result + "".join(node.terms[index:])
        x, letters = _sum_unless(b, x, letters, wanted + other_letters)
        other, other_letters = _sum_unless(b, other, other_letters, wanted + letters)
        x, letters = _contract(b, (x, letters), (other, other_letters), wanted)
    x, letters = _sum_unless(b, x, letters, node.result)
    return b.transpose(x, map(letters.index, node.result))


def _diagonals(b: Builder, x: Value, letters: str) -> tuple[Value, str]:
    while repeated := [letter for letter in letters if letters.count(letter) > 1]:
        first, last = letters.index(repeated[0]), letters.rindex(repeated[0])
        positions = [b.along(b.iota(x.shape[first]), axis, x.rank) for axis in (first, last)]
        x = b.reduce("Sum", b.mul(x, b.cast(b.op("Equal", *positions), x.dtype)), [last], False)
        letters = letters[:last] + letters[last + 1 :]
    return x, letters


def _sum_unless(b: Builder, x: Value, letters: str, wanted: str) -> tuple[Value, str]:
    axes = [axis for axis, letter in enumerate(letters) if letter not in wanted]
    return b.reduce("Sum", x, axes, False), "".join(letter for letter in letters if letter in wanted)


def _contract(b: Builder, left: tuple[Value, str], right: tuple[Value, str], wanted: str) -> tuple[Value, str]:
    shared = [letter for letter in left[1] if letter in right[1]]
    batch = [letter for letter in shared if letter in wanted]
    summed = [letter for letter in shared if letter not in wanted]
    rows, columns = ([letter for letter in letters if letter not in shared] for letters in (left[1], right[1]))

    def sizes(operand: tuple[Value, str], group: list[str]) -> tuple[Dim, ...]:
        return tuple(operand[0].shape[operand[1].index(letter)] for letter in group)

    inner = dict(zip(summed, b.broadcast_shape(sizes(left, summed), sizes(right, summed))))

    def matrices(operand: tuple[Value, str], first: list[str], second: list[str]) -> Value:
        order = batch + first + second
        x = b.transpose(operand[0], map(operand[1].index, order))
        x = b.expand(x, [inner.get(letter, 1) for letter in order])
        cut = len(batch) + len(first)
        return b.reshape(
            x, (*x.shape[: len(batch)], dims.product(x.shape[len(batch) : cut]), dims.product(x.shape[cut:]))
        )

    y = b.op("MatMul", matrices(left, rows, summed), matrices(right, summed, columns))
    return b.reshape(y, (*y.shape[:-2], *sizes(left, rows), *sizes(right, columns))), "".join(batch + rows + columns)
