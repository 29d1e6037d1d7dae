"""Ops that read, make or change shapes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.openvino import elements, quirks
from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Value
from mconv.ir.idioms import arange, reshape_to, squeeze_ones

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter


def index_type(layer: Layer, key: str = "output_type", default: str = "i64") -> str:
    return computed_as(elements.element_type(layer, key, default))


@reads("ShapeOf")
def read_shape_of(b: Builder, layer: Layer, x: Value) -> Value:
    return b.cast(b.sizes(x.shape), index_type(layer))


@reads("Reshape")
def read_reshape(b: Builder, layer: Layer, x: Value, target: Value) -> Value:
    return reshape_to(b, x, target, layer.flag("special_zero"))


@reads("Squeeze")
def read_squeeze(b: Builder, layer: Layer, x: Value, axes: Value | None = None) -> Value:
    return squeeze_ones(b, x, axes.integers("its axes") if axes else [], layer.flag("allow_axis_skip", False))


@reads("Unsqueeze")
def read_unsqueeze(b: Builder, layer: Layer, x: Value, axes: Value) -> Value:
    return b.unsqueeze(x, *set(axes.integers("its axes")))


@reads("Transpose")
def read_transpose(b: Builder, layer: Layer, x: Value, order: Value) -> Value:
    return b.transpose(x, order.integers("its order") or reversed(range(x.rank)))


@reads("Broadcast", limits="not mode=pdpd")
def read_broadcast(b: Builder, layer: Layer, x: Value, target: Value, mapping: Value | None = None) -> Value:
    mode = layer.choice("mode", ("numpy", "bidirectional", "explicit", "none"), "numpy")
    shape = b.as_sizes(target, low=0)
    if mapping and mode in ("explicit", "none"):
        own = dict(zip(mapping.integers("its axes"), x.shape))
        x = b.reshape(x, [own.get(axis, 1) for axis in range(len(shape))])
    return b.expand(x, shape)


@reads("Tile")
def read_tile(b: Builder, layer: Layer, x: Value, repeats: Value) -> Value:
    counts = b.as_sizes(repeats, low=0)
    x = b.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    return b.tile(x, [1] * (x.rank - len(counts)) + counts)


@reads("Range")
def read_range(b: Builder, layer: Layer, start: Value, stop: Value, step: Value) -> Value:
    dtype = index_type(layer) if layer.opset >= 4 else start.dtype
    return arange(b, start, stop, step, dtype)


@reads("Eye")
def read_eye(b: Builder, layer: Layer, rows: Value, columns: Value, shift: Value, batch: Value | None = None) -> Value:
    (height,), (width,) = b.as_sizes(rows, low=0), b.as_sizes(columns, low=0)
    wanted = b.add(b.unsqueeze(b.iota(height), 1), b.reshape(b.cast(shift, "float32"), ()))
    matrix = b.cast(b.op(ops.Equal, wanted, b.iota(width)), index_type(layer))
    batch_shape = b.as_sizes(batch, low=0) if batch else []
    return b.expand(matrix, [*batch_shape, height, width])


# Writing


@writes(ops.Iota)
def write_iota(w: OpenVinoWriter, node: ops.Iota) -> Rewritten:
    return w.finish(node, "Range", w.scalar(0), w.scalar(node.count), w.scalar(1), output_type="i64")


@writes(ops.Reshape)
def write_reshape(w: OpenVinoWriter, node: ops.Reshape) -> Rewritten:
    is_shuffled = node.y.rank == 4 and (turn := node.x.produced_by(ops.Transpose)) and turn.x.produced_by(ops.Reshape)
    merges_dynamic_batch = is_shuffled and not isinstance(node.shape[0], int) and node.shape[0] != node.x.shape[0]
    if (
        merges_dynamic_batch
        and node.x.rank == 5
        and node.x.dtype != "bool"
        and w.profile.has(quirks.SHUFFLED_BATCH_FAILS)
    ):
        return w.b.rebuild(node, w.b.op(ops.Max, node.x, node.x))  # which keeps the three from being fused
    x, pattern = w.get(node.x), w.reshape_pattern(node)
    if pattern is None:
        return w.finish(node, "Reshape", x, w.sizes(node.shape), special_zero=False)
    return w.finish(node, "Reshape", x, w.sizes(pattern), special_zero=True)


@writes(ops.Transpose)
def write_transpose(w: OpenVinoWriter, node: ops.Transpose) -> Rewritten:
    return w.finish(node, "Transpose", node.x, w.numbers(node.perm))


@writes(ops.Expand)
def write_expand(w: OpenVinoWriter, node: ops.Expand) -> Rewritten:
    x, shape = node.x, node.shape
    is_pixel = x.rank == len(shape) in (4, 5) and not x.const and x.shape[1] != 1 and dims.product(x.shape[2:]) == 1
    if is_pixel and not dims.is_static(shape) and w.profile.has(quirks.BROADCAST_MIXES_LAYOUTS):
        rows = w.b.reshape(x, (*x.shape[:2], 1))  # three axes have only one layout
        return w.b.reshape(w.b.expand(rows, (*shape[:2], dims.product(shape[2:]))), shape)
    (y,) = w.finish(node, "Broadcast", w.get(node.x), w.sizes(node.shape), mode="numpy")
    for axis, (old, new) in enumerate(zip(node.x.shape, node.shape)):
        if old == 1 and w.may_be_cut_to_zero(new) and w.profile.has(quirks.EMPTY_BROADCAST_IS_DROPPED):
            bounds = w.numbers([0]), w.sizes([new]), w.numbers([1]), w.numbers([axis])
            return w.finish(node, "Slice", y, *bounds)  # it cuts nothing, but keeps the Broadcast from being fused
    return y


@writes(ops.Tile)
def write_tile(w: OpenVinoWriter, node: ops.Tile) -> Rewritten:
    if not dims.is_static(node.y.shape) and w.profile.has(quirks.DYNAMIC_TILE_IS_WRONG):
        return w.expand(node)
    return w.finish(node, "Tile", node.x, w.sizes(node.repeats))
