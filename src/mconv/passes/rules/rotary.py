"""The rule that fuses rotary position embedding."""

from __future__ import annotations

import numpy as np

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.passes.op_patterns import Add, Concat, Mul, Neg
from mconv.passes.patterns import X, capture, only_use, rule

_MAX_DEPTH = 8  # of the ops between the two equal halves and their use
_MAX_TABLE = 1 << 24  # elements of a constant that is read to compare its halves

_SECOND = capture("second")
_TURNED = only_use(Concat(Neg(_SECOND) | Mul(_SECOND, -1), capture("first"))).as_node("turned")


@rule(Add(only_use(Mul(X, capture("cos"))), only_use(Mul(_TURNED, capture("sin")))))
def fuse_rotary_embedding(
    b: Builder, x: Value, cos: Value, sin: Value, first: Value, second: Value, turned: ops.Concat
) -> Value | None:
    if x.dtype != "float32" or x.rank < 2 or turned.axis != x.rank - 1 or not _are_halves(x, first, second):
        return None
    if any(table.shape[-1:] != x.shape[-1:] for table in (cos, sin)):
        return None
    half_cos, half_sin = _one_half(b, cos, _MAX_DEPTH), _one_half(b, sin, _MAX_DEPTH)
    return b.op(ops.RotaryEmbedding, x, half_cos, half_sin) if half_cos and half_sin else None


def _are_halves(x: Value, first: Value, second: Value) -> bool:
    width, axis = x.shape[-1], x.rank - 1
    if not isinstance(width, int) or width % 2:
        return False
    if split := first.produced_by(ops.Split):
        return split.x is x and split.axis == axis and split.outputs == [first, second] and first.shape == second.shape
    cuts = [half.produced_by(ops.Slice) for half in (first, second)]
    found = [cut and (cut.x, cut.axis, cut.start, cut.stop, cut.step) for cut in cuts]
    return found == [(x, axis, 0, width // 2, 1), (x, axis, width // 2, width, 1)]


def _one_half(b: Builder, table: Value, depth: int) -> Value | None:
    """The first half of the last axis, if the second is sure to equal it."""
    half, node = table.shape[-1] // 2, table.producer
    if table.const is not None:
        if table.const.size > _MAX_TABLE:
            return None
        first, second = np.split(table.array(), 2, -1)
        return b.slice(table, -1, 0, half) if np.array_equal(first, second) else None
    if node is None or not depth:
        return None
    if isinstance(node, ops.Concat):
        return node.x if node.axis == table.rank - 1 and node.inputs == [node.x, node.x] else None
    if node.x.shape[-1:] != table.shape[-1:] or not _keeps_last_axis(node):
        return None
    inner = _one_half(b, node.x, depth - 1)
    if inner and isinstance(node, ops.Reshape | ops.Expand):
        return b.rebuild(node, inner, shape=(*table.shape[:-1], half))
    return inner and b.rebuild(node, inner, *node.inputs[1:])


def _keeps_last_axis(node: ops.Node) -> bool:
    """Whether an op treats all entries along the last axis of its first input alike, and leaves them in place."""
    if isinstance(node, ops.Elementwise):
        return all(value.shape[-1:] in ((), (1,)) for value in node.inputs[1:])
    if isinstance(node, ops.Gather | ops.Slice):
        return node.axis != node.x.rank - 1
    return isinstance(node, ops.Reshape | ops.Expand)


RULES = (fuse_rotary_embedding,)
