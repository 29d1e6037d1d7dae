"""Fourier transforms. A complex tensor has a last axis of 2."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

import numpy as np

from mconv.errors import Unsupported
from mconv.ir.dims import Shape, with_axis
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value, static
from mconv.ir.node import Node, Type
from mconv.ir.ops.convolution import Conv
from mconv.ir.ops.linear import Linear

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

LONGEST = 4096  # the matrix grows with the square of the length
# The first and the middle bin of a real signal are real. Where they are negative, PyTorch's phase is pi, but the
# formula that it exports to ONNX gives -pi for an imaginary part of exactly 0. This turn is below a float32 step.
ONNX_TILT = -(2.0**-25)


class STFT(Node):
    """ONNX's short-time Fourier transform, from real (batch, samples) to (batch, frames, frequencies, 2)."""

    x: Value
    window: Value
    _: KW_ONLY
    step: int
    one_sided: bool

    batched_inputs = ("x",)

    def frequencies(self) -> int:
        length = static(self.window.shape[0], "the length of a frame")
        return length // 2 + 1 if self.one_sided else length

    def infer(self, b: Builder) -> Type:
        batch, samples = self.x.shape
        return (batch, (samples - self.window.shape[0]) // self.step + 1, self.frequencies(), 2), self.x.dtype

    def expand(self, b: Builder) -> Value:
        return short_time_transform(b, self.x, self.window, self.step, self.frequencies(), ONNX_TILT)

    def nonempty_sizes(self) -> Shape:
        return self.y.shape[1:2]


class DFT(Node):
    """The Fourier transform along one axis, of a real tensor if the last axis is 1. It is too long for a matrix."""

    x: Value
    _: KW_ONLY
    axis: int
    inverse: bool
    # Only the first half of the frequencies, for a real signal.
    one_sided: bool

    needs_elements = True

    def infer(self, b: Builder) -> Type:
        length = self.x.shape[self.axis]
        return (
            *with_axis(self.x.shape[:-1], self.axis, length // 2 + 1 if self.one_sided else length),
            2,
        ), self.x.dtype

    def result_axis(self, slot: int, axis: int, index: int = 0) -> int | None:
        return None if axis in (self.axis, self.x.rank - 1) else axis

    def expand(self, b: Builder) -> Value:
        length = static(self.x.shape[self.axis], "the length of a transformed axis")
        return apply_matrix(
            b, self.x, self.axis, dft_matrix(length, self.inverse)[: length // 2 + 1 if self.one_sided else None]
        )


def apply_matrix(b: Builder, x: Value, axis: int, matrix: Array) -> Value:
    """Applies a complex matrix along one axis."""
    rows, parts = b.move_axis(x, axis, -2), static(x.shape[-1], "the last axis of a complex tensor")
    to_real, to_imaginary = np.stack([matrix.real, -matrix.imag], -1), np.stack([matrix.imag, matrix.real], -1)
    weight = np.stack([to_real, to_imaginary], 1)[..., :parts].reshape(2 * len(matrix), -1)
    y = b.op(Linear, b.reshape(rows, (*rows.shape[:-2], -1)), b.const(weight, "float32"))
    return b.move_axis(b.reshape(y, (*rows.shape[:-2], len(matrix), 2)), -2, axis)


def dft_matrix(length: int, inverse: bool, tilt: float = 0) -> Array:
    """The complex matrix (outputs, inputs) of a transform. `tilt` turns its real rows by that angle."""
    if length > LONGEST:
        raise Unsupported(f"its length of {length} is above the limit of {LONGEST}")
    matrix = np.fft.ifft(np.eye(length)) if inverse else np.fft.fft(np.eye(length))
    if tilt:
        real_rows = 2 * np.arange(length) % length == 0
        matrix[real_rows] = matrix[real_rows].real * complex(1, tilt)
    return matrix


def short_time_transform(b: Builder, x: Value, window: Value, step: int, frequencies: int, tilt: float = 0) -> Value:
    """An STFT, from real signals along the last axis to (..., frames, frequencies, 2)."""
    length = static(window.shape[0], "the length of a frame")
    waves = dft_matrix(length, inverse=False, tilt=tilt)[:frequencies]
    filters = b.mul(window, np.stack([waves.real, waves.imag], 1).reshape(-1, 1, length))
    signals = b.reshape(x, (-1, 1, x.shape[-1]))
    parts = b.op(Conv, signals, filters, strides=(step,), dilations=(1,), pads=((0, 0),))
    return b.move_axis(b.reshape(parts, (*x.shape[:-1], frequencies, 2, -1)), -1, -3)
