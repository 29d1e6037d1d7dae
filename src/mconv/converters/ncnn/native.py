"""Layers that stay as they are from ncnn to ncnn: taking them apart could only make the model slower."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mconv.converters.ncnn import releases, weights
from mconv.converters.ncnn.kernels import KERNEL_BITS, slow_kernels
from mconv.converters.ncnn.ops import writes
from mconv.converters.ncnn.ops.common import constants
from mconv.converters.ncnn.param import Layer
from mconv.converters.registry import Form
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

# Layers that may fuse or vanish, or that may be in a form which ncnn no longer loads.
_REWRITTEN = (
    "Convolution", "Deconvolution", "InnerProduct", "BatchNorm", "ReLU", "Clip", "Sigmoid", "Mish", "HardSwish",
    "HardSigmoid", "Dropout", "Noop", "Split", "MemoryData", "Padding", "Reduction", "Scale", "Bias",
)  # fmt: skip


def _has_own_mask(layer: Layer, results: Sequence[Value], keeps_kernels: bool) -> bool:
    """Whether it has a feature mask other than the one that the writer would give it again."""
    mask = layer.params["_featmask"] & ~(0 if keeps_kernels else KERNEL_BITS)
    if not mask or layer.kind != "Convolution" or not (last := results[0].producer):
        return bool(mask)
    conv = results[0].produced_by(ops.Conv) or last.x.produced_by(ops.Conv)
    return conv is None or mask != slow_kernels(conv)


def _is_rewritten(layer: Layer, inputs: Sequence[Value], results: Sequence[Value], keeps_kernels: bool) -> bool:
    if (
        layer.is_int8
        or _has_own_mask(layer, results, keeps_kernels)
        or (layer.kind != "Split" and any(x.dtype != "float32" for x in inputs))
    ):
        return False
    if layer.kind == "Interp":  # for quirks.INTERP_READS_BEFORE_ONE_PIXEL
        return layer.resize_type > 1 and 1 in inputs[0].shape[2:]
    if layer.kind == "GridSample":  # on ARM, a grid with few rows needs its coordinates first
        return not layer.permute_fusion and not dims.at_most(inputs[1].shape[-1], inputs[1].shape[1])
    if layer.kind == "BinaryOp":
        return layer.op_type in (0, 2)
    if layer.kind in ("Scale", "Bias"):  # alone, each would become two layers
        return inputs[0].produced_by(ops.Conv, ops.Linear, ops.BatchNormalization) is not None
    return layer.kind.startswith(_REWRITTEN) and not (layer.kind == "Padding" and layer.per_channel_pad_data_size)


def keep_as_is(
    b: Builder, layer: Layer, inputs: Sequence[Value], results: Sequence[Value], form: Form
) -> Sequence[Value]:
    """The results of the unchanged layer, with the types of `results`. For a layer that is rewritten, `results`.

    A layer that `form.release` lacks is rewritten, as there may be an older form of it.
    """
    shapes = [value.shape[1:] for value in (*inputs, *results[:1])]
    is_too_new = form.release and releases.newest_need(layer.kind, layer.params, shapes).release > form.release
    if is_too_new or _is_rewritten(layer, inputs, results, form.keeps_kernels):
        return results
    arrays = weights.layout(layer) or []
    stored = [
        b.const(tensor.astype("float32") if is_float(tensor.dtype) else tensor)
        for tensor in (layer.weights[array.name] for array in arrays)
    ]
    weight_slots = [slot for slot, array in enumerate(arrays, len(inputs)) if array.role in ("weight", "table")]
    types = [(value.shape, value.dtype) for value in results[: len(layer.outputs)]]
    kept = b.node(ops.Native, [*inputs, *stored], layer=layer, types=tuple(types), weights=tuple(weight_slots))
    return [b.op(ops.Detections, new) if old.produced_by(ops.Detections) else new for old, new in zip(results, kept)]


@writes(ops.Native)
def write_native(w: NcnnWriter, node: ops.Native) -> None:
    layer = node.layer
    blobs = []
    for value in node.arguments[: len(layer.inputs)]:
        if value.dtype == "int32" and not w.blobs(value)[0].table_rows and value.producer is None:
            raise Unsupported("it takes int32 input that picks from no table")
        blobs.append(w.blobs(value)[0] if value.dtype == "int32" else w.blob(value, value.shape[1:]))
    names = [array.name for array in weights.layout(layer) or []]
    arrays = constants(**dict(zip(names, node.arguments[len(blobs) :])))
    w.finish(node, layer.kind, blobs, node.y.shape[1:], arrays, **layer.params)
    for value in node.outputs[1:]:
        w.bind(value, w.add_output(value.shape[1:]))
