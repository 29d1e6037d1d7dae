"""Compares two model files of any origin: pairs up their tensors, and hands them to the checker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias, Unpack

from mconv.api import formats, options
from mconv.api.formats import PathLike, Progress
from mconv.api.judging import judge, report
from mconv.api.options import CheckOptions
from mconv.api.planning import make_plan, with_limits, with_target, without_roles
from mconv.check_plan.interface import Differences, compare_names, compare_ports, paired, quoted
from mconv.checker import ModelFile, Outcome, Plan, RunFailed, Workers
from mconv.checker.inputs import for_target
from mconv.checker.plan import TIME_LIMIT_S
from mconv.checker.reference import is_reference, load_reference
from mconv.converters import file_names
from mconv.converters.dispatch import open_reader
from mconv.converters.format_detection import detect_format
from mconv.converters.reader import input_shape, own_ports
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError, UsageError
from mconv.ir.graph import Graph, Output, Value
from mconv.results import Check, Port
from mconv.support.selection import Selection, ShapeOption, StatedShape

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
    options.protect(
        checking, [*paths, *map(file_names.weights_beside, paths), file_names.weights_of(paths[0], selection)]
    )
    with options.refusals_in_junit(checking, title):
        target = _model_file(paths[1], Selection()) if len(paths) > 1 else None
        progress("loading the models")
        with Workers(checking.get("timeout") or TIME_LIMIT_S) as workers:
            build_plan = _stored_plan if is_reference(paths[0]) else _live_plan
            try:
                plan = build_plan(paths[0], target and replace(target, may_repair=False), selection, checking, workers)
            except _Decided as decided:
                return report(Outcome(Check(*decided.args)), checking, title)
            return judge(plan, workers, checking, progress, title)


def _model_file(path: Path, selection: Selection) -> ModelFile:
    model = ModelFile(detect_format(path).key, path, file_names.weights_of(path, selection))
    if model.format == "onnx":  # its runtime might follow the file to data outside its folder
        from mconv.converters.onnx.loading import data_files, load_model

        data_files(load_model(path), path)
    else:  # these would take the weights of another model in silence
        open_reader(path, FORMATS[model.format], Selection(weights=model.weights))
    return model


def _describe(source: ModelFile | None, target: ModelFile | None, workers: Workers) -> list[Ports]:
    """Inputs and outputs of each, as its runtime sees them."""
    jobs = [(source, workers.source), (target, workers.target)]
    for model, worker in jobs:
        if model:
            worker.start(model, "ports")
    described: list[Ports] = []
    for model, worker in jobs:
        try:
            described.append(worker.result() if model else ([], []))
        except RunFailed as failure:
            is_wrong = worker is workers.target and failure.is_models_fault
            raise _Decided("different" if is_wrong else "undecided", str(failure)) from None
    return described


def _live_plan(
    path: Path, target: ModelFile | None, selection: Selection, checking: CheckOptions, workers: Workers
) -> Plan:
    source = _model_file(path, selection)
    own, other = _describe(source, target, workers)
    graph, source, is_read = _study(source, selection, own, other)
    plan = make_plan(graph, source, "fp32", checking)
    plan = plan if is_read else without_roles(plan)
    if source.format == "ncnn" and not selection.outputs:
        plan = replace(plan, warnings=_left_out_outputs(source))
    return _with_matched_target(plan, graph, own, target, other) if target else plan


def _left_out_outputs(source: ModelFile) -> list[str]:
    """A warning, where the other file ends at inner blobs of an ncnn source, and so is meant as a part of it."""
    ports = open_reader(source.path, FORMATS["ncnn"], Selection(weights=source.weights)).stated_ports()[1]
    own = [port.name for port in ports]
    lost = [name for name in own if name not in source.outputs]
    if lost and set(source.outputs) <= set(own):
        reason = f"the target lacks the output {quoted(lost)}; to compare a part, name it with --output-tensor"
        raise _Decided("different", reason)
    if lost:
        return [f"the models are compared up to {quoted(source.outputs)}; the target lacks the output {quoted(lost)}"]
    return []


def _stored_plan(
    path: Path, target: ModelFile | None, selection: Selection, checking: CheckOptions, workers: Workers
) -> Plan:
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
    if target.format == "ncnn":
        target = replace(target, has_batch_axis=any(spec.shape[:1] == (1,) for spec in plan.trials[0]))
        empty = [not array.size for array in plan.stored[0].cases[0]]
        plan = replace(plan, stored=[each for each in plan.stored if [not a.size for a in each.cases[0]] == empty])
    own = [Port(spec.name, None, spec.dtype) for spec in plan.trials[0]]
    results = [Port(name, None, array.dtype.name) for name, array in zip(names, plan.stored[0].wanted[0])]
    return _with_matched_target(plan, graph, (own, results), target, _describe(None, target, workers)[1])


def _with_matched_target(plan: Plan, graph: Graph, own: Ports, target: ModelFile, other: Ports) -> Plan:
    """The target gets its tensors in the order of the source's."""
    if target.format == "ncnn":
        other = _ncnn_ports(target, graph, other)
    names = [value.name for value in graph.inputs], [output.name for output in graph.outputs]
    # A target that keeps its state to itself, as the source does, has no ports for it.
    states = graph.states if len(other[0]) == len(graph.inputs) else 0
    differences, pairs = Differences(), []
    for kind, wanted, declared, ports in zip(("input", "output"), names, own, other):
        wanted, visible = wanted[: len(wanted) - graph.states + states], len(wanted) - graph.states
        found = paired(wanted, ports)
        has_all_by_name = kind == "output" and [port.name for port in found] == wanted
        if len(ports) != len(wanted) and not has_all_by_name:
            counts = f"{plan.source.path.name} has {visible} {kind}s, and {target.path.name} has {len(ports) - states}"
            raise _Decided("different", counts)
        if extra := [port.name for port in ports if port not in found and target.format != "ncnn"]:
            differences.warnings.append(f"only {target.path.name} has the output {quoted(extra)}, which is not checked")
        compare_names(kind, wanted[:visible], [port.name for port in found], differences)
        by_name = {port.name: port for port in declared if "ncnn" not in (plan.source.format, target.format)}
        for name, port in zip(wanted, found):
            if name in by_name:
                compare_ports(kind, by_name[name], port, differences)
        pairs.append(found)
    if differences.faults:
        raise _Decided("different", differences.faults[0])
    target = replace(target, inputs=pairs[0], outputs=[port.name for port in pairs[1]], states=states)
    return with_target(replace(plan, warnings=[*plan.warnings, *differences.warnings]), graph, target)


def _study(model: ModelFile, selection: Selection, own: Ports, other: Ports) -> tuple[Graph, ModelFile, bool]:
    """A graph tells which sizes fit and what the tensors mean. If mconv cannot read one, the runtime's word must do."""
    model = replace(model, is_cut=bool(selection.inputs or selection.outputs), may_resize=bool(selection.shapes))
    is_other_ncnn = any(port.shape is None for port in other[0])
    if model.format == "ncnn":
        selection = _completed(selection, model, own[0], other)
        model = replace(model, is_cut=True)
    try:
        graph = open_reader(model.path, FORMATS[model.format], selection).read(
            "ncnn" if is_other_ncnn and model.format != "ncnn" else ""
        )
    except ModelError:
        if model.is_cut:
            raise
    else:
        inputs, outputs = own_ports(graph, model.format)
        return graph, replace(model, inputs=inputs, outputs=outputs), True
    graph = _interface_graph(own[0], selection, is_other_ncnn)
    graph.outputs = [
        Output(name, graph.inputs[0] if graph.inputs else Value((), "float32"))
        for name in (port.name for port in own[1])
    ]
    return graph, replace(model, inputs=own[0], outputs=[output.name for output in graph.outputs]), False


def _completed(selection: Selection, model: ModelFile, inputs: list[Port], other: Ports) -> Selection:
    """An ncnn file states neither shapes nor outputs, so they come from the other file."""
    from mconv.converters.ncnn.param import read_net

    blobs = {blob for layer in read_net(model.path).layers for blob in layer.outputs}
    names = [port.name for port in other[1]]
    outputs = selection.outputs or (names if blobs.issuperset(names) else ())
    if selection.shapes or selection.inputs:
        return replace(selection, outputs=outputs)
    pairs = zip(inputs, paired([port.name for port in inputs], other[0]))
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
    inputs, outputs = open_reader(model.path, FORMATS["ncnn"], Selection(weights=model.weights)).stated_ports()
    is_named = {port.name for port in described[1]} >= {output.name for output in reference.outputs}
    if is_named or len(described[1]) == len(reference.outputs):
        outputs = described[1]
    if len(inputs) == len(reference.inputs):
        inputs = paired([value.name for value in reference.inputs], inputs)
    ranks = [value.rank - (value.rank > 1 and value.shape[0] == 1) for value in reference.inputs] + [1] * len(inputs)
    return [replace(port, shape=port.shape or ("?",) * max(rank, 1)) for port, rank in zip(inputs, ranks)], outputs
