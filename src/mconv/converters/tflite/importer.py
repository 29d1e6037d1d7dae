"""The table of TFLite's ops, and the builder that their handlers get.

Handlers see a quantised tensor as the real numbers that it stands for. Its layer's result is rounded to them after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mconv.converters.reader import require_inputs
from mconv.converters.registry import Form
from mconv.converters.tflite.model import FileTensorInfo, Layer, Model
from mconv.converters.tflite.ops import READERS
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import bits, computed_as, is_float
from mconv.ir.graph import Graph, Value
from mconv.support import limits

_NONE, _RELU, _RELU_N1_TO_1, _RELU6, _TANH = range(5)


def require_supported(layer: Layer) -> None:
    if layer.kind not in READERS:
        is_custom = not layer.kind.isupper()
        raise Unsupported(
            "it is a custom op, which is no part of TFLite" if is_custom else "mconv cannot convert this op"
        )


class Importer(Builder):
    def __init__(self, graph: Graph, model: Model, form: Form) -> None:
        super().__init__(graph)
        self.main, self.model, self.form = graph, model, form
        # By the name of each variable, with the tensor that holds it: its first value, its latest, and its state.
        self.initial_values: dict[str, tuple[Value, FileTensorInfo]] = {}
        self.variables: dict[str, tuple[Value, FileTensorInfo]] = {}
        self.states: dict[str, tuple[Value, FileTensorInfo]] = {}
        # The state that tells a later call from the first.
        self.started: Value | None = None
        self.is_initializing = False
        self._depth = 0

    def stored_value(self, tensor: FileTensorInfo) -> Value | None:
        """A constant, or the zeros that the state of a fused recurrent layer starts from."""
        if tensor.stated.isVariable:
            return self.full(tensor.stated.shape, 0)
        if (content := self.model.content(tensor)) is None:
            return None
        dtype = "int8" if content.dtype == "int4" else computed_as(content.dtype)
        return self.real(self.const(content.astype(dtype)), tensor)

    def _parameters(self, x: Value, tensor: FileTensorInfo, dtype: str) -> tuple[Value, Value, int]:
        found = tensor.scales
        assert found
        if tensor.stated.quantization.details:
            raise Unsupported(f'mconv does not handle the quantisation of "{tensor.name}" in blocks')
        shape = (len(found.scales),) if len(found.scales) > 1 else ()
        if shape:
            self.same_size(x.shape[found.axis], shape[0], "the numbers of channels and of scales")
        scales, zero_points = np.reshape(found.scales, shape), np.resize(found.zero_points, shape)
        return self.const(scales, "float32"), self.const(zero_points, dtype), found.axis

    def real(self, x: Value, tensor: FileTensorInfo) -> Value:
        """What the stored numbers of a tensor stand for."""
        if not tensor.scales:
            return self.cast(x, computed_as(x.dtype))
        scale, zero_point, axis = self._parameters(x, tensor, x.dtype)
        if bits(x.dtype) == 8:
            return self.op(ops.DequantizeLinear, x, scale, zero_point, axis=axis)
        return self.mul(self.sub(self.cast(x, "float32"), self.cast(zero_point, "float32")), scale)

    def stored(self, x: Value, tensor: FileTensorInfo) -> Value:
        """The numbers that a tensor stores for `x`."""
        if not tensor.scales:
            return self.cast(x, tensor.dtype)
        scale, zero_point, axis = self._parameters(x, tensor, tensor.dtype)
        earlier = x.produced_by(ops.DequantizeLinear)
        if earlier and earlier.x.dtype == tensor.dtype:
            pairs = (earlier.scale, scale), (earlier.zero_point, zero_point)
            if all(np.array_equal(own.array(), other.array()) for own, other in pairs):
                return earlier.x
        self.round_to("int8")
        if bits(tensor.dtype) == 8:
            return self.op(ops.QuantizeLinear, self.cast(x, "float32"), scale, zero_point, axis=axis)
        integers = self.add(self.op(ops.Round, self.div(x, scale)), self.cast(zero_point, "float32"))
        return self.cast(self.clip(integers, -(2**15), 2**15 - 1), "int16")

    def activate(self, x: Value, function: int) -> Value:
        if function not in (_NONE, _RELU, _RELU_N1_TO_1, _RELU6, _TANH):
            raise Unsupported(f"mconv does not know its activation number {function}")
        if function in (_RELU_N1_TO_1, _RELU6):
            return self.clip(x, -1, 1) if function == _RELU_N1_TO_1 else self.clip(x, 0, 6)
        if function == _RELU:
            return self.op(ops.Relu, x) if is_float(x.dtype) else self.clip(x, 0)
        return self.op(ops.Tanh, x) if function == _TANH else x

    def read_layer(self, layer: Layer, inputs: list[Value | None]) -> list[Value]:
        require_supported(layer)
        while inputs and inputs[-1] is None:
            inputs.pop()
        require_inputs(READERS[layer.kind], len(inputs))
        results = READERS[layer.kind](self, layer, *inputs)
        if isinstance(results, Value):  # a recurrent layer, which uses its activation inside, gives a list
            results = [self.activate(results, layer.get("fusedActivationFunction"))]
        return [self._rounded(x, layer.tensors[number]) for x, number in zip(results, layer.outputs, strict=True)]

    def _rounded(self, x: Value, tensor: FileTensorInfo) -> Value:
        if tensor.type_name == "resource" or (x.const is not None and is_float(tensor.dtype)):
            return x
        if tensor.dtype in ("float16", "bfloat16"):
            self.round_to("fp16")
        return self.real(self.stored(x, tensor), tensor) if tensor.scales else self.cast(x, computed_as(tensor.dtype))

    def call(self, index: int, arguments: Sequence[Value]) -> list[Value]:
        """The results of another graph of the file."""
        graph = self.model.graphs[index]
        values: dict[int | None, Value | None] = {None: None, **dict(zip(graph.inputs, arguments, strict=True))}

        def value(number: int | None) -> Any:
            if number is not None and number not in values:
                values[number] = self.stored_value(graph.tensors[number])
            return values[number]

        self._depth += 1
        try:
            limits.require(
                self._depth, limits.DEEPEST_NESTING, f"{self.model.path} has", "or more levels of sub-graphs"
            )
            for layer in graph.layers:
                try:
                    values.update(zip(layer.outputs, self.read_layer(layer, [*map(value, layer.inputs)])))
                except Unsupported as error:
                    raise type(error)(f"{error} (inside it, at {layer.kind})" if self._depth == 1 else error) from None
            return [*map(value, graph.outputs)]
        finally:
            self._depth -= 1
