"""The table of OpenVINO ops, and the builder that their handlers get."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mconv.converters.handlers import Handlers
from mconv.converters.openvino import ops
from mconv.converters.openvino.xml import Body, Layer, OutPort
from mconv.converters.reader import require_inputs
from mconv.errors import Unsupported
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.dtypes import bits, numpy_type
from mconv.ir.graph import Graph, Value

_Handler = TypeVar("_Handler", bound=Callable[..., Any])
NEWEST_OPSET = 17
SIZED_BY_DATA = "its output size depends on the data"


class SupportedOp(NamedTuple):
    """An op that mconv reads. `limits` names forms of it that a target refuses."""

    name: str
    handler: Callable[..., Value | Sequence[Value]]
    is_sized_by_data: bool
    limits: str


OPS: Handlers[str, SupportedOp] = Handlers(ops.__name__, ops.FAMILIES)


def reads(*names: str, is_sized_by_data: bool = False, limits: str = "") -> Callable[[_Handler], _Handler]:
    """A decorator that registers a handler, which gets the builder, the layer and the values of its inputs."""

    def register(handler: _Handler) -> _Handler:
        for name in names:
            OPS.add(name.lower(), SupportedOp(name, handler, is_sized_by_data, limits))
        return handler

    return register


def supported_op(layer: Layer) -> SupportedOp:
    # Model Optimizer marked some standard ops "experimental".
    if not layer.opset and not (layer.version == "experimental" and layer.kind in OPS):
        raise Unsupported("it is an extension op, which is no part of OpenVINO")
    if layer.opset > NEWEST_OPSET:
        raise Unsupported(f"mconv knows OpenVINO's ops up to opset{NEWEST_OPSET}")
    if layer.kind not in OPS:
        raise Unsupported("mconv cannot convert this op")
    return OPS[layer.kind]


class Importer(Builder):
    def __init__(
        self, graph: Graph, weights: Path, sizes: Mapping[str, Dim], changing_axes: Mapping[str, list[int]]
    ) -> None:
        super().__init__(graph)
        self.main, self.weights, self.fixed_sizes = graph, weights, sizes
        # By variable: the input that brings its value in, and the value that it has for the next call.
        self.states: dict[str, Value] = {}
        self.next_states: dict[str, Value] = {}
        self.read_values: dict[str, Value] = {}
        # For the states whose length changes: that axis, and the length on the first call.
        self.lengths: dict[str, tuple[int, int]] = {}
        # What an earlier reading has shown to change, and those of these states that have a further first entry.
        self.changing_axes, self.marked = changing_axes, set[str]()

    def import_layer(self, layer: Layer, inputs: Sequence[Value]) -> dict[OutPort, Value]:
        handler = supported_op(layer).handler
        require_inputs(handler, len(inputs))
        if layer.kind not in ("convert", "reshape"):
            inputs = [self._unpacked(x) for x in inputs]
        results = handler(self, layer, *inputs)
        values = dict(zip(layer.outputs, [results] if isinstance(results, Value) else results))
        if missing := [port for port in layer.outputs if port.is_used and port not in values]:
            raise Unsupported(f"mconv cannot compute its output port {missing[0].id}")
        return values

    def _unpacked(self, x: Value) -> Value:
        """A 4-bit constant in 8 bits, or any other value as it is."""
        if x.const and bits(x.dtype) == 4:
            return self.const(x.const.astype(numpy_type(x.dtype).name))
        return x

    def import_body(self, body: Body, arguments: Mapping[str, Value]) -> dict[str, Value]:
        """The values of a sub-graph's Results for those of its Parameters, both by layer id."""
        values: dict[OutPort, Value] = {}
        results = {}
        for layer in body.needed(body.of_kind("result")):
            try:
                if layer.kind == "parameter":
                    values[layer.outputs[0]] = arguments[layer.id]
                elif layer.kind == "result":
                    results[layer.id] = values[layer.inputs[0]]
                else:
                    values |= self.import_layer(layer, [values[port] for port in layer.inputs])
            except Unsupported as error:
                raise type(error)(f"in its body, {layer.origin}: {error}") from None
        return results


def number(value: Value, what: str) -> float:
    return value.array(what).item()
