"""Anchors, the heads of SSD and YOLO, and non-maximum suppression."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.converters.openvino import quirks
from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.ops.shapes import index_type
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value, static
from mconv.ir.ops import detection
from mconv.ir.ops.indexing import one_hot
from mconv.ir.ops.windows import LOWEST
from mconv.support.limits import pieces

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter

_CENTER_SIZE, _CORNER = "caffe.priorboxparameter.center_size", "caffe.priorboxparameter.corner"


def _grid(b: Builder, layer_size: Value, image_size: Value) -> tuple[Value, Value, Value]:
    """The cells' coordinates, and the width and height of the grid and of the image."""
    (height, width), (image_height, image_width) = b.as_sizes(layer_size, low=1), b.as_sizes(image_size, low=1)
    return (
        detection.grid_points(b, height, width),
        detection.pair(b, width, height),
        detection.pair(b, image_width, image_height),
    )


def _variances(layer: Layer) -> tuple[float, ...]:
    variances = layer.floats("variance", "") or (0.1,)
    return variances * 4 if len(variances) == 1 else variances


def _ratios(layer: Layer) -> list[float]:
    """The aspect ratios other than 1."""
    ratios = [1.0]
    for ratio in layer.floats("aspect_ratio", ""):
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios.append(ratio)
            if layer.flag("flip", False):
                ratios.append(1 / ratio)
    return ratios[1:]


def _extents(size: float, ratios: list[float]) -> list[tuple[float, float]]:
    return [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios]


def _dense_priors(layer: Layer) -> list[tuple[float, ...]]:
    """Shift in x and y, width and height of the priors that are spread over each cell."""
    if len(layer.floats("fixed_ratio", "")) not in (0, len(_ratios(layer)) + 1):
        raise Unsupported(
            "its fixed and its other ratios differ in number, so OpenVINO leaves part of its output unset"
        )
    priors: list[tuple[float, ...]] = []
    for size, density in zip(layer.floats("fixed_size", ""), layer.ints("density", ""), strict=True):
        step = int(size / density)
        shifts = [step / 2 + index * step - int(size) // 2 for index in range(density)]
        extents = _extents(size, list(layer.floats("fixed_ratio", "")))
        if not extents:
            extents = [(int(size), int(size)), *_extents(size, _ratios(layer))]
        priors += [(x, y, *extent) for extent in extents for y in shifts for x in shifts]
    return priors


@reads("PriorBox")
def read_prior_box(b: Builder, layer: Layer, layer_size: Value, image_size: Value) -> Value:
    points, cells, image = _grid(b, layer_size, image_size)
    sizes, max_sizes, step = layer.floats("min_size", ""), layer.floats("max_size", ""), layer.number("step", 0)
    is_absolute = layer.flag("scale_all_sizes", True)
    if not is_absolute:  # MXNet's form measures by the image's height
        height = float(b.take(image, 0, 1).array("the image size"))
        sizes = tuple(size * height for size in sizes)
        if step == -1:
            step = height / float(b.take(cells, 0, 1).array("the grid size"))
        else:
            step *= height
    if step:
        centres = b.mul(b.add(points, layer.number("offset")), step)
    else:
        centres = b.mul(b.add(points, 0.5), b.div(image, cells))
    extents: list[tuple[float, ...]] = []
    for index, size in enumerate(sizes):
        square = [(math.sqrt(size * max_sizes[index]),) * 2] if index < len(max_sizes) else []
        others = []
        if is_absolute:
            others = _extents(size, _ratios(layer))
        elif index == len(sizes) - 1:
            others = _extents(sizes[0], _ratios(layer))
        if layer.flag("min_max_aspect_ratios_order", True):
            extents += [(size, size), *square, *others]
        else:
            extents += [(size, size), *others, *square]
    dense = _dense_priors(layer)
    priors = np.array(dense + [(0, 0, *extent) for extent in extents])
    result = detection.prior_boxes(
        b, b.add(centres, priors[:, :2]), priors[:, 2:], image, layer.flag("clip", False), _variances(layer)
    )
    if not dense:
        return result
    # The spread priors never reach outside the image.
    is_dense, is_min_corner = np.arange(len(priors))[:, None] < len(dense), np.array([True, True, False, False])
    boxes, variances = b.split(b.reshape(result, (2, -1, len(priors), 4)), 2, 0)
    boxes = b.apply(
        ops.Min,
        b.apply(ops.Max, boxes, np.where(is_dense & is_min_corner, 0, -np.inf)),
        np.where(is_dense & ~is_min_corner, 1, np.inf),
    )
    return b.reshape(b.concat([boxes, variances], 0), result.shape)


@reads("PriorBoxClustered")
def read_clustered_priors(b: Builder, layer: Layer, layer_size: Value, image_size: Value) -> Value:
    points, cells, image = _grid(b, layer_size, image_size)
    steps = np.array([layer.number(key, 0) or layer.number("step", 0) for key in ("step_w", "step_h")])
    centres = b.mul(b.add(points, layer.number("offset")), steps if steps.any() else b.div(image, cells))
    extents = np.array([layer.floats("width"), layer.floats("height")]).T
    return detection.prior_boxes(b, centres, extents, image, layer.flag("clip", True), _variances(layer))


def _limit(layer: Layer, key: str) -> int | None:
    first = layer.ints(key, "-1")[0]
    return first if first >= 0 else None


@reads(
    "DetectionOutput",
    limits="three inputs. ncnn: one image, shared boxes, background 0, no clip_after_nms and no decrease_label_id",
)
def read_detection_output(b: Builder, layer: Layer, offsets: Value, scores: Value, priors: Value) -> Value:
    batch = static(offsets.shape[0], "the batch")
    if layer.flag("normalized", False):
        priors = b.reshape(priors, (*priors.shape[:2], -1, 4))
    else:
        priors = _normalized(b, layer, priors)
    count = static(priors.shape[2], "the number of priors")
    offsets, scores = b.reshape(offsets, (batch, count, -1, 4)), b.reshape(scores, (batch, count, -1))
    top_k, keep_top_k = _limit(layer, "top_k"), _limit(layer, "keep_top_k")
    images = [
        _detect(b, layer, *(b.take(value, 0, index % value.shape[0]) for value in (offsets, scores, priors)))
        for index in range(batch)
    ]
    per_class = top_k or count
    per_image = keep_top_k or per_class * scores.shape[2]
    return b.op(ops.PadDetections, images, rows=batch * per_image)


def _normalized(b: Builder, layer: Layer, priors: Value) -> Value:
    """Priors as fractions of the image. In pixels they have five numbers, of which the first is the image's index."""
    if priors.shape[1] != 1:
        raise Unsupported("its priors are in pixels and come with variances")
    image = np.array([layer.integer("input_width", 1), layer.integer("input_height", 1)] * 2)
    return b.div(b.slice(b.reshape(priors, (priors.shape[0], 1, -1, 5)), 3, 1, 5), image)


def _detect(b: Builder, layer: Layer, offsets: Value, scores: Value, priors: Value) -> Value:
    """The detections of one image.

    The shapes are: offsets (priors, 1 or classes, 4), scores (priors, classes), priors (1 or 2, priors, 4).
    """
    limits = {key: _limit(layer, key) for key in ("top_k", "keep_top_k")}
    settings: dict[str, Any] = {
        "nms_threshold": layer.number("nms_threshold"),
        "confidence_threshold": layer.number("confidence_threshold", 0),
        **limits,
    }
    is_centred = layer.choice("code_type", (_CENTER_SIZE, _CORNER), _CORNER) == _CENTER_SIZE
    anchors, background = b.take(priors, 0, 0), layer.integer("background_label_id", 0)
    variances = b.full(anchors.shape, 1) if layer.flag("variance_encoded_in_target", False) else b.take(priors, 0, 1)
    offsets = b.squeeze(offsets, 1) if layer.flag("share_location", True) else b.transpose(offsets, (1, 0, 2))
    shifts = b.mul(offsets, variances)
    boxes = detection.shift_boxes(b, anchors, shifts) if is_centred else b.add(anchors, shifts)
    if layer.flag("clip_before_nms", False):
        boxes = b.clip(boxes, 0, 1)
    if layer.flag("decrease_label_id", False):
        rows = detection.select_detections(
            b, boxes, _best_classes(b, scores, limits["top_k"]), background=0, **settings
        )
        rows = b.sub(rows, np.array([1, 0, 0, 0, 0, 0]))
    elif boxes.rank == 3 or background != 0:
        rows = detection.select_detections(b, boxes, scores, background=background, **settings)
    else:
        if not is_centred or layer.flag("clip_before_nms", False):  # boxes that are done need no further shift
            anchors, offsets = boxes, b.full(boxes.shape, 0)
        rows = b.op(ops.DetectionOutput, offsets, scores, b.stack([anchors, variances], 0), **settings)
    if layer.flag("clip_after_nms", False):
        return b.concat([b.slice(rows, 1, 0, 2), b.clip(b.slice(rows, 1, 2, 6), 0, 1)], 1)
    return rows


def _best_classes(b: Builder, scores: Value, top_k: int | None) -> Value:
    """Scores as in MXNet: a prior counts for its best class only, and `top_k` is over all classes."""
    objects = b.pad(b.slice(scores, 1, 1, scores.shape[1]), [(1, 0)], value=-1)
    peaks = b.reduce(ops.ReduceMax, objects, [1])
    min_score = b.reduce(ops.ReduceMin, detection.top_scores(b, b.squeeze(peaks, 1), top_k)[0], [0])
    is_best = one_hot(b, b.squeeze(b.op(ops.ArgMax, objects, axis=1), 1), scores.shape[1])
    return b.where(b.op(ops.And, is_best, b.op(ops.GreaterOrEqual, peaks, min_score)), scores, -1)


@reads("NonMaxSuppression", is_sized_by_data=True, limits="not soft NMS")
def read_nms(b: Builder, layer: Layer, boxes: Value, scores: Value, *options: Value) -> list[Value]:
    if any(sigma.splat_value() != 0 for sigma in options[3:]):
        raise Unsupported("it is soft NMS, which ONNX lacks")
    given = [*options[:3], *[b.const(0, "float32")] * (3 - len(options))]
    max_boxes, nms_threshold, confidence_threshold = (
        b.reshape(b.cast(value, dtype), (1,)) for value, dtype in zip(given, ("int64", "float32", "float32"))
    )
    centered = layer.choice("box_encoding", ("corner", "center"), "corner") == "center"
    kept = b.op(ops.NonMaxSuppression, boxes, scores, max_boxes, nms_threshold, confidence_threshold, centered=centered)
    confidence = b.op(ops.GatherND, scores, kept, batch_dims=0)
    if layer.flag("sort_result_descending", True):
        confidence, order = detection.top_scores(b, confidence, None)
        kept = b.gather(kept, order, 0)
    scored = b.concat([b.cast(b.slice(kept, 1, 0, 2), "float32"), b.unsqueeze(confidence, 1)], 1)
    return [b.cast(kept, index_type(layer)), scored, b.cast(b.sizes(kept.shape[:1]), index_type(layer))]


@reads("MulticlassNms", is_sized_by_data=True, limits="boxes that all classes share, a fixed batch and nms_eta=1")
def read_multiclass_nms(b: Builder, layer: Layer, boxes: Value, scores: Value) -> list[Value]:
    """Rows of class, score and box, the index of each box among those of all images, and how many each image has."""
    if layer.number("nms_eta", 1) != 1:
        raise Unsupported("its threshold changes from box to box, which ONNX's does not")
    order = layer.choice("sort_result_type", ("classid", "score", "none"), "none")
    boxes, images = (
        b.reshape(boxes, (*boxes.shape[:2], b.same_size(boxes.shape[2], 4, "the numbers in a box and 4"))),
        [],
    )
    for image in range(pieces(static(boxes.shape[0], "the batch"))):
        own_boxes, own_scores = (b.slice(each, 0, image, image + 1) for each in (boxes, scores))
        kept = _kept_in_each_class(b, layer, own_boxes, own_scores)
        labels, places = b.cast(b.slice(kept, 1, 1, 2), "float32"), b.slice(kept, 1, 2, 3)
        confidence = b.unsqueeze(b.op(ops.GatherND, own_scores, kept), 1)
        rows = b.concat([labels, confidence, b.gather(b.squeeze(own_boxes, 0), b.squeeze(places, 1), 0)], 1)
        pair = _sorted(b, [rows, b.add(places, image * boxes.shape[1])], "score", _limit(layer, "keep_top_k"))
        images.append(_sorted(b, pair, order) if order == "classid" else pair)
    rows, places = (b.concat(parts, 0) for parts in zip(*images))
    if layer.flag("sort_result_across_batch", False) and order != "none":
        rows, places = _sorted(b, [rows, places], order)
    counts = b.sizes(each.shape[0] for each, _ in images)
    return [rows, b.cast(places, index_type(layer)), b.cast(counts, index_type(layer))]


def _kept_in_each_class(b: Builder, layer: Layer, boxes: Value, scores: Value) -> Value:
    """For one image. OpenVINO counts a score or an overlap that equals its threshold, and ONNX does not."""
    limits = [np.float32(layer.number(key, 0)) for key in ("iou_threshold", "score_threshold")]
    overlap, least = (b.const([np.nextafter(limit, np.float32(-np.inf))], "float32") for limit in limits)
    is_left_out = b.along(b.apply(ops.Equal, b.iota(scores.shape[1]), layer.integer("background_class", -1)), 1, 3)
    if (top_k := _limit(layer, "nms_top_k")) is not None:
        weakest = b.reduce(ops.ReduceMin, detection.top_scores(b, scores, top_k)[0], [2])
        is_left_out = b.op(ops.Or, is_left_out, b.op(ops.Less, scores, weakest))
    # A box of pixels includes its last ones. One whose corners have changed places overlaps nothing.
    near, far = b.split(boxes, 2, 2)
    boxes = b.concat([near, b.op(ops.Max, near, b.add(far, int(not layer.flag("normalized", True))))], 2)
    candidates = b.where(is_left_out, LOWEST, scores)
    return b.op(ops.NonMaxSuppression, boxes, candidates, b.sizes([boxes.shape[1]]), b.clip(overlap, 0), least)


def _sorted(b: Builder, tables: list[Value], key: str, count: int | None = None) -> list[Value]:
    """By the score or the class in the first of them. Equal rows keep their order."""
    ranks = b.take(tables[0], 1, 1) if key == "score" else b.op(ops.Neg, b.take(tables[0], 1, 0))
    order = detection.top_scores(b, ranks, count)[1]
    return [b.gather(table, order, 0) for table in tables]


@reads("RegionYolo")
def read_region_yolo(b: Builder, layer: Layer, x: Value) -> Value:
    coords, classes, has_softmax = layer.integer("coords"), layer.integer("classes"), layer.flag("do_softmax", True)
    fields = b.reshape(x, (x.shape[0], -1, coords + 1 + classes, x.shape[2] * x.shape[3]))
    centre, size, presence, scores = b.split(fields, [2, coords - 2, 1, classes], 2)
    scores = b.op(ops.Softmax, scores, axis=2) if has_softmax else b.op(ops.Sigmoid, scores)
    y = b.concat([b.op(ops.Sigmoid, centre), size, b.op(ops.Sigmoid, presence), scores], 2)
    first, last = b.axis(x, layer.integer("axis")), b.axis(x, layer.integer("end_axis"))
    return b.reshape(y, (*x.shape[:first], -1, *x.shape[last + 1 :]) if has_softmax else x.shape)


# Writing


@writes(ops.NonMaxSuppression)
def write_nms(w: OpenVinoWriter, node: ops.NonMaxSuppression) -> Value:
    nms_threshold = node.nms_threshold
    if w.profile.has(quirks.NMS_SUPPRESSES_AT_THRESHOLD):
        nms_threshold = w.b.add(nms_threshold, 1e-7)
    confidence_threshold = node.confidence_threshold or w.b.const(LOWEST, "float32")
    limits = [w.b.reshape(limit, ()) for limit in (node.max_boxes, nms_threshold, confidence_threshold)]
    types = [(node.y.shape, "int64"), (node.y.shape, "float32"), ((1,), "int64")]
    attrs = {
        "box_encoding": "center" if node.centered else "corner",
        "sort_result_descending": False,
        "output_type": "i64",
    }
    return w.emit("NonMaxSuppression", [node.boxes, node.scores, *limits], types, **attrs)[0]


@writes(ops.PadDetections)
def write_detection_output(w: OpenVinoWriter, node: ops.PadDetections) -> Rewritten:
    head = node.x.produced_by(ops.DetectionOutput)
    if len(node.images) > 1 or not head:
        return w.expand(node)
    return w.finish(
        node,
        "DetectionOutput",
        w.b.reshape(head.offsets, (1, -1)),
        w.b.reshape(head.scores, (1, -1)),
        w.b.reshape(head.priors, (1, 2, -1)),
        background_label_id=0,
        top_k=head.top_k or -1,
        keep_top_k=head.keep_top_k or -1,
        nms_threshold=head.nms_threshold,
        confidence_threshold=head.confidence_threshold,
        code_type="caffe.PriorBoxParameter.CENTER_SIZE",
        objectness_score=0,
        share_location=True,
        normalized=True,
        input_height=1,
        input_width=1,
        variance_encoded_in_target=False,
        clip_after_nms=False,
        clip_before_nms=False,
        decrease_label_id=False,
    )
