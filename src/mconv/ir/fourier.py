"""Fourier transforms, as matrix products and convolutions. A complex tensor has a last axis of 2, a real one of 1."""

from __future__ import annotations

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value, static

LONGEST = 4096  # the matrix grows with the square of the length


def _waves(length: int, inverse: bool) -> Array:
    """(outputs, inputs)."""
    if length > LONGEST:
        raise Unsupported(f"its length of {length} is above the limit of {LONGEST}")
    return (np.fft.ifft if inverse else np.fft.fft)(np.eye(length))


def _multiply(b: Builder, x: Value, axis: int, matrix: Array) -> Value:
    """Applies a complex matrix along one axis, which is first cut or filled with zeros to fit."""
    rows = b.move_axis(x, axis, -2)
    rows = b.pad(rows, [(0, matrix.shape[1] - static(rows.shape[-2], "the length of a transformed axis")), (0, 0)])
    real_form = np.stack([np.stack([matrix.real, -matrix.imag], -1), np.stack([matrix.imag, matrix.real], -1)], 1)[
        ..., : static(rows.shape[-1], "the last axis of a complex tensor")
    ]
    y = b.op(
        ops.Linear,
        b.reshape(rows, (*rows.shape[:-2], -1)),
        b.const(real_form.reshape(2 * len(matrix), -1), "float32"),
        None,
    )
    return b.move_axis(b.reshape(y, (*rows.shape[:-2], len(matrix), 2)), -2, axis)


def transform(b: Builder, x: Value, axis: int, length: int | None, inverse: bool, one_sided: bool) -> Value:
    """With `one_sided`, the spectrum is that of a real signal and lacks its mirrored half."""
    size = static(x.shape[axis], "the length of a transformed axis")
    length = length or (2 * (size - 1) if one_sided and inverse else size)
    matrix, half = _waves(length, inverse), length // 2 + 1
    if one_sided:
        matrix = (
            matrix[:, :half] * [1 if 2 * index in (0, length) else 2 for index in range(half)]
            if inverse
            else matrix[:half]
        )
    return _multiply(b, x, axis, matrix)


def short_time_transform(b: Builder, x: Value, window: Value, step: int, frequencies: int) -> Value:
    """From real signals along the last axis to (..., frames, frequencies, 2)."""
    length = static(window.shape[0], "the length of a frame")
    waves = _waves(length, inverse=False)[:frequencies]
    filters = b.mul(window, np.stack([waves.real, waves.imag], 1).reshape(-1, 1, length))
    parts = b.op(
        ops.Conv,
        b.reshape(x, (-1, 1, x.shape[-1])),
        filters,
        None,
        strides=(step,),
        dilations=(1,),
        pads=((0, 0),),
        group=1,
    )
    return b.move_axis(b.reshape(parts, (*x.shape[:-1], frequencies, 2, -1)), -1, -3)
