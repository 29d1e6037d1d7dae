"""Reductions, matrix products, normalisations and recurrent layers."""

from __future__ import annotations

import numpy as np

from mconv.converters.onnx.importer import Importer, SourceNode, listed, reads
from mconv.converters.onnx.writer import OnnxWriter, writes
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, fourier, idioms
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Node, Value, static, static_shape
from mconv.ir.idioms import unless_whole
from mconv.ir.ops.linear import matmul
from mconv.ir.ops.normalization import affine
from mconv.ir.ops.recurrent import USUAL_ACTIVATIONS, recurrent
from mconv.support import limits


@writes("Softmax", "LogSoftmax", "MatMul")
def write_unchanged(w: OnnxWriter, node: Node) -> None:
    w.finish(node, node.op, *node.inputs, **node.attrs)


@writes(
    *(f"Reduce{kind}" for kind in ("Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"))
)
def write_reduce(w: OnnxWriter, node: Node) -> None:
    if (
        node.op in ("ReduceMean", "ReduceMax")
        and node.keepdims
        and node.x.dtype == "float32"
        and node.x.rank == 4
        and node.axes == (2, 3)
    ):
        w.finish(node, "GlobalAveragePool" if node.op == "ReduceMean" else "GlobalMaxPool", node.x)
    elif node.op == "ReduceSum" or w.opset >= 18:
        w.finish(node, node.op, node.x, w.numbers(node.axes), keepdims=int(node.keepdims))
    else:
        w.finish(node, node.op, node.x, axes=node.axes, keepdims=int(node.keepdims))


@writes("CumSum")
def write_cum_sum(w: OnnxWriter, node: Node) -> None:
    w.finish(node, "CumSum", node.x, w.scalar(node.axis))


@writes("ArgMax")
def write_arg_max(w: OnnxWriter, node: Node) -> None:
    w.finish(node, "ArgMax", node.x, axis=node.axis, keepdims=1)


@writes("TopK")
def write_top_k(w: OnnxWriter, node: Node) -> None:
    w.finish(node, "TopK", w.get(node.x), w.sizes([node.k]), axis=node.axis, largest=int(node.largest))


@writes("NonMaxSuppression")
def write_nms(w: OnnxWriter, node: Node) -> None:
    w.finish(node, node.op, *node.inputs, center_point_box=int(node.centered))


@writes("Linear")
def write_linear(w: OnnxWriter, node: Node) -> Rewritten:
    return (
        w.finish(node, "Gemm", *node.inputs, transB=1)
        if node.x.rank == 2 and node.x.dtype == "float32"
        else w.expand(node)
    )


@writes("BatchNormalization")
def write_batch_norm(w: OnnxWriter, node: Node) -> None:
    w.finish(node, node.op, *node.inputs, epsilon=float(node.epsilon))


@writes("LayerNormalization")
def write_layer_norm(w: OnnxWriter, node: Node) -> Rewritten:
    x, scale, bias = node.inputs
    if not scale and node.axis == 2 and x.rank > 3 and not bias and isinstance(x.shape[1], int):
        return w.b.op("GroupNormalization", x, None, None, groups=x.shape[1], epsilon=node.epsilon)
    if w.opset < 17 or not dims.is_static(x.shape[node.axis :]):
        return w.expand(node)
    return w.finish(
        node, node.op, x, scale or w.b.full(x.shape[node.axis :], 1), bias, axis=node.axis, epsilon=float(node.epsilon)
    )


@writes("GroupNormalization")
def write_group_norm(w: OnnxWriter, node: Node) -> Rewritten:
    x, scale, bias = node.inputs
    if x.shape[1] != node.groups or x.rank < 3:
        return w.expand(node)
    ones, zeros = (w.b.const(np.full(limits.table(node.groups), number, "float32")) for number in (1, 0))
    return w.finish(node, "InstanceNormalization", x, scale or ones, bias or zeros, epsilon=float(node.epsilon))


@writes("LRN")
def write_lrn(w: OnnxWriter, node: Node) -> Rewritten:
    runs = node.x.rank == 4 and node.size % 2 and node.alpha > 0 and node.beta > 0
    return w.finish(node, "LRN", node.x, **node.attrs) if runs else w.expand(node)


@writes("LSTM", "GRU", "RNN")
def write_recurrent(w: OnnxWriter, node: Node) -> None:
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


# Reading

_REDUCTIONS = ("Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
# What a reduction over no elements gives.
_OF_NOTHING = {"Prod": 1, "Max": -np.inf, "Min": np.inf, "LogSum": -np.inf, "LogSumExp": -np.inf}


@reads(*(f"Reduce{kind}" for kind in _REDUCTIONS))
def read_reduce(b: Importer, op: SourceNode, x: Value, axes: Value | None = None) -> Value:
    kind, named, keepdims = op.type.removeprefix("Reduce"), listed(op, "axes", axes), bool(op.get("keepdims", 1))
    wide = idioms.widened(b, x)
    if (op.get("noop_with_empty_axes", 0) and not named) or not x.rank:  # each element is reduced by itself
        return b.cast(b.reduce(kind, b.unsqueeze(wide, -1), [-1], False), x.dtype) if kind not in _REDUCTIONS[:5] else x
    y = b.reduce(kind, wide, named or range(x.rank), keepdims)
    if 0 in x.shape:
        if not is_float(x.dtype) and kind in ("Max", "Min"):
            raise Unsupported(f"it reduces an empty tensor of {x.dtype}")
        return b.full(y.shape, _OF_NOTHING.get(kind, 0), x.dtype)
    return b.cast(y, x.dtype)


@reads("Softmax", "LogSoftmax", "Hardmax")
def read_softmax(b: Importer, op: SourceNode, x: Value) -> Value:
    axis = b.axis(x, op.get("axis", -1 if op.version >= 13 else 1))
    # Before opset 13, all axes from `axis` on count as one.
    rows = x if op.version >= 13 else b.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    if op.type != "Hardmax":
        return b.reshape(b.op(op.type, rows, axis=axis), x.shape)
    places = b.along(b.iota(rows.shape[axis], "int64"), axis, rows.rank)
    return b.reshape(b.cast(b.op("Equal", places, b.op("ArgMax", rows, axis=axis)), x.dtype), x.shape)


@reads("CumSum")
def read_cum_sum(b: Importer, op: SourceNode, x: Value, axis: Value) -> Value:
    return idioms.running_sum(
        b, x, axis.integers("its axis")[0], bool(op.get("exclusive", 0)), bool(op.get("reverse", 0))
    )


@reads("ArgMax", "ArgMin")
def read_arg_max(b: Importer, op: SourceNode, x: Value) -> Value:
    axis, takes_last, x = b.axis(x, op.get("axis", 0)), op.get("select_last_index", 0), idioms.widened(b, x)
    x = b.op("Neg", x) if op.type == "ArgMin" else x
    y = (
        b.sub(x.shape[axis] - 1, b.op("ArgMax", b.flip(x, axis), axis=axis))
        if takes_last
        else b.op("ArgMax", x, axis=axis)
    )
    return y if op.get("keepdims", 1) else b.squeeze(y, axis)


@reads("TopK")
def read_top_k(b: Importer, op: SourceNode, x: Value, k: Value | None = None) -> list[Value]:
    op.ignore("sorted")  # a sorted result serves either way
    count = b.as_sizes(k, low=0)[0] if k else op.get("k")
    values, indices = b.node(
        "TopK", idioms.widened(b, x), k=count, axis=b.axis(x, op.get("axis", -1)), largest=bool(op.get("largest", 1))
    )
    return [b.cast(values, x.dtype), indices]


@reads("NonMaxSuppression")
def read_nms(
    b: Importer,
    op: SourceNode,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    nms_threshold: Value | None = None,
    least: Value | None = None,
) -> Value:
    limits = [
        limit and b.reshape(limit, (1,))
        for limit in (most or b.const(0, "int64"), nms_threshold or b.const(0, "float32"), least)
    ]
    return b.op("NonMaxSuppression", boxes, scores, *limits, centered=bool(op.get("center_point_box", 0)))


@reads("MatMul")
def read_matmul(b: Importer, op: SourceNode, left: Value, right: Value) -> Value:
    return matmul(b, left, right)


@reads("Gemm")
def read_gemm(b: Importer, op: SourceNode, left: Value, right: Value, addend: Value | None = None) -> Value:
    if op.get("transA", 0) and left.rank != 2:
        raise Unsupported(f"it transposes an input of rank {left.rank}")
    left, beta = b.transpose(left, (1, 0)) if op.get("transA", 0) else left, op.get("beta", 1)
    y = b.mul(b.op("Linear", left, right, None) if op.get("transB", 0) else matmul(b, left, right), op.get("alpha", 1))
    return b.add(y, b.mul(addend, beta)) if addend else y


@reads("Einsum")
def read_einsum(b: Importer, op: SourceNode, x: Value, *others: Value) -> Value:
    return idioms.einsum(b, op.get("equation"), [x, *others])


@reads("BatchNormalization")
def read_batch_norm(
    b: Importer, op: SourceNode, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
) -> Value:
    op.ignore("momentum")
    if op.get("training_mode", 0):
        raise Unsupported("it is in training mode; export the model for inference")
    return b.op("BatchNormalization", x, scale, bias, mean, variance, epsilon=op.get("epsilon", 1e-5))


@reads("InstanceNormalization", "GroupNormalization")
def read_group_norm(b: Importer, op: SourceNode, x: Value, scale: Value, bias: Value) -> Value:
    op.ignore("stash_type")
    groups, vectors = op.get("num_groups", scale.shape[0]), [scale, bias]
    if op.type == "GroupNormalization" and op.version < 21:  # one entry per group
        vectors = [
            b.reshape(b.expand(b.unsqueeze(vector, 1), (groups, x.shape[1] // groups)), (-1,)) for vector in vectors
        ]
    plain = scale.splat_value() == 1 and bias.splat_value() == 0
    return b.op(
        "GroupNormalization", x, *[None, None] if plain else vectors, groups=groups, epsilon=op.get("epsilon", 1e-5)
    )


@reads("LayerNormalization", "RMSNormalization")
def read_layer_norm(b: Importer, op: SourceNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    op.ignore("stash_type")
    axis, epsilon = b.axis(x, op.get("axis", -1)), op.get("epsilon", 1e-5)
    if op.type == "RMSNormalization":
        return [affine(b, b.op(op.type, x, None, axis=axis, epsilon=epsilon), scale, None)]
    mean = b.reduce("Mean", x, range(axis, x.rank))
    centred = b.sub(x, mean)
    sharpness = b.op(
        "Reciprocal", b.op("Sqrt", b.add(b.reduce("Mean", b.mul(centred, centred), range(axis, x.rank)), epsilon))
    )
    return [affine(b, b.op(op.type, x, None, None, axis=axis, epsilon=epsilon), scale, bias), mean, sharpness]


@reads("LpNormalization")
def read_lp_norm(b: Importer, op: SourceNode, x: Value) -> Value:
    length = b.reduce(f"L{op.choice('p', (1, 2), 2)}", x, [op.get("axis", -1)])
    return b.div(x, b.where(b.apply("Equal", length, 0), 1, length))


@reads("LRN")
def read_lrn(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.op(
        "LRN", x, size=op.get("size"), alpha=op.get("alpha", 1e-4), beta=op.get("beta", 0.75), bias=op.get("bias", 1.0)
    )


@reads("LSTM", "GRU", "RNN")
def read_recurrent(
    b: Importer,
    op: SourceNode,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    *others: Value | None,
) -> list[Value]:
    op.ignore("hidden_size")
    usual, (directions, rows, _) = USUAL_ACTIVATIONS[op.type], static_shape(weights.shape, "the shape of its weights")
    activations, is_batch_first = op.get("activations", usual * directions), op.get("layout", 0)
    first = activations[: len(usual)]
    if not set(first) <= {"Sigmoid", "Tanh", "Relu"} or activations[: len(first) * directions] != first * directions:
        raise Unsupported(f"mconv does not handle its activations {', '.join(activations)}")
    if any(peepholes and peepholes.splat_value() != 0 for peepholes in others[2:]):
        raise Unsupported("it has peepholes")
    states = [*others, None, None][: 2 if op.type == "LSTM" else 1]
    x, *states = (value and (b.transpose(value, (1, 0, 2)) if is_batch_first else value) for value in (x, *states))  # type: ignore[assignment]
    fed, recalled = b.split(bias or b.full((directions, 2 * rows), 0), 2, 1)
    settings = {
        "activations": first,
        "clip": op.get("clip", 0.0),
        "linear_before_reset": bool(op.get("linear_before_reset", 0)),
    }
    # Only the candidate's two biases must stay apart.
    summed = rows // 3 * 2 if settings["linear_before_reset"] else rows
    joined = b.concat(
        [b.slice(b.add(fed, recalled), 1, 0, summed), *(b.slice(part, 1, summed, rows) for part in (fed, recalled))], 1
    )
    direction = op.choice("direction", ("forward", "reverse", "bidirectional"), "forward")
    y, *last = recurrent(
        b,
        op.type,
        x,
        weights,
        recurrence,
        joined,
        unless_whole(lengths, x.shape[0]),
        *states,
        direction=direction,
        **settings,
    )
    return (
        [b.transpose(y, (2, 0, 1, 3)), *(b.transpose(state, (1, 0, 2)) for state in last)]
        if is_batch_first
        else [y, *last]
    )


@reads("DFT")
def read_dft(b: Importer, op: SourceNode, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    at = b.axis(x, axis.integers("its axis")[0] if axis else op.get("axis", -2 if op.version >= 20 else 1))
    inverse, one_sided = bool(op.get("inverse", 0)), bool(op.get("onesided", 0))
    y = fourier.transform(b, x, at, length.integers("its length")[0] if length else None, inverse, one_sided)
    return b.slice(y, -1, 0, 1) if inverse and one_sided else y


@reads("STFT")
def read_stft(
    b: Importer, op: SourceNode, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    if window is None and length is None:
        raise Unsupported("it has neither a window nor a frame length")
    window = window or b.full(listed(op, "frame length", length), 1)
    size = static(window.shape[0], "the length of a frame")
    signal = b.squeeze(x, 2) if x.rank == 3 else x
    return fourier.short_time_transform(
        b, signal, window, step.integers("its step")[0], size // 2 + 1 if op.get("onesided", 1) else size
    )
