"""Loads an ONNX model without its weights, which stay where they are, also inside the model's own file."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from mconv import files, limits
from mconv.converters.onnx.payloads import ELEMENT_TYPES, field_header
from mconv.detection import mistaken
from mconv.errors import ModelError, Unsupported
from mconv.ir.elements import byte_count, decode
from mconv.ir.tensors import Held, Stored, Tensor

DTYPES: dict[int, str] = {number: name for name, number in ELEMENT_TYPES.items()}
_SMALL_MESSAGE = 4096  # bytes; up to here a message is simply parsed
_OWN_FILE = "."  # the location of data that lies in the model's file
# The fields that lead from a model to its tensors, by the kind of message that holds them.
_PATHS = {
    "model": {7: "graph", 25: "function"}, "graph": {1: "node", 5: "tensor"}, "function": {7: "node"},
    "node": {5: "attribute"}, "attribute": {5: "tensor", 6: "graph"}, "tensor": {},
}  # fmt: skip
_PAYLOADS = (4, 9)  # float_data and raw_data


def load_model(path: Path) -> ModelProto:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            model = ModelProto.FromString(_Scan(path, data).without_payloads(0, len(data), "model"))
    except (DecodeError, IndexError, ValueError):
        raise ModelError(
            f"{path} is cut off or damaged: it is no whole ONNX file", "get the file again, in binary mode"
        ) from None
    _require_bounded(path, model)
    return model


def _require_bounded(path: Path, model: ModelProto) -> None:
    """Functions that call each other can make a tiny file stand for any number of nodes."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    sizes: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Sequence[NodeProto], level: int) -> tuple[int, int]:
        limits.require(level, limits.DEEPEST_NESTING, f"{path} has", "or more levels of sub-graphs and functions")
        inner = []
        for node in nodes:
            inner += [measure(attr.g.node, level + 1) for attr in node.attribute if attr.HasField("g")]
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in sizes:
                    sizes[key] = measure(functions[key].node, level + 1)
                inner.append(sizes[key])
        return len(nodes) + sum(count for count, _ in inner), 1 + max((depth for _, depth in inner), default=0)

    count, depth = measure(model.graph.node, 1)
    limits.require(count, limits.MOST_LAYERS, f"{path} has", "layers")
    limits.require(depth, limits.DEEPEST_NESTING, f"{path} has", "levels of sub-graphs and functions")


def tensors_in(graph: GraphProto | FunctionProto) -> Iterator[TensorProto]:
    yield from getattr(graph, "initializer", ())
    for attr in (attr for node in graph.node for attr in node.attribute):
        if attr.HasField("t"):
            yield attr.t
        elif attr.HasField("g"):
            yield from tensors_in(attr.g)


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] & 128:
        if shift > 63:
            raise DecodeError
        number, shift, at = number | (data[at] & 127) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Number, start, start of the content and end of each field."""
    while at < end:
        key, content = _varint(data, at)
        number, after = _varint(data, content) if key & 7 in (0, 2) else (0, content)
        content, stop = (after, after + number) if key & 7 == 2 else (content, after + {1: 8, 5: 4}.get(key & 7, 0))
        if stop > end or key < 8:
            raise DecodeError
        yield key >> 3, at, content, stop
        at = stop


@dataclass
class _Scan:
    path: Path
    data: mmap.mmap

    def without_payloads(self, start: int, end: int, kind: str, depth: int = 0) -> bytes:
        limits.require(depth // 3, limits.DEEPEST_NESTING, f"{self.path} has", "or more levels of sub-graphs")
        pieces, nodes = [], 0
        for number, at, content, stop in _fields(self.data, start, end):
            if (nodes := nodes + (_PATHS[kind].get(number) == "node")) > limits.MOST_LAYERS:
                limits.require(nodes, limits.MOST_LAYERS, f"{self.path} has", "layers or more")
            if stop - content > _SMALL_MESSAGE and number in _PATHS[kind]:
                inner = self.without_payloads(content, stop, _PATHS[kind][number], depth + 1)
                pieces += [field_header(number, len(inner)), inner]
            elif (
                stop - content > _SMALL_MESSAGE
                and kind == "tensor"
                and number in _PAYLOADS
                and self._is_plain(start, end)
            ):
                reference = TensorProto(data_location=TensorProto.EXTERNAL)
                for key, value in {"location": _OWN_FILE, "offset": content, "length": stop - content}.items():
                    reference.external_data.add(key=key, value=str(value))
                pieces.append(reference.SerializeToString())
            else:
                pieces.append(self.data[at:stop])
        return b"".join(pieces)

    def _is_plain(self, start: int, end: int) -> bool:
        """Packed floats lie in the file like raw data, unless they come in several parts."""
        return sum(number in _PAYLOADS for number, *_ in _fields(self.data, start, end)) == 1


def dtype_of(number: int) -> str:
    if number not in DTYPES:
        name = (
            TensorProto.DataType.Name(number).lower() if number in TensorProto.DataType.values() else f"number {number}"
        )
        raise Unsupported(f"mconv does not handle the type {name}")
    return DTYPES[number]


def data_files(model: ModelProto, path: Path) -> list[Path]:
    """The model's own file, and those that hold its weights."""
    bodies: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    return list(
        dict.fromkeys([path, *(_data_file(proto, path) or path for body in bodies for proto in tensors_in(body))])
    )


def _data_file(proto: TensorProto, model_path: Path) -> Path | None:
    if proto.data_location != TensorProto.EXTERNAL:
        return None
    return _located(str({entry.key: entry.value for entry in proto.external_data}.get("location", "")), model_path)


def _located(location: str, model_path: Path) -> Path:
    if location == _OWN_FILE:
        return model_path
    path = model_path.parent / location
    # In a download cache, the model and its data are both links into one other folder.
    folders = model_path.parent, model_path.resolve().parent
    if not files.stays_inside(location) or not any(files.lies_in(path, folder) for folder in folders):
        raise ModelError(
            f"{model_path} says that its weights lie outside its folder, in {location[:200]}",
            "put the data file itself beside the model, and save the model again with that name",
        )
    return path


def tensor_of(proto: TensorProto, model_path: Path) -> Tensor:
    shape, dtype = tuple(proto.dims), dtype_of(proto.data_type)
    if min(shape, default=0) < 0:
        raise Unsupported(f'"{proto.name}" has the shape {list(shape)}')
    if path := _data_file(proto, model_path):
        entries = {entry.key: entry.value for entry in proto.external_data}
        tensor = Stored(path, int(entries.get("offset", 0)), shape, dtype)
        if not path.is_file():
            raise Unsupported(f'the data of "{proto.name}" lies in {path}, which is missing')
        length = int(entries.get("length", tensor.nbytes))
        if length < tensor.nbytes or not 0 <= tensor.offset <= path.stat().st_size - tensor.nbytes:
            raise mistaken(path) or Unsupported(f'{path} has too few bytes for "{proto.name}"')
        return tensor
    if proto.HasField("raw_data"):
        if len(proto.raw_data) < byte_count(math.prod(shape), dtype):
            raise Unsupported(f'"{proto.name}" has too few bytes for its shape {list(shape)}')
        return Held(decode(proto.raw_data, dtype, math.prod(shape)).reshape(shape), dtype)
    values = numpy_helper.to_array(proto)
    return Held(values.astype({"bfloat16": "float32", "int4": "int8", "uint4": "uint8"}.get(dtype, dtype)), dtype)
