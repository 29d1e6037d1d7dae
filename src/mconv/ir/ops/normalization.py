"""Normalisations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

from mconv.ir.graph import Value
from mconv.ir.node import Node, Type
from mconv.ir.ops.arithmetic import Add, Mul, Pow
from mconv.ir.ops.reduction import ReduceMean
from mconv.ir.ops.unary import Sqrt
from mconv.support import limits

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Normalization(Node, abstract=True):
    """A division by a standard deviation, with `epsilon` added to the variance."""

    x: Value
    _: KW_ONLY
    epsilon: float


def _infer_per_channel(b: Builder, node: Normalization) -> Type:
    for vector in filter(None, node.inputs[1:]):
        b.same_size(node.x.shape[1], vector.shape[0], "the channels of its input and of its weights")
    return node.x.shape, node.x.dtype


class BatchNormalization(Normalization):
    """A normalisation by stored statistics. The inputs after the first have one entry per channel."""

    scale: Value
    bias: Value
    mean: Value
    variance: Value

    def infer(self, b: Builder) -> Type:
        return _infer_per_channel(b, self)

    def as_affine(self, b: Builder) -> tuple[Value, Value]:
        """The one scale and one bias that it amounts to."""
        gain = b.div(self.scale, b.op(Sqrt, b.add(self.variance, self.epsilon)))
        return gain, b.sub(self.bias, b.mul(self.mean, gain))

    def expand(self, b: Builder) -> Value:
        return affine(b, self.x, *self.as_affine(b), axis=1)

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return axis if slot == 0 and axis != 1 else None


class GroupNormalization(Normalization):
    """A normalisation of each group of channels. Scale and bias have one entry per channel."""

    scale: Value | None = None
    bias: Value | None = None
    _: KW_ONLY
    groups: int

    needs_elements = True
    batched_inputs = ("x",)

    def infer(self, b: Builder) -> Type:
        return _infer_per_channel(b, self)

    def expand(self, b: Builder) -> Value:
        """Leaves one group per channel, which is instance normalisation."""
        normal = b.op(GroupNormalization, self._grouped(b), groups=self.groups, epsilon=self.epsilon)
        return affine(b, b.reshape(normal, self.x.shape), self.scale, self.bias, axis=1)

    def as_layer_norm(self, b: Builder) -> Value:
        """The same result from a LayerNormalization with one row per group."""
        normal = b.op(LayerNormalization, self._grouped(b), axis=2, epsilon=self.epsilon)
        return affine(b, b.reshape(normal, self.x.shape), self.scale, self.bias, axis=1)

    def _grouped(self, b: Builder) -> Value:
        return b.reshape(self.x, (self.x.shape[0], self.groups, -1))


class TrailingNormalization(Normalization, abstract=True):
    """A normalisation over all axes from `axis` on. Scale and bias have the shape of those axes."""

    scale: Value | None = None
    _: KW_ONLY
    axis: int

    needs_elements = True

    def infer(self, b: Builder) -> Type:
        for weights in filter(None, self.inputs[1:]):
            for pair in zip(self.x.shape[self.axis :], weights.shape, strict=True):
                b.same_size(*pair, "the sizes of its input and of its weights")
        return self.x.shape, self.x.dtype

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return axis if slot == 0 and axis < self.axis else None


class LayerNormalization(TrailingNormalization):
    """A normalisation of the axes from `axis` on, to a mean of 0 and a variance of 1."""

    bias: Value | None = None

    def expand(self, b: Builder) -> Value:
        return affine(b, standardize(b, self.x, range(self.axis, self.x.rank), self.epsilon), self.scale, self.bias)


class RMSNormalization(TrailingNormalization):
    """A division by the root mean square of the axes from `axis` on."""

    def expand(self, b: Builder) -> Value:
        power = b.reduce(ReduceMean, b.mul(self.x, self.x), range(self.axis, self.x.rank))
        return affine(b, b.div(self.x, b.op(Sqrt, b.add(power, self.epsilon))), self.scale, None)


class LRN(Node):
    """Local response normalisation across `size` channels."""

    x: Value
    _: KW_ONLY
    size: int
    alpha: float
    beta: float
    bias: float

    def expand(self, b: Builder) -> Value:
        before, after = (self.size - 1) // 2, self.size // 2
        return window_lrn(b, self.x, [1], before, after, self.alpha / self.size, self.beta, self.bias)

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return axis if axis != 1 else None


def standardize(b: Builder, x: Value, axes: Iterable[int], epsilon: float, inside_root: bool = True) -> Value:
    axes = list(axes)
    centred = b.sub(x, b.reduce(ReduceMean, x, axes))
    variance = b.reduce(ReduceMean, b.mul(centred, centred), axes)
    deviation = b.op(Sqrt, b.add(variance, epsilon)) if inside_root else b.add(b.op(Sqrt, variance), epsilon)
    return b.div(centred, deviation)


def affine(b: Builder, x: Value, scale: Value | None, bias: Value | None, axis: int | None = None) -> Value:
    """x * scale + bias. With `axis`, both are vectors along it."""
    if scale:
        x = b.op(Mul, x, scale if axis is None else b.along(scale, axis, x.rank))
    if bias:
        x = b.op(Add, x, bias if axis is None else b.along(bias, axis, x.rank))
    return x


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
    return b.mul(x, b.apply(Pow, b.add(b.mul(total, alpha), bias), -beta))
