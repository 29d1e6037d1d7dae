"""Rules for attention over a batch of windows or sentences, whose mask ncnn's SDPA cannot broadcast.

SDPA takes one mask for all heads of all samples, or one for each. A position bias differs by head alone, and a
mask for padding or shifted windows by sample alone.
"""

from __future__ import annotations

from functools import reduce

from mconv.converters.ncnn.own_ops import Unfolded
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Shape
from mconv.ir.graph import Value
from mconv.passes.op_patterns import Attention, MatMul, Softmax
from mconv.passes.patterns import ANY, X, capture, only_use, rule
from mconv.passes.rewriter import Rewriter
from mconv.passes.rules.attention import fuse_attention
from mconv.passes.rules.factors import split_factor

_HEADS = 1  # the axis
_MAX_HEADS = 32
_MIN_KEYS_PER_FEATURE = 4  # from there on, copying the mask costs more than cutting the heads apart


@rule(MatMul(only_use(Softmax(X)).as_node("softmax"), capture("value")))
def join_masks(b: Rewriter, softmax: ops.Softmax, x: Value, value: Value) -> Value | None:
    """Several masks that are added to the scores in turn become one, so that the whole is attention."""
    if x.rank != 4 or value.rank != 4 or not (x.shape[0] == 1 or _is_worth_splitting(x.shape, value)):
        return None
    masks: list[Value] = []
    while x.use_count == 1 and (step := x.produced_by(ops.Add, ops.Reshape)):
        full = [each for each in step.operands() if _without_leading_ones(each.shape) == softmax.x.shape]
        if not full:
            return None
        x = full[0]
        masks += step.inputs[1:] if step.inputs[0] is x else step.inputs[:1]
    scores, scale = split_factor(x)
    product = scores.produced_by(ops.MatMul)
    if len(masks) < 2 or not product or max(x.use_count, scores.use_count) > 1 or scores.shape != softmax.x.shape:
        return None
    mask = b.seen.get(tuple(masks)) or _sum_at_run_time(b, masks)
    attention = fuse_attention.function(b, product, scale, mask, softmax, value)
    if attention and x.shape[0] == 1:  # the blocks of a transformer share the sum
        b.seen[tuple(masks)] = mask
    return attention


def _sum_at_run_time(b: Builder, masks: list[Value]) -> Value:
    alike: dict[Shape, Value] = {}
    for mask in (b.reshape(mask, _four_axes(mask)) for mask in masks):
        alike[mask.shape] = b.add(alike[mask.shape], mask) if mask.shape in alike else mask
    return reduce(b.add, (_unfolded(b, mask) for mask in alike.values()))


@rule(Attention(ANY, ANY, ANY, capture("mask")))
def split_heads(b: Builder, node: ops.Attention, mask: Value) -> Value | None:
    """One SDPA for each head needs no copies of the mask. Where they are cheap, they are made at run time."""
    if node.y.rank != 4 or 1 in node.y.shape[:2] or node.group_size > 1 or node.broadcasts_operands():
        return None
    terms = _terms(mask)
    if all(_four_axes(term)[:2] in ((1, 1), node.y.shape[:2]) for term in terms):
        return None
    if not _is_worth_splitting((*node.y.shape[:-1], node.key_count), node.value):
        return b.rebuild(node, *node.inputs[:3], _unfolded(b, mask), None, None) if mask.const else None
    count = node.y.shape[_HEADS]
    if not isinstance(count, int) or any(_four_axes(term)[_HEADS] not in (1, count) for term in terms):
        return None

    def by_head(x: Value) -> list[Value]:
        return [x] * count if _four_axes(x)[_HEADS] == 1 else b.split(x, count, -3)

    masks = [reduce(b.add, parts) for parts in zip(*map(by_head, terms))]
    operands = zip(*map(by_head, (node.query, node.key, node.value)), masks)
    return b.concat([b.rebuild(node, *each, None, None) for each in operands], _HEADS)


def _is_worth_splitting(scores: Shape, value: Value) -> bool:
    batch, heads, _, keys = scores
    is_few = isinstance(heads, int) and 1 < heads <= _MAX_HEADS
    return is_few and batch != 1 and dims.at_most(_MIN_KEYS_PER_FEATURE * value.shape[-1], keys)


def _terms(mask: Value) -> list[Value]:
    total = mask.produced_by(ops.Add)
    if not total or mask.const or mask.use_count > 1 or mask.shape in (total.left.shape, total.right.shape):
        return [mask]
    return [*_terms(total.left), *_terms(total.right)]


def _four_axes(x: Value) -> Shape:
    return ((1,) * 4 + x.shape)[-4:]


def _without_leading_ones(shape: Shape) -> Shape:
    return shape[-4:] if set(shape[:-4]) <= {1} else shape


def _unfolded(b: Builder, x: Value) -> Value:
    return b.op(Unfolded, x) if x.const else x


JOINING_RULES, SPLITTING_RULES = (join_masks,), (split_heads,)
