"""The steps between reading a model and choosing its precision."""

from __future__ import annotations

from mconv.converters import ultralytics
from mconv.converters.folding_limits import require_foldable
from mconv.converters.reader import Reader
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError
from mconv.ir.graph import Graph
from mconv.options.input_ranges import ranges_of
from mconv.options.ports import change_ports
from mconv.options.preprocessing import preprocessing_of
from mconv.passes import pass_lists
from mconv.passes.driver import run_passes
from mconv.support.selection import require_name
from mconv.workflows.conversion.options import ConversionOptions


def optimize(graph: Graph, model: Reader, options: ConversionOptions) -> Graph:
    is_float64 = FORMATS[model.format].has_float64 and any(value.dtype == "float64" for value in graph.inputs)
    if is_float64 and options.profile.precision == "keep":
        message = f"{model.path.name} computes in float64, and mconv computes in float32"
        raise ModelError(message, "accept that with --precision fp32")
    require_foldable(graph, model.files())
    for name in sorted(options.profile.float_layers):
        require_name(name, {origin.name for origin in model.origins()}, "layer")
    if graph.inputs and not options.selection.inputs:
        graph.description.metadata = ultralytics.for_input(graph.description.metadata, graph.inputs[0].shape)
    run_passes(graph, pass_lists.preprocessing(preprocessing_of(options.checking, graph.inputs)))
    graph.input_ranges = ranges_of(options.checking, graph)
    run_passes(graph, pass_lists.OPTIMIZE)
    return graph


def adapt_ports(graph: Graph, options: ConversionOptions) -> None:
    """Comes after the plan of the check, which speaks of the source's ports."""
    if change_ports(graph, options.checking):
        run_passes(graph, pass_lists.OPTIMIZE)
