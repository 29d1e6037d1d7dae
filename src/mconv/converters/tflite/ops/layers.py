"""Layers with weights or windows. Each works with its channels first, and later passes cancel the transposes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from mconv.converters.tflite.importer import Importer
from mconv.converters.tflite.model import Layer
from mconv.converters.tflite.ops import reads
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import Dim, Pads
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value, static_shape
from mconv.ir.ops import windows
from mconv.ir.ops.linear import matmul
from mconv.ir.ops.sampling import Coordinates, resize

_SAME = 0
_SAME_IN_MEDIAPIPE = 1


def _channels_first(b: Importer, x: Value) -> Value:
    return b.move_axis(x, -1, 1)


def _channels_last(b: Importer, x: Value) -> Value:
    return b.move_axis(x, 1, -1)


def _weights(b: Importer, layer: Layer, x_slot: int, weights: Value, perm: Sequence[int]) -> Value:
    """Input 1, transposed while it is still integers. A hybrid layer rounds its float input as it runs."""
    if layer.input(1).scales and not layer.input(x_slot).scales:
        b.round_to("int8")
    if unpack := weights.produced_by(ops.DequantizeLinear):
        axis = perm.index(unpack.axis) if unpack.scale.rank else 0
        return b.rebuild(unpack, b.transpose(unpack.x, perm), *unpack.inputs[1:], axis=axis)
    return b.transpose(weights, perm)


def _bias(b: Importer, layer: Layer, x_slot: int, bias: Value | None) -> Value | None:
    if bias is None or is_float(bias.dtype):
        return bias and b.reshape(bias, (-1,))
    first, second = layer.input(x_slot).scales, layer.input(1).scales
    if not (first and second):
        raise Unsupported("its bias holds integers, but its input or its weights have no scale")
    return b.const(bias.array("its bias").ravel() * np.multiply(first.scales, second.scales), "float32")


def _spacing(layer: Layer, axes: str = "HW") -> dict[str, Any]:
    strides = tuple(layer.get(f"stride{axis}") for axis in axes)
    return {"strides": strides, "dilations": tuple(layer.get(f"dilation{axis}Factor", 1) for axis in axes)}


def _pads(layer: Layer, x: Value, kernel: Sequence[int], spacing: dict[str, Any]) -> Pads:
    if layer.get("padding") != _SAME:
        return windows.no_pads(len(kernel))
    return windows.same_pads(x.shape[1:-1], windows.extents(kernel, spacing["dilations"]), spacing["strides"], True)


@reads("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def read_convolution(b: Importer, layer: Layer, x: Value, weights: Value, bias: Value | None = None) -> Value:
    perm = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "CONV_3D": (4, 3, 0, 1, 2)}[layer.kind]
    filters, spacing = _weights(b, layer, 0, weights, perm), _spacing(layer, "DHW"[2 - len(perm) :])
    channels, per_group, *kernel = static_shape((x.shape[-1], *filters.shape[1:]), "its channels and its kernel")
    pads, bias = _pads(layer, x, kernel, spacing), _bias(b, layer, 0, bias)
    y = b.op(ops.Conv, _channels_first(b, x), filters, bias, pads=pads, group=channels // per_group, **spacing)
    return _channels_last(b, y)


@reads("TRANSPOSE_CONV")
def read_transposed_convolution(
    b: Importer, layer: Layer, shape: Value, weights: Value, x: Value, bias: Value | None = None
) -> Value:
    filters, sizes = _weights(b, layer, 2, weights, (3, 0, 1, 2)), b.as_sizes(shape, low=1)[1:3]
    return _spread(
        b, x, filters, _bias(b, layer, 2, bias), _spacing(layer)["strides"], sizes, layer.get("padding") == _SAME
    )


@reads("Convolution2DTransposeBias")
def read_mediapipe_transposed_convolution(b: Importer, layer: Layer, x: Value, weights: Value, bias: Value) -> Value:
    if len(layer.custom_options) < 12:
        raise Unsupported("it lacks its padding and its strides")
    padding, *strides = struct.unpack_from("<3i", layer.custom_options)
    is_same, strides = padding == _SAME_IN_MEDIAPIPE, strides[::-1]
    extents = strides if is_same else weights.shape[1:3]
    sizes = [(size - 1) * stride + extent for size, stride, extent in zip(x.shape[1:3], strides, extents)]
    return _spread(b, x, _weights(b, layer, 0, weights, (3, 0, 1, 2)), bias, strides, sizes, is_same)


def _spread(
    b: Importer,
    x: Value,
    filters: Value,
    bias: Value | None,
    strides: Sequence[int],
    sizes: Sequence[Dim],
    is_same: bool,
) -> Value:
    """The pads are those of the convolution that would take a tensor of `sizes` back to `x`."""
    kernel = static_shape(filters.shape[2:], "its kernel")
    full = windows.spread_sizes(x.shape[1:3], kernel, strides, (0, 0))
    starts = [before for before, _ in windows.same_pads(tuple(sizes), kernel, strides, True)] if is_same else [0, 0]
    pads = tuple((start, whole - size - start) for start, whole, size in zip(starts, full, sizes))
    spacing: dict[str, Any] = {"strides": tuple(strides), "dilations": (1, 1), "output_padding": (0, 0)}
    return _channels_last(b, b.op(ops.ConvTranspose, _channels_first(b, x), filters, bias, pads=pads, **spacing))


@reads("FULLY_CONNECTED")
def read_fully_connected(b: Importer, layer: Layer, x: Value, weights: Value, bias: Value | None = None) -> Value:
    if layer.get("weightsFormat"):
        raise Unsupported("its weights are shuffled for one of LiteRT's kernels")
    rows = x if layer.get("keepNumDims") else b.reshape(x, (-1, weights.shape[1]))
    return b.op(ops.Linear, rows, _weights(b, layer, 0, weights, (0, 1)), _bias(b, layer, 0, bias))


@reads("BATCH_MATMUL")
def read_matmul(b: Importer, layer: Layer, left: Value, right: Value) -> Value:
    outer = range(right.rank - 2)
    inner = (right.rank - 1, right.rank - 2) if layer.get("adjY") else (right.rank - 2, right.rank - 1)
    left = b.move_axis(left, -1, -2) if layer.get("adjX") else left
    return matmul(b, left, _weights(b, layer, 0, right, (*outer, *inner)))


@reads("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def read_pool(b: Importer, layer: Layer, x: Value) -> Value:
    kernel, spacing = (layer.get("filterHeight"), layer.get("filterWidth")), _spacing(layer)
    window: dict[str, Any] = {"kernel": kernel, "pads": _pads(layer, x, kernel, spacing), **spacing}
    x = _channels_first(b, b.cast(x, "float32"))
    if layer.kind == "L2_POOL_2D":
        return _channels_last(b, b.op(ops.Sqrt, b.op(ops.AveragePool, b.mul(x, x), **window)))
    op: type[ops.Pool] = ops.MaxPool if layer.kind == "MAX_POOL_2D" else ops.AveragePool
    return _channels_last(b, b.op(op, x, **window))


@reads("LOCAL_RESPONSE_NORMALIZATION")
def read_lrn(b: Importer, layer: Layer, x: Value) -> Value:
    size = 2 * layer.get("radius") + 1
    settings = {"size": size, "alpha": layer.get("alpha") * size, "beta": layer.get("beta"), "bias": layer.get("bias")}
    return _channels_last(b, b.op(ops.LRN, _channels_first(b, x), **settings))


@reads("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def read_resize(b: Importer, layer: Layer, x: Value, sizes: Value) -> Value:
    is_aligned, is_centred = layer.get("alignCorners"), layer.get("halfPixelCenters")
    if is_aligned and is_centred:
        raise Unsupported("it both aligns the corners and centres the pixels")
    x = _channels_first(b, b.cast(x, "float32"))
    shape = [*x.shape[:2], *b.as_sizes(sizes, low=1)]
    coordinates: Coordinates = "align_corners" if is_aligned else "half_pixel" if is_centred else "asymmetric"
    if layer.kind == "RESIZE_BILINEAR":
        return _channels_last(b, resize(b, x, shape, "linear", coordinates))
    if is_centred and all(dims.at_most(old, new) and new % old == 0 for old, new in zip(x.shape[2:], shape[2:])):
        coordinates = "asymmetric"  # a whole factor repeats each pixel either way
    rounding = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    return _channels_last(b, resize(b, x, shape, "nearest", coordinates, rounding=rounding))


@reads("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def read_block_move(b: Importer, layer: Layer, x: Value) -> Value:
    op = ops.DepthToSpace if layer.kind == "DEPTH_TO_SPACE" else ops.SpaceToDepth
    return _channels_last(b, b.op(op, _channels_first(b, x), blocksize=layer.get("blockSize"), mode="DCR"))
