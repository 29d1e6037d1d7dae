"""Fourier transforms. A complex tensor has a last axis of 2."""

from __future__ import annotations

from mconv.converters.onnx.importer import Importer, SourceNode, integers_of, reads
from mconv.errors import Unsupported
from mconv.ir import fourier
from mconv.ir.graph import Value, static

# The first and the middle bin of a real signal are real. Where they are negative, PyTorch's phase is pi, but the
# formula that it exports gives -pi for an imaginary part of exactly 0. So they are turned by less than a float32 step.
_TILT = -(2.0**-25)


@reads("DFT")
def read_dft(b: Importer, op: SourceNode, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    default_axis = -2 if op.version >= 20 else 1
    axis_index = b.axis(x, axis.integers("its axis")[0] if axis else op.get("axis", default_axis))
    inverse, one_sided = bool(op.get("inverse", 0)), bool(op.get("onesided", 0))
    stated, tilt = length.integers("its length")[0] if length else None, 0 if inverse else _TILT
    y = fourier.transform(b, x, axis_index, stated, inverse, one_sided, tilt)
    return b.slice(y, -1, 0, 1) if inverse and one_sided else y


@reads("STFT")
def read_stft(
    b: Importer, op: SourceNode, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    if window is None and length is None:
        raise Unsupported("it has neither a window nor a frame length")
    window = window or b.full(integers_of(op, "frame length", length), 1)
    size = static(window.shape[0], "the length of a frame")
    signal = b.squeeze(x, 2) if x.rank == 3 else x
    return fourier.short_time_transform(
        b, signal, window, step.integers("its step")[0], size // 2 + 1 if op.get("onesided", 1) else size, _TILT
    )
