"""The code that runs an inspected model in its own runtime."""

from __future__ import annotations

from pkgutil import resolve_name

from mconv.converters import snippets
from mconv.converters.format_detection import is_binary_graph
from mconv.converters.reader import Reader
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError
from mconv.results import Inspection, Port


def snippet_for(model: Reader, inspection: Inspection, language: str) -> str:
    model_format = FORMATS[model.format]
    first_axis = 0 if model_format.has_batch_axis else 1
    inputs = []
    for port in inspection.inputs:
        shape = inspection.flops_shapes[port.name][first_axis:] if inspection.flops_shapes else port.shape
        if shape is None or any(isinstance(size, str) for size in shape):
            raise ModelError(f'mconv finds no size for the input "{port.name}"', "state one with --input-shape")
        inputs.append(Port(port.name, shape, port.dtype))
    outputs = [port.name for port in inspection.outputs]
    described = snippets.Model(model.path, model.weights, inputs, outputs, is_binary_graph(model.path, model_format))
    lines = resolve_name(model_format.snippets)[language](described)
    return "\n".join(lines) + "\n"
