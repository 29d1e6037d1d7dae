"""Picking and placing elements by index."""

from __future__ import annotations

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.ir import idioms, ops
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.ir.ops.indexing import ScatterReduction, compress, from_the_start, gather_or_zero, one_hot


@writes(ops.GatherElements, ops.GatherND, ops.NonZero)
def write_indexing(w: OnnxWriter, node: ops.GatherElements | ops.GatherND | ops.NonZero) -> None:
    w.finish(node, node.op_type, *node.inputs, **node.attributes())


@writes(ops.Gather)
def write_gather(w: OnnxWriter, node: ops.Gather) -> Rewritten:
    if node.zero_outside:
        return gather_or_zero(w.b, node.x, node.indices, node.axis)
    return w.finish(node, "Gather", *node.inputs, axis=node.axis)


@writes(ops.ScatterND, ops.ScatterElements)
def write_scatter(w: OnnxWriter, node: ops.Scattering) -> None:
    w.require_opset({"none": 13, "add": 16, "mul": 16}.get(node.reduction, 18))
    w.finish(
        node, node.op_type, *node.inputs, **{key: attr for key, attr in node.attributes().items() if attr != "none"}
    )


# Reading


@reads("Trilu")
def read_trilu(b: Importer, op: SourceNode, x: Value, shift: Value | None = None) -> Value:
    rows = b.unsqueeze(b.iota(x.shape[-2]), 1)
    diagonal = b.add(rows, b.reshape(b.cast(shift, "float32"), ())) if shift else rows
    return b.where(
        b.op(ops.GreaterOrEqual if op.get("upper", 1) else ops.LessOrEqual, b.iota(x.shape[-1]), diagonal), x, 0
    )


@reads("ReverseSequence")
def read_reverse_sequence(b: Importer, op: SourceNode, x: Value, lengths: Value) -> Value:
    return idioms.reverse_sequences(b, x, lengths, op.get("batch_axis", 1), op.get("time_axis", 0))


@reads("Gather", "GatherElements")
def read_gather(b: Importer, op: SourceNode, x: Value, indices: Value) -> Value:
    return b.op(ops.OPS[op.type], x, indices, axis=b.axis(x, op.get("axis", 0)))


@reads("GatherND")
def read_gather_nd(b: Importer, op: SourceNode, x: Value, indices: Value) -> Value:
    return b.op(ops.GatherND, x, b.cast(indices, "int64"), batch_dims=op.get("batch_dims", 0))


@reads("ScatterND", "ScatterElements", "Scatter")
def read_scatter(b: Importer, op: SourceNode, x: Value, indices: Value, updates: Value) -> Value:
    def scatter(into: Value, values: Value, reduction: ScatterReduction) -> Value:
        if op.type == "ScatterND":
            return b.op(ops.ScatterND, into, b.cast(indices, "int64"), values, reduction=reduction)
        return b.op(ops.ScatterElements, into, indices, values, axis=b.axis(x, op.get("axis", 0)), reduction=reduction)

    known = ["none", "add", "mul", "min", "max"]
    reduction = op.choice("reduction", [*known, "mean"] if is_float(x.dtype) else known, "none")
    if reduction == "mean":
        return b.div(scatter(x, updates, "add"), scatter(b.full(x.shape, 1), b.full(updates.shape, 1), "add"))
    return scatter(x, updates, reduction)


@reads("TensorScatter")
def read_tensor_scatter(b: Importer, op: SourceNode, x: Value, updates: Value, starts: Value | None = None) -> Value:
    axis = b.axis(x, op.get("axis", -2))
    places = b.along(b.iota(updates.shape[axis], "int64"), axis, x.rank)
    if starts:
        places = b.add(places, b.along(starts, 0, x.rank))
    if op.choice("mode", ("linear", "circular"), "linear") == "circular":
        places = b.apply(ops.Mod, places, x.shape[axis])
    return b.op(ops.ScatterElements, x, b.expand(places, updates.shape), updates, axis=axis)


@reads("NonZero")
def read_non_zero(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.once(_non_zero, x)  # exporters repeat it for each use of a mask, and the counts must be known as equal


def _non_zero(b: Importer, x: Value) -> Value:
    return b.op(ops.NonZero, b.cast(b.reshape(x, x.shape or (1,)), "bool"))


@reads("Compress")
def read_compress(b: Importer, op: SourceNode, x: Value, keep: Value) -> Value:
    axis = op.get("axis", None)
    if axis is None:
        return compress(b, b.reshape(x, (-1,)), keep)
    return b.move_axis(compress(b, b.move_axis(x, axis, 0), keep), 0, axis)


@reads("OneHot")
def read_one_hot(b: Importer, op: SourceNode, indices: Value, depth: Value, values: Value) -> Value:
    (count,) = b.as_sizes(depth, low=0)
    is_hot = one_hot(b, from_the_start(b, b.cast(indices, "int64"), count), count)
    return b.move_axis(b.where(is_hot, b.take(values, 0, 1), b.take(values, 0, 0)), -1, op.get("axis", -1))
