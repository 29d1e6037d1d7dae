"""C++ headers with the blob ids and the bytes of a model, under the names that ncnn2mem gives them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mconv.converters import side_files
from mconv.converters.file_names import companion, split_target
from mconv.converters.writer import Names

_BYTE_TEXTS = [f"0x{byte:02x}," for byte in range(256)]
_BYTES_IN_A_LINE = 16


def write_headers(target: Path, layers: Sequence[str], blobs: Mapping[str, int]) -> list[Path]:
    """`target` is a binary param. `blobs` has the ports first, so that they keep their plain names."""
    stem = re.sub(r"^(?=\d)", "_", _identifier(split_target(target)[0]))
    arrays = [*_array(f"{stem}_param_bin", target)], _array(f"{stem}_bin", companion(target))
    ids_path, bytes_path = (side_files.named_after(target, end) for end in (side_files.BLOB_IDS, side_files.BYTES))
    return [
        side_files.write(ids_path, target, _guarded(f"{stem}_id_h", _ids(stem, layers, blobs))),
        side_files.write(bytes_path, target, _guarded(f"{stem}_mem_h", *arrays)),
    ]


def _identifier(name: str) -> str:
    return re.sub(rb"\W", b"_", name.encode(errors="replace")).decode()


def _guarded(name: str, *parts: Iterator[str] | list[str]) -> Iterator[str]:
    yield f"#ifndef NCNN_INCLUDE_GUARD_{name}\n#define NCNN_INCLUDE_GUARD_{name}\n"
    for part in parts:
        yield from part
    yield "#endif\n"


def _ids(stem: str, layers: Sequence[str], blobs: Mapping[str, int]) -> Iterator[str]:
    names = Names()
    yield f"namespace {stem}_param_id {{\n"
    for kind, numbers in (("BLOB", blobs.items()), ("LAYER", zip(layers, range(len(layers))))):
        for name, number in numbers:
            yield f"const int {names.claim(f'{kind}_{_identifier(name)}')} = {number};\n"
    yield "}\n"


def _array(name: str, path: Path) -> Iterator[str]:
    """ncnn reads floats in place, so they must be aligned. C has no empty arrays."""
    yield "#ifdef _MSC_VER\n__declspec(align(4))\n#else\n__attribute__((aligned(4)))\n#endif\n"
    yield f"static const unsigned char {name}[] = {{\n"
    with path.open("rb") as file:
        line = file.read(_BYTES_IN_A_LINE) or b"\0"
        while line:
            yield "".join(map(_BYTE_TEXTS.__getitem__, line)) + "\n"
            line = file.read(_BYTES_IN_A_LINE)
    yield "};\n"
