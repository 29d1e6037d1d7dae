"""Fourier transforms. A complex tensor has a last axis of 2."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.fourier import transform
from mconv.ir.graph import Value
from mconv.ir.ops.spectra import LONGEST, short_time_transform

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter

_LIMITS = f"fixed lengths up to {LONGEST}"


@writes(ops.DFT)
def write_dft(w: OpenVinoWriter, node: ops.DFT) -> Rewritten:
    x, axes = node.x, w.numbers([node.axis])
    if node.one_sided:
        return w.finish(node, "RDFT", w.b.squeeze(x, -1), axes, opset=9)
    return w.finish(node, "IDFT" if node.inverse else "DFT", w.b.pad(x, [(0, 2 - x.shape[-1])]), axes, opset=7)


@reads("DFT", "IDFT", "RDFT", "IRDFT", limits=f"ncnn: {_LIMITS}")
def read_fourier(b: Builder, layer: Layer, x: Value, stated_axes: Value, sizes: Value | None = None) -> Value:
    if layer.kind == "rdft":
        x = b.unsqueeze(x, -1)
    else:
        x = b.reshape(x, (*x.shape[:-1], b.same_size(x.shape[-1], 2, "the last axis of a complex tensor and 2")))
    axes = [axis % (x.rank - 1) for axis in stated_axes.integers("its axes")]
    lengths = b.as_sizes(sizes) if sizes else [-1] * len(axes)
    is_inverse, is_real = layer.kind in ("idft", "irdft"), layer.kind in ("rdft", "irdft")
    for axis, stated in [*zip(axes, lengths)][:: 1 if is_inverse else -1]:  # halving an axis first spares the others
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
