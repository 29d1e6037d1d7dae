"""The layers of Faster R-CNN. ncnn pools one region per run: the first four numbers of its second input."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from mconv.converters.ncnn import quirks
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import require_rank
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value, static
from mconv.ir.ops import detection
from mconv.ir.ops.indexing import compress
from mconv.ir.ops.unary import round_half_away
from mconv.passes.exact_division import divide_exactly

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_ANCHOR_RATIOS, _ANCHOR_SCALES = (0.5, 1, 2), (8, 16, 32)


def _anchor_extents(base: int) -> list[tuple[float, float]]:
    widths = [math.floor(base / math.sqrt(ratio) + 0.5) for ratio in _ANCHOR_RATIOS]
    return [
        (width * scale, math.floor(width * ratio + 0.5) * scale)
        for width, ratio in zip(widths, _ANCHOR_RATIOS)
        for scale in _ANCHOR_SCALES
    ]


@reads("Proposal")
def read_proposal(b: Builder, layer: Layer, scores: Value, deltas: Value, image_info: Value) -> list[Value]:
    require_rank(scores, 3)
    extents, (height, width) = np.array(_anchor_extents(layer.base_size)), scores.shape[2:]
    centres = b.add(b.mul(detection.grid_points(b, height, width), layer.feat_stride), layer.base_size / 2)
    deltas = b.transpose(b.reshape(deltas, (len(extents), 4, height, width)), (2, 3, 0, 1))
    boxes = b.reshape(detection.shift_boxes(b, detection.corners(b, centres, extents), deltas), (-1, 4))
    scores = b.reshape(b.transpose(b.slice(scores, 1, len(extents), 2 * len(extents)), (0, 2, 3, 1)), (-1,))
    info = b.reshape(image_info, (3,))
    boxes = b.apply(ops.Max, b.op(ops.Min, boxes, b.sub(b.gather(info, [1, 0, 1, 0], 0), 1)), 0)
    top_left, bottom_right = b.split(boxes, 2, 1)
    is_large = b.op(
        ops.GreaterOrEqual,
        b.reduce(ops.ReduceMin, b.add(b.sub(bottom_right, top_left), 1), [1], False),
        b.mul(b.take(info, 0, 2), layer.min_size),
    )
    rows = compress(b, b.concat([boxes, b.unsqueeze(scores, 1)], 1), is_large)
    ranked, order = detection.top_scores(b, b.take(rows, 1, 4), layer.pre_nms_topN if layer.pre_nms_topN > 0 else None)
    rows = b.gather(rows, order, 0)
    kept = detection.suppress(
        b, b.unsqueeze(b.slice(rows, 1, 0, 4), 0), b.unsqueeze(ranked, 0), layer.after_nms_topN, layer.nms_thresh, None
    )
    return b.split(b.unsqueeze(b.gather(rows, b.take(kept, 1, 1), 0), 0, 2), [4, 1], 3)


def _region(b: Builder, x: Value, regions: Value) -> Value:
    require_rank(x, 3)
    return b.slice(b.reshape(regions, (1, -1)), 1, 0, 4)


@reads("ROIPooling")
def read_roi_pooling(b: Builder, layer: Layer, x: Value, regions: Value) -> Value:
    return b.op(
        ops.MaxRoiPool,
        x,
        b.pad(_region(b, x, regions), [(1, 0)]),
        size=(layer.pooled_height, layer.pooled_width),
        scale=layer.spatial_scale,
    )


@reads("ROIAlign")
def read_roi_align(b: Builder, layer: Layer, x: Value, regions: Value) -> Value:
    if layer.version != 1:
        raise Unsupported("only its version 1 (5=1) has a counterpart: version 0 reads outside the image")
    attrs = {
        "size": (layer.pooled_height, layer.pooled_width),
        "scale": layer.spatial_scale,
        "samples": max(layer.sampling_ratio, 0),
        "aligned": bool(layer.aligned),
    }
    return b.op(ops.RoiAlign, x, _region(b, x, regions), b.const([0], "int64"), mode="avg", **attrs)


@writes(ops.RoiAlign, ops.MaxRoiPool)
def write_regions(w: NcnnWriter, node: ops.RoiAlign | ops.MaxRoiPool) -> Rewritten:
    b, x, regions = w.b, node.x, node.regions
    if x.shape[0] != 1 or (isinstance(node, ops.RoiAlign) and node.mode == "max"):
        raise Unsupported("ncnn pools regions of one image only, and aligns them only by their average")
    count = static(regions.shape[0], "the number of regions")
    if count > 1:
        batch_indices = [b.const([0], "int64")] if isinstance(node, ops.RoiAlign) else []
        return b.concat([b.rebuild(node, x, region, *batch_indices) for region in b.split(regions, count, 0)], 0)
    corners = b.slice(regions, 1, regions.shape[1] - 4, regions.shape[1])
    has_bins = isinstance(node, ops.MaxRoiPool) and node.size != (1, 1)
    if has_bins and w.profile.has(quirks.ROI_POOLING_MISSES_EDGES) and not w.profile.is_same_format:
        bins = b.split(b.pad(_bin_corners(b, corners, node), [(0, 0), (1, 0)]), math.prod(node.size), 0)
        maxima = [b.op(ops.MaxRoiPool, x, region, size=(1, 1), scale=1.0) for region in bins]
        return b.reshape(b.concat(maxima, 3), node.y.shape)
    blobs = [w.blob(x, x.shape[1:]), w.blob(corners, (4,))]
    params = {"pooled_height": node.size[0], "pooled_width": node.size[1], "spatial_scale": node.scale}
    if isinstance(node, ops.MaxRoiPool):
        return w.finish(node, "ROIPooling", blobs, node.y.shape[1:], **params)
    return w.finish(
        node,
        "ROIAlign",
        blobs,
        node.y.shape[1:],
        sampling_ratio=node.samples,
        aligned=int(node.aligned),
        version=1,
        **params,
    )


def _bin_corners(b: Builder, corners: Value, node: ops.RegionPool) -> Value:
    """For each bin of a region, a row with its first and its last pixel, as x and y."""
    first, last = b.split(round_half_away(b, b.mul(corners, node.scale)), 2, 1)
    extent = b.apply(ops.Max, b.add(b.sub(last, first), 1), 1)
    size = divide_exactly(b, extent, b.const(node.size[::-1], "float32"))
    places = np.indices(node.size).reshape(2, -1)[::-1].T
    starts, stops = b.op(ops.Floor, b.mul(size, places)), b.op(ops.Ceil, b.mul(size, places + 1))
    return b.concat([b.add(starts, first), b.add(stops, b.sub(first, 1))], 1)


@reads("PSROIPooling")
def read_position_sensitive_pooling(b: Builder, layer: Layer, x: Value, regions: Value) -> Value:
    """A pooling in which each cell is the mean of its own channel over its own part of the region."""
    corners = b.mul(
        round_half_away(b, b.add(b.squeeze(_region(b, x, regions), 0), np.array([0, 0, 1, 1]))), layer.spatial_scale
    )
    masks = []
    for axis, count in ((1, layer.pooled_height), (0, layer.pooled_width)):
        start = b.take(corners, 0, axis)
        step = b.div(b.apply(ops.Max, b.sub(b.take(corners, 0, axis + 2), start), 0.1), count)
        edges, pixels = b.unsqueeze(b.add(start, b.mul(b.iota(count + 1), step)), 1), b.iota(x.shape[3 - axis])
        after_start = b.op(ops.GreaterOrEqual, pixels, b.op(ops.Floor, b.slice(edges, 0, 0, count)))
        inside = b.cast(
            b.op(ops.And, after_start, b.op(ops.Less, pixels, b.op(ops.Ceil, b.slice(edges, 0, 1, count + 1)))),
            "float32",
        )
        masks.append(b.div(inside, b.apply(ops.Max, b.reduce(ops.ReduceSum, inside, [1]), 1)))
    cells = b.reshape(x, (layer.output_dim, layer.pooled_height, layer.pooled_width, *x.shape[2:]))
    means = b.op(ops.MatMul, b.unsqueeze(masks[0], 1, 2), b.op(ops.MatMul, cells, b.unsqueeze(masks[1], 2)))
    return b.reshape(means, (1, *cells.shape[:3]))
