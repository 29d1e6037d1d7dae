"""Recognises a model file by its content, and names what people often bring in its place."""

from __future__ import annotations

import re
from pathlib import Path

from mconv.errors import ModelError
from mconv.support import repair, text

FORMAT_NAMES = {"ir": "OpenVINO IR", "ncnn": "ncnn", "onnx": "ONNX"}

_SNIFFED_BYTES = 1 << 20
_PNNX_LAYER = re.compile(r"(?<!\S)pnnx\.Input\s+\S+\s+0\s+1\s")
_TO_ONNX = "export it to ONNX first, with"
# How a file begins, what it then is, and the way out.
_OTHER_FILES = [
    (rb"(\xef\xbb\xbf)?version https://git-lfs", "a Git LFS pointer, not the file itself", "run `git lfs pull`"),
    (
        rb"PK\x03\x04.{0,8192}(data|constants)\.pkl|PK\x03\x04.{0,200}models/model\.json|\x80[\x02-\x05].{0,12}\x8a\x0a\x6c\xfc",
        "a PyTorch file",
        f"{_TO_ONNX} torch.onnx.export",
    ),
    (rb"....TFL3", "a TFLite model", f"{_TO_ONNX} tf2onnx, or to IR with OpenVINO's ovc"),
    (rb"\x89HDF", "a Keras or other HDF5 file", f"{_TO_ONNX} tf2onnx"),
    (rb"GGUF[\x01-\x09]\0", "a GGUF file, which holds weights but no graph", "get the model as ONNX or IR"),
    (
        rb'....\0{4}\{"[\w./]{4}',
        "a safetensors file, which holds weights but no graph",
        f"{_TO_ONNX} the model's own code",
    ),
    (rb"PK\x03\x04|\x1f\x8b\x08[\0\x08]|7z\xbc\xaf|Rar!\x1a", "an archive", "unpack it first"),
    (rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype html|html))\b", "a web page, not the file itself", "download the raw file"),
]


def is_binary_param(data: bytes) -> bool:
    return data[:4] == repair.NCNN_MAGIC.to_bytes(4, "little")


def detect_format(path: Path) -> str:
    """One of the keys of FORMAT_NAMES."""
    data = text.read_bytes(path, _SNIFFED_BYTES)
    if is_binary_param(data):
        return "ncnn"
    # An ONNX file opens with its IR version, and then a field that is a string, a number or the graph.
    if len(data) > 4 and data[0] == 8 and 0 < data[1] < 64 and data[2] in b"\x12\x1a\x22\x28\x32\x3a\x42":
        return "onnx"
    content = text.decode(data)
    found = "ir" if repair.holds_net(content) else "ncnn" if repair.holds_param(content) else None
    if (
        found is None
        or data.startswith(b"PK\x03\x04")
        or re.match(r"\s*<(!doctype html|html)\b", content, re.IGNORECASE)
    ):
        raise mistaken(path) or _not_a_model(path, content)
    if found == "ncnn" and _PNNX_LAYER.search(content):
        raise ModelError(f"{path} is pnnx's own graph, which ncnn does not run", "name the .ncnn.param file beside it")
    return found


def mistaken(path: Path) -> ModelError | None:
    """The error for a file that is known to be something else than a graph or its weights."""
    data = text.read_bytes(path, 1 << 14)
    errors = (
        ModelError(f"{path} is {what}", way) for start, what, way in _OTHER_FILES if re.match(start, data, re.DOTALL)
    )
    return next(errors, None)


def _not_a_model(path: Path, content: str) -> ModelError:
    if not content.strip():
        return ModelError(f"{path} is empty", "download or copy it again")
    if re.search(r"<html\b", content[:2000], re.IGNORECASE):
        return ModelError(f"{path} is a web page, not the model", "download the raw file")
    if re.search(r"mconv-pipeline|\S\.(vdnn|xml|param|onnx)\s+\S", content) and "\0" not in content:
        return ModelError(f"{path} is no model, but may be a pipeline", "see `mconv pipeline --help`")
    if path.suffix.lower() in (".bin", ".data"):
        graphs = (path.with_suffix(suffix) for suffix in (".param", ".xml", ".onnx", ""))
        graph = next(filter(Path.is_file, graphs), "the .param or .xml file beside it")
        return ModelError(f"{path} holds no graph; it may hold weights", f"name {graph}")
    return ModelError(f"{path} is not an OpenVINO IR, ncnn or ONNX model", "name a .xml, .param or .onnx file")
