"""Rules that remove steps which cancel out or do nothing."""

from __future__ import annotations

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.dtypes import is_float, numpy_type
from mconv.ir.graph import Value
from mconv.ir.ops.movement import BlockMode
from mconv.ir.ops.windows import LOWEST
from mconv.passes.rewrite import Rewriter, both_orders, rule


@rule(ops.Reshape)
def join_reshapes(b: Rewriter, node: ops.Reshape) -> Value | None:
    if node.x.shape == node.shape:
        return node.x
    first = node.x.produced_by(ops.Reshape)
    return b.reshape(first.x, node.shape) if first else None


@rule(ops.Transpose)
def join_transposes(b: Rewriter, node: ops.Transpose) -> Value | None:
    first = node.x.produced_by(ops.Transpose)
    return b.transpose(first.x, [first.perm[axis] for axis in node.perm]) if first else None


@rule(ops.Transpose)
def share_transposes(b: Rewriter, node: ops.Transpose) -> Value | None:
    first = b.seen.setdefault((node.x, node.perm), node.y)
    return None if first is node.y else first


@rule(ops.Cast)
def join_casts(b: Rewriter, node: ops.Cast) -> Value | None:
    first = node.x.produced_by(ops.Cast)
    if first and node.x.dtype != "bfloat16" and np.can_cast(numpy_type(first.x.dtype), numpy_type(node.x.dtype)):
        return b.cast(first.x, node.to)
    return None


@rule(ops.Add, ops.Sub, ops.Mul, ops.Div)
def drop_neutral_operand(b: Rewriter, node: ops.Add | ops.Sub | ops.Mul | ops.Div) -> Value | None:
    for x, other in both_orders(node) if isinstance(node, ops.Add | ops.Mul) else [node.inputs]:
        if x.shape == node.y.shape and other.splat_value() == (isinstance(node, ops.Mul | ops.Div)):
            return x
    return None


@rule(ops.Clip)
def join_clips(b: Rewriter, node: ops.Clip) -> Value | None:
    first = b.single_use_producer(node.x, ops.Relu, ops.Clip)
    if not first or node.x.dtype != "float32":
        return None
    low, high = (first.low, first.high) if isinstance(first, ops.Clip) else (0.0, np.inf)
    low, high = max(low, node.low), min(high, node.high)
    return b.clip(first.x, low, high) if low <= high else None


@rule(ops.Pow)
def spell_out_power(b: Rewriter, node: ops.Pow) -> Value | None:
    x, exponent = node.x, node.inputs[1].splat_value()
    if x.shape != node.y.shape or not is_float(x.dtype):
        return None
    if exponent == 2:
        return b.mul(x, x)
    if exponent in (0.5, -0.5):
        x, exponent = b.op(ops.Sqrt, x), exponent * 2
    return x if exponent == 1 else b.op(ops.Reciprocal, x) if exponent == -1 else None


@rule(ops.Mul)
def divide_instead_of_inverting(b: Rewriter, node: ops.Mul) -> Value | None:
    for x, other in both_orders(node):
        inverse = other.produced_by(ops.Reciprocal, ops.Div)
        if (
            inverse
            and is_float(x.dtype)
            and (isinstance(inverse, ops.Reciprocal) or inverse.x.splat_value() == 1)
            and inverse.inputs[-1].shape == other.shape
        ):
            return b.div(x, inverse.inputs[-1]) if b.single_use_producer(other, type(inverse)) else None
    return None


@rule(ops.Equal)
def find_fully_masked_rows(b: Rewriter, node: ops.Equal) -> Value | None:
    """Some runtimes give the lowest finite number as the maximum of a row of -inf."""
    for peak, other in both_orders(node):
        if (
            (search := peak.produced_by(ops.ReduceMax))
            and other.splat_value() == -np.inf
            and peak.shape == node.y.shape
        ):
            is_finite = b.cast(b.apply(ops.GreaterOrEqual, search.x, LOWEST), "float32")
            return b.apply(ops.Less, b.reduce(ops.ReduceMax, is_finite, search.axes, search.keepdims), 0.5)
    return None


@rule(ops.Gather)
def slice_instead_of_gathering(b: Rewriter, node: ops.Gather) -> Value | None:
    """Position embeddings look up rows 0, 1, 2 and so on."""
    x, indices = node.inputs
    while step := indices.produced_by(ops.Reshape, ops.Cast):
        indices = step.x
    start: Dim
    count: Dim
    if counter := indices.produced_by(ops.Iota):
        start, count = 0, counter.count
    elif (cut := indices.produced_by(ops.Slice)) and cut.step == 1 and _counts_up(cut.x, cut.axis):
        start, count = cut.start, cut.stop - cut.start
    elif indices.const is not None and indices.const.size == 1:
        start, count = int(indices.array().item()), 1
        start += x.shape[node.axis] if start < 0 else 0
    else:
        return None
    if node.zero_outside and not (dims.at_most(0, start) and dims.at_most(start + count, x.shape[node.axis])):
        return None
    return b.reshape(b.slice(x, node.axis, start, start + count), node.y.shape)


def _counts_up(value: Value, axis: int) -> bool:
    if value.const is None or value.const.size != value.shape[axis]:
        return False
    return np.array_equal(value.array().ravel(), np.arange(value.const.size))


@rule(ops.Reshape)
def recognize_depth_to_space(b: Rewriter, node: ops.Reshape) -> Value | None:
    shuffle = b.single_use_producer(node.x, ops.Transpose)
    split = shuffle and shuffle.x.produced_by(ops.Reshape)
    if not shuffle or not split or (split.x.rank, split.y.rank, node.y.rank) != (4, 6, 4):
        return None
    modes: dict[tuple[int, ...], BlockMode] = {(0, 1, 4, 2, 5, 3): "CRD", (0, 3, 4, 1, 5, 2): "DCR"}
    mode = modes.get(shuffle.perm)
    batch, channels, height, block, width, other = shuffle.y.shape
    deep, wide = (batch, channels * block * block, height, width), (batch, channels, height * block, width * block)
    if mode and isinstance(block, int) and (block, split.x.shape, node.shape) == (other, deep, wide):
        return b.op(ops.DepthToSpace, split.x, blocksize=block, mode=mode)
    return None
