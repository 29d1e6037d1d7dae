"""Rules for slices, and for assignments to them."""

from __future__ import annotations

from functools import partial

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dims import with_axis
from mconv.ir.graph import Value
from mconv.passes.assignments import COMBINING_OPS, find_assignment, sources_of_range
from mconv.passes.op_patterns import Concat, Conv, Scattering, Slice
from mconv.passes.patterns import X, only_use, rule


@rule(Scattering)
def scatter_to_concat(b: Builder, node: ops.Scattering) -> Value | None:
    """A scatter into a slice has an index for each element, which is larger than the data and slow to follow."""
    assignment = find_assignment(b, node)
    if assignment is None or assignment.listed_positions():
        return None
    if node.reduction == "none":
        return assignment.build(b, lambda old, new: new)
    return None if node.x.dtype == "bool" else assignment.build(b, partial(b.apply, COMBINING_OPS[node.reduction]))


@rule(Slice(Concat, step=1))
def slice_of_concat(b: Builder, node: ops.Slice) -> Value | None:
    """A range that lies inside one part, as where a slice is read after another was assigned to."""
    (part, start, stop), *others = sources_of_range(node.x, node.axis, node.start, node.stop)
    return None if others or part is node.x else b.slice(part, node.axis, start, stop)


@rule(Slice(Slice(X, step=1).as_node("outer"), step=1))
def merge_slices(b: Builder, node: ops.Slice, x: Value, outer: ops.Slice) -> Value | None:
    if node.axis != outer.axis:
        return None
    merged = b.slice(x, node.axis, outer.start + node.start, outer.start + node.stop)
    return merged if merged.shape == node.y.shape else None


@rule(Slice(only_use(Conv).as_node("conv"), step=1))
def slice_to_smaller_pads(b: Builder, node: ops.Slice, conv: ops.Conv) -> Value | None:
    """A causal convolution is exported as one that pads both ends, and whose surplus is then cut off."""
    place = node.axis - 2
    if place < 0 or conv.strides[place] != 1 or 0 in node.y.shape:
        return None
    before, after = conv.pads[place]
    pair = before - node.start, after - (conv.y.shape[node.axis] - node.stop)
    if not all(isinstance(amount, int) and amount >= 0 for amount in pair):
        return None
    y = b.rebuild(conv, *conv.inputs, pads=with_axis(conv.pads, place, pair))
    return y if y.shape == node.y.shape else None


@rule(Concat(axis=1))
def fuse_space_to_depth(b: Builder, node: ops.Concat) -> Value | None:
    """YOLO's Focus: the four phases of a stride of 2, joined along the channels in any order."""
    found = [_phase(part) for part in node.parts] if len(node.parts) == 4 and node.y.rank == 4 else []
    sources, phases = {x for x, _ in found}, [phase for _, phase in found]
    if len(sources) != 1 or sorted(phases) != [0, 1, 2, 3]:
        return None
    x = sources.pop()
    if not isinstance(channels := x.shape[1], int) or x.dtype != "float32":
        return None
    y = b.reshape(b.op(ops.SpaceToDepth, x, blocksize=2, mode="DCR"), node.y.shape)
    order = [phase * channels + channel for phase in phases for channel in range(channels)]
    return y if phases == sorted(phases) else b.gather(y, order, 1)


def _phase(part: Value) -> tuple[Value, int]:
    """The image of which `part` has every second row and column, and 2 * first row + first column. Else -1."""
    starts = {}
    while (cut := part.produced_by(ops.Slice)) and cut.axis not in starts:
        size = cut.x.shape[cut.axis]
        is_odd = isinstance(size, int) and size % 2
        if cut.step != 2 or cut.start not in (0, 1) or cut.stop != size or is_odd:
            break
        starts[cut.axis], part = int(cut.start == 1), cut.x
    return part, 2 * starts[2] + starts[3] if starts.keys() == {2, 3} else -1


RULES = (scatter_to_concat, slice_of_concat, merge_slices, slice_to_smaller_pads, fuse_space_to_depth)
