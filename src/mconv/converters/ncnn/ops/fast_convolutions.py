"""Chooses among equal forms of a convolution the one that ncnn runs fastest. benchmarks/forms.py measures each."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.ncnn.kernels import MAX_DIRECT_CHANNELS
from mconv.converters.ncnn.ops.common import are_constants
from mconv.converters.ncnn.passes.stacking import convolve_stacked
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

# Multiplications, below which setting up the kernels for images costs more than they save.
_MIN_DENSE_WORK, _MIN_DEPTHWISE_WORK = 200_000, 20_000
_MAX_MULTIPLIER = 7  # from 8 outputs for each channel on, ncnn has a quick kernel


def faster_form(w: NcnnWriter, node: ops.Convolution) -> Value | None:
    """The result of a convolution of one sample from other ops, where those are quicker."""
    if node.int8 or not are_constants([node.weight, node.bias]) or not node.has_plain_pads():
        return None
    b, x, outputs = w.b, node.x, node.y.shape[1]
    if x.rank == 3:
        return convolve_stacked(b, node) if _is_quicker_as_image(node) else None
    if isinstance(node, ops.ConvTranspose):
        return _as_forward(b, node)
    copies = outputs // node.group
    if x.rank == 4 and 1 < node.group == x.shape[1] and isinstance(copies, int) and 1 < copies <= _MAX_MULTIPLIER:
        # ncnn would run one small convolution for each channel.
        repeated = b.transpose(b.reshape(b.concat([x] * copies, 1), (copies, node.group, -1)), (1, 0, 2))
        return b.rebuild(node, b.reshape(repeated, (1, outputs, *x.shape[2:])), node.weight, node.bias, group=outputs)
    is_one_pixel = all(set(value.shape[2:]) == {1} for value in (x, node.weight, node.y))
    if is_one_pixel and node.group == 1 and x.shape[1:] not in w.shapes_at_hand(x) and not any(map(any, node.pads)):
        return b.op(ops.Linear, b.reshape(x, (1, -1)), b.reshape(node.weight, (outputs, -1)), node.bias)
    return None


def _is_quicker_as_image(node: ops.Convolution) -> bool:
    """The layers for signals lack the matrix kernels, and all but the plain one lack vector kernels and shaders."""
    inputs, outputs, work = node.x.shape[1], node.y.shape[1], node.multiplications()
    if isinstance(node, ops.ConvTranspose):
        return True
    if not isinstance(inputs, int) or not isinstance(outputs, int):
        return False
    if node.group > 1:
        return outputs % 4 == 0 and (not isinstance(work, int) or work >= _MIN_DEPTHWISE_WORK)
    return max(inputs, outputs) > MAX_DIRECT_CHANNELS and (not isinstance(work, int) or work >= _MIN_DENSE_WORK)


def _as_forward(b: Builder, node: ops.ConvTranspose) -> Value | None:
    """With a stride of 1 it is a convolution with mirrored filters, which does not first compute what is cropped."""
    pads = tuple((span - 1 - before, span - 1 - after) for span, (before, after) in zip(node.spans(), node.pads))
    fits = all(isinstance(amount, int) and amount >= 0 for pair in pads for amount in pair)
    if set(node.strides) != {1} or any(node.output_padding) or not fits:
        return None
    filters = swap_channels(b, node.weight, node.group)
    for axis in range(2, filters.rank):
        filters = b.flip(filters, axis)
    window = {"strides": node.strides, "dilations": node.dilations, "pads": pads}
    return b.op(ops.Conv, node.x, filters, node.bias, group=node.group, **window)  # type: ignore[arg-type]


def swap_channels(b: Builder, filters: Value, groups: int) -> Value:
    """Filters changed between (outputs, inputs / groups, ...) and (inputs, outputs / groups, ...)."""
    first, second, *kernel = filters.shape
    grouped = b.reshape(filters, (groups, first // groups, second, -1))
    return b.reshape(b.transpose(grouped, (0, 2, 1, 3)), (groups * second, first // groups, *kernel))


def constant_border(w: NcnnWriter, node: ops.Convolution) -> ops.Pad | None:
    """The Pad before a convolution, if the layer can do that itself."""
    pad = node.x.produced_by(ops.Pad)
    if pad is None or node.int8 or node.x.use_count > 1 or any(pair != (0, 0) for pair in node.pads + pad.pads[:2]):
        return None
    return pad if pad.mode == "constant" and pad.has_static_pads() and node.x.rank == 4 else None
