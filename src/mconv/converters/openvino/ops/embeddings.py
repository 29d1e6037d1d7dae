"""Bags of embeddings: sums and means of rows of a table."""

from __future__ import annotations

from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops.indexing import as_indices, count_below
from mconv.converters.openvino.xml import Layer
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.ir.ops.indexing import one_hot


def _weighted_rows(b: Builder, table: Value, indices: Value, weights: Value | None) -> Value:
    rows = b.gather(table, as_indices(b, indices), 0)
    return b.mul(rows, b.reshape(weights, weights.shape + (1,) * (table.rank - 1))) if weights else rows


@reads("EmbeddingBagPacked", "EmbeddingBagPackedSum")
def read_packed_bags(b: Builder, layer: Layer, table: Value, indices: Value, weights: Value | None = None) -> Value:
    kind = ops.ReduceSum if layer.choice("reduction", ("sum", "mean"), "sum") == "sum" else ops.ReduceMean
    return b.reduce(kind, _weighted_rows(b, table, indices, weights), [1], keepdims=False)


def _sum_bags(b: Builder, layer: Layer, table: Value, rows: Value, membership: Value, default: Value | None) -> Value:
    """The sum or mean of each bag, where `membership` is (bags, rows). An empty bag gets the default row, or zeros."""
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
    bags_started = count_below(b, b.cast(offsets, "int64"), b.iota(indices.shape[0], "int64"), or_equal=True)
    membership = b.transpose(one_hot(b, b.sub(bags_started, 1), offsets.shape[0]), (1, 0))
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
