"""Reductions, softmax, ranking and greedy CTC decoding."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.openvino import quirks
from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.ops.elementwise import saturate
from mconv.converters.openvino.ops.shapes import index_type
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.idioms import running_sum, widened
from mconv.ir.ops.indexing import one_hot
from mconv.ir.ops.reduction import top_k

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter

_SAME_NAME = (ops.ReduceSum, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin, ops.ReduceMean, ops.ReduceL1, ops.ReduceL2)
_KINDS: dict[str, type[ops.Reduction]] = {op.op_type: op for op in _SAME_NAME}
_KINDS |= {"ReduceLogicalAnd": ops.ReduceMin, "ReduceLogicalOr": ops.ReduceMax}


@reads(*_KINDS)
def read_reduce(b: Builder, layer: Layer, x: Value, axes: Value) -> Value:
    kind = next(kind for name, kind in _KINDS.items() if name.lower() == layer.kind)
    return saturate(
        b, b.reduce(kind, widened(b, x), axes.integers("its axes"), layer.flag("keep_dims", False)), x.dtype
    )


@reads("SoftMax", "LogSoftmax")
def read_softmax(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.Softmax if layer.kind == "softmax" else ops.LogSoftmax, x, axis=b.axis(x, layer.integer("axis", 1)))


@reads("CumSum")
def read_cum_sum(b: Builder, layer: Layer, x: Value, axis: Value | None = None) -> Value:
    at = axis.integers("its axis")[0] if axis else 0
    return saturate(
        b, running_sum(b, widened(b, x), at, layer.flag("exclusive", False), layer.flag("reverse", False)), x.dtype
    )


@reads("TopK")
def read_top_k(b: Builder, layer: Layer, x: Value, k: Value) -> list[Value]:
    axis, largest = b.axis(x, layer.integer("axis")), layer.choice("mode", ("max", "min")) == "max"
    count = dims.minimum(b.as_sizes(k, low=0)[0], x.shape[axis])
    values, indices = top_k(b, widened(b, x), count, axis, largest)
    if layer.choice("sort", ("value", "index", "none")) == "index" and count != 1:
        indices, order = b.node(ops.TopK, indices, k=count, axis=axis, largest=False)
        values = b.op(ops.GatherElements, values, order, axis=axis)
    return [b.cast(values, x.dtype), b.cast(indices, index_type(layer, "index_element_type", "i32"))]


def _decode(b: Builder, scores: Value, is_in_sequence: Value, blank: Value, merge: bool) -> tuple[Value, Value]:
    """The best classes of scores (batch, time, classes) but blanks and repeats, padded with -1, and their count."""
    best = b.cast(b.squeeze(b.op(ops.ArgMax, scores, axis=2), 2), "float32")
    kept = b.op(ops.And, is_in_sequence, b.op(ops.Not, b.op(ops.Equal, best, blank)))
    if merge:
        previous = b.slice(b.pad(best, [(1, 0)], value=-1), 1, 0, best.shape[1])
        kept = b.op(ops.And, kept, b.op(ops.Not, b.op(ops.Equal, best, previous)))
    kept = b.cast(kept, "float32")
    positions = b.cast(one_hot(b, b.sub(b.op(ops.CumSum, kept, axis=1), 1), best.shape[1]), "float32")
    packed = b.op(ops.MatMul, b.unsqueeze(b.mul(b.add(best, 1), kept), 1), positions)
    return b.sub(b.squeeze(packed, 1), 1), b.reduce(ops.ReduceSum, kept, [1], keepdims=False)


@reads("CTCGreedyDecoder")
def read_ctc_decoder(b: Builder, layer: Layer, scores: Value, mask: Value) -> Value:
    # A sequence ends at the first 0 of its mask.
    stops = b.op(ops.CumSum, b.cast(b.apply(ops.Equal, b.transpose(mask, (1, 0)), 0), "float32"), axis=1)
    blank = b.value(scores.shape[2] - 1, "float32")
    classes, _ = _decode(
        b, b.transpose(scores, (1, 0, 2)), b.apply(ops.Less, stops, 0.5), blank, layer.flag("ctc_merge_repeated", True)
    )
    return b.unsqueeze(classes, 2, 3)


@reads("CTCGreedyDecoderSeqLen")
def read_ctc_decoder_with_lengths(
    b: Builder, layer: Layer, scores: Value, lengths: Value, blank: Value | None = None
) -> list[Value]:
    is_in_sequence = b.op(ops.Less, b.iota(scores.shape[1]), b.unsqueeze(b.cast(lengths, "float32"), 1))
    blank = b.reshape(b.cast(blank, "float32"), ()) if blank else b.value(scores.shape[2] - 1, "float32")
    results = _decode(b, scores, is_in_sequence, blank, layer.flag("merge_repeated", True))
    return [
        b.cast(value, index_type(layer, key, "i32"))
        for value, key in zip(results, ("classes_index_type", "sequence_length_type"))
    ]


# Writing


@writes(*_SAME_NAME)
def write_reduce(w: OpenVinoWriter, node: ops.Reduction) -> Rewritten:
    reshape = node.x.produced_by(ops.Reshape)
    has_new_axis = reshape and reshape.x.rank < node.x.rank and 1 in node.x.shape[node.axes[0] + 1 :]
    if has_new_axis and node.keepdims and w.profile.has(quirks.REDUCTION_MOVES_NEW_AXIS):
        return w.b.reshape(w.b.rebuild(node, node.x, keepdims=False), node.y.shape)
    cast = node.x.produced_by(ops.Cast)
    if cast and cast.x.dtype == "bool" and isinstance(node, ops.ReduceSum) and node.x.dtype != "float32":
        # A precaution: counting in integers, the CPU plugin has missed part of a tensor, but no known model shows it.
        count = w.b.reduce(ops.ReduceSum, w.b.cast(cast.x, "float32"), node.axes, node.keepdims)
        return w.b.cast(count, node.y.dtype)
    return w.finish(node, node.op_type, node.x, w.numbers(node.axes), keep_dims=node.keepdims)


@writes(ops.ReduceSumSquare)
def write_sum_square(w: OpenVinoWriter, node: ops.ReduceSumSquare) -> Value:
    return w.b.reduce(ops.ReduceSum, w.b.mul(node.x, node.x), node.axes, node.keepdims)


@writes(ops.ReduceLogSum)
def write_log_sum(w: OpenVinoWriter, node: ops.ReduceLogSum) -> Value:
    return w.b.op(ops.Log, w.b.reduce(ops.ReduceSum, node.x, node.axes, node.keepdims))


@writes(ops.Softmax, ops.LogSoftmax)
def write_softmax(w: OpenVinoWriter, node: ops.Softmax | ops.LogSoftmax) -> Rewritten:
    return w.finish(node, "SoftMax" if isinstance(node, ops.Softmax) else node.op_type, node.x, axis=node.axis)


@writes(ops.CumSum)
def write_cum_sum(w: OpenVinoWriter, node: ops.CumSum) -> Rewritten:
    return w.finish(node, "CumSum", node.x, w.numbers(node.axis), exclusive=False, reverse=False)


@writes(ops.ArgMax)
def write_arg_max(w: OpenVinoWriter, node: ops.ArgMax) -> Value:
    return w.b.node(ops.TopK, node.x, k=1, axis=node.axis, largest=True)[1]


@writes(ops.TopK)
def write_top_k(w: OpenVinoWriter, node: ops.TopK) -> Rewritten:
    attrs = {
        "axis": node.axis,
        "mode": "max" if node.largest else "min",
        "sort": "value",
        "index_element_type": "i64",
        "stable": True,
    }
    return w.finish(node, "TopK", w.get(node.x), w.scalar(node.k), **attrs)
