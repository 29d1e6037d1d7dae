"""Ops that read or change shapes, or move and pick elements."""

from __future__ import annotations

from mconv.converters.tflite.importer import Importer
from mconv.converters.tflite.model import Layer
from mconv.converters.tflite.ops import reads
from mconv.errors import Unsupported
from mconv.ir import dims, idioms, ops
from mconv.ir.dims import Dim
from mconv.ir.graph import Value
from mconv.ir.ops.indexing import one_hot


def _pairs(b: Importer, amounts: Value) -> list[tuple[Dim, Dim]]:
    flat = b.as_sizes(amounts, low=0)
    return list(zip(flat[::2], flat[1::2]))


@reads("SHAPE")
def read_shape(b: Importer, layer: Layer, x: Value) -> Value:
    return b.sizes(x.shape)


@reads("RANK")
def read_rank(b: Importer, layer: Layer, x: Value) -> Value:
    return b.const(x.rank, "int32")


@reads("RESHAPE")
def read_reshape(b: Importer, layer: Layer, x: Value, shape: Value | None = None) -> Value:
    if shape is None or shape.rank != 1:
        stated = layer.get("newShape", layer.result.stated.shape)
        shape = b.const([] if stated == [0] else stated, "int64")  # old files write a scalar so
    return idioms.reshape_to(b, x, shape, zero_copies=False)


@reads("SQUEEZE")
def read_squeeze(b: Importer, layer: Layer, x: Value) -> Value:
    return idioms.squeeze_ones(b, x, layer.get("squeezeDims", []), may_skip=False)


@reads("EXPAND_DIMS")
def read_expand_dims(b: Importer, layer: Layer, x: Value, axis: Value) -> Value:
    return b.unsqueeze(x, *axis.integers("its axis"))


@reads("TRANSPOSE")
def read_transpose(b: Importer, layer: Layer, x: Value, perm: Value) -> Value:
    return b.transpose(x, perm.integers("its order of axes"))


@reads("CONCATENATION", "PACK")
def read_join(b: Importer, layer: Layer, x: Value, *others: Value) -> Value:
    return (b.stack if layer.kind == "PACK" else b.concat)([x, *others], layer.get("axis"))


@reads("UNPACK")
def read_unpack(b: Importer, layer: Layer, x: Value) -> list[Value]:
    axis = layer.get("axis")
    return [b.squeeze(part, axis) for part in b.split(x, [1] * len(layer.outputs), axis)]


@reads("SPLIT")
def read_split(b: Importer, layer: Layer, axis: Value, x: Value) -> list[Value]:
    return b.split(x, len(layer.outputs), axis.integers("its axis")[0])


@reads("SPLIT_V")
def read_uneven_split(b: Importer, layer: Layer, x: Value, lengths: Value, axes: Value) -> list[Value]:
    sizes, axis = b.as_sizes(lengths, low=0), axes.integers("its axis")[0]
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    return b.split(x, [rest if size == -1 else size for size in sizes], axis)


@reads("SLICE")
def read_slice(b: Importer, layer: Layer, x: Value, starts: Value, lengths: Value) -> Value:
    for axis, (start, length) in enumerate(zip(b.as_sizes(starts, low=0), b.as_sizes(lengths, low=-1), strict=True)):
        x = b.slice(x, axis, start, start + length + dims.is_less(length, 0) * (x.shape[axis] - start - length))
    return x


@reads("STRIDED_SLICE")
def read_strided_slice(b: Importer, layer: Layer, x: Value, begins: Value, ends: Value, strides: Value) -> Value:
    starts, stops = b.as_sizes(begins), b.as_sizes(ends)
    if layer.get("offset"):
        stops = [start + length for start, length in zip(starts, stops)]
    names = ("beginMask", "endMask", "newAxisMask", "shrinkAxisMask", "ellipsisMask")
    masks = [[layer.get(name) >> at & 1 for at in range(len(starts))] for name in names]
    return idioms.strided_slice(b, x, starts, stops, strides.integers("its strides"), masks)


@reads("PAD", "PADV2")
def read_pad(b: Importer, layer: Layer, x: Value, amounts: Value, value: Value | None = None) -> Value:
    return b.pad(x, _pairs(b, amounts), value=value.array("the value that it pads with").item() if value else 0)


@reads("MIRROR_PAD")
def read_mirror_pad(b: Importer, layer: Layer, x: Value, amounts: Value) -> Value:
    return b.pad(x, _pairs(b, amounts), "symmetric" if layer.get("mode") else "reflect")


@reads("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def read_batch_move(b: Importer, layer: Layer, x: Value, block_shape: Value, amounts: Value) -> Value:
    move = idioms.space_to_batch if layer.kind == "SPACE_TO_BATCH_ND" else idioms.batch_to_space
    return move(b, x, [*block_shape.integers("its block shape"), 1], [(0, 0), *_pairs(b, amounts), (0, 0)])


@reads("REVERSE_V2")
def read_reverse(b: Importer, layer: Layer, x: Value, axes: Value) -> Value:
    for axis in axes.integers("its axes"):
        x = b.flip(x, axis)
    return x


@reads("REVERSE_SEQUENCE")
def read_reverse_sequence(b: Importer, layer: Layer, x: Value, lengths: Value) -> Value:
    return idioms.reverse_sequences(b, x, lengths, layer.get("batchDim"), layer.get("seqDim"))


@reads("TILE")
def read_tile(b: Importer, layer: Layer, x: Value, repeats: Value) -> Value:
    return b.tile(x, b.as_sizes(repeats, low=0))


@reads("BROADCAST_TO")
def read_broadcast(b: Importer, layer: Layer, x: Value, shape: Value) -> Value:
    return b.expand(x, b.as_sizes(shape, low=0))


@reads("BROADCAST_ARGS")
def read_broadcast_shape(b: Importer, layer: Layer, first: Value, second: Value) -> Value:
    return b.sizes(b.broadcast_shape(*(tuple(b.as_sizes(shape, low=0)) for shape in (first, second))))


@reads("FILL")
def read_fill(b: Importer, layer: Layer, shape: Value, value: Value) -> Value:
    return b.expand(b.reshape(value, ()), b.as_sizes(shape, low=0))


@reads("ZEROS_LIKE")
def read_zeros_like(b: Importer, layer: Layer, x: Value) -> Value:
    return b.full(x.shape, 0, x.dtype)


@reads("RANGE")
def read_range(b: Importer, layer: Layer, start: Value, stop: Value, step: Value) -> Value:
    return idioms.arange(b, start, stop, step, start.dtype)


@reads("GATHER")
def read_gather(b: Importer, layer: Layer, x: Value, indices: Value) -> Value:
    axis, shared = b.axis(x, layer.get("axis")), layer.get("batchDims")
    shared += indices.rank * (shared < 0)
    if not shared:
        return b.gather(x, indices, axis)
    if shared != axis:
        raise Unsupported("mconv handles its batch axes only directly before the axis that it picks from")
    return b.op(ops.GatherND, x, b.unsqueeze(b.cast(indices, "int64"), -1), batch_dims=shared)


@reads("EMBEDDING_LOOKUP")
def read_embedding(b: Importer, layer: Layer, indices: Value, table: Value) -> Value:
    return b.gather(table, indices, 0)


@reads("GATHER_ND")
def read_gather_nd(b: Importer, layer: Layer, x: Value, indices: Value) -> Value:
    return b.op(ops.GatherND, x, b.cast(indices, "int64"))


@reads("SCATTER_ND")
def read_scatter_nd(b: Importer, layer: Layer, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = b.full(b.as_sizes(shape, low=0), 0, updates.dtype)
    return b.op(ops.ScatterND, zeros, b.cast(indices, "int64"), updates, reduction="add")


@reads("ONE_HOT")
def read_one_hot(b: Importer, layer: Layer, indices: Value, depth: Value, hot: Value, cold: Value) -> Value:
    is_hot = one_hot(b, indices, b.as_sizes(depth, low=0)[0])
    return b.move_axis(b.where(is_hot, b.reshape(hot, ()), b.reshape(cold, ())), -1, layer.get("axis"))


@reads("WHERE")
def read_where(b: Importer, layer: Layer, x: Value) -> Value:
    return b.transpose(b.op(ops.NonZero, b.cast(x, "bool")), (1, 0))
