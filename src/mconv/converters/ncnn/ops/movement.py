"""Slicing, joining and repeating."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from mconv.converters.ncnn import expressions, layout, quirks, releases
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import axis_of, layer_axis, require_rank
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim, with_axis
from mconv.ir.graph import Value
from mconv.schemas.ncnn_layers import UNSET

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_MIN_MULTIPLIED_SIZE = 1024  # elements
_MUL = 2  # BinaryOp's number for it


@reads("Concat")
def read_concat(b: Builder, layer: Layer, x: Value, *others: Value) -> Value:
    return b.concat([x, *others], layer_axis(x, layer.axis))


@writes(ops.Concat)
def write_concat(w: NcnnWriter, node: ops.Concat) -> None:
    view = w.around([*node.parts], node.axis)
    blobs = [w.blob(part, view.of(part.shape[node.axis])) for part in node.parts]
    w.finish(node, "Concat", blobs, view.of(node.y.shape[node.axis]), axis=view.axis)


@reads("Slice")
def read_slice(b: Builder, layer: Layer, x: Value) -> list[Value]:
    axis, count = layer_axis(x, layer.axis), len(layer.outputs)
    size = x.shape[axis]
    stated_parts = len(layer.indices) + 1 if layer.indices else len(layer.slices)
    if stated_parts < count:
        raise Unsupported(f"it has too few sizes for its {count} outputs")
    if layer.indices:
        ends = [0, *(cut + size if cut < 0 else cut for cut in layer.indices[: count - 1]), size]
    else:
        ends = [0]
        for index, length in enumerate(layer.slices[:count]):
            ends.append(ends[-1] + ((size - ends[-1]) // (count - index) if length == UNSET else length))
    return b.split(b.slice(x, axis, 0, ends[-1]), [stop - start for start, stop in pairwise(ends)], axis)


@writes(ops.Split)
def write_split(w: NcnnWriter, node: ops.Split) -> Rewritten:
    # An unused part would show up as an output of the model.
    if not dims.is_static(node.sizes[:-1]) or 0 in node.sizes or not all(part.consumers for part in node.outputs):
        return w.expand(node)
    view = w.around([node.x], node.axis)
    blob, sizes = w.blob(node.x, view.shape), (*node.sizes[:-1], UNSET)
    w.finish(node, "Slice", [blob], view.of(node.sizes[0]), slices=sizes, axis=view.axis)
    for part, size in zip(node.outputs[1:], node.sizes[1:]):
        w.bind(part, w.add_output(view.of(size)))
    return None


def _start(start: Dim, size: Dim) -> Dim:
    if start == UNSET:
        return 0
    return start + size * dims.is_less(start, 0) if _may_count_from_end(start) else start


def _stop(end: Dim, size: Dim) -> Dim:
    if end == UNSET or (isinstance(end, int) and end >= 2**31 - 1):
        return size
    if _may_count_from_end(end):
        end += size * dims.is_less(end, 1)
    return dims.minimum(end, size)


def _may_count_from_end(bound: Dim) -> bool:
    return dims.at_most(bound, 0) or any(atom.low < 0 for atom in dims.symbol_atoms(bound))


def _listed_axes(x: Value, axes: Sequence[Dim], count: int) -> list[int]:
    if not axes and count < x.rank - 1:
        raise Unsupported(f"it has no axes, so it needs {x.rank - 1} starts, but has {count}")
    return [axis_of(x, axis) for axis in axes] if axes else list(range(1, x.rank))  # type: ignore[arg-type]


@reads("Crop")
def read_crop(b: Builder, layer: Layer, x: Value, *others: Value) -> Value:
    starts, ends, axes = layer.starts, layer.ends, layer.axes
    if layer.starts_expr and layer.ends_expr:
        shapes = [value.shape[1:] for value in (x, *others)]
        starts, ends, axes = (
            expressions.evaluate(b, layer.params[f"{name}_expr"], shapes) for name in ("starts", "ends", "axes")
        )
    if not starts or not ends:
        return _crop_by_offsets(b, layer, x, others)
    # Of an axis that is listed twice, ncnn takes the last range. mconv's own expressions do that.
    ranges = dict(zip(_listed_axes(x, axes, len(starts)), zip(starts, ends)))
    for axis, (start, end) in ranges.items():
        size = x.shape[axis]
        x = b.slice(x, axis, _start(start, size), _stop(end, size))
    return x


def _crop_by_offsets(b: Builder, layer: Layer, x: Value, others: Sequence[Value]) -> Value:
    letters = layout.AXIS_LETTERS[x.rank - 1]
    by_reference = not any(layer.params[f"out{letter}"] or layer.params[f"{letter}offset2"] for letter in "whdc")
    if by_reference and not others:
        raise Unsupported("it has neither sizes nor a second input")
    if by_reference and layer.woffset == UNSET:
        raise Unsupported("it takes its region from the data of a second input")
    for axis, letter in enumerate(letters, 1):
        start, wanted = layer.params[f"{letter}offset"], layer.params[f"out{letter}"]
        length = x.shape[axis] - start - layer.params[f"{letter}offset2"]
        if by_reference and letter == "c" and others[0].rank != x.rank:
            length = x.shape[1]
        elif by_reference:
            length = layout.named_sizes(others[0].shape[1:])[letter]
        elif wanted != UNSET:
            length = dims.minimum(wanted, length)
        if length == 0:
            raise Unsupported(f"it leaves nothing of the axis {letter}")
        x = b.slice(x, axis, start, start + length)
    return x


@reads("Flip")
def read_flip(b: Builder, layer: Layer, x: Value) -> Value:
    for axis in {axis_of(x, axis) for axis in layer.axes}:
        x = b.flip(x, axis)
    return x


@writes(ops.Slice)
def write_slice(w: NcnnWriter, node: ops.Slice) -> Rewritten:
    b, x, axis, size = w.b, node.x, node.axis, node.x.shape[node.axis]
    count = node.y.shape[axis]
    view = w.around([x], axis)
    if count == 1 and node.step != 1:
        return b.slice(x, axis, node.start, node.start + 1)
    if (node.start, node.stop, node.step) == (size - 1, -1, -1):
        if isinstance(size, int) and not w.profile.may_use(releases.first_with_layer("Flip")):
            return b.gather(x, b.const(list(range(size))[::-1], "int64"), axis)
        return w.finish(node, "Flip", [w.blob(x, view.shape)], view.shape, axes=(view.axis,))
    if node.step < 0:
        return b.slice(b.flip(x, axis), axis, size - 1 - node.start, size - 1 - node.stop, -node.step)
    if node.step > 1:
        end = node.start + count * node.step
        if not dims.at_most(end, size):
            x = b.pad(x, with_axis(((0, 0),) * x.rank, axis, (0, node.step - 1)))
        phases = b.reshape(b.slice(x, axis, node.start, end), with_axis(x.shape, axis, count, node.step))
        return b.slice(phases, axis + 1, 0, 1)
    blob, shape = w.blob(x, view.shape), view.of(count)
    start, end = _crop_bound(node.start, size), _crop_bound(node.stop, size)
    if dims.is_static([start, end]):
        ends = (UNSET if end == 0 else end,)
        return w.finish(node, "Crop", [blob], shape, starts=(start,), ends=ends, axes=(view.axis,))
    expression = w.expression_writer(blob)
    copies = 2 if w.profile.has(quirks.STRING_NEEDS_COMMA) else 1
    texts = {
        f"{name}_expr": expression.format([size] * copies)
        for name, size in (("starts", start), ("ends", end), ("axes", view.axis))
    }
    return w.finish(node, "Crop", expression.blobs, shape, **texts)


def _crop_bound(bound: Dim, size: Dim) -> Dim:
    """A bound, counted from the end where that makes it static. -233 would mean something else."""
    from_end = bound - size
    if isinstance(from_end, int) and not isinstance(bound, int) and from_end != UNSET:
        return from_end
    return bound


@reads("CopyTo")
def read_copy_to(b: Builder, layer: Layer, x: Value, patch: Value) -> Value:
    patch = b.reshape(
        patch, (1, *(layout.named_sizes(patch.shape[1:])[letter] for letter in layout.AXIS_LETTERS[x.rank - 1]))
    )
    starts = {axis: layer.params[f"{letter}offset"] for axis, letter in enumerate(layout.AXIS_LETTERS[x.rank - 1], 1)}
    if layer.starts:
        starts = {
            axis: _start(start, x.shape[axis])
            for axis, start in zip(_listed_axes(x, layer.axes, len(layer.starts)), layer.starts)
        }

    def paste(outer: Value, axis: int) -> Value:
        if axis == x.rank or outer.shape == patch.shape:
            return patch
        start, size = starts.get(axis, 0), outer.shape[axis]
        stop = start + patch.shape[axis]
        inner = paste(b.slice(outer, axis, start, stop), axis + 1)
        return b.concat([b.slice(outer, axis, 0, start), inner, b.slice(outer, axis, stop, size)], axis)

    return paste(x, 1)


@reads("Tile")
def read_tile(b: Builder, layer: Layer, x: Value) -> Value:
    if not layer.repeats:
        return b.tile(x, with_axis((1,) * x.rank, layer_axis(x, layer.axis), layer.tiles))
    if len(layer.repeats) == 4 and x.rank == 4:  # ncnn keeps c outermost and adds d
        x = b.unsqueeze(x, 2)
    rank = max(x.rank, len(layer.repeats) + 1)
    return b.tile(b.reshape(x, (1,) * (rank - x.rank) + x.shape), (1,) * (rank - len(layer.repeats)) + layer.repeats)


@writes(ops.Tile)
def write_tile(w: NcnnWriter, node: ops.Tile) -> Rewritten:
    fitting = layout.arrange([node.x.shape], [axis for axis, count in enumerate(node.repeats) if count != 1])
    if fitting is None or not dims.is_static(node.repeats):
        return w.expand(node)
    source, shape, repeats = map(fitting.shape, (node.x.shape, node.y.shape, node.repeats))
    if len(repeats) == 4 and dims.product(repeats) == repeats[1] and w.profile.has(quirks.TILE_IGNORES_DEPTH):
        source, shape, repeats = (layout.middle(sizes, 1) for sizes in (source, shape, repeats))
    return w.finish(node, "Tile", [w.blob(node.x, source)], shape, repeats=repeats)


@writes(ops.Expand)
def write_expand(w: NcnnWriter, node: ops.Expand) -> Rewritten:
    x = node.x
    *outer, axis = [axis for axis, (old, new) in enumerate(zip(x.shape, node.shape)) if old != new]
    if outer:
        return w.b.expand(w.b.expand(x, with_axis(x.shape, axis, node.shape[axis])), node.shape)
    if x.shape[axis] == 1 and isinstance(node.shape[axis], int):
        return w.b.tile(x, with_axis((1,) * x.rank, axis, node.shape[axis]))
    # Tile takes fixed counts only. Resizing one row repeats it too, and leaves a full set of rows alone.
    blob, shape = w.blob(x, layout.middle(x.shape, axis)), layout.middle(node.shape, axis)
    if x.shape[axis] == 1 and dims.at_most(_MIN_MULTIPLIED_SIZE, dims.product(x.shape)):  # Interp is not vectorised
        ones = w.blob(w.b.full(shape[1:2], 1), (1, shape[1], 1))
        return w.finish(node, "BinaryOp", [blob, ones], shape, op_type=_MUL)
    expression = w.expression_writer(blob)
    text = expression.format([shape[2], shape[1]])
    return w.finish(node, "Interp", expression.blobs, shape, resize_type=1, size_expr=text)


@reads("Diag")
def read_diag(b: Builder, layer: Layer, x: Value) -> Value:
    require_rank(x, 1, 2)
    row, column = max(-layer.diagonal, 0), max(layer.diagonal, 0)
    count = x.shape[1] if x.rank == 2 else dims.minimum(x.shape[1] - row, x.shape[2] - column)
    diagonal = b.op(ops.Equal, b.unsqueeze(b.iota(count), 1), b.iota(count))
    if x.rank == 2:
        return b.pad(b.where(diagonal, b.unsqueeze(x, 1), 0), [(row, column), (column, row)])
    square = b.slice(b.slice(x, 1, row, row + count), 2, column, column + count)
    return b.reduce(ops.ReduceSum, b.where(diagonal, square, 0), [2], keepdims=False)
