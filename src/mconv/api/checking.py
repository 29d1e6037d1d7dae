"""Compares two model files of any origin: pairs up their tensors, and hands them to the checker."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias, Unpack

from mconv import detection, files
from mconv.api import formats, options
from mconv.api.formats import PathLike, Progress
from mconv.api.judging import judge, report
from mconv.api.options import CheckOptions
from mconv.api.planning import make_plan, with_limits, with_target
from mconv.checker import ModelFile, Outcome, Plan, RunFailed
from mconv.checker.inputs import for_target
from mconv.checker.plan import TIME_LIMIT_S
from mconv.checker.process import started
from mconv.checker.reference import is_reference, load_reference
from mconv.converters.source import input_shape, own_ports
from mconv.errors import ModelError, UsageError
from mconv.ir.graph import Graph, Output, Value
from mconv.results import Check, Port
from mconv.selection import Selection, ShapeOption, StatedShape

Ports: TypeAlias = tuple[list[Port], list[Port]]


class _Decided(Exception):
    """The verdict is clear before any input is fed."""


def check(
    first: PathLike,
    second: PathLike | None = None,
    *,
    input_shapes: ShapeOption = None,
    input_tensors: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    weights: PathLike | None = None,
    progress: Progress = formats.quietly,
    **checking: Unpack[CheckOptions],
) -> Check:
    """Whether two models compute the same. `first` is a model or a saved reference, and the options are about it.

    Tensors are paired by name where both files use the same names, and by position otherwise.
    `second` may be left out to save a reference only.
    """
    options.validate(checking)
    if second is None and not checking.get("save_reference"):
        raise UsageError("there is nothing to compare with", "name a second model, or give --save-reference FILE.npz")
    selection = formats.select(input_shapes, input_tensors, output_tensors, weights)
    paths = [Path(path) for path in (first, second) if path is not None]
    title = " against ".join(path.name for path in paths)
    options.protect(checking, [*paths, *map(files.weights_beside, paths), formats.weights_of(paths[0], selection)])
    with options.refusals_in_junit(checking, title):
        target = _model_file(paths[1], Selection()) if len(paths) > 1 else None
        progress("loading the models")
        try:
            plan = (_stored_plan if is_reference(paths[0]) else _live_plan)(paths[0], target, selection, checking)
        except _Decided as decided:
            return report(Outcome(Check(*decided.args)), checking, title)
        return judge(plan, checking, progress, title)


def _model_file(path: Path, selection: Selection) -> ModelFile:
    model = ModelFile(detection.detect_format(path), path, formats.weights_of(path, selection))
    if model.format == "onnx":  # its runtime might follow the file to data outside its folder
        from mconv.converters.onnx.loading import data_files, load_model

        data_files(load_model(path), path)
    else:  # these would take the weights of another model in silence
        formats.open_source(path, model.format, Selection(weights=model.weights))
    return model


def _describe(source: ModelFile | None, target: ModelFile | None, checking: CheckOptions) -> list[Ports]:
    """Inputs and outputs of each, as its runtime sees them."""
    limit = checking.get("timeout") or TIME_LIMIT_S
    described: list[Ports] = []
    with ExitStack() as stack:
        jobs = [model and stack.enter_context(started(model, limit, "ports")) for model in (source, target)]
        for job in jobs:
            try:
                described.append(job() if job else ([], []))
            except RunFailed as failure:
                is_wrong = job is jobs[1] and failure.is_models_fault
                raise _Decided("different" if is_wrong else "undecided", str(failure)) from None
    return described


def _live_plan(path: Path, target: ModelFile | None, selection: Selection, checking: CheckOptions) -> Plan:
    source = _model_file(path, selection)
    own, other = _describe(source, target, checking)
    graph, source = _study(source, selection, own, other)
    plan = make_plan(graph, source, "fp32", checking)
    return with_target(plan, graph, _matched(target, other, graph, source)) if target else plan


def _stored_plan(path: Path, target: ModelFile | None, selection: Selection, checking: CheckOptions) -> Plan:
    if any(vars(selection).values()) or any(
        checking.get(key) for key in ("inputs", "seed", "samples", "save_reference")
    ):
        raise UsageError(f"{path} fixes the inputs and outputs", "give such options when you save the reference")
    assert target
    plan = with_limits(load_reference(path), checking)
    inputs = [Value(spec.shape, spec.dtype, spec.name) for spec in (*plan.trials[0], *plan.initial_states)]
    names = [*plan.source.outputs, *(f"{spec.name}.next" for spec in plan.initial_states)]
    graph = Graph(inputs, [Output(name, Value((), "float32")) for name in names], states=len(plan.initial_states))
    plan = replace(plan, preprocessing=options.preprocessing(checking, inputs))
    for stored in plan.stored:
        stored.sequences = [[for_target(plan, case) for case in sequence] for sequence in stored.sequences]
    return replace(plan, target=_matched(target, _describe(None, target, checking)[1], graph, plan.source))


def _matched(target: ModelFile, described: Ports, graph: Graph, source: ModelFile) -> ModelFile:
    """The target, with its tensors in the order of the source's."""
    if target.format == "ncnn":
        described = _ncnn_ports(target, graph, described)
    inputs = _paired([value.name for value in graph.inputs], described[0])
    outputs = _paired([output.name for output in graph.outputs], described[1])
    inputs = described[0] if len(described[0]) > len(inputs) else inputs
    states = graph.states if len(inputs) == len(graph.inputs) else 0
    for what, own, other in (("inputs", source.inputs, inputs), ("outputs", source.outputs, outputs)):
        if len(own) != len(other) - states:
            raise _Decided(
                "different", f"{source.path.name} has {len(own)} {what}, and {target.path.name} has {len(other)}"
            )
    return replace(target, inputs=inputs, outputs=[port.name for port in outputs], states=states)


def _paired(names: Sequence[str], ports: Sequence[Port]) -> list[Port]:
    by_name = {port.name: port for port in ports}
    return [by_name[name] for name in names] if names and by_name.keys() >= set(names) else list(ports)


def _study(model: ModelFile, selection: Selection, own: Ports, other: Ports) -> tuple[Graph, ModelFile]:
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


def _completed(selection: Selection, model: ModelFile, inputs: list[Port], other: Ports) -> Selection:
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


def _ncnn_ports(model: ModelFile, reference: Graph, described: Ports) -> Ports:
    """ncnn's runtime tells neither the rank nor the type of an input, and calls unused branches outputs."""
    inputs, outputs = formats.open_source(model.path, "ncnn", Selection(weights=model.weights)).stated_ports()
    is_named = {port.name for port in described[1]} >= {output.name for output in reference.outputs}
    if is_named or len(described[1]) == len(reference.outputs):
        outputs = described[1]
    inputs = _paired([value.name for value in reference.inputs], inputs)
    ranks = [value.rank - (value.rank > 1 and value.shape[0] == 1) for value in reference.inputs] + [1] * len(inputs)
    return [replace(port, shape=port.shape or ("?",) * max(rank, 1)) for port, rank in zip(inputs, ranks)], outputs
