"""Normalisations. Scale and bias are optional wherever they are not statistics."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from mconv.ir.graph import Node, Value
from mconv.ir.ops.registry import Type, defines, expands, like_input
from mconv.support import limits

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


@defines("BatchNormalization", "GroupNormalization")
def infer_per_channel(b: Builder, node: Node) -> Type:
    """Inputs after the first are vectors with one entry per channel."""
    for vector in list(node.operands())[1:]:
        b.same_size(node.x.shape[1], vector.shape[0], "the channels of its input and of its weights")
    return like_input(b, node)


@defines("LayerNormalization", "RMSNormalization")
def infer_trailing(b: Builder, node: Node) -> Type:
    """Normalises all axes from `axis` on. Scale and bias have the shape of those axes."""
    for weights in list(node.operands())[1:]:
        for pair in zip(node.x.shape[node.axis :], weights.shape, strict=True):
            b.same_size(*pair, "the sizes of its input and of its weights")
    return like_input(b, node)


defines("LRN")(like_input)


def standardize(b: Builder, x: Value, axes: Iterable[int], epsilon: float, inside_root: bool = True) -> Value:
    axes = list(axes)
    centred = b.sub(x, b.reduce("Mean", x, axes))
    variance = b.reduce("Mean", b.mul(centred, centred), axes)
    deviation = b.op("Sqrt", b.add(variance, epsilon)) if inside_root else b.add(b.op("Sqrt", variance), epsilon)
    return b.div(centred, deviation)


def affine(b: Builder, x: Value, scale: Value | None, bias: Value | None, axis: int | None = None) -> Value:
    """x * scale + bias. With `axis`, both are vectors along it."""
    for op, operand in (("Mul", scale), ("Add", bias)):
        if operand:
            x = b.op(op, x, operand if axis is None else b.along(operand, axis, x.rank))
    return x


@expands("BatchNormalization")
def expand_batch_norm(b: Builder, node: Node) -> Value:
    return affine(b, node.x, *batch_norm_affine(b, node), axis=1)


def batch_norm_affine(b: Builder, node: Node) -> tuple[Value, Value]:
    """The one scale and one bias that it amounts to."""
    _, scale, bias, mean, variance = node.inputs
    gain = b.div(scale, b.op("Sqrt", b.add(variance, node.epsilon)))
    return gain, b.sub(bias, b.mul(mean, gain))


@expands("LayerNormalization")
def expand_layer_norm(b: Builder, node: Node) -> Value:
    x, scale, bias = node.inputs
    return affine(b, standardize(b, x, range(node.axis, x.rank), node.epsilon), scale, bias)


@expands("RMSNormalization")
def expand_rms_norm(b: Builder, node: Node) -> Value:
    x, scale = node.inputs
    power = b.reduce("Mean", b.mul(x, x), range(node.axis, x.rank))
    return affine(b, b.div(x, b.op("Sqrt", b.add(power, node.epsilon))), scale, None)


@expands("GroupNormalization")
def expand_group_norm(b: Builder, node: Node) -> Value:
    """Leaves one group per channel, which is instance normalisation."""
    x, scale, bias = node.inputs
    grouped = b.reshape(x, (x.shape[0], node.groups, -1))
    normal = b.op("GroupNormalization", grouped, None, None, **node.attrs)
    return affine(b, b.reshape(normal, x.shape), scale, bias, axis=1)


def group_norm_by_rows(b: Builder, node: Node) -> Value:
    """A GroupNormalization as a LayerNormalization with one row per group."""
    x, scale, bias = node.inputs
    grouped = b.op(
        "LayerNormalization", b.reshape(x, (x.shape[0], node.groups, -1)), None, None, axis=2, epsilon=node.epsilon
    )
    return affine(b, b.reshape(grouped, x.shape), scale, bias, axis=1)


def window_lrn(
    b: Builder, x: Value, axes: list[int], before: int, after: int, alpha: float, beta: float, bias: float
) -> Value:
    """Local response normalisation over any window. `alpha` multiplies the sum of squares as it is."""
    total = b.mul(x, x)
    for axis in axes:
        padded = b.pad(total, [(before, after) if other == axis else (0, 0) for other in range(x.rank)])
        starts = range(limits.pieces(before + after + 1))
        total, *others = (b.slice(padded, axis, start, start + x.shape[axis]) for start in starts)
        for shifted in others:
            total = b.add(total, shifted)
    return b.mul(x, b.apply("Pow", b.add(b.mul(total, alpha), bias), -beta))


@expands("LRN")
def expand_lrn(b: Builder, node: Node) -> Value:
    return window_lrn(
        b, node.x, [1], (node.size - 1) // 2, node.size // 2, node.alpha / node.size, node.beta, node.bias
    )
