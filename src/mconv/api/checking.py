"""Compares two model files of any origin: pairs up their tensors, and hands them to the checker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mconv import files, text
from mconv.api import formats
from mconv.api.formats import PathLike, Progress
from mconv.api.planning import make_plan, own_ports
from mconv.checker import ModelFile, RunFailed, describe, run_check
from mconv.converters.source import input_shape
from mconv.errors import ModelError, UsageError
from mconv.ir.graph import Graph, Output, Value
from mconv.results import Check, Port
from mconv.selection import Selection, ShapeOption, StatedShape

TOLERANCES = ("fp32", "fp16", "int8")


def check(
    first: PathLike,
    second: PathLike,
    *,
    input_shapes: ShapeOption = None,
    input_tensors: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    weights: PathLike | None = None,
    tolerance: str = "fp32",
    progress: Progress = formats.quietly,
) -> Check:
    """Whether two models compute the same. `first` is the reference, and the other options are about it.

    Tensors are paired by name where both files use the same names, and by position otherwise.
    """
    if tolerance not in TOLERANCES:
        raise UsageError(f'"{tolerance}" is no tolerance', f"choose one of {', '.join(TOLERANCES)}")
    selection = formats.select(input_shapes, input_tensors, output_tensors, weights)
    paths = Path(first), Path(second)
    source = ModelFile(text.detect_format(paths[0]), paths[0], formats.weights_of(paths[0], selection))
    target = ModelFile(text.detect_format(paths[1]), paths[1], files.weights_beside(paths[1]))
    progress("loading the models")
    ports = []
    for model in (source, target):
        if model.format == "ncnn":  # its runtime would take the weights of another model in silence
            formats.open_source(model.path, "ncnn", Selection(weights=model.weights))
        try:
            ports.append(describe(model))
        except RunFailed as failure:
            return Check("different" if model is target and failure.is_models_fault else "undecided", str(failure))
    graph, source = _study(source, selection, ports[0], ports[1])
    if target.format == "ncnn":
        ports[1] = _ncnn_ports(target, graph, ports[1])
    inputs = _paired([value.name for value in graph.inputs], ports[1][0])
    outputs = _paired([output.name for output in graph.outputs], ports[1][1])
    states = graph.states if len(inputs) == len(graph.inputs) else 0
    for what, own, other in (("inputs", source.inputs, inputs), ("outputs", source.outputs, outputs)):
        if len(own) != len(other) - states:
            return Check("different", f"{paths[0].name} has {len(own)} {what}, and {paths[1].name} has {len(other)}")
    target = replace(target, inputs=inputs, outputs=[port.name for port in outputs], states=states)
    return run_check(make_plan(graph, source, target, tolerance), progress)


def _paired(names: Sequence[str], ports: Sequence[Port]) -> list[Port]:
    by_name = {port.name: port for port in ports}
    return [by_name[name] for name in names] if names and by_name.keys() >= set(names) else list(ports)


def _study(
    model: ModelFile, selection: Selection, own: tuple[list[Port], list[Port]], other: tuple[list[Port], list[Port]]
) -> tuple[Graph, ModelFile]:
    """A graph tells which sizes fit and what the outputs mean. Without one, the runtime's word must do."""
    model = replace(model, is_cut=bool(selection.inputs or selection.outputs), may_resize=bool(selection.shapes))
    is_other_ncnn = any(port.shape is None for port in other[0])
    if model.format == "ncnn":
        selection = _completed(selection, model, own[0], other)
        model = replace(model, is_cut=True)
    try:
        graph = formats.open_source(model.path, model.format, selection).read(
            "ncnn" if is_other_ncnn and model.format != "ncnn" else ""
        )
    except ModelError:
        if model.is_cut:
            raise
    else:
        inputs, outputs = own_ports(graph, model.format)
        return graph, replace(model, inputs=inputs, outputs=outputs)
    graph = _interface_graph(own[0], selection, is_other_ncnn)
    graph.outputs = [
        Output(name, graph.inputs[0] if graph.inputs else Value((), "float32"))
        for name in (port.name for port in own[1])
    ]
    return graph, replace(model, inputs=own[0], outputs=[output.name for output in graph.outputs])


def _completed(
    selection: Selection, model: ModelFile, inputs: list[Port], other: tuple[list[Port], list[Port]]
) -> Selection:
    """An ncnn file states neither shapes nor outputs, so they come from the other file."""
    from mconv.converters.ncnn.param import read_net

    blobs = {blob for layer in read_net(model.path).layers for blob in layer.outputs}
    names = [port.name for port in other[1]]
    outputs = selection.outputs or (names if blobs.issuperset(names) else ())
    if selection.shapes or selection.inputs:
        return replace(selection, outputs=outputs)
    pairs = zip(inputs, _paired([port.name for port in inputs], other[0]))
    shapes = {own.name: _with_batch(port.shape) for own, port in pairs if port.shape}
    return replace(selection, shapes=shapes, outputs=outputs)


def _with_batch(shape: StatedShape) -> StatedShape:
    return (1, *shape[1:]) if len(shape) > 1 and (shape[0] == 1 or isinstance(shape[0], str)) else (1, *shape)


def _interface_graph(inputs: list[Port], selection: Selection, one_sample: bool) -> Graph:
    stated, graph = selection.shapes_of([port.name for port in inputs]), Graph()
    for index, port in enumerate(inputs):
        shape = stated.get(port.name, port.shape)
        if shape is None:
            raise UsageError(f'no file states the shape of "{port.name}"', "give it with --input-shape")
        shape = (1, *shape[1:]) if one_sample and len(shape) > 1 and isinstance(shape[0], str) else shape
        graph.inputs.append(
            Value(input_shape(shape, [f"d{index}_{axis}" for axis in range(len(shape))], {}), port.dtype, port.name)
        )
    return graph


def _ncnn_ports(
    model: ModelFile, reference: Graph, described: tuple[list[Port], list[Port]]
) -> tuple[list[Port], list[Port]]:
    """ncnn's runtime tells neither the rank nor the type of an input, and calls unused branches outputs."""
    inputs, outputs = formats.open_source(model.path, "ncnn", Selection(weights=model.weights)).stated_ports()
    if {port.name for port in described[1]} >= {output.name for output in reference.outputs}:
        outputs = described[1]
    inputs = _paired([value.name for value in reference.inputs], inputs)
    ranks = [value.rank - (value.rank > 1 and value.shape[0] == 1) for value in reference.inputs] + [1] * len(inputs)
    return [replace(port, shape=port.shape or ("?",) * max(rank, 1)) for port, rank in zip(inputs, ranks)], outputs
