"""Convolution, pooling and sampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mconv.converters.onnx import quirks
from mconv.converters.onnx.importer import Importer, SourceNode, reads
from mconv.converters.onnx.writer import OnnxWriter, writes
from mconv.converters.writer import Rewritten
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import Dim, Pads
from mconv.ir.graph import Value, static, static_shape
from mconv.ir.ops import windows
from mconv.ir.ops.convolution import col2im
from mconv.ir.ops.pooling import max_pool_indices
from mconv.ir.ops.sampling import resize, scaled_size, whole_factor


def _window(w: OnnxWriter, node: ops.Windowed) -> dict[str, Any] | None:
    """The attributes that describe the node's windows, or None if no attributes do."""
    attrs: dict[str, Any] = {"kernel_shape": node.kernel_shape(), "strides": node.strides}
    is_dilated = set(node.dilations) != {1}
    if is_dilated:
        attrs["dilations"] = node.dilations
    if node.has_static_pads():
        before, after = zip(*node.pads)
        return attrs | {"pads": before + after} if node.has_plain_pads() else None
    if isinstance(node, ops.ConvTranspose) or not (mode := node.same_mode()):
        return None
    if is_dilated and w.profile.has(quirks.SAME_PADS_IGNORE_DILATION):
        return None
    skips_elements = any(size < stride for size, stride in zip(node.kernel_shape(), node.strides))
    if skips_elements and w.profile.has(quirks.SAME_PADS_GO_NEGATIVE):
        return None
    return attrs | {"auto_pad": f"SAME_{mode.upper()}"}


@writes(ops.Conv)
def write_conv(w: OnnxWriter, node: ops.Conv) -> Rewritten:
    window = _window(w, node)
    return w.finish(node, "Conv", *node.inputs, group=node.group, **window) if window else w.expand(node)


@writes(ops.ConvTranspose)
def write_conv_transpose(w: OnnxWriter, node: ops.ConvTranspose) -> Rewritten:
    window = _window(w, node)
    limits = node.strides
    if not w.profile.has(quirks.OUTPUT_PADDING_BELOW_STRIDE):
        limits = tuple(map(max, node.strides, node.dilations))
    if not window or any(padding >= limit for padding, limit in zip(node.output_padding, limits)):
        return w.expand(node)
    return w.finish(node, node.op_type, *node.inputs, group=node.group, output_padding=node.output_padding, **window)


@writes(ops.MaxPool, ops.AveragePool)
def write_pool(w: OnnxWriter, node: ops.MaxPool | ops.AveragePool) -> Rewritten:
    window = _window(w, node)
    if not window:
        return w.expand(node)
    has_large_pads = any(pad >= size for pad, size in zip(window.get("pads", ()), node.kernel * 2))
    if has_large_pads and w.profile.has(quirks.POOL_PADS_BELOW_KERNEL):
        return w.expand(node)
    if isinstance(node, ops.MaxPool):
        return w.finish(node, node.op_type, node.x, **window)
    if "dilations" in window:  # AveragePool has them only from opset 19
        return w.expand(node)
    return w.finish(node, node.op_type, node.x, count_include_pad=int(node.count_pads), **window)


def _is_spatial(node: ops.Resize) -> bool:
    """Whether onnxruntime has a kernel for its mode along its axes."""
    axes, rank = set(node.resized_axes()), node.x.rank
    if node.mode == "nearest" or (rank == 4 and axes <= {2, 3}):
        return True
    return node.mode == "linear" and ((rank == 4 and axes <= {1, 2}) or (rank == 5 and axes <= {2, 3, 4}) or rank == 2)


@writes(ops.Resize)
def write_resize(w: OnnxWriter, node: ops.Resize) -> Rewritten:
    if node.coordinates in ("tf_half_pixel_for_nn", "half_pixel_symmetric"):  # few opsets have these
        return w.expand(node)
    if not _is_spatial(node) and w.profile.has(quirks.RESIZE_IS_SPATIAL_ONLY):
        return w.expand(node)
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
    attrs: dict[str, Any] = {"mode": node.mode, "coordinate_transformation_mode": node.coordinates}
    if node.mode == "nearest":
        attrs["nearest_mode"] = node.rounding
    if node.mode == "cubic":
        attrs["cubic_coeff_a"] = float(node.cubic_a)
    if node.exclude_outside:
        attrs["exclude_outside"] = 1
    if node.antialias:
        w.need(18)
        attrs["antialias"] = 1
    x = w.get(node.x)
    if by_scales:
        return w.finish(node, "Resize", x, None, w.numbers(scales, "float32"), **attrs)
    return w.finish(node, "Resize", x, None, None, w.sizes(node.sizes), **attrs)


@writes(ops.GridSample)
def write_grid_sample(w: OnnxWriter, node: ops.GridSample) -> None:
    w.need(16 if node.x.rank == 4 else 20)
    mode = node.mode if w.opset >= 20 or node.mode == "nearest" else f"bi{node.mode}"
    w.finish(
        node, node.op_type, *node.inputs, mode=mode, padding_mode=node.padding, align_corners=int(node.align_corners)
    )


@writes(ops.RoiAlign)
def write_roi_align(w: OnnxWriter, node: ops.RoiAlign) -> None:
    attrs: dict[str, Any] = {
        "output_height": node.size[0],
        "output_width": node.size[1],
        "sampling_ratio": node.samples,
        "mode": node.mode,
    }
    if node.aligned or w.opset >= 16:
        w.need(16)
        attrs["coordinate_transformation_mode"] = "half_pixel" if node.aligned else "output_half_pixel"
    w.finish(node, node.op_type, *node.inputs, spatial_scale=float(node.scale), **attrs)


@writes(ops.MaxRoiPool)
def write_max_roi_pool(w: OnnxWriter, node: ops.MaxRoiPool) -> None:
    w.finish(node, node.op_type, *node.inputs, pooled_shape=node.size, spatial_scale=float(node.scale))


# Reading


def _strides_and_dilations(op: SourceNode, count: int) -> dict[str, Any]:
    return {key: op.get(key, ()) or (1,) * count for key in ("strides", "dilations")}


def _auto_pad(op: SourceNode) -> str:
    return op.choice("auto_pad", ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), "NOTSET")


def _stated_pads(op: SourceNode, count: int) -> Pads:
    amounts = op.get("pads", ()) or (0,) * 2 * count
    return (
        windows.no_pads(count)
        if _auto_pad(op) == "VALID"
        else tuple(zip(amounts[:count], amounts[count:], strict=True))
    )


def _pads(op: SourceNode, x: Value, kernel: Sequence[Any], spacing: dict[str, Any]) -> Pads:
    stated = _stated_pads(op, len(kernel))
    if _auto_pad(op).startswith("SAME"):
        return windows.same_pads(
            x.shape[2:],
            windows.extents(kernel, spacing["dilations"]),
            spacing["strides"],
            _auto_pad(op) == "SAME_UPPER",
        )
    return stated


@reads("Conv")
def read_conv(b: Importer, op: SourceNode, x: Value, filters: Value, bias: Value | None = None) -> Value:
    op.ignore("kernel_shape")
    kernel, spacing = static_shape(filters.shape[2:], "its kernel"), _strides_and_dilations(op, x.rank - 2)
    return b.op(ops.Conv, x, filters, bias, pads=_pads(op, x, kernel, spacing), group=op.get("group", 1), **spacing)


@reads("ConvTranspose")
def read_conv_transpose(b: Importer, op: SourceNode, x: Value, filters: Value, bias: Value | None = None) -> Value:
    op.ignore("kernel_shape")
    count = x.rank - 2
    spacing, pads, output_padding = (
        _strides_and_dilations(op, count),
        _stated_pads(op, count),
        op.get("output_padding", ()) or (0,) * count,
    )
    full = windows.spread_sizes(
        x.shape[2:], windows.extents(filters.shape[2:], spacing["dilations"]), spacing["strides"], output_padding
    )
    wanted = op.get("output_shape", ())[-count:]
    if wanted or _auto_pad(op).startswith("SAME"):
        crops = [
            size - new
            for size, new in zip(
                full, wanted or [size * stride for size, stride in zip(x.shape[2:], spacing["strides"])]
            )
        ]
        starts = [dims.maximum(crop + (_auto_pad(op) != "SAME_UPPER"), 0) // 2 for crop in crops]
        pads = tuple((start, crop - start) for start, crop in zip(starts, crops))
    return b.op(
        ops.ConvTranspose,
        x,
        filters,
        bias,
        pads=pads,
        output_padding=output_padding,
        group=op.get("group", 1),
        **spacing,
    )


@reads("DeformConv")
def read_deform_conv(
    b: Importer,
    op: SourceNode,
    x: Value,
    filters: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    op.ignore("kernel_shape")
    if x.rank != 4:
        raise Unsupported("mconv handles it for images only")
    groups = {name: op.get(name, 1) for name in ("group", "offset_group")}
    return b.op(
        ops.DeformConv,
        x,
        filters,
        offsets,
        bias,
        mask,
        pads=_stated_pads(op, 2),
        **groups,
        **_strides_and_dilations(op, 2),
    )


def _pool_window(op: SourceNode, x: Value) -> tuple[Pads, dict[str, Any]]:
    """The pads as they are stated, and the attributes of the window, with what rounding up adds to the pads."""
    kernel = op.get("kernel_shape")
    spacing = _strides_and_dilations(op, len(kernel))
    pads = stated = _pads(op, x, kernel, spacing)
    if op.get("ceil_mode", 0) and not _auto_pad(op).startswith("SAME"):
        pads = windows.ceil_pads_within(
            x.shape[2:], windows.extents(kernel, spacing["dilations"]), spacing["strides"], stated
        )
    return stated, {"kernel": kernel, "pads": pads, **spacing}


@reads("MaxPool")
def read_max_pool(b: Importer, op: SourceNode, x: Value) -> list[Value]:
    _, window = _pool_window(op, x)
    floats, is_column_major = b.cast(x, "float32"), op.get("storage_order", 0)
    results = [b.cast(b.op(ops.MaxPool, floats, **window), x.dtype)]
    if op.wants(1):
        order = [0, 1, *range(x.rank - 1, 1, -1)] if is_column_major else list(range(x.rank))
        places = b.transpose(
            b.reshape(b.iota(dims.product(x.shape), "int64"), [x.shape[axis] for axis in order]), order
        )
        results.append(max_pool_indices(b, floats, places, **window))
    return results


@reads("AveragePool")
def read_average_pool(b: Importer, op: SourceNode, x: Value) -> Value:
    stated, window = _pool_window(op, x)
    count_pads = bool(op.get("count_include_pad", 0))
    if count_pads and window["pads"] != stated:  # the stated pads count, but not those of rounding up
        x, count_pads = b.pad(x, stated), False
        window["pads"] = tuple((0, dims.maximum(wider[1] - pair[1], 0)) for wider, pair in zip(window["pads"], stated))
    return b.op(ops.AveragePool, x, count_pads=count_pads, **window)


@reads("LpPool")
def read_lp_pool(b: Importer, op: SourceNode, x: Value) -> Value:
    (_, window), power = _pool_window(op, x), op.get("p", 2)
    mean = b.op(ops.AveragePool, b.apply(ops.Pow, b.op(ops.Abs, x), power), count_pads=True, **window)
    return b.apply(ops.Pow, b.mul(mean, dims.product(window["kernel"])), 1 / power)


@reads("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def read_global_pool(b: Importer, op: SourceNode, x: Value) -> Value:
    kind: type[ops.Reduction] = ops.ReduceMean if op.type == "GlobalAveragePool" else ops.ReduceMax
    if op.type == "GlobalLpPool":
        kind = ops.ReduceL1 if op.choice("p", (1, 2), 2) == 1 else ops.ReduceL2
    return b.reduce(kind, x, range(2, x.rank))


@reads("Col2Im")
def read_col2im(b: Importer, op: SourceNode, x: Value, sizes: Value, kernel: Value) -> Value:
    block = kernel.integers("its block shape")
    return col2im(
        b,
        x,
        tuple(b.as_sizes(sizes, low=1)),
        block,
        pads=_stated_pads(op, len(block)),
        **_strides_and_dilations(op, len(block)),
    )


def _new_sizes(
    b: Importer, op: SourceNode, x: Value, scales: Value | None, sizes: Value | None
) -> tuple[list[Dim], tuple[float, ...] | None]:
    axes, new, factors = [b.axis(x, axis) for axis in op.get("axes", range(x.rank))], list(x.shape), [1.0] * x.rank
    policy = op.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
    if sizes and sizes.shape != (0,):
        stated = dict(zip(axes, b.as_sizes(sizes, low=1), strict=True))
        if policy == "stretch":
            return [stated.get(axis, size) for axis, size in enumerate(x.shape)], None
        old = {axis: static(x.shape[axis], "a size whose aspect ratio is kept") for axis in axes}
        factor = (min if policy == "not_larger" else max)(
            static(stated[axis], "the size to fit") / old[axis] for axis in axes
        )
        for axis in axes:
            new[axis], factors[axis] = int(old[axis] * factor + 0.5), factor
        return new, tuple(factors)
    if scales and scales.const is None:
        raise NeedsShape("its scales are computed while the model runs")
    for axis, factor in zip(axes, scales.array().tolist() if scales else op.get("scales"), strict=True):
        new[axis], factors[axis] = scaled_size(x.shape[axis], factor), factor
    return new, tuple(factors)


@reads("Resize", "Upsample")
def read_resize(b: Importer, op: SourceNode, x: Value, *others: Value | None) -> Value:
    op.ignore("extrapolation_value")  # it serves tf_crop_and_resize only
    is_old = op.type == "Upsample" or op.version < 11
    scales, sizes, *_ = (*others[0 if is_old else 1 :], None, None)
    new, factors = _new_sizes(b, op, x, scales, sizes)
    known = (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
    )
    coordinates = op.choice("coordinate_transformation_mode", known, "asymmetric" if is_old else "half_pixel")
    mode = op.choice("mode", ("nearest", "linear", "bilinear", "cubic"), "nearest").removeprefix("bi")
    rounding = op.choice(
        "nearest_mode",
        ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "floor" if is_old else "round_prefer_floor",
    )
    if is_old and mode == "nearest" and factors and min(factors) < 1:
        if max(factors) > 1:
            raise Unsupported("in its opset, runtimes differ on shrinking one axis while enlarging another")
        rounding = "ceil"
    options = {
        "cubic_a": op.get("cubic_coeff_a", -0.75),
        "antialias": bool(op.get("antialias", 0)),
        "exclude_outside": bool(op.get("exclude_outside", 0)),
    }
    y = resize(b, b.cast(x, "float32"), new, mode, coordinates, scales=factors, rounding=rounding, **options)
    return b.cast(y, x.dtype)


@reads("GridSample")
def read_grid_sample(b: Importer, op: SourceNode, x: Value, grid: Value) -> Value:
    mode = op.choice("mode", ("linear", "bilinear", "nearest", "cubic", "bicubic"), "linear").removeprefix("bi")
    padding = op.choice("padding_mode", ("zeros", "border", "reflection"), "zeros")
    return b.op(ops.GridSample, x, grid, mode=mode, padding=padding, align_corners=bool(op.get("align_corners", 0)))


@reads("RoiAlign")
def read_roi_align(b: Importer, op: SourceNode, x: Value, regions: Value, images: Value) -> Value:
    coordinates = op.choice(
        "coordinate_transformation_mode",
        ("half_pixel", "output_half_pixel"),
        "half_pixel" if op.version >= 16 else "output_half_pixel",
    )
    attrs = {
        "size": (op.get("output_height", 1), op.get("output_width", 1)),
        "samples": op.get("sampling_ratio", 0),
        "scale": op.get("spatial_scale", 1.0),
    }
    return b.op(
        ops.RoiAlign,
        x,
        regions,
        images,
        mode=op.choice("mode", ("avg", "max"), "avg"),
        aligned=coordinates == "half_pixel",
        **attrs,
    )


@reads("MaxRoiPool")
def read_max_roi_pool(b: Importer, op: SourceNode, x: Value, regions: Value) -> Value:
    return b.op(ops.MaxRoiPool, x, regions, size=op.get("pooled_shape"), scale=op.get("spatial_scale", 1.0))
