"""A layer that goes from a format to the same format unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any

from mconv.ir.graph import Value
from mconv.ir.node import Node, Type

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Native(Node):
    """A layer that only its own format understands. `types` are those of its results."""

    arguments: Sequence[Value]
    _: KW_ONLY
    layer: Any
    types: tuple[Type, ...]
    weights: tuple[int, ...] = ()

    needs_elements = True

    def infer(self, b: Builder) -> list[Type]:
        return list(self.types)

    def weight_slots(self) -> Sequence[int]:
        return self.weights

    def own_symbols(self) -> frozenset[str]:
        """None: the layer works out the sizes of its results by itself."""
        return frozenset()
