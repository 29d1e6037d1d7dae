"""Rules that remove steps which cancel out or do nothing."""

from __future__ import annotations

import numpy as np

from mconv.ir import dims
from mconv.ir.dtypes import is_float, numpy_type
from mconv.ir.graph import Node, Value
from mconv.ir.ops.windows import LOWEST
from mconv.passes.rewrite import Rewriter, both_orders, rule


@rule("Reshape")
def join_reshapes(b: Rewriter, node: Node) -> Value | None:
    if node.x.shape == node.shape:
        return node.x
    first = node.x.made_by("Reshape")
    return b.reshape(first.x, node.shape) if first else None


@rule("Transpose")
def join_transposes(b: Rewriter, node: Node) -> Value | None:
    first = node.x.made_by("Transpose")
    return b.transpose(first.x, [first.perm[axis] for axis in node.perm]) if first else None


@rule("Transpose")
def share_transposes(b: Rewriter, node: Node) -> Value | None:
    first = b.seen.setdefault((node.x, node.perm), node.y)
    return None if first is node.y else first


@rule("Cast")
def join_casts(b: Rewriter, node: Node) -> Value | None:
    first = node.x.made_by("Cast")
    if first and node.x.dtype != "bfloat16" and np.can_cast(numpy_type(first.x.dtype), numpy_type(node.x.dtype)):
        return b.cast(first.x, node.to)
    return None


@rule("Add", "Sub", "Mul", "Div")
def drop_neutral_operand(b: Rewriter, node: Node) -> Value | None:
    for x, other in both_orders(node) if node.op in ("Add", "Mul") else [node.inputs]:
        if x.shape == node.y.shape and other.splat_value() == (node.op in ("Mul", "Div")):
            return x
    return None


@rule("Clip")
def join_clips(b: Rewriter, node: Node) -> Value | None:
    first = b.single_use_producer(node.x, "Relu", "Clip")
    if not first or node.x.dtype != "float32":
        return None
    low, high = max(first.attrs.get("low", 0.0), node.low), min(first.attrs.get("high", np.inf), node.high)
    return b.clip(first.x, low, high) if low <= high else None


@rule("Pow")
def spell_out_power(b: Rewriter, node: Node) -> Value | None:
    x, exponent = node.x, node.inputs[1].splat_value()
    if x.shape != node.y.shape or not is_float(x.dtype):
        return None
    if exponent == 2:
        return b.mul(x, x)
    if exponent in (0.5, -0.5):
        x, exponent = b.op("Sqrt", x), exponent * 2
    return x if exponent == 1 else b.op("Reciprocal", x) if exponent == -1 else None


@rule("Mul")
def divide_instead_of_inverting(b: Rewriter, node: Node) -> Value | None:
    for x, other in both_orders(node):
        inverse = other.made_by("Reciprocal", "Div")
        if (
            inverse
            and is_float(x.dtype)
            and (inverse.op == "Reciprocal" or inverse.x.splat_value() == 1)
            and inverse.inputs[-1].shape == other.shape
        ):
            return b.div(x, inverse.inputs[-1]) if b.single_use_producer(other, inverse.op) else None
    return None


@rule("Equal")
def find_fully_masked_rows(b: Rewriter, node: Node) -> Value | None:
    """Some runtimes give the lowest finite number as the maximum of a row of -inf."""
    for peak, other in both_orders(node):
        if (search := peak.made_by("ReduceMax")) and other.splat_value() == -np.inf and peak.shape == node.y.shape:
            is_finite = b.cast(b.apply("GreaterOrEqual", search.x, LOWEST), "float32")
            return b.apply("Less", b.reduce("Max", is_finite, search.axes, search.keepdims), 0.5)
    return None


@rule("Gather")
def slice_instead_of_gathering(b: Rewriter, node: Node) -> Value | None:
    """Position embeddings look up rows 0, 1, 2 and so on."""
    x, indices = node.inputs
    while step := indices.made_by("Reshape", "Cast"):
        indices = step.x
    if counter := indices.made_by("Iota"):
        start, count = 0, counter.count
    elif (cut := indices.made_by("Slice")) and cut.step == 1 and _counts_up(cut.x, cut.axis):
        start, count = cut.start, cut.stop - cut.start
    elif indices.const is not None and indices.const.size == 1:
        start, count = int(indices.array().item()), 1
        start += x.shape[node.axis] if start < 0 else 0
    else:
        return None
    if node.attrs.get("zero_outside") and not (
        dims.at_most(0, start) and dims.at_most(start + count, x.shape[node.axis])
    ):
        return None
    return b.reshape(b.slice(x, node.axis, start, start + count), node.y.shape)


def _counts_up(value: Value, axis: int) -> bool:
    if value.const is None or value.const.size != value.shape[axis]:
        return False
    return np.array_equal(value.array().ravel(), np.arange(value.const.size))


@rule("Reshape")
def recognize_depth_to_space(b: Rewriter, node: Node) -> Value | None:
    shuffle = b.single_use_producer(node.x, "Transpose")
    split = shuffle and shuffle.x.made_by("Reshape")
    if not shuffle or not split or (split.x.rank, split.y.rank, node.y.rank) != (4, 6, 4):
        return None
    mode = {(0, 1, 4, 2, 5, 3): "CRD", (0, 3, 4, 1, 5, 2): "DCR"}.get(shuffle.perm)
    batch, channels, height, block, width, other = shuffle.y.shape
    deep, wide = (batch, channels * block * block, height, width), (batch, channels, height * block, width * block)
    if mode and isinstance(block, int) and (block, split.x.shape, node.shape) == (other, deep, wide):
        return b.op("DepthToSpace", split.x, blocksize=block, mode=mode)
    return None
