"""Describes a model, and finds what stands in the way of each target without writing anything."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from mconv.api import formats
from mconv.api.formats import PathLike
from mconv.converters import file_names, snippets
from mconv.converters.dispatch import open_reader, prepare_writer
from mconv.converters.format_detection import detect_format
from mconv.converters.profile import Profile
from mconv.converters.reader import Reader, own_ports, port
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError, Obstacle, UsageError
from mconv.ir import dims
from mconv.ir.graph import Graph
from mconv.ir.sizing import SizeFinder, multiplications
from mconv.passes import optimize
from mconv.results import Inspection, LayerSummary, Port
from mconv.support import recognition, text
from mconv.support.selection import ShapeOption


def inspect(
    source: PathLike,
    *,
    input_shapes: ShapeOption = None,
    input_tensors: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    weights: PathLike | None = None,
    snippet: str | None = None,
) -> Inspection:
    """Works without the weights too, and lists the layers of a file that is cut off."""
    if snippet not in (None, *snippets.LANGUAGES):
        raise UsageError(f'there is no snippet in "{snippet}"', f"choose one of {', '.join(snippets.LANGUAGES)}")
    path, selection = Path(source), formats.select(input_shapes, input_tensors, output_tensors, weights)
    source_format, weights_path = detect_format(path).key, file_names.weights_of(path, selection)
    unfit = []
    try:
        model = open_reader(path, FORMATS[source_format], selection, not weights_path.is_file() and weights is None)
    except ModelError as error:
        model, unfit = (
            open_reader(path, FORMATS[source_format], selection, True),
            [Obstacle(weights_path.name, error.message)],
        )
    stored = [file for file in model.files()[source_format != "onnx" :] if file.is_file()]
    size = sum(file.stat().st_size for file in stored) if stored else None
    result = Inspection(source_format, *model.stated_ports(), [], model.weight_count(), size, {}, model.notes)
    for target in (name for name in ("onnx", "ir", "ncnn") if name != source_format):
        graph, found = _try_target(model, target)
        result.obstacles[target] = unfit + found
        if not result.layers:  # the first target is never ncnn, which would fix the batch
            result = replace(_with_sizes(result, graph) if graph else result, layers=_layers(model))
    return replace(result, snippet=_snippet(model, result, snippet)) if snippet else result


def _try_target(model: Reader, target: str) -> tuple[Graph | None, list[Obstacle]]:
    if (screened := model.screen(target)) is not None:
        return None, screened
    try:
        graph = model.read(target)
    except ModelError as error:
        return None, list(error.obstacles) or [Obstacle(model.path.name, error.message)]
    optimize(graph)
    return graph, prepare_writer(graph, Profile(target)).obstacles.found


def _with_sizes(result: Inspection, graph: Graph) -> Inspection:
    first, results = int(result.format == "ncnn"), graph.outputs[: len(graph.outputs) - graph.states]
    outputs = [port(output.name, output.value.shape[first:], output.value.dtype) for output in results]
    result = replace(result, inputs=own_ports(graph, result.format)[0], outputs=outputs)
    for sizes in SizeFinder(graph).trials(1):
        shapes = {value.name: dims.evaluate(value.shape, sizes) for value in graph.inputs}
        count = dims.substitute(multiplications(graph), sizes)
        result = replace(result, flops=2 * count if isinstance(count, int) else None, flops_shapes=shapes)
    return result


def _layers(model: Reader) -> list[LayerSummary]:
    return [
        LayerSummary(origin.number, origin.name, origin.kind, ports)
        for origin, ports in zip(model.origins(), model.layer_outputs())
    ]


def _snippet(model: Reader, result: Inspection, language: str) -> str:
    inputs = []
    for given in result.inputs:
        shape = result.flops_shapes[given.name][model.format == "ncnn" :] if result.flops_shapes else given.shape
        if shape is None or any(isinstance(size, str) for size in shape):
            raise ModelError(f'mconv finds no size for the input "{given.name}"', "state one with --input-shape")
        inputs.append(Port(given.name, shape, given.dtype))
    is_binary = recognition.is_binary_param(text.read_bytes(model.path, 4))
    described = snippets.Model(model.path, model.weights, inputs, [output.name for output in result.outputs], is_binary)
    return "\n".join([*resolve_name(FORMATS[model.format].snippets)[language](described), ""])
