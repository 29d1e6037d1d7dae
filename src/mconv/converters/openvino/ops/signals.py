"""Fourier transforms. A complex tensor has a last axis of 2."""

from __future__ import annotations

from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.xml import Layer
from mconv.ir.builder import Builder
from mconv.ir.fourier import transform
from mconv.ir.graph import Value
from mconv.ir.ops.spectra import LONGEST, short_time_transform

_LIMITS = f"fixed lengths up to {LONGEST}"


@reads("DFT", "IDFT", "RDFT", "IRDFT", limits=_LIMITS)
def read_fourier(b: Builder, layer: Layer, x: Value, stated_axes: Value, sizes: Value | None = None) -> Value:
    x = b.unsqueeze(x, -1) if layer.kind == "rdft" else x
    axes = [axis % (x.rank - 1) for axis in stated_axes.integers("its axes")]
    lengths = sizes.integers("its signal size") if sizes else [-1] * len(axes)
    is_inverse, is_real = layer.kind in ("idft", "irdft"), layer.kind in ("rdft", "irdft")
    for axis, stated in zip(axes, lengths):
        length = None if stated == -1 else stated
        x = transform(b, x, axis, length, is_inverse, is_real and axis == axes[-1])
    return b.take(x, -1, 0) if layer.kind == "irdft" else x


@reads("STFT", limits=_LIMITS)
def read_stft(b: Builder, layer: Layer, x: Value, window: Value, frame_size: Value, frame_step: Value) -> Value:
    (length,), (step,) = frame_size.integers("its frame size"), frame_step.integers("its frame step")
    padding = length - window.shape[0]
    spectrum = short_time_transform(
        b, x, b.pad(window, [(padding // 2, padding - padding // 2)]), step, length // 2 + 1
    )
    return b.move_axis(spectrum, -3, -2) if layer.flag("transpose_frames") else spectrum
