"""Resizing and warping."""

from __future__ import annotations

from typing import Any

import numpy as np

from mconv.converters.onnx import quirks
from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import ops
from mconv.ir.dims import Dim
from mconv.ir.graph import Value, static
from mconv.ir.ops.sampling import TIE_MARGIN, crop_and_resize, entries_of, resize, resize_by, scaled_size, whole_factor

_RARE_COORDINATES = ("tf_half_pixel_for_nn", "half_pixel_symmetric")  # few opsets have these


def _is_spatial(node: ops.Resize) -> bool:
    """Whether onnxruntime has a kernel for its mode along its axes."""
    axes, rank = set(node.resized_axes()), node.x.rank
    if node.mode == "nearest" or (rank == 4 and axes <= {2, 3}):
        return True
    return node.mode == "linear" and ((rank == 4 and axes <= {1, 2}) or (rank == 5 and axes <= {2, 3, 4}) or rank == 2)


@writes(ops.Resize)
def write_resize(w: OnnxWriter, node: ops.Resize) -> Rewritten:
    if node.coordinates in _RARE_COORDINATES:
        return w.expand(node)
    if not node.tie_margin and node.has_near_ties(w.b):
        return w.expand(node)
    if not _is_spatial(node) and w.profile.has(quirks.RESIZE_IS_SPATIAL_ONLY):
        return node.on_images(w.b)
    if node.scales and node.sizes == node.x.shape and w.profile.has(quirks.RESIZE_COPIES_SAME_SHAPE):
        return w.expand(node)
    pairs = list(zip(node.x.shape, node.sizes))
    scales = node.scales or [whole_factor(size, new) for size, new in pairs]
    by_scales = None not in scales and all(
        not isinstance(size, int) or int(np.float32(size) * np.float32(scale)) == new
        for (size, new), scale in zip(pairs, scales)
    )
    if node.scales and not by_scales:
        return w.expand(node)
    attrs = _attributes(node)
    if node.antialias:
        w.require_opset(18)
        attrs["antialias"] = 1
    x = w.get(node.x)
    if by_scales:
        return w.finish(node, "Resize", x, None, w.numbers(scales, "float32"), **attrs)
    return w.finish(node, "Resize", x, None, None, w.sizes(node.sizes), **attrs)


@writes(ops.ScaledResize)
def write_scaled_resize(w: OnnxWriter, node: ops.ScaledResize) -> Rewritten:
    if node.size_slack or node.coordinates in _RARE_COORDINATES:
        return w.expand(node)
    entries = {axis: w.b.slice(node.scales, 0, at, at + 1) for at, axis in enumerate(node.axes)}
    scales = w.b.concat([entries.get(axis) or w.b.full((1,), 1) for axis in range(node.x.rank)], 0)
    return w.finish(node, "Resize", node.x, None, scales, **_attributes(node))


def _attributes(node: ops.Resize | ops.ScaledResize) -> dict[str, Any]:
    attrs: dict[str, Any] = {"mode": node.mode, "coordinate_transformation_mode": node.coordinates}
    if node.mode == "nearest":
        attrs["nearest_mode"] = node.rounding
    if node.mode == "cubic":
        attrs["cubic_coeff_a"] = float(node.cubic_a)
    return attrs | ({"exclude_outside": 1} if node.exclude_outside else {})


@writes(ops.GridSample)
def write_grid_sample(w: OnnxWriter, node: ops.GridSample) -> None:
    w.require_opset(16 if node.x.rank == 4 else 20)
    mode = node.mode if w.opset >= 20 or node.mode == "nearest" else f"bi{node.mode}"
    w.finish(
        node, node.op_type, *node.inputs, mode=mode, padding_mode=node.padding, align_corners=int(node.align_corners)
    )


# Reading


def _new_sizes(
    b: Importer, op: SourceNode, x: Value, axes: list[int], scales: Value | None, sizes: Value | None
) -> tuple[list[Dim], tuple[float, ...] | None]:
    new, factors = list(x.shape), [1.0] * x.rank
    policy = op.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
    if sizes and sizes.shape != (0,):
        stated = dict(zip(axes, b.as_sizes(sizes, low=1), strict=True))
        if policy == "stretch":
            return [stated.get(axis, size) for axis, size in enumerate(x.shape)], None
        old = {axis: static(x.shape[axis], "a size whose aspect ratio is kept") for axis in axes}
        ratios = [static(stated[axis], "the size to fit") / old[axis] for axis in axes]
        factor = min(ratios) if policy == "not_larger" else max(ratios)
        for axis in axes:
            new[axis], factors[axis] = int(old[axis] * factor + 0.5), factor
        return new, tuple(factors)
    if scales and scales.const is None:
        raise NeedsShape("in this mode, its scales must be constants")
    for axis, factor in zip(axes, scales.array().tolist() if scales else op.get("scales"), strict=True):
        new[axis], factors[axis] = scaled_size(b, x.shape[axis], factor), factor
    return new, tuple(factors)


@reads("Resize", "Upsample")
def read_resize(b: Importer, op: SourceNode, x: Value, *others: Value | None) -> Value:
    is_old, outside = op.type == "Upsample" or op.version < 11, op.get("extrapolation_value", 0.0)
    region, scales, sizes = [*[None] * is_old, *others, None, None, None][:3]
    axes = [b.axis(x, axis) for axis in op.get("axes", range(x.rank))]
    known = (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    )
    coordinates = op.choice("coordinate_transformation_mode", known, "asymmetric" if is_old else "half_pixel")
    mode = op.choice("mode", ("nearest", "linear", "bilinear", "cubic"), "nearest").removeprefix("bi")
    rounding = op.choice(
        "nearest_mode",
        ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "floor" if is_old else "round_prefer_floor",
    )
    floats, is_crop = b.cast(x, "float32"), coordinates == "tf_crop_and_resize"
    options = {
        "cubic_a": op.get("cubic_coeff_a", -0.75),
        "antialias": bool(op.get("antialias", 0)),
        "exclude_outside": bool(op.get("exclude_outside", 0)),
    }
    if mode == "nearest" and rounding.startswith("round"):
        options["tie_margin"] = TIE_MARGIN
    has_computed_scales = scales and scales.const is None and scales.shape != (0,)
    if scales and has_computed_scales and not is_crop and not (is_old and mode == "nearest"):
        op.ignore("keep_aspect_ratio_policy")
        return b.cast(
            resize_by(b, floats, scales, axes, mode=mode, coordinates=coordinates, rounding=rounding, **options),
            x.dtype,
        )
    new, factors = _new_sizes(b, op, x, axes, scales, sizes)
    if is_old and mode == "nearest" and factors and min(factors) < 1:
        if max(factors) > 1:
            raise Unsupported("in its opset, runtimes differ on shrinking one axis while enlarging another")
        rounding = "ceil"
    if not is_crop:
        return b.cast(resize(b, floats, new, mode, coordinates, scales=factors, rounding=rounding, **options), x.dtype)
    if factors or options["antialias"] or not region or region.shape != (2 * len(axes),):
        raise Unsupported("mconv crops only to stated sizes, with a region and without antialias")
    ends = entries_of(b, b.cast(region, "float32"))
    resizing = ops.Resize(floats, sizes=tuple(new), mode=mode, coordinates="asymmetric", rounding=rounding, **options)
    return b.cast(crop_and_resize(b, resizing, dict(zip(axes, zip(ends, ends[len(axes) :]))), outside), x.dtype)


@reads("GridSample")
def read_grid_sample(b: Importer, op: SourceNode, x: Value, grid: Value) -> Value:
    mode = op.choice("mode", ("linear", "bilinear", "nearest", "cubic", "bicubic"), "linear").removeprefix("bi")
    padding = op.choice("padding_mode", ("zeros", "border", "reflection"), "zeros")
    return b.op(ops.GridSample, x, grid, mode=mode, padding=padding, align_corners=bool(op.get("align_corners", 0)))
