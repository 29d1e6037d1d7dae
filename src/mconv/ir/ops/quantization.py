"""Quantisation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.ir.node import Node, Type
from mconv.ir.ops.arithmetic import Max, Min
from mconv.ir.ops.elementwise import Elementwise
from mconv.ir.ops.logic import Equal, Greater
from mconv.ir.ops.unary import Round
from mconv.ir.tensors import Mapped, Tensor

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class LinearQuantization(Node, abstract=True):
    """A conversion between floats and integers. Scale and zero point are scalars, or vectors along `axis`."""

    x: Value
    scale: Value
    zero_point: Value
    _: KW_ONLY
    axis: int = 0

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return axis if slot == 0 else self.axis

    def transposed_attributes(self, perm: Sequence[int]) -> dict[str, Any] | None:
        return None if self.scale.rank or self.zero_point.rank else {}

    def lazy_result(self, tensors: list[Any], index: int, shape: tuple[int, ...]) -> Tensor:
        """`evaluate` gets the scale and the zero point shaped to broadcast."""
        ones = (1,) * (len(shape) - self.axis - 1)
        parameters = [tensor.reshaped(tensor.shape + ones) if tensor.shape else tensor for tensor in tensors[1:]]
        return Mapped(shape, self.y.dtype, [tensors[0], *parameters], self.evaluate)

    def _broadcast_parameters(self, b: Builder) -> list[Value]:
        floats = [b.cast(value, "float32") for value in (self.scale, self.zero_point)]
        return [b.along(value, self.axis, self.x.rank) if value.rank else value for value in floats]


class QuantizeLinear(LinearQuantization):
    """round(x / scale) + zero_point, saturated to the type of the zero point."""

    def infer(self, b: Builder) -> Type:
        return self.x.shape, self.zero_point.dtype

    def evaluate(self, x: Array, scale: Array, zero_point: Array) -> Array:
        integers = np.iinfo(self.y.dtype)
        return np.clip(np.rint(x / scale) + zero_point, integers.min, integers.max)

    def expand(self, b: Builder) -> Value:
        scale, zero_point = self._broadcast_parameters(b)
        integers = np.iinfo(self.y.dtype)
        rounded = b.add(b.op(Round, b.div(self.x, scale)), zero_point)
        return b.cast(b.clip(rounded, integers.min, integers.max), self.y.dtype)


class DequantizeLinear(LinearQuantization):
    """(x - zero_point) * scale, in float32."""

    def infer(self, b: Builder) -> Type:
        return self.x.shape, "float32"

    def evaluate(self, x: Array, scale: Array, zero_point: Array) -> Array:
        return (x.astype("float32") - zero_point) * scale

    def expand(self, b: Builder) -> Value:
        scale, zero_point = self._broadcast_parameters(b)
        return b.mul(b.sub(b.cast(self.x, "float32"), zero_point), scale)


class FakeQuantize(Elementwise):
    """OpenVINO's rounding to `levels` even steps of an input range, which are mapped to an output range."""

    x: Value
    input_low: Value
    input_high: Value
    output_low: Value
    output_high: Value
    _: KW_ONLY
    levels: int

    def infer(self, b: Builder) -> Type:
        return b.broadcast_shape(*(value.shape for value in self.inputs)), self.x.dtype

    def expand(self, b: Builder) -> Value:
        x, low, high, top_level = self.x, self.input_low, self.input_high, self.levels - 1
        scale = b.div(b.sub(self.output_high, self.output_low), top_level)
        if low.const and high.const and (low.array() < high.array()).all():
            gain = b.div(top_level, b.sub(high, low))
            level = b.op(Round, b.clip(b.sub(b.mul(x, gain), b.mul(low, gain)), 0, top_level))
        else:  # the range may be empty or reversed
            width = b.where(b.op(Equal, low, high), 1, b.sub(high, low))
            level = b.op(Round, b.mul(b.div(b.sub(x, low), width), top_level))
            level = b.where(b.op(Greater, x, b.op(Max, low, high)), top_level, level)
            level = b.where(b.op(Greater, x, b.op(Min, low, high)), level, 0)
        return b.add(b.mul(level, scale), self.output_low)
