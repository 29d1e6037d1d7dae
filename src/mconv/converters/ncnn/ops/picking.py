"""Picks elements by computed indices. ncnn has no gather, but GridSample's nearest mode is one.

Indices are floats here, and count from the start. One outside its axis picks 0.
"""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING

from mconv.analysis.ranges import Ranges, may_be_negative
from mconv.converters.ncnn import layout
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dims import Dim, with_axis
from mconv.ir.graph import Graph, SizeLimit, Value
from mconv.ir.ops.indexing import from_the_start

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

MAX_MATRIX = 1 << 26  # elements, of a table that compares each index or number with each other
# A coordinate from -1 to 1 finds its pixel on sides up to these, in float32 and in fp16.
_MAX_SIDE, _MAX_FP16_SIDE = 1 << 21, 256
_MAX_PIXELS = 1 << 24  # x86 computes the offset of a pixel in float32
_FOLDED_WIDTH = 1 << 12
LARGE_SIZE = 4096  # of a dynamic input, such as the width of a 4K image
_NEAREST = 2
_COORDINATES = "indices become coordinates there, which fp16 would round"


def as_positions(w: NcnnWriter, indices: Value, size: Dim) -> Value:
    """Integer indices into an axis as floats, with `size` added to the negative ones."""
    return w.b.cast(from_the_start(w.b, indices, size) if may_be_negative(indices) else indices, "float32")


def pick_along(w: NcnnWriter, x: Value, positions: Value, axis: int) -> Value:
    """A Gather."""
    b, shape = w.b, with_axis(x.shape, axis, *positions.shape)
    before, size, after = layout.middle(x.shape, axis)
    x, count = b.reshape(x, (before, size, after)), dims.product(positions.shape)
    # Rows of an image need a coordinate for each element. Turning them into channels moves all of `x` instead.
    is_cheaper_as_image = positions.const is None and not dims.at_most(before * size, 2 * count)
    if after != 1 and is_cheaper_as_image and _fits(size, after):
        return b.reshape(_sample(w, x, b.reshape(positions, (count, 1)), b.iota(after)), shape)
    lines = b.reshape(b.transpose(x, (0, 2, 1)), (before * after, size))
    picked = _pick_from_lines(w, lines, b.reshape(positions, (1, count)))
    return b.reshape(b.transpose(b.reshape(picked, (before, after, count)), (0, 2, 1)), shape)


def pick_elements(w: NcnnWriter, x: Value, positions: Value, axis: int) -> Value:
    """A GatherElements whose operands agree on the other axes."""
    b = w.b
    (before, size, after), count = layout.middle(x.shape, axis), positions.shape[axis]
    if before == after == 1:
        return b.reshape(pick_along(w, x, positions, axis), positions.shape)
    if after == 1:
        image, rows, columns = (before, size), b.unsqueeze(b.iota(before), 1), b.reshape(positions, (before, count))
    else:
        rows = b.reshape(positions, (before, count, after))
        if before != 1:
            rows = b.add(rows, b.along(b.mul(b.iota(before), size), 0, 3))
        image, rows, columns = (before * size, after), b.reshape(rows, (before * count, after)), b.iota(after)
    if _fits(*image):
        return b.reshape(_sample(w, b.reshape(x, (1, *image)), rows, columns), positions.shape)
    offsets = b.reshape(b.add(b.mul(rows, image[1]), columns), (1, -1))
    return b.reshape(_pick_from_lines(w, b.reshape(x, (1, -1)), offsets), positions.shape)


def _fits(height: Dim, width: Dim) -> bool:
    """Whether GridSample is exact on such an image, for large inputs too. `_sample` states the limit beyond those."""
    large = Ranges(Graph(), max_size=LARGE_SIZE)
    return all(large.size(size).high <= most for size, most in _limits(height, width))


def _limits(height: Dim, width: Dim) -> list[tuple[Dim, int]]:
    return [(height, _MAX_SIDE), (width, _MAX_SIDE), (height * width, _MAX_PIXELS)]


def _pick_from_lines(w: NcnnWriter, lines: Value, positions: Value) -> Value:
    b, (count, size) = w.b, lines.shape
    if _fits(1, size):
        return _sample(w, b.reshape(lines, (count, 1, size)), b.const(0, "float32"), positions)
    if dims.at_most(_MAX_PIXELS + 1, size):
        raise Unsupported(f"it picks from {size} elements, and ncnn's floats count only up to 2^24")
    image = b.reshape(b.pad(lines, [(0, -size % _FOLDED_WIDTH)]), (count, -1, _FOLDED_WIDTH))
    rows = b.op(ops.Floor, b.mul(positions, 1 / _FOLDED_WIDTH))
    return _sample(w, image, rows, b.sub(positions, b.mul(rows, _FOLDED_WIDTH)))


def _sample(w: NcnnWriter, image: Value, rows: Value, columns: Value) -> Value:
    """The pixels of (channels, height, width) at `rows` and `columns`, which broadcast to a matrix."""
    b, first = w.b, len(w.pending_layers)
    w.graph.size_limits += [
        SizeLimit(size, most, w.place, f"ncnn's floats find a place only among {most:,}")
        for size, most in _limits(*image.shape[1:])
        if not isinstance(size, int)
    ]
    # The grid has x in one channel and y in the other, with -1 and 1 at the outer edges of the image.
    halves = b.along(b.op(ops.Reciprocal, b.cast(b.sizes(image.shape[:0:-1]), "float32")), 0, 3)
    terms = [
        b.mul(positions, b.mul(halves, b.along(b.const(unit, "float32"), 0, 3)))
        for positions, unit in ((columns, (2, 0)), (rows, (0, 2)))
    ]
    grid = reduce(b.add, sorted(terms, key=lambda term: term.const is None), b.sub(halves, 1))
    picked = Value((image.shape[0], *grid.shape[1:]), "float32")
    blobs = [w.blob(value, value.shape) for value in (image, grid)]
    w.bind(picked, w.layer("GridSample", blobs, picked.shape, sample_type=_NEAREST, permute_fusion=1))
    if not all(dims.at_most(side, _MAX_FP16_SIDE) for side in image.shape[1:]):
        w.keep_fp32(w.pending_layers[first:], _COORDINATES)
    return picked
