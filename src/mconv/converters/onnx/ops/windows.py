"""Convolution, pooling and sampling."""

from __future__ import annotations

from typing import Any

import numpy as np

from mconv.converters.onnx.writer import Writer, writes
from mconv.converters.target import Rewritten
from mconv.ir.graph import Node
from mconv.ir.ops.sampling import resized_axes, whole_factor
from mconv.ir.ops.windows import has_static_pads, kernel_of, same_mode


def _window(node: Node) -> dict[str, Any] | None:
    """The attributes that describe the node's windows, if there are any that do."""
    attrs = {"kernel_shape": kernel_of(node), "strides": node.strides}
    is_dilated = set(node.dilations) != {1}
    attrs |= {"dilations": node.dilations} if is_dilated else {}
    if has_static_pads(node):
        before, after = zip(*node.pads)
        return attrs | {"pads": before + after} if min(before + after) >= 0 else None
    mode = same_mode(node) if node.op != "ConvTranspose" else None
    if mode and not is_dilated and all(size >= stride for size, stride in zip(kernel_of(node), node.strides)):
        return attrs | {"auto_pad": f"SAME_{mode.upper()}"}
    return None


@writes("Conv")
def write_conv(w: Writer, node: Node) -> Rewritten:
    window = _window(node)
    return w.finish(node, "Conv", *node.inputs, group=node.group, **window) if window else w.expand(node)


@writes("ConvTranspose")
def write_conv_transpose(w: Writer, node: Node) -> Rewritten:
    window = _window(node)
    if not window or any(extra >= stride for extra, stride in zip(node.output_padding, node.strides)):
        return w.expand(node)
    return w.finish(node, node.op, *node.inputs, group=node.group, output_padding=node.output_padding, **window)


@writes("MaxPool", "AveragePool")
def write_pool(w: Writer, node: Node) -> Rewritten:
    window = _window(node)
    if not window or any(pad >= size for pad, size in zip(window.get("pads", ()), node.kernel * 2)):
        return w.expand(node)
    if node.op == "MaxPool":
        return w.finish(node, node.op, node.x, **window)
    return w.expand(node) if "dilations" in window else w.finish(node, node.op, node.x, count_include_pad=int(node.count_pads), **window)


def _runs_resize(node: Node) -> bool:
    axes, rank = set(resized_axes(node)), node.x.rank
    if node.coordinates == "tf_half_pixel_for_nn":
        return False
    if node.mode == "nearest" or (rank == 4 and axes <= {2, 3}):
        return True
    return node.mode == "linear" and ((rank == 4 and axes <= {1, 2}) or (rank == 5 and axes <= {2, 3, 4}) or rank == 2)


@writes("Resize")
def write_resize(w: Writer, node: Node) -> Rewritten:
    pairs = list(zip(node.x.shape, node.sizes))
    scales = node.scales or [whole_factor(size, new) for size, new in pairs]
    gives_sizes = None not in scales and all(not isinstance(size, int) or int(np.float32(size) * np.float32(scale)) == new for (size, new), scale in zip(pairs, scales))
    # onnxruntime copies the input whenever the shape stays.
    if not _runs_resize(node) or (node.scales and (not gives_sizes or node.sizes == node.x.shape)):
        return w.expand(node)
    attrs = {"mode": node.mode, "coordinate_transformation_mode": node.coordinates}
    attrs |= {"nearest_mode": node.rounding} if node.mode == "nearest" else {}
    attrs |= {"cubic_coeff_a": float(node.cubic_a)} if node.mode == "cubic" else {}
    attrs |= {"exclude_outside": 1} if node.exclude_outside else {}
    if node.antialias:
        w.need(18)
        attrs["antialias"] = 1
    x = w.get(node.x)
    return w.finish(node, "Resize", x, None, *([w.numbers(scales, "float32")] if gives_sizes else [None, w.sizes(node.sizes)]), **attrs)


@writes("GridSample")
def write_grid_sample(w: Writer, node: Node) -> None:
    w.need(16 if node.x.rank == 4 else 20)
    mode = node.mode if w.opset >= 20 or node.mode == "nearest" else f"bi{node.mode}"
    w.finish(node, node.op, *node.inputs, mode=mode, padding_mode=node.padding, align_corners=int(node.align_corners))


@writes("RoiAlign")
def write_roi_align(w: Writer, node: Node) -> None:
    attrs = {"output_height": node.size[0], "output_width": node.size[1], "sampling_ratio": node.samples, "mode": node.mode}
    if node.aligned or w.opset >= 16:
        w.need(16)
        attrs["coordinate_transformation_mode"] = "half_pixel" if node.aligned else "output_half_pixel"
    w.finish(node, node.op, *node.inputs, spatial_scale=float(node.scale), **attrs)


@writes("MaxRoiPool")
def write_max_roi_pool(w: Writer, node: Node) -> None:
    w.finish(node, node.op, *node.inputs, pooled_shape=node.size, spatial_scale=float(node.scale))
