"""Normalisations."""

from __future__ import annotations

import numpy as np

from mconv.converters.onnx import quirks
from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import TRANSFORMER_OPSET, OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.ir import dims, ops
from mconv.ir.graph import Value
from mconv.ir.ops.normalization import affine, standardize
from mconv.support import limits
from mconv.support.notes import note


@writes(ops.BatchNormalization)
def write_batch_norm(w: OnnxWriter, node: ops.BatchNormalization) -> None:
    w.finish(node, node.op_type, *node.inputs, epsilon=float(node.epsilon))


@writes(ops.LayerNormalization)
def write_layer_norm(w: OnnxWriter, node: ops.LayerNormalization) -> Rewritten:
    x, scale, bias = node.x, node.scale, node.bias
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


@writes(ops.RMSNormalization)
def write_rms_norm(w: OnnxWriter, node: ops.RMSNormalization) -> Rewritten:
    if w.opset < TRANSFORMER_OPSET or not node.scale:
        return w.expand(node)
    return w.finish(node, node.op_type, node.x, node.scale, axis=node.axis, epsilon=float(node.epsilon))


@writes(ops.GroupNormalization)
def write_group_norm(w: OnnxWriter, node: ops.GroupNormalization) -> Rewritten:
    x, scale, bias = node.x, node.scale, node.bias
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


# Reading


@reads("BatchNormalization")
def read_batch_norm(
    b: Importer, op: SourceNode, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
) -> Value | list[Value]:
    epsilon, momentum = op.get("epsilon", 1e-5), op.get("momentum", 0.9)
    if op.get("training_mode", 0):
        return _batch_norm_in_training(b, x, scale, bias, (mean, variance), epsilon, momentum)
    op.ignore("spatial")  # the shape of the statistics tells
    vectors = [scale, bias, mean, variance]
    if scale.rank == 1:
        return b.op(ops.BatchNormalization, x, scale, bias, mean, variance, epsilon=epsilon)
    # Before opset 9, each position may have statistics of its own.
    rows = b.reshape(x, (x.shape[0], dims.product(x.shape[1:])))
    scale, bias, mean, variance = (b.reshape(vector, (-1,)) for vector in vectors)
    return b.reshape(b.op(ops.BatchNormalization, rows, scale, bias, mean, variance, epsilon=epsilon), x.shape)


def _batch_norm_in_training(
    b: Importer, x: Value, scale: Value, bias: Value, running: tuple[Value, Value], epsilon: float, momentum: float
) -> list[Value]:
    note("a BatchNormalization is in training mode, so it uses the statistics of its input, as in the source")
    axes = [0, *range(2, x.rank)]
    mean = b.reduce(ops.ReduceMean, x, axes)
    centered = b.sub(x, mean)
    variance = b.reduce(ops.ReduceMean, b.mul(centered, centered), axes)
    normalized = b.div(centered, b.op(ops.Sqrt, b.add(variance, epsilon)))
    y = b.add(b.mul(normalized, b.along(scale, 1, x.rank)), b.along(bias, 1, x.rank))
    pairs = zip(running, (mean, variance))
    return [y, *(b.add(b.mul(old, momentum), b.mul(b.reshape(new, (-1,)), 1 - momentum)) for old, new in pairs)]


@reads("MeanVarianceNormalization")
def read_mean_variance_norm(b: Importer, op: SourceNode, x: Value) -> Value:
    if op.version >= 9:
        return standardize(b, x, op.get("axes", (0, 2, 3)), op.get("epsilon", 1e-9), inside_root=False)
    axes = [axis for axis in range(x.rank) if axis != 1 or op.get("across_channels", 0)]
    if op.get("normalize_variance", 1):
        return standardize(b, x, axes, 0)
    return b.sub(x, b.reduce(ops.ReduceMean, x, axes))


@reads("InstanceNormalization", "GroupNormalization")
def read_group_norm(b: Importer, op: SourceNode, x: Value, scale: Value, bias: Value) -> Value:
    op.ignore("stash_type")
    groups, vectors = op.get("num_groups", scale.shape[0]), [scale, bias]
    if op.type == "GroupNormalization" and op.version < 21:  # one entry per group
        vectors = [
            b.reshape(b.expand(b.unsqueeze(vector, 1), (groups, x.shape[1] // groups)), (-1,)) for vector in vectors
        ]
    epsilon = op.get("epsilon", 1e-5)
    if scale.splat_value() == 1 and bias.splat_value() == 0:
        return b.op(ops.GroupNormalization, x, groups=groups, epsilon=epsilon)
    return b.op(ops.GroupNormalization, x, *vectors, groups=groups, epsilon=epsilon)


@reads("LayerNormalization")
def read_layer_norm(b: Importer, op: SourceNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    op.ignore("stash_type")
    axis, epsilon = b.axis(x, op.get("axis", -1)), op.get("epsilon", 1e-5)
    mean = b.reduce(ops.ReduceMean, x, range(axis, x.rank))
    y = affine(b, b.op(ops.LayerNormalization, x, axis=axis, epsilon=epsilon), scale, bias)
    return [y, mean, inverse_root_mean_square(b, b.sub(x, mean), axis, epsilon)]


@reads("RMSNormalization", "SimplifiedLayerNormalization")  # the second is onnxruntime's name for it
def read_rms_norm(b: Importer, op: SourceNode, x: Value, scale: Value) -> list[Value]:
    op.ignore("stash_type")
    axis, epsilon = b.axis(x, op.get("axis", -1)), op.get("epsilon", 1e-5)
    y = affine(b, b.op(ops.RMSNormalization, x, axis=axis, epsilon=epsilon), scale, None)
    return [y, inverse_root_mean_square(b, x, axis, epsilon)]


def inverse_root_mean_square(b: Importer, x: Value, axis: int, epsilon: float) -> Value:
    power = b.reduce(ops.ReduceMean, b.mul(x, x), range(axis, x.rank))
    return b.op(ops.Reciprocal, b.op(ops.Sqrt, b.add(power, epsilon)))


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
