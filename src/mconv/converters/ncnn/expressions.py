"""Evaluates ncnn's shape expressions, such as "*(0w,0h),1c": prefix notation over the sizes of a layer's inputs."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mconv.analysis.ranges import Ranges
from mconv.converters.ncnn.layout import named_sizes
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, Shape, Sym
from mconv.ir.graph import Value, limit_float_size
from mconv.ir.node import Node
from mconv.schemas.ncnn_layers import MAX_EXPRESSION_LENGTH
from mconv.support import limits


class _Float(NamedTuple):
    """A dynamic float32, and the `value` that computes it as ncnn does.

    `ideal` is the same in exact arithmetic, where that is known to round to the same integers.
    """

    value: Value
    ideal: Any = None
    is_exact: bool = False


# As in ncnn, a term is an int32 (a Dim) or a float32 (a Fraction where it is constant).
_Term: TypeAlias = "Dim | Fraction | _Float"


def _truncate(size: Any) -> Any:
    if not isinstance(size, Sym):
        return math.trunc(size)
    return dims.maximum(math.floor(size), 0) + dims.minimum(-math.floor(-size), 0)


def _round(size: Any) -> Any:
    """The nearest integer, with halves rounded away from 0."""
    half = Fraction(1, 2)
    return dims.maximum(math.floor(size + half), 0) - dims.maximum(math.floor(half - size), 0)


def _divide_integers(a: Dim, b: Dim) -> Dim:
    return _truncate(a * Fraction(1, b)) if isinstance(b, int) else a // b


_ROUNDING: dict[str, Callable[[Any], Any]] = {
    "trunc": _truncate, "floor": math.floor, "ceil": lambda a: -math.floor(-a), "round": _round,
}  # fmt: skip
# These keep integers integers. Each has its count of arguments, its function on sizes, and its op.
_ARITHMETIC: dict[str, tuple[int, Callable[..., Any], type[Node]]] = {
    "+": (2, operator.add, ops.Add), "-": (2, operator.sub, ops.Sub), "*": (2, operator.mul, ops.Mul),
    "min": (2, dims.minimum, ops.Min), "max": (2, dims.maximum, ops.Max), "neg": (1, operator.neg, ops.Neg),
    "abs": (1, lambda a: dims.maximum(a, -a), ops.Abs),
}  # fmt: skip
_ON_NUMBERS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "lshift": lambda a, b: a << min(b, 32),
    "rshift": operator.rshift,
}  # fmt: skip
_ON_FLOATS: dict[str, tuple[int, Callable[..., Any]]] = {
    **{name: (1, getattr(math, name)) for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh",
        "erf", "exp", "log", "log10", "sin", "sinh", "sqrt", "tan", "tanh")},
    "rsqrt": (1, lambda a: 1 / _float32(math.sqrt(a))), "reciprocal": (1, lambda a: 1 / a), "atan2": (2, math.atan2),
    "fmod": (2, math.fmod), "pow": (2, math.pow),
    "remainder": (2, lambda a, b: math.fmod(a, b) + (b if a * b < 0 else 0)),
    "logaddexp": (2, lambda a, b: np.logaddexp(float(a), float(b))),
}  # fmt: skip
_ARGUMENTS = {
    **{name: count for name, (count, _, _) in _ARITHMETIC.items()},
    **{name: count for name, (count, _) in _ON_FLOATS.items()},
    **dict.fromkeys((*_ROUNDING, "square", "sign"), 1),
    **dict.fromkeys((*_ON_INTEGERS, "/", "//"), 2),
}


def evaluate(b: Builder, expression: str, shapes: Sequence[Shape]) -> list[Dim]:
    """The list of sizes that an expression gives for blobs of these shapes."""
    if " " in expression:
        raise Unsupported(f'its shape expression "{expression}" holds a space, which ncnn misreads')
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise Unsupported(f"its shape expression is longer than the {MAX_EXPRESSION_LENGTH} characters that ncnn reads")
    tokens = iter(re.findall(r"[^(),]+", expression))
    try:
        return [_to_integer(b, "trunc", _term(b, token, tokens, shapes)) for token in tokens]
    except (StopIteration, ArithmeticError, LookupError, TypeError, ValueError):
        raise Unsupported(f'its shape expression "{expression}" cannot be worked out') from None


def _term(b: Builder, token: str, rest: Iterator[str], shapes: Sequence[Shape], depth: int = 1) -> _Term:
    if re.fullmatch(r"\d[whdcn]", token):
        return named_sizes(shapes[int(token[0])]).get(token[1], 1)
    if token not in _ARGUMENTS:
        number = _float32(float(token))
        return int(float(token)) if float(token).is_integer() else number
    if depth > limits.DEEPEST_NESTING:
        raise Unsupported(f"its shape expression is nested more than {limits.DEEPEST_NESTING} deep")
    result = _apply(b, token, *[_term(b, next(rest), rest, shapes, depth + 1) for _ in range(_ARGUMENTS[token])])
    if isinstance(result, int) and abs(result) >= 2**32:
        raise OverflowError
    return result


def _apply(b: Builder, name: str, *args: Any) -> Any:
    are_integers = all(isinstance(arg, int | Sym) for arg in args)
    are_constant = all(isinstance(arg, int | Fraction) for arg in args)
    if name in _ROUNDING:
        return _to_integer(b, name, *args)
    if name == "square":
        return _apply(b, "*", *args, *args)
    if name == "//":
        if are_integers:
            return _divide_integers(*args)
        return _as_float(b, _apply(b, "floor", _apply(b, "/", *args)))
    if name == "/":
        return _float32(_float32(args[0]) / _float32(args[1])) if are_constant else _quotient(b, *args)
    if name in _ARITHMETIC and are_integers:
        return _ARITHMETIC[name][1](*args)
    if name in _ARITHMETIC and are_constant:
        return _float32(_ON_NUMBERS.get(name, _ARITHMETIC[name][1])(*map(_float32, args)))
    if name in _ARITHMETIC:
        return _float_arithmetic(b, name, args)
    if not are_constant:
        raise NeedsShape(f'its shape expression applies "{name}" to a dynamic size')
    if name == "sign":
        return args[0] if args[0] == 0 else type(args[0])(math.copysign(1, args[0]))
    if name in _ON_INTEGERS:
        return _ON_INTEGERS[name](*args)
    return _float32(_ON_FLOATS[name][1](*map(_float32, args)))


def _float32(number: Any) -> Fraction:
    if not abs(number) < 2**32:
        raise OverflowError
    return Fraction(float(np.float32(float(number))))


def _is_exact_in_float32(number: Any) -> bool:
    """Whether it has so few binary places that float32 holds it times any ordinary size."""
    return dims.is_whole(number * 256)


def _as_float(b: Builder, term: _Term) -> _Float:
    if isinstance(term, _Float):
        return term
    return _Float(b.value(term if isinstance(term, Sym) else float(term), "float32"), term, _is_exact_in_float32(term))


def _float_arithmetic(b: Builder, name: str, args: Sequence[_Term]) -> _Float:
    _, function, op = _ARITHMETIC[name]
    floats = [_as_float(b, arg) for arg in args]
    value = b.op(op, *(number.value for number in floats))
    if name == "neg" and floats[0].ideal is not None:
        return _Float(value, -floats[0].ideal, floats[0].is_exact)
    # The algebra compares whole sizes only.
    if all(number.is_exact and (name not in _ON_NUMBERS or dims.is_whole(number.ideal)) for number in floats):
        ideal = function(*(number.ideal for number in floats))
        if _is_exact_in_float32(ideal):
            return _Float(value, ideal, is_exact=True)
    return _Float(value)


def _quotient(b: Builder, *args: _Term) -> _Float:
    """A quotient. That of exact numbers is never rounded across an integer, but what is computed from it may be."""
    dividend, divisor = (_as_float(b, arg) for arg in args)
    # OpenVINO would multiply by the reciprocal of a constant, which rounds twice. It cannot see through this 1.
    one = b.op(ops.Sign, b.add(b.op(ops.Abs, dividend.value), 0.5))
    value = b.op(ops.Div, dividend.value, b.mul(one, divisor.value))
    if not (dividend.is_exact and divisor.is_exact):
        return _Float(value)
    if not isinstance(divisor.ideal, Sym):
        ideal = dividend.ideal * (1 / Fraction(divisor.ideal))
        return _Float(value, ideal, _is_exact_in_float32(ideal))
    if dims.is_whole(dividend.ideal) and dims.is_whole(divisor.ideal):
        ideal = math.floor(dividend.ideal) // divisor.ideal
        if ideal * divisor.ideal == dividend.ideal:
            return _Float(value, ideal, is_exact=True)
    return _Float(value)


def _to_integer(b: Builder, rounding: str, term: _Term) -> Dim:
    ideal = term.ideal if isinstance(term, _Float) else term
    if ideal is not None:
        limit_float_size(b.graph, ideal, b.origins)
        return math.floor(ideal) if dims.is_whole(ideal) else _ROUNDING[rounding](ideal)
    assert isinstance(term, _Float)
    # The size depends on float rounding, so the converted model has to repeat the computation.
    value = term.value
    if rounding == "round":
        size = b.op(ops.Abs, value)
        whole = b.op(ops.Floor, size)
        rounds_up = b.apply(ops.GreaterOrEqual, b.sub(size, whole), 0.5)
        value = b.mul(b.op(ops.Sign, value), b.add(whole, b.cast(rounds_up, "float32")))
    elif rounding != "trunc":
        value = b.op(ops.Floor if rounding == "floor" else ops.Ceil, value)
    low = 0 if Ranges(b.graph)[term.value].low >= 0 else -math.inf
    return b.as_sizes(b.cast(value, "int64"), low)[0]
