"""Rules that fuse scaled dot-product attention."""

from __future__ import annotations

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.ops.windows import LOWEST
from mconv.passes.op_patterns import Add, Attention, IsNaN, MatMul, Softmax, Where
from mconv.passes.patterns import capture, only_use, rule
from mconv.passes.rewriter import Rewriter
from mconv.passes.rules.factors import Scaled, split_factor

_MAX_MOVES = 3  # the Reshapes and Transposes that split the heads

_SCORES = Scaled(only_use(MatMul.as_node("product")), "scale")
_SOFTMAX = Softmax(_SCORES | Add(_SCORES, capture("mask"))).as_node("softmax")


@rule(MatMul(only_use(_SOFTMAX), capture("value")))
def fuse_attention(
    b: Rewriter, product: ops.MatMul, scale: float, mask: Value | None, softmax: ops.Softmax, value: Value
) -> Value | None:
    if not _is_attention(b, product, softmax, value):
        return None
    return b.op(ops.Attention, product.left, b.move_axis(product.right, -1, -2), value, mask, scale=scale)


@rule(MatMul(only_use(Where(IsNaN(capture("weights")), 0, _SOFTMAX.as_value("weights"))), capture("value")))
def fuse_guarded_attention(
    b: Rewriter, product: ops.MatMul, scale: float, mask: Value | None, softmax: ops.Softmax, value: Value
) -> Value | None:
    """PyTorch turns the NaN of a query that may see no key into 0."""
    if not _is_attention(b, product, softmax, value):
        return None
    query, key = product.left, b.move_axis(product.right, -1, -2)
    if mask is None:
        return b.op(ops.Attention, query, key, value, scale=scale)
    is_visible = b.cast(b.apply(ops.GreaterOrEqual, mask, LOWEST), "float32")
    sees_any_key = b.reduce(ops.ReduceMax, is_visible, [-1])
    return b.mul(b.op(ops.Attention, query, key, value, b.clip(mask, LOWEST), scale=scale), sees_any_key)


def _is_attention(b: Rewriter, product: ops.MatMul, softmax: ops.Softmax, value: Value) -> bool:
    return (
        softmax.axis == softmax.y.rank - 1
        and b.uses[softmax.x] <= 1
        and product.y.shape[-2:] == softmax.y.shape[-2:]
        and product.left.rank == product.right.rank == value.rank
    )


@rule(Attention)
def fold_attention_scales(b: Builder, node: ops.Attention) -> Value | None:
    query, query_factor = _split_factor_past_moves(b, node.query, _MAX_MOVES)
    key, key_factor = _split_factor_past_moves(b, node.key, _MAX_MOVES)
    if query is node.query and key is node.key:
        return None
    return b.rebuild(node, query, key, node.value, node.mask, scale=node.scale * query_factor * key_factor)


def _split_factor_past_moves(b: Builder, value: Value, max_moves: int) -> tuple[Value, float]:
    unscaled, factor = split_factor(value)
    move = value.produced_by(ops.Reshape, ops.Transpose)
    if not move or not max_moves:
        return unscaled, factor
    unscaled, factor = _split_factor_past_moves(b, move.x, max_moves - 1)
    if unscaled is move.x:
        return value, factor
    return b.rebuild(move, unscaled), factor
