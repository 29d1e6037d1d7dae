"""Describes a model, and finds what stands in the way of each target without writing anything."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mconv import text
from mconv.api import formats
from mconv.api.formats import PathLike
from mconv.api.planning import own_ports
from mconv.converters.source import Source, port
from mconv.errors import ModelError, Obstacle
from mconv.ir.graph import Graph
from mconv.passes import optimize
from mconv.results import Inspection, LayerSummary
from mconv.selection import ShapeOption


def inspect(
    source: PathLike,
    *,
    input_shapes: ShapeOption = None,
    input_tensors: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    weights: PathLike | None = None,
) -> Inspection:
    """Works without the weights too, and lists the layers of a file that is cut off."""
    path, selection = Path(source), formats.select(input_shapes, input_tensors, output_tensors, weights)
    source_format, weights_path = text.detect_format(path), formats.weights_of(path, selection)
    has_weights, unfit = weights_path.is_file(), []
    try:
        model = formats.open_source(path, source_format, selection, weightless=not has_weights and weights is None)
    except ModelError as error:
        model, unfit = (
            formats.open_source(path, source_format, selection, weightless=True),
            [Obstacle(weights_path.name, error.message)],
        )
    (inputs, outputs), obstacles = model.stated_ports(), {}
    for target in (name for name in ("onnx", "ir", "ncnn") if name != source_format):
        graph, found = _try_target(model, target)
        obstacles[target] = unfit + found
        if graph and target != "ncnn":
            inputs = own_ports(graph, source_format)[0]
            results = graph.outputs[: len(graph.outputs) - graph.states]
            outputs = [port(out.name, out.value.shape[source_format == "ncnn" :], out.value.dtype) for out in results]
    layers = [LayerSummary(origin.number, origin.name, origin.kind) for origin in model.origins()]
    stored = [file for file in model.files()[source_format != "onnx" :] if file.is_file()]
    size = sum(file.stat().st_size for file in stored) if stored else None
    return Inspection(source_format, inputs, outputs, layers, model.weight_count(), size, obstacles, model.notes)


def _try_target(model: Source, target: str) -> tuple[Graph | None, list[Obstacle]]:
    if (screened := model.screen(target)) is not None:
        return None, screened
    try:
        graph = model.read(target)
    except ModelError as error:
        return None, list(error.obstacles) or [Obstacle(model.path.name, error.message)]
    optimize(graph)
    return graph, formats.prepare_target(graph, target).obstacles.found
