"""Tells the checker which ports of a file carry state from step to step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mconv.analysis.size_search import SizeFinder
from mconv.analysis.state import output_names_for
from mconv.checker.plan.formulas import formula
from mconv.checker.specs import CarriedState, Formula, ModelFile
from mconv.converters.registry import FORMATS
from mconv.ir import dims
from mconv.ir.graph import Graph, State
from mconv.results.conversions import Port


def with_carried_state(model: ModelFile, graph: Graph, states: Sequence[State]) -> ModelFile:
    """Takes the inputs of `states` out of a model whose ports are those of `graph`, as far as it has them."""
    inputs = [value for value in graph.inputs if value.name not in graph.noise]
    ports = dict(zip(inputs, model.inputs))
    names = {id(output): name for output, name in zip(graph.outputs, model.outputs)}
    carried = {graph.input_of(state): state for state in states}
    fed = [value for value in ports if value not in carried]
    state = [
        CarriedState(
            ports[value],
            names[id(graph.output_of(each))],
            _initial_shape(graph, each, [value.shape for value in fed]),
            graph.output_of(each).is_opaque,
        )
        for value, each in carried.items()
        if value in ports
    ]
    return replace(model, inputs=[ports[value] for value in fed], state=state)


def _initial_shape(graph: Graph, state: State, fed: Sequence[dims.Shape]) -> tuple[Formula, ...]:
    shape = graph.initial_shape(state)
    unknown = dims.symbols_in(shape) - {dims.name_of(size) for each in fed for size in each}
    sizes = dict.fromkeys(unknown, 1)
    for trial in SizeFinder(graph).trials(1) if unknown else ():
        sizes = {name: trial[name] for name in unknown}
    return tuple(formula(dims.substitute(size, sizes), fed) for size in shape)


def decoder_state_by_names(
    model: ModelFile, inputs: Sequence[Port], outputs: Sequence[Port], batch: Formula, caches: Mapping[str, str]
) -> list[CarriedState]:
    """The state of a decoder of any origin. Its graph is not read, as that may be at fault.

    `caches` has the outputs of the inputs that ncnn's attention layers keep.
    """
    names, is_ncnn = {port.name for port in outputs}, not FORMATS[model.format].has_empty_tensors
    state = []
    for port in inputs:
        candidates = [*output_names_for(port.name), caches.get(port.name, "")]  # a caller goes by the names
        shape: list[Formula] = [int(is_ncnn) if isinstance(size, str) else size for size in port.shape or ("?",)]
        if port.name in caches:
            shape = [0]
        elif len(shape) > 1 and not shape[0]:
            shape[0] = batch
        state += [CarriedState(port, name, tuple(shape), is_ncnn) for name in candidates if name in names][:1]
    return state
