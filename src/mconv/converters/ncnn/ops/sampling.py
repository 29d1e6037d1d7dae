"""Resizing and warping."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.analysis.ranges import Ranges
from mconv.converters.ncnn import expressions, layout, quirks
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import choose, require_rank, with_rank
from mconv.converters.ncnn.ops.picking import LARGE_SIZE
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, with_axis
from mconv.ir.graph import Graph, SizeLimit, Value
from mconv.ir.ops import sampling, warping
from mconv.passes.exact_division import divide_exactly

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_MODES: tuple[sampling.Interpolation, ...] = ("nearest", "linear", "cubic")
_GRID_MODES: tuple[sampling.Interpolation, ...] = ("linear", "nearest", "cubic")
_GRID_PADDINGS: tuple[warping.GridPadding, ...] = ("zeros", "border", "reflection")
_FEW_IMAGES = 16  # which each get a layer of their own
_TRIAL_SIZE = 1024  # a size at which whole factors are tried, in the place of a dynamic one
_MAX_DOUBLED = 2048  # from 2095 to 4189 pixels, float32 first takes a position across an edge
_SMALL_SIZES = 256  # of an input, among which lie those that a network brings down to one pixel


def _ncnn_nearest_indices(b: Builder, size: Dim, new: Dim, scale: float | None) -> Value:
    """The pixels that ncnn's nearest mode takes, with its float32 rounding."""
    step = b.div(b.const(1, "float32"), scale) if scale else b.div(b.value(size, "float32"), new)
    return sampling.nearest_indices(b, b.mul(b.iota(new), step), "floor", size)


def _has_same_indices(b: Builder, size: Dim, new: Dim, scale: float | None, coordinates: str, rounding: str) -> bool:
    if not dims.is_static([size, new]):
        factor = sampling.whole_factor(size, new)
        return (
            factor is not None
            and _has_same_indices(b, _TRIAL_SIZE, _TRIAL_SIZE * factor, scale, coordinates, rounding)
            and coordinates != "align_corners"
        )
    indices = sampling.nearest_indices(b, sampling.source_positions(b, coordinates, size, new, scale), rounding, size)
    return np.array_equal(indices.array(), _ncnn_nearest_indices(b, size, new, scale).array())


@reads("Interp")
def read_interp(b: Builder, layer: Layer, x: Value, *others: Value) -> Value:
    require_rank(x, 1, 2, 3)
    mode = choose(_MODES, layer.resize_type, "kind of resizing", first=1)
    images = b.unsqueeze(x, 2, 3) if x.rank == 2 else with_rank(b, x, 3)
    scales: list[float | None] = [None, None]
    if layer.size_expr:
        sizes = expressions.evaluate(b, layer.size_expr, [value.shape[1:] for value in (x, *others)])[::-1]
        sizes = [images.shape[2], *sizes][-2:]
    elif layer.dynamic_target_size:
        if not others:
            raise Unsupported("it takes its size from a second input, which is missing")
        sizes = [layout.named_sizes(others[0].shape[1:])[letter] for letter in "hw"]
    elif layer.output_height and layer.output_width:
        sizes = [layer.output_height, layer.output_width]
    else:
        sizes = [
            sampling.scaled_size(b, size, scale)
            for size, scale in zip(images.shape[2:], (layer.height_scale, layer.width_scale))
        ]
        scales = [
            None if stated else scale
            for stated, scale in zip((layer.output_height, layer.output_width), (layer.height_scale, layer.width_scale))
        ]
    if x.rank == 2:
        return b.expand(images, sizes)
    if x.rank == 3:
        sizes[0], scales[0] = images.shape[2], 1.0
    y = images
    if tuple(sizes) != images.shape[2:] or mode == "cubic":
        y = _resize(b, layer, images, mode, sizes, scales)
    return b.squeeze(y, 1) if x.rank == 3 else y


def _resize(
    b: Builder, layer: Layer, x: Value, mode: sampling.Interpolation, sizes: list[Dim], scales: list[float | None]
) -> Value:
    axes = list(zip(x.shape[2:], sizes, scales))
    if mode == "nearest" and not all(_has_same_indices(b, *axis, "asymmetric", "floor") for axis in axes):
        for axis, (size, new, scale) in enumerate(axes, 2):
            x = b.gather(x, _ncnn_nearest_indices(b, size, new, scale), axis)
        return x
    coordinates: sampling.Coordinates = "half_pixel"
    if mode == "nearest":
        coordinates = "asymmetric"
    elif layer.align_corner:
        coordinates = "align_corners"
    stated: Any = None if None in scales or coordinates == "align_corners" else (1.0, 1.0, *scales)
    return sampling.resize(b, x, (*x.shape[:2], *sizes), mode, coordinates, scales=stated)


def _is_interp(w: NcnnWriter, node: ops.Resize, axes: list[int]) -> bool:
    pairs = [(node.x.shape[axis], node.sizes[axis]) for axis in axes]
    if node.antialias or node.scales or node.exclude_outside:
        return False
    if node.mode != "nearest":
        if node.mode == "cubic" and node.cubic_a != -0.75:
            return False
        makes_one_pixel = any(new == 1 for _, new in pairs)
        if node.coordinates == "align_corners":
            return not (makes_one_pixel and w.profile.has(quirks.ALIGNED_INTERP_DIVIDES_BY_ZERO))
        if node.coordinates == "pytorch_half_pixel":
            return not makes_one_pixel
        return node.coordinates == "half_pixel"
    if node.tie_margin and node.has_near_ties(w.b):
        return False
    has_same_mode = (node.coordinates, node.rounding) == ("asymmetric", "floor")
    if has_same_mode and not w.profile.has(quirks.NEAREST_MISSES_PIXEL):
        return True
    others = [pair for pair in pairs if not _has_same_indices(w.b, *pair, None, node.coordinates, node.rounding)]
    if others and not (has_same_mode and all(_is_nearly_doubled(*pair) for pair in others)):
        return False
    reason = f"ncnn picks the source's pixels only up to {_MAX_DOUBLED}"
    w.graph.size_limits += [SizeLimit(size, _MAX_DOUBLED, w.place, reason) for size, _ in others]
    return True


def _is_nearly_doubled(size: Dim, new: Dim) -> bool:
    """As from one level of a pyramid to the next. No position then lies so near an edge that rounding tells."""
    if dims.is_static([size, new]) or Ranges(Graph(), max_size=LARGE_SIZE).size(size).high > _MAX_DOUBLED:
        return False
    return dims.at_most(2 * size - 1, new) and dims.at_most(new, 2 * size)


def _pick_nearest(w: NcnnWriter, node: ops.Resize) -> Value:
    """Many positions lie on the edge between two pixels, so they must be rounded as in the source."""
    b, x = w.b, node.x.before(ops.Reshape, ops.Expand)
    if dims.product(x.shape) == 1:  # such as the mask of an image without padding
        return b.expand(b.reshape(x, ()), node.sizes)
    x = node.x
    for axis in node.resized_axes():
        size, new, scale = x.shape[axis], node.sizes[axis], node.scales[axis] if node.scales else None
        is_exact = (
            sampling.whole_factor(size, new) in (2, 4, 8, 16) and not scale and node.coordinates != "align_corners"
        )
        divide = None if is_exact or not w.profile.has(quirks.DIVISION_IS_APPROXIMATE) else partial(divide_exactly, b)
        positions = sampling.source_positions(b, node.coordinates, size, new, scale, divide)
        indices = sampling.nearest_indices(b, positions, node.rounding, size, node.tie_margin)
        first = len(w.pending_layers)
        if divide and not indices.const:
            w.write_pending([indices])
            w.keep_fp32(w.pending_layers[first:], "the positions of pixels need all their digits")
        x = b.gather(x, indices, axis)
    return x


def _may_shrink_to_one_pixel(size: Dim, new: Dim) -> bool:
    if isinstance(new, int) or dims.at_most(2, new) or dims.at_most(size, new):
        return False
    names = dims.symbols_in((size, new))
    if len(names) > 1:
        return True
    for number in range(1, _SMALL_SIZES):
        with suppress(ZeroDivisionError):
            pixels, new_pixels = dims.evaluate((size, new), dict.fromkeys(names, number))
            if new_pixels > 1 or new_pixels == 1 < pixels:
                return new_pixels == 1
    return True


def _with_first_pixel(b: Builder, node: ops.Resize, axes: list[int]) -> Value:
    """PyTorch's coordinates take a single pixel from the start. So such an axis keeps its size, and is then cut."""
    sizes = list(node.sizes)
    for axis in axes:
        sizes[axis] = dims.maximum(sizes[axis], node.x.shape[axis] * (2 - sizes[axis]))
    y = b.rebuild(node, node.x, sizes=tuple(sizes), coordinates="half_pixel")
    for axis in axes:
        y = b.slice(y, axis, 0, node.sizes[axis])
    return y


@writes(ops.Resize)
def write_resize(w: NcnnWriter, node: ops.Resize) -> Rewritten:
    x, axes = node.x, node.resized_axes()
    avoids_one_pixel = node.mode != "nearest" and w.profile.has(quirks.INTERP_READS_BEFORE_ONE_PIXEL)
    if avoids_one_pixel and any(x.shape[axis] == 1 for axis in axes):
        sizes = tuple(1 if size == 1 else new for size, new in zip(x.shape, node.sizes))
        scales = node.scales and tuple(1.0 if size == 1 else scale for size, scale in zip(x.shape, node.scales))
        return w.b.expand(x if sizes == x.shape else w.b.rebuild(node, x, sizes=sizes, scales=scales), node.sizes)
    if not axes or not _is_interp(w, node, axes):
        return _pick_nearest(w, node) if node.mode == "nearest" else w.expand(node)
    if node.coordinates == "pytorch_half_pixel" and (
        shrunk := [axis for axis in axes if _may_shrink_to_one_pixel(x.shape[axis], node.sizes[axis])]
    ):
        return _with_first_pixel(w.b, node, shrunk)
    if axes[0] >= x.rank - 2 >= 0:
        source, shape = (layout.planes(value.shape, 2) for value in (x, node.y))
    elif len(axes) == 1:
        source, shape = (layout.middle(value.shape, axes[0]) for value in (x, node.y))
    else:
        first = w.b.rebuild(node, x, sizes=with_axis(x.shape, axes[0], node.sizes[axes[0]]))
        return w.b.rebuild(node, first)
    if avoids_one_pixel and 1 in source[1:]:  # with two axes, Interp resizes the rows only
        source, shape = ((sizes[0], dims.product(sizes[1:])) for sizes in (source, shape))
    blob, factors = w.blob(x, source), [sampling.whole_factor(*pair) for pair in zip(source[1:], shape[1:])]
    params = {
        "resize_type": _MODES.index(node.mode) + 1,
        "align_corner": int(node.coordinates == "align_corners" and node.mode != "nearest"),
    }
    if dims.is_static(shape[1:]):
        height = shape[1] if len(shape) == 3 else 1
        return w.finish(node, "Interp", [blob], shape, output_height=height, output_width=shape[-1], **params)
    if None not in factors:
        scale = factors[0] if len(shape) == 3 else 1
        return w.finish(node, "Interp", [blob], shape, height_scale=scale, width_scale=factors[-1], **params)
    expression = w.expression_writer(blob)
    text = expression.format([shape[-1], shape[1] if len(shape) == 3 else 1])
    return w.finish(node, "Interp", expression.blobs, shape, size_expr=text, **params)


def _snap_to_pixels(b: Builder, x: Value, grid: Value, is_aligned: bool, rounded: Callable[[Value], Value]) -> Value:
    """A grid that points at the centres of pixels, so that no runtime has a tie to break."""
    sizes = b.cast(b.sizes(x.shape[:1:-1]), "float32")
    half_extent, centre = b.mul(b.sub(sizes, 1 if is_aligned else 0), 0.5), b.mul(b.sub(sizes, 1), 0.5)
    return b.div(b.sub(rounded(b.add(b.mul(grid, half_extent), centre)), centre), b.apply(ops.Max, half_extent, 0.25))


@reads("GridSample")
def read_grid_sample(b: Builder, layer: Layer, x: Value, grid: Value) -> Value:
    require_rank(x, 3, 4)
    mode = choose(_GRID_MODES, layer.sample_type, "kind of sampling", first=1)
    padding = choose(_GRID_PADDINGS, layer.padding_mode, "pad mode", first=1)
    if (mode, x.rank) == ("cubic", 5):
        raise Unsupported("ncnn has no cubic sampling of volumes")
    grid = b.move_axis(grid, 1, -1) if layer.permute_fusion else grid
    if mode == "nearest" and padding != "reflection":  # ncnn rounds a half up
        grid = _snap_to_pixels(b, x, grid, layer.align_corner, lambda position: b.op(ops.Floor, b.add(position, 0.5)))
    return b.op(ops.GridSample, x, grid, mode=mode, padding=padding, align_corners=bool(layer.align_corner))


@writes(ops.GridSample)
def write_grid_sample(w: NcnnWriter, node: ops.GridSample) -> Rewritten:
    if node.mode != "cubic" and not dims.at_most(node.x.shape[0], _FEW_IMAGES):
        return w.expand(node)
    if node.x.shape[0] != 1:
        return w.each_sample(node, batched=(0, 1))
    b, x, grid = w.b, node.x, node.grid
    if node.padding == "reflection" and w.profile.has(quirks.GRID_SAMPLE_REFLECTS_ONCE):
        grid = warping.reflected(b, grid)
    if node.mode == "nearest" and w.profile.has(quirks.GRID_SAMPLE_ROUNDS_HALF_UP):
        grid = _snap_to_pixels(b, x, grid, node.align_corners, lambda position: b.op(ops.Round, position))
    params = {
        "sample_type": _GRID_MODES.index(node.mode) + 1,
        "padding_mode": _GRID_PADDINGS.index(node.padding) + 1,
        "align_corner": int(node.align_corners),
    }
    # With the coordinates last, ARM's kernel overruns a buffer if the grid has fewer rows than coordinates.
    if not dims.at_most(grid.shape[-1], grid.shape[1]):
        grid, params["permute_fusion"] = b.move_axis(grid, -1, 1), 1
    return w.finish(
        node, "GridSample", [w.blob(value, value.shape[1:]) for value in (x, grid)], node.y.shape[1:], **params
    )


@reads("rife.Warp")
def read_warp(b: Builder, layer: Layer, x: Value, flow: Value) -> Value:
    """The custom layer of RIFE: each pixel comes from where the flow points, and the edges repeat."""
    require_rank(x, 3)
    require_rank(flow, 3)
    height, width = (
        b.same_size(*pair, "the sizes of the image and of the flow") for pair in zip(x.shape[2:], flow.shape[2:])
    )
    columns, rows = b.add(b.take(flow, 1, 0), b.iota(width)), b.add(b.take(flow, 1, 1), b.unsqueeze(b.iota(height), 1))
    return warping.sample_pixels(b, x, columns, rows, "border")
