"""Lets users describe ncnn's custom layers in terms of ordinary ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mconv.converters.ncnn.ops import READERS
from mconv.converters.ncnn.ops.common import axis_of, weight
from mconv.converters.ncnn.param import KNOWN_TYPES, Layer
from mconv.errors import Unsupported, UsageError
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.ops.linear import matmul
from mconv.ir.ops.movement import python_slice
from mconv.schemas import ncnn_weights
from mconv.schemas.ncnn_layers import LAYER_TYPES, LayerType, Param, layer_type

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ELEMENTWISE = {
    name: op for name, op in ops.OPS.items() if issubclass(op, ops.Unary | ops.Binary) and not op.signature.attributes
}


class CustomLayer:
    """One use of a custom layer: its params, its weights and the ops to describe it with.

    Tensors are opaque, and have the axes of their blobs. A size may be a formula, which supports
    `+`, `-`, `*` and `//`.
    """

    def __init__(self, b: Builder, layer: Layer) -> None:
        self._b = b
        self.params: dict[int, Any] = {int(name): value for name, value in layer.params.items() if name.isdigit()}
        self.weights: list[Any] = [b.unsqueeze(weight(b, layer, name), 0) for name in layer.weights]

    def shape(self, x: Any) -> tuple[Any, ...]:
        return x.shape[1:]

    def constant(self, values: Any) -> Any:
        return self._b.unsqueeze(self._b.const(values, "float32"), 0)

    def apply(self, op: str, *operands: Any) -> Any:
        """An element-wise ONNX op without attributes, on tensors and numbers, with numpy's broadcasting."""
        if op == "Where":
            return self._b.where(*operands)
        if op not in _ELEMENTWISE:
            raise Unsupported(
                f'its plugin applies "{op}", which is not one of Where, {", ".join(sorted(_ELEMENTWISE))}'
            )
        return self._b.apply(_ELEMENTWISE[op], *operands)

    def reshape(self, x: Any, shape: Sequence[Any]) -> Any:
        return self._b.reshape(x, (1, *shape))

    def transpose(self, x: Any, perm: Sequence[int]) -> Any:
        return self._b.transpose(x, (0, *(axis_of(x, axis) for axis in perm)))

    def slice(self, x: Any, axis: int, start: Any = None, stop: Any = None, step: int = 1) -> Any:
        return python_slice(self._b, x, axis_of(x, axis), start, stop, step)

    def concat(self, parts: Sequence[Any], axis: int) -> Any:
        return self._b.concat(parts, axis_of(parts[0], axis))

    def gather(self, x: Any, indices: Any, axis: int) -> Any:
        return self._b.gather(x, self._b.squeeze(self._b.cast(indices, "int64"), 0), axis_of(x, axis))

    def reduce(self, kind: str, x: Any, axes: Sequence[int]) -> Any:
        """A reduction whose `kind` is Sum, Mean, Max, Min or Prod. The axes stay, with size 1."""
        op: Any = ops.OPS[f"Reduce{kind}"]
        return self._b.reduce(op, x, [axis_of(x, axis) for axis in axes])

    def matmul(self, left: Any, right: Any) -> Any:
        return self._b.unsqueeze(matmul(self._b, self._b.squeeze(left, 0), self._b.squeeze(right, 0)), 0)


def ncnn_layer(
    name: str,
    params: dict[int, Any] | None = None,
    weights: Callable[[dict[int, Any]], Sequence[tuple[Sequence[int], bool]]] | None = None,
) -> Callable[[_Function], _Function]:
    """Registers a function `(layer, *inputs) -> outputs` as the meaning of the custom layer `name`.

    `params` gives each param id its default, and so its type. `weights` gets the params and lists
    the layer's arrays as pairs of shape and whether the array starts with a type tag.
    """
    if name in LAYER_TYPES:
        raise UsageError(f"{name} is one of ncnn's own layers", "register only the names of custom layers")

    def arrays(layer: Layer) -> ncnn_weights.Weights:
        if weights is None:
            return
        stated = weights({number: layer.params[str(number)] for number in params or {}})
        for index, (shape, tagged) in enumerate(stated):
            yield ncnn_weights.Weight(f"array{index}", tuple(shape), "data", tagged)

    def register(function: _Function) -> _Function:
        def read(b: Builder, layer: Layer, *inputs: Value) -> list[Value]:
            try:
                results = function(CustomLayer(b, layer), *inputs)
                return [b.cast(value, "float32") for value in ([results] if isinstance(results, Value) else results)]
            except Unsupported:
                raise
            except Exception as error:
                raise Unsupported(f"its plugin failed: {error!r}") from error

        declared = {
            number: Param(number, str(number), _type_of(default), default) for number, default in (params or {}).items()
        }
        KNOWN_TYPES[name] = LayerType(name, layer_type(name).params | declared, arrays)
        READERS[name] = read
        return function

    return register


def _type_of(default: Any) -> str:
    if isinstance(default, list | tuple):
        return "[int]" if default and isinstance(default[0], int) else "[float]"
    if isinstance(default, str):
        return "text"
    return "float" if isinstance(default, float) else "int"
