"""Layers that change a shape or an order of axes, constants, and sizes as data."""

from __future__ import annotations

import itertools
from functools import reduce
from typing import TYPE_CHECKING

from mconv.converters.ncnn import expressions, layout
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import axis_of, choose, require_rank, weight
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, Shape
from mconv.ir.graph import Value
from mconv.ir.ops.movement import BlockMode
from mconv.schemas.ncnn_layers import UNSET
from mconv.support.notes import note

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_NO_BATCH_AXIS = 233
_BLOCK_MODES: tuple[BlockMode, ...] = ("CRD", "DCR")


@reads("MemoryData")
def read_memory_data(b: Builder, layer: Layer) -> Value:
    if "data" not in layer.weights:
        raise Unsupported("it has no size, so its content is undefined")
    return b.unsqueeze(weight(b, layer, "data"), 0)


@reads("Split", "DeepCopy", "Packing")
def read_copy(b: Builder, layer: Layer, x: Value) -> list[Value]:
    if layer.params.get("use_padding"):
        raise Unsupported("it pads its channels to ncnn's packing")
    return [x] * len(layer.outputs)


@reads("Noop")
def read_noop(b: Builder, layer: Layer, *inputs: Value) -> tuple[Value, ...]:
    return inputs


@reads("Flatten")
def read_flatten(b: Builder, layer: Layer, x: Value) -> Value:
    return b.reshape(x, (1, -1))


@reads("Reshape")
def read_reshape(b: Builder, layer: Layer, x: Value, *others: Value) -> Value:
    if (layer.input_batch_axis, layer.output_batch_axis) != (_NO_BATCH_AXIS, _NO_BATCH_AXIS):
        raise Unsupported("it moves data into or out of ncnn's batch, which mconv takes to be 1")
    if layer.params["_permute"]:
        note("a Reshape has the old param 3 (permute); like today's ncnn, mconv ignores it")
    if layer.shape_expr:
        sizes = expressions.evaluate(b, layer.shape_expr, [value.shape[1:] for value in (x, *others)])[::-1]
    else:
        rank = [layer.w, layer.h, layer.c, layer.d, UNSET].index(UNSET)
        sizes = [layer.params[letter] for letter in layout.AXIS_LETTERS.get(rank, "")]
    if len(sizes) not in layout.AXIS_LETTERS:
        raise Unsupported(f"it asks for a shape with {len(sizes)} axes")
    own = layout.named_sizes(x.shape[1:])
    return b.reshape(
        x, (1, *(own[letter] if size == 0 else size for letter, size in zip(layout.AXIS_LETTERS[len(sizes)], sizes)))
    )


@writes(ops.Reshape)
def write_reshape(w: NcnnWriter, node: ops.Reshape) -> Value:
    return node.x


@reads("Squeeze")
def read_squeeze(b: Builder, layer: Layer, x: Value) -> Value:
    flagged = [axis for axis, letter in enumerate(layout.AXIS_LETTERS[x.rank - 1]) if layer.params[f"squeeze_{letter}"]]
    stated = layer.axes if layer.axes else flagged
    axes = {axis_of(x, axis) for axis in stated if axis < x.rank - 1}
    if not layer.axes and len(flagged) == x.rank - 1 and not dims.is_static(x.shape):
        raise NeedsShape("it drops whichever axes are 1, so the rank of its result depends on the input size")
    # ncnn skips an axis that is not 1. With a dynamic size there, the layer only makes sense if it is.
    y = b.squeeze(x, *(axis for axis in axes if x.shape[axis] == 1 or not isinstance(x.shape[axis], int)))
    return b.unsqueeze(y, 1) if y.rank == 1 else y


@reads("ExpandDims")
def read_expand_dims(b: Builder, layer: Layer, x: Value) -> Value:
    if not layer.axes and any(layer.per_axis("expand", "whdc")):
        raise Unsupported(
            "it names its axes with flags, which ncnn once followed and now ignores; write them as -23303="
        )
    return b.unsqueeze(x, *(axis_of(x, axis, len(layer.axes)) for axis in layer.axes))


@reads("Permute")
def read_permute(b: Builder, layer: Layer, x: Value) -> Value:
    orders = list(itertools.permutations(range(1, x.rank)))
    return x if x.rank == 2 else b.transpose(x, (0, *choose(orders, layer.order_type, f"order of {x.rank - 1} axes")))


@writes(ops.Transpose)
def write_transpose(w: NcnnWriter, node: ops.Transpose) -> Rewritten:
    if shuffle := _as_channel_shuffle(w, node):
        image, groups = shuffle
        return w.finish(node, "ShuffleChannel", [w.blob(node.x, image)], image, group=groups)
    shape, perm = layout.simplest_transpose(node.x.shape, node.perm)
    if found := _permute_at_hand(w, node):
        shape, perm = found
    if len(shape) <= layout.MAX_AXES:
        order = list(itertools.permutations(range(len(shape)))).index(perm)
        return w.finish(node, "Permute", [w.blob(node.x, shape)], tuple(shape[axis] for axis in perm), order_type=order)
    # Moving one axis at a time never needs more than four.
    x, current = w.b.reshape(node.x, shape), list(range(len(shape)))
    for place, axis in enumerate(perm):
        x = w.b.move_axis(x, current.index(axis), place)
        current.remove(axis)
        current.insert(place, axis)
    return x


def _as_channel_shuffle(w: NcnnWriter, node: ops.Transpose) -> tuple[Shape, int] | None:
    """The image at hand and the number of groups, if the transpose only deals its channels out in turn."""
    shape, perm = layout.merged_transpose(node.x.shape, node.perm)
    if perm == (1, 0, 2) and isinstance(groups := shape[0], int) and isinstance(shape[1], int):
        for image in w.shapes_at_hand(node.x):
            if len(image) == 3 and image[0] == groups * shape[1]:
                return image, groups
    return None


def _permute_at_hand(w: NcnnWriter, node: ops.Transpose) -> tuple[Shape, tuple[int, ...]] | None:
    """A shape that needs no Reshape, with the order of its axes that moves the elements as the transpose does."""
    shapes, wanted = w.shapes_at_hand(node.x), layout.merged_transpose(node.x.shape, node.perm)
    if layout.simplest_transpose(node.x.shape, node.perm)[0] in shapes:
        return None
    for shape in shapes:
        for perm in itertools.permutations(range(len(shape))):
            if layout.merged_transpose(shape, perm) == wanted:
                return shape, perm
    return None


@reads("PixelShuffle")
def read_pixel_shuffle(b: Builder, layer: Layer, x: Value) -> Value:
    require_rank(x, 3)
    return b.op(ops.DepthToSpace, x, blocksize=layer.upscale_factor, mode=choose(_BLOCK_MODES, layer.mode, "mode"))


@reads("Reorg")
def read_reorg(b: Builder, layer: Layer, x: Value) -> Value:
    require_rank(x, 3)
    for axis in (2, 3):  # ncnn drops what is left over
        x = b.slice(x, axis, 0, x.shape[axis] // layer.stride * layer.stride)
    return b.op(ops.SpaceToDepth, x, blocksize=layer.stride, mode=choose(_BLOCK_MODES, layer.mode, "mode"))


@writes(ops.DepthToSpace, ops.SpaceToDepth)
def write_block_move(w: NcnnWriter, node: ops.BlockMove) -> Rewritten:
    if node.x.rank != 4 or node.x.shape[0] != 1:
        return w.expand(node)
    blobs, shape, mode = [w.blob(node.x, node.x.shape[1:])], node.y.shape[1:], _BLOCK_MODES.index(node.mode)
    if isinstance(node, ops.DepthToSpace):
        return w.finish(node, "PixelShuffle", blobs, shape, upscale_factor=node.blocksize, mode=mode)
    return w.finish(node, "Reorg", blobs, shape, stride=node.blocksize, mode=mode)


@reads("ShuffleChannel")
def read_shuffle_channel(b: Builder, layer: Layer, x: Value) -> Value:
    require_rank(x, 3, 4)
    counts = (layer.group, x.shape[1] // layer.group)
    grouped = b.reshape(x, (1, *(counts[::-1] if layer.reverse else counts), *x.shape[2:]))
    return b.reshape(b.move_axis(grouped, 2, 1), x.shape)


@reads("YoloV5Focus")
def read_focus(b: Builder, layer: Layer, x: Value) -> Value:
    """The custom layer of ncnn's YOLOv5 example: the four phases of a stride of 2, rows first."""
    require_rank(x, 3)
    height, width = (size // 2 * 2 for size in x.shape[2:])
    return b.concat(
        [b.slice(b.slice(x, 2, row, height, 2), 3, column, width, 2) for column in (0, 1) for row in (0, 1)], 1
    )


@writes(ops.Iota)
def write_iota(w: NcnnWriter, node: ops.Iota) -> Value:
    return w.b.sub(w.b.op(ops.CumSum, w.b.full((node.count,), 1), axis=0), 1)


@writes(ops.Sizes)
def write_sizes(w: NcnnWriter, node: ops.Sizes) -> Value:
    return w.b.concat([_as_data(w, size) for size in node.sizes], 0)


def _as_data(w: NcnnWriter, size: Dim) -> Value:
    """A size as a vector of one float. No layer gives that, but one can add up ones."""
    b = w.b
    if isinstance(size, int):
        return b.const([size], "float32")
    core, offset = dims.split_offset(size)
    assert isinstance(core, dims.Sym)
    if core in w.size_sources:
        included = w.size_sources[core].offset
        return b.add(b.reduce(ops.ReduceSum, b.full((core + included,), 1), [0]), offset - included)
    if atom := core.atom:
        if not atom.args:
            operator, whole, rest = w.size_sources.solve(core)
            inverse = ops.Sub if operator == "-" else ops.FloorDiv
            return b.add(b.op(inverse, _as_data(w, whole), _as_data(w, rest)), offset)
        if atom.kind == "broadcast":
            return _as_data(w, dims.broadcast_formula(atom) + offset)
        op = {"div": ops.FloorDiv, "min": ops.Min, "max": ops.Max}[atom.kind]
        return b.add(b.op(op, *(_as_data(w, arg) for arg in atom.args)), offset)
    terms = [
        b.mul(reduce(b.mul, [_as_data(w, dims.from_atom(atom)) for atom in monomial]), int(factor))
        for monomial, factor in core.terms.items()
    ]
    return b.add(reduce(b.add, terms), offset)
