"""Sizes that depend on the shapes of the inputs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from mconv.checker.specs import Formula

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "*": operator.mul, "div": operator.floordiv, "min": min, "max": max,
}  # fmt: skip


def evaluate(formulas: Sequence[Formula], shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    def size(formula: Formula) -> int:
        if isinstance(formula, int):
            return formula
        kind, first, second = formula
        return shapes[size(first)][size(second)] if kind == "size" else _OPERATORS[kind](size(first), size(second))

    return tuple(map(size, formulas))
