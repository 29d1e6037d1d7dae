"""Gives a target of any origin its inputs and outputs in the order of the source's."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from mconv.checker.plan.interface import Differences, compare_names, compare_ports, paired
from mconv.checker.plan.noise import draws_of_any_target
from mconv.checker.plan.planning import compared, with_channel_axes, with_target
from mconv.checker.plan.state import decoder_state_by_names, with_carried_state
from mconv.checker.specs import ModelFile, Plan
from mconv.converters.dispatch import open_reader
from mconv.converters.reader import Reader
from mconv.converters.registry import FORMATS
from mconv.ir.graph import Graph
from mconv.results.checks import Check, Verdict
from mconv.results.conversions import Port
from mconv.support.selection import Selection
from mconv.support.wording import quoted

# Inputs and outputs.
Ports: TypeAlias = tuple[list[Port], list[Port]]


class EarlyVerdict(Exception):
    """The verdict is clear before any input is fed."""

    def __init__(self, verdict: Verdict, reason: str) -> None:
        super().__init__(reason)
        self.check = Check(verdict, reason)


class TargetDoesNotLoad(EarlyVerdict):
    def __init__(self, reason: str) -> None:
        super().__init__("different", reason)


def declares_ports(model: ModelFile) -> bool:
    """See `Format.declares_ports`. A saved reference does."""
    return model.format not in FORMATS or FORMATS[model.format].declares_ports


def declared_ports(model: ModelFile) -> Ports:
    """The ports as mconv's reader sees them."""
    return reader_of(model).stated_ports()


def reader_of(model: ModelFile, selection: Selection | None = None) -> Reader:
    model_format = FORMATS[model.format]
    weights = model.weights if model_format.weights_suffix else None
    return open_reader(model.path, model_format, replace(selection or Selection(), weights=weights))


def with_paired_target(plan: Plan, graph: Graph, source_ports: Ports, target: ModelFile, target_ports: Ports) -> Plan:
    """The plan with its target. The ports of both are as their runtimes see them."""
    if not declares_ports(target):
        target_ports = _completed_ports(target, graph, target_ports)
    target = replace(target, noise=draws_of_any_target(graph, declares_ports(target)) or plan.source.noise)
    fed = {draw.input for draw in target.noise}
    target_ports = [port for port in target_ports[0] if port.name not in fed], target_ports[1]
    input_names, output_names = ([port.name for port in ports] for ports in (graph.inputs, graph.outputs))
    hidden, differences = graph.hidden_states, Differences()
    if plan.is_decoder:
        plan, target, target_ports = _with_own_state(plan, target, target_ports)
        input_names, output_names, hidden = [spec.name for spec in plan.trials[0]], list(plan.source.outputs), 0
    # A target that keeps its state to itself, as the source does, has no ports for it.
    states = hidden if len(target_ports[0]) == len(input_names) else 0

    def pair(kind: str, names: list[str], own: list[Port], ports: list[Port]) -> list[Port]:
        visible, new_name = (
            len(names) - hidden,
            graph.description.input_name if kind == "input" else graph.description.output_name,
        )
        wanted = [*map(new_name, names[: visible + states])]
        found = paired(wanted, ports)
        has_all_by_name = kind == "output" and [port.name for port in found] == wanted
        if len(ports) != len(wanted) and not has_all_by_name:
            counts = f"{plan.source.path.name} has {visible} {kind}s, and {target.path.name} has {len(ports) - states}"
            raise EarlyVerdict("different", counts)
        extra = [port.name for port in ports if port not in found]
        if extra and declares_ports(target):
            differences.warnings.append(f"only {target.path.name} has the output {quoted(extra)}, which is not checked")
        compare_names(kind, wanted[:visible], [port.name for port in found], differences)
        if declares_ports(plan.source) and declares_ports(target):
            by_name = {new_name(port.name): port for port in own}
            for name, port in zip(wanted, found):
                if name in by_name:
                    compare_ports(kind, by_name[name], port, differences)
        return found

    inputs = pair("input", input_names, source_ports[0], target_ports[0])
    outputs = pair("output", output_names, source_ports[1], target_ports[1])
    if differences.faults:
        raise EarlyVerdict("different", differences.faults[0])
    target = with_channel_axes(replace(target, inputs=inputs, outputs=[port.name for port in outputs]), graph)
    if states:
        target = with_carried_state(target, graph, [state for state in graph.state if state.is_hidden])
    if not plan.is_decoder:
        target = replace(target, outputs=compared(graph, target.outputs))
    return with_target(replace(plan, warnings=[*plan.warnings, *differences.warnings]), graph, target)


def _with_own_state(plan: Plan, target: ModelFile, ports: Ports) -> tuple[Plan, ModelFile, Ports]:
    """Two forms of a decoder may hold their state in other ways, so each is fed its own. Its ports are left out."""
    batch = next((("size", at, 0) for at, spec in enumerate(plan.trials[0]) if len(spec.shape) > 1), 1)
    state = decoder_state_by_names(target, *ports, batch, {} if declares_ports(target) else reader_of(target).caches)
    readable = {port.name for port in ports[1]} - {each.output for each in state if each.is_opaque}
    caches = {each.output for each in (*plan.source.state, *state)}
    plan = plan.without_outputs(caches - readable)
    inputs = [port for port in ports[0] if all(port is not each.input for each in state)]
    outputs = [port for port in ports[1] if port.name not in caches or port.name in plan.source.outputs]
    return plan, replace(target, state=state), (inputs, outputs)


def _completed_ports(target: ModelFile, graph: Graph, from_runtime: Ports) -> Ports:
    """ncnn's runtime tells neither the rank nor the type of an input, and calls unused branches outputs."""
    inputs, outputs = declared_ports(target)
    names = [graph.description.input_name(value.name) for value in graph.inputs]
    wanted = {graph.description.output_name(output.name) for output in graph.outputs}
    has_all_by_name = {port.name for port in from_runtime[1]} >= wanted
    if has_all_by_name or len(from_runtime[1]) == len(graph.outputs):
        outputs = from_runtime[1]
    if len(inputs) == len(graph.inputs):
        inputs = paired(names, inputs)
    ranks = [value.rank - 1 if value.rank > 1 and value.shape[0] == 1 else value.rank for value in graph.inputs]
    by_name = dict(zip(names, ranks))
    completed = []
    for at, port in enumerate(inputs):
        rank = max(by_name.get(port.name, ranks[at] if len(inputs) == len(ranks) and not graph.decoder else 1), 1)
        completed.append(replace(port, shape=port.shape or ("?",) * rank))
    return completed, outputs
