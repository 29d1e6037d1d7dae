"""Rules that fuse scaled dot-product attention."""

from __future__ import annotations

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.ops.attention import attention_or_zero
from mconv.passes.op_patterns import Add, Attention, Expand, IsNaN, MatMul, Reshape, Softmax, Tile, Where
from mconv.passes.patterns import ANY, Pattern, capture, only_use, optional, rule
from mconv.passes.rules.factors import Scaled, split_factor

_MAX_MOVES = 3  # the Reshapes and Transposes that split the heads

_SCORES = Scaled(only_use(MatMul.as_node("product")), "scale")
_SOFTMAX = Softmax(_SCORES | Add(_SCORES, capture("mask"))).as_node("softmax")


@rule(MatMul(only_use(_SOFTMAX), capture("value")))
def fuse_attention(
    b: Builder, product: ops.MatMul, scale: float, mask: Value | None, softmax: ops.Softmax, value: Value
) -> Value | None:
    if not _is_attention(b, product, softmax, value):
        return None
    return b.op(ops.Attention, product.left, b.move_axis(product.right, -1, -2), value, mask, scale=scale)


@rule(MatMul(only_use(Where(IsNaN(capture("weights")), 0, _SOFTMAX.as_value("weights"))), capture("value")))
def fuse_guarded_attention(
    b: Builder, product: ops.MatMul, scale: float, mask: Value | None, softmax: ops.Softmax, value: Value
) -> Value | None:
    """PyTorch turns the NaN of a query that may see no key into 0."""
    if not _is_attention(b, product, softmax, value):
        return None
    return attention_or_zero(b, product.left, b.move_axis(product.right, -1, -2), value, mask, scale)


def _is_attention(b: Builder, product: ops.MatMul, softmax: ops.Softmax, value: Value) -> bool:
    return (
        softmax.axis == softmax.y.rank - 1
        and softmax.x.use_count <= 1
        and product.y.shape[-2] == softmax.y.shape[-2]
        # A mask of another length must broadcast to that of the keys, if the values have that length too.
        and product.y.shape[-1] in (softmax.y.shape[-1], *value.shape[-2:-1])
        and product.left.rank == product.right.rank == value.rank
    )


@rule(Attention)
def fold_attention_scales(b: Builder, node: ops.Attention) -> Value | None:
    query, query_factor = _split_factor_past_moves(b, node.query, _MAX_MOVES)
    key, key_factor = _split_factor_past_moves(b, node.key, _MAX_MOVES)
    if query is node.query and key is node.key:
        return None
    return b.rebuild(node, query, key, *node.inputs[2:], scale=node.scale * query_factor * key_factor)


def _split_factor_past_moves(b: Builder, value: Value, max_moves: int) -> tuple[Value, float]:
    unscaled, factor = split_factor(value)
    move = value.produced_by(ops.Reshape, ops.Transpose)
    if not move or not max_moves:
        return unscaled, factor
    unscaled, factor = _split_factor_past_moves(b, move.x, max_moves - 1)
    if unscaled is move.x:
        return value, factor
    return b.rebuild(move, unscaled), factor


def _repeated_heads(name: str) -> Pattern:
    return Reshape((Expand(Reshape(capture(name))) | Tile(Reshape(capture(name)))).as_node(f"{name}_copies"))


@rule(Attention(ANY, _repeated_heads("key"), _repeated_heads("value"), optional(ANY)))
def group_query_heads(
    b: Builder, node: ops.Attention, key: Value, value: Value, key_copies: ops.Node, value_copies: ops.Node
) -> Value | None:
    """Exporters copy each head of the keys and values for all the queries that share it."""
    if node.group_size != 1 or node.query.rank < 3 or node.key.shape[-3:-2] != node.query.shape[-3:-2]:
        return None
    for shared, copies, repeated in ((key, key_copies, node.key), (value, value_copies, node.value)):
        if shared.rank < 3 or shared.rank + 1 != copies.y.rank or not dims.is_static(copies.y.shape[-4:-2]):
            return None
        outer, heads, count, inner = shared.shape[:-3], shared.shape[-3], copies.y.shape[-3], shared.shape[-2:]
        wanted = [(*outer, heads, 1, *inner), (*outer, heads, count, *inner), (*outer, heads * count, *inner)]
        if [copies.x.shape, copies.y.shape, repeated.shape] != wanted:
            return None
    if key.shape[-3] != value.shape[-3] or node.key.shape[-3] != node.value.shape[-3]:
        return None
    return b.rebuild(node, node.query, key, value, *node.inputs[3:])


RULES = (fuse_attention, fuse_guarded_attention, fold_attention_scales, group_query_heads)
