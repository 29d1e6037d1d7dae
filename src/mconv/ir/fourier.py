"""Fourier transforms, as matrix products. A complex tensor has a last axis of 2, a real one of 1."""

from __future__ import annotations

import numpy as np

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value, static
from mconv.ir.ops.spectra import dft_matrix


def _multiply(b: Builder, x: Value, axis: int, matrix: Array) -> Value:
    """Applies a complex matrix along one axis, which is first cropped or padded with zeros to fit."""
    rows = b.move_axis(x, axis, -2)
    rows = b.pad(rows, [(0, matrix.shape[1] - static(rows.shape[-2], "the length of a transformed axis")), (0, 0)])
    parts = static(rows.shape[-1], "the last axis of a complex tensor")
    to_real, to_imaginary = np.stack([matrix.real, -matrix.imag], -1), np.stack([matrix.imag, matrix.real], -1)
    weight = np.stack([to_real, to_imaginary], 1)[..., :parts].reshape(2 * len(matrix), -1)
    y = b.op(ops.Linear, b.reshape(rows, (*rows.shape[:-2], -1)), b.const(weight, "float32"))
    return b.move_axis(b.reshape(y, (*rows.shape[:-2], len(matrix), 2)), -2, axis)


def transform(
    b: Builder, x: Value, axis: int, length: int | None, inverse: bool, one_sided: bool, tilt: float = 0
) -> Value:
    """A DFT along one axis. With `one_sided`, the spectrum is that of a real signal and lacks its mirrored half."""
    size = static(x.shape[axis], "the length of a transformed axis")
    length = length or (2 * (size - 1) if one_sided and inverse else size)
    matrix, half = dft_matrix(length, inverse, tilt), length // 2 + 1
    if one_sided and inverse:  # a frequency also stands for its mirror image, unless it is its own
        matrix = matrix[:, :half] * [1 if 2 * index in (0, length) else 2 for index in range(half)]
    elif one_sided:
        matrix = matrix[:half]
    return _multiply(b, x, axis, matrix)
