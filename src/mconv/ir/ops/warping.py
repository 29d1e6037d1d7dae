"""Ops that read an image at the points of a grid."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Literal, TypeAlias

from mconv.errors import Unsupported
from mconv.ir.dims import Dim, product
from mconv.ir.graph import Value
from mconv.ir.node import Node, Type
from mconv.ir.ops.arithmetic import Max, Min, Mod
from mconv.ir.ops.indexing import GatherElements
from mconv.ir.ops.reduction import ReduceSum
from mconv.ir.ops.sampling import Interpolation
from mconv.ir.ops.unary import Abs, Floor, Round

if TYPE_CHECKING:
    from mconv.ir.builder import Builder

GridPadding: TypeAlias = Literal["zeros", "border", "reflection"]


class GridSample(Node):
    """Samples of an image or a volume at the points of a grid, whose coordinates run from -1 to 1, x first."""

    x: Value
    grid: Value
    _: KW_ONLY
    mode: Interpolation = "linear"
    padding: GridPadding = "zeros"
    align_corners: bool = False

    needs_elements = True
    batched_inputs = ("x", "grid")

    def infer(self, b: Builder) -> Type:
        x, grid = self.x, self.grid
        if grid.rank != x.rank:
            raise Unsupported(f"its image has rank {x.rank}, but its grid has rank {grid.rank}")
        b.same_size(grid.shape[-1], x.rank - 2, "the coordinates in its grid and the axes of its image")
        return (*x.shape[:2], *grid.shape[1:-1]), x.dtype

    def expand(self, b: Builder) -> Value:
        """One gather of all corners around each point, and their weighted sum."""
        if self.mode == "cubic":
            raise Unsupported("the target has no cubic sampling of such a tensor")
        (batch, channels, *sizes), count = self.x.shape, product(self.grid.shape[1:-1])
        grid = b.transpose(b.reshape(self.grid, (batch, count, len(sizes))), (0, 2, 1))
        grid = reflected(b, grid) if self.padding == "reflection" else grid
        places, weights = self._neighbours(b, b.slice(grid, 1, len(sizes) - 1, len(sizes)), sizes[0])
        for column, size in zip(reversed(range(len(sizes) - 1)), sizes[1:]):
            own_places, own_weights = self._neighbours(b, b.slice(grid, 1, column, column + 1), size)
            shape = batch, places.shape[1] * own_places.shape[1], count
            places = b.reshape(b.add(b.unsqueeze(b.mul(places, size), 2), b.unsqueeze(own_places, 1)), shape)
            weights = b.reshape(b.mul(b.unsqueeze(weights, 2), b.unsqueeze(own_weights, 1)), shape)
        corners = places.shape[1]
        places = b.expand(b.reshape(places, (batch, 1, corners * count)), (batch, channels, corners * count))
        picked = b.op(GatherElements, b.reshape(self.x, (batch, channels, product(sizes))), places, axis=2)
        terms = b.mul(b.reshape(picked, (batch, channels, corners, count)), b.unsqueeze(weights, 1))
        return b.reshape(b.reduce(ReduceSum, terms, [2]), self.y.shape)

    def _neighbours(self, b: Builder, coordinates: Value, size: Dim) -> tuple[Value, Value]:
        """Along one axis, the pixels around each coordinate and their weights, as (batch, 1 or 2, points)."""

        def inside(x: Value) -> Value:
            return b.apply(Min, b.apply(Max, x, 0), size - 1)

        extent = b.value(size - 1 if self.align_corners else size, "float32")
        positions = b.mul(b.add(b.mul(coordinates, extent), size - 1), 0.5)
        positions = positions if self.padding == "zeros" else inside(positions)
        if self.mode == "nearest":
            pixels = positions = b.op(Round, positions)
        else:
            pixels = b.add(b.op(Floor, positions), b.along(b.iota(2), 1, 3))
        # A pixel outside lies at least 1 from its stand-in, and so gets no weight.
        distances = b.add(b.op(Abs, b.sub(positions, pixels)), b.op(Abs, b.sub(pixels, inside(pixels))))
        return b.cast(inside(pixels), "int64"), b.apply(Max, b.sub(1, distances), 0)


def reflected(b: Builder, grid: Value) -> Value:
    """Coordinates beyond -1 and 1, mirrored there as often as it takes."""
    return b.sub(1, b.op(Abs, b.sub(b.apply(Mod, b.add(grid, 1), 4), 2)))


def sample_pixels(b: Builder, x: Value, columns: Value, rows: Value, padding: GridPadding) -> Value:
    """Bilinear samples of (batch, channels, h, w) at pixel positions of shape (batch, h', w')."""
    grid = [b.sub(b.div(b.add(b.mul(at, 2), 1), size), 1) for at, size in ((columns, x.shape[3]), (rows, x.shape[2]))]
    return b.op(GridSample, x, b.stack(grid, -1), padding=padding)
