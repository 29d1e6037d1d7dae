"""Picking and placing elements by index."""

from __future__ import annotations

from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops.shapes import index_type
from mconv.converters.openvino.writer import OpenVinoWriter, writes
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.ir.idioms import reverse_sequences
from mconv.ir.node import Node
from mconv.ir.ops.indexing import ScatterReduction, from_the_start, gather_or_zero, one_hot

_REDUCTIONS: dict[str, ScatterReduction] = {
    "none": "none",
    "copy": "none",
    "sum": "add",
    "prod": "mul",
    "min": "min",
    "max": "max",
}
_DATA_PLACES = "ncnn cannot write to places that depend on the data"


def _as_indices(b: Builder, indices: Value) -> Value:
    return indices if indices.dtype == "int32" else b.cast(indices, "int64")


@reads("Gather")
def read_gather(b: Builder, layer: Layer, x: Value, indices: Value, axis: Value) -> Value:
    at, batch_dims, indices = (
        b.axis(x, axis.integers("its axis")[0]),
        layer.integer("batch_dims", 0),
        _as_indices(b, indices),
    )
    batch_dims += indices.rank * (batch_dims < 0)
    size = x.shape[at]
    if batch_dims:
        picked = b.op(
            ops.GatherND,
            b.move_axis(x, at, batch_dims),
            b.cast(b.unsqueeze(indices, -1), "int64"),
            batch_dims=batch_dims,
        )
        new, between = range(batch_dims, indices.rank), range(indices.rank, indices.rank + at - batch_dims)
        return b.transpose(picked, [*range(batch_dims), *between, *new, *range(between.stop, picked.rank)])
    if indices.const is None:
        return b.op(ops.Gather, x, indices, axis=at, zero_outside=layer.opset >= 8)
    is_outside = isinstance(size, int) and ((indices.array() < -size) | (indices.array() >= size)).any()
    return gather_or_zero(b, x, indices, at) if is_outside else b.gather(x, indices, at)


@reads("GatherElements")
def read_gather_elements(b: Builder, layer: Layer, x: Value, indices: Value) -> Value:
    return b.op(ops.GatherElements, x, _as_indices(b, indices), axis=b.axis(x, layer.integer("axis")))


@reads("GatherND")
def read_gather_nd(b: Builder, layer: Layer, x: Value, indices: Value) -> Value:
    batch_dims = layer.integer("batch_dims", 0)
    y = b.op(ops.GatherND, x, b.cast(indices, "int64"), batch_dims=batch_dims)
    # Before opset 8, the batch axes come out as one.
    return (
        b.reshape(y, (dims.product(y.shape[:batch_dims]), *y.shape[batch_dims:]))
        if layer.opset < 8 and batch_dims
        else y
    )


@reads("ScatterUpdate", limits="ncnn: constant indices")
def read_scatter_update(b: Builder, layer: Layer, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    at = b.axis(x, axis.integers("its axis")[0])
    rows = b.move_axis(b.reshape(updates, (*x.shape[:at], -1, *x.shape[at + 1 :])), at, 0)
    return b.move_axis(
        b.op(
            ops.ScatterND, b.move_axis(x, at, 0), b.reshape(b.cast(indices, "int64"), (-1, 1)), rows, reduction="none"
        ),
        0,
        at,
    )


@reads("ScatterNDUpdate", limits="ncnn: constant indices and no reduction")
def read_scatter_nd(b: Builder, layer: Layer, x: Value, indices: Value, updates: Value) -> Value:
    reduction = layer.choice("reduction", [*_REDUCTIONS, "sub"], "none")
    updates = b.op(ops.Neg, updates) if reduction == "sub" else updates
    return b.op(ops.ScatterND, x, b.cast(indices, "int64"), updates, reduction=_REDUCTIONS.get(reduction, "add"))


@reads("ScatterElementsUpdate", not_in_ncnn=_DATA_PLACES, limits="reduction=mean only for floats")
def read_scatter_elements(b: Builder, layer: Layer, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    at, reduction = (
        b.axis(x, axis.integers("its axis")[0]),
        layer.choice("reduction", [*_REDUCTIONS, "mean"][: None if is_float(x.dtype) else -1], "none"),
    )

    def scatter(into: Value, values: Value, how: ScatterReduction) -> Value:
        return b.op(ops.ScatterElements, into, _as_indices(b, indices), values, axis=at, reduction=how)

    def reduced(into: Value, values: Value) -> Value:
        how = _REDUCTIONS.get(reduction, "add")
        if how != "none" and not layer.flag("use_init_val", True):  # a neutral number replaces what was there
            into = scatter(
                into, b.full(values.shape, int(how == "mul"), x.dtype) if how in ("add", "mul") else values, "none"
            )
        return scatter(into, values, how)

    return (
        b.div(reduced(x, updates), reduced(b.full(x.shape, 1), b.full(updates.shape, 1)))
        if reduction == "mean"
        else reduced(x, updates)
    )


@reads("NonZero", not_in_ncnn="its output size depends on the data")
def read_non_zero(b: Builder, layer: Layer, x: Value) -> Value:
    return b.cast(b.op(ops.NonZero, b.cast(b.reshape(x, x.shape or (1,)), "bool")), index_type(layer))


@reads("OneHot")
def read_one_hot(b: Builder, layer: Layer, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    (count,), indices = b.as_sizes(depth, low=0), _as_indices(b, indices)
    if layer.choice("negative_indices_mode", ("ignore_negative", "normalize"), "ignore_negative") == "normalize":
        indices = from_the_start(b, indices, count)
    return b.move_axis(b.where(one_hot(b, indices, count), on, off), -1, layer.integer("axis"))


@reads("ReverseSequence")
def read_reverse_sequence(b: Builder, layer: Layer, x: Value, lengths: Value) -> Value:
    return reverse_sequences(b, x, lengths, layer.integer("batch_axis", 0), layer.integer("seq_axis", 1))


def _count_below(b: Builder, bounds: Value, values: Value, or_equal: bool) -> Value:
    passed = b.op(
        ops.LessOrEqual if or_equal else ops.Less,
        b.unsqueeze(bounds, -2) if bounds.rank > 1 else bounds,
        b.unsqueeze(values, -1),
    )
    return b.reduce(ops.ReduceSum, b.cast(passed, "int64"), [-1], keepdims=False)


@reads("Bucketize")
def read_bucketize(b: Builder, layer: Layer, x: Value, bounds: Value) -> Value:
    x, bounds = (b.cast(value, "float32") if x.dtype != bounds.dtype else value for value in (x, bounds))
    return b.cast(_count_below(b, bounds, x, not layer.flag("with_right_bound", True)), index_type(layer))


@reads("SearchSorted")
def read_search_sorted(b: Builder, layer: Layer, bounds: Value, x: Value) -> Value:
    return b.cast(_count_below(b, bounds, x, layer.flag("right_mode", False)), index_type(layer))


def _weighted_rows(b: Builder, table: Value, indices: Value, weights: Value | None) -> Value:
    rows = b.gather(table, _as_indices(b, indices), 0)
    return b.mul(rows, b.reshape(weights, weights.shape + (1,) * (table.rank - 1))) if weights else rows


@reads("EmbeddingBagPacked", "EmbeddingBagPackedSum")
def read_packed_bags(b: Builder, layer: Layer, table: Value, indices: Value, weights: Value | None = None) -> Value:
    kind = ops.ReduceSum if layer.choice("reduction", ("sum", "mean"), "sum") == "sum" else ops.ReduceMean
    return b.reduce(kind, _weighted_rows(b, table, indices, weights), [1], keepdims=False)


def _sum_bags(b: Builder, layer: Layer, table: Value, rows: Value, membership: Value, default: Value | None) -> Value:
    """`membership` is (bags, rows). An empty bag gets the default row, or zeros."""
    if not is_float(table.dtype):
        raise Unsupported(f"its table is {table.dtype}")
    membership = b.cast(membership, "float32")
    counts = b.reduce(ops.ReduceSum, membership, [1])
    if layer.choice("reduction", ("sum", "mean"), "sum") == "mean":
        membership = b.div(membership, b.apply(ops.Max, counts, 1))
    bags = b.op(ops.MatMul, membership, b.reshape(rows, (rows.shape[0], -1)))
    if default and (row := default.integers("its default index")[0]) >= 0:
        bags = b.where(b.apply(ops.Equal, counts, 0), b.reshape(b.take(table, 0, row), (-1,)), bags)
    return b.reshape(bags, (bags.shape[0], *table.shape[1:]))


@reads("EmbeddingBagOffsets", "EmbeddingBagOffsetsSum")
def read_offset_bags(
    b: Builder,
    layer: Layer,
    table: Value,
    indices: Value,
    offsets: Value,
    default: Value | None = None,
    weights: Value | None = None,
) -> Value:
    begun = _count_below(b, b.cast(offsets, "int64"), b.iota(indices.shape[0], "int64"), or_equal=True)
    membership = b.transpose(one_hot(b, b.sub(begun, 1), offsets.shape[0]), (1, 0))
    return _sum_bags(b, layer, table, _weighted_rows(b, table, indices, weights), membership, default)


@reads("EmbeddingSegmentsSum")
def read_segment_bags(
    b: Builder,
    layer: Layer,
    table: Value,
    indices: Value,
    segments: Value,
    count: Value,
    default: Value | None = None,
    weights: Value | None = None,
) -> Value:
    membership = b.transpose(one_hot(b, segments, b.as_sizes(count, low=0)[0]), (1, 0))
    return _sum_bags(b, layer, table, _weighted_rows(b, table, indices, weights), membership, default)


# Writing

_WRITTEN_REDUCTIONS = {"none": "none", "add": "sum", "mul": "prod", "min": "min", "max": "max"}


@writes(ops.Gather)
def write_gather(w: OpenVinoWriter, node: ops.Gather) -> Rewritten:
    return w.finish(node, "Gather", *node.inputs, w.numbers(node.axis), batch_dims=0)


@writes(ops.GatherElements)
def write_gather_elements(w: OpenVinoWriter, node: ops.GatherElements) -> Rewritten:
    x, indices = node.inputs
    for axis, size in enumerate(indices.shape):  # OpenVINO wants the other axes to agree
        x = x if axis == node.axis else w.b.slice(x, axis, 0, size)
    return w.finish(node, "GatherElements", x, from_the_start(w.b, indices, x.shape[node.axis]), axis=node.axis)


def _whole_indices(w: OpenVinoWriter, node: Node, first: int) -> Value:
    x, indices = node.inputs[:2]
    sizes = w.b.sizes(x.shape[first : first + indices.shape[-1]])
    return w.b.where(w.b.apply(ops.Less, indices, 0), w.b.add(indices, sizes), indices)


@writes(ops.GatherND)
def write_gather_nd(w: OpenVinoWriter, node: ops.GatherND) -> Rewritten:
    return w.finish(node, "GatherND", node.x, _whole_indices(w, node, node.batch_dims), batch_dims=node.batch_dims)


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
