"""The start of a state that the model computes itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.ir.graph import Value
from mconv.ir.node import Node, Type

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class StateOrInitial(Node):
    """`initial` while the one element of `started` is 0, and afterwards `state`, which then has the same shape."""

    state: Value
    initial: Value
    started: Value

    def infer(self, b: Builder) -> Type:
        return self.initial.shape, self.initial.dtype

    def has_started(self, b: Builder) -> Value:
        return b.cast(b.reshape(self.started, ()), "bool")

    def expand(self, b: Builder) -> Value | None:
        if self.state.shape != self.initial.shape:
            return None
        return b.where(self.has_started(b), self.state, self.initial)

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return axis if slot < 2 else None
