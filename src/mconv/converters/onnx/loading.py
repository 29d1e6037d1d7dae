"""Loads an ONNX model without its weights, which stay where they are, also inside the model's own file."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from mconv.converters.onnx.payloads import ELEMENT_TYPES, field_header
from mconv.errors import ModelError, Unsupported
from mconv.ir.elements import decode
from mconv.ir.tensors import Held, Stored, Tensor

DTYPES: dict[int, str] = {number: name for name, number in ELEMENT_TYPES.items()}
_SMALL_MESSAGE = 4096  # bytes; up to here a message is simply parsed
_OWN_FILE = "."  # the location of data that lies in the model's file
# The fields that lead from a model to its tensors, by the kind of message that holds them.
_PATHS = {
    "model": {7: "graph", 25: "function"}, "graph": {1: "node", 5: "tensor"}, "function": {7: "node"},
    "node": {5: "attribute"}, "attribute": {5: "tensor", 6: "graph"}, "tensor": {},
}  # fmt: skip
_RAW_DATA = 9


def load_model(path: Path) -> ModelProto:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return ModelProto.FromString(_without_payloads(data, 0, len(data), "model"))
    except (DecodeError, IndexError, RecursionError):
        raise ModelError(
            f"{path} is cut off or damaged: it is no whole ONNX file", "get the file again, in binary mode"
        ) from None


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] & 128:
        number, shift, at = number | (data[at] & 127) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Number, start, start of the content and end of each field."""
    while at < end:
        key, content = _varint(data, at)
        number, after = _varint(data, content) if key & 7 in (0, 2) else (0, content)
        content, stop = (after, after + number) if key & 7 == 2 else (content, after + {1: 8, 5: 4}.get(key & 7, 0))
        if stop > end:
            raise DecodeError
        yield key >> 3, at, content, stop
        at = stop


def _without_payloads(data: mmap.mmap, start: int, end: int, kind: str) -> bytes:
    pieces = []
    for number, at, content, stop in _fields(data, start, end):
        if stop - content > _SMALL_MESSAGE and number in _PATHS[kind]:
            inner = _without_payloads(data, content, stop, _PATHS[kind][number])
            pieces += [field_header(number, len(inner)), inner]
        elif stop - content > _SMALL_MESSAGE and (kind, number) == ("tensor", _RAW_DATA):
            reference = TensorProto(data_location=TensorProto.EXTERNAL)
            for key, value in {"location": _OWN_FILE, "offset": content, "length": stop - content}.items():
                reference.external_data.add(key=key, value=str(value))
            pieces.append(reference.SerializeToString())
        else:
            pieces.append(data[at:stop])
    return b"".join(pieces)


def dtype_of(number: int) -> str:
    if number not in DTYPES:
        name = (
            TensorProto.DataType.Name(number).lower() if number in TensorProto.DataType.values() else f"number {number}"
        )
        raise Unsupported(f"mconv does not handle the type {name}")
    return DTYPES[number]


def data_file(proto: TensorProto, model_path: Path) -> Path | None:
    if proto.data_location != TensorProto.EXTERNAL:
        return None
    location = Path(next((entry.value for entry in proto.external_data if entry.key == "location"), ""))
    if location.is_absolute() or ".." in location.parts:
        raise Unsupported(f'the data of "{proto.name}" is said to lie outside the folder of the model, in {location}')
    return model_path if location == Path(_OWN_FILE) else model_path.parent / location


def tensor_of(proto: TensorProto, model_path: Path) -> Tensor:
    shape, dtype = tuple(proto.dims), dtype_of(proto.data_type)
    if path := data_file(proto, model_path):
        entries = {entry.key: entry.value for entry in proto.external_data}
        tensor = Stored(path, int(entries.get("offset", 0)), shape, dtype)
        if not path.is_file():
            raise Unsupported(f'the data of "{proto.name}" lies in {path}, which is missing')
        if (
            int(entries.get("length", tensor.nbytes)) < tensor.nbytes
            or tensor.offset + tensor.nbytes > path.stat().st_size
        ):
            raise Unsupported(f'{path} has too few bytes for "{proto.name}"')
        return tensor
    if proto.HasField("raw_data"):
        return Held(decode(proto.raw_data, dtype, int(np.prod(shape))).reshape(shape), dtype)
    values = numpy_helper.to_array(proto)
    return Held(values.astype({"bfloat16": "float32", "int4": "int8", "uint4": "uint8"}.get(dtype, dtype)), dtype)
