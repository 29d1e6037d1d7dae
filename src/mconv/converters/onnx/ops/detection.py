"""Non-maximum suppression."""

from __future__ import annotations

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.ir import ops
from mconv.ir.graph import Value


@writes(ops.NonMaxSuppression)
def write_nms(w: OnnxWriter, node: ops.NonMaxSuppression) -> None:
    w.finish(node, node.op_type, *node.inputs, center_point_box=int(node.centered))


# Reading


@reads("NonMaxSuppression")
def read_nms(
    b: Importer,
    op: SourceNode,
    boxes: Value,
    scores: Value,
    max_boxes: Value | None = None,
    nms_threshold: Value | None = None,
    confidence_threshold: Value | None = None,
) -> Value:
    max_boxes = b.reshape(max_boxes or b.const(0, "int64"), (1,))
    nms_threshold = b.reshape(nms_threshold or b.const(0, "float32"), (1,))
    if confidence_threshold:
        confidence_threshold = b.reshape(confidence_threshold, (1,))
    centered = bool(op.get("center_point_box", 0))
    return b.op(ops.NonMaxSuppression, boxes, scores, max_boxes, nms_threshold, confidence_threshold, centered=centered)
