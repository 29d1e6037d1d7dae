"""Rules that run a 3-D convolution as a 2-D one. ncnn's 3-D layers have neither vector kernels nor shaders.

The slices of depth that the kernel meets become further channels, and the slices of the result lie below each other.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mconv.converters.ncnn.passes.stacking import convolve_by_channel
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.graph import Value, static
from mconv.passes.op_patterns import Convolution
from mconv.passes.patterns import ANY, CONSTANT, optional, rule

_DEPTH = 2  # the axis
_MIN_WORK = 20_000  # multiplications, below which the further layers cost more than they save

_DENSE = Convolution(ANY, CONSTANT, optional(CONSTANT), group=1, int8=None)


@rule(_DENSE)
def convolve_slices(b: Builder, node: ops.Convolution) -> Value | None:
    return _as_image(b, node) if dims.is_static(node.x.shape) else None


@rule(_DENSE)
def convolve_slices_at_any_size(b: Builder, node: ops.Convolution) -> Value | None:
    """That takes shape expressions."""
    return _as_image(b, node)


def _as_image(b: Builder, node: ops.Convolution) -> Value | None:
    if node.x.rank != 5 or not node.has_plain_pads() or dims.at_most(node.multiplications(), _MIN_WORK):
        return None
    if isinstance(node, ops.ConvTranspose):
        return _transposed(b, node) if node.dilations[0] == 1 else None
    is_along_depth = node.kernel_shape()[1:] == node.strides[1:] == (1, 1) and not any(map(any, node.pads[1:]))
    if is_along_depth and node.x.shape[0] == 1:
        rows = b.reshape(node.x, (*node.x.shape[:3], dims.product(node.x.shape[3:])))
        y = b.rebuild(node, rows, b.squeeze(node.weight, 4), node.bias, **_window(node, slice(2)))
        return b.reshape(y, node.y.shape)
    starts = range(0, node.spans()[0], node.dilations[0])
    padded = b.pad(node.x, (*node.pads[:2], (0, 0)))  # the height too, before there are several copies to pad
    taps = _taps(b, padded, starts, node.y.shape[_DEPTH], node.strides[0])
    outputs, _, _, *kernel = node.weight.shape
    weight = b.reshape(b.move_axis(node.weight, _DEPTH, 1), (outputs, -1, *kernel))
    return _on_slices(b, node, taps, weight, node.bias, pads=((0, 0), node.pads[2]))


def _transposed(b: Builder, node: ops.ConvTranspose) -> Value:
    """Each slice of the input gives as many of the result as the stride says. They too are further channels."""
    (inputs, outputs, depth, *kernel), stride = node.weight.shape, node.strides[0]
    count = static(dims.ceil_divide(depth, stride), "its kernel")
    after = count - 1 + dims.ceil_divide(node.output_padding[0], stride)
    length = node.x.shape[_DEPTH] + after
    taps = _taps(b, b.pad(node.x, ((count - 1, after), (0, 0), (0, 0))), reversed(range(count)), length, 1)
    whole = b.pad(node.weight, ((0, count * stride - depth), (0, 0), (0, 0)))
    by_tap = b.move_axis(b.reshape(whole, (inputs, outputs, count, -1)), 2, 0)
    weight = b.reshape(by_tap, (count * inputs, outputs * stride, *kernel))
    bias = node.bias and b.reshape(b.stack([node.bias] * stride, 1), (-1,))
    y = _on_slices(b, node, taps, weight, bias)
    batch, area = y.shape[0], y.shape[3:]
    phases = b.move_axis(b.reshape(y, (batch * outputs, stride, length, dims.product(area))), 1, 2)
    first = node.pads[0][0]
    y = b.reshape(phases, (batch, outputs, length * stride, *area))
    return b.slice(y, _DEPTH, first, first + node.y.shape[_DEPTH])


def _taps(b: Builder, x: Value, starts: Iterable[int], count: Dim, step: int) -> Value:
    return b.concat([b.slice(x, _DEPTH, start, start + (count - 1) * step + 1, step) for start in starts], 1)


def _on_slices(b: Builder, node: ops.Convolution, x: Value, weight: Value, bias: Value | None, **changes: Any) -> Value:
    """The convolution over height and width alone."""
    batch, channels, depth, *area = x.shape
    slices = b.reshape(b.move_axis(x, 0, 1), (channels, batch * depth, *area))
    flat = b.rebuild(node, b.move_axis(slices, 0, 1), weight, bias, **_window(node, slice(1, 3)) | changes).producer
    assert isinstance(flat, ops.Convolution)
    y = convolve_by_channel(b, flat, slices)
    return b.move_axis(b.reshape(y, (y.shape[0], batch, depth, *y.shape[2:])), 0, 1)


def _window(node: ops.Convolution, axes: slice) -> dict[str, Any]:
    names = "strides", "dilations", "pads", "output_padding"
    return {name: getattr(node, name)[axes] for name in names if hasattr(node, name)}
