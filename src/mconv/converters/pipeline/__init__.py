"""The descriptor of a pipeline, as tokens and as JSON."""

from __future__ import annotations

from pathlib import Path

from mconv.converters import overwriting
from mconv.converters.pipeline import descriptor, json_form
from mconv.ir.pipeline import Pipeline
from mconv.support import text

_SNIFFED_BYTES = 1 << 16


def is_json(content: str) -> bool:
    return json_form.OPENING.search(content) is not None


def is_pipeline(path: Path) -> bool:
    """Whether a file that is no model is a pipeline, in either form."""
    content = text.decode(text.read_bytes(path, _SNIFFED_BYTES))
    return json_form.FORMAT in content if is_json(content) else descriptor.first_line(content.split("\n")) is not None


def read_pipeline(path: Path, tensors_of: descriptor.TensorLookup = lambda model: ()) -> Pipeline:
    content = text.read_text(path)
    return json_form.parse(path, content) if is_json(content) else descriptor.parse(path, content, tensors_of)


def write_pipeline(pipeline: Pipeline, path: Path, as_json: bool) -> None:
    content = json_form.format_pipeline(pipeline) if as_json else descriptor.format_pipeline(pipeline)
    overwriting.write_file(path, text.encode(content))
