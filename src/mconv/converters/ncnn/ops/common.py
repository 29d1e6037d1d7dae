"""What the handlers of several families need. A value that is read has the axes of its blob, after a batch axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard, TypeVar

from mconv.converters.ncnn.param import Layer
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Shape
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.ir.tensors import Tensor

_Option = TypeVar("_Option")


def axis_of(x: Value, axis: int, extra: int = 0) -> int:
    """The axis of a value for an axis of its blob."""
    rank = x.rank - 1 + extra
    if not -rank <= axis < rank:
        raise Unsupported(f"axis {axis} does not exist in a blob of rank {rank}")
    return axis % rank + 1


def require_rank(x: Value, *ranks: int) -> None:
    if x.rank - 1 not in ranks:
        raise Unsupported(
            f"it needs a blob of rank {' or '.join(map(str, ranks))}, but gets the shape {list(x.shape[1:])}"
        )


def with_rank(b: Builder, x: Value, rank: int) -> Value:
    """A blob of a lower rank as a layer sees it: the missing outer sizes are 1."""
    require_rank(x, *range(1, rank + 1))
    return b.reshape(x, (1,) * (rank + 1 - x.rank) + x.shape)


def choose(options: Sequence[_Option], number: int, what: str, first: int = 0) -> _Option:
    if not first <= number < first + len(options):
        raise Unsupported(f"{number} is no {what} that ncnn knows")
    return options[number - first]


def weight(b: Builder, layer: Layer, name: str) -> Value:
    """One of the layer's arrays, in float32."""
    if layer.weights[name].dtype == "int8":
        raise Unsupported(f'its array "{name}" is int8, but the layer has no scales for it')
    return b.const(layer.weights[name].astype("float32"))


def optional_weight(b: Builder, layer: Layer, name: str) -> Value | None:
    return weight(b, layer, name) if name in layer.weights else None


def filled_if_absent(b: Builder, value: Value | None, shape: Shape, number: float) -> Value:
    """An optional input, or a constant in its place."""
    return b.full(shape, number) if value is None else value


def layer_axis(x: Value, axis: int) -> int:
    """The axis of a value for a layer's param `axis`, which ncnn ignores for a vector."""
    return 1 if x.rank == 2 else axis_of(x, axis)


def is_filter_bank(node: Node) -> TypeGuard[ops.Conv]:
    """Other convolutions have kernels whose weights take long to prepare."""
    return isinstance(node, ops.Conv) and node.x.shape[1] == 1 and sum(size != 1 for size in node.kernel_shape()) == 1


def constants(**values: Value | None) -> dict[str, Tensor]:
    """Those of the values that are given, as the weights of a layer."""
    if any(value and value.const is None for value in values.values()):
        raise Unsupported("ncnn needs its weights to be constants")
    return {name: value.const for name, value in values.items() if value and value.const}


def are_constants(values: Sequence[Value | None]) -> bool:
    return all(value is None or value.const is not None for value in values)
