"""Decides how the axes of a value fit into a blob, which has one to four axes and no batch.

A blob holds a value if it has the same elements in the same order, so neighbouring axes may be merged
and axes of size 1 dropped. A layout is that grouping. Handlers name the axes that they work on and get
a layout in which these stay apart.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from mconv.ir.dims import Dim, Shape, product, with_axis

MAX_AXES = 4
_LEAST_PACK = 4
AXIS_LETTERS = {1: "w", 2: "hw", 3: "chw", 4: "cdhw"}


class Layout(NamedTuple):
    """For each axis of a blob, the axes of the value that it holds."""

    groups: tuple[tuple[int, ...], ...]

    def shape(self, logical: Shape) -> Shape:
        if not self.groups:
            return (1,)
        return tuple(product(logical[axis] for axis in group) for group in self.groups)

    def axis(self, logical: int) -> int:
        return next(index for index, group in enumerate(self.groups) if logical in group)


class AxisView(NamedTuple):
    """The shape of a blob, and which of its axes holds the one axis of a value that a layer works on."""

    shape: Shape
    axis: int

    def of(self, size: Dim) -> Shape:
        """The blob for a value with this size along that axis."""
        return with_axis(self.shape, self.axis, size)


def find_axis(blob: Shape, logical: Shape, axis: int) -> AxisView | None:
    """The blob as a view on one axis of the value that it holds, if that axis stands by itself in it."""
    outer = product(logical[:axis])
    for place, size in enumerate(blob):
        if size == logical[axis] and product(blob[:place]) == outer:
            return AxisView(blob, place)
    return None


def find_axes(blob: Shape, logical: Shape, axes: Collection[int]) -> tuple[int, ...] | None:
    """The axes of a blob that hold just these of its value, if they are neighbours but for sizes of 1."""
    long = [axis for axis in axes if logical[axis] != 1]
    if not long or any(logical[axis] != 1 for axis in range(min(long), max(long)) if axis not in axes):
        return None
    outer, inner = product(logical[: min(long)]), product(logical[max(long) + 1 :])
    starts = [place for place in range(len(blob)) if product(blob[:place]) == outer]
    stops = [place for place in range(1, len(blob) + 1) if product(blob[place:]) == inner]
    return tuple(range(starts[-1], stops[0])) if starts and stops else None


def named_sizes(shape: Shape) -> dict[str, Dim]:
    """The sizes w, h, d and c of a blob. Those that it lacks are 1."""
    return {"w": 1, "h": 1, "d": 1, "c": 1} | dict(zip(AXIS_LETTERS[len(shape)], shape))


def arrange(shapes: Sequence[Shape], apart: Collection[int] = ()) -> Layout | None:
    """One layout for shapes of equal rank, which may broadcast against each other. None if there is none."""
    columns = list(zip(*shapes))
    unit_axes = [axis for axis, sizes in enumerate(columns) if axis not in apart and set(sizes) == {1}]
    groups: list[tuple[int, ...]] = [(axis,) for axis in range(len(columns))]
    # Dropping the batch alone is what neighbouring layers do too, which saves a Reshape between them.
    for axis in unit_axes:
        if len(groups) > MAX_AXES or (axis == 0 and len(groups) > 1):
            groups.remove((axis,))
    index = 0
    while len(groups) > MAX_AXES and index + 1 < len(groups):
        left, right = groups[index][-1], groups[index + 1][0]
        broadcast_alike = [size == 1 for size in columns[left]] == [size == 1 for size in columns[right]]
        # Of two dynamic sizes that differ, either may turn out to be 1.
        broadcast_alike &= all(len(set(columns[axis]) - {1}) <= 1 for axis in (left, right))
        if broadcast_alike and left not in apart and right not in apart:
            groups[index : index + 2] = [groups[index] + groups[index + 1]]
        else:
            index += 1
    return Layout(tuple(groups)) if len(groups) <= MAX_AXES else None


def around(shape: Shape, axis: int) -> Layout:
    """A layout in which one axis stays by itself. There always is one."""
    layout = arrange([shape], [axis])
    assert layout
    return layout


def natural(shape: Shape) -> Shape:
    """The blob that holds a value when nothing else is asked. The outputs of a model have this shape."""
    layout = arrange([shape])
    assert layout
    return layout.shape(shape)


def for_input(shape: Shape) -> Shape:
    """The blob for an input of a model: without a batch of 1, and with any surplus of axes merged into the first."""
    if not shape:
        return (1,)
    if len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return planes(shape, MAX_AXES - 1) if len(shape) > MAX_AXES else shape


def planes(shape: Shape, kept: int) -> Shape:
    """The last `kept` axes, below one axis that holds all the others."""
    return (product(shape[:-kept]), *shape[-kept:])


def by_channel(shape: Shape) -> Shape:
    """The first axis by itself, above at most two others."""
    return shape if len(shape) <= 3 else (shape[0], product(shape[1:-1]), shape[-1])


def rows(shape: Shape, axis: int) -> Shape:
    """A matrix whose rows are all that follows from `axis` on."""
    return product(shape[:axis]), product(shape[axis:])


def middle(shape: Shape, axis: int) -> Shape:
    """One axis as the height of a stack of planes."""
    return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])


def detour(source: Shape, target: Shape, first_is_foreign: bool) -> Shape | None:
    """A shape to pass through on a Reshape that reads sizes of other blobs. `first_is_foreign` if the first is one.

    ncnn packs a blob along its first axis. A Reshape with several inputs that must pack anew copies element by
    element, which takes 100 times as long. So the first axis changes in a layer of its own.
    """
    firsts = source[0], target[0]
    if firsts[0] == firsts[1] or all(isinstance(size, int) and size % _LEAST_PACK for size in firsts):
        return None
    if not first_is_foreign:
        return rows(target, 1)
    return (1, *by_channel(target)) if source[0] == 1 else rows(source, 0)


def simplest_transpose(shape: Shape, perm: Sequence[int]) -> tuple[Shape, tuple[int, ...]]:
    """A shape and an order of its axes that move the elements as `perm` does. The rank may still be too high."""
    if perm[0] == 0 and shape[0] == 1:
        shape, perm = shape[1:], [axis - 1 for axis in perm[1:]]
    if len(shape) <= MAX_AXES:
        return shape, tuple(perm)
    return merged_transpose(shape, perm)


def merged_transpose(shape: Shape, perm: Sequence[int]) -> tuple[Shape, tuple[int, ...]]:
    """The same transpose with the fewest axes: none of size 1, and one for neighbours that stay together."""
    non_unit = [axis for axis, size in enumerate(shape) if size != 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in perm if axis in non_unit):
        if runs and non_unit.index(axis) == non_unit.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    ordered = sorted(runs)
    return tuple(product(shape[axis] for axis in run) for run in ordered), tuple(map(ordered.index, runs))
