"""The layers and tensors of a TFLite file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from mconv.converters.listed_layers import ListedLayer
from mconv.errors import Unsupported
from mconv.files.tflite_files import load_model, tensor_names
from mconv.ir.dtypes import Array, byte_count, numpy_type
from mconv.ir.graph import Origin
from mconv.ir.tensors import FileTensor, MemoryTensor, Tensor
from mconv.results.conversions import Port
from mconv.support import limits


def names_of(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


_OPS, _TYPES = names_of(schema.BuiltinOperator), names_of(schema.TensorType)
_HANDLED_TYPES = (
    "float32", "float16", "bfloat16", "float64", "int4", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64",
    "bool",
)  # fmt: skip


class Scales(NamedTuple):
    """An integer n stands for (n - zero point) * scale. There is one of each, or one for each entry of `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int


@dataclass(frozen=True, eq=False)
class FileTensorInfo:
    name: str
    # The schema's object.
    stated: Any

    @property
    def type_name(self) -> str:
        return _TYPES.get(self.stated.type, f"number {self.stated.type}").lower()

    @property
    def dtype(self) -> str:
        if self.type_name not in _HANDLED_TYPES:
            raise Unsupported(f'mconv does not handle the type {self.type_name} of "{self.name}"')
        return self.type_name

    @property
    def scales(self) -> Scales | None:
        """None unless it is quantised. The 32 bits of a bias take their scale from their layer."""
        stated = self.stated.quantization
        if not stated or stated.scale is None or self.type_name not in ("int4", "int8", "uint8", "int16"):
            return None
        scales, zero_points = stated.scale.tolist(), [0] if stated.zeroPoint is None else stated.zeroPoint.tolist()
        if not any(scales):
            return None
        return Scales(tuple(scales), tuple(zero_points), stated.quantizedDimension if len(scales) > 1 else 0)

    def port(self) -> Port:
        shape, signature = self.stated.shape, self.stated.shapeSignature
        sizes = signature.tolist() if signature is not None and len(signature) == len(shape) else shape
        return Port(self.name, tuple(size if size >= 0 else "?" for size in sizes), self.type_name)


@dataclass(frozen=True, eq=False)
class Layer(ListedLayer):
    # The schema's object, and the tensors of the layer's graph.
    stated: Any
    tensors: Sequence[FileTensorInfo]

    @property
    def kind(self) -> str:
        return self.origin.kind

    @property
    def result(self) -> FileTensorInfo:
        return self.tensors[self.outputs[0]]

    def input(self, slot: int) -> FileTensorInfo:
        return self.tensors[self.stated.inputs[slot]]

    def get(self, name: str, default: Any = 0) -> Any:
        """An option, by its name in the schema."""
        value = getattr(self.stated.builtinOptions or self.stated.builtinOptions2, name, None)
        return default if value is None else value.tolist() if isinstance(value, np.ndarray) else value

    @property
    def custom_options(self) -> bytes:
        return b"" if self.stated.customOptions is None else self.stated.customOptions.tobytes()


class Subgraph(NamedTuple):
    tensors: Sequence[FileTensorInfo]
    layers: Sequence[Layer]
    inputs: Sequence[int]
    outputs: Sequence[int]


class Model:
    def __init__(self, path: Path) -> None:
        self.path, (self.stated, self._data) = path, load_model(path)
        self.graphs = [*map(self._subgraph, self.stated.subgraphs)]
        limits.require(sum(len(graph.layers) for graph in self.graphs), limits.MAX_LAYERS, f"{path} has", "layers")

    def _subgraph(self, graph: Any) -> Subgraph:
        tensors, layers = [*map(FileTensorInfo, tensor_names(graph), graph.tensors)], []
        for number, op in enumerate(graph.operators):
            code = self.stated.operatorCodes[op.opcodeIndex]
            builtin = max(code.builtinCode, code.deprecatedBuiltinCode)
            kind = code.customCode.decode(errors="replace") if code.customCode else _OPS.get(builtin, f"op {builtin}")
            origin = Origin(str(number), tensors[op.outputs[0]].name if op.outputs else kind, kind)
            layers.append(Layer(origin, [each if each >= 0 else None for each in op.inputs], op.outputs, op, tensors))
        return Subgraph(tensors, layers, graph.inputs, graph.outputs)

    def place_of(self, tensor: FileTensorInfo) -> tuple[int, int]:
        """Where in the file its content lies, and how many bytes that has."""
        if not tensor.stated.buffer:
            return 0, 0
        buffer = self.stated.buffers[tensor.stated.buffer]
        if buffer.data is None:  # a file of more than 2 GB has its weights behind the graph
            return (buffer.offset, buffer.size) if buffer.offset > 1 else (0, 0)
        return buffer.data.ctypes.data - np.frombuffer(self._data, "uint8").ctypes.data, buffer.data.size

    def content(self, tensor: FileTensorInfo) -> Tensor | None:
        (offset, size), shape = self.place_of(tensor), tuple(tensor.stated.shape)
        if not size:
            return MemoryTensor(np.zeros(shape, numpy_type(tensor.dtype))) if 0 in shape else None
        places = _sparse_places(tensor.stated.sparsity, shape) if tensor.stated.sparsity else None
        stored = FileTensor(self.path, offset, shape if places is None else places[0].shape, tensor.dtype)
        if min(shape, default=0) < 0 or size < byte_count(stored.size, stored.dtype):
            raise Unsupported(f'"{tensor.name}" has too few bytes for its shape {list(shape)}')
        if places is None:
            return stored
        dense = np.zeros(shape, numpy_type(tensor.dtype))
        dense[places] = stored.array()
        return MemoryTensor(dense, tensor.dtype)


def _sparse_places(sparsity: Any, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """The coordinates of the stored numbers. Each level of the file lists all entries of an axis, or only some."""
    limits.table(math.prod(shape))
    levels, count = list[Array](), 1
    for level in sparsity.dimMetadata:
        if level.format == schema.DimensionType.DENSE:
            limits.table(count * level.denseSize)
            repeats, entries = np.array(level.denseSize), np.tile(np.arange(level.denseSize), count)
        else:
            repeats, entries = np.diff(level.arraySegments.values.astype("int64")), level.arrayIndices.values
            if repeats.sum() != len(entries):
                raise Unsupported("its sparse weights are damaged")
        levels, count = [*(np.repeat(each, repeats) for each in levels), entries.astype("int64")], len(entries)
    order = sparsity.traversalOrder.tolist()
    places = [levels[order.index(axis)] for axis in range(len(shape))]
    for block, axis in enumerate(() if sparsity.blockMap is None else sparsity.blockMap, len(shape)):
        places[axis] = places[axis] * sparsity.dimMetadata[order.index(block)].denseSize + levels[order.index(block)]
    return tuple(places)
