"""A layer that goes from a format to the same format unchanged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mconv.ir.graph import Node
from mconv.ir.ops.registry import Type, defines

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


@dataclass(frozen=True)
class Kept:
    """`layer` means something to its own format only. `rounded` are the inputs that a lower precision applies to."""

    layer: Any
    results: list[Type]
    rounded: list[int]


@defines("Native")
def infer_native(b: Builder, node: Node) -> list[Type]:
    return node.kept.results
