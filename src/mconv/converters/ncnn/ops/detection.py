"""The heads of SSD and YOLO. They give rows of label, score and box, best first."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from mconv.converters.ncnn import quirks
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import require_rank
from mconv.converters.ncnn.param import Layer
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value, static
from mconv.ir.ops import detection
from mconv.schemas.ncnn_layers import UNSET

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_NO_LIMIT = 2**31 - 1
# DetectionOutput's param for each attribute of the op.
_LIMIT_PARAMS = {
    "top_k": "nms_top_k",
    "keep_top_k": "keep_top_k",
    "nms_threshold": "nms_threshold",
    "confidence_threshold": "confidence_threshold",
}


def _variances(layer: Layer) -> list[float]:
    return [layer.params[f"variances[{index}]"] for index in range(4)]


@reads("PriorBox")
def read_prior_box(b: Builder, layer: Layer, features: Value, image: Value | None = None) -> Value:
    require_rank(features, 3)
    height, width = features.shape[2:]
    cells, points = detection.pair(b, width, height), detection.grid_points(b, height, width)
    if image is None and (layer.image_width, layer.image_height, layer.max_sizes) == (UNSET, UNSET, ()):
        return _mxnet_priors(b, layer, cells, points)
    if image is None and UNSET in (layer.image_width, layer.image_height):
        raise Unsupported("it takes the image size from a second input, which is missing")
    image_width, image_height = layer.image_width, layer.image_height
    if image and image_width == UNSET:
        image_width = image.shape[-1]
    if image and image_height == UNSET:
        image_height = image.shape[-2]
    image_size = detection.pair(b, image_width, image_height)
    derived = b.op(ops.Ceil, b.div(image_size, cells)) if layer.step_mmdetection else b.div(image_size, cells)
    step = _step_sizes(b, layer, derived)
    centres = b.add(b.mul(points, step), b.mul(b.sub(step, 1 if layer.center_mmdetection else 0), layer.offset))
    extents = []
    for index, size in enumerate(layer.min_sizes):
        extents.append((size, size))
        if index < len(layer.max_sizes):
            extents.append((math.sqrt(size * layer.max_sizes[index]),) * 2)
        for root in map(math.sqrt, layer.aspect_ratios):
            extents.append((size * root, size / root))
            if layer.flip:
                extents.append((size / root, size * root))
    return b.unsqueeze(
        detection.prior_boxes(b, centres, np.array(extents), image_size, layer.clip, _variances(layer)), 0
    )


def _step_sizes(b: Builder, layer: Layer, derived: Value) -> Value:
    stated = np.array([layer.step_width, layer.step_height])
    return b.where(b.const(stated == UNSET), derived, stated)


def _mxnet_priors(b: Builder, layer: Layer, cells: Value, points: Value) -> Value:
    centres = b.mul(b.add(points, layer.offset), _step_sizes(b, layer, b.div(1, cells)))
    first = layer.min_sizes[0]
    extents = [(size, size) for size in layer.min_sizes] + [
        (first * root, first / root) for root in map(math.sqrt, layer.aspect_ratios[1:])
    ]
    aspect = b.div(b.slice(cells, 0, 1, 2), cells)  # (height / width, 1)
    boxes = b.reshape(detection.corners(b, centres, b.mul(aspect, np.array(extents))), (1, -1))
    return b.clip(boxes, 0, 1) if layer.clip else boxes


@reads("DetectionOutput")
def read_detection_output(b: Builder, layer: Layer, offsets: Value, scores: Value, priors: Value) -> Value:
    if layer.num_class == UNSET:  # MXNet's form: one row of scores per class, and priors without variances
        boxes = b.reshape(priors, (-1, 4))
        priors = b.stack([boxes, b.expand(b.const(_variances(layer), "float32"), boxes.shape)], 0)
        scores = b.transpose(b.reshape(scores, scores.shape[-2:]), (1, 0))
    else:
        priors, scores = b.reshape(priors, (2, -1, 4)), b.reshape(scores, (-1, layer.num_class))
    limits = {name: layer.params[param] for name, param in _LIMIT_PARAMS.items()}
    return b.op(
        ops.Detections, b.unsqueeze(b.op(ops.DetectionOutput, b.reshape(offsets, (-1, 4)), scores, priors, **limits), 0)
    )


def _is_softmax_of_rows(scores: Value) -> bool:
    source = scores.before(ops.Reshape)
    softmax = source.produced_by(ops.Softmax)
    return softmax is not None and source.shape[softmax.axis :] == scores.shape[1:]


@writes(ops.DetectionOutput)
def write_detection_output(w: NcnnWriter, node: ops.DetectionOutput) -> None:
    b, offsets, scores, priors = w.b, node.offsets, node.scores, node.priors
    # After a softmax, a high background score leaves no other class above the threshold.
    if w.profile.has(quirks.DETECTION_SKIPS_DECODING) and not _is_softmax_of_rows(scores):
        scores = b.pad(b.slice(scores, 1, 1, scores.shape[1]), [(1, 0)])
    blobs = [w.blob(value, (dims.product(value.shape),)) for value in (offsets, scores)]
    blobs.append(w.blob(priors, (2, 4 * priors.shape[1])))
    limits = {_LIMIT_PARAMS[name]: _NO_LIMIT if limit is None else limit for name, limit in node.limits().items()}
    w.finish(
        node,
        "DetectionOutput",
        blobs,
        node.y.shape,
        num_class=static(scores.shape[1], "the number of classes"),
        **limits,
    )
    if not node.is_full:
        w.detections[node.y] = w.blob(node.y)


@writes(ops.PadDetections)
def write_pad_detections(w: NcnnWriter, node: ops.PadDetections) -> Value:
    if len(node.images) > 1:
        raise Unsupported("ncnn's DetectionOutput takes one image, not a batch")
    return node.x


@reads("YoloDetectionOutput", "Yolov3DetectionOutput")
def read_yolo(b: Builder, layer: Layer, first: Value, *others: Value) -> Value:
    levels = [_yolo_candidates(b, layer, index, x) for index, x in enumerate((first, *others))]
    labels, scores, boxes = (b.concat(parts, 1) for parts in zip(*levels))
    boxes = b.transpose(boxes, (1, 0))
    # ncnn keeps a score that equals the threshold, and ONNX does not.
    min_score = float(np.nextafter(np.float32(layer.confidence_threshold), np.float32(-1)))
    kept = detection.suppress_upright(b, b.unsqueeze(boxes, 0), scores, boxes.shape[0], layer.nms_threshold, min_score)
    columns = b.reshape(labels, (-1, 1)), b.reshape(scores, (-1, 1)), boxes
    places = b.take(kept, 1, 1)
    return b.op(ops.Detections, b.unsqueeze(b.concat([b.gather(part, places, 0) for part in columns], 1), 0))


def _yolo_candidates(b: Builder, layer: Layer, level: int, x: Value) -> list[Value]:
    """Labels, scores and corners, with a column for each box. Runtimes are slow on a short last axis."""
    require_rank(x, 3)
    height, width = x.shape[2:]
    cells, sizes = detection.pair(b, width, height), np.array(layer.biases).reshape(-1, 2)
    b.same_size(x.shape[1], layer.num_box * (layer.num_class + 5), "the channels of its input and of its anchors")
    fields = b.reshape(x, (layer.num_box, layer.num_class + 5, height * width))
    shift, log_size, objectness, class_scores = b.split(fields, [2, 2, 1, layer.num_class], 1)
    if layer.kind == "YoloDetectionOutput":
        anchors = b.div(sizes[: layer.num_box], cells)
        score = b.mul(
            b.op(ops.Sigmoid, objectness), b.reduce(ops.ReduceMax, b.op(ops.Softmax, class_scores, axis=1), [1])
        )
    else:
        chosen = [int(index) for index in layer.mask[level * layer.num_box :][: layer.num_box]]
        anchors = b.div(sizes[chosen], b.op(ops.Floor, b.mul(cells, layer.anchors_scale[level])))
        # Not quite a product of two sigmoids, but it is what ncnn computes.
        odds = b.mul(
            b.op(ops.Exp, b.op(ops.Neg, objectness)),
            b.add(b.op(ops.Exp, b.op(ops.Neg, b.reduce(ops.ReduceMax, class_scores, [1]))), 1),
        )
        score = b.op(ops.Reciprocal, b.add(odds, 1))
    points = b.transpose(b.reshape(detection.grid_points(b, height, width), (height * width, 2)), (1, 0))
    centres = b.div(b.add(points, b.op(ops.Sigmoid, shift)), b.unsqueeze(cells, 1))
    label = b.add(b.cast(b.op(ops.ArgMax, class_scores, axis=1), "float32"), 1)
    boxes = detection.corners(b, centres, b.mul(b.op(ops.Exp, log_size), b.unsqueeze(anchors, 2)), axis=1)
    return [b.reshape(b.transpose(part, (1, 0, 2)), (part.shape[1], -1)) for part in (label, score, boxes)]
