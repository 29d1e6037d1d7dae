"""A merged decoder as one graph, for a target without branches.

Such a model is an If on a flag. One branch serves the first call and reads no cache, and the other serves all later
calls. That one serves the first call too, from empty caches, once it gets what only the first branch has: the keys and
values of an encoder, and a causal mask.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mconv.analysis.liveness import drop_dead_nodes
from mconv.analysis.state import cache_joins, find_decoder, find_visible_state, output_names_for, values_from
from mconv.converters.onnx.importer import Importer, SourceNode, captured_names
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import with_axis
from mconv.ir.graph import Decoder, Graph, Output, Value
from mconv.support.notes import note


class _NotMerged(Exception):
    pass


def read_merged_decoder(b: Importer, op: SourceNode, flag: Value, outside: Mapping[str, Any]) -> list[Value] | None:
    """The results of an If, if it is such a model. `outside` is what its branches capture."""
    flag = flag.before(ops.Cast, ops.Reshape)
    if flag not in b.main.inputs or not (caches := _caches(b, op)):
        return None
    try:
        with b.attempt():
            results = _read_later_call(b, op, flag, outside, caches)
            graph = _as_model(b, op, results, caches)
            if not (decoder := find_decoder(graph)) or not {*caches.values()} <= {each.input for each in graph.state}:
                raise _NotMerged
    except _NotMerged:
        return None
    if not _has_causal_mask(graph, decoder):
        _mask_first_call(b, graph, decoder)
    b.main.required_values[flag.name] = dims.minimum(decoder.past, 1)
    note(f'"{flag.name}" is ignored, as one graph serves all calls; start with the empty caches that `state` lists')
    return results


def _caches(b: Importer, op: SourceNode) -> dict[int, str]:
    """The inputs that only the later calls read, by the places of their outputs among those of the If."""
    later, first = (set(captured_names(op.get(name))) for name in ("then_branch", "else_branch"))
    places = {name: at for at, name in enumerate(op.proto.output) if name in b.output_names}
    own = [value.name for value in b.main.inputs if value.name in later - first and _length_axis(value)]
    return {places[output]: name for name in own for output in output_names_for(name) if output in places}


def _length_axis(cache: Value) -> int | None:
    axes = [axis for axis in range(1, cache.rank) if dims.name_of(cache.shape[axis])]
    return axes[0] if len(axes) == 1 else None


def _read_later_call(
    b: Importer, op: SourceNode, flag: Value, outside: Mapping[str, Any], caches: Mapping[int, str]
) -> list[Value]:
    later, first = op.get("then_branch"), op.get("else_branch")
    # For a cache that the first call fills for good, the later ones give a placeholder, or hand it on.
    kept = {at: name for at, name in caches.items() if {*captured_names(later, [at])} <= {name}}
    own = [outside[name] for name in {*captured_names(later)} - {*captured_names(first)}]
    has_own_weights = any(isinstance(value, Value) and value.const and value.rank > 1 for value in own)
    if has_own_weights or len(kept) == len(caches):
        raise _NotMerged
    initial = b.import_graph(op, first, [], outside, [*kept])
    stored = {
        name: b.op(ops.StateOrInitial, _with_own_length(outside[name]), value, flag)
        for name, value in zip(kept.values(), initial)
    }
    results = b.import_graph(op, later, [], {**outside, **stored})
    return [stored[kept[at]] if at in kept else value for at, value in enumerate(results)]


def _with_own_length(cache: Value) -> Value:
    """The file may give it the length of the encoder's output, which it does not have on the first call."""
    for value in {cache, cache.before(ops.Cast)}:
        if axis := _length_axis(value):
            value.shape = with_axis(value.shape, axis, dims.symbol(f"cached_{value.shape[axis]}", 0))
    return cache


def _as_model(b: Importer, op: SourceNode, results: Sequence[Value], caches: Mapping[int, str]) -> Graph:
    """The graph that ends at these results, with its state."""
    typed = [b.cast(x, b.main.input_named(caches[at]).dtype) if at in caches else x for at, x in enumerate(results)]
    graph = Graph(b.main.inputs, [*map(Output, op.proto.output, typed)], [*b.graph.nodes])
    drop_dead_nodes(graph)  # the first branch may have run far, only for a size
    find_visible_state(graph, initial_length=0)
    return graph


def _has_causal_mask(graph: Graph, decoder: Decoder) -> bool:
    """Whether a tensor that is made of positions alone has a row for each new token, and a column for each key.

    A branch that was traced on a single token may have none.
    """
    fed = [decoder.tokens, decoder.mask, *(state.input for state in graph.state)]
    from_data = {value for name in fed if name for value in values_from(graph, graph.input_named(name))}
    made = (node.y for node in graph.nodes if node.y not in from_data and not isinstance(node, ops.Expand))
    return any(value.rank > 1 and not any(isinstance(size, int) for size in value.shape[-2:]) for value in made)


def _mask_first_call(b: Importer, graph: Graph, decoder: Decoder) -> None:
    """Adds a causal mask that acts only while the caches are empty, as the source has none on later calls."""
    if graph.input_named(decoder.tokens).shape[1] == 1:
        return
    cached = dims.symbols_in([join.x.shape[join.axis] for join in cache_joins(graph).values()])
    softmaxes = {
        node for node in graph.nodes if isinstance(node, ops.Softmax) and cached & dims.symbols_in(node.y.shape[-1])
    }
    if not softmaxes:
        raise Unsupported("its branch for later calls has no causal mask, and so cannot take the prompt")
    nodes, b.graph.nodes = b.graph.nodes, []
    for node in nodes:
        if node in softmaxes:
            rows, columns = node.y.shape[-2:]
            last_seen = b.add(b.iota(rows, "int64"), b.sizes([dims.minimum(decoder.past, 1) * columns]))
            is_seen = b.op(ops.LessOrEqual, b.iota(columns, "int64"), b.unsqueeze(last_seen, 1))
            node.inputs[0] = b.add(node.x, b.where(is_seen, b.const(0, "float32"), -np.inf))
        b.graph.nodes.append(node)
