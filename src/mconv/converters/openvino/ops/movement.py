"""Cutting, joining, padding and shuffling."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from mconv.converters.openvino import quirks
from mconv.converters.openvino.importer import number, reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, idioms, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import with_axis
from mconv.ir.graph import Value, static
from mconv.ir.idioms import pad_or_cut
from mconv.ir.ops.movement import BlockMode, PadMode, python_slice

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter


@reads("Concat")
def read_concat(b: Builder, layer: Layer, x: Value, *others: Value) -> Value:
    return b.concat([x, *others], layer.integer("axis"))


@reads("Split")
def read_split(b: Builder, layer: Layer, x: Value, axis: Value) -> list[Value]:
    return b.split(x, layer.integer("num_splits"), axis.integers("its axis")[0])


@reads("VariadicSplit")
def read_variadic_split(b: Builder, layer: Layer, x: Value, axis: Value, lengths: Value) -> list[Value]:
    at, sizes = b.axis(x, axis.integers("its axis")[0]), b.as_sizes(lengths, low=0)
    return b.split(x, [x.shape[at] - dims.total(sizes) - 1 if size == -1 else size for size in sizes], at)


@reads("Slice")
def read_slice(
    b: Builder, layer: Layer, x: Value, starts: Value, stops: Value, steps: Value, axes: Value | None = None
) -> Value:
    ranges = zip(b.as_sizes(starts), b.as_sizes(stops), steps.integers("its steps"))
    for axis, bounds in zip(axes.integers("its axes") if axes else range(x.rank), ranges):
        x = python_slice(b, x, axis, *bounds)
    return x


@reads("SliceScatter")
def read_slice_scatter(
    b: Builder,
    layer: Layer,
    x: Value,
    updates: Value,
    starts: Value,
    stops: Value,
    steps: Value,
    axes: Value | None = None,
) -> Value:
    count = dims.product(x.shape)
    positions = read_slice(b, layer, b.reshape(b.iota(count, "int64"), x.shape), starts, stops, steps, axes)
    flat = b.op(ops.ScatterND, b.reshape(x, (count,)), b.reshape(positions, (-1, 1)), b.reshape(updates, (-1,)))
    return b.reshape(flat, x.shape)


@reads("StridedSlice")
def read_strided_slice(
    b: Builder, layer: Layer, x: Value, begins: Value, ends: Value, strides: Value | None = None
) -> Value:
    starts, stops = b.as_sizes(begins), b.as_sizes(ends)
    steps = strides.integers("its strides") if strides else [1] * len(starts)
    names = ("begin", "end", "new_axis", "shrink_axis", "ellipsis")
    masks = [[*layer.ints(f"{name}_mask", ""), *[0] * len(starts)] for name in names]
    y = idioms.strided_slice(b, x, starts, stops, steps, masks)
    # Without an ellipsis, the CPU plugin fills the lists up to the greater rank, though each new axis uses an entry.
    count = len(starts)
    reached = max(count, x.rank, y.rank) - sum(masks[2][:count])
    if not any(masks[4][:count]) and dims.product(x.shape[reached:]) != 1:
        raise Unsupported("it both adds and drops an axis, so OpenVINO's CPU plugin leaves part of its result unset")
    return y


@reads("Reverse")
def read_reverse(b: Builder, layer: Layer, x: Value, axes: Value) -> Value:
    listed = axes.integers("its axes")
    if layer.choice("mode", ("index", "mask")) == "mask":
        listed = list(itertools.compress(range(x.rank), listed))
    for axis in set(listed):
        x = b.flip(x, axis)
    return x


@reads("Roll")
def read_roll(b: Builder, layer: Layer, x: Value, shifts: Value, axes: Value) -> Value:
    listed, amounts = axes.integers("its axes"), b.as_sizes(shifts)
    for axis, amount in zip(listed, itertools.cycle(amounts)):
        size = x.shape[axis]
        cut = size - amount % size
        x = b.concat([b.slice(x, axis, cut, size), b.slice(x, axis, 0, cut)], axis)
    return x


@reads("Pad", limits="a constant pad value")
def read_pad(b: Builder, layer: Layer, x: Value, before: Value, after: Value, value: Value | None = None) -> Value:
    mode: PadMode = layer.choice("pad_mode", ("constant", "edge", "reflect", "symmetric"))
    pairs = list(zip(b.as_sizes(before), b.as_sizes(after), strict=True))
    # The CPU plugin takes 0 for a value that is computed, against the specification.
    fill = number(value, "its pad value") if value and mode == "constant" else 0
    return pad_or_cut(b, x, pairs, mode, fill)


@reads("DepthToSpace", "SpaceToDepth")
def read_block_move(b: Builder, layer: Layer, x: Value) -> Value:
    mode: BlockMode = "DCR" if layer.choice("mode", ("blocks_first", "depth_first")) == "blocks_first" else "CRD"
    return b.op(
        ops.DepthToSpace if layer.kind == "depthtospace" else ops.SpaceToDepth,
        x,
        blocksize=layer.integer("block_size", 1),
        mode=mode,
    )


@reads("SpaceToBatch")
def read_space_to_batch(b: Builder, layer: Layer, x: Value, block_shape: Value, before: Value, after: Value) -> Value:
    blocks = block_shape.integers("its block shape")[1:]
    return idioms.space_to_batch(b, x, blocks, list(zip(b.as_sizes(before, low=0), b.as_sizes(after, low=0))))


@reads("BatchToSpace")
def read_batch_to_space(b: Builder, layer: Layer, x: Value, block_shape: Value, before: Value, after: Value) -> Value:
    blocks = block_shape.integers("its block shape")[1:]
    return idioms.batch_to_space(b, x, blocks, list(zip(b.as_sizes(before, low=0), b.as_sizes(after, low=0))))


@reads("ShuffleChannels")
def read_shuffle_channels(b: Builder, layer: Layer, x: Value) -> Value:
    axis = b.axis(x, layer.integer("axis", 1))
    grouped = b.reshape(x, with_axis(x.shape, axis, layer.integer("group", 1), -1))
    return b.reshape(b.move_axis(grouped, axis + 1, axis), x.shape)


@reads("ReorgYolo")
def read_reorg_yolo(b: Builder, layer: Layer, x: Value) -> Value:
    # Darknet's layer takes the same memory for an image with fewer, larger channels, and splits that.
    stride, (batch, channels, height, width) = layer.ints("stride")[0], x.shape
    if static(channels, "the number of channels") % stride**2:
        raise Unsupported(f"its {channels} channels are no multiple of {stride**2}")
    split = b.op(
        ops.SpaceToDepth, b.reshape(x, (batch, -1, height * stride, width * stride)), blocksize=stride, mode="DCR"
    )
    return b.reshape(split, (batch, channels * stride**2, height // stride, width // stride))


# Writing


@writes(ops.Concat)
def write_concat(w: OpenVinoWriter, node: ops.Concat) -> Rewritten:
    return w.finish(node, "Concat", *node.inputs, axis=node.axis)


@writes(ops.Split)
def write_split(w: OpenVinoWriter, node: ops.Split) -> Rewritten:
    return w.finish(node, "VariadicSplit", w.get(node.x), w.numbers(node.axis), w.sizes(node.sizes))


@writes(ops.Slice)
def write_slice(w: OpenVinoWriter, node: ops.Slice) -> Rewritten:
    if _may_be_deconvolved_column(node.x) and node.y.shape[1] == 1 and w.profile.has(quirks.COLUMN_IS_MISSLICED):
        if node.axis == 1:
            return node.x
        return w.b.unsqueeze(w.b.rebuild(node, w.b.squeeze(node.x, 1), axis=max(node.axis - 1, 0)), 1)
    x = w.get(node.x)
    end = 2**31 - 1 if w.profile.has(quirks.INTEGERS_ARE_INT32) else 2**63 - 1
    start, stop = w.slice_bounds(node, end)
    bounds = w.sizes([start]), w.sizes([stop])
    return w.finish(node, "Slice", x, *bounds, w.numbers([node.step]), w.numbers([node.axis]))


def _may_be_deconvolved_column(x: Value) -> bool:
    if x.rank != 4 or x.shape[1] != 1 or isinstance(x.shape[3], int) or dims.at_most(2, x.shape[3]):
        return False
    return x.before(ops.Slice).produced_by(ops.ConvTranspose) is not None


@writes(ops.Pad)
def write_pad(w: OpenVinoWriter, node: ops.Pad) -> Rewritten:
    may_be_empty = not all(dims.at_most(1, size) for size in node.x.shape)
    # OpenVINO mirrors no empty tensor, even where its borders are empty too.
    may_mirror_nothing = may_be_empty and node.mode != "constant" and not node.has_static_pads()
    if may_mirror_nothing and all(dims.at_most(0, amount) for pair in node.pads for amount in pair):
        return w.expand(node)
    x = w.get(node.x)
    before, after = zip(*node.pads)
    may_crop = not all(dims.at_most(0, amount) for amount in before + after)
    if may_crop and w.profile.has(quirks.NEGATIVE_PAD_CRASHES):
        positive = [(dims.maximum(first, 0), dims.maximum(last, 0)) for first, last in node.pads]
        y = w.b.pad(node.x, positive, node.mode, node.value)
        for axis, first in enumerate(before):
            start = dims.maximum(-first, 0)
            y = w.b.slice(y, axis, start, start + node.y.shape[axis])
        return y
    value = [w.b.const(node.value, node.x.dtype)] if node.mode == "constant" else []
    opset = 12 if may_crop else 1
    return w.finish(node, "Pad", x, w.sizes(before), w.sizes(after), *value, opset=opset, pad_mode=node.mode)


@writes(ops.DepthToSpace, ops.SpaceToDepth)
def write_block_move(w: OpenVinoWriter, node: ops.BlockMove) -> Rewritten:
    return w.finish(
        node,
        node.op_type,
        node.x,
        block_size=node.blocksize,
        mode="blocks_first" if node.mode == "DCR" else "depth_first",
    )
