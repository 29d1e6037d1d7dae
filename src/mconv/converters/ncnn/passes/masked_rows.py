"""Keeps softmax finite in fp16 on a row whose entries are all masked, where the mask's constant becomes -inf.

Softmax ignores a shift, so each row of the mask is shifted until its greatest entry is 0.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mconv.analysis.state import values_from
from mconv.analysis.uses import link_consumers
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import FP16_MAX
from mconv.ir.graph import Graph, Value
from mconv.ir.node import Node
from mconv.passes.rewriter import Rewriter, sweep

_ABSORBING = 1e9  # added to this, float32 loses every score below 32
_MAX_DEPTH = 8  # of the ops that make a mask


def open_fully_masked_rows(graph: Graph) -> None:
    if graph.decoder and graph.decoder.mask:
        _open_in_decoder(graph, graph.decoder.mask, graph.decoder.tokens)
    elif any(_takes_mask(node) for node in graph.nodes):
        sweep(graph, _opened)


def _open_in_decoder(graph: Graph, mask_name: str, tokens: str) -> None:
    """Padding at the start of a prompt may see no token. Its results mean nothing, but a NaN would fill the cache."""
    masks = values_from(graph, graph.input_named(mask_name)) - values_from(graph, graph.input_named(tokens))
    users: set[Node] = {node for node in graph.nodes if isinstance(node, ops.Attention)}
    for node in graph.nodes:
        if isinstance(node, ops.Softmax) and node.axis == node.y.rank - 1:
            users.update(filter(None, [node.x.produced_by(ops.Add)]))
    b, nodes, shifted = Builder(graph), graph.nodes, dict[Value, Value]()
    link_consumers(graph)
    graph.nodes = []
    for node in nodes:
        if node in users and (isinstance(node, ops.Attention) or node.y.use_count == 1):
            added = [node.mask] if isinstance(node, ops.Attention) else node.inputs
            for mask in (value for value in added if value and value in masks and value not in shifted):
                b.origins = (mask.producer or node).origins
                finite = b.clip(mask, -FP16_MAX)
                shifted[mask] = b.sub(finite, b.reduce(ops.ReduceMax, finite, [-1]))
            node.inputs = [shifted.get(value, value) for value in node.inputs]
        graph.nodes.append(node)


def _takes_mask(node: Node) -> bool:
    if isinstance(node, ops.Attention):
        return bool(node.mask and node.mask.const is None and node.mask.rank and _is_masked(node.mask))
    return isinstance(node, ops.Softmax) and (_is_masked(node.x) or bool(_minus_infinity_in(node.x)))


def _minus_infinity_in(x: Value) -> Value | None:
    """The source has NaN in a row of it, which a later Where may drop. ncnn's Where would not."""
    choice = x.produced_by(ops.Where)
    return next((value for value in choice.inputs[1:] if value.splat_value() == -np.inf), None) if choice else None


def _is_masked(x: Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether it is made from a constant that absorbs any score, and is still finite."""
    if x.const is not None:
        sizes = (np.abs(chunk) for chunk in x.const.chunks() if x.dtype == "float32")
        return any(((each >= _ABSORBING) & (each < np.inf)).any() for each in sizes)
    node = x.producer
    if isinstance(node, ops.Clip):
        return -np.inf < node.low <= -_ABSORBING
    is_plain = node and (node.moves_elements or isinstance(node, ops.Add | ops.Sub | ops.Mul | ops.Where | ops.Cast))
    return bool(depth and node and is_plain and any(_is_masked(value, depth - 1) for value in node.operands()))


def _opened(b: Rewriter, node: Node) -> Value | None:
    """The source gives such a row equal shares, as its mask absorbs the scores. So they are made equal there."""
    if not _takes_mask(node):
        return None
    if isinstance(node, ops.Attention):
        return _opened_attention(b, node)
    assert isinstance(node, ops.Softmax)
    last = node.x.produced_by(ops.Add, ops.Where)
    if (
        not last
        or len(
            masks := [value for value in last.operands() if _is_masked(value) or value is _minus_infinity_in(node.x)]
        )
        != 1
    ):
        return None
    (mask,) = masks
    if isinstance(last, ops.Where):
        if (mask.splat_value() or 0) >= 0:
            return None
        lowest = b.full(mask.shape, -FP16_MAX)
        return b.rebuild(node, b.rebuild(last, *(lowest if x is mask else x for x in last.inputs)))
    axis, (scores,) = node.axis - node.x.rank, (x for x in last.operands() if x is not mask)
    if mask.const is not None or mask.rank < -axis:
        return None
    shifted, is_open = _shifted(b, mask, [axis])
    b.origins = last.origins
    opened = b.add(b.mul(scores, is_open), shifted)
    b.origins = node.origins
    return b.rebuild(node, opened)


def _opened_attention(b: Rewriter, node: ops.Attention) -> Value:
    """A query of 0 has equal scores. So have equal keys, which leave the block fit for MultiHeadAttention."""
    assert node.mask
    moves = node.key.steps_back(ops.Reshape, ops.Transpose)
    projection = node.key.before(ops.Reshape, ops.Transpose).produced_by(ops.Linear)
    query, key = node.query, node.key
    if projection and _has_one_row(node.mask) and _keeps_features(moves, projection):
        shifted, is_open = _shifted(b, node.mask, range(-node.mask.rank, 0))
        b.origins = projection.origins
        key = b.rebuild(projection, b.mul(projection.x, b.reshape(is_open, (1,))), *projection.inputs[1:])
        for move in reversed(moves):
            key = b.rebuild(move, key)
    else:
        shifted, is_open = _shifted(b, node.mask, [-1])
        b.origins = node.origins
        query = b.mul(query, is_open)
    b.origins = node.origins
    return b.rebuild(node, query, key, node.value, shifted, *node.inputs[4:])


def _has_one_row(x: Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether all its rows are the same, as those of a padding mask are."""
    if dims.product(x.shape[:-1]) == 1:
        return True
    node = x.produced_by(ops.Expand, ops.Add, ops.Sub, ops.Mul, ops.Where, ops.Cast, ops.Clip)
    return bool(depth and node and all(_has_one_row(value, depth - 1) for value in node.operands()))


def _keeps_features(moves: Sequence[Node], projection: ops.Linear) -> bool:
    """Whether the moves only split the heads, so that each key comes from one row of the projection."""
    if len(moves) != 2 or not isinstance(swap := moves[0], ops.Transpose) or swap.x.rank < 3:
        return False
    rank = swap.x.rank
    return swap.perm[-2:] == (rank - 3, rank - 1) and dims.product(swap.x.shape[-2:]) == projection.y.shape[-1]


def _shifted(b: Rewriter, mask: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mask with a peak of 0 along these axes, and 1 or 0 for whether it has let anything through there."""
    key = mask, *axes
    if key not in b.seen:
        b.origins = mask.producer.origins if mask.producer else b.origins
        peak = b.reduce(ops.ReduceMax, mask, axes)
        b.seen[key] = b.clip(b.sub(mask, peak), -FP16_MAX, 0)
        b.seen[*key, "open"] = b.cast(b.apply(ops.Greater, peak, -_ABSORBING / 2), "float32")
    return b.seen[key], b.seen[*key, "open"]
