"""Picking and placing elements by index."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.openvino import quirks
from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.ops.shapes import index_type
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import with_axis
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value, static
from mconv.ir.idioms import reverse_sequences
from mconv.ir.ops.indexing import ScatterReduction, from_the_start, gather_or_zero, one_hot
from mconv.ir.ops.movement import python_slice
from mconv.passes.assignments import assign, span_of

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter

_REDUCTIONS: dict[str, ScatterReduction] = {
    "none": "none",
    "copy": "none",
    "sum": "add",
    "prod": "mul",
    "min": "min",
    "max": "max",
}

_MAX_PADDED = 1024


def as_indices(b: Builder, indices: Value) -> Value:
    return indices if indices.dtype == "int32" else b.cast(indices, "int64")


@reads("Gather")
def read_gather(b: Builder, layer: Layer, x: Value, indices: Value, axis: Value) -> Value:
    axis_index = b.axis(x, axis.integers("its axis")[0])
    batch_dims = layer.integer("batch_dims", 0)
    indices = as_indices(b, indices)
    if batch_dims < 0:
        batch_dims += indices.rank
    size = x.shape[axis_index]
    if batch_dims:
        picked = b.op(
            ops.GatherND,
            b.move_axis(x, axis_index, batch_dims),
            b.cast(b.unsqueeze(indices, -1), "int64"),
            batch_dims=batch_dims,
        )
        new, between = range(batch_dims, indices.rank), range(indices.rank, indices.rank + axis_index - batch_dims)
        return b.transpose(picked, [*range(batch_dims), *between, *new, *range(between.stop, picked.rank)])
    if indices.const is None:
        return b.op(ops.Gather, x, indices, axis=axis_index, zero_outside=layer.opset >= 8)
    low, high = int(indices.array().min(initial=0)), int(indices.array().max(initial=-1))
    needed = max(-low, high + 1)
    if dims.at_most(needed, dims.maximum(size, 1)) or (layer.opset < 8 and not isinstance(size, int)):
        return b.gather(x, indices, axis_index)
    if isinstance(size, int) or (low < 0 <= high) or needed > _MAX_PADDED:
        return gather_or_zero(b, x, indices, axis_index)
    # The axis may be too short. Its end that the indices count from, with zeros beyond it, has a fixed length.
    part = python_slice(b, x, axis_index, None if high >= 0 else -needed, needed if high >= 0 else None, 1)
    pads = dims.with_axis(((0, 0),) * x.rank, axis_index, (0, needed) if high >= 0 else (needed, 0))
    padded = b.pad(part, pads)
    start = 0 if high >= 0 else padded.shape[axis_index] - needed
    return b.gather(b.slice(padded, axis_index, start, start + needed), indices, axis_index)


@reads("GatherElements")
def read_gather_elements(b: Builder, layer: Layer, x: Value, indices: Value) -> Value:
    return b.op(ops.GatherElements, x, as_indices(b, indices), axis=b.axis(x, layer.integer("axis")))


@reads("GatherND")
def read_gather_nd(b: Builder, layer: Layer, x: Value, indices: Value) -> Value:
    batch_dims = layer.integer("batch_dims", 0)
    y = b.op(ops.GatherND, x, b.cast(indices, "int64"), batch_dims=batch_dims)
    if layer.opset < 8 and batch_dims:  # the batch axes come out as one
        return b.reshape(y, (dims.product(y.shape[:batch_dims]), *y.shape[batch_dims:]))
    return y


@reads("ScatterUpdate")
def read_scatter_update(b: Builder, layer: Layer, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    axis_index = b.axis(x, axis.integers("its axis")[0])
    updates = b.reshape(updates, with_axis(x.shape, axis_index, dims.product(indices.shape)))
    if span := span_of(indices, x.shape[axis_index]):
        return assign(b, x, {axis_index: span}, updates)
    x, rows = b.move_axis(x, axis_index, 0), b.move_axis(updates, axis_index, 0)
    y = b.op(ops.ScatterND, x, b.reshape(b.cast(indices, "int64"), (-1, 1)), rows)
    return b.move_axis(y, 0, axis_index)


@reads("ScatterNDUpdate")
def read_scatter_nd(b: Builder, layer: Layer, x: Value, indices: Value, updates: Value) -> Value:
    reduction = layer.choice("reduction", [*_REDUCTIONS, "sub"], "none")
    updates = b.op(ops.Neg, updates) if reduction == "sub" else updates
    return b.op(ops.ScatterND, x, b.cast(indices, "int64"), updates, reduction=_REDUCTIONS.get(reduction, "add"))


@reads("ScatterElementsUpdate", limits="reduction=mean only for floats")
def read_scatter_elements(b: Builder, layer: Layer, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    axis_index = b.axis(x, axis.integers("its axis")[0])
    known = [*_REDUCTIONS, "mean"] if is_float(x.dtype) else list(_REDUCTIONS)
    reduction = layer.choice("reduction", known, "none")

    def scatter(into: Value, values: Value, mode: ScatterReduction) -> Value:
        return b.op(ops.ScatterElements, into, as_indices(b, indices), values, axis=axis_index, reduction=mode)

    def reduced(into: Value, values: Value) -> Value:
        mode = _REDUCTIONS.get(reduction, "add")
        if mode != "none" and not layer.flag("use_init_val", True):  # a neutral number replaces what was there
            neutral = values
            if mode in ("add", "mul"):
                neutral = b.full(values.shape, 1 if mode == "mul" else 0, x.dtype)
            into = scatter(into, neutral, "none")
        return scatter(into, values, mode)

    y = reduced(x, updates)
    if reduction == "mean":
        return b.div(y, reduced(b.full(x.shape, 1), b.full(updates.shape, 1)))
    return y


@reads("NonZero", is_sized_by_data=True)
def read_non_zero(b: Builder, layer: Layer, x: Value) -> Value:
    return b.cast(b.op(ops.NonZero, b.cast(b.reshape(x, x.shape or (1,)), "bool")), index_type(layer))


@reads("OneHot")
def read_one_hot(b: Builder, layer: Layer, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    (count,), indices = b.as_sizes(depth, low=0), as_indices(b, indices)
    if layer.choice("negative_indices_mode", ("ignore_negative", "normalize"), "ignore_negative") == "normalize":
        indices = from_the_start(b, indices, count)
    return b.move_axis(b.where(one_hot(b, indices, count), on, off), -1, layer.integer("axis"))


@reads("ReverseSequence")
def read_reverse_sequence(b: Builder, layer: Layer, x: Value, lengths: Value) -> Value:
    return reverse_sequences(b, x, lengths, layer.integer("batch_axis", 0), layer.integer("seq_axis", 1))


def count_below(b: Builder, bounds: Value, values: Value, or_equal: bool) -> Value:
    passed = b.op(
        ops.LessOrEqual if or_equal else ops.Less,
        b.unsqueeze(bounds, -2) if bounds.rank > 1 else bounds,
        b.unsqueeze(values, -1),
    )
    return b.reduce(ops.ReduceSum, b.cast(passed, "int64"), [-1], keepdims=False)


@reads("Bucketize")
def read_bucketize(b: Builder, layer: Layer, x: Value, bounds: Value) -> Value:
    x, bounds = (b.cast(value, "float32") if x.dtype != bounds.dtype else value for value in (x, bounds))
    return b.cast(count_below(b, bounds, x, not layer.flag("with_right_bound", True)), index_type(layer))


@reads("SearchSorted")
def read_search_sorted(b: Builder, layer: Layer, bounds: Value, x: Value) -> Value:
    return b.cast(count_below(b, bounds, x, layer.flag("right_mode", False)), index_type(layer))


# Writing

_WRITTEN_REDUCTIONS = {"none": "none", "add": "sum", "mul": "prod", "min": "min", "max": "max"}


@writes(ops.Gather)
def write_gather(w: OpenVinoWriter, node: ops.Gather) -> Rewritten:
    size, indices = node.x.shape[node.axis], node.indices
    is_order = indices.const is not None and indices.shape == (size,) and node.x.rank > 2
    if is_order and w.profile.has(quirks.CHANNEL_ORDER_IS_INVERTED):
        order = indices.array() % indices.array().size
        if (order[order] != range(len(order))).any():  # a reversal, as from RGB to BGR, is its own inverse
            return w.b.reshape(w.b.rebuild(node, node.x, w.b.unsqueeze(indices, 0)), node.y.shape)
    return w.finish(node, "Gather", *node.inputs, w.numbers(node.axis), batch_dims=0)


@writes(ops.GatherElements)
def write_gather_elements(w: OpenVinoWriter, node: ops.GatherElements) -> Rewritten:
    x, indices = node.cropped(w.b), node.indices  # OpenVINO wants the other axes to agree
    cut = x.produced_by(ops.Slice)
    if (
        cut
        and cut.step == 1
        and not dims.at_most(1, cut.start)
        and w.profile.has(quirks.SLICE_BEFORE_GATHER_IS_DROPPED)
    ):
        x = w.b.gather(cut.x, w.b.add(w.b.iota(x.shape[cut.axis], "int64"), cut.start), cut.axis)
    return w.finish(node, "GatherElements", x, from_the_start(w.b, indices, x.shape[node.axis]), axis=node.axis)


@writes(ops.GatherND)
def write_gather_nd(w: OpenVinoWriter, node: ops.GatherND) -> Rewritten:
    depth = static(node.indices.shape[-1], "the length of an index")
    sizes = w.b.sizes(node.x.shape[node.batch_dims : node.batch_dims + depth])
    indices = w.b.where(w.b.apply(ops.Less, node.indices, 0), w.b.add(node.indices, sizes), node.indices)
    return w.finish(node, "GatherND", node.x, indices, batch_dims=node.batch_dims)


@writes(ops.ScatterND)
def write_scatter_nd(w: OpenVinoWriter, node: ops.ScatterND) -> Rewritten:
    return w.finish(node, "ScatterNDUpdate", *node.inputs, reduction=_WRITTEN_REDUCTIONS[node.reduction])


@writes(ops.ScatterElements)
def write_scatter_elements(w: OpenVinoWriter, node: ops.ScatterElements) -> Rewritten:
    return w.finish(
        node,
        "ScatterElementsUpdate",
        *node.inputs,
        w.numbers(node.axis),
        reduction=_WRITTEN_REDUCTIONS[node.reduction],
        use_init_val=True,
    )


@writes(ops.NonZero)
def write_non_zero(w: OpenVinoWriter, node: ops.NonZero) -> Rewritten:
    return w.finish(node, "NonZero", node.x, output_type="i64")
