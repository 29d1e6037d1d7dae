"""Fourier transforms. A complex tensor has a last axis of 2."""

from __future__ import annotations

from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.xml import Layer
from mconv.ir.builder import Builder
from mconv.ir.fourier import LONGEST, short_time_transform, transform
from mconv.ir.graph import Value

_LIMITS = f"fixed lengths up to {LONGEST}"


@reads("DFT", "IDFT", "RDFT", "IRDFT", limits=_LIMITS)
def read_fourier(b: Builder, layer: Layer, x: Value, stated_axes: Value, sizes: Value | None = None) -> Value:
    x = b.unsqueeze(x, -1) if layer.kind == "rdft" else x
    axes = [axis % (x.rank - 1) for axis in stated_axes.integers("its axes")]
    lengths = sizes.integers("its signal size") if sizes else [-1] * len(axes)
    for axis, stated in zip(axes, lengths):
        x = transform(
            b, x, axis, None if stated == -1 else stated, layer.kind[0] == "i", "r" in layer.kind and axis == axes[-1]
        )
    return b.take(x, -1, 0) if layer.kind == "irdft" else x


@reads("STFT", limits=_LIMITS)
def read_stft(b: Builder, layer: Layer, x: Value, window: Value, frame_size: Value, frame_step: Value) -> Value:
    (length,), (step,) = frame_size.integers("its frame size"), frame_step.integers("its frame step")
    spare = length - window.shape[0]
    spectrum = short_time_transform(b, x, b.pad(window, [(spare // 2, spare - spare // 2)]), step, length // 2 + 1)
    return b.move_axis(spectrum, -3, -2) if layer.flag("transpose_frames") else spectrum
