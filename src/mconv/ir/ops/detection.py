"""Anchors, box decoding and non-maximum suppression. Boxes are (x1, y1, x2, y2)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mconv.ir import dims
from mconv.ir.dims import Dim
from mconv.ir.graph import Node, Value, static
from mconv.ir.ops.registry import Type, defines, expands
from mconv.support import limits

if TYPE_CHECKING:
    from mconv.ir.builder import Builder, Operand

DETECTING_OPS = ("DetectionOutput", "PadDetections", "Detections")


@defines("NonMaxSuppression")
def infer_nms(b: Builder, node: Node) -> Type:
    """ONNX's op: rows of batch, class and box index."""
    b.same_size(node.x.shape[2], 4, "the numbers in a box and 4")
    return (b.unknown_size(), 3), "int64"


def suppress(
    b: Builder, boxes: Value, scores: Value, most: Dim, nms_threshold: float, confidence_threshold: float | None
) -> Value:
    """Rows of (group, index) that survive, for boxes (groups, n, 4) and scores (groups, n)."""
    near, far = b.split(boxes, 2, -1)
    upright = b.concat([near, b.op("Max", near, far)], -1)  # an inverted box overlaps nothing
    limits = (
        b.sizes([most]),
        b.const([nms_threshold], "float32"),
        None if confidence_threshold is None else b.const([confidence_threshold], "float32"),
    )
    return b.gather(b.op("NonMaxSuppression", upright, b.unsqueeze(scores, 1), *limits, centered=False), [0, 2], 1)


def best(b: Builder, scores: Value, most: Dim | None) -> list[Value]:
    """The highest scores along the last axis, and their indices."""
    size = scores.shape[-1]
    return b.node(
        "TopK", scores, k=size if most is None else dims.minimum(most, size), axis=scores.rank - 1, largest=True
    )


def grid_points(b: Builder, height: Dim, width: Dim) -> Value:
    """(height, width, 1, 2): the x and y of each cell."""
    columns, rows = b.expand(b.iota(width), (height, width)), b.expand(b.unsqueeze(b.iota(height), 1), (height, width))
    return b.unsqueeze(b.stack([columns, rows], -1), 2)


def pair(b: Builder, x: Operand, y: Operand) -> Value:
    return b.stack([b.value(x, "float32"), b.value(y, "float32")], 0)


def corners(b: Builder, centres: Value, extents: Operand) -> Value:
    half = b.mul(b.value(extents, "float32"), 0.5)
    return b.concat([b.sub(centres, half), b.add(centres, half)], -1)


def prior_boxes(
    b: Builder, centres: Value, extents: Operand, image: Value, clip: bool, variances: Sequence[float]
) -> Value:
    """(2, 4 * priors): boxes as shares of the image, above their variances."""
    boxes = b.reshape(b.div(corners(b, centres, extents), b.concat([image, image], 0)), (-1, 4))
    rows = [b.clip(boxes, 0, 1) if clip else boxes, b.expand(b.const(variances, "float32"), boxes.shape)]
    return b.reshape(b.stack(rows, 0), (2, -1))


def shift_boxes(b: Builder, anchors: Value, deltas: Value) -> Value:
    """Moves each anchor's centre by a share of its size, and scales the size by an exponential."""
    near, far = b.split(anchors, 2, -1)
    move, grow = b.split(deltas, 2, -1)
    extents = b.sub(far, near)
    return corners(b, b.add(b.mul(move, extents), b.mul(b.add(near, far), 0.5)), b.mul(b.op("Exp", grow), extents))


@defines("Detections")
def infer_detections(b: Builder, node: Node) -> Type:
    """Changes nothing. It marks rows of label, score and box as a set, whose order may vary with rounding."""
    return node.x.shape, node.x.dtype


@expands("Detections")
def expand_detections(b: Builder, node: Node) -> Value:
    return node.x


@defines("DetectionOutput")
def infer_detection_output(b: Builder, node: Node) -> Type:
    """SSD's head for one image, with class 0 as the background.

    Inputs are offsets (priors, 4), scores (priors, classes) and the priors with their variances
    (2, priors, 4). Rows of label, score and box come best first.
    """
    offsets, scores, priors = node.inputs
    b.same_size(offsets.shape[0], scores.shape[0], "the numbers of boxes and of scores")
    b.same_size(offsets.shape[0], priors.shape[1], "the numbers of boxes and of priors")
    return (b.unknown_size(), 6), "float32"


@expands("DetectionOutput")
def expand_detection_output(b: Builder, node: Node) -> Value:
    offsets, scores, priors = node.inputs
    boxes = shift_boxes(b, b.take(priors, 0, 0), b.mul(offsets, b.take(priors, 0, 1)))
    return select_detections(b, boxes, scores, background=0, **node.attrs)


def select_detections(
    b: Builder,
    boxes: Value,
    scores: Value,
    *,
    background: int,
    top_k: int | None,
    keep_top_k: int | None,
    nms_threshold: float,
    confidence_threshold: float,
) -> Value:
    """Per-class suppression of boxes (priors, 4) or (classes, priors, 4) with scores (priors, classes)."""
    labels = np.array(
        [
            label
            for label in range(limits.entries(static(scores.shape[1], "the number of classes")))
            if label != background
        ]
    )
    ranked, order = best(b, b.transpose(b.gather(scores, labels, 1), (1, 0)), top_k)
    if boxes.rank == 2:
        candidates = b.gather(boxes, order, 0)
    else:
        candidates = b.op("GatherND", b.gather(boxes, labels, 0), b.unsqueeze(order, 2), batch_dims=1)
    kept = suppress(b, candidates, ranked, ranked.shape[1], nms_threshold, confidence_threshold)
    confidence, order = best(b, b.op("GatherND", ranked, kept, batch_dims=0), keep_top_k)
    kept = b.gather(kept, order, 0)
    label = b.gather(b.const(labels, "float32"), b.slice(kept, 1, 0, 1), 0)
    return b.concat([label, b.unsqueeze(confidence, 1), b.op("GatherND", candidates, kept, batch_dims=0)], 1)


@defines("PadDetections")
def infer_pad_detections(b: Builder, node: Node) -> Type:
    """OpenVINO's table from the rows of each image: image number first, by label, closed by a row of -1."""
    return (1, 1, node.rows, 7), "float32"


@expands("PadDetections")
def expand_pad_detections(b: Builder, node: Node) -> Value:
    parts = []
    for image, rows in enumerate(node.inputs):
        _, by_label = b.node("TopK", b.take(rows, 1, 0), k=rows.shape[0], axis=0, largest=False)
        parts.append(b.pad(b.gather(rows, by_label, 0), [(1, 0)], value=float(image)))
    table = b.concat([*parts, b.const([[-1, 0, 0, 0, 0, 0, 0]], "float32")], 0)
    return b.reshape(b.slice(b.pad(table, [(0, node.rows), (0, 0)]), 0, 0, node.rows), node.y.shape)
