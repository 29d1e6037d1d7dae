"""Scatters that write no slice. Each place of the result finds its updates, as ncnn can only pick.

The data has the shape (before, size, after), and the updates (before, count, after).
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mconv.converters.ncnn import layout
from mconv.converters.ncnn.ops import writes
from mconv.converters.ncnn.ops.picking import MAX_MATRIX, as_positions, pick_along, pick_elements
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value, static
from mconv.ir.ops.indexing import flat_offsets
from mconv.passes.assignments import COMBINING_OPS, Span, assign, constant_columns, find_assignment
from mconv.schemas.ncnn_layers import FLOAT_MAX
from mconv.support import limits

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

# How the updates of one place are combined, and the number that changes nothing there.
_REDUCTIONS: dict[str, tuple[type[ops.Reduction], float]] = {
    "add": (ops.ReduceSum, 0),
    "mul": (ops.ReduceProd, 1),
    "min": (ops.ReduceMin, FLOAT_MAX),
    "max": (ops.ReduceMax, -FLOAT_MAX),
}
_FAR = 1 << 24  # beyond any index, and exact as a factor
_PLACES = "places are matched with indices there, which fp16 would round"


@writes(ops.ScatterND, ops.ScatterElements)
def write_scatter(w: NcnnWriter, node: ops.ScatterND | ops.ScatterElements) -> Value:
    b, x = w.b, node.x
    if 0 in node.updates.shape:
        return x
    assignment = find_assignment(b, node)
    if assignment and len(listed := assignment.listed_positions()) == 1:
        ((axis, indices),) = listed.items()
        return assignment.build(b, partial(_scatter_along, w, node.reduction, axis, indices))
    depth = static(node.indices.shape[-1], "the length of an index") if isinstance(node, ops.ScatterND) else x.rank
    sizes = [size for size in x.shape[:depth] if isinstance(size, int)]
    if node.indices.const is not None and len(sizes) == depth:
        if (columns := constant_columns(node)) is None:
            raise Unsupported("one of its indices lies outside the data")
        offsets = b.const(np.ravel_multi_index(columns, sizes))
    elif isinstance(node, ops.ScatterElements):
        spans = {axis: Span(0, size) for axis, size in enumerate(node.indices.shape) if axis != node.axis}
        return assign(b, x, spans, node.updates, partial(_scatter_elements, w, node))
    else:
        offsets = flat_offsets(b, node.indices, x.shape[:depth])
    rows, updates = (b.reshape(part, (-1, *x.shape[depth:])) for part in (x, node.updates))
    return _scatter_along(w, node.reduction, 0, offsets, rows, updates)


def _scatter_along(w: NcnnWriter, reduction: str, axis: int, indices: Value, x: Value, updates: Value) -> Value:
    b, size = w.b, x.shape[axis]
    data, new = (b.reshape(b.cast(part, "float32"), layout.middle(part.shape, axis)) for part in (x, updates))
    if indices.const is not None and isinstance(size, int):
        y = _at_constant_places(b, reduction, data, np.arange(limits.table(size))[indices.array().ravel()], new)
    else:
        y = _at_computed_places(w, reduction, data, b.reshape(as_positions(w, indices, size), (1, -1)), new)
    return b.cast(b.reshape(y, x.shape), x.dtype)


def _scatter_elements(w: NcnnWriter, node: ops.ScatterElements, x: Value, updates: Value) -> Value:
    b, size = w.b, x.shape[node.axis]
    parts = (b.cast(x, "float32"), as_positions(w, node.indices, size), b.cast(updates, "float32"))
    moved = [b.move_axis(part, node.axis, -1) for part in parts]
    data, positions, new = (b.reshape(part, layout.planes(part.shape, 1)) for part in moved)
    y = _at_computed_places(w, node.reduction, b.unsqueeze(data, 2), positions, b.unsqueeze(new, 2))
    return b.cast(b.move_axis(b.reshape(y, moved[0].shape), -1, node.axis), x.dtype)


def _at_constant_places(b: Builder, reduction: str, x: Value, places: Array, updates: Value) -> Value:
    size, count = static(x.shape[1], "the size of a scattered axis"), len(places)
    if reduction == "none":
        sources = np.arange(size)
        sources[places] = size + np.arange(count)
        return b.gather(b.concat([x, updates], 1), sources, 1)
    # For each place, its updates and then as many neutral ones as fill the row.
    order, counts = np.argsort(places, kind="stable"), np.bincount(places, minlength=size)
    table = np.full(limits.table(size * int(counts.max())), count).reshape(size, -1)
    table[places[order], np.arange(count) - (np.cumsum(counts) - counts)[places[order]]] = order
    op, neutral = _REDUCTIONS[reduction]
    found = b.gather(b.pad(updates, [(0, 1), (0, 0)], value=neutral), table, 1)
    return b.apply(COMBINING_OPS[reduction], x, b.reduce(op, found, [2], keepdims=False))


def _at_computed_places(w: NcnnWriter, reduction: str, x: Value, positions: Value, updates: Value) -> Value:
    """`positions` has one row for all of `x`, or one for each entry of its first axis."""
    b, first = w.b, len(w.pending_layers)
    (before, size, after), (rows, count) = x.shape, positions.shape
    pairs = size * count * (rows if reduction in ("none", "add") else before * after)
    if dims.at_most(MAX_MATRIX + 1, pairs) or dims.at_most(_FAR, size + count):
        raise Unsupported(f"ncnn compares all pairs to scatter, too many for {count} of {size} places")
    places = b.iota(size)
    distances = b.op(ops.Abs, b.sub(b.unsqueeze(positions, 1), b.unsqueeze(places, 1)))
    if reduction == "none":  # the last update of a place wins
        numbers = b.sub(b.add(b.iota(count), size), b.mul(distances, _FAR))
        sources = b.op(ops.Max, b.reduce(ops.ReduceMax, numbers, [2], keepdims=False), places)
        both = b.concat([x, updates], 1)
        y = pick_along(w, both, sources, 1) if rows == 1 else pick_elements(w, both, b.unsqueeze(sources, 2), 1)
    elif reduction == "add":
        y = b.add(x, b.op(ops.MatMul, b.op(ops.Relu, b.sub(1, distances)), updates))
    else:
        op, neutral = _REDUCTIONS[reduction]
        found = b.where(b.apply(ops.Greater, b.unsqueeze(distances, 3), 0), neutral, b.unsqueeze(updates, 1))
        y = b.apply(COMBINING_OPS[reduction], x, b.reduce(op, found, [2], keepdims=False))
    w.write_pending([y])
    w.keep_fp32(w.pending_layers[first:], _PLACES)
    return y
