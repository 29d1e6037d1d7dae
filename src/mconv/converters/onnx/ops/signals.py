"""Fourier transforms. A complex tensor has a last axis of 2."""

from __future__ import annotations

from mconv.converters.onnx.importer import Importer, SourceNode, integers_of
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import fourier, ops
from mconv.ir.graph import Value
from mconv.ir.ops.spectra import ONNX_TILT

_FIRST_WITH_STFT, _FIRST_WITH_AXIS_AS_INPUT = 17, 20


@writes(ops.STFT)
def write_stft(w: OnnxWriter, node: ops.STFT) -> Rewritten:
    if w.opset < _FIRST_WITH_STFT:
        return w.expand(node)
    signal = w.b.unsqueeze(node.x, 2)
    return w.finish(node, "STFT", signal, w.numbers(node.step), node.window, onesided=int(node.one_sided))


@writes(ops.DFT)
def write_dft(w: OnnxWriter, node: ops.DFT) -> Rewritten:
    w.require_opset(_FIRST_WITH_STFT)
    attrs = {"inverse": int(node.inverse), "onesided": int(node.one_sided)}
    if w.opset < _FIRST_WITH_AXIS_AS_INPUT:
        return w.finish(node, "DFT", node.x, axis=node.axis, **attrs)
    return w.finish(node, "DFT", node.x, None, w.numbers(node.axis), **attrs)


@reads("DFT")
def read_dft(b: Importer, op: SourceNode, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    default_axis = -2 if op.version >= 20 else 1
    axis_index = b.axis(x, axis.integers("its axis")[0] if axis else op.get("axis", default_axis))
    inverse, one_sided = bool(op.get("inverse", 0)), bool(op.get("onesided", 0))
    stated, tilt = b.as_sizes(length, low=1)[0] if length else None, 0 if inverse else ONNX_TILT
    y = fourier.transform(b, x, axis_index, stated, inverse, one_sided, tilt)
    return b.slice(y, -1, 0, 1) if inverse and one_sided else y


@reads("STFT")
def read_stft(
    b: Importer, op: SourceNode, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    if window is None and length is None:
        raise Unsupported("it has neither a window nor a frame length")
    window = window or b.full(integers_of(op, "frame length", length), 1)
    signal = b.squeeze(x, 2) if x.rank == 3 else x
    node = ops.STFT(signal, window, step=step.integers("its step")[0], one_sided=bool(op.get("onesided", 1)))
    # Only the same kernel gives the same phase where a bin is nearly 0. Elsewhere the passes should see a convolution.
    return b.insert(node)[0] if b.form.keeps_stft else node.expand(b)
