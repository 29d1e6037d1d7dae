"""Fourier transforms, as matrix products. A complex tensor has a last axis of 2."""

from __future__ import annotations

import numpy as np

from mconv.converters.openvino.lowering import integers, reads
from mconv.converters.openvino.xml import Layer
from mconv.errors import Unsupported
from mconv.ir.builder import Builder
from mconv.ir.graph import Value, static
from mconv.ir.tensors import Array

_LONGEST = 4096  # the matrix grows with the square of the length
_LIMITS = f"fixed lengths up to {_LONGEST}"


def _waves(length: int, inverse: bool) -> Array:
    """(outputs, inputs)."""
    if length > _LONGEST:
        raise Unsupported(f"its length of {length} is above the limit of {_LONGEST}")
    return (np.fft.ifft if inverse else np.fft.fft)(np.eye(length))


def _multiply(b: Builder, x: Value, axis: int, matrix: Array) -> Value:
    """Applies a complex matrix along one axis, which is first cut or filled with zeros to fit."""
    rows = b.move_axis(x, axis, -2)
    rows = b.pad(rows, [(0, matrix.shape[1] - static(rows.shape[-2], "the length of a transformed axis")), (0, 0)])
    real_form = np.stack([np.stack([matrix.real, -matrix.imag], -1), np.stack([matrix.imag, matrix.real], -1)], 1)[..., : static(rows.shape[-1], "the last axis of a complex tensor")]
    y = b.op("Linear", b.reshape(rows, (*rows.shape[:-2], -1)), b.const(real_form.reshape(2 * len(matrix), -1), "float32"), None)
    return b.move_axis(b.reshape(y, (*rows.shape[:-2], len(matrix), 2)), -2, axis)


@reads("DFT", "IDFT", "RDFT", "IRDFT", limits=_LIMITS)
def read_fourier(b: Builder, layer: Layer, x: Value, stated_axes: Value, sizes: Value | None = None) -> Value:
    x = b.unsqueeze(x, -1) if layer.kind == "rdft" else x
    axes = [axis % (x.rank - 1) for axis in integers(stated_axes, "its axes")]
    lengths = integers(sizes, "its signal size") if sizes else [-1] * len(axes)
    for axis, stated in zip(axes, lengths):
        size, is_halved = static(x.shape[axis], "the length of a transformed axis"), "r" in layer.kind and axis == axes[-1]
        length = stated if stated != -1 else 2 * (size - 1) if is_halved and layer.kind == "irdft" else size
        matrix = _waves(length, inverse=layer.kind[0] == "i")
        if is_halved and layer.kind == "rdft":
            matrix = matrix[: length // 2 + 1]
        elif is_halved:  # the missing frequencies mirror these
            matrix = matrix[:, : length // 2 + 1] * [1 if 2 * index in (0, length) else 2 for index in range(length // 2 + 1)]
        x = _multiply(b, x, axis, matrix)
    return b.take(x, -1, 0) if layer.kind == "irdft" else x


@reads("STFT", limits=_LIMITS)
def read_stft(b: Builder, layer: Layer, x: Value, window: Value, frame_size: Value, frame_step: Value) -> Value:
    (length,), step = integers(frame_size, "its frame size"), tuple(integers(frame_step, "its frame step"))
    waves, spare = _waves(length, inverse=False)[: length // 2 + 1], length - window.shape[0]
    filters = b.mul(b.pad(window, [(spare // 2, spare - spare // 2)]), np.stack([waves.real, waves.imag], 1).reshape(-1, 1, length))
    parts = b.op("Conv", b.reshape(x, (-1, 1, x.shape[-1])), filters, None, strides=step, dilations=(1,), pads=((0, 0),), group=1)
    spectrum = b.reshape(parts, (*x.shape[:-1], len(waves), 2, -1))
    return b.move_axis(spectrum, -1, -2 if layer.flag("transpose_frames") else -3)
