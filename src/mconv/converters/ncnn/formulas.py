"""ncnn's shape expressions, such as "*(0w,0h),1c": prefix notation over the sizes of a layer's inputs."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, Generic, TypeVar

import numpy as np

from mconv import limits
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims
from mconv.ir.dims import Dim, Shape, Sym

AXIS_LETTERS = {1: "w", 2: "hw", 3: "chw", 4: "cdhw"}
_LONGEST_FORMULA, _MOST_BLOBS = 255, 10
_Blob = TypeVar("_Blob")


def named_sizes(shape: Shape) -> dict[str, Dim]:
    """The sizes w, h, d and c of a blob. Those that it lacks are 1."""
    return {"w": 1, "h": 1, "d": 1, "c": 1} | dict(zip(AXIS_LETTERS[len(shape)], shape))


def _truncate(size: Any) -> Any:
    return math.floor(size) if isinstance(size, Sym) else math.trunc(size)


def _divide(a: Any, b: Any) -> Any:
    if not isinstance(b, Sym):
        return a * (1 / Fraction(b))
    if a // b * b != a:
        raise NeedsShape(f"its shape expression divides by the dynamic size {b}")
    return a // b


def _floor_divide(a: Any, b: Any) -> Any:
    return (
        a // b
        if isinstance(b, Sym)
        else (_truncate if isinstance(a, int) and isinstance(b, int) else math.floor)(_divide(a, b))
    )


_SYMBOLIC: dict[str, tuple[int, Callable[..., Any]]] = {
    "+": (2, operator.add), "-": (2, operator.sub), "*": (2, operator.mul), "/": (2, _divide), "//": (2, _floor_divide),
    "min": (2, dims.minimum), "max": (2, dims.maximum), "neg": (1, operator.neg), "square": (1, lambda a: a * a),
    "abs": (1, lambda a: dims.maximum(a, -a)), "trunc": (1, _truncate), "floor": (1, math.floor),
    "ceil": (1, lambda a: -math.floor(-a)), "round": (1, lambda a: math.floor(a + Fraction(1, 2))),
}  # fmt: skip
_NUMERIC: dict[str, tuple[int, Callable[..., Any]]] = {
    **{name: (1, getattr(math, name)) for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh",
        "erf", "exp", "log", "log10", "sin", "sinh", "sqrt", "tan", "tanh")},
    "rsqrt": (1, lambda a: a**-0.5), "reciprocal": (1, lambda a: 1 / a), "sign": (1, np.sign), "atan2": (2, math.atan2),
    "fmod": (2, math.fmod), "pow": (2, math.pow), "remainder": (2, operator.mod),
    "logaddexp": (2, lambda a, b: np.logaddexp(float(a), float(b))),
    "and": (2, operator.and_), "or": (2, operator.or_), "xor": (2, operator.xor),
    "lshift": (2, lambda a, b: a << min(b, 32)), "rshift": (2, operator.rshift),
}  # fmt: skip
_ON_NUMBERS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs}


def evaluate(formula: str, shapes: Sequence[Shape]) -> list[Dim]:
    """The list of sizes that a formula gives for blobs of these shapes."""
    if " " in formula:
        raise Unsupported(f'its shape expression "{formula}" holds a space, which ncnn misreads')
    if len(formula) > _LONGEST_FORMULA:
        raise Unsupported(f"its shape expression is longer than the {_LONGEST_FORMULA} characters that ncnn reads")
    tokens = iter(re.findall(r"[^(),]+", formula))
    try:
        return [_truncate(_term(token, tokens, shapes)) for token in tokens]
    except (StopIteration, ArithmeticError, LookupError, TypeError, ValueError):
        raise Unsupported(f'its shape expression "{formula}" cannot be worked out') from None


def _term(token: str, rest: Iterator[str], shapes: Sequence[Shape], depth: int = 1) -> Any:
    if re.fullmatch(r"\d[whdcn]", token):
        return named_sizes(shapes[int(token[0])]).get(token[1], 1)
    if token not in _SYMBOLIC | _NUMERIC:
        return _exact(float(token))
    if depth > limits.DEEPEST_NESTING:
        raise Unsupported(f"its shape expression is nested more than {limits.DEEPEST_NESTING} deep")
    count, function = (_SYMBOLIC | _NUMERIC)[token]
    args = [_term(next(rest), rest, shapes, depth + 1) for _ in range(count)]
    if not dims.is_static(args):
        if token in _NUMERIC:
            raise NeedsShape(f'its shape expression applies "{token}" to a dynamic size')
        return function(*args)
    return _exact(_ON_NUMBERS.get(token, function)(*args))


def _exact(number: Any) -> int | Fraction:
    """ncnn computes whatever is not whole in float32."""
    if not abs(number) < 2**32:
        raise OverflowError
    return int(number) if number == int(number) else Fraction(float(np.float32(float(number))))


class Formula(Generic[_Blob]):
    """Spells sizes in terms of blobs, which the layer then needs as further inputs.

    `measures` maps a size without its constant term to a blob that has this size, the letter of its
    axis, and that term.
    """

    def __init__(self, first: _Blob, shape: Shape, measures: Mapping[Dim, tuple[_Blob, str, int]]) -> None:
        self.blobs = [first]
        self._measures = measures
        self._own = {
            dims.split_offset(size)[0]: (first, letter, dims.split_offset(size)[1])
            for letter, size in named_sizes(shape).items()
        }

    def spell(self, sizes: Sequence[Dim]) -> str:
        text = ",".join(map(self._size, sizes))
        if len(text) > _LONGEST_FORMULA or len(self.blobs) > _MOST_BLOBS:
            raise NeedsShape("its dynamic sizes need a longer shape expression than ncnn reads")
        return text

    def _size(self, size: Dim) -> str:
        if isinstance(size, int):
            return str(size)
        core, offset = dims.split_offset(size)
        assert isinstance(core, Sym)
        if measure := self._own.get(core) or self._measures.get(core):
            blob, letter, included = measure
            self.blobs += [blob] * (blob not in self.blobs)
            text, offset = f"{self.blobs.index(blob)}{letter}", offset - included
        elif atom := core.atom:
            text = self._atom(atom)
        else:
            terms = [
                [self._size(dims.from_atom(atom)) for atom in monomial] + [str(factor)] * (factor != 1)
                for monomial, factor in core.terms.items()
            ]
            text = _nested("+", [_nested("*", factors) for factors in terms])
        return f"+({text},{offset})" if offset else text

    def _atom(self, atom: dims.Atom) -> str:
        if atom.kind == "symbol":
            raise Unsupported("one of its sizes depends on the data")
        a, b = map(self._size, atom.args)
        if atom.kind != "div":
            return f"{atom.kind}({a},{b})"
        return f"//({a},{b})" if all(dims.at_most(0, arg) for arg in atom.args) else f"floor(/({a},{b}))"


def _nested(operation: str, items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{operation}({items[0]},{_nested(operation, items[1:])})"
