"""The metadata of Ultralytics' exports. ONNX holds its lists and tables as Python's literals, and YAML as its own."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

_NOT_TEXT = ("stride", "batch", "channels", "imgsz", "names", "args", "kpt_shape", "kpt_names", "end2end")


def is_export(metadata: Mapping[Any, Any]) -> bool:
    return metadata.keys() >= {"task", "imgsz", "names"}


def as_data(metadata: Mapping[str, str]) -> dict[str, Any]:
    """With numbers, lists and tables in the place of their text. Other metadata stays as it is."""
    data: dict[str, Any] = dict(metadata)
    for key in metadata.keys() & _NOT_TEXT if is_export(metadata) else ():
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            data[key] = ast.literal_eval(metadata[key])
    return data


def input_shape(metadata: Mapping[str, str]) -> tuple[int, ...] | None:
    """Of one image. Ultralytics' own ncnn models take no other, although their files do not say so."""
    data = as_data(metadata)
    if not is_export(data) or not isinstance(data["imgsz"], list | tuple):
        return None
    shape = (1, data.get("channels", 3), *data["imgsz"])
    return shape if len(shape) == 4 and all(type(size) is int and size > 0 for size in shape) else None


def for_input(metadata: Mapping[str, str], shape: Sequence[object]) -> dict[str, str]:
    """Ultralytics scales each image to `imgsz`, so that must follow a size which the conversion has fixed."""
    if not is_export(metadata) or len(shape) != 4 or not all(isinstance(size, int) for size in shape):
        return dict(metadata)
    changed = {**metadata, "imgsz": str(list(shape[2:])), "batch": str(shape[0])}
    if isinstance(arguments := as_data(metadata).get("args"), dict) and arguments.get("dynamic"):
        changed["args"] = str(arguments | {"dynamic": False})
    return changed
