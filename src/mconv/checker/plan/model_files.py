"""Builds the plan of a check from files of any origin: a model or a saved reference, and the target."""

from __future__ import annotations

import shlex
from dataclasses import replace
from pathlib import Path

from mconv.analysis.sizing import stated_bounds
from mconv.analysis.state import NEXT
from mconv.checker.inputs.generated import for_target
from mconv.checker.plan.interface import paired
from mconv.checker.plan.limits import with_target_limits
from mconv.checker.plan.pairing import (
    EarlyVerdict,
    Ports,
    TargetDoesNotLoad,
    declared_ports,
    declares_ports,
    with_paired_target,
)
from mconv.checker.plan.planning import make_plan, source_file, with_limits, without_roles
from mconv.checker.plan.target_graph import read_target, with_target_precision
from mconv.checker.reference import is_reference, load_reference
from mconv.checker.runtimes.process import RunFailed, Workers
from mconv.checker.specs import Case, ModelFile, Plan
from mconv.converters import file_names
from mconv.converters.dispatch import check_files, open_reader
from mconv.converters.folding_limits import require_foldable
from mconv.converters.format_detection import detect_format
from mconv.converters.reader import input_shape
from mconv.converters.registry import FORMATS, ONE_SAMPLE, PLAIN
from mconv.errors import ModelError, UsageError
from mconv.ir import dims
from mconv.ir.description import PortInfo
from mconv.ir.graph import Graph, Output, State, Value
from mconv.options.checking import CheckOptions
from mconv.options.input_ranges import ranges_of
from mconv.options.ports import change_ports, channel_axes
from mconv.options.preprocessing import preprocessing_of
from mconv.passes.ports import move_channels_first
from mconv.results.conversions import Port
from mconv.support.selection import Selection, StatedShape, name_and_bounds
from mconv.support.wording import quoted

_FIXED_BY_A_REFERENCE = ("input_ranges", "inputs", "seed", "samples", "save_reference")


def open_model_file(path: Path, selection: Selection) -> ModelFile:
    model_format, weights = detect_format(path), file_names.weights_of(path, selection)
    check_files(path, model_format, weights)
    return ModelFile(model_format.key, path, weights)


def plan_for_files(
    path: Path,
    target: ModelFile | None,
    selection: Selection,
    options: CheckOptions,
    workers: Workers,
    loads: bool = True,
) -> Plan:
    """Raises EarlyVerdict if a file does not load, or the two cannot be paired.

    Unless the target `loads`, its ports are taken from its file.
    """
    if is_reference(path):
        return _plan_for_reference(path, target, selection, options, workers)
    source = open_model_file(path, selection)
    source_ports, target_ports = _runtime_ports(source, target if loads else None, workers)
    if target and not loads:
        target_ports = declared_ports(target)
    graph, source, is_read = _read_source(source, selection, source_ports, target_ports)
    graph.input_ranges = ranges_of(options, graph)
    target_graph = read_target(target, _as_in_target(graph, options)) if target else None
    plan = make_plan(graph, source, "fp32", options, target_graph)
    if not is_read:
        plan = without_roles(plan)
    if not declares_ports(source) and not selection.outputs:
        plan = replace(plan, warnings=[*plan.warnings, *_left_out_outputs(source)])
    if not target:
        return plan
    change_ports(graph, options)
    plan = with_paired_target(plan, graph, source_ports, target, target_ports)
    if target_graph and is_read and options.get("tolerance") is None:
        plan = with_target_precision(plan, target_graph)
    return with_target_limits(plan, target_graph)


def _as_in_target(graph: Graph, options: CheckOptions) -> list[Value]:
    """The inputs in the shapes that the target has for them."""
    inputs = Graph(list(graph.inputs))

    move_channels_first(inputs, channel_axes(options, graph))
    return inputs.inputs


def _runtime_ports(source: ModelFile | None, target: ModelFile | None, workers: Workers) -> list[Ports]:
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
            if worker is workers.target and failure.is_models_fault:
                raise TargetDoesNotLoad(str(failure)) from None
            raise EarlyVerdict("undecided", str(failure)) from None
    return described


def _left_out_outputs(source: ModelFile) -> list[str]:
    """A warning, where the other file ends at inner blobs of an ncnn source, and so is meant as a part of it."""
    own = [port.name for port in declared_ports(source)[1]]
    lost = [name for name in own if name not in source.outputs]
    if lost and set(source.outputs) <= set(own):
        flags = shlex.join(word for name in source.outputs for word in ("--output-tensor", name))
        reason = f"the target lacks the output {quoted(lost)}; to compare the others, add {flags}"
        raise EarlyVerdict("different", reason)
    if lost:
        return [f"the models are compared up to {quoted(source.outputs)}; the target lacks the output {quoted(lost)}"]
    return []


def _plan_for_reference(
    path: Path, target: ModelFile | None, selection: Selection, options: CheckOptions, workers: Workers
) -> Plan:
    if any(vars(selection).values()) or any(options.get(key) for key in _FIXED_BY_A_REFERENCE):
        raise UsageError(f"{path} fixes the inputs and outputs", "give such options when you save the reference")
    assert target
    plan = with_limits(load_reference(path), options)
    inputs = [Value(spec.shape, spec.dtype, spec.name) for spec in (*plan.trials[0], *plan.initial_states)]
    names = [*plan.source.outputs, *(spec.name + NEXT for spec in plan.initial_states)]
    state = [State(spec.name, spec.name + NEXT, is_hidden=True) for spec in plan.initial_states]
    shapes = [*(array.shape for array in plan.stored[0].wanted[0]), *(spec.shape for spec in plan.initial_states)]
    outputs = [Output(name, Value(shape, "float32")) for name, shape in zip(names, shapes)]
    graph = Graph(list(inputs), outputs, state=state)
    change_ports(graph, options)
    plan = replace(plan, preprocessing=preprocessing_of(options, inputs))
    for stored in plan.stored:
        stored.sequences = [[for_target(plan, case) for case in sequence] for sequence in stored.sequences]
    if not FORMATS[target.format].has_batch_axis:
        target = replace(target, has_batch_axis=any(spec.shape[:1] == (1,) for spec in plan.trials[0]))
    if not FORMATS[target.format].has_empty_tensors:
        usual = _empty_inputs(plan.stored[0].cases[0])
        plan = replace(plan, stored=[each for each in plan.stored if _empty_inputs(each.cases[0]) == usual])
    source_ports = (
        [Port(spec.name, None, spec.dtype) for spec in plan.trials[0]],
        [Port(name, None, array.dtype.name) for name, array in zip(names, plan.stored[0].wanted[0])],
    )
    plan = with_paired_target(plan, graph, source_ports, target, _runtime_ports(None, target, workers)[1])
    if options.get("tolerance") is None and (target_graph := read_target(target, graph.inputs)):
        return with_target_precision(plan, target_graph)
    return plan


def _empty_inputs(case: Case) -> list[int]:
    return [at for at, array in enumerate(case) if not array.size]


def _read_source(
    source: ModelFile, selection: Selection, source_ports: Ports, target_ports: Ports
) -> tuple[Graph, ModelFile, bool]:
    """The source's graph, the source with its ports, and whether mconv could read the file.

    A graph tells which sizes fit and what the tensors mean. Without one, the ports that the runtime sees must do.
    """
    source_format = FORMATS[source.format]
    source = replace(source, is_cut=bool(selection.inputs or selection.outputs), may_resize=bool(selection.shapes))
    if not source_format.declares_ports:
        selection = _completed_selection(selection, source, source_ports[0], target_ports)
        source = replace(source, is_cut=True)
    # A runtime that does not know the ranks of the inputs gets one sample at a time, as ncnn does.
    is_one_sample = any(port.shape is None for port in target_ports[0])
    try:
        reader = open_reader(source.path, source_format, selection)
        graph = reader.read(ONE_SAMPLE if is_one_sample and source_format.has_batch_axis else PLAIN)
    except ModelError:
        if source.is_cut or selection.fixed or not source_ports[1]:
            raise
        graph = _interface_graph(source_ports, selection, is_one_sample)
        return graph, replace(source, inputs=source_ports[0], outputs=[port.name for port in source_ports[1]]), False
    require_foldable(graph, reader.files())
    return graph, replace(source_file(reader, graph), is_cut=source.is_cut, may_resize=source.may_resize), True


def _completed_selection(selection: Selection, source: ModelFile, inputs: list[Port], target_ports: Ports) -> Selection:
    """An ncnn file states neither shapes nor outputs, so they come from the other file."""
    reader = open_reader(source.path, FORMATS[source.format], Selection(weights=source.weights))
    tensors = {port.name for ports in reader.layer_outputs() for port in ports}
    names = [port.name for port in target_ports[1]]
    if not selection.outputs and tensors.issuperset(names):
        selection = replace(selection, outputs=names)
    if selection.shapes or selection.inputs:
        return selection
    inputs = [port for port in inputs if port.name not in selection.fixed]
    pairs = zip(inputs, paired([port.name for port in inputs], target_ports[0]))
    return replace(selection, shapes={own.name: _with_batch(port.shape) for own, port in pairs if port.shape})


def _has_dynamic_batch(shape: StatedShape) -> bool:
    return len(shape) > 1 and isinstance(shape[0], str)


def _with_batch(shape: StatedShape) -> StatedShape:
    if _has_dynamic_batch(shape) or (len(shape) > 1 and shape[0] == 1):
        return (1, *shape[1:])
    return (1, *shape)


def _interface_graph(ports: Ports, selection: Selection, is_one_sample: bool) -> Graph:
    """A graph without nodes that has these inputs, and outputs of these names."""
    inputs, outputs = ports
    stated, graph = selection.shapes_of([port.name for port in inputs]), Graph()
    for index, port in enumerate(inputs):
        shape = stated.get(port.name, port.shape)
        if shape is None:
            raise UsageError(f'no file states the shape of "{port.name}"', "give it with --input-shape")
        if is_one_sample and _has_dynamic_batch(shape):
            shape = (1, *shape[1:])
        symbols = [f"d{index}_{axis}" for axis in range(len(shape))]
        graph.inputs.append(Value(input_shape(shape, symbols, {}), port.dtype, port.name))
        graph.description.ports[port.name] = PortInfo(bounds=[name_and_bounds(size)[1] for size in shape])
    bounded = {name: dims.symbol(name, max(low, 1), high) for name, (low, high) in stated_bounds(graph).items()}
    for value in graph.inputs:
        value.shape = tuple(dims.substitute(size, bounded) for size in value.shape)
    placeholder = graph.inputs[0] if graph.inputs else Value((), "float32")
    graph.outputs = [Output(port.name, placeholder) for port in outputs]
    return graph
