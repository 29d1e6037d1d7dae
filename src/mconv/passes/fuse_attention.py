"""Recognises scaled dot-product attention."""

from __future__ import annotations

from mconv.ir import ops
from mconv.ir.graph import Value
from mconv.ir.ops.windows import LOWEST
from mconv.passes.fuse_activations import scaled
from mconv.passes.rewrite import Rewriter, both_orders, rule


@rule(ops.MatMul)
def recognize_attention(b: Rewriter, node: ops.MatMul) -> Value | None:
    shares, v = node.inputs
    guarded = _without_nan_guard(b, shares)
    softmax = guarded.produced_by(ops.Softmax) if guarded else b.single_use_producer(shares, ops.Softmax)
    if not softmax or softmax.axis != shares.rank - 1 or b.uses[softmax.x] > 1:
        return None
    masking = softmax.x.produced_by(ops.Add)
    for scores, mask in both_orders(masking) if masking else [(softmax.x, None)]:
        plain, scale = scaled(scores)
        product = b.single_use_producer(plain, ops.MatMul)
        if product and plain.shape[-2:] == shares.shape[-2:] and product.x.rank == product.inputs[1].rank == v.rank:
            q, k = product.x, b.move_axis(product.inputs[1], -1, -2)
            if not guarded or not mask:
                return b.op(ops.Attention, q, k, v, mask, scale=scale)
            sees_any = b.reduce(ops.ReduceMax, b.cast(b.apply(ops.GreaterOrEqual, mask, LOWEST), "float32"), [-1])
            return b.mul(b.op(ops.Attention, q, k, v, b.clip(mask, LOWEST), scale=scale), sees_any)
    return None


def _without_nan_guard(b: Rewriter, shares: Value) -> Value | None:
    """PyTorch turns the NaN of a query that may see no key into 0."""
    guard = b.single_use_producer(shares, ops.Where)
    test = guard and guard.x.produced_by(ops.IsNaN)
    if (
        guard
        and test
        and guard.inputs[1].splat_value() == 0
        and guard.inputs[2] is test.x
        and test.x.produced_by(ops.Softmax)
    ):
        return test.x
    return None


@rule(ops.Attention)
def fold_scales(b: Rewriter, node: ops.Attention) -> Value | None:
    (q, q_factor), (k, k_factor) = (_unscaled(b, value) for value in node.inputs[:2])
    if [q, k] == node.inputs[:2]:
        return None
    return b.rebuild(node, q, k, node.value, node.mask, scale=node.scale * q_factor * k_factor)


def _unscaled(b: Rewriter, value: Value, reach: int = 3) -> tuple[Value, float]:
    """The factor may also stand before the steps that split the heads."""
    plain, factor = scaled(value)
    if plain is value and reach and (move := value.produced_by(ops.Reshape, ops.Transpose)):
        inner, factor = _unscaled(b, move.x, reach - 1)
        plain = value if inner is move.x else b.rebuild(move, inner)
    return plain, factor
