"""Turns what a graph knows about its inputs and outputs into plain data for the checker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from mconv.api import options
from mconv.api.options import CheckOptions, Inputs
from mconv.checker import InputSpec, ModelFile, Plan, Tolerance
from mconv.checker.samples import load_samples
from mconv.converters.source import port
from mconv.errors import ModelError
from mconv.ir import dims
from mconv.ir.graph import Graph, Value, coarsest
from mconv.ir.ops.detection import DETECTING_OPS
from mconv.ir.ops.indexing import table_sizes
from mconv.ir.sizing import SizeFinder


def make_plan(graph: Graph, source: ModelFile, arithmetic: str, checking: CheckOptions) -> Plan:
    """It still lacks its target. `arithmetic` is the coarsest that the target adds to the graph's own."""
    tables, visible = table_sizes(graph), len(graph.inputs) - graph.states

    def spec(value: Value, sizes: dict[str, int]) -> InputSpec:
        return InputSpec(value.name, dims.evaluate(value.shape, sizes), value.dtype, tables.get(value, 0))

    trials = [[spec(value, sizes) for value in graph.inputs] for sizes in SizeFinder(graph).trials()]
    if graph.states:  # one set of initial states must serve all trials
        trials = [trial for trial in trials if trial[visible:] == trials[0][visible:]]
    results, varying = [output.value for output in compress(graph.outputs, _compared(graph))], _depending_on_data(graph)
    plan = Plan(
        replace(source, outputs=list(compress(source.outputs, _compared(graph)))),
        None,
        [trial[:visible] for trial in trials],
        initial_states=trials[0][visible:] if trials else (),
        tolerance=Tolerance(coarsest(graph.arithmetic, arithmetic)),
        detections=frozenset(index for index, value in enumerate(results) if value.made_by(*DETECTING_OPS)),
        constants=frozenset(index for index, value in enumerate(results) if value not in varying),
        preprocessing=options.preprocessing(checking, graph.inputs),
    )
    return with_samples(with_limits(plan, checking), graph.inputs, checking.get("inputs"), checking.get("samples"))


def with_limits(plan: Plan, checking: CheckOptions) -> Plan:
    named = checking.get("tolerance")
    arithmetic = str(named) if named in options.ARITHMETICS else plan.tolerance.arithmetic
    return replace(
        plan,
        tolerance=Tolerance(arithmetic, options.relative_error(checking), checking.get("min_cosine")),
        seed=checking.get("seed", plan.seed),
        samples=checking.get("samples") or plan.samples,
        top_k=checking.get("top_k", plan.top_k),
        time_limit=checking.get("timeout") or plan.time_limit,
    )


def with_samples(plan: Plan, inputs: Sequence[Value], given: Inputs, most: int | None = None) -> Plan:
    if not (sources := options.sample_sources(given)):
        return plan
    if not plan.trials:
        raise ModelError("mconv finds no input size that fits the model", "state one with --input-shape")
    ports = [port(value.name, value.shape, value.dtype) for value in inputs[: len(plan.trials[0])]]
    samples = load_samples(sources, ports, plan.trials[0], most)
    return replace(plan, given=samples.cases, has_pictures=samples.has_pictures)


def with_target(plan: Plan, graph: Graph, target: ModelFile) -> Plan:
    return replace(plan, target=replace(target, outputs=list(compress(target.outputs, _compared(graph)))))


def _compared(graph: Graph) -> list[bool]:
    return [output.name not in graph.opaque_outputs for output in graph.outputs]


def _depending_on_data(graph: Graph) -> set[Value]:
    varying = set(graph.inputs)
    for node in graph.nodes:
        if not varying.isdisjoint(node.operands()) or any(name.startswith("#") for name in node.symbols()):
            varying.update(node.outputs)
    return varying
