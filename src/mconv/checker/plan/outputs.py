"""Learns from the graph what each output is, and which branches and choices lie on the way to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mconv.analysis.precision import weight_precisions
from mconv.analysis.uses import ancestors
from mconv.checker.specs import Branch, Choice, OutputSpec
from mconv.ir import dims, ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Graph, Output, Value
from mconv.ir.node import Node

_MAX_CHOICES = 4


def output_specs(
    graph: Graph, fed: Sequence[Value], outputs: Sequence[Output], can_probe: bool, weights_precision: str
) -> list[OutputSpec]:
    """`fed` are the inputs that vary. With `can_probe`, the runtime gives inner tensors in the graph's shapes.

    The target rounds the weights to `weights_precision`.
    """
    varying, results = _depending_on_data(graph, fed), [output.value for output in outputs]
    rankings = [node for node in graph.nodes if can_probe and isinstance(node, ops.Ranking)]
    choosers = {node: scores for node in rankings if (scores := _scores_of(node, graph))}
    has_labels = not all(is_float(value.dtype) for value in results)
    origins = [ancestors(value) & varying if has_labels or choosers else set() for value in results]
    specs, tables = [], _detection_tables(graph, results)
    for output, value, own in zip(outputs, results, origins):
        companions = [
            at
            for at, other in enumerate(results)
            if is_float(other.dtype) and not is_float(value.dtype) and (own & origins[at]).difference(graph.inputs)
        ]
        choices = [_choice(node, scores, value, own) for node, scores in choosers.items() if node.outputs[-1] in own][
            -_MAX_CHOICES:
        ]
        table = next((each for each in tables if value in each), None)
        is_detection = table is not None or (value.producer is not None and value.producer.gives_detections)
        spec = OutputSpec(
            is_detection, _is_embedding(value), value not in varying, frozenset(companions), tuple(choices)
        )
        if table:
            spec = replace(spec, detection_parts=tuple(results.index(each) for each in table))
        if quantized := graph.description.quantized_ports.get(output.name):
            spec = replace(spec, quantization=quantized)
        has_weights = weights_precision != "fp32" and (graph.state or weight_precisions(value).total() > 1)
        precision = graph.output_precisions.get(output.name, graph.compute_precision)
        specs.append(
            replace(spec, source_precision=precision, added_precision=weights_precision if has_weights else "fp32")
        )
    return specs


def _detection_tables(graph: Graph, results: Sequence[Value]) -> list[list[Value]]:
    """The outputs that hold the labels, the scores, the boxes and the number of one set of detections."""
    parts = {value.before(ops.Reshape, ops.ReduceSum): value for value in results}
    splits = [node for node in graph.nodes if isinstance(node, ops.Split) and node.x.produced_by(ops.Detections)]
    return [[parts[y] for y in split.outputs] for split in splits if parts.keys() >= {*split.outputs}]


def branches(graph: Graph, can_probe: bool) -> list[Branch]:
    """A runtime gives no tensor from inside a body, so only the outermost branches can be watched."""
    outermost = set(graph.nodes)
    return [
        Branch(node.name, _source_name(node.x) if can_probe and node in outermost else "")
        for node in graph.walk()
        if isinstance(node, ops.If)
    ]


def _is_embedding(result: Value) -> bool:
    result = result.before(ops.Reshape, ops.Transpose, ops.Slice, ops.Cast)
    return bool(result.produced_by(ops.LayerNormalization, ops.RMSNormalization, ops.Tanh, ops.Div, ops.Attention))


def _source_name(condition: Value) -> str:
    return condition.before(ops.Reshape, ops.Cast, where=lambda step: not step.y.name).name


def _scores_of(node: ops.Ranking, graph: Graph) -> tuple[str, int] | None:
    """The source's tensor that it picks from, and the axis."""
    if node.x.name:
        return node.x.name, node.axis
    return graph.ranked_tensors.get(node.origins[-1]) if node.origins else None


def _choice(node: ops.Ranking, scores: tuple[str, int], result: Value, earlier: set[Value]) -> Choice:
    shape, count = result.shape, node.y.shape[node.axis]
    result = result.before(ops.Reshape, ops.Cast)
    is_output = result is node.outputs[-1] and not is_float(result.dtype)
    # Axes of size 1 come and go, so the others are counted.
    before = dims.product(node.y.shape[: node.axis])
    axes = [axis for axis, size in enumerate(shape) if size == count]
    axis = next((axis for axis in axes if dims.product(shape[:axis]) == before), next(iter(axes), None))
    if count == 1:
        axis = 0
    if not is_output and _mixes_entries(node, earlier):
        axis = None
    largest = node.largest if isinstance(node, ops.TopK) else True
    return Choice(*scores, count if isinstance(count, int) else 2**31, largest, is_output, axis, _clamps(node.x))


def _mixes_entries(choice: Node, earlier: set[Value]) -> bool:
    """Whether attention, a convolution or a pool comes between a choice and the output that has these ancestors."""
    nodes = {value.producer for value in earlier if value.producer}
    mixers = [node for node in nodes if isinstance(node, ops.MatMul | ops.Attention | ops.Convolution | ops.Pool)]
    return bool(mixers) and choice.outputs[-1] in ancestors(*(node.y for node in mixers))


def _clamps(scores: Value) -> tuple[float, ...]:
    scores = scores.before(ops.Reshape, ops.Transpose, ops.Slice)
    if clip := scores.produced_by(ops.Clip):
        return clip.low, clip.high
    return (0,) if scores.produced_by(ops.Relu) else ()


def _depending_on_data(graph: Graph, fed: Sequence[Value]) -> set[Value]:
    varying = set(fed)
    for node in graph.nodes:
        if not varying.isdisjoint(node.operands()) or any(name.startswith("#") for name in node.symbols()):
            varying.update(node.outputs)
    return varying
