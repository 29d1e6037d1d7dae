"""Reductions, matrix products, normalisations and recurrent layers."""

from __future__ import annotations

import numpy as np

from mconv.converters.onnx import quirks
from mconv.converters.onnx.importer import Importer, SourceNode, listed, reads
from mconv.converters.onnx.writer import OnnxWriter, writes
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, fourier, idioms, ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value, static, static_shape
from mconv.ir.idioms import unless_whole
from mconv.ir.ops.linear import matmul
from mconv.ir.ops.normalization import affine
from mconv.support import limits


@writes(ops.Softmax, ops.LogSoftmax, ops.MatMul)
def write_unchanged(w: OnnxWriter, node: ops.Softmax | ops.LogSoftmax | ops.MatMul) -> None:
    w.finish(node, node.op_type, *node.inputs, **node.attributes())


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


@writes(ops.NonMaxSuppression)
def write_nms(w: OnnxWriter, node: ops.NonMaxSuppression) -> None:
    w.finish(node, node.op_type, *node.inputs, center_point_box=int(node.centered))


@writes(ops.Linear)
def write_linear(w: OnnxWriter, node: ops.Linear) -> Rewritten:
    if node.x.rank != 2 or (node.x.dtype != "float32" and w.profile.has(quirks.GEMM_LACKS_INTEGERS)):
        return w.expand(node)
    return w.finish(node, "Gemm", *node.inputs, transB=1)


@writes(ops.BatchNormalization)
def write_batch_norm(w: OnnxWriter, node: ops.BatchNormalization) -> None:
    w.finish(node, node.op_type, *node.inputs, epsilon=float(node.epsilon))


@writes(ops.LayerNormalization)
def write_layer_norm(w: OnnxWriter, node: ops.LayerNormalization) -> Rewritten:
    x, scale, bias = node.inputs
    if not scale and node.axis == 2 and x.rank > 3 and not bias and isinstance(x.shape[1], int):
        return w.b.op(ops.GroupNormalization, x, None, None, groups=x.shape[1], epsilon=node.epsilon)
    if w.opset < 17 or not dims.is_static(x.shape[node.axis :]):
        return w.expand(node)
    return w.finish(
        node,
        node.op_type,
        x,
        scale or w.b.full(x.shape[node.axis :], 1),
        bias,
        axis=node.axis,
        epsilon=float(node.epsilon),
    )


@writes(ops.GroupNormalization)
def write_group_norm(w: OnnxWriter, node: ops.GroupNormalization) -> Rewritten:
    x, scale, bias = node.inputs
    if x.shape[1] != node.groups or x.rank < 3:
        return w.expand(node)
    ones, zeros = (w.b.const(np.full(limits.table(node.groups), number, "float32")) for number in (1, 0))
    return w.finish(node, "InstanceNormalization", x, scale or ones, bias or zeros, epsilon=float(node.epsilon))


@writes(ops.LRN)
def write_lrn(w: OnnxWriter, node: ops.LRN) -> Rewritten:
    is_usual = node.x.rank == 4 and node.size % 2 == 1 and node.alpha > 0 and node.beta > 0
    if not is_usual and w.profile.has(quirks.LRN_IS_RESTRICTED):
        return w.expand(node)
    return w.finish(node, "LRN", node.x, **node.attributes())


@writes(ops.LSTM, ops.GRU, ops.RNN)
def write_recurrent(w: OnnxWriter, node: ops.Recurrent) -> None:
    b = w.b
    x, weights, recurrence, bias, lengths, *states = node.inputs
    directions, rows, hidden = recurrence.shape
    # ONNX adds a second bias, of which only the last block can matter.
    fed, recalled = b.slice(bias, 1, 0, rows), b.slice(bias, 1, rows, bias.shape[1])
    both = b.concat([fed, b.full((directions, rows - recalled.shape[1]), 0), recalled], 1)
    attrs = {
        "hidden_size": hidden,
        "direction": node.direction,
        "activations": [op.op_type for op in node.activations] * directions,
    }
    attrs |= {"clip": float(node.clip)} if node.clip else {}
    attrs |= {"linear_before_reset": 1} if node.linear_before_reset else {}
    w.finish(node, node.op_type, x, weights, recurrence, both, lengths and b.cast(lengths, "int32"), *states, **attrs)


# Reading

# These leave a single element as it is.
_PLAIN_REDUCTIONS = (ops.ReduceSum, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin, ops.ReduceMean)
# What a reduction over no elements gives.
_OF_NOTHING: dict[type[ops.Reduction], float] = {
    ops.ReduceProd: 1,
    ops.ReduceMax: -np.inf,
    ops.ReduceMin: np.inf,
    ops.ReduceLogSum: -np.inf,
    ops.ReduceLogSumExp: -np.inf,
}
_ACTIVATIONS: dict[str, type[ops.Unary]] = {"Sigmoid": ops.Sigmoid, "Tanh": ops.Tanh, "Relu": ops.Relu}
_RECURRENT: dict[str, type[ops.Recurrent]] = {"LSTM": ops.LSTM, "GRU": ops.GRU, "RNN": ops.RNN}


@reads(*_REDUCTIONS)
def read_reduce(b: Importer, op: SourceNode, x: Value, axes: Value | None = None) -> Value:
    kind, named, keepdims = _REDUCTIONS[op.type], listed(op, "axes", axes), bool(op.get("keepdims", 1))
    wide = idioms.widened(b, x)
    if (op.get("noop_with_empty_axes", 0) and not named) or not x.rank:  # each element is reduced by itself
        return (
            b.cast(b.reduce(kind, b.unsqueeze(wide, -1), [-1], False), x.dtype) if kind not in _PLAIN_REDUCTIONS else x
        )
    y = b.reduce(kind, wide, named or range(x.rank), keepdims)
    if 0 in x.shape:
        if not is_float(x.dtype) and kind in (ops.ReduceMax, ops.ReduceMin):
            raise Unsupported(f"it reduces an empty tensor of {x.dtype}")
        return b.full(y.shape, _OF_NOTHING.get(kind, 0), x.dtype)
    return b.cast(y, x.dtype)


@reads("Softmax", "LogSoftmax", "Hardmax")
def read_softmax(b: Importer, op: SourceNode, x: Value) -> Value:
    axis = b.axis(x, op.get("axis", -1 if op.version >= 13 else 1))
    # Before opset 13, all axes from `axis` on count as one.
    rows = x if op.version >= 13 else b.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    if op.type != "Hardmax":
        return b.reshape(b.op(ops.OPS[op.type], rows, axis=axis), x.shape)
    places = b.along(b.iota(rows.shape[axis], "int64"), axis, rows.rank)
    return b.reshape(b.cast(b.op(ops.Equal, places, b.op(ops.ArgMax, rows, axis=axis)), x.dtype), x.shape)


@reads("CumSum")
def read_cum_sum(b: Importer, op: SourceNode, x: Value, axis: Value) -> Value:
    return idioms.running_sum(
        b, x, axis.integers("its axis")[0], bool(op.get("exclusive", 0)), bool(op.get("reverse", 0))
    )


@reads("ArgMax", "ArgMin")
def read_arg_max(b: Importer, op: SourceNode, x: Value) -> Value:
    axis, takes_last, x = b.axis(x, op.get("axis", 0)), op.get("select_last_index", 0), idioms.widened(b, x)
    x = b.op(ops.Neg, x) if op.type == "ArgMin" else x
    y = (
        b.sub(x.shape[axis] - 1, b.op(ops.ArgMax, b.flip(x, axis), axis=axis))
        if takes_last
        else b.op(ops.ArgMax, x, axis=axis)
    )
    return y if op.get("keepdims", 1) else b.squeeze(y, axis)


@reads("TopK")
def read_top_k(b: Importer, op: SourceNode, x: Value, k: Value | None = None) -> list[Value]:
    op.ignore("sorted")  # a sorted result serves either way
    count = b.as_sizes(k, low=0)[0] if k else op.get("k")
    values, indices = b.node(
        ops.TopK, idioms.widened(b, x), k=count, axis=b.axis(x, op.get("axis", -1)), largest=bool(op.get("largest", 1))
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
    count, max_overlap = (
        b.reshape(limit, (1,)) for limit in (most or b.const(0, "int64"), nms_threshold or b.const(0, "float32"))
    )
    min_score = least and b.reshape(least, (1,))
    return b.op(
        ops.NonMaxSuppression,
        boxes,
        scores,
        count,
        max_overlap,
        min_score,
        centered=bool(op.get("center_point_box", 0)),
    )


@reads("MatMul")
def read_matmul(b: Importer, op: SourceNode, left: Value, right: Value) -> Value:
    return matmul(b, left, right)


@reads("Gemm")
def read_gemm(b: Importer, op: SourceNode, left: Value, right: Value, addend: Value | None = None) -> Value:
    if op.get("transA", 0) and left.rank != 2:
        raise Unsupported(f"it transposes an input of rank {left.rank}")
    left, beta = b.transpose(left, (1, 0)) if op.get("transA", 0) else left, op.get("beta", 1)
    y = b.mul(
        b.op(ops.Linear, left, right, None) if op.get("transB", 0) else matmul(b, left, right), op.get("alpha", 1)
    )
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
    return b.op(ops.BatchNormalization, x, scale, bias, mean, variance, epsilon=op.get("epsilon", 1e-5))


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
        ops.GroupNormalization, x, *[None, None] if plain else vectors, groups=groups, epsilon=op.get("epsilon", 1e-5)
    )


@reads("LayerNormalization", "RMSNormalization")
def read_layer_norm(b: Importer, op: SourceNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    op.ignore("stash_type")
    axis, epsilon = b.axis(x, op.get("axis", -1)), op.get("epsilon", 1e-5)
    if op.type == "RMSNormalization":
        return [affine(b, b.op(ops.RMSNormalization, x, axis=axis, epsilon=epsilon), scale, None)]
    mean = b.reduce(ops.ReduceMean, x, range(axis, x.rank))
    centred = b.sub(x, mean)
    sharpness = b.op(
        ops.Reciprocal,
        b.op(ops.Sqrt, b.add(b.reduce(ops.ReduceMean, b.mul(centred, centred), range(axis, x.rank)), epsilon)),
    )
    return [affine(b, b.op(ops.LayerNormalization, x, axis=axis, epsilon=epsilon), scale, bias), mean, sharpness]


@reads("LpNormalization")
def read_lp_norm(b: Importer, op: SourceNode, x: Value) -> Value:
    length = b.reduce(ops.ReduceL1 if op.choice("p", (1, 2), 2) == 1 else ops.ReduceL2, x, [op.get("axis", -1)])
    return b.div(x, b.where(b.apply(ops.Equal, length, 0), 1, length))


@reads("LRN")
def read_lrn(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.op(
        ops.LRN,
        x,
        size=op.get("size"),
        alpha=op.get("alpha", 1e-4),
        beta=op.get("beta", 0.75),
        bias=op.get("bias", 1.0),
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
    usual = tuple(activation.op_type for activation in _RECURRENT[op.type].activations)
    directions, rows, _ = static_shape(weights.shape, "the shape of its weights")
    activations, is_batch_first = op.get("activations", usual * directions), op.get("layout", 0)
    first = activations[: len(usual)]
    if not set(first) <= _ACTIVATIONS.keys() or activations[: len(first) * directions] != first * directions:
        raise Unsupported(f"mconv does not handle its activations {', '.join(activations)}")
    if any(peepholes and peepholes.splat_value() != 0 for peepholes in others[2:]):
        raise Unsupported("it has peepholes")
    states = [*others, None, None][: 2 if op.type == "LSTM" else 1]
    x, *states = (value and (b.transpose(value, (1, 0, 2)) if is_batch_first else value) for value in (x, *states))  # type: ignore[assignment]
    fed, recalled = b.split(bias or b.full((directions, 2 * rows), 0), 2, 1)
    settings = {
        "activations": tuple(_ACTIVATIONS[name] for name in first),
        "clip": op.get("clip", 0.0),
        "linear_before_reset": bool(op.get("linear_before_reset", 0)),
    }
    # Only the candidate's two biases must stay apart.
    summed = rows // 3 * 2 if settings["linear_before_reset"] else rows
    joined = b.concat(
        [b.slice(b.add(fed, recalled), 1, 0, summed), *(b.slice(part, 1, summed, rows) for part in (fed, recalled))], 1
    )
    direction = op.choice("direction", ("forward", "reverse", "bidirectional"), "forward")
    y, *last = b.node(
        ops.OPS[op.type],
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
