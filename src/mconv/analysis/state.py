"""Finds the state that a source shows as ports, such as "past" and "present", and the inputs of a decoder."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Decoder, Graph, Output, State, Value
from mconv.ir.node import Node, Type
from mconv.ir.ops.indexing import table_sizes

NEXT = ".next"  # mconv's suffix for the output of a state that the source hides
_STATE_WORDS = re.compile("state|cache|past", re.IGNORECASE)


class CacheSlots(Node):
    """For each entry of a cache that is only appended to, its slot in one that is written from `start` on.

    An entry that has been overwritten gets -1. This takes a state of its own.
    """

    start: Value
    _: KW_ONLY
    past: Dim
    tokens: Dim

    def infer(self, b: object) -> Type:
        return (self.past + self.tokens,), "int64"


def stored_or_initial(b: Builder, state: Value, initial: Value, axis: int) -> Value:
    """What a state holds after its first entry, or `initial` while that is all it has. So no tensor is ever empty."""
    stored, count = state.shape[axis] - 1, initial.shape[axis]
    start, length = dims.minimum(stored, 1) * (count + 1), dims.maximum(stored, count * (1 - stored))
    length = dims.maximum(length, 1) if dims.at_most(1, count) else length
    return b.slice(b.concat([initial, state], axis), axis, start, start + length)


def after_first_entry(b: Builder, state: Value, value: Value, axis: int) -> Value:
    return b.concat([b.slice(state, axis, 0, 1), value], axis)


def output_names_for(name: str) -> list[str]:
    """The names that exporters give to the output which belongs to a state input."""
    names = [name + NEXT]
    if _STATE_WORDS.search(name):
        stem = re.sub("^in(put)?_|_in(put)?$", "", name)
        names += [re.sub("past(_key_values)?", "present", name), name.replace("past", "present"), name + "N"]
        for word in ("out", "output", "new", "next"):
            names += [f"{word}_{stem}", f"{stem}_{word}"]
    return [other for other in names if other != name]


def find_visible_state(graph: Graph, initial_length: int) -> None:
    """Adds the pairs of ports that are state by their names, as a cache of attention, or in a recurrent layer.

    One that grows starts with `initial_length`, which is 1 in a format without empty tensors.
    """
    taken = {state.input for state in graph.state}
    inputs = [value for value in graph.inputs if value.name not in taken]
    outputs = {output.name: output for output in graph.outputs}
    found = [(value, outputs[name]) for value in inputs for name in output_names_for(value.name) if name in outputs]
    for output in graph.outputs:
        if (value := _recurrent_start(output.value) or _attention_cache(graph, output.value)) and value in inputs:
            found.append((value, output))
    for value, output in found:
        if all(value.name != state.input and output.name != state.output for state in graph.state):
            graph.state += _as_state(value, output, initial_length)
    order = {value.name: at for at, value in enumerate(graph.inputs)}
    graph.state.sort(key=lambda state: order[state.input])


def _as_state(value: Value, output: Output, initial_length: int) -> list[State]:
    """Nothing unless the output fits the input. A branch may give a placeholder, as optimum's merged decoders do."""
    result = output.value
    may_be_placeholder = _unmoved(result).produced_by(ops.If) and not output.name.endswith(NEXT)
    if result is value or may_be_placeholder or (value.dtype, value.rank) != (result.dtype, result.rank):
        return []
    changing = [axis for axis in range(value.rank) if value.shape[axis] != result.shape[axis]]
    if any(isinstance(value.shape[axis], int) and isinstance(result.shape[axis], int) for axis in changing):
        return []
    growing = [axis for axis in changing if not isinstance(value.shape[axis], int) and (axis or value.rank == 1)]
    if (joined := _unmoved(result).produced_by(ops.Concat)) and joined.axis in growing:
        growing = changing = [joined.axis]
    if any(dims.at_most(value.shape[axis] + 1, result.shape[axis]) for axis in changing if axis not in growing):
        return []
    return [State(value.name, output.name, False, growing[-1] if growing else None, initial_length)]


def _unmoved(value: Value) -> Value:
    return value.before(ops.Reshape, ops.Cast)


def _recurrent_start(result: Value) -> Value | None:
    """What the recurrent layer starts from whose last state this is."""
    result = _unmoved(result)
    layer = result.produced_by(ops.Recurrent)
    if not layer or result is layer.y:
        return None
    start = layer.initial_states()[layer.outputs.index(result) - 1]
    return start and _unmoved(start)


def _attention_cache(graph: Graph, result: Value) -> Value | None:
    """The input that this result extends, if attention reads the two together."""
    picked = result.produced_by(ops.Gather)  # new entries may take the place of padding
    joined = (_unmoved(picked.x) if picked else result).produced_by(ops.Concat)
    if not joined or result.rank < 4 or joined.x.producer or not dims.name_of(joined.x.shape[joined.axis]):
        return None
    readers = _depending_on(graph, [result], only=(ops.Reshape, ops.Transpose, ops.Expand, ops.Mul))
    return joined.x if any(isinstance(node, ops.MatMul | ops.Attention) for node in readers) else None


def _depending_on(graph: Graph, values: Iterable[Value], only: tuple[type[Node], ...] = (Node,)) -> Iterator[Node]:
    """The nodes that take these values, or what the given ops make of them."""
    reached = set(values)
    for node in graph.nodes:
        if not reached.isdisjoint(node.operands()):
            yield node
            if isinstance(node, only):
                reached.update(node.outputs)


def values_from(graph: Graph, start: Value) -> set[Value]:
    """A value, and all whose content depends on it."""
    return {start, *(value for node in _depending_on(graph, [start]) for value in node.outputs)}


def _values_behind(graph: Graph, values: Iterable[Value]) -> set[Value]:
    reached = set(values)
    for node in reversed(graph.nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(node.operands())
    return reached


def _inputs_behind(graph: Graph, values: Iterable[Value]) -> list[Value]:
    reached = _values_behind(graph, values)
    return [value for value in graph.inputs if value in reached]


def before_reordering(cache: Value) -> Value:
    """A cache as it comes in, before its type is widened and beam search has picked its rows."""
    return cache.before(ops.Cast, ops.Gather, where=lambda step: not (isinstance(step, ops.Gather) and step.axis))


def cache_joins(graph: Graph) -> dict[State, ops.Concat]:
    """The states to which each call appends, each with the node that does so."""
    growing = {graph.input_of(state): state for state in graph.state if state.axis is not None}
    joins: dict[State, ops.Concat] = {}
    if not growing:
        return joins
    for node in graph.nodes:
        state = growing.get(before_reordering(node.x)) if isinstance(node, ops.Concat) else None
        if state and isinstance(node, ops.Concat) and node.axis == state.axis:
            joins[state] = node
    return joins


def find_decoder(graph: Graph) -> Decoder | None:
    """What the inputs mean, if the model attends to caches that grow by one entry for each of its tokens."""
    joins = cache_joins(graph)
    followers = _depending_on(graph, [join.y for join in joins.values()])
    attention = next((node for node in followers if isinstance(node, ops.Softmax | ops.Attention)), None)
    if attention is None:
        return None
    behind = _values_behind(graph, attention.outputs)
    state, first = next(pair for pair in joins.items() if pair[1].y in behind)
    # A sliding window does not count the tokens so far.
    whole = (pair for pair in joins.items() if _added(pair[1]) == _added(first) and _window(graph, *pair) is None)
    state, longest = next(whole, (state, first))
    carried = {graph.input_of(each) for each in graph.state}
    # The first attention of a decoder is to its own tokens, so nothing of an encoder comes before it.
    seen = [value for value in graph.inputs if value in behind and value not in carried]
    in_keys = _inputs_behind(graph, first.inputs[1:])
    tokens = _tokens(graph, [value for value in seen if value in in_keys])
    if tokens is None:
        return None
    reordering = first.x.produced_by(ops.Gather)
    beams = _inputs_behind(graph, [reordering.indices]) if reordering else []
    others = [value for value in seen if value is not tokens and value not in beams and value.rank]
    angles = _inputs_behind(graph, [value for value in behind if value.produced_by(ops.Cos)])
    # Some models count their positions from the mask, so names come before uses.
    masks = [value for value in others if value.rank > 1 and "mask" in value.name.lower()]
    positions = [value for value in others if value not in masks and (value in angles or "pos" in value.name.lower())]
    masks += [value for value in others if value.rank > 1 and value not in (*in_keys, *positions)]
    masks += [value for value in graph.inputs if value.rank == 2 and graph.required_values.get(value.name) == 1]
    return Decoder(
        tokens.name,
        past=longest.x.shape[longest.axis] - state.initial_length,
        mask=masks[0].name if masks else "",
        positions=tuple(value.name for value in positions),
        beams=beams[0].name if beams else "",
    )


def _added(join: ops.Concat) -> Dim:
    return join.y.shape[join.axis] - join.x.shape[join.axis]


def _tokens(graph: Graph, candidates: Sequence[Value]) -> Value | None:
    """The embeddings, or else the ids into the largest table."""
    tables = table_sizes(graph)
    embeddings = [value for value in candidates if value.rank == 3 and is_float(value.dtype)]
    ids = [value for value in candidates if value.rank == 2 and value.dtype in ("int32", "int64")]
    ids = [value for value in ids if not re.search("pos|mask", value.name, re.IGNORECASE)]
    return embeddings[0] if embeddings else max(ids, key=lambda value: tables.get(value, 0), default=None)


def decoder_sizes(graph: Graph, decoder: Decoder, is_for_ncnn: bool) -> dict[str, Dim]:
    """Ties the sizes of a decoder's inputs to three: the batch, the new tokens and the cached ones, which may be 0."""
    inputs = {value.name: value for value in graph.inputs}
    batch, length = inputs[decoder.tokens].shape[:2]
    name = dims.name_of(dims.split_offset(decoder.past)[0])
    if name is None:
        return {}
    limits = [dims.bounds(decoder.past)[1], *(_last_positions(graph, decoder.past) if is_for_ncnn else ())]
    past = dims.symbol(re.sub(r"^past\d+$", "past", name), 0, min(limits))
    ties: list[tuple[Dim, Dim]] = []
    lengths = [length, *(inputs[name].shape[-1] for name in (*decoder.positions, decoder.mask) if name)]
    windows: dict[Dim, Dim] = {}
    for state, join in cache_joins(graph).items():
        own, added = join.x.shape[join.axis], _added(join)
        if (kept := _window(graph, state, join)) is not None:
            is_past = own - state.initial_length == decoder.past
            first = past + state.initial_length if is_past else _may_be_empty(own, state)
            ties.append((own, windows.setdefault(kept, first)))
        elif added == length or dims.symbols_in(added) & dims.symbols_in(lengths):  # not so for the keys of an encoder
            ties.append((own, past + state.initial_length))
    for state in graph.state:
        size = graph.input_of(state).shape[state.axis] if state.axis is not None else 0
        ties.append((size, _may_be_empty(size, state)))
    ties += [(inputs[name].shape[-1], length) for name in decoder.positions]
    counts_all = all(
        join.x.shape[join.axis] - state.initial_length != decoder.past for state, join in sliding_caches(graph)
    )
    if decoder.mask and counts_all and (is_for_ncnn or not _is_only_counted(graph, decoder)):
        ties.append((inputs[decoder.mask].shape[-1], past + length))
    ties += [(value.shape[0], batch) for value in graph.inputs if value.rank > 1 or value.name == decoder.beams]
    free = dims.symbols_in((batch, length))
    return {symbol: size for dim, size in reversed(ties) if (symbol := dims.name_of(dim)) and symbol not in free}


def _last_positions(graph: Graph, past: Dim) -> Iterator[int]:
    """The last row of each table that is sliced from `past` on. A later slice is empty, which ncnn cannot hold."""
    for node in graph.nodes:
        if isinstance(node, ops.Slice) and node.x.const and node.step == 1:
            rows = node.x.const.shape[node.axis]
            if node.start == dims.minimum(past, rows):
                yield rows - 1


def _may_be_empty(size: Dim, state: State) -> Dim:
    name = dims.name_of(size)
    return dims.symbol(name, 0, dims.bounds(size)[1]) if name and not state.initial_length else size


def _window(graph: Graph, state: State, join: ops.Concat) -> Dim | None:
    """The next length of a cache that is cut to a sliding window, in one formula for all with the same window."""
    kept, name = graph.output_of(state).value, dims.name_of(join.x.shape[join.axis])
    is_cut = _unmoved(kept).produced_by(ops.Slice, ops.Concat) and kept.rank == join.y.rank
    if not name or not is_cut or kept.shape[join.axis] == join.y.shape[join.axis]:
        return None
    return dims.substitute(kept.shape[join.axis], {name: dims.symbol("#cached", 0)})


def sliding_caches(graph: Graph) -> list[tuple[State, ops.Concat]]:
    """The caches that keep only their latest entries, each with the node that appends to it."""
    return [pair for pair in cache_joins(graph).items() if _window(graph, *pair) is not None]


def _is_only_counted(graph: Graph, decoder: Decoder) -> bool:
    """Whether the mask only gives lengths. The cache may then be a buffer of any greater length."""
    return graph.required_values.get(decoder.mask) == 1


def sizes_while_growing(graph: Graph) -> dict[str, Dim]:
    """The sizes that the model leaves free, but that follow from the tokens in the first steps of a generation."""
    decoder = graph.decoder
    if decoder is None:
        return {}
    pairs = [(join.x.shape[join.axis], decoder.past + state.initial_length) for state, join in sliding_caches(graph)]
    tokens = graph.input_named(decoder.tokens)
    if decoder.mask:
        pairs.append((graph.input_named(decoder.mask).shape[-1], decoder.past + tokens.shape[1]))
    own = dims.symbols_in((decoder.past, tokens.shape))
    return {name: size for free, size in pairs if (name := dims.name_of(free)) and name not in own}
