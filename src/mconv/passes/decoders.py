"""The pass for decoders alone. It shares what exporters repeat in each layer, and gives attention its cache."""

from __future__ import annotations

import numpy as np

from mconv.analysis.liveness import drop_dead_nodes
from mconv.analysis.state import cache_joins
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Decoder, Graph, Value
from mconv.ir.node import Node
from mconv.ir.tensors import CHUNK, Tensor
from mconv.passes.rewriter import Rewriter, sweep

_MAX_COMPARED = 16  # elements of a constant that counts by its content


def optimize_decoder(graph: Graph) -> None:
    assert graph.decoder
    sweep(graph, _earlier_result)
    _trust_indices(graph, graph.decoder)
    _tie_embeddings(graph)
    _fuse_caches(graph)


def _earlier_result(b: Rewriter, node: Node) -> Value | None:
    """The mask and the angles are then computed once for all layers."""
    if node.bodies() or node.defines or isinstance(node, ops.Random | ops.Native | ops.WeightedLayer):
        return None
    key = (type(node), *map(_identity, node.inputs), repr(node.attributes()))
    first = b.seen.setdefault(key, node.y)
    return None if first is node.y else first


def _identity(value: Value | None) -> object:
    if value and value.const is not None and value.const.size <= _MAX_COMPARED:
        return value.dtype, value.shape, value.array().tobytes()
    return value


def _trust_indices(graph: Graph, decoder: Decoder) -> None:
    """OpenVINO gives zeros for a token or a beam that does not exist. Doing the same would copy each cache again."""
    given = {graph.input_named(name) for name in (decoder.tokens, decoder.beams) if name}
    for node in graph.nodes:
        if isinstance(node, ops.Cast | ops.Reshape) and node.x in given:
            given.add(node.y)
        elif isinstance(node, ops.Gather) and node.indices in given:
            node.zero_outside = False


def _tie_embeddings(graph: Graph) -> None:
    """Makes one constant of a table and a dense layer's weight that are equal. Exporters may store both."""
    tables = [node.x for node in graph.nodes if isinstance(node, ops.Gather) and node.x.const and node.axis == 0]
    for node in graph.nodes:
        if isinstance(node, ops.Linear) and (weight := node.weight.const):
            same = (table for table in tables if table.const and _are_equal(table.const, weight))
            node.inputs[1] = next(same, node.weight)
    drop_dead_nodes(graph)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first is second or (first.shape, first.dtype) != (second.shape, second.dtype):
        return first is second
    rows, width = first.shape
    step = max(CHUNK // max(width, 1), 1)
    windows = ((slice(at, min(at + step, rows)), slice(0, width)) for at in range(0, rows, step))
    return all(np.array_equal(first.window(window), second.window(window)) for window in windows)


def _fuse_caches(graph: Graph) -> None:
    """Moves the Concat that extends a cache into the attention that reads it first."""
    first_users = {value: node for node in reversed(graph.nodes) for value in node.operands()}
    joins = {join.y: join for join in cache_joins(graph).values() if len(join.inputs) == 2}
    b, nodes, replaced = Builder(graph), graph.nodes, dict[Value, Value]()
    graph.nodes = []
    for node in nodes:
        if isinstance(node, ops.Attention) and not node.past_key and node.key in joins and node.value in joins:
            keys, values = joins[node.key], joins[node.value]
            if keys is not values and all(
                join.axis == join.y.rank - 2 and first_users[join.y] is node for join in (keys, values)
            ):
                b.origins = (*keys.origins, *values.origins, *node.origins)
                results = b.insert(
                    node.with_inputs([node.x, keys.inputs[1], values.inputs[1], node.mask, keys.x, values.x])
                )
                for old, new in zip((node.y, keys.y, values.y), results):
                    new.name, replaced[old] = old.name, new
                continue
        graph.nodes.append(node)
    graph.substitute(replaced)
    drop_dead_nodes(graph)
