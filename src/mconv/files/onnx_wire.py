"""Protobuf's wire format, as far as it takes to walk an ONNX file without reading its weights or importing onnx."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mconv.support import limits

# The fields that lead from a model to its tensors, by the kind of message that holds them.
TENSOR_PATHS = {
    "model": {7: "graph", 25: "function"}, "graph": {1: "node", 5: "tensor"}, "function": {7: "node"},
    "node": {5: "attribute"}, "attribute": {5: "tensor", 6: "graph"}, "tensor": {},
}  # fmt: skip
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # bytes, by wire type
_LOCATION_KEY = re.compile(rb"\x0a\x08location\x12")  # how an entry of external_data begins
_SEARCHED_WHOLE = 1 << 16  # bytes; a larger field is taken apart, so that its weights are skipped
_ATTRIBUTE_TYPES = {"f": "FLOAT", "i": "INT", "s": "STRING", "t": "TENSOR", "floats": "FLOATS", "strings": "STRINGS"}


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] & 128:
        if shift > 63:
            raise ValueError("a number is too long")
        number |= (data[at] & 127) << shift
        shift += 7
        at += 1
    return number | data[at] << shift, at + 1


def fields(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Number, start, start of the content and end of each field."""
    while at < end:
        key, content = _varint(data, at)
        wire_type = key & 7
        if wire_type == _LENGTH_DELIMITED:
            length, content = _varint(data, content)
            stop = content + length
        elif wire_type == _VARINT:
            stop = _varint(data, content)[1]
        else:
            stop = content + _FIXED_SIZES.get(wire_type, 0)
        if stop > end or key < 8:
            raise ValueError("a field is damaged")
        yield key >> 3, at, content, stop
        at = stop


def data_locations(path: Path) -> set[str]:
    """The names of the files that hold a model's external data. A file that cannot be read names none."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return set(_locations(data, 0, len(data), "model", 0))
    except (OSError, IndexError, ValueError):
        return set()


def _locations(data: mmap.mmap, start: int, end: int, kind: str, depth: int) -> list[str]:
    found = []
    for number, _, content, stop in fields(data, start, end):
        if stop - content <= _SEARCHED_WHOLE:
            for key in _LOCATION_KEY.finditer(data[content:stop]):
                length, at = _varint(data, content + key.end())
                found.append(os.fsdecode(data[at : min(at + length, stop)]))
        elif number in TENSOR_PATHS[kind] and depth // 3 <= limits.DEEPEST_NESTING:
            found += _locations(data, content, stop, TENSOR_PATHS[kind][number], depth + 1)
    return found


def attribute_type(attr: Any) -> Any:
    """The type of an AttributeProto, which the first version of the format does not state."""
    if attr.type:
        return attr.type
    given = {field.name for field, _ in attr.ListFields()}
    return getattr(attr, next((kind for name, kind in _ATTRIBUTE_TYPES.items() if name in given), "INTS"))
