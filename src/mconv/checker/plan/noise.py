"""Tells the checker of a graph's random ops, so that it can give both sides the same noise."""

from __future__ import annotations

from collections.abc import Sequence

from mconv.analysis.liveness import drop_all_dead_nodes
from mconv.checker.plan.formulas import formula
from mconv.checker.specs import Draw, Formula
from mconv.converters.ncnn.layout import for_input
from mconv.ir import ops
from mconv.ir.graph import Graph
from mconv.passes.copying import copy_graph
from mconv.passes.noise import noise_to_inputs

NOT_EXERCISED = "the runtimes' own random numbers, as both sides get the same fixed noise"


def draws(graph: Graph) -> list[Draw]:
    """Its random ops, and the inputs that have taken the place of some."""
    others = [value.shape for value in graph.inputs if value.name not in graph.noise]
    found = [_draw(node) for node in graph.walk() if isinstance(node, ops.Random)]
    for value in graph.inputs:
        if isinstance(node := graph.noise.get(value.name), ops.Random):
            found.append(_draw(node, value.name, [formula(size, others) for size in for_input(value.shape)]))
    return found


def draws_of_any_target(graph: Graph, has_random_ops: bool) -> list[Draw]:
    """The draws that a file which is meant to equal `graph` should have."""
    if not draws(graph):
        return []
    graph = copy_graph(graph)
    drop_all_dead_nodes(graph)
    if not has_random_ops:
        noise_to_inputs(graph)
    return draws(graph)


def _draw(node: ops.Random, name: str = "", shape: Sequence[Formula] = ()) -> Draw:
    return Draw(node.draw, isinstance(node, ops.RandomNormal), name, tuple(shape))
