"""Turns what a graph knows about its inputs and outputs into plain data for the checker."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress

from mconv.checker import InputSpec, ModelFile, Plan
from mconv.converters.source import port
from mconv.ir import dims
from mconv.ir.graph import Graph, Value, coarsest
from mconv.ir.ops.detection import DETECTING_OPS
from mconv.ir.ops.indexing import table_sizes
from mconv.ir.sizing import SizeFinder
from mconv.results import Port


def own_ports(graph: Graph, source_format: str) -> tuple[list[Port], list[str]]:
    """The inputs and outputs of the file that `graph` was read from, where states are not among them."""
    first = int(source_format == "ncnn")
    inputs = [
        port(value.name, value.shape[first:], value.dtype) for value in graph.inputs[: len(graph.inputs) - graph.states]
    ]
    return inputs, [output.name for output in graph.outputs[: len(graph.outputs) - graph.states]]


def make_plan(graph: Graph, source: ModelFile, target: ModelFile, precision: str) -> Plan:
    tables, visible = table_sizes(graph), len(graph.inputs) - graph.states

    def spec(value: Value, sizes: dict[str, int]) -> InputSpec:
        shape = tuple(int(dims.substitute(dim, sizes)) for dim in value.shape)  # type: ignore[arg-type]
        return InputSpec(value.name, shape, value.dtype, tables.get(value, 0))

    trials = [[spec(value, sizes) for value in graph.inputs] for sizes in SizeFinder(graph).trials()]
    if graph.states:  # one set of initial states must serve all trials
        trials = [trial for trial in trials if trial[visible:] == trials[0][visible:]]
    compared = [output.name not in graph.opaque_outputs for output in graph.outputs]
    results, varying = [output.value for output in compress(graph.outputs, compared)], _depending_on_data(graph)
    return Plan(
        replace(source, outputs=list(compress(source.outputs, compared))),
        replace(target, outputs=list(compress(target.outputs, compared))),
        [trial[:visible] for trial in trials],
        initial_states=trials[0][visible:] if trials else (),
        arithmetic=coarsest(graph.arithmetic, "fp32" if precision == "keep" else precision),
        detections=frozenset(index for index, value in enumerate(results) if value.made_by(*DETECTING_OPS)),
        constants=frozenset(index for index, value in enumerate(results) if value not in varying),
    )


def _depending_on_data(graph: Graph) -> set[Value]:
    varying = set(graph.inputs)
    for node in graph.nodes:
        if not varying.isdisjoint(node.operands()) or any(name.startswith("#") for name in node.symbols()):
            varying.update(node.outputs)
    return varying
