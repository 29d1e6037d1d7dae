"""Rules that fuse normalisations, and fold a scale and a bias into them."""

from __future__ import annotations

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import FP16_MAX, Array
from mconv.ir.graph import Value, static
from mconv.passes.op_patterns import (
    Add,
    Div,
    GroupNormalization,
    LayerNormalization,
    Mul,
    ReduceMean,
    Reshape,
    RMSNormalization,
    Sqrt,
    Sub,
)
from mconv.passes.patterns import ANY, Pattern, X, capture, constant, only_use, optional, rule, splat
from mconv.passes.rules.factors import is_inexact
from mconv.passes.rules.weights import as_vector, per_channel


def root_mean_square(x: Pattern) -> Pattern:
    mean = ReduceMean(Mul(x, x), keepdims=True).as_node("mean")
    return Sqrt(mean | Add(mean, splat("epsilon")))


def _is_over_last_axes(mean: ops.ReduceMean) -> bool:
    return mean.axes == tuple(range(mean.axes[0], mean.x.rank))


CENTERED = Sub(X, ReduceMean(X, keepdims=True).as_node("center")).as_value("centered")


@rule(Div(CENTERED, root_mean_square(capture("centered"))))
def fuse_layer_norm(
    b: Builder, x: Value, center: ops.ReduceMean, mean: ops.ReduceMean, epsilon: float | None
) -> Value | None:
    if x.dtype != "float32" or not _is_over_last_axes(mean) or center.axes != mean.axes:
        return None
    return b.op(ops.LayerNormalization, x, axis=mean.axes[0], epsilon=epsilon or 0.0)


@rule(Div(X, root_mean_square(X)))
def fuse_rms_norm(b: Builder, x: Value, mean: ops.ReduceMean, epsilon: float | None) -> Value | None:
    if x.dtype != "float32" or not _is_over_last_axes(mean):
        return None
    return b.op(ops.RMSNormalization, x, axis=mean.axes[0], epsilon=epsilon or 0.0)


@rule(Reshape(only_use(LayerNormalization(Reshape(X), axis=2) | GroupNormalization(Reshape(X))).as_node("norm")))
def fuse_group_norm(b: Builder, node: ops.Reshape, x: Value, norm: ops.Normalization) -> Value | None:
    """A normalisation of (batch, groups, rest) between two reshapes."""
    if norm.x.rank < 3 or node.y.rank < 3:
        return None
    batch, groups = norm.x.shape[:2]
    channels = node.shape[1]
    if isinstance(norm, ops.GroupNormalization) and norm.groups != groups:
        return None
    if batch != node.shape[0] or not isinstance(groups, int) or not isinstance(channels, int) or channels % groups:
        return None
    return b.op(ops.GroupNormalization, b.reshape(x, node.shape), groups=groups, epsilon=norm.epsilon)


_WITHOUT_SCALE = LayerNormalization(ANY) | RMSNormalization(ANY) | GroupNormalization(ANY)
_WITHOUT_BIAS = LayerNormalization(ANY, optional(ANY)) | GroupNormalization(ANY, optional(ANY))


@rule(Mul(only_use(_WITHOUT_SCALE).as_node("norm"), constant("scale")))
def fold_norm_scale(b: Builder, node: ops.Mul, norm: ops.Normalization, scale: Value) -> Value | None:
    return _with_weights(b, norm, 1, scale) if norm.y.shape == node.y.shape else None


@rule(Add(only_use(_WITHOUT_BIAS).as_node("norm"), constant("bias")))
def fold_norm_bias(b: Builder, node: ops.Add, norm: ops.Normalization, bias: Value) -> Value | None:
    return _with_weights(b, norm, 2, bias) if norm.y.shape == node.y.shape else None


def _with_weights(b: Builder, norm: ops.Normalization, slot: int, weights: Value) -> Value | None:
    """The normalisation with one more input, if `weights` have one entry per normalised element or per channel."""
    inputs = list(norm.inputs)
    if isinstance(norm, ops.TrailingNormalization):
        normalized = norm.y.shape[norm.axis :]
        if weights.shape[-len(normalized) :] == normalized and dims.product(weights.shape) == dims.product(normalized):
            inputs[slot] = b.reshape(weights, normalized)
            return b.rebuild(norm, *inputs)
    is_instance_norm = isinstance(norm, ops.LayerNormalization) and norm.axis == 2 and norm.scale is None
    if not is_instance_norm and not isinstance(norm, ops.GroupNormalization):
        return None
    inputs[slot] = per_channel(b, weights, norm.y, 1)
    if inputs[slot] is None:
        return None
    if isinstance(norm, ops.GroupNormalization):
        return b.rebuild(norm, *inputs)
    channels = static(norm.y.shape[1], "the number of channels")
    return b.op(ops.GroupNormalization, *inputs, groups=channels, epsilon=norm.epsilon)


def as_batch_norm(b: Builder, x: Value, scale: Array, shift: Array) -> Value | None:
    """x * scale + shift in one pass over a sample, if those vary only by channel and fit a phone's fp16."""
    if x.rank < 3 or x.shape[0] != 1 or not np.abs(np.append(scale, shift)).max() < FP16_MAX:
        return None
    vectors = [as_vector(numbers, x, 1) for numbers in (scale, shift, np.zeros(()), np.ones(()))]
    if any(vector is None for vector in vectors):
        return None
    return b.op(ops.BatchNormalization, x, *(b.const(vector, "float32") for vector in vectors), epsilon=0.0)


@rule(Add(only_use(Mul(X, constant("factor"))), constant("addend")))
def affine_to_batch_norm(b: Builder, x: Value, factor: Value, addend: Value) -> Value | None:
    """It hides both steps from the rules that fold them, so the targets run it last."""
    if x.rank != 4 or not is_inexact(x) or not all(per_channel(b, operand, x, 1) for operand in (factor, addend)):
        return None
    return as_batch_norm(b, x, factor.array(), addend.array())
