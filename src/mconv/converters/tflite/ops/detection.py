"""The head of SSD detectors: it decodes boxes, and suppresses those that overlap a better one."""

from __future__ import annotations

from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from mconv.converters.tflite.importer import Importer
from mconv.converters.tflite.model import Layer
from mconv.converters.tflite.ops import reads
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.graph import Value, static
from mconv.ir.ops import detection
from mconv.support import limits

_BOXES_PER_CLASS = 100  # by default


@reads("TFLite_Detection_PostProcess")
def read_detections(b: Importer, layer: Layer, offsets: Value, scores: Value, anchors: Value) -> list[Value]:
    """Boxes, classes and scores, best first and filled up with zeros, and how many there are."""
    options = flexbuffers.Loads(layer.custom_options)
    count, is_per_class = limits.pieces(options["max_detections"]), options.get("use_regular_nms", False)
    if options["max_classes_per_detection"] != 1:
        raise Unsupported("mconv handles it only with one class for each detection")
    b.origins = (layer.origin._replace(needs_fp32=True),)
    offsets, scores = b.slice(b.squeeze(offsets, 0), 1, 0, 4), b.squeeze(scores, 0)
    scores = b.slice(scores, 1, scores.shape[1] - options["num_classes"], scores.shape[1])  # without the background
    variances = 1 / np.array([options[f"{name}_scale"] for name in "yxhw"])
    priors = detection.corners(b, *b.split(anchors, 2, 1))
    # A score that equals the threshold counts.
    threshold = float(np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf)))
    overlap, per_class = options["nms_iou_threshold"], options.get("detections_per_class", _BOXES_PER_CLASS)
    if is_per_class and b.form.is_one_sample:
        if per_class < count:
            raise Unsupported("it keeps fewer boxes of each class than in all, which the target's layer cannot")
        rows, is_found = _in_detection_layer(b, offsets, scores, priors, variances, count, overlap, threshold)
    else:
        boxes = detection.shift_boxes(b, priors, b.mul(offsets, variances))
        if is_per_class:
            labels, ranked = b.unsqueeze(b.iota(scores.shape[1]), 1), b.transpose(scores, (1, 0))
        else:
            labels = b.transpose(b.cast(b.op(ops.ArgMax, scores, axis=1), "float32"), (1, 0))
            ranked, per_class = b.transpose(b.reduce(ops.ReduceMax, scores, [1]), (1, 0)), count
        if b.form.is_one_sample:
            rows, is_found = _one_by_one(b, boxes, labels, ranked, count, overlap, threshold)
        else:
            rows, is_found = _suppressed(b, boxes, labels, ranked, count, per_class, overlap, threshold)
    table = b.op(ops.Detections, b.concat([b.mul(rows, is_found), is_found], 1))
    label, score, box, is_found = b.split(table, [1, 1, 4, 1], 1)
    total = b.reshape(b.reduce(ops.ReduceSum, is_found, [0]), (1,))
    return [b.unsqueeze(box, 0), b.reshape(label, (1, count)), b.reshape(score, (1, count)), total]


# Each of these gives `count` rows of label, score and box, and a column that has 1 for those that are detections.


def _suppressed(
    b: Importer,
    boxes: Value,
    labels: Value,
    scores: Value,
    count: int,
    per_group: int,
    overlap: float,
    threshold: float,
) -> tuple[Value, Value]:
    """`scores` has a row for each group within which boxes suppress each other."""
    settings = b.const([per_group], "int64"), b.const([overlap], "float32"), b.const([threshold], "float32")
    kept = b.slice(b.op(ops.NonMaxSuppression, b.unsqueeze(boxes, 0), b.unsqueeze(scores, 0), *settings), 1, 1, 3)
    columns = [b.op(ops.GatherND, b.expand(each, scores.shape), kept) for each in (labels, scores)]
    rows = b.concat([b.stack(columns, 1), b.gather(boxes, b.take(kept, 1, 1), 0), b.full((kept.shape[0], 1), 1)], 1)
    ranks = b.pad(columns[1], [(0, count)], value=threshold - abs(threshold) - 1)
    rows = b.gather(b.pad(rows, [(0, count), (0, 0)]), b.node(ops.TopK, ranks, k=count, axis=0)[1], 0)
    return b.slice(rows, 1, 0, 6), b.slice(rows, 1, 6, 7)


def _one_by_one(
    b: Importer, boxes: Value, labels: Value, scores: Value, count: int, overlap: float, threshold: float
) -> tuple[Value, Value]:
    """Without a size that depends on the data: each step takes the first best box, and strikes those that overlap."""
    size = static(boxes.shape[0], "the number of anchors")
    near, far = b.split(b.transpose(boxes, (1, 0)), 2, 0)
    shares = b.mul(b.mul(*b.split(b.sub(far, near), 2, 0)), overlap / (1 + overlap))
    table = b.concat([labels, scores, near, far, shares], 0)
    places = b.const(np.arange(size, 0, -1)[None], "float32")

    def is_positive(x: Value) -> Value:
        return b.cast(b.apply(ops.Greater, x, 0), "float32")

    # A box that is struck, or below the threshold, has the lowest score of all, and no place.
    is_left, lowest = b.cast(b.apply(ops.Greater, scores, threshold), "float32"), b.reduce(ops.ReduceMin, scores, [1])
    above, rows, found = b.sub(scores, lowest), [], []
    for _ in range(count):
        left = b.mul(above, is_left)
        best = b.mul(b.mul(b.sub(1, is_positive(b.sub(b.reduce(ops.ReduceMax, left, [1]), left))), is_left), places)
        first = b.reduce(ops.ReduceMax, best, [1])
        is_taken = b.clip(b.sub(best, b.sub(first, 1)), 0, 1)
        row = b.reduce(ops.ReduceSum, b.mul(table, is_taken), [1])
        own_near, own_far, own_share = (b.slice(row, 0, *ends) for ends in ((2, 4), (4, 6), (6, 7)))
        sides = b.op(ops.Relu, b.sub(b.op(ops.Min, far, own_far), b.op(ops.Max, near, own_near)))
        is_struck = is_positive(b.sub(b.sub(b.mul(*b.split(sides, 2, 0)), shares), own_share))
        is_left = b.op(ops.Relu, b.sub(b.sub(is_left, is_struck), is_taken))
        rows.append(b.slice(row, 0, 0, 6))
        found.append(b.clip(first, 0, 1))
    return b.transpose(b.concat(rows, 1), (1, 0)), b.concat(found, 0)


def _in_detection_layer(
    b: Importer,
    offsets: Value,
    scores: Value,
    priors: Value,
    variances: Any,
    count: int,
    overlap: float,
    threshold: float,
) -> tuple[Value, Value]:
    """Boxes far outside the image, with a score just below the threshold, make the layer give all of its rows."""
    gap, classes = max(abs(threshold), 0.1) / 100, static(scores.shape[1], "the number of classes")
    far_boxes = b.const(np.arange(count)[:, None] * [0, 2, 0, 2] + [100, 0, 101, 1], "float32")
    priors = b.concat([priors, far_boxes], 0)
    priors = b.stack([priors, b.expand(b.const(variances, "float32"), priors.shape)], 0)
    fillers = b.const(np.tile([threshold - gap, *[threshold - 3 * gap] * (classes - 1)], (count, 1)), "float32")
    scores = b.pad(b.concat([scores, fillers], 0), [(1, 0)])
    settings: dict[str, Any] = {"nms_threshold": overlap, "confidence_threshold": threshold - 2 * gap}
    offsets = b.pad(offsets, [(0, count), (0, 0)])
    rows = b.op(ops.DetectionOutput, offsets, scores, priors, keep_top_k=count, is_full=True, **settings)
    is_found = b.cast(b.apply(ops.Greater, b.slice(rows, 1, 1, 2), threshold), "float32")
    return b.sub(rows, np.array([1, 0, 0, 0, 0, 0])), is_found
