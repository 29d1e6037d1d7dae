"""The short-time Fourier transform and its inverse, as convolutions, which every runtime has."""

from __future__ import annotations

from typing import Any

import numpy as np

from mconv.converters.ncnn.ops import reads
from mconv.converters.ncnn.ops.common import choose, require_rank
from mconv.converters.ncnn.param import Layer
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value, static
from mconv.support import limits


def _window(layer: Layer) -> tuple[Array, float]:
    """The window, and the number that a normalised spectrum is divided by."""
    limits.table(max(layer.n_fft, layer.winlen) ** 2)
    level = choose((1, 0.5, 0.54), layer.window_type, "window")
    curve = level - (1 - level) * np.cos(2 * np.pi * np.arange(layer.winlen) / layer.winlen)
    padding = layer.n_fft - layer.winlen
    window = np.pad(curve, (padding // 2, padding - padding // 2))
    return window, choose((1, layer.n_fft, np.sum(curve**2)), layer.normalized, "normalisation") ** 0.5


def _fourier_basis(layer: Layer, count: int) -> Array:
    limits.table(count * layer.n_fft)
    return np.exp(2j * np.pi * np.outer(np.arange(count), np.arange(layer.n_fft)) / layer.n_fft)


def _conv_attributes(layer: Layer) -> dict[str, Any]:
    return {"strides": (layer.n_fft // 4 if layer.hoplen is None else layer.hoplen,), "dilations": (1,), "group": 1}


@reads("Spectrogram")
def read_spectrogram(b: Builder, layer: Layer, x: Value) -> Value:
    require_rank(x, 1)
    window, norm = _window(layer)
    count = layer.n_fft // 2 + 1 if layer.onesided else layer.n_fft
    basis = _fourier_basis(layer, count).conj() * window / norm
    filters = b.const(np.stack([basis.real, basis.imag], 1).reshape(2 * count, 1, layer.n_fft), "float32")
    if layer.center == 1:
        x = b.pad(x, [(layer.n_fft // 2,) * 2], choose(("constant", "edge", "reflect"), layer.pad_type, "pad mode"))
    parts = b.reshape(
        b.op(ops.Conv, b.unsqueeze(x, 1), filters, None, pads=((0, 0),), **_conv_attributes(layer)), (1, count, 2, -1)
    )
    kind = choose((None, ops.ReduceL2, ops.ReduceSumSquare), layer.power, "power")
    return b.reduce(kind, parts, [2], keepdims=False) if kind else b.move_axis(parts, 2, 3)


@reads("InverseSpectrogram")
def read_inverse_spectrogram(b: Builder, layer: Layer, x: Value) -> Value:
    require_rank(x, 3)
    window, norm = _window(layer)
    count = static(x.shape[1], "the number of frequencies")
    basis = _fourier_basis(layer, count) * window * norm / layer.n_fft
    # What the real and the imaginary part of each frequency add to the signal.
    contributions = np.stack([basis, 1j * basis], 1)
    if count == layer.n_fft // 2 + 1:  # the other half mirrors this one
        mirrored = slice(1, (layer.n_fft + 1) // 2)
        contributions[mirrored] = 2 * contributions[mirrored].real
    else:
        b.same_size(count, layer.n_fft, "the frequencies of its input and its n_fft")
    filters = np.stack(
        choose(
            ([contributions.real, contributions.imag], [contributions.real], [contributions.imag]),
            layer.returns,
            "kind of result",
        ),
        2,
    )
    attrs: dict[str, Any] = _conv_attributes(layer) | {
        "pads": ((layer.n_fft // 2 if layer.center else 0,) * 2,),
        "output_padding": (0,),
    }
    columns = b.reshape(b.move_axis(x, 3, 2), (1, 2 * count, -1))
    signal = b.op(
        ops.ConvTranspose, columns, b.const(filters.reshape(2 * count, -1, layer.n_fft), "float32"), None, **attrs
    )
    overlap = b.op(
        ops.ConvTranspose,
        b.full((1, 1, x.shape[2]), 1),
        b.const(window.reshape(1, 1, -1) ** 2, "float32"),
        None,
        **attrs,
    )
    y = b.div(signal, b.where(b.apply(ops.Equal, overlap, 0), 1, overlap))
    return b.move_axis(y, 1, 2) if layer.returns == 0 else b.squeeze(y, 1)
