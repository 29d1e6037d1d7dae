"""Pooling of regions, and the heads of Detectron."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.converters.openvino import quirks
from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.serializing import PendingPort
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.ops import detection

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter

_FIXED_REGIONS = "ncnn: one image and a fixed number of regions"
_CANONICAL_SIZE, _CANONICAL_LEVEL = 224, 2  # a region of this size is pooled from this level of the pyramid


@reads("ROIAlign", limits=f"mode=avg. {_FIXED_REGIONS}")
def read_roi_align(b: Builder, layer: Layer, x: Value, regions: Value, images: Value) -> Value:
    scale = layer.number("spatial_scale")
    alignment = layer.choice("aligned_mode", ("asymmetric", "half_pixel_for_nn", "half_pixel"), "asymmetric")
    attrs: dict[str, Any] = {
        "size": (layer.integer("pooled_h"), layer.integer("pooled_w")),
        "samples": layer.integer("sampling_ratio"),
        "mode": layer.choice("mode", ("avg",)),
    }
    regions = b.add(regions, 0.5) if alignment == "half_pixel" else regions
    return b.op(
        ops.RoiAlign, x, regions, b.cast(images, "int64"), scale=scale, aligned=alignment != "asymmetric", **attrs
    )


@reads("ROIPooling", limits=f"method=max. {_FIXED_REGIONS}")
def read_roi_pooling(b: Builder, layer: Layer, x: Value, regions: Value) -> Value:
    layer.choice("method", ("max",), "max")
    size = layer.ints("output_size", "") or (layer.integer("pooled_h"), layer.integer("pooled_w"))
    return b.op(ops.MaxRoiPool, x, regions, size=size, scale=layer.number("spatial_scale"))


@reads("ExperimentalDetectronROIFeatureExtractor", limits=_FIXED_REGIONS)
def read_pyramid_features(b: Builder, layer: Layer, regions: Value, *levels: Value) -> list[Value]:
    top_left, bottom_right = b.split(regions, 2, 1)
    area = b.reduce(ops.ReduceProd, b.add(b.sub(bottom_right, top_left), 1), [1])
    octaves = b.div(
        b.op(ops.Log, b.add(b.div(b.op(ops.Sqrt, b.op(ops.Relu, area)), _CANONICAL_SIZE), 1e-6)), math.log(2)
    )
    chosen = b.where(
        b.apply(ops.Greater, area, 0), b.clip(b.op(ops.Floor, b.add(octaves, _CANONICAL_LEVEL)), 0, len(levels) - 1), -1
    )
    attrs: dict[str, Any] = {
        "size": (layer.integer("output_size"),) * 2,
        "samples": layer.integer("sampling_ratio"),
        "aligned": layer.flag("aligned", False),
        "mode": "avg",
    }
    features = b.const(0, "float32")
    for index, (x, stride) in enumerate(zip(levels, layer.ints("pyramid_scales"))):
        pooled = b.op(ops.RoiAlign, x, regions, b.full(regions.shape[:1], 0, "int64"), scale=1 / stride, **attrs)
        features = b.where(b.unsqueeze(b.apply(ops.Equal, chosen, index), 2, 3), pooled, features)
    return [features, regions]


@reads("ExperimentalDetectronDetectionOutput", is_sized_by_data=True)
def read_detectron_output(
    b: Builder, layer: Layer, regions: Value, deltas: Value, scores: Value, image_info: Value
) -> list[Value]:
    classes, max_detections = layer.integer("num_classes"), layer.integer("max_detections_per_image")
    last_pixel = np.array([0, 0, 1, 1])  # boxes include it here, so they are 1 larger than their corners say
    deltas = b.div(
        b.transpose(b.reshape(deltas, (-1, classes, 4)), (1, 0, 2)), np.array(layer.floats("deltas_weights"))
    )
    deltas = b.apply(ops.Min, deltas, np.array([np.inf, np.inf, *[layer.number("max_delta_log_wh")] * 2]))
    boxes = b.slice(
        b.op(ops.Relu, b.sub(detection.shift_boxes(b, b.add(regions, last_pixel), deltas), last_pixel)), 0, 1, classes
    )
    top_left, bottom_right = b.split(regions, 2, 1)
    scores = b.where(b.apply(ops.Greater, b.reduce(ops.ReduceMin, b.sub(bottom_right, top_left), [1]), 0), scores, 0)
    scores = b.transpose(b.slice(scores, 1, 1, classes), (1, 0))
    kept = detection.suppress(
        b,
        b.add(boxes, last_pixel),
        scores,
        layer.integer("post_nms_count"),
        layer.number("nms_threshold"),
        layer.number("score_threshold"),
    )
    confidence, count = b.op(ops.GatherND, scores, kept, batch_dims=0), kept.shape[0]
    # They stay in the order of their classes, unless there are too many.
    rank = b.where(
        b.apply(ops.Greater, b.value(count, "float32"), max_detections), confidence, b.op(ops.Neg, b.iota(count))
    )
    _, order = detection.top_scores(b, rank, max_detections)
    columns = b.op(ops.GatherND, boxes, kept, batch_dims=0), b.cast(b.add(b.take(kept, 1, 0), 1), "int32"), confidence
    results = []
    for column in columns:
        pads = [(0, max_detections)] + [(0, 0)] * (column.rank - 1)
        results.append(b.slice(b.pad(b.gather(column, order, 0), pads), 0, 0, max_detections))
    return results


# Writing


@writes(ops.RoiAlign)
def write_roi_align(w: OpenVinoWriter, node: ops.RoiAlign) -> Rewritten:
    if node.mode != "avg":
        raise Unsupported("ONNX and OpenVINO take the maximum of a region in different ways")
    attrs = {
        "pooled_h": node.size[0],
        "pooled_w": node.size[1],
        "sampling_ratio": node.samples,
        "spatial_scale": node.scale,
        "mode": "avg",
    }
    inputs = node.x, _regions(w, node, 4), node.batch_indices
    return w.finish(
        node, "ROIAlign", *inputs, aligned_mode="half_pixel_for_nn" if node.aligned else "asymmetric", **attrs
    )


def _regions(w: OpenVinoWriter, node: ops.RegionPool, width: int) -> PendingPort:
    """The regions, with a width that OpenVINO can infer also behind a varying number of them."""
    regions = w.get(node.regions)
    if not w.profile.has(quirks.REGIONS_NEED_STATIC_WIDTH):
        return regions
    shape = w.numbers([-1, width])
    if not node.regions.producer:
        return regions
    result = node.regions.shape, node.regions.dtype
    return w.layer("Reshape", [regions, shape], [result], special_zero=False).outputs[0]


@writes(ops.MaxRoiPool)
def write_roi_pooling(w: OpenVinoWriter, node: ops.MaxRoiPool) -> Rewritten:
    return w.finish(
        node,
        "ROIPooling",
        node.x,
        _regions(w, node, 5),
        output_size=node.size,
        pooled_h=node.size[0],
        pooled_w=node.size[1],
        spatial_scale=node.scale,
        method="max",
    )
