"""Loading of an ONNX model without its weights, which stay where they are, also inside the model's own file."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from mconv.converters.onnx.payloads import ELEMENT_TYPES, field_header
from mconv.errors import ModelError, Unsupported
from mconv.files.onnx_wire import TENSOR_PATHS, fields
from mconv.files.recognition import mistaken
from mconv.ir.dtypes import byte_count, decode
from mconv.ir.tensors import FileTensor, MemoryTensor, Tensor
from mconv.support import files, limits

DTYPES: dict[int, str] = {number: name for name, number in ELEMENT_TYPES.items()}
_SMALL_MESSAGE = 4096  # bytes; up to here a message is simply parsed
_OWN_FILE = "."  # the location of data that lies in the model's file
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
    """Refuses too many nodes. Functions that call each other can make a tiny file stand for any number."""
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
    limits.require(count, limits.MAX_LAYERS, f"{path} has", "layers")
    limits.require(depth, limits.DEEPEST_NESTING, f"{path} has", "levels of sub-graphs and functions")


def tensors_in(graph: GraphProto | FunctionProto) -> Iterator[TensorProto]:
    yield from getattr(graph, "initializer", ())
    for attr in (attr for node in graph.node for attr in node.attribute):
        if attr.HasField("t"):
            yield attr.t
        elif attr.HasField("g"):
            yield from tensors_in(attr.g)


@dataclass
class _Scan:
    path: Path
    data: mmap.mmap

    def without_payloads(self, start: int, end: int, kind: str, depth: int = 0) -> bytes:
        limits.require(depth // 3, limits.DEEPEST_NESTING, f"{self.path} has", "or more levels of sub-graphs")
        if kind == "tensor":
            return self._tensor(start, end)
        pieces, nodes = [], 0
        for number, at, content, stop in fields(self.data, start, end):
            if TENSOR_PATHS[kind].get(number) == "node":
                nodes += 1
            if nodes > limits.MAX_LAYERS:
                limits.require(nodes, limits.MAX_LAYERS, f"{self.path} has", "layers or more")
            if stop - content > _SMALL_MESSAGE and number in TENSOR_PATHS[kind]:
                inner = self.without_payloads(content, stop, TENSOR_PATHS[kind][number], depth + 1)
                pieces += [field_header(number, len(inner)), inner]
            else:
                pieces.append(self.data[at:stop])
        return b"".join(pieces)

    def _tensor(self, start: int, end: int) -> bytes:
        """A tensor's message, with a reference in place of its data.

        Packed floats lie in the file like raw data, unless they come in several parts.
        """
        payloads: list[dict[str, object]] = []
        others = bytearray()
        for number, at, content, stop in fields(self.data, start, end):
            if number not in _PAYLOADS:
                others += self.data[at:stop]
            elif payloads:
                return self.data[start:end]
            else:
                payloads.append({"location": _OWN_FILE, "offset": content, "length": stop - content})
        tensor = TensorProto.FromString(bytes(others))
        if not payloads or tensor.data_location == TensorProto.EXTERNAL:
            return self.data[start:end]
        # A tensor whose data was external once may still have these fields.
        tensor.data_location = TensorProto.EXTERNAL
        del tensor.external_data[:]
        for key, value in payloads[0].items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor.SerializeToString()


def dtype_of(number: int) -> str:
    if number not in DTYPES:
        name = f"number {number}"
        if number in TensorProto.DataType.values():
            name = TensorProto.DataType.Name(number).lower()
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
    return _resolve_location(
        str({entry.key: entry.value for entry in proto.external_data}.get("location", "")), model_path
    )


def data_range(proto: TensorProto, model_path: Path) -> tuple[Path, int, int] | None:
    """The file, the offset and the length of data that is not in the message."""
    if not (path := _data_file(proto, model_path)):
        return None
    entries = {entry.key: entry.value for entry in proto.external_data}
    length = entries.get("length") or byte_count(math.prod(proto.dims), dtype_of(proto.data_type))
    return path, int(entries.get("offset", 0)), int(length)


def _resolve_location(location: str, model_path: Path) -> Path:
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
        tensor = FileTensor(path, int(entries.get("offset", 0)), shape, dtype)
        if not path.is_file():
            raise Unsupported(f'the data of "{proto.name}" lies in {path}, which is missing')
        length = int(entries.get("length", tensor.nbytes))
        if length < tensor.nbytes or not 0 <= tensor.offset <= path.stat().st_size - tensor.nbytes:
            raise mistaken(path) or Unsupported(f'{path} has too few bytes for "{proto.name}"')
        return tensor
    if proto.HasField("raw_data"):
        if len(proto.raw_data) < byte_count(math.prod(shape), dtype):
            raise Unsupported(f'"{proto.name}" has too few bytes for its shape {list(shape)}')
        return MemoryTensor(decode(proto.raw_data, dtype, math.prod(shape)).reshape(shape), dtype)
    values = numpy_helper.to_array(proto)
    return MemoryTensor(
        values.astype({"bfloat16": "float32", "int4": "int8", "uint4": "uint8"}.get(dtype, dtype)), dtype
    )
