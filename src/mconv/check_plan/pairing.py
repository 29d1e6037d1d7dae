"""Gives a target of any origin its inputs and outputs in the order of the source's."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from mconv.check_plan.interface import Differences, compare_names, compare_ports, paired
from mconv.check_plan.noise import draws_of_any_target
from mconv.check_plan.planning import with_target
from mconv.checker import ModelFile, Plan
from mconv.converters.dispatch import open_reader
from mconv.converters.registry import FORMATS
from mconv.ir.graph import Graph
from mconv.results import Check, Port, Verdict
from mconv.support.selection import Selection
from mconv.support.wording import quoted

# Inputs and outputs.
Ports: TypeAlias = tuple[list[Port], list[Port]]


class EarlyVerdict(Exception):
    """The verdict is clear before any input is fed."""

    def __init__(self, verdict: Verdict, reason: str) -> None:
        super().__init__(reason)
        self.check = Check(verdict, reason)


def declares_ports(model: ModelFile) -> bool:
    """See `Format.declares_ports`. A saved reference does."""
    return model.format not in FORMATS or FORMATS[model.format].declares_ports


def declared_ports(model: ModelFile) -> Ports:
    """The ports as mconv's reader sees them."""
    return open_reader(model.path, FORMATS[model.format], Selection(weights=model.weights)).stated_ports()


def with_paired_target(plan: Plan, graph: Graph, source_ports: Ports, target: ModelFile, target_ports: Ports) -> Plan:
    """The plan with its target. The ports of both are as their runtimes see them."""
    if not declares_ports(target):
        target_ports = _completed_ports(target, graph, target_ports)
    target = replace(target, noise=draws_of_any_target(graph, declares_ports(target)) or plan.source.noise)
    fed = {draw.input for draw in target.noise}
    target_ports = [port for port in target_ports[0] if port.name not in fed], target_ports[1]
    # A target that keeps its state to itself, as the source does, has no ports for it.
    states = graph.states if len(target_ports[0]) == len(graph.inputs) else 0
    differences = Differences()

    def pair(kind: str, names: list[str], own: list[Port], ports: list[Port]) -> list[Port]:
        visible = len(names) - graph.states
        wanted = names[: visible + states]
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
            by_name = {port.name: port for port in own}
            for name, port in zip(wanted, found):
                if name in by_name:
                    compare_ports(kind, by_name[name], port, differences)
        return found

    inputs = pair("input", [value.name for value in graph.inputs], source_ports[0], target_ports[0])
    outputs = pair("output", [output.name for output in graph.outputs], source_ports[1], target_ports[1])
    if differences.faults:
        raise EarlyVerdict("different", differences.faults[0])
    paired_target = replace(target, inputs=inputs, outputs=[port.name for port in outputs], states=states)
    return with_target(replace(plan, warnings=[*plan.warnings, *differences.warnings]), graph, paired_target)


def _completed_ports(target: ModelFile, graph: Graph, from_runtime: Ports) -> Ports:
    """ncnn's runtime tells neither the rank nor the type of an input, and calls unused branches outputs."""
    inputs, outputs = declared_ports(target)
    has_all_by_name = {port.name for port in from_runtime[1]} >= {output.name for output in graph.outputs}
    if has_all_by_name or len(from_runtime[1]) == len(graph.outputs):
        outputs = from_runtime[1]
    if len(inputs) == len(graph.inputs):
        inputs = paired([value.name for value in graph.inputs], inputs)
    ranks = [value.rank - 1 if value.rank > 1 and value.shape[0] == 1 else value.rank for value in graph.inputs]
    completed = []
    for at, port in enumerate(inputs):
        rank = max(ranks[at], 1) if at < len(ranks) else 1
        completed.append(replace(port, shape=port.shape or ("?",) * rank))
    return completed, outputs
