"""Resizing, warping and colour conversion."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.converters.openvino import quirks
from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.ops.elementwise import saturate
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, with_axis
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.ir.ops.sampling import Coordinates, Interpolation, resize, resize_by, whole_factor
from mconv.ir.ops.warping import GridPadding

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter

_MODES: dict[str, Interpolation] = {
    "nearest": "nearest",
    "linear": "linear",
    "linear_onnx": "linear",
    "cubic": "cubic",
    "bilinear_pillow": "linear",
    "bicubic_pillow": "cubic",
}
_COORDINATES: tuple[Coordinates, ...] = (
    "half_pixel",
    "pytorch_half_pixel",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "align_corners",
)
_GRID_MODES: dict[str, Interpolation] = {"bilinear": "linear", "bicubic": "cubic", "nearest": "nearest"}
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")
_PILLOW_CUBIC = -0.5  # the CPU plugin takes this whatever cube_coeff says
_SIZE_SLACK = 1e-5  # OpenVINO adds this to a scale, so that 1/3 of 9 is 3
# From (Y - 16, U - 128, V - 128) to red, green and blue, after BT.601.
_YUV_TO_RGB = np.array([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]])


def _scaled_size(size: Dim, scale: float) -> Dim:
    if isinstance(size, int):
        return math.floor(np.float32(size) * (np.float32(scale) + np.float32(_SIZE_SLACK)))
    exact = Fraction(scale).limit_denominator(64)
    if abs(exact - Fraction(scale)) > 1e-7:
        raise NeedsShape(f"it scales by {scale:g}, so its output size depends on float rounding")
    return math.floor(size * exact)


@reads("Interpolate", limits="not mode=area")
def read_interpolate(b: Builder, layer: Layer, x: Value, target: Value, *others: Value) -> Value:
    pads = (layer.ints(key, "") + (0,) * x.rank for key in ("pads_begin", "pads_end"))
    padded = b.pad(b.cast(x, "float32"), list(zip(*pads))[: x.rank])
    by_scales = layer.opset >= 4 and layer.choice("shape_calculation_mode", ("sizes", "scales")) == "scales"
    if 4 <= layer.opset < 11:
        if by_scales:
            target = others[0]
        others = others[1:]
    named: Sequence[int] = range(x.rank)
    if layer.opset < 4:
        named = layer.ints("axes")
    elif others:
        named = others[0].integers("its axes")
    axes, sizes, scales = [b.axis(x, axis) for axis in named], list(padded.shape), [1.0] * x.rank
    if by_scales and target.const is None:
        return _resize_by(b, layer, padded, target, axes, x.dtype)
    amounts: list[Any] = target.array().ravel().tolist() if by_scales else b.as_sizes(target, low=1)
    for axis, amount in zip(axes, amounts, strict=True):
        if by_scales:
            sizes[axis], scales[axis] = _scaled_size(sizes[axis], amount), amount
        else:
            sizes[axis] = amount
    y = _resize(b, layer, padded, sizes, tuple(scales) if by_scales else None, axes)
    return y if is_float(x.dtype) else saturate(b, b.op(ops.Round, y), x.dtype)


def _resize_by(b: Builder, layer: Layer, x: Value, scales: Value, axes: list[int], dtype: str) -> Value:
    mode, rounding = layer.choice("mode", _MODES), layer.choice("nearest_mode", _ROUNDINGS, "round_prefer_floor")
    if mode.endswith("pillow") or layer.flag("antialias", False) or (mode, rounding) == ("nearest", "simple"):
        raise NeedsShape("in this mode, its scales must be constants")
    options = {
        "mode": _MODES[mode],
        "coordinates": layer.choice("coordinate_transformation_mode", _COORDINATES, "half_pixel"),
        "rounding": rounding if mode == "nearest" else "floor",
        "cubic_a": layer.number("cube_coeff", -0.75),
    }
    y = resize_by(b, x, scales, axes, _SIZE_SLACK, **options)
    return y if is_float(dtype) else saturate(b, b.op(ops.Round, y), dtype)


def _resize(
    b: Builder, layer: Layer, x: Value, sizes: Sequence[Dim], scales: tuple[float, ...] | None, axes: list[int]
) -> Value:
    stated = layer.choice("mode", _MODES)
    options: dict[str, Any] = {"scales": scales, "cubic_a": layer.number("cube_coeff", -0.75)}
    coordinates: Coordinates
    if layer.opset < 4:
        coordinates = "align_corners" if layer.flag("align_corners", True) else "asymmetric"
        rounding = "simple"
    else:
        coordinates = layer.choice("coordinate_transformation_mode", _COORDINATES, "half_pixel")
        rounding = layer.choice("nearest_mode", _ROUNDINGS, "round_prefer_floor")
    if stated.endswith("pillow"):
        return resize(
            b,
            x,
            sizes,
            _MODES[stated],
            "half_pixel",
            scales=scales,
            cubic_a=_PILLOW_CUBIC,
            antialias=True,
            exclude_outside=True,
        )
    # On the height and width of an image, the CPU plugin ignores antialias. Elsewhere it has a filter of its own.
    changed = {axis for axis in axes if x.shape[axis] != sizes[axis]}
    if (
        stated == "linear"
        and layer.flag("antialias", False)
        and (x.rank != 4 or not changed <= {2, 3})
        and any(_shrinks(x.shape[axis], sizes[axis]) for axis in changed)
    ):
        raise Unsupported("it shrinks with antialias along axes other than height and width")
    if stated != "nearest" and rounding == "simple":  # only the nearest mode rounds
        rounding = "floor"
    if rounding != "simple":
        return resize(b, x, sizes, _MODES[stated], coordinates, **options, rounding=rounding)
    # "simple" rounds up where it shrinks, and down elsewhere.
    for axis in (axis for axis in axes if not dims.at_most(x.shape[axis], sizes[axis])):
        only = None
        if scales:
            only, scales = with_axis((1.0,) * x.rank, axis, scales[axis]), with_axis(scales, axis, 1.0)
        size, new = x.shape[axis], sizes[axis]
        along = partial(resize, b, x, with_axis(x.shape, axis, new), "nearest", coordinates, scales=only)
        x = along(rounding="ceil")
        if not dims.at_most(new, size):
            x = b.where(b.value(dims.is_less(new, size), "bool"), x, along(rounding="floor"))
    return resize(b, x, sizes, "nearest", coordinates, scales=scales, rounding="floor")


def _shrinks(size: Dim, new: Dim) -> bool:
    if not dims.at_most(size, new) and not dims.at_most(new, size):
        raise NeedsShape("what it does depends on whether it shrinks or enlarges")
    return not dims.at_most(size, new)


@reads("GridSample")
def read_grid_sample(b: Builder, layer: Layer, x: Value, grid: Value) -> Value:
    mode = _GRID_MODES[layer.choice("mode", _GRID_MODES, "bilinear")]
    padding: GridPadding = layer.choice("padding_mode", ("zeros", "border", "reflection"), "zeros")
    return b.op(ops.GridSample, x, grid, mode=mode, padding=padding, align_corners=layer.flag("align_corners", False))


@reads("NV12toRGB", "NV12toBGR", "I420toRGB", "I420toBGR")
def read_yuv(b: Builder, layer: Layer, image: Value, *planes: Value) -> Value:
    luma, *chroma = (b.cast(value, "float32") for value in (image, *planes))
    batch, height, width, _ = luma.shape
    if not planes:  # the colour planes follow below the image
        height = height * 2 // 3
        luma, rest = b.split(luma, [height, luma.shape[1] - height], 1)
        chroma = [rest] if layer.kind.startswith("nv12") else b.split(b.reshape(rest, (batch, 2, -1)), 2, 1)
    colour = b.concat([b.reshape(plane, (batch, height // 2, 1, width // 2, 1, -1)) for plane in chroma], -1)
    yuv = b.concat(
        [b.sub(luma, 16), b.sub(b.reshape(b.expand(colour, (2, 1, 2, 1)), (batch, height, width, 2)), 128)], -1
    )
    matrix = _YUV_TO_RGB if layer.kind.endswith("rgb") else _YUV_TO_RGB[::-1]
    rgb = b.clip(b.op(ops.Linear, yuv, b.const(matrix, "float32")), 0, 255)
    return rgb if is_float(image.dtype) else b.cast(b.op(ops.Round, rgb), image.dtype)


# Writing


def _scales_to(size: Dim, factor: float, new: Dim) -> bool:
    """Whether OpenVINO, which rounds in its own way, gets the size `new` from this scale."""
    if isinstance(size, int):
        return _scaled_size(size, factor) == new
    return math.floor(size * Fraction(factor).limit_denominator(256)) == new


@writes(ops.Resize)
def write_resize(w: OpenVinoWriter, node: ops.Resize) -> Rewritten:
    x = node.x
    if not node.resized_axes() or node.antialias or node.exclude_outside or node.coordinates not in _COORDINATES:
        return w.expand(node)
    is_aligned_nearest = (node.mode, node.coordinates) == ("nearest", "align_corners")
    if is_aligned_nearest and not w.profile.is_same_format and w.profile.has(quirks.ALIGNED_NEAREST_MISSES_PIXEL):
        return w.expand(node)
    if node.tie_margin and node.has_near_ties(w.b):
        return w.expand(node)
    is_planar = x.rank == 4 and set(node.resized_axes()) <= {2, 3}
    if not is_planar and w.profile.has(quirks.INTERPOLATE_IS_SPATIAL_ONLY):
        return node.on_images(w.b)
    if node.sizes == x.shape and w.profile.has(quirks.INTERPOLATE_COPIES_SAME_SHAPE):
        return w.expand(node)
    factors: Sequence[Any] = node.scales or [whole_factor(*pair) for pair in zip(x.shape, node.sizes)]
    by_scales = None not in factors and all(map(_scales_to, x.shape, factors, node.sizes))
    if node.scales and not by_scales:
        return w.expand(node)
    first = 2 if is_planar else 0
    x_port, amounts = w.get(x), w.numbers(factors[first:], "float32") if by_scales else w.sizes(node.sizes[first:])
    return w.finish(
        node, "Interpolate", x_port, amounts, w.numbers(range(first, x.rank)), **_attributes(node, by_scales)
    )


@writes(ops.ScaledResize)
def write_scaled_resize(w: OpenVinoWriter, node: ops.ScaledResize) -> Rewritten:
    is_planar = node.x.rank == 4 and node.axes == (2, 3) and node.coordinates in _COORDINATES
    is_alike = node.size_slack or (node.mode != "nearest" and not node.exclude_outside)
    if not (is_planar and is_alike):
        return w.expand(node)
    inputs = node.x, node.scales, w.numbers(node.axes)
    if node.size_slack:
        return w.finish(node, "Interpolate", *inputs, **_attributes(node, True))
    # OpenVINO's own slack may give it a further row or column.
    shape = (*node.sizes[:2], *(dims.symbol(f"#{node.name}{axis}") for axis in node.axes))
    (y,) = w.emit("Interpolate", inputs, [(shape, "float32")], **_attributes(node, True))
    return w.b.slice(w.b.slice(y, 2, 0, node.sizes[2]), 3, 0, node.sizes[3])


def _attributes(node: ops.Resize | ops.ScaledResize, by_scales: bool) -> dict[str, Any]:
    return {
        "pads_begin": [0] * node.x.rank,
        "pads_end": [0] * node.x.rank,
        "mode": "linear_onnx" if node.mode == "linear" else node.mode,
        "shape_calculation_mode": "scales" if by_scales else "sizes",
        "coordinate_transformation_mode": node.coordinates,
        "nearest_mode": node.rounding,
        "antialias": False,
        "cube_coeff": node.cubic_a,
    }


@writes(ops.GridSample)
def write_grid_sample(w: OpenVinoWriter, node: ops.GridSample) -> Rewritten:
    if node.x.rank != 4:
        return w.expand(node)
    mode = node.mode if node.mode == "nearest" else f"bi{node.mode}"
    return w.finish(
        node, "GridSample", *node.inputs, mode=mode, padding_mode=node.padding, align_corners=node.align_corners
    )
