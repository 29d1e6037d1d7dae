"""Fits state that starts empty to ncnn, where only the caches of SDPA and MultiHeadAttention may be empty.

Any other state that grows gets one entry of zeros at its start, which the model cuts off again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mconv.analysis.liveness import drop_dead_nodes
from mconv.analysis.sizing import growing_symbols
from mconv.analysis.state import NEXT, CacheSlots, after_first_entry, before_reordering, cache_joins, stored_or_initial
from mconv.analysis.uses import link_consumers
from mconv.converters.ncnn import quirks, releases
from mconv.converters.ncnn.multi_head import find_block, fits_sdpa
from mconv.converters.ncnn.own_ops import CachedCrossAttention
from mconv.converters.ncnn.passes.replacing import replace_nodes
from mconv.converters.profile import Profile
from mconv.converters.writer import Names
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, Shape, with_axis
from mconv.ir.dtypes import is_float, numpy_type
from mconv.ir.graph import Graph, Origin, Output, State, Value
from mconv.ir.node import Node
from mconv.support.notes import note, note_detail

_COUNTER, _SLOTS = "cached_tokens", "cache_slots"


def fit_state(graph: Graph, profile: Profile) -> None:
    _drop_casts_and_reordering(graph)
    _cache_cross_attention(graph, profile)
    _store_remembered_values(graph)
    _expand_other_caches(graph, profile)
    _keep_slots(graph)
    _pad_growing_states(graph)
    _count_cached_tokens(graph)


def _drop_casts_and_reordering(graph: Graph) -> None:
    """ncnn has one type of float, and a batch of 1 has no other row for beam search to pick."""
    caches = [state for state in graph.state if state.axis is not None and is_float(graph.input_of(state).dtype)]
    inputs = set(map(graph.input_of, caches))
    for state in caches:
        graph.input_of(state).dtype = "float32"
        output = graph.output_of(state)
        output.value = output.value.before(ops.Cast, where=lambda cast: is_float(cast.x.dtype))

    def replacement(b: Builder, node: Node) -> list[Value] | None:
        is_same = isinstance(node, ops.Gather | ops.Cast) and node.y.shape == node.x.shape and is_float(node.y.dtype)
        if not is_same or before_reordering(node.y) not in inputs:
            return None
        return [node.x] if isinstance(node, ops.Cast) or node.x.shape[0] == 1 else None

    replace_nodes(graph, replacement)
    link_consumers(graph)
    if graph.decoder and graph.decoder.beams and not graph.input_named(graph.decoder.beams).consumers:
        note(f'"{graph.decoder.beams}" is ignored in ncnn; for beam search, keep one set of caches for each beam')


def _remembered(graph: Graph) -> dict[State, ops.StateOrInitial]:
    """The states of a length that only the model knows, which it computes on the first call and then keeps."""
    found = {}
    for state in graph.state:
        choice = graph.output_of(state).value.produced_by(ops.StateOrInitial)
        if state.axis is not None and choice and choice.state is graph.input_of(state):
            found[state] = choice
    return found


def _cache_cross_attention(graph: Graph, profile: Profile) -> None:
    remembered = _remembered(graph)
    if not remembered or not profile.may_use(releases.first_with_param("MultiHeadAttention", "kv_cache")):
        return
    states = {choice.initial: state for state, choice in remembered.items()}
    readers = {node: node.inputs for node in graph.nodes if any(_initial(x, remembered) is not x for x in node.inputs)}
    for node, inputs in readers.items():
        node.inputs = [_initial(value, remembered) for value in inputs]
    link_consumers(graph, [node for node in graph.nodes if node not in remembered.values()])

    def replacement(b: Builder, node: Node) -> list[Value] | None:
        block = find_block(node, profile) if isinstance(node, ops.Linear) else None
        if not block or len(block.sources) != 2 or block.sources[0].shape != node.y.shape:
            return None
        attention, scale = block.attention, block.attention.scale
        # Older exports merge the batch with the heads.
        read = [value if value in states else value.before(ops.Reshape) for value in (attention.key, attention.value)]
        heads: Shape = (1, dims.product(attention.y.shape[:-2]))
        if any(value not in states or value.shape[:-2] != heads for value in read):
            return None
        own = [states[value] for value in read]
        (x, memory), (keys, values), weights = block.sources, map(graph.input_of, own), block.weights(b)
        if heads[1] % 4 == 0 and profile.has(quirks.PACKED_CROSS_CACHE_CRASHES):
            if attention.mask and dims.product(attention.mask.shape[:-2]) != 1:
                return None
            heads, weights = (1, heads[1] + 1), _with_idle_head(b, weights, keys.shape[-1])
            for cache in (keys, values):
                cache.shape = (*heads, *cache.shape[2:])
        y, *caches = b.node(
            CachedCrossAttention, x, memory, keys, values, attention.mask, weights, heads=heads, scale=scale
        )
        for state, cache in zip(own, caches):
            output = graph.output_of(state)
            output.value, output.is_opaque = cache, True
        return [y]

    # The readers that stay need the stored values again, whose nodes must outlive the walk.
    outputs = graph.outputs
    graph.outputs = [*outputs, *(Output("", choice.y) for choice in remembered.values())]
    replace_nodes(graph, replacement)
    graph.outputs = outputs
    for node, inputs in readers.items():
        node.inputs = [
            old if old and _initial(old, remembered) is new else new for old, new in zip(inputs, node.inputs)
        ]
    drop_dead_nodes(graph)


def _with_idle_head(b: Builder, weights: Sequence[Value], size: Dim) -> list[Value]:
    """The weights of a block with one more head, which adds nothing to the result."""
    *inner, out, out_bias = weights
    longer = [b.concat([each, _zeros_like(b, each, 0, size)], 0) for each in inner]
    return [*longer, b.concat([out, _zeros_like(b, out, 1, size)], 1), out_bias]


def _zeros_like(b: Builder, weight: Value, axis: int, size: Dim) -> Value:
    """In the type that the weight is stored in, so that the two together stay that small."""
    assert weight.const
    zeros = np.zeros(with_axis(weight.shape, axis, size), numpy_type(weight.const.storage_form.dtype))
    return b.cast(b.const(zeros), "float32")


def _initial(value: Value | None, remembered: dict[State, ops.StateOrInitial]) -> Value | None:
    choice = value and value.produced_by(ops.StateOrInitial)
    return choice.initial if choice and choice in remembered.values() else value


def _store_remembered_values(graph: Graph) -> None:
    """What no attention layer keeps is computed on each call, but only that of the first call is used.

    The flag for the first call may then be of no use.
    """
    remembered = _remembered(graph)
    choices = {choice.y: state for state, choice in remembered.items()}
    stored: dict[State, Value] = {}
    resized: set[Value] = set()

    def read(b: Builder, value: Value | None) -> Value | None:
        state = choices.get(value) if value else None
        if state is None or state.axis is None:
            return value
        if state not in stored:
            cache = graph.input_of(state)
            length = cache.shape[state.axis]
            cache.shape = with_axis(cache.shape, state.axis, length + 1)
            initial = _shortened_once_stored(b, remembered[state].initial, state.axis, length)
            stored[state] = stored_or_initial(b, cache, initial, state.axis)
            graph.output_of(state).value = after_first_entry(b, cache, stored[state], state.axis)
            resized.add(stored[state])
        return stored[state]

    def replacement(b: Builder, node: Node) -> list[Value] | None:
        if node in remembered.values():
            return None
        inputs = [read(b, value) for value in node.inputs]
        if resized.isdisjoint(inputs):
            return None
        results = b.insert(node.with_inputs(inputs))
        resized.update(new for old, new in zip(node.outputs, results) if old.shape != new.shape)
        return results

    replace_nodes(graph, replacement)
    for state in stored:
        _starts_with_one_entry(graph, state)
        note_detail("ncnn computes on each call what the source computes on the first only, and uses the first result")
    link_consumers(graph)
    for state in list(graph.state):
        if state.is_hidden and not graph.input_of(state).consumers and graph.output_of(state).value.const is not None:
            _remove(graph, state)


def _shortened_once_stored(b: Builder, initial: Value, axis: int, stored: Dim) -> Value:
    """The same while nothing is stored. Afterwards it is not used, so its dense layer gets just one row."""
    steps, length = initial.steps_back(ops.Linear, ops.Reshape, ops.Transpose), initial.shape[axis]
    if not steps or not (name := dims.name_of(length)) or steps[-1].x.shape.count(length) != 1:
        return initial
    count, x = dims.maximum(length * (1 - stored), 1), steps[-1].x
    x = b.slice(x, x.shape.index(length), 0, count)
    for step in reversed(steps):
        shape = [dims.substitute(size, {name: count}) for size in step.y.shape]
        x = b.reshape(x, shape) if isinstance(step, ops.Reshape) else b.rebuild(step, x, *step.inputs[1:])
    return x


def _remove(graph: Graph, state: State) -> None:
    graph.inputs.remove(graph.input_of(state))
    graph.outputs.remove(graph.output_of(state))
    graph.state.remove(state)


def _expand_other_caches(graph: Graph, profile: Profile) -> None:
    """No other layer can read the cache of an SDPA."""
    link_consumers(graph)
    states = {(graph.input_of(state), graph.output_of(state).value): state for state in graph.state}

    def replacement(b: Builder, node: Node) -> list[Value] | None:
        if not isinstance(node, ops.Attention) or not node.past_key or not node.past_value:
            return None
        pairs = list(zip((node.past_key, node.past_value), node.outputs[1:]))
        are_ports = all(pair in states and pair[0].use_count == pair[1].use_count == 1 for pair in pairs)
        if not (are_ports and fits_sdpa(node, profile) and node.y.rank == 4 and node.y.shape[0] == 1):
            return node.expand(b)
        for pair in pairs:
            graph.output_of(states[pair]).is_opaque = True
        return None

    replace_nodes(graph, replacement)


def _add_state(graph: Graph, name: str, length: Dim, dtype: str, initial_length: int) -> tuple[Value, Output]:
    """A vector that grows. The caller sets the value of its output."""
    names = Names()
    for value in graph.inputs:
        names.claim(value.name)
    state = Value((length + initial_length,), dtype, names.claim(name))
    graph.inputs.append(state)
    graph.outputs.append(Output(state.name + NEXT, state))
    graph.state.append(State(state.name, state.name + NEXT, is_hidden=True, axis=0, initial_length=initial_length))
    return state, graph.outputs[-1]


def _keep_slots(graph: Graph) -> None:
    """SDPA cannot overwrite an entry of its cache, so a state tells which ones the source would have."""

    def replacement(b: Builder, node: Node) -> list[Value] | None:
        if not isinstance(node, CacheSlots) or dims.name_of(node.past) not in growing_symbols(graph):
            return None
        state, output = _add_state(graph, _SLOTS, node.past, "int64", initial_length=0)
        slots = b.concat([state, b.add(b.iota(node.tokens, "int64"), node.start)], 0)
        slots = b.apply(ops.Min, b.apply(ops.Max, slots, -1), slots.shape[0])  # for the analysis of integers
        is_old = b.apply(ops.Less, b.iota(slots.shape[0], "int64"), node.past)
        is_overwritten = b.op(ops.And, is_old, b.op(ops.GreaterOrEqual, slots, node.start))
        output.value = b.where(is_overwritten, -1, slots)
        note_detail(f'"{state.name}" is a further state in ncnn, which tells the padding in the caches from the tokens')
        return [output.value]

    replace_nodes(graph, replacement)


def _pad_growing_states(graph: Graph) -> None:
    link_consumers(graph)
    growing = growing_symbols(graph)
    joins = {
        join: state
        for state, join in cache_joins(graph).items()
        if join.x is graph.input_of(state)
        and join.x.use_count == 1
        and dims.name_of(join.x.shape[join.axis]) in growing
    }
    padded: dict[Value, Value] = {}

    def replacement(b: Builder, node: Node) -> list[Value] | None:
        if not isinstance(node, ops.Concat) or node not in joins:
            return None
        past, axis = node.x, node.axis
        past.shape = with_axis(past.shape, axis, past.shape[axis] + 1)
        whole = b.concat(node.inputs, axis)
        padded[result := b.slice(whole, axis, 1, whole.shape[axis])] = whole
        return [result]

    replace_nodes(graph, replacement)
    b = Builder(graph)
    for join, state in joins.items():
        output, b.origins = graph.output_of(state), join.origins
        output.value = padded.get(output.value) or after_first_entry(b, graph.input_of(state), output.value, join.axis)
        _starts_with_one_entry(graph, state)
    drop_dead_nodes(graph)


def _starts_with_one_entry(graph: Graph, state: State) -> None:
    graph.state[graph.state.index(state)] = replace(state, initial_length=1)
    graph.output_of(state).is_opaque = True
    note_detail("ncnn has no empty tensors, so a state that grows has one more entry at its start, which is not used")


def _count_cached_tokens(graph: Graph) -> None:
    """No layer can read the length of a cache. Where no input shows it either, a further state does."""
    decoder = graph.decoder
    if decoder is None or not (past := dims.symbols_in(decoder.past)):
        return
    caches = {graph.input_of(state) for state in graph.state if state.axis is not None and not state.initial_length}
    shown = dims.symbols_in([value.shape for value in graph.inputs if value not in caches])
    if past <= shown or all(
        past.isdisjoint(node.symbols()) for node in graph.nodes if not isinstance(node, ops.Native)
    ):
        return
    (counter, output), b = _add_state(graph, _COUNTER, decoder.past, "float32", initial_length=1), Builder(graph)
    b.origins = (Origin("input", counter.name, "Input"),)
    output.value = b.concat([counter, b.full(graph.input_named(decoder.tokens).shape[1:2], 0)], 0)
    note_detail(f'"{counter.name}" is a further state in ncnn, whose length counts the tokens so far, plus one')
