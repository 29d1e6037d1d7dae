"""Anchors, box decoding and non-maximum suppression. Boxes are (x1, y1, x2, y2)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.ir import dims, intervals
from mconv.ir.dims import Dim
from mconv.ir.graph import Value, static
from mconv.ir.intervals import Range
from mconv.ir.node import KnownRanges, Node, Type
from mconv.ir.ops.arithmetic import Max
from mconv.ir.ops.indexing import GatherND
from mconv.ir.ops.reduction import TopK
from mconv.ir.ops.unary import Exp
from mconv.support import limits

if TYPE_CHECKING:
    from mconv.ir.builder import Builder, Operand


class NonMaxSuppression(Node):
    """ONNX's non-maximum suppression, which gives rows of batch, class and box index."""

    boxes: Value
    scores: Value
    max_boxes: Value
    nms_threshold: Value
    confidence_threshold: Value | None = None
    _: KW_ONLY
    centered: bool = False

    is_decision = True

    def infer(self, b: Builder) -> Type:
        b.same_size(self.boxes.shape[2], 4, "the numbers in a box and 4")
        return (b.unknown_size(), 3), "int64"

    def result_range(self, ranges: KnownRanges) -> Range:
        return intervals.union(map(ranges.indices, (1, *self.boxes.shape)))


class Detections(Node):
    """A mark on rows of label, score and box that says they are a set. It changes nothing."""

    x: Value

    gives_detections = keeps_range = True

    def expand(self, b: Builder) -> Value:
        return self.x


class DetectionOutput(Node):
    """SSD's head for one image, with class 0 as the background. Rows of label, score and box come best first.

    It takes offsets (priors, 4), scores (priors, classes) and the priors with their variances (2, priors, 4).
    With `is_full`, they are known to give `keep_top_k` rows.
    """

    offsets: Value
    scores: Value
    priors: Value
    _: KW_ONLY
    top_k: int | None = None
    keep_top_k: int | None = None
    nms_threshold: float
    confidence_threshold: float
    is_full: bool = False

    gives_detections = True

    def infer(self, b: Builder) -> Type:
        b.same_size(self.offsets.shape[0], self.scores.shape[0], "the numbers of boxes and of scores")
        b.same_size(self.offsets.shape[0], self.priors.shape[1], "the numbers of boxes and of priors")
        return (self.keep_top_k if self.is_full and self.keep_top_k else b.unknown_size(), 6), "float32"

    def limits(self) -> dict[str, Any]:
        return {name: limit for name, limit in self.attributes().items() if name != "is_full"}

    def expand(self, b: Builder) -> Value:
        boxes = shift_boxes(b, b.take(self.priors, 0, 0), b.mul(self.offsets, b.take(self.priors, 0, 1)))
        rows = select_detections(b, boxes, self.scores, background=0, **self.limits())
        return b.reshape(rows, self.y.shape) if self.is_full else rows


class PadDetections(Node):
    """OpenVINO's table of the detections of each image: image number first, by label, closed by a row of -1."""

    images: Sequence[Value]
    _: KW_ONLY
    rows: Dim

    gives_detections = True

    def infer(self, b: Builder) -> Type:
        return (1, 1, self.rows, 7), "float32"

    def expand(self, b: Builder) -> Value:
        parts = []
        for image, rows in enumerate(self.images):
            _, by_label = b.node(TopK, b.take(rows, 1, 0), k=rows.shape[0], axis=0, largest=False)
            parts.append(b.pad(b.gather(rows, by_label, 0), [(1, 0)], value=float(image)))
        table = b.concat([*parts, b.const([[-1, 0, 0, 0, 0, 0, 0]], "float32")], 0)
        return b.reshape(b.slice(b.pad(table, [(0, self.rows), (0, 0)]), 0, 0, self.rows), self.y.shape)


def suppress(
    b: Builder, boxes: Value, scores: Value, max_boxes: Dim, nms_threshold: float, confidence_threshold: float | None
) -> Value:
    """Rows of (group, index) that survive, for boxes (groups, n, 4) and scores (groups, n)."""
    near, far = b.split(boxes, 2, -1)
    upright = b.concat([near, b.op(Max, near, far)], -1)  # an inverted box overlaps nothing
    return suppress_upright(b, upright, scores, max_boxes, nms_threshold, confidence_threshold)


def suppress_upright(
    b: Builder, boxes: Value, scores: Value, max_boxes: Dim, nms_threshold: float, confidence_threshold: float | None
) -> Value:
    """The same for boxes of which none is inverted."""
    count, max_overlap = b.sizes([max_boxes]), b.const([nms_threshold], "float32")
    min_score = None if confidence_threshold is None else b.const([confidence_threshold], "float32")
    kept = b.op(NonMaxSuppression, boxes, b.unsqueeze(scores, 1), count, max_overlap, min_score)
    return b.gather(kept, [0, 2], 1)


def top_scores(b: Builder, scores: Value, max_count: Dim | None) -> list[Value]:
    """The highest scores along the last axis, and their indices."""
    count = scores.shape[-1] if max_count is None else dims.minimum(max_count, scores.shape[-1])
    return b.node(TopK, scores, k=count, axis=scores.rank - 1)


def grid_points(b: Builder, height: Dim, width: Dim) -> Value:
    """(height, width, 1, 2): the x and y of each cell."""
    columns, rows = b.expand(b.iota(width), (height, width)), b.expand(b.unsqueeze(b.iota(height), 1), (height, width))
    return b.unsqueeze(b.stack([columns, rows], -1), 2)


def pair(b: Builder, x: Operand, y: Operand) -> Value:
    return b.stack([b.value(x, "float32"), b.value(y, "float32")], 0)


def corners(b: Builder, centres: Value, extents: Operand, *, axis: int = -1) -> Value:
    half = b.mul(b.value(extents, "float32"), 0.5)
    return b.concat([b.sub(centres, half), b.add(centres, half)], axis)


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
    return corners(b, b.add(b.mul(move, extents), b.mul(b.add(near, far), 0.5)), b.mul(b.op(Exp, grow), extents))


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
    classes = limits.entries(static(scores.shape[1], "the number of classes"))
    labels = np.array([label for label in range(classes) if label != background])
    ranked, order = top_scores(b, b.transpose(b.gather(scores, labels, 1), (1, 0)), top_k)
    if boxes.rank == 2:
        candidates = b.gather(boxes, order, 0)
    else:
        candidates = b.op(GatherND, b.gather(boxes, labels, 0), b.unsqueeze(order, 2), batch_dims=1)
    kept = suppress(b, candidates, ranked, ranked.shape[1], nms_threshold, confidence_threshold)
    confidence, order = top_scores(b, b.op(GatherND, ranked, kept), keep_top_k)
    kept = b.gather(kept, order, 0)
    label = b.gather(b.const(labels, "float32"), b.slice(kept, 1, 0, 1), 0)
    return b.concat([label, b.unsqueeze(confidence, 1), b.op(GatherND, candidates, kept)], 1)
