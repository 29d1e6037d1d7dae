"""Pooling of regions."""

from __future__ import annotations

from typing import Any

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.ir import ops
from mconv.ir.graph import Value


@writes(ops.RoiAlign)
def write_roi_align(w: OnnxWriter, node: ops.RoiAlign) -> None:
    attrs: dict[str, Any] = {
        "output_height": node.size[0],
        "output_width": node.size[1],
        "sampling_ratio": node.samples,
        "mode": node.mode,
    }
    if node.aligned or w.opset >= 16:
        w.require_opset(16)
        attrs["coordinate_transformation_mode"] = "half_pixel" if node.aligned else "output_half_pixel"
    w.finish(node, node.op_type, *node.inputs, spatial_scale=float(node.scale), **attrs)


@writes(ops.MaxRoiPool)
def write_max_roi_pool(w: OnnxWriter, node: ops.MaxRoiPool) -> None:
    w.finish(node, node.op_type, *node.inputs, pooled_shape=node.size, spatial_scale=float(node.scale))


# Reading


@reads("RoiAlign")
def read_roi_align(b: Importer, op: SourceNode, x: Value, regions: Value, images: Value) -> Value:
    coordinates = op.choice(
        "coordinate_transformation_mode",
        ("half_pixel", "output_half_pixel"),
        "half_pixel" if op.version >= 16 else "output_half_pixel",
    )
    attrs = {
        "size": (op.get("output_height", 1), op.get("output_width", 1)),
        "samples": op.get("sampling_ratio", 0),
        "scale": op.get("spatial_scale", 1.0),
    }
    return b.op(
        ops.RoiAlign,
        x,
        regions,
        images,
        mode=op.choice("mode", ("avg", "max"), "avg"),
        aligned=coordinates == "half_pixel",
        **attrs,
    )


@reads("MaxRoiPool")
def read_max_roi_pool(b: Importer, op: SourceNode, x: Value, regions: Value) -> Value:
    return b.op(ops.MaxRoiPool, x, regions, size=op.get("pooled_shape"), scale=op.get("spatial_scale", 1.0))
