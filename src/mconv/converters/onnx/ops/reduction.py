"""Reductions, softmax and ranking."""

from __future__ import annotations

import math

import numpy as np

from mconv.converters.onnx.importer import Importer, SourceNode, integers_of
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.errors import Unsupported
from mconv.ir import dims, idioms, ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value, static
from mconv.ir.ops.reduction import top_k
from mconv.ir.ops.windows import LOWEST


@writes(ops.Softmax, ops.LogSoftmax)
def write_softmax(w: OnnxWriter, node: ops.Softmax | ops.LogSoftmax) -> None:
    w.finish(node, node.op_type, node.x, axis=node.axis)


_REDUCTIONS: dict[str, type[ops.Reduction]] = {
    op.op_type: op
    for op in (
        ops.ReduceSum, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin, ops.ReduceMean, ops.ReduceL1, ops.ReduceL2,
        ops.ReduceSumSquare, ops.ReduceLogSum, ops.ReduceLogSumExp,
    )
}  # fmt: skip


@writes(*_REDUCTIONS.values())
def write_reduce(w: OnnxWriter, node: ops.Reduction) -> None:
    if (
        isinstance(node, ops.ReduceMean | ops.ReduceMax)
        and node.keepdims
        and node.x.dtype == "float32"
        and node.x.rank == 4
        and node.axes == (2, 3)
    ):
        w.finish(node, "GlobalAveragePool" if isinstance(node, ops.ReduceMean) else "GlobalMaxPool", node.x)
    elif isinstance(node, ops.ReduceSum) or w.opset >= 18:
        w.finish(node, node.op_type, node.x, w.numbers(node.axes), keepdims=int(node.keepdims))
    else:
        w.finish(node, node.op_type, node.x, axes=node.axes, keepdims=int(node.keepdims))


@writes(ops.CumSum)
def write_cum_sum(w: OnnxWriter, node: ops.CumSum) -> None:
    w.finish(node, "CumSum", node.x, w.scalar(node.axis))


@writes(ops.ArgMax)
def write_arg_max(w: OnnxWriter, node: ops.ArgMax) -> None:
    w.finish(node, "ArgMax", node.x, axis=node.axis, keepdims=1)


@writes(ops.TopK)
def write_top_k(w: OnnxWriter, node: ops.TopK) -> None:
    w.finish(node, "TopK", w.get(node.x), w.sizes([node.k]), axis=node.axis, largest=int(node.largest))


# Reading


# These leave a single element as it is.
_IDEMPOTENT = (ops.ReduceSum, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin, ops.ReduceMean)
# What a reduction over no elements gives.
_EMPTY_RESULTS: dict[type[ops.Reduction], float] = {
    ops.ReduceProd: 1,
    ops.ReduceMax: -np.inf,
    ops.ReduceMin: np.inf,
    ops.ReduceLogSum: -np.inf,
    ops.ReduceLogSumExp: -np.inf,
}


@reads(*_REDUCTIONS)
def read_reduce(b: Importer, op: SourceNode, x: Value, axes: Value | None = None) -> Value:
    kind, named, keepdims = _REDUCTIONS[op.type], integers_of(op, "axes", axes), _keeps_axes(op)
    wide = idioms.widened(b, x)
    if (op.get("noop_with_empty_axes", 0) and not named) or not x.rank:  # each element is reduced by itself
        if kind in _IDEMPOTENT:
            return x
        return b.cast(b.reduce(kind, b.unsqueeze(wide, -1), [-1], False), x.dtype)
    y = b.reduce(kind, wide, named or range(x.rank), keepdims)
    if 0 in x.shape:
        if not is_float(x.dtype) and kind in (ops.ReduceMax, ops.ReduceMin):
            raise Unsupported(f"it reduces an empty tensor of {x.dtype}")
        return b.full(y.shape, _EMPTY_RESULTS.get(kind, 0), x.dtype)
    return b.cast(y, x.dtype)


@reads("Softmax", "LogSoftmax", "Hardmax")
def read_softmax(b: Importer, op: SourceNode, x: Value) -> Value:
    axis = b.axis(x, op.get("axis", -1 if op.version >= 13 else 1))
    # Before opset 13, all axes from `axis` on count as one.
    rows = x if op.version >= 13 else b.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    if op.type != "Hardmax":
        return b.reshape(b.op(ops.OPS[op.type], rows, axis=axis), x.shape)
    positions = b.along(b.iota(rows.shape[axis], "int64"), axis, rows.rank)
    if not dims.at_most(1, rows.shape[axis]):  # ArgMax needs an element
        rows = b.concat([rows, b.full(dims.with_axis(rows.shape, axis, 1), -math.inf, x.dtype)], axis)
    return b.reshape(b.cast(b.op(ops.Equal, positions, b.op(ops.ArgMax, rows, axis=axis)), x.dtype), x.shape)


@reads("CumSum")
def read_cum_sum(b: Importer, op: SourceNode, x: Value, axis: Value) -> Value:
    return idioms.running_sum(
        b, x, axis.integers("its axis")[0], bool(op.get("exclusive", 0)), bool(op.get("reverse", 0))
    )


@reads("LogCumSumExp")
def read_log_cum_sum_exp(b: Importer, op: SourceNode, x: Value) -> Value:
    """Each round doubles the reach of the sums. One peak for a whole axis would let the early ones underflow."""
    axis = b.axis(x, op.get("axis", 0))
    size = static(x.shape[axis], "the length of its axis")
    for reach in (2**count for count in range(max(size - 1, 0).bit_length())):
        earlier, later = b.slice(x, axis, 0, size - reach), b.slice(x, axis, reach, size)
        high, low = b.op(ops.Max, earlier, later), b.op(ops.Min, earlier, later)
        # The clips keep two equal infinities from giving NaN.
        gap = b.sub(b.clip(low, high=-LOWEST), b.clip(high, low=LOWEST))
        x = b.concat([b.slice(x, axis, 0, reach), b.add(high, b.op(ops.Log1p, b.op(ops.Exp, gap)))], axis)
    return x


@reads("ArgMax", "ArgMin")
def read_arg_max(b: Importer, op: SourceNode, x: Value) -> Value:
    axis = b.axis(x, op.get("axis", 0))
    x = idioms.widened(b, x)
    if op.type == "ArgMin":
        x = b.op(ops.Neg, x)
    if op.get("select_last_index", 0):
        y = b.sub(x.shape[axis] - 1, b.op(ops.ArgMax, b.flip(x, axis), axis=axis))
    else:
        y = b.op(ops.ArgMax, x, axis=axis)
    return y if _keeps_axes(op) else b.squeeze(y, axis)


@reads("TopK")
def read_top_k(b: Importer, op: SourceNode, x: Value, k: Value | None = None) -> list[Value]:
    op.ignore("sorted")  # a sorted result serves either way
    count = b.as_sizes(k, low=0)[0] if k else op.get("k")
    axis, largest = b.axis(x, op.get("axis", -1)), bool(op.get("largest", 1))
    values, indices = top_k(b, idioms.widened(b, x), count, axis, largest)
    return [b.cast(values, x.dtype), indices]


def _keeps_axes(op: SourceNode) -> bool:
    """Runtimes disagree on other numbers."""
    return op.choice("keepdims", (0, 1), 1) == 1
