"""Saving of an ONNX model without holding its weights in memory.

Protobuf fields may come in any order, so the weights are appended to the serialised graph by hand.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from onnx import ModelProto, TensorProto

from mconv.converters.file_names import companion
from mconv.ir.tensors import Tensor

ELEMENT_TYPES = {
    "float32": TensorProto.FLOAT, "float64": TensorProto.DOUBLE, "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16, "bool": TensorProto.BOOL, "int4": TensorProto.INT4, "uint4": TensorProto.UINT4,
    "int8": TensorProto.INT8, "uint8": TensorProto.UINT8, "int16": TensorProto.INT16, "uint16": TensorProto.UINT16,
    "int32": TensorProto.INT32, "uint32": TensorProto.UINT32, "int64": TensorProto.INT64, "uint64": TensorProto.UINT64,
}  # fmt: skip

LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the names of the weights
_ALWAYS_INLINE = 1024  # bytes; shape inference must see small tensors
_ALIGNMENT = 4096  # lets a runtime map external weights
_GRAPH_FIELD, _INITIALIZER_FIELD, _RAW_DATA_FIELD = 7, 5, 9


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def field_header(number: int, length: int) -> bytes:
    return _varint(number << 3 | 2) + _varint(length)


def save(model: ModelProto, weights: Mapping[str, Tensor], path: Path) -> list[Path]:
    graph = model.graph.SerializeToString()
    shell = ModelProto(**{field.name: value for field, value in model.ListFields() if field.name != "graph"})
    too_large = len(graph) + sum(tensor.nbytes for tensor in weights.values()) > LARGEST_FILE
    external = {name: tensor for name, tensor in weights.items() if too_large and tensor.nbytes > _ALWAYS_INLINE}
    offsets = _save_external(external, companion(path)) if external else {}

    pieces: list[bytes | Tensor] = [graph]
    for name, tensor in weights.items():
        proto = TensorProto(name=name, dims=tensor.shape, data_type=ELEMENT_TYPES[tensor.dtype])
        if name in offsets:
            proto.data_location = TensorProto.EXTERNAL
            location = {"location": companion(path).name, "offset": offsets[name], "length": tensor.nbytes}
            for key, value in location.items():
                proto.external_data.add(key=key, value=str(value))
            pieces.append(field_header(_INITIALIZER_FIELD, proto.ByteSize()) + proto.SerializeToString())
        else:
            head = proto.SerializeToString() + field_header(_RAW_DATA_FIELD, tensor.nbytes)
            pieces += [field_header(_INITIALIZER_FIELD, len(head) + tensor.nbytes) + head, tensor]
    length = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)
    with path.open("wb") as file:
        for piece in [shell.SerializeToString(), field_header(_GRAPH_FIELD, length), *pieces]:
            if isinstance(piece, bytes):
                file.write(piece)
            else:
                piece.write(file)
    return [path, companion(path)] if external else [path]


def _save_external(weights: Mapping[str, Tensor], path: Path) -> dict[str, int]:
    offsets = {}
    with path.open("wb") as file:
        for name, tensor in weights.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[name] = file.tell()
            tensor.write(file)
    return offsets
