"""The descriptor of a pipeline, as tokens and as JSON."""

from __future__ import annotations

from pathlib import Path

from mconv.converters import overwriting
from mconv.converters.pipeline import descriptor, json_form, pasted_text
from mconv.converters.pipeline.tokens import TensorLookup
from mconv.files.fences import split_at_fences, unfenced
from mconv.ir.pipeline import Pipeline
from mconv.support import text

_SNIFFED_BYTES = 1 << 16


def is_json(content: str) -> bool:
    return json_form.OPENING.search(content) is not None


def is_pipeline(path: Path) -> bool:
    """Whether a file that is no model is a pipeline, in either form."""
    content = text.decode(text.read_bytes(path, _SNIFFED_BYTES))
    return (
        json_form.FORMAT in content
        if is_json(content)
        else any(map(pasted_text.holds_descriptor, split_at_fences(content)))
    )


def read_pipeline(path: Path, tensors_of: TensorLookup = lambda model: ()) -> Pipeline:
    content, notes = unfenced(
        path, text.read_text(path), lambda part: is_json(part) or pasted_text.holds_descriptor(part)
    )
    pipeline = json_form.parse(path, content) if is_json(content) else descriptor.parse(path, content, tensors_of)
    pipeline.notes[:0] = notes
    return pipeline


def write_pipeline(pipeline: Pipeline, path: Path, as_json: bool) -> None:
    content = json_form.format_pipeline(pipeline) if as_json else descriptor.format_pipeline(pipeline)
    overwriting.write_file(path, text.encode(content))
