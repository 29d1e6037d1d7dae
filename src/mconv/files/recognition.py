"""Recognises by their first bytes the files that people often bring in the place of a text graph or its weights."""

from __future__ import annotations

import re
from pathlib import Path

from mconv.errors import ModelError
from mconv.files import repair
from mconv.support import text

# Of models in formats that mconv does not read.
FOREIGN_SUFFIXES = (
    ".vdnn", ".tflite", ".dlc", ".mnn", ".rknn", ".mlmodel", ".pt", ".pth", ".pb", ".h5", ".keras", ".caffemodel",
    ".pdmodel", ".safetensors", ".gguf", ".ort",
)  # fmt: skip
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


def mistaken(path: Path) -> ModelError | None:
    """The error for a file that is known to be something else than a graph or its weights."""
    data = text.read_bytes(path, 1 << 14)
    errors = (
        ModelError(f"{path} is {what}", way) for start, what, way in _OTHER_FILES if re.match(start, data, re.DOTALL)
    )
    return next(errors, None)
