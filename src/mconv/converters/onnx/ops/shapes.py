"""Ops that read, make or change shapes."""

from __future__ import annotations

from mconv.converters.onnx.importer import Importer, SourceNode, integers_of
from mconv.converters.onnx.loading import dtype_of
from mconv.converters.onnx.ops import reads, writes
from mconv.converters.onnx.writer import OnnxWriter
from mconv.converters.writer import Rewritten
from mconv.ir import dims, idioms, ops
from mconv.ir.dtypes import computed_as
from mconv.ir.graph import Value


@writes(ops.Iota)
def write_iota(w: OnnxWriter, node: ops.Iota) -> None:
    w.finish(node, "Range", w.scalar(0), w.scalar(node.count), w.scalar(1))


@writes(ops.Reshape)
def write_reshape(w: OnnxWriter, node: ops.Reshape) -> Rewritten:
    x, pattern = w.get(node.x), w.reshape_pattern(node)
    if pattern is None:
        if 0 in node.shape or w.profile.opset is None:
            w.require_opset(14)
        attrs = {"allowzero": 1} if w.opset >= 14 else {}
        return w.finish(node, "Reshape", x, w.sizes(node.shape), **attrs)
    return w.finish(node, "Reshape", x, w.sizes(pattern))


@writes(ops.Expand)
def write_expand(w: OnnxWriter, node: ops.Expand) -> None:
    w.finish(
        node, "Expand", w.get(node.x), w.sizes([1 if new == old else new for new, old in zip(node.shape, node.x.shape)])
    )


@writes(ops.Tile)
def write_tile(w: OnnxWriter, node: ops.Tile) -> None:
    w.finish(node, "Tile", w.get(node.x), w.sizes(node.repeats))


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


@reads("Reshape")
def read_reshape(b: Importer, op: SourceNode, x: Value, shape: Value) -> Value:
    return idioms.reshape_to(b, x, shape, zero_copies=not op.get("allowzero", 0))


@reads("Flatten")
def read_flatten(b: Importer, op: SourceNode, x: Value) -> Value:
    axis = op.get("axis", 1)
    return b.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@reads("Squeeze")
def read_squeeze(b: Importer, op: SourceNode, x: Value, axes: Value | None = None) -> Value:
    chosen = [b.axis(x, axis) for axis in integers_of(op, "axes", axes)] or _axes_of_size_one(b, op, x)
    if b.ranks.answers and b.graph is not b.main:
        # The size is 1 only where this branch is taken, and ncnn also computes the other one.
        for axis in (axis for axis in chosen if not isinstance(x.shape[axis], int)):
            x = b.slice(x, axis, 0, 1)
    return idioms.squeeze_ones(b, x, chosen, may_skip=False) if chosen else x


def _axes_of_size_one(b: Importer, op: SourceNode, x: Value) -> list[int]:
    is_one = [dims.is_equal(size, 1) for size in x.shape]
    if not dims.is_static(is_one) and not b.keeps_axes(op):
        is_one = [each if isinstance(each, int) else b.decides_rank(each, idioms.OPEN_SQUEEZE) for each in is_one]
    return [axis for axis, each in enumerate(is_one) if each == 1]


@reads("Unsqueeze")
def read_unsqueeze(b: Importer, op: SourceNode, x: Value, axes: Value | None = None) -> Value:
    return b.unsqueeze(x, *integers_of(op, "axes", axes))


@reads("Expand")
def read_expand(b: Importer, op: SourceNode, x: Value, shape: Value) -> Value:
    return b.expand(x, b.as_sizes(shape, low=0))


@reads("Tile")
def read_tile(b: Importer, op: SourceNode, x: Value, repeats: Value) -> Value:
    return b.tile(x, b.as_sizes(repeats, low=0))
