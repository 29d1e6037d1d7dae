"""The writer of OpenVINO files, and what it offers to the op handlers."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mconv.converters.file_names import companion
from mconv.converters.integers import IntegerLimit
from mconv.converters.openvino import quirks
from mconv.converters.openvino.elements import TYPE_NAMES
from mconv.converters.openvino.ops import WRITERS
from mconv.converters.openvino.serializing import PendingBody, PendingLayer, PendingPort, Serializer, shape_text
from mconv.converters.profile import Findings, Profile
from mconv.converters.reader import port
from mconv.converters.sizes import SIZE_HANDLERS, SizeComputingWriter
from mconv.converters.writer import Names
from mconv.ir import dims, ops
from mconv.ir.description import PortInfo
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph, Output, Value
from mconv.ir.intervals import type_range
from mconv.ir.node import Node, Type
from mconv.ir.tensors import MemoryTensor, Tensor
from mconv.support.notes import note

_SMALL_CONSTANT = 16  # elements; a Convert layer would take more room than 16-bit storage saves
# The first opset that has the form of an op which mconv writes, where it is not opset1.
_OPSETS = {
    **dict.fromkeys(("ShapeOf", "Broadcast", "CumSum", "NonZero"), 3),
    **dict.fromkeys(("Acosh", "Asinh", "Atanh", "HSwish", "Mish", "Swish", "SoftPlus", "Range", "ReduceL1",
        "ReduceL2"), 4),
    **dict.fromkeys(("Round", "LogSoftmax", "Loop", "LSTMSequence", "GRUSequence", "RNNSequence"), 5),
    **dict.fromkeys(("Gather", "GatherND", "Slice", "SoftMax", "If", "DetectionOutput"), 8),
    **dict.fromkeys(("GridSample", "NonMaxSuppression", "ROIAlign"), 9),
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "ScaledDotProductAttention"), 13),
    "ROIPooling": 2, "MVN": 6, "GatherElements": 6, "Gelu": 7, "IsNaN": 10, "IsInf": 10, "Interpolate": 11, "TopK": 11,
    "ScatterElementsUpdate": 12, "ScatterNDUpdate": 15,
}  # fmt: skip
_SIZE_OPS = {"Add": "Add", "Mul": "Multiply", "Min": "Minimum", "Max": "Maximum", "Div": "Divide", "FloorDiv": "Divide"}


def _legal_name(name: str) -> str:
    return re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", "_", name)


def _legal_text(text: str) -> str:
    """Text that XML can hold. Unlike a name, it keeps its tabs and line breaks."""
    return "".join(part if part in "\t\n\r" else _legal_name(part) for part in re.split("([\t\n\r])", text))


class OpenVinoWriter(SizeComputingWriter[PendingPort]):
    handlers: ClassVar = ChainMap(dict(SIZE_HANDLERS), WRITERS)
    integer_limit = IntegerLimit(
        "OpenVINO's CPU plugin computes integers in 32 bits",
        type_range("int32"),
        wraps=True,
        in_floats=(ops.Division, ops.Comparison, ops.Reduction, ops.Pow, ops.MatMul, ops.Linear, ops.Einsum),
    )
    scope: PendingBody

    def __init__(self, graph: Graph, profile: Profile, findings: Findings) -> None:
        super().__init__(graph, profile, findings)
        self.is_in_body = False
        self.scope = PendingBody()
        self._layer_names, self._tensor_names = Names(), Names()
        self._name_prefix = "size"
        self.random_layers = 0
        self._ports: dict[str, PortInfo] = {}
        parameters = []
        for value in graph.inputs:
            name = self._port_name(graph.description.input_name(value.name))
            parameters.append(self.parameter(value, name))
            self.inputs.append(port(name, value.shape, value.dtype))
        names = [self._output_name(output) for output in graph.outputs]
        # Other names come after all the first ones, and before those of inner tensors.
        for value, given, layer in zip(graph.inputs, self.inputs, parameters):
            info = self._describe(given.name, value.name, value)
            layer.attrs["shape"] = shape_text(value.shape, info.bounds)
            layer.outputs[0].names, layer.outputs[0].layout = [given.name, *info.aliases], info.layout
        for name, output in zip(names, graph.outputs):
            self._describe(name, output.name, output.value)
        self.write_all()
        if profile.has(quirks.INTEGERS_ARE_INT32):
            self.refuse_wide_ports("OpenVINO's CPU plugin computes with signed 32-bit integers")
        if not self.obstacles:
            for name, output in zip(names, graph.outputs):
                self._write_output(output.value, name)

    def nonzero_sizes(self, node: Node) -> Sequence[Dim]:
        if isinstance(node, ops.MatMul | ops.Einsum) and self.profile.has(quirks.EMPTY_MATMUL_FAILS):
            return node.x.shape[-1:] if isinstance(node, ops.MatMul) else node.x.shape
        if isinstance(node, ops.SpaceToDepth | ops.DepthToSpace) and self.profile.has(quirks.EMPTY_BLOCKS_FAIL):
            return node.x.shape[1:]
        if isinstance(node, ops.ReduceMin | ops.ReduceMax) and node.y.dtype == "int64":  # it gives the type's limit
            return [node.x.shape[axis] for axis in node.axes]
        return ()

    def _output_name(self, output: Output) -> str:
        """A new name, unless the output is an input under its own name."""
        name = self.graph.description.output_name(output.name)
        for value, given in zip(self.graph.inputs, self.inputs):
            if value is output.value and given.name == name:
                return name
        return self._port_name(name)

    def _write_output(self, value: Value, name: str) -> None:
        tensor, info = self.get(value), self._ports[name]
        tensor.names = list(dict.fromkeys([name, *info.aliases, *tensor.names]))
        tensor.layout = tensor.layout or info.layout
        self.result(tensor, f"{name}/sink_port_0").attrs["output_names"] = [name, *info.aliases]
        self.outputs.append(port(name, value.shape, value.dtype))

    def _describe(self, name: str, source_name: str, value: Value) -> PortInfo:
        if name not in self._ports:
            info = self._ports[name] = self.graph.description.port(source_name, value.shape)
            aliases = dict.fromkeys(map(_legal_name, filter(None, info.aliases)))
            info.aliases = [
                self._tensor_names.claim(alias) for alias in aliases if not self._tensor_names.is_taken(alias)
            ]
        return self._ports[name]

    def _port_name(self, name_hint: str) -> str:
        name = self._tensor_names.claim(_legal_name(name_hint))
        if name != name_hint:
            note(f'"{_legal_name(name_hint)}" is named "{name}", as OpenVINO needs unique names that XML can hold')
        return name

    def layer_count(self) -> int:
        return len(self.scope.needed())

    def save(self, path: Path) -> list[Path]:
        description = self.graph.description
        metadata = description.metadata_with(self._ports, "doc_string", "denotation", "axis_denotations")
        metadata = {_legal_name(key): _legal_text(value) for key, value in metadata.items()}
        with companion(path).open("wb") as weights, path.open("wb") as file:
            Serializer(weights).write_net(file, self.scope, _legal_name(description.name or path.stem), metadata)
        return [path, companion(path)]

    def write(self, node: Node) -> None:
        self._name_prefix = _legal_name(node.name)
        super().write(node)
        for value in node.outputs:
            tensor = self.scope.tensors.get(value)
            if value.name and tensor and not tensor.names and not self._tensor_names.is_taken(_legal_name(value.name)):
                tensor.names.append(self._tensor_names.claim(_legal_name(value.name)))

    # Layers

    def layer(
        self, kind: str, inputs: Sequence[Value | PendingPort], types: Sequence[Type], /, **attrs: Any
    ) -> PendingLayer:
        ports = [self.get(item) if isinstance(item, Value) else item for item in inputs]
        default_name = f"{self._name_prefix}/constant" if kind == "Const" else self._name_prefix
        name = attrs.pop("name", None) or default_name
        opset = attrs.pop("opset", _OPSETS.get(kind, 1))
        layer = PendingLayer(kind, opset, self._layer_names.claim(name), ports, attrs)
        layer.outputs = [PendingPort(layer, *result) for result in types]
        self.scope.layers.append(layer)
        return layer

    def emit(
        self, kind: str, inputs: Sequence[Value | PendingPort], types: Sequence[Type], /, **attrs: Any
    ) -> list[Value]:
        """Writes a layer, and returns values that a handler can compute with."""
        return self.values_of(self.layer(kind, inputs, types, **attrs))

    def values_of(self, layer: PendingLayer) -> list[Value]:
        values = [Value(output.shape, output.dtype) for output in layer.outputs]
        for value, output in zip(values, layer.outputs):
            self.bind(value, output)
        return values

    def finish(self, node: Node, kind: str, /, *inputs: Value | PendingPort, **attrs: Any) -> list[Value]:
        """Writes the layer whose results have the types of those of `node`."""
        return self.emit(kind, inputs, [(value.shape, value.dtype) for value in node.outputs], **attrs)

    def parameter(self, value: Value, name: str = "") -> PendingLayer:
        attrs = {"shape": shape_text(value.shape), "element_type": TYPE_NAMES[value.dtype]}
        layer = self.layer("Parameter", [], [(value.shape, value.dtype)], name=name, **attrs)
        self.bind(value, layer.outputs[0])
        return layer

    def result(self, tensor: PendingPort, name: str = "") -> PendingLayer:
        return self.layer("Result", [tensor], [], name=name)

    @contextmanager
    def nested(self) -> Iterator[PendingBody]:
        outer = self.scope, self.is_in_body
        self.scope, self.is_in_body = PendingBody(), True
        try:
            yield self.scope
        finally:
            self.scope, self.is_in_body = outer

    # Constants and sizes

    def constant(self, value: Value) -> PendingPort:
        assert value.const is not None
        return self._constant(value.const)

    def _constant(self, tensor: Tensor) -> PendingPort:
        types = [(tensor.shape, tensor.dtype)]
        if tensor.storage_form is not tensor and tensor.size > _SMALL_CONSTANT:
            return self.layer(
                "Convert",
                [self._constant(tensor.storage_form)],
                types,
                name=f"{self._name_prefix}/decompression",
                destination_type="f32",
                decompression=True,
            ).outputs[0]
        layer = self.layer("Const", [], types, element_type=TYPE_NAMES[tensor.dtype], shape=shape_text(tensor.shape))
        layer.payload = tensor
        return layer.outputs[0]

    def numbers(self, content: Any, dtype: str = "int64") -> PendingPort:
        array = np.array(content, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self.scope.computed:
            self.scope.computed[key] = self._constant(MemoryTensor(array))
        return self.scope.computed[key]

    def size_op(self, op: str, *operands: PendingPort) -> PendingPort:
        def int64_layer(
            kind: str, inputs: Sequence[PendingPort], shape: dims.Shape = (1,), /, **attrs: Any
        ) -> PendingPort:
            return self.layer(kind, inputs, [(shape, "int64")], name=f"{self._name_prefix}/{kind}", **attrs).outputs[0]

        if op == "Shape":
            return int64_layer("ShapeOf", operands, (len(operands[0].shape),), output_type="i64")
        if op == "Gather":
            return int64_layer("Gather", [*operands, self.numbers(0)], batch_dims=0)
        if op == "Concat":
            return int64_layer("Concat", operands, (len(operands),), axis=0)
        if op == "Squeeze":
            return int64_layer("Squeeze", [*operands, self.numbers([0])], ())
        if op == "Signed":
            if not self.profile.has(quirks.SIZES_ARE_NEVER_NEGATIVE):
                return operands[0]
            # The range analysis cannot see through a CumSum, which leaves one element as it is.
            return int64_layer("CumSum", [*operands, self.numbers(0)], exclusive=False, reverse=False)
        if op in ("Div", "FloorDiv") and self.profile.has(quirks.FUSED_DIVIDE_MISROUNDS):
            dividend, divisor = operands
            operands = int64_layer("Subtract", [dividend, int64_layer("FloorMod", operands)]), divisor
        return int64_layer(_SIZE_OPS[op], operands, auto_broadcast="numpy")
