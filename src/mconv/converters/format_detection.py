"""Tells the format of a model file from its content."""

from __future__ import annotations

import re
from pathlib import Path
from pkgutil import resolve_name

from mconv.converters.registry import BY_SHARED_SUFFIX, BY_SUFFIX, FORMATS, NCNN, Format
from mconv.errors import ModelError
from mconv.files.recognition import archive_entries, mistaken
from mconv.support import text
from mconv.support.wording import alternatives

_SNIFFED_BYTES = 1 << 20
_MAGIC_BYTES = 16
_PNNX_LAYER = re.compile(r"(?<!\S)pnnx\.Input\s+\S+\s+0\s+1\s")
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html)\b", re.IGNORECASE)
_STAGE_SUFFIXES = "|".join(map(re.escape, [".vdnn", *BY_SUFFIX]))
_PIPELINE = re.compile(rf"mconv-pipeline|\S({_STAGE_SUFFIXES})\s+\S")


def detect_format(path: Path) -> Format:
    data = text.read_bytes(path, _SNIFFED_BYTES)
    for each in FORMATS.values():
        if _has_magic(data, each):
            return each
    entries = archive_entries(path)
    for each in FORMATS.values():
        if each.archive_entry and any(re.fullmatch(each.archive_entry, name) for name in entries):
            return each
    content = text.decode(data)
    found = _text_format(content)
    if found is None or data.startswith(b"PK\x03\x04") or _WEB_PAGE.match(content):
        raise mistaken(path) or _not_a_model(path, content)
    if found is NCNN and _PNNX_LAYER.search(content):
        raise ModelError(f"{path} is pnnx's own graph, which ncnn does not run", "name the .ncnn.param file beside it")
    return found


def is_binary_graph(path: Path, model_format: Format) -> bool:
    return _has_magic(text.read_bytes(path, _MAGIC_BYTES), model_format)


def _has_magic(data: bytes, model_format: Format) -> bool:
    return model_format.magic is not None and re.match(model_format.magic, data, re.DOTALL) is not None


def _text_format(content: str) -> Format | None:
    for each in FORMATS.values():
        if each.is_in_text and resolve_name(each.is_in_text)(content):
            return each
    return None


def _not_a_model(path: Path, content: str) -> ModelError:
    if not content.strip():
        return ModelError(f"{path} is empty", "download or copy it again")
    if re.search(r"<html\b", content[:2000], re.IGNORECASE):
        return ModelError(f"{path} is a web page, not the model", "download the raw file")
    if "\0" not in content and _PIPELINE.search(content):
        return ModelError(f"{path} is no model, but may be a pipeline", "see `mconv pipeline --help`")
    if path.suffix.lower() in (".bin", ".data", ".pdiparams"):
        graphs = (path.with_suffix(suffix) for suffix in (*BY_SUFFIX, *BY_SHARED_SUFFIX, ""))
        suffixes = alternatives(sorted(each.suffix for each in FORMATS.values() if each.weights_suffix))
        graph = next(filter(Path.is_file, graphs), f"the {suffixes} file beside it")
        return ModelError(f"{path} holds no graph; it may hold weights", f"name {graph}")
    names = alternatives(each.name for each in FORMATS.values())
    return ModelError(f"{path} is not an {names} model", f"name a {alternatives(BY_SUFFIX)} file")
