"""The table of ops: how each finds its result's shape, computes constants and comes apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from mconv.ir.dims import Shape
from mconv.ir.graph import Node, Value

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

Type: TypeAlias = "tuple[Shape, str]"
Infer: TypeAlias = "Callable[[Builder, Node], Type | list[Type]]"
Expand: TypeAlias = "Callable[[Builder, Node], Value | Sequence[Value]]"
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass
class Op:
    infer: Infer
    # Called with the node and one numpy array per input.
    evaluate: Callable[..., Any] | None = None
    # Called with one symbolic size per input.
    on_sizes: Callable[..., Any] | None = None
    # The op only moves elements, so `evaluate` serves every element type, symbolic sizes too.
    moves: bool = False
    # The same computation in simpler ops, for a writer that lacks this one.
    expand: Expand | None = None
    # `evaluate` may be given any part of the inputs, and then gives that part of the result.
    is_pointwise: bool = False


OPS: dict[str, Op] = {}


def defines(
    *names: str, evaluate: Callable[..., Any] | None = None, moves: bool = False
) -> Callable[[_Function], _Function]:
    def register(infer: _Function) -> _Function:
        OPS.update({name: Op(infer, evaluate, moves=moves) for name in names})
        return infer

    return register


def expands(*names: str) -> Callable[[_Function], _Function]:
    def register(expand: _Function) -> _Function:
        for name in names:
            OPS[name].expand = expand
        return expand

    return register


def like_input(b: Builder, node: Node) -> Type:
    return node.x.shape, node.x.dtype


def with_axis(shape: Sequence[Any], axis: int, *dims: Any) -> tuple[Any, ...]:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])
