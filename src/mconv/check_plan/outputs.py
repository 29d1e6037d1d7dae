"""Learns from the graph what each output is, and which branches and choices lie on the way to it."""

from __future__ import annotations

from collections.abc import Sequence

from mconv.checker import Branch, Choice, OutputSpec
from mconv.ir import ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Value

_MAX_CHOICES = 4


def output_specs(graph: Graph, fed: Sequence[Value], results: Sequence[Value], can_probe: bool) -> list[OutputSpec]:
    """`fed` are the inputs that vary. With `can_probe`, the runtime gives inner tensors in the graph's shapes."""
    varying = _depending_on_data(graph, fed)
    choosers = [node for node in graph.nodes if can_probe and isinstance(node, ops.Ranking) and node.x.name]
    has_labels = not all(is_float(value.dtype) for value in results)
    origins = [_ancestors(value) & varying if has_labels or choosers else set() for value in results]
    specs = []
    for value, own in zip(results, origins):
        companions = [
            at
            for at, other in enumerate(results)
            if is_float(other.dtype) and not is_float(value.dtype) and (own & origins[at]).difference(graph.inputs)
        ]
        choices = [_choice(node, value) for node in choosers if node.outputs[-1] in own][-_MAX_CHOICES:]
        is_detection = value.producer is not None and value.producer.gives_detections
        specs.append(OutputSpec(is_detection, value not in varying, frozenset(companions), tuple(choices)))
    return specs


def branches(graph: Graph, can_probe: bool) -> list[Branch]:
    """A runtime gives no tensor from inside a body, so only the outermost branches can be watched."""
    outermost = set(graph.nodes)
    return [
        Branch(node.name, _source_name(node.x) if can_probe and node in outermost else "")
        for node in graph.walk()
        if isinstance(node, ops.If)
    ]


def _source_name(condition: Value) -> str:
    while not condition.name and (step := condition.produced_by(ops.Reshape, ops.Cast)):
        condition = step.x
    return condition.name


def _choice(node: ops.Ranking, result: Value) -> Choice:
    while step := result.produced_by(ops.Reshape, ops.Cast):
        result = step.x
    count = node.y.shape[node.axis]
    is_output = result is node.outputs[-1] and not is_float(result.dtype)
    count = count if isinstance(count, int) else 2**31
    return Choice(node.x.name, node.axis, count, node.largest if isinstance(node, ops.TopK) else True, is_output)


def _depending_on_data(graph: Graph, fed: Sequence[Value]) -> set[Value]:
    varying = set(fed)
    for node in graph.nodes:
        if not varying.isdisjoint(node.operands()) or any(name.startswith("#") for name in node.symbols()):
            varying.update(node.outputs)
    return varying


def _ancestors(result: Value) -> set[Value]:
    found, waiting = {result}, [result]
    while waiting:
        if producer := waiting.pop().producer:
            waiting += [value for value in producer.operands() if value not in found]
            found.update(producer.operands())
    return found
