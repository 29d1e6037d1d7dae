"""Detection."""

import numpy as np
from openvino import opset9

from cases.openvino.table import BATCH, IMAGE, NO_NCNN, case, op, size
from helpers.ir_models import make
from helpers.runtimes import signed

PRIOR = {
    "min_size": [20.0, 30.0],
    "max_size": [35.0, 50.0],
    "aspect_ratio": [2.0, 1.0, 3.0],
    "flip": True,
    "clip": False,
    "step": 0.0,
    "offset": 0.5,
    "variance": [0.1, 0.1, 0.2, 0.2],
    "scale_all_sizes": True,
    "density": [],
    "fixed_ratio": [],
    "fixed_size": [],
}
for opset, changes in [
    (1, {}), (1, {"step": 9.0, "offset": 0.3, "clip": True, "flip": False, "variance": [0.3]}),
    (8, {"min_max_aspect_ratios_order": False}),
    (1, {"scale_all_sizes": False, "min_size": [0.2, 0.3], "max_size": [], "step": -1.0}),
    (1, {"min_size": [], "max_size": [], "fixed_size": [32.0, 15.0], "density": [2.0, 1.0], "fixed_ratio": [2.0],
        "aspect_ratio": [], "step": 8.0}),
]:  # fmt: skip
    case(
        f"PriorBox-{opset} {changes}",
        lambda x, image, opset=opset, changes=changes: make(
            opset, "PriorBox", size(x, [2, 3]), size(image, [2, 3]), **PRIOR | changes
        ),
        IMAGE,
        (1, 3, 50, 77),
    )
for changes in ({}, {"step_w": 8.0, "step_h": 9.0, "clip": True}):
    clustered = {
        "width": [10.0, 25.0],
        "height": [20.0, 15.0],
        "clip": False,
        "step": 0.0,
        "step_w": 0.0,
        "step_h": 0.0,
        "offset": 0.4,
        "variance": [0.1, 0.1, 0.2, 0.2],
    } | changes
    case(
        f"PriorBoxClustered {changes}",
        lambda x, image, attrs=clustered: make(1, "PriorBoxClustered", size(x, [2, 3]), size(image, [2, 3]), **attrs),
        IMAGE,
        (1, 3, 50, 77),
    )
CORNERS = signed((30, 2), 3, 0, 0.7)
BOXES = np.concatenate([CORNERS, CORNERS + signed((30, 2), 4, 0.1, 0.4)], 1)
PRIORS = np.stack([BOXES.ravel(), np.tile(np.float32([0.1, 0.1, 0.2, 0.2]), 30)])[None]
HEAD = {
    "num_classes": 4, "background_label_id": 0, "top_k": 8, "keep_top_k": [15],
    "code_type": "caffe.PriorBoxParameter.CENTER_SIZE",
    "share_location": True, "nms_threshold": 0.3, "confidence_threshold": 0.2, "variance_encoded_in_target": False,
    "normalized": True,
    "clip_after_nms": False, "clip_before_nms": False, "decrease_label_id": False, "input_height": 1, "input_width": 1,
    "objectness_score": 0.0,
}  # fmt: skip
for opset, changes, fits in [
    (1, {}, True), (8, {"top_k": -1, "keep_top_k": [-1]}, True),
    (8, {"code_type": "caffe.PriorBoxParameter.CORNER"}, True),
    (1, {"clip_before_nms": True}, True), (1, {"variance_encoded_in_target": True}, True),
    (1, {"clip_after_nms": True}, False),
    (1, {"background_label_id": 2}, False), (1, {"background_label_id": -1}, False),
    (1, {"share_location": False}, False),
    (1, {"decrease_label_id": True}, False),
]:  # fmt: skip
    settings, priors = HEAD | changes, PRIORS[:, :1] if "variance_encoded_in_target" in changes else PRIORS
    offsets = signed((1, 120 if settings["share_location"] else 480), 0, -0.5, 0.5)
    case(
        f"DetectionOutput-{opset} {changes}",
        lambda *inputs, opset=opset, settings=settings, priors=priors: make(
            opset, "DetectionOutput", *inputs, priors, **settings
        ),
        offsets,
        signed((1, 120), 1, 0, 1),
        detects=True,
        ncnn=fits,
    )
case(
    "DetectionOutput of a batch",
    lambda *inputs: make(8, "DetectionOutput", *inputs, PRIORS, **HEAD),
    (2, 120),
    signed((2, 120), 1, 0, 1),
    ncnn=False,
)
for opset, encoding, descending in [
    (1, "corner", True),
    (3, "corner", True),
    (4, "center", True),
    (5, "corner", True),
    (9, "center", False),
]:
    op(
        opset,
        "NonMaxSuppression",
        np.stack([BOXES, BOXES[::-1]]),
        signed((2, 3, 30), 1, 0, 1),
        given=[12, 0.2, 0.4],
        box_encoding=encoding,
        sort_result_descending=descending,
        output_type="i64",
        options=NO_NCNN,
    )
for softmax in (True, False):
    op(
        1,
        "RegionYolo",
        (1, 16, 3, 4),
        coords=4,
        classes=3,
        num=2,
        do_softmax=softmax,
        mask=[0, 1],
        axis=1,
        end_axis=3,
        anchors=[1.0] * 4,
    )
REGIONS = np.float32([[2.4, 1.2, 12.2, 8.6], [0.5, 3.1, 6.0, 7.7]])
op(
    3,
    "ROIAlign",
    IMAGE,
    REGIONS,
    given=[[0, 0]],
    pooled_h=2,
    pooled_w=3,
    sampling_ratio=2,
    spatial_scale=0.5,
    mode="avg",
)
for alignment in ("half_pixel", "half_pixel_for_nn"):
    op(
        9,
        "ROIAlign",
        BATCH,
        REGIONS,
        given=[[1, 0]],
        pooled_h=2,
        pooled_w=3,
        sampling_ratio=0,
        spatial_scale=0.5,
        mode="avg",
        aligned_mode=alignment,
        options=NO_NCNN,
    )
op(
    2,
    "ROIPooling",
    (1, 4, 6, 9),
    np.float32([[0, 4.4, 1.2, 16.2, 10.6]]),
    output_size=[2, 3],
    pooled_h=2,
    pooled_w=3,
    spatial_scale=0.5,
    method="max",
)
PYRAMID = np.float32([[10, 20, 60, 50], [0, 0, 150, 170], [30, 10, 250, 240]])
op(
    6,
    "ExperimentalDetectronROIFeatureExtractor",
    PYRAMID,
    (1, 2, 16, 16),
    (1, 2, 8, 8),
    (1, 2, 4, 4),
    output_size=2,
    sampling_ratio=2,
    pyramid_scales=[16, 32, 64],
    aligned=False,
)
for most in (5, 80):
    limits = {
        "score_threshold": 0.3,
        "nms_threshold": 0.3,
        "max_delta_log_wh": 0.2,
        "num_classes": 3,
        "post_nms_count": 20,
        "max_detections_per_image": most,
    }
    op(
        6,
        "ExperimentalDetectronDetectionOutput",
        BOXES * 100,
        (30, 12),
        signed((30, 3), 2, 0, 1),
        np.float32([[200, 200, 1]]),
        **limits,
        class_agnostic_box_regression=False,
        deltas_weights=[10.0, 10.0, 5.0, 5.0],
        options=NO_NCNN,
    )
for order, changes in [
    ("score", {}), ("classid", {"keep_top_k": 9, "background_class": 1}),
    ("score", {"nms_top_k": 6, "normalized": False}),
    ("score", {"sort_result_across_batch": True, "keep_top_k": 7, "output_type": "i32"}),
]:  # fmt: skip
    settings = {"iou_threshold": 0.3, "score_threshold": 0.4, "sort_result_type": order} | changes
    case(
        f"MulticlassNms-9 {order} {changes}",
        lambda boxes, scores, settings=settings: opset9.multiclass_nms(boxes, scores, None, **settings).outputs(),
        np.stack([BOXES, BOXES[::-1]]) * (1 if changes.get("normalized", True) else 20),
        signed((2, 3, 30), 5, 0, 1),
        **NO_NCNN,
    )
