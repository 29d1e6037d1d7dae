"""Recognises by their first bytes the files that people often bring in the place of a text graph or its weights."""

from __future__ import annotations

import re
import shlex
from contextlib import suppress
from pathlib import Path

from mconv.errors import ModelError
from mconv.files import repair
from mconv.support import text
from mconv.support.wording import quoted

# Of models in formats that mconv does not read.
FOREIGN_SUFFIXES = (
    ".vdnn", ".task", ".dlc", ".mnn", ".rknn", ".mlmodel", ".pth", ".pb", ".h5", ".keras", ".caffemodel",
    ".safetensors", ".gguf", ".ort",
)  # fmt: skip
_TO_ONNX = "export it to ONNX first, with"
_ZIP = rb"\0{0,3}PK\x03\x04"  # MediaPipe aligns the models in its bundles with zeros
_CHECKPOINT = "a PyTorch checkpoint or state dict, which holds weights but no graph"
_OLD_CHECKPOINT = rb"\x80[\x02-\x05].{0,12}\x8a\x0a\x6c\xfc"
_EXPORT = (
    "load it into the model's own class, and export that with "
    "`program = torch.export.export(model.eval(), (example_input,))` and `torch.export.save(program, 'model.pt2')`"
)
# How a file begins, what it then is, and the way out.
_OTHER_FILES = [
    (rb"(\xef\xbb\xbf)?version https://git-lfs", "a Git LFS pointer, not the file itself", "run `git lfs pull`"),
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


def archive_entries(path: Path) -> list[str]:
    """The names in a zip archive. Any other file has none."""
    if not re.match(_ZIP, text.read_bytes(path, 8)):
        return []
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        if path.suffix.lower() not in (".pt", ".pt2", ".pth", ".task"):
            return []
        raise ModelError(f"{path} is cut off or damaged", "get the file again, in binary mode") from None


def is_checkpoint(path: Path) -> bool:
    """Whether PyTorch has pickled objects into it, and no TorchScript. A file that cannot be read is none."""
    with suppress(ModelError):
        names = {name.partition("/")[2] for name in archive_entries(path)}
        is_old = re.match(_OLD_CHECKPOINT, text.read_bytes(path, 32), re.DOTALL)
        return bool(is_old or ("data.pkl" in names and "constants.pkl" not in names))
    return False


def mistaken(path: Path) -> ModelError | None:
    """The error for a file that is known to be something else than a graph or its weights."""
    entries = archive_entries(path)
    if models := [name for name in entries if name.endswith((".tflite", ".task"))]:
        command = shlex.join(["python", "-m", "zipfile", "-e", str(path), str(path.with_suffix(""))])
        message = f"{path} is a MediaPipe bundle or other archive of the models {quoted(models)}"
        return ModelError(message, f"unpack it with `{command}`, and convert each model")
    if is_checkpoint(path):
        return ModelError(f"{path} is {_CHECKPOINT}", _EXPORT)
    data = text.read_bytes(path, 1 << 14)
    errors = (
        ModelError(f"{path} is {what}", way) for start, what, way in _OTHER_FILES if re.match(start, data, re.DOTALL)
    )
    return next(errors, None)
