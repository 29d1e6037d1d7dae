"""Reshaping, slicing and indexing."""

from __future__ import annotations

from mconv.converters.onnx import quirks
from mconv.converters.onnx.importer import Importer, SourceNode, listed, reads
from mconv.converters.onnx.loading import dtype_of
from mconv.converters.onnx.writer import OnnxWriter, writes
from mconv.converters.writer import Rewritten
from mconv.ir import dims, idioms, ops
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.ir.ops.indexing import compress, from_the_start, gather_or_zero, one_hot
from mconv.ir.ops.movement import python_slice

_END = 2**63 - 1


@writes(ops.Transpose, ops.Concat, ops.GatherElements, ops.GatherND, ops.NonZero)
def write_unchanged(w: OnnxWriter, node: Node) -> None:
    w.finish(node, node.op_type, *node.inputs, **node.attributes())


@writes(ops.Iota)
def write_iota(w: OnnxWriter, node: ops.Iota) -> None:
    w.finish(node, "Range", w.scalar(0), w.scalar(node.count), w.scalar(1))


@writes(ops.Reshape)
def write_reshape(w: OnnxWriter, node: ops.Reshape) -> Rewritten:
    x, pattern = w.get(node.x), w.reshape_pattern(node)
    if pattern is None:
        if 0 in node.shape or w.may_raise:
            w.need(14)
        return w.finish(node, "Reshape", x, w.sizes(node.shape), **{"allowzero": 1} if w.opset >= 14 else {})
    return w.finish(node, "Reshape", x, w.sizes(pattern))


@writes(ops.Split)
def write_split(w: OnnxWriter, node: ops.Split) -> None:
    w.finish(node, "Split", w.get(node.x), w.sizes(node.sizes), axis=node.axis)


@writes(ops.Slice)
def write_slice(w: OnnxWriter, node: ops.Slice) -> None:
    w.finish(
        node,
        "Slice",
        w.get(node.x),
        *(w.sizes([bound]) for bound in w.slice_bounds(node, _END)),
        w.numbers([node.axis]),
        w.numbers([node.step]),
    )


@writes(ops.Pad)
def write_pad(w: OnnxWriter, node: ops.Pad) -> Rewritten:
    if node.mode == "symmetric":
        return w.expand(node)
    if node.x.dtype in ("int16", "uint16") and w.profile.has(quirks.PAD_LACKS_TYPES):
        return w.expand(node)
    x = w.get(node.x)
    before, after = zip(*node.pads)
    value = w.b.const(node.value, node.x.dtype) if node.mode == "constant" and node.value else None
    return w.finish(node, "Pad", x, w.sizes(before + after), value, mode=node.mode)


@writes(ops.Expand)
def write_expand(w: OnnxWriter, node: ops.Expand) -> None:
    w.finish(
        node, "Expand", w.get(node.x), w.sizes([1 if new == old else new for new, old in zip(node.shape, node.x.shape)])
    )


@writes(ops.Tile)
def write_tile(w: OnnxWriter, node: ops.Tile) -> None:
    w.finish(node, "Tile", w.get(node.x), w.sizes(node.repeats))


@writes(ops.DepthToSpace, ops.SpaceToDepth)
def write_block_move(w: OnnxWriter, node: ops.BlockMove) -> Rewritten:
    if node.x.rank != 4 or (node.x.dtype != "float32" and w.profile.has(quirks.BLOCK_MOVES_LACK_TYPES)):
        return w.expand(node)
    if isinstance(node, ops.DepthToSpace):
        return w.finish(node, node.op_type, node.x, **node.attributes())
    if node.mode == "CRD":
        return w.expand(node)
    return w.finish(node, node.op_type, node.x, blocksize=node.blocksize)


@writes(ops.Gather)
def write_gather(w: OnnxWriter, node: ops.Gather) -> Rewritten:
    if node.zero_outside:
        return gather_or_zero(w.b, node.x, node.inputs[1], node.axis)
    return w.finish(node, "Gather", *node.inputs, axis=node.axis)


@writes(ops.ScatterND, ops.ScatterElements)
def write_scatter(w: OnnxWriter, node: ops.Scattering) -> None:
    w.need({"none": 13, "add": 16, "mul": 16}.get(node.reduction, 18))
    w.finish(
        node, node.op_type, *node.inputs, **{key: attr for key, attr in node.attributes().items() if attr != "none"}
    )


# Reading


@reads("Shape")
def read_shape(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.sizes(x.shape[op.get("start", 0) : op.get("end", None)])


@reads("Size")
def read_size(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.reshape(b.sizes([dims.product(x.shape)]), ())


@reads("ConstantOfShape")
def read_constant_of_shape(b: Importer, op: SourceNode, shape: Value) -> Value:
    fill = b.tensor(op.get("value")) if "value" in op.attrs else b.const(0, "float32")
    return b.expand(b.reshape(fill, ()), b.as_sizes(shape, low=0))


@reads("Range")
def read_range(b: Importer, op: SourceNode, start: Value, stop: Value, step: Value) -> Value:
    op.ignore("stash_type")
    return idioms.arange(b, start, stop, step, start.dtype)


@reads("EyeLike")
def read_eye_like(b: Importer, op: SourceNode, x: Value) -> Value:
    dtype = computed_as(dtype_of(op.get("dtype"))) if "dtype" in op.attrs else x.dtype
    return b.cast(b.op(ops.Equal, b.unsqueeze(b.add(b.iota(x.shape[0]), op.get("k", 0)), 1), b.iota(x.shape[1])), dtype)


@reads("Trilu")
def read_trilu(b: Importer, op: SourceNode, x: Value, shift: Value | None = None) -> Value:
    rows = b.unsqueeze(b.iota(x.shape[-2]), 1)
    diagonal = b.add(rows, b.reshape(b.cast(shift, "float32"), ())) if shift else rows
    return b.where(
        b.op(ops.GreaterOrEqual if op.get("upper", 1) else ops.LessOrEqual, b.iota(x.shape[-1]), diagonal), x, 0
    )


@reads("Reshape")
def read_reshape(b: Importer, op: SourceNode, x: Value, shape: Value) -> Value:
    return idioms.reshape_to(b, x, shape, zero_copies=not op.get("allowzero", 0))


@reads("Flatten")
def read_flatten(b: Importer, op: SourceNode, x: Value) -> Value:
    axis = op.get("axis", 1)
    return b.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@reads("Squeeze")
def read_squeeze(b: Importer, op: SourceNode, x: Value, axes: Value | None = None) -> Value:
    return idioms.squeeze_ones(b, x, listed(op, "axes", axes), may_skip=False)


@reads("Unsqueeze")
def read_unsqueeze(b: Importer, op: SourceNode, x: Value, axes: Value | None = None) -> Value:
    return b.unsqueeze(x, *listed(op, "axes", axes))


@reads("Transpose")
def read_transpose(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.transpose(x, op.get("perm", reversed(range(x.rank))))


@reads("Concat")
def read_concat(b: Importer, op: SourceNode, x: Value, *others: Value) -> Value:
    return b.concat([x, *others], op.get("axis"))


@reads("Split")
def read_split(b: Importer, op: SourceNode, x: Value, lengths: Value | None = None) -> list[Value]:
    axis, count = b.axis(x, op.get("axis", 0)), op.get("num_outputs", len(op.proto.output))
    part = dims.ceil_divide(x.shape[axis], count) if op.version >= 18 else x.shape[axis] // count
    stated = b.as_sizes(lengths, low=0) if lengths else op.get("split", ())
    return b.split(
        x, stated or [*[part] * (count - 1), x.shape[axis] - part * (count - 1) if op.version >= 18 else part], axis
    )


@reads("Slice")
def read_slice(
    b: Importer,
    op: SourceNode,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    bounds = [b.as_sizes(value) if value else op.get(name) for value, name in ((starts, "starts"), (ends, "ends"))]
    for axis, start, stop, step in zip(
        listed(op, "axes", axes) or range(x.rank), *bounds, listed(op, "steps", steps) or [1] * x.rank
    ):
        x = python_slice(b, x, axis, start, stop, step)
    return x


@reads("Pad")
def read_pad(
    b: Importer,
    op: SourceNode,
    x: Value,
    pads: Value | None = None,
    value: Value | None = None,
    axes: Value | None = None,
) -> Value:
    amounts, chosen = (
        b.as_sizes(pads) if pads else op.get("pads"),
        [b.axis(x, axis) for axis in listed(op, "axes", axes) or range(x.rank)],
    )
    stated = dict(zip(chosen, zip(amounts, amounts[len(chosen) :]), strict=True))
    pairs, mode = (
        [stated.get(axis, (0, 0)) for axis in range(x.rank)],
        op.choice("mode", ("constant", "edge", "reflect", "wrap"), "constant"),
    )
    if mode == "wrap":
        x = b.pad(x, [(dims.minimum(before, 0), dims.minimum(after, 0)) for before, after in pairs])
        pairs = [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pairs]
        for axis, ((before, after), size) in enumerate(zip(pairs, x.shape)):
            x = (
                x
                if before == after == 0
                else b.gather(x, b.apply(ops.Mod, b.sub(b.iota(size + before + after, "int64"), before), size), axis)
            )
        return x
    if value and value.const is None and mode == "constant":
        return b.where(b.cast(b.pad(b.full(x.shape, 1), pairs), "bool"), b.pad(x, pairs), b.reshape(value, ()))
    return idioms.pad_or_cut(b, x, pairs, mode, (value.splat_value() or 0) if value else op.get("value", 0))


@reads("Expand")
def read_expand(b: Importer, op: SourceNode, x: Value, shape: Value) -> Value:
    return b.expand(x, b.as_sizes(shape, low=0))


@reads("Tile")
def read_tile(b: Importer, op: SourceNode, x: Value, repeats: Value) -> Value:
    return b.tile(x, b.as_sizes(repeats, low=0))


@reads("DepthToSpace", "SpaceToDepth")
def read_block_move(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.op(ops.OPS[op.type], x, blocksize=op.get("blocksize"), mode=op.choice("mode", ("DCR", "CRD"), "DCR"))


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
    reduction = op.choice("reduction", ("none", "add", "mul", "min", "max"), "none")
    if op.type == "ScatterND":
        return b.op(ops.ScatterND, x, b.cast(indices, "int64"), updates, reduction=reduction)
    return b.op(ops.ScatterElements, x, indices, updates, axis=b.axis(x, op.get("axis", 0)), reduction=reduction)


@reads("NonZero")
def read_non_zero(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.op(ops.NonZero, b.cast(b.reshape(x, x.shape or (1,)), "bool"))


@reads("Compress")
def read_compress(b: Importer, op: SourceNode, x: Value, keep: Value) -> Value:
    axis = op.get("axis", None)
    return (
        compress(b, b.reshape(x, (-1,)), keep)
        if axis is None
        else b.move_axis(compress(b, b.move_axis(x, axis, 0), keep), 0, axis)
    )


@reads("OneHot")
def read_one_hot(b: Importer, op: SourceNode, indices: Value, depth: Value, values: Value) -> Value:
    (count,) = b.as_sizes(depth, low=0)
    is_hot = one_hot(b, from_the_start(b, b.cast(indices, "int64"), count), count)
    return b.move_axis(b.where(is_hot, b.take(values, 0, 1), b.take(values, 0, 0)), -1, op.get("axis", -1))
