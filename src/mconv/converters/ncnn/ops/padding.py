"""Padding."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.ncnn import layout
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import choose, weight
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import with_axis
from mconv.ir.graph import Value
from mconv.ir.ops.movement import PadMode
from mconv.support.notes import note_detail

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_PAD_MODES: tuple[PadMode, ...] = ("constant", "edge", "reflect")


@reads("Padding")
def read_padding(b: Builder, layer: Layer, x: Value, *others: Value) -> Value:
    pairs = [(layer.front, layer.behind), (layer.top, layer.bottom), (layer.left, layer.right)]
    pairs = pairs[-min(x.rank - 1, 3) :]
    if min(map(min, pairs)) < 0:
        raise Unsupported("it has negative pads, with which old releases of ncnn took the pads from a second input")
    if others:
        note_detail("a Padding has a second input, which old converters wrote and ncnn never used; mconv ignores it")
    mode = choose(_PAD_MODES, layer.type, "pad mode")
    if mode == "reflect" and any(dims.at_most(size, max(pair)) for size, pair in zip(x.shape[::-1], pairs[::-1])):
        raise Unsupported("it mirrors more than its input has, so ncnn would read beyond the blob")
    if mode != "constant" or not layer.per_channel_pad_data_size or x.rank < 4:
        return b.pad(x, pairs, mode, layer.value)
    inside = b.pad(b.full((1, *x.shape[1:]), 1), pairs)
    return b.where(b.cast(inside, "bool"), b.pad(x, pairs), b.along(weight(b, layer, "values"), 1, x.rank))


@writes(ops.Pad)
def write_pad(w: NcnnWriter, node: ops.Pad) -> Rewritten:
    b, x = w.b, node.x
    axes = [axis for axis, pair in enumerate(node.pads) if pair != (0, 0)]
    if not all(map(dims.is_static, node.pads)):
        return _pad_and_crop(b, node)
    if node.mode == "symmetric":
        return w.expand(node)
    if node.mode == "constant" and axes[0] >= x.rank - 3 and dims.product(x.shape[:-3]) != 1 and x.shape[-3] != 1:
        # Merging the two outer axes would pack the blob anew.
        shapes, pairs = [layout.planes(value.shape, 3) for value in (x, node.y)], node.pads[-3:]
    elif axes[0] >= x.rank - 2:
        kept = min(x.rank, 2)
        shapes, pairs = [layout.planes(value.shape, kept) for value in (x, node.y)], ((0, 0), *node.pads)[-2:]
    elif len(axes) == 1:
        shapes, pairs = [layout.middle(value.shape, axes[0]) for value in (x, node.y)], (node.pads[axes[0]], (0, 0))
    else:
        first = b.pad(x, with_axis(((0, 0),) * x.rank, axes[0], node.pads[axes[0]]), node.mode, node.value)
        return b.pad(first, with_axis(node.pads, axes[0], (0, 0)), node.mode, node.value)
    params = dict(zip(("left", "right", "top", "bottom", "front", "behind"), sum(reversed(pairs), ())))
    return w.finish(
        node, "Padding", [w.blob(x, shapes[0])], shapes[1], type=_PAD_MODES.index(node.mode), value=node.value, **params
    )


def _pad_and_crop(b: Builder, node: ops.Pad) -> Rewritten:
    """Dynamic pads as larger ones and a crop. Padding takes fixed amounts only, but Crop takes expressions."""
    y = node.x
    for axis, pair in enumerate(node.pads):
        bounds = [dims.upper_bound(amount) for amount in pair]
        fixed = [0 if bound is None else max(bound, 0) for bound in bounds]
        if node.mode in ("reflect", "symmetric") and None in bounds:
            raise NeedsShape(f"it mirrors {pair[bounds.index(None)]} elements, which has no upper bound")
        # A border without a bound is joined on. It must not be empty.
        joined = [dims.maximum(amount, 0) + 1 if bound is None else 0 for amount, bound in zip(pair, bounds)]
        unpadded = ((0, 0),) * y.rank
        y = b.pad(y, with_axis(unpadded, axis, tuple(fixed)), node.mode, node.value)
        y = node.with_inputs([y], pads=with_axis(unpadded, axis, tuple(joined))).expand(b)
        start = fixed[0] + joined[0] - pair[0]
        y = b.slice(y, axis, start, start + node.y.shape[axis])
    return y
