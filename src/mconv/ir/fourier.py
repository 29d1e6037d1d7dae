"""Builds Fourier transforms. A complex tensor has a last axis of 2, a real one of 1."""

from __future__ import annotations

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.graph import Value
from mconv.ir.ops.spectra import LONGEST, apply_matrix, dft_matrix


def transform(
    b: Builder, x: Value, axis: int, length: Dim | None, inverse: bool, one_sided: bool, tilt: float = 0
) -> Value:
    """A DFT along one axis. With `one_sided`, the spectrum is that of a real signal and lacks its mirrored half.

    A short one of a fixed length is a matrix product, which every runtime does quickly.
    """
    is_half = one_sided and inverse
    length = length or (2 * (x.shape[axis] - 1) if is_half else x.shape[axis])
    half = length // 2 + 1
    x = _with_length(b, x, axis, half if is_half else length)
    if isinstance(length, int) and length <= LONGEST:
        matrix, count = dft_matrix(length, inverse, tilt), length // 2 + 1
        if is_half:  # a frequency also stands for its mirror image, unless it is its own
            matrix = matrix[:, :count] * [1 if 2 * index in (0, length) else 2 for index in range(count)]
        return apply_matrix(b, x, axis, matrix[:count] if one_sided and not inverse else matrix)
    if is_half:
        mirrored = b.flip(b.slice(x, axis, 1, length - half + 1), axis)
        x = b.concat([x, b.mul(mirrored, b.const([1, -1], "float32")) if x.shape[-1] == 2 else mirrored], axis)
    y = b.op(ops.DFT, x, axis=axis, inverse=inverse, one_sided=one_sided and not inverse and x.shape[-1] == 1)
    return b.slice(y, axis, 0, half) if one_sided and not inverse else y


def _with_length(b: Builder, x: Value, axis: int, length: Dim) -> Value:
    """Cropped, or padded with zeros."""
    pads = [(0, dims.maximum(length - x.shape[axis], 0)), *[(0, 0)] * (x.rank - axis - 1)]
    return b.slice(b.pad(x, pads), axis, 0, length)
