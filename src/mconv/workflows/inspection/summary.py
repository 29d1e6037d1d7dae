"""Lists a model's ports, layers and costs, and finds what stands in the way of each target."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from mconv.analysis.size_search import SizeFinder
from mconv.analysis.sizing import multiplications
from mconv.converters import file_names
from mconv.converters.dispatch import open_reader, prepare_writer, read_graph
from mconv.converters.format_detection import detect_format
from mconv.converters.profile import Profile
from mconv.converters.reader import Reader, own_ports, port, with_quantization
from mconv.converters.registry import FORMATS, TARGETS, Format, Target
from mconv.errors import ModelError
from mconv.ir import dims
from mconv.ir.graph import Graph
from mconv.options.checking import CheckOptions
from mconv.passes import pass_lists
from mconv.passes.driver import run_passes
from mconv.results.conversions import Obstacle
from mconv.results.inspections import Inspection, LayerSummary
from mconv.support.selection import Selection
from mconv.workflows.inspection.snippet import snippet_for


def inspect_model(path: Path, selection: Selection, language: str | None, preprocessing: CheckOptions) -> Inspection:
    """With a `language`, the result has a snippet, which does the `preprocessing`."""
    source_format = detect_format(path)
    model, weights_obstacles = _open(path, source_format, selection)
    size = _weight_bytes(model, source_format)
    result = Inspection(source_format.key, *model.stated_ports(), [], model.weight_count(), size, {}, model.notes)
    shown = None
    for target in _targets(source_format):
        graph, obstacles = _try_target(model, target.key)
        result.obstacles[target.key] = weights_obstacles + obstacles
        if not result.layers:
            if graph:
                result, shown = _with_sizes(result, graph), graph
            result = replace(result, layers=_layers(model))
    if language:
        result = replace(result, snippet=snippet_for(model, shown, result, language, preprocessing))
    return result


def _open(path: Path, source_format: Format, selection: Selection) -> tuple[Reader, list[Obstacle]]:
    """A reader, which goes without weights that are missing or do not fit, and what is wrong with the latter."""
    weights = file_names.weights_of(path, selection)
    is_weightless = selection.weights is None and not weights.is_file()
    try:
        return open_reader(path, source_format, selection, is_weightless), []
    except ModelError as error:
        return open_reader(path, source_format, selection, weightless=True), [Obstacle(weights.name, error.message)]


def _weight_bytes(model: Reader, source_format: Format) -> int | None:
    paths = [model.weights] if source_format.weights_suffix else model.files()
    sizes = [path.stat().st_size for path in paths if path.is_file()]
    return sum(sizes) if sizes else None


def _targets(source_format: Format) -> list[Target]:
    """The other formats. The sizes shown are those for the first, so one that would fix the batch comes last."""
    others = [each for each in reversed(TARGETS.values()) if each is not source_format]
    return sorted(others, key=lambda each: not each.has_batch_axis)


def _try_target(model: Reader, target: str) -> tuple[Graph | None, list[Obstacle]]:
    if (screened := model.screen(TARGETS[target].form)) is not None:
        return None, screened
    profile = Profile(target, source_format=model.format)
    try:
        graph = read_graph(model, profile)
    except ModelError as error:
        return None, list(error.obstacles) or [Obstacle(model.path.name, error.message)]
    run_passes(graph, pass_lists.OPTIMIZE)
    return graph, prepare_writer(graph, profile).obstacles.found


def _with_sizes(result: Inspection, graph: Graph) -> Inspection:
    first_axis = 0 if FORMATS[result.format].has_batch_axis else 1
    visible = graph.outputs[: len(graph.outputs) - graph.hidden_states]
    outputs = [port(output.name, output.value.shape[first_axis:], output.value.dtype) for output in visible]
    inputs = with_quantization(own_ports(graph, result.format)[0], graph.inputs, graph)
    result = replace(result, inputs=inputs, outputs=with_quantization(outputs, visible, graph))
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
