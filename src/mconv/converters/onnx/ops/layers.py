"""Reductions, matrix products, normalisations and recurrent layers."""

from __future__ import annotations

import numpy as np

from mconv.converters.onnx.writer import Writer, writes
from mconv.converters.target import Rewritten
from mconv.ir import dims
from mconv.ir.graph import Node


@writes("Softmax", "LogSoftmax", "MatMul")
def write_unchanged(w: Writer, node: Node) -> None:
    w.finish(node, node.op, *node.inputs, **node.attrs)


@writes(*(f"Reduce{kind}" for kind in ("Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")))
def write_reduce(w: Writer, node: Node) -> None:
    if node.op in ("ReduceMean", "ReduceMax") and node.keepdims and node.x.dtype == "float32" and node.x.rank == 4 and node.axes == (2, 3):
        w.finish(node, "GlobalAveragePool" if node.op == "ReduceMean" else "GlobalMaxPool", node.x)
    elif node.op == "ReduceSum" or w.opset >= 18:
        w.finish(node, node.op, node.x, w.numbers(node.axes), keepdims=int(node.keepdims))
    else:
        w.finish(node, node.op, node.x, axes=node.axes, keepdims=int(node.keepdims))


@writes("CumSum")
def write_cum_sum(w: Writer, node: Node) -> None:
    w.finish(node, "CumSum", node.x, w.scalar(node.axis))


@writes("ArgMax")
def write_arg_max(w: Writer, node: Node) -> None:
    w.finish(node, "ArgMax", node.x, axis=node.axis, keepdims=1)


@writes("TopK")
def write_top_k(w: Writer, node: Node) -> None:
    w.finish(node, "TopK", w.get(node.x), w.sizes([node.k]), axis=node.axis, largest=int(node.largest))


@writes("NonMaxSuppression")
def write_nms(w: Writer, node: Node) -> None:
    w.finish(node, node.op, *node.inputs, center_point_box=int(node.centered))


@writes("Linear")
def write_linear(w: Writer, node: Node) -> Rewritten:
    return w.finish(node, "Gemm", *node.inputs, transB=1) if node.x.rank == 2 and node.x.dtype == "float32" else w.expand(node)


@writes("BatchNormalization")
def write_batch_norm(w: Writer, node: Node) -> None:
    w.finish(node, node.op, *node.inputs, epsilon=float(node.epsilon))


@writes("LayerNormalization")
def write_layer_norm(w: Writer, node: Node) -> Rewritten:
    x, scale, bias = node.inputs
    if not scale and node.axis == 2 and x.rank > 3 and not bias and isinstance(x.shape[1], int):
        return w.b.op("GroupNormalization", x, None, None, groups=x.shape[1], epsilon=node.epsilon)
    if w.opset < 17 or not dims.is_static(x.shape[node.axis :]):
        return w.expand(node)
    return w.finish(node, node.op, x, scale or w.b.full(x.shape[node.axis :], 1), bias, axis=node.axis, epsilon=float(node.epsilon))


@writes("GroupNormalization")
def write_group_norm(w: Writer, node: Node) -> Rewritten:
    x, scale, bias = node.inputs
    if x.shape[1] != node.groups or x.rank < 3:
        return w.expand(node)
    ones, zeros = (w.b.const(np.full(node.groups, number, "float32")) for number in (1, 0))
    return w.finish(node, "InstanceNormalization", x, scale or ones, bias or zeros, epsilon=float(node.epsilon))


@writes("LRN")
def write_lrn(w: Writer, node: Node) -> Rewritten:
    runs = node.x.rank == 4 and node.size % 2 and node.alpha > 0 and node.beta > 0
    return w.finish(node, "LRN", node.x, **node.attrs) if runs else w.expand(node)


@writes("LSTM", "GRU", "RNN")
def write_recurrent(w: Writer, node: Node) -> None:
    b = w.b
    x, weights, recurrence, bias, lengths, *states = node.inputs
    directions, rows, hidden = recurrence.shape
    # ONNX adds a second bias, of which only the last block can matter.
    fed, recalled = b.slice(bias, 1, 0, rows), b.slice(bias, 1, rows, bias.shape[1])
    both = b.concat([fed, b.full((directions, rows - recalled.shape[1]), 0), recalled], 1)
    attrs = {"hidden_size": hidden, "direction": node.direction, "activations": list(node.activations) * directions}
    attrs |= {"clip": float(node.clip)} if node.clip else {}
    attrs |= {"linear_before_reset": 1} if node.linear_before_reset else {}
    w.finish(node, node.op, x, weights, recurrence, both, lengths and b.cast(lengths, "int32"), *states, **attrs)
