"""Transposing, cutting, joining and padding."""

from __future__ import annotations

from mconv.converters.onnx import quirks
from mconv.converters.onnx.importer import Importer, SourceNode, integers_of
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, idioms, ops
from mconv.ir.dims import Dim
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.ir.ops.movement import python_slice

_END = 2**63 - 1


@writes(ops.Transpose, ops.Concat)
def write_unchanged(w: OnnxWriter, node: Node) -> None:
    w.finish(node, node.op_type, *node.inputs, **node.attributes())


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


@writes(ops.DepthToSpace, ops.SpaceToDepth)
def write_block_move(w: OnnxWriter, node: ops.BlockMove) -> Rewritten:
    if node.x.rank != 4 or (node.x.dtype != "float32" and w.profile.has(quirks.BLOCK_MOVES_LACK_TYPES)):
        return w.expand(node)
    if isinstance(node, ops.DepthToSpace):
        return w.finish(node, node.op_type, node.x, **node.attributes())
    if node.mode == "CRD":
        return w.expand(node)
    return w.finish(node, node.op_type, node.x, blocksize=node.blocksize)


# Reading


@reads("Transpose")
def read_transpose(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.transpose(x, op.get("perm", reversed(range(x.rank))))


@reads("Concat")
def read_concat(b: Importer, op: SourceNode, x: Value, *others: Value) -> Value:
    return b.concat([x, *others], op.get("axis"))


@reads("Split")
def read_split(b: Importer, op: SourceNode, x: Value, lengths: Value | None = None) -> list[Value]:
    axis, count = b.axis(x, op.get("axis", 0)), op.get("num_outputs", len(op.proto.output))
    size = x.shape[axis]
    if op.version >= 18:  # the last part may be smaller
        part = dims.ceil_divide(size, count)
        last = size - part * (count - 1)
    else:
        part = last = size // count
    stated = b.as_sizes(lengths, low=0) if lengths else op.get("split", ())
    return b.split(x, stated or [part] * (count - 1) + [last], axis)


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
        integers_of(op, "axes", axes) or range(x.rank), *bounds, integers_of(op, "steps", steps) or [1] * x.rank
    ):
        x = python_slice(b, x, axis, start, stop, step)
    return x


def _wrap_around(b: Importer, x: Value, pads: list[tuple[Dim, Dim]]) -> Value:
    x = b.pad(x, [(dims.minimum(before, 0), dims.minimum(after, 0)) for before, after in pads])
    positive = [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pads]
    for axis, ((before, after), size) in enumerate(zip(positive, x.shape)):
        if before != 0 or after != 0:
            positions = b.sub(b.iota(size + before + after, "int64"), before)
            x = b.gather(x, b.apply(ops.Mod, positions, size), axis)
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
    amounts = b.as_sizes(pads) if pads else op.get("pads")
    chosen = [b.axis(x, axis) for axis in integers_of(op, "axes", axes) or range(x.rank)]
    if len(amounts) != 2 * len(chosen):
        raise Unsupported(f"it has {len(amounts)} pads for {len(chosen)} axes")
    stated = dict(zip(chosen, zip(amounts, amounts[len(chosen) :])))
    pairs = [stated.get(axis, (0, 0)) for axis in range(x.rank)]
    mode = op.choice("mode", ("constant", "edge", "reflect", "wrap"), "constant")
    if mode == "wrap":
        return _wrap_around(b, x, pairs)
    if value is None:
        return idioms.pad_or_cut(b, x, pairs, mode, op.get("value", 0))
    if value.const is None and mode == "constant":
        return b.where(b.cast(b.pad(b.full(x.shape, 1), pairs), "bool"), b.pad(x, pairs), b.reshape(value, ()))
    return idioms.pad_or_cut(b, x, pairs, mode, value.splat_value() or 0)


@reads("DepthToSpace", "SpaceToDepth")
def read_block_move(b: Importer, op: SourceNode, x: Value) -> Value:
    return b.op(ops.OPS[op.type], x, blocksize=op.get("blocksize"), mode=op.choice("mode", ("DCR", "CRD"), "DCR"))
