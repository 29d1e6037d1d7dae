"""Rules that remove ops which cancel out or do nothing, and that choose the simpler of two forms."""

from __future__ import annotations

import math

import numpy as np

from mconv.analysis.ranges import may_be_negative
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.dtypes import is_float, numpy_type
from mconv.ir.graph import Value
from mconv.ir.index_ranges import before_copies
from mconv.ir.ops.movement import BlockMode
from mconv.ir.ops.windows import LOWEST
from mconv.passes.op_patterns import (
    Add,
    Binary,
    Cast,
    Clip,
    Div,
    Equal,
    Expand,
    Gather,
    Less,
    Linear,
    MatMul,
    Mul,
    Pow,
    Reciprocal,
    ReduceMax,
    Reduction,
    Relu,
    Reshape,
    Sub,
    Transpose,
    Where,
)
from mconv.passes.patterns import ANY, X, capture, only_use, rule, splat
from mconv.passes.rewriter import Rewriter

_BLOCK_MODES: dict[tuple[int, ...], BlockMode] = {(0, 1, 4, 2, 5, 3): "CRD", (0, 3, 4, 1, 5, 2): "DCR"}


@rule(Reshape)
def drop_identity_reshape(b: Builder, node: ops.Reshape) -> Value | None:
    return node.x if node.x.shape == node.shape else None


@rule(Reshape(Reshape(X)))
def merge_reshapes(b: Builder, node: ops.Reshape, x: Value) -> Value:
    return b.reshape(x, node.shape)


@rule(Transpose(Transpose(X).as_node("first")))
def merge_transposes(b: Builder, node: ops.Transpose, x: Value, first: ops.Transpose) -> Value:
    return b.transpose(x, [first.perm[axis] for axis in node.perm])


@rule(Transpose(only_use(Reshape(only_use(Transpose(X)).as_node("first")))))
def merge_transposes_past_ones(b: Builder, node: ops.Transpose, x: Value, first: ops.Transpose) -> Value | None:
    """The reshape between them may only add and drop axes of size 1."""
    sources = [axis for axis in first.perm if x.shape[axis] != 1]
    places = [axis for axis, size in enumerate(node.x.shape) if size != 1]
    if [x.shape[axis] for axis in sources] != [node.x.shape[axis] for axis in places]:
        return None
    # The long axes take the same places, but in the order that they have in `x`.
    new_place = dict(zip(sorted(sources), places))
    moved = {place: new_place[source] for place, source in zip(places, sources)}
    sizes = {place: x.shape[source] for source, place in new_place.items()}
    shape = [sizes.get(axis, 1) for axis in range(node.x.rank)]
    return b.transpose(b.reshape(x, shape), [moved.get(axis, axis) for axis in node.perm])


@rule(Transpose)
def share_transposes(b: Rewriter, node: ops.Transpose) -> Value | None:
    first = b.seen.setdefault((node.x, node.perm), node.y)
    return None if first is node.y else first


@rule(Reshape(only_use(Reduction(X, keepdims=False)).as_node("reduction")))
def keep_reduced_axes(b: Builder, node: ops.Reshape, x: Value, reduction: ops.Reduction) -> Value | None:
    kept = tuple(1 if axis in reduction.axes else size for axis, size in enumerate(x.shape))
    return b.rebuild(reduction, x, keepdims=True) if node.shape == kept else None


@rule(Reduction(only_use(Transpose(X)).as_node("transpose"), keepdims=False))
def reduce_before_transpose(b: Builder, node: ops.Reduction, x: Value, transpose: ops.Transpose) -> Value:
    """What is left to transpose is smaller, and mostly in order already."""
    left = [source for axis, source in enumerate(transpose.perm) if axis not in node.axes]
    reduced = b.reduce(type(node), x, [transpose.perm[axis] for axis in node.axes], keepdims=False)
    return b.transpose(reduced, map(sorted(left).index, left))


@rule(Cast(Cast(X).as_node("first")))
def merge_casts(b: Builder, node: ops.Cast, x: Value, first: ops.Cast) -> Value | None:
    is_lossless = first.to != "bfloat16" and np.can_cast(numpy_type(x.dtype), numpy_type(first.to))
    return b.cast(x, node.to) if is_lossless else None


@rule(Add(X, 0) | Sub(X, 0) | Mul(X, 1) | Div(X, 1))
def drop_neutral_operand(b: Builder, x: Value) -> Value:
    return x


@rule(Binary(X, Expand.as_node("copy")) | Binary(Expand.as_node("copy"), X))
def drop_expand_before_broadcast(b: Builder, node: ops.Binary, x: Value, copy: ops.Expand) -> Value | None:
    """PyTorch's `normalize` copies the norm for each element."""
    is_certain = all(old in (1, new) for old, new in zip(copy.x.shape, copy.shape))
    if not is_certain or x.shape != node.y.shape or not isinstance(node, ops.Add | ops.Sub | ops.Mul | ops.Div):
        return None
    return b.rebuild(node, *((x, copy.x) if x is node.left else (copy.x, x)))


@rule(Where(Less(X, 0), ANY, X))
def drop_index_wrapping(b: Builder, node: ops.Where, x: Value) -> Value | None:
    """A negative index counts from the end, but most indices cannot be negative."""
    return None if is_float(x.dtype) or x.shape != node.y.shape or may_be_negative(x) else x


@rule(Clip(only_use(Relu(X) | Clip(X)).as_node("first")))
def merge_clips(b: Builder, node: ops.Clip, x: Value, first: ops.Relu | ops.Clip) -> Value | None:
    if x.dtype != "float32":
        return None
    low, high = (first.low, first.high) if isinstance(first, ops.Clip) else (0.0, math.inf)
    low, high = max(low, node.low), min(high, node.high)
    return b.clip(x, low, high) if low <= high else None


@rule(Pow(X, splat("exponent")))
def expand_power(b: Builder, x: Value, exponent: float) -> Value | None:
    """A general power takes many times as long as a product."""
    if not is_float(x.dtype) or exponent not in (4, 3, 2, 1, 0.5, -0.5, -1):
        return None
    if exponent >= 2:
        square = b.mul(x, x)
        return square if exponent == 2 else b.mul(square, x if exponent == 3 else square)
    if exponent == -0.5 and not x.produced_by(ops.Add, ops.Max, ops.Clip, ops.Reduction):
        return b.op(ops.Reciprocal, b.op(ops.Abs, b.op(ops.Sqrt, x)))  # the root of -0 is -0
    if abs(exponent) == 0.5:
        x = b.op(ops.Sqrt, x)
    return b.op(ops.Reciprocal, x) if exponent < 0 else x


@rule(Mul(X, only_use(Reciprocal(capture("divisor")) | Div(1, capture("divisor")))))
def reciprocal_to_division(b: Builder, x: Value, divisor: Value) -> Value | None:
    return b.div(x, divisor) if is_float(x.dtype) else None


@rule(Equal(ReduceMax(X).as_node("maximum"), -math.inf))
def find_fully_masked_rows(b: Builder, x: Value, maximum: ops.ReduceMax) -> Value:
    """Some runtimes give the lowest finite number as the maximum of a row of -inf."""
    is_finite = b.cast(b.apply(ops.GreaterOrEqual, x, LOWEST), "float32")
    return b.apply(ops.Less, b.reduce(ops.ReduceMax, is_finite, maximum.axes, maximum.keepdims), 0.5)


@rule(MatMul | Linear)
def drop_empty_product(b: Builder, node: ops.MatMul | ops.Linear) -> Value | None:
    """A sum over no elements is 0. ncnn could not even hold the factors."""
    if 0 not in (node.x.shape[-1], node.inputs[1].shape[-1 if isinstance(node, ops.Linear) else -2]):
        return None
    bias = node.bias if isinstance(node, ops.Linear) else None
    return b.expand(bias or b.const(0, node.y.dtype), node.y.shape)


@rule(Gather)
def gather_to_slice(b: Builder, node: ops.Gather) -> Value | None:
    """Position embeddings look up rows 0, 1, 2 and so on."""
    size = node.x.shape[node.axis]
    bounds = _consecutive_indices(node.indices, size)
    if bounds is None:
        return None
    start, stop = bounds
    if node.zero_outside and not (dims.at_most(0, start) and dims.at_most(stop, size)):
        return None
    return b.reshape(b.slice(node.x, node.axis, start, stop), node.y.shape)


def _consecutive_indices(indices: Value, size: Dim) -> tuple[Dim, Dim] | None:
    """The start and the stop of indices that count up by 1, into an axis of this size."""
    indices = before_copies(indices, ops.Reshape)
    if iota := indices.produced_by(ops.Iota):
        return 0, iota.count
    if (part := indices.produced_by(ops.Slice)) and part.step == 1 and _is_arange(part.x, part.axis):
        return part.start, part.stop
    if indices.const is not None and indices.const.size == 1:
        index = int(indices.array().item())
        start = index + size if index < 0 else index
        return start, start + 1
    return None


def _is_arange(value: Value, axis: int) -> bool:
    if value.const is None or value.const.size != value.shape[axis]:
        return False
    return np.array_equal(value.array().ravel(), np.arange(value.const.size))


@rule(Reshape(only_use(Transpose(Reshape(X))).as_node("shuffle")))
def fuse_depth_to_space(b: Builder, node: ops.Reshape, x: Value, shuffle: ops.Transpose) -> Value | None:
    mode = _BLOCK_MODES.get(shuffle.perm)
    if mode is None:
        return None
    batch, channels, height, block, width, block_width = shuffle.y.shape
    if not isinstance(block, int) or block_width != block:
        return None
    if x.shape != (batch, channels * block * block, height, width):
        return None
    if node.shape != (batch, channels, height * block, width * block):
        return None
    return b.op(ops.DepthToSpace, x, blocksize=block, mode=mode)
