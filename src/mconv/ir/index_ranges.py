"""Follows integers that are computed from ranges and sizes, such as the positions of new tokens."""

from __future__ import annotations

from typing import NamedTuple

from mconv.ir import dims, ops
from mconv.ir.dims import Dim
from mconv.ir.folding import sizes_of
from mconv.ir.graph import Value

_MAX_DEPTH = 12


class Ramp(NamedTuple):
    """Integers that are `start` at the origin, and rise by a fixed step along each axis that is longer than 1."""

    start: Dim
    steps: tuple[Dim, ...]


def before_copies(integers: Value, *copies: type[ops.Node]) -> Value:
    """What a tensor comes from by these ops, and by casts that leave an index or a size as it is."""
    return integers.before(
        ops.Cast, *copies, where=lambda step: step.y.dtype in ("int32", "int64", "float32", "float64")
    )


def ramp_of(value: Value, depth: int = _MAX_DEPTH) -> Ramp | None:
    if value.dtype not in ("int32", "int64") or not depth:
        return None
    if dims.product(value.shape) == 1 and (sizes := sizes_of(value)) is not None:
        return Ramp(sizes.item(), (0,) * value.rank)
    if value.produced_by(ops.Iota):
        return Ramp(0, (1,))
    if (pick := value.produced_by(ops.Gather)) and pick.x.rank == 1 and dims.product(value.shape) == 1:
        line, index = ramp_of(pick.x, depth - 1), pick.indices.splat_value()
        if line is None or index not in (0, -1):  # these two lie inside any axis
            return None
        return Ramp(line.start + line.steps[0] * (pick.x.shape[0] - 1 if index else 0), (0,) * value.rank)
    node = value.produced_by(ops.Cast, ops.Reshape, ops.Expand, ops.Slice, ops.Add, ops.Mul)
    operands = [ramp_of(operand, depth - 1) for operand in node.operands()] if node else [None]
    ramps = [ramp for ramp in operands if ramp]
    if node is None or len(ramps) < len(operands):
        return None
    if isinstance(node, ops.Slice):
        step = ramps[0].steps[node.axis]
        own = 0 if value.shape[node.axis] == 1 else step * node.step
        return Ramp(ramps[0].start + step * node.start, dims.with_axis(ramps[0].steps, node.axis, own))
    if isinstance(node, ops.Reshape):
        if [size for size in node.x.shape if size != 1] != [size for size in value.shape if size != 1]:
            return None
        steps = iter([step for step, size in zip(ramps[0].steps, node.x.shape) if size != 1])
        return Ramp(ramps[0].start, tuple(0 if size == 1 else next(steps) for size in value.shape))
    if any(size not in (1, full) for x in node.operands() for size, full in zip(x.shape[::-1], value.shape[::-1])):
        return None  # a dynamic size that may be broadcast
    first, *others = (Ramp(ramp.start, (0,) * (value.rank - len(ramp.steps)) + ramp.steps) for ramp in ramps)
    if not others:
        return first
    if isinstance(node, ops.Add):
        return Ramp(first.start + others[0].start, tuple(a + b for a, b in zip(first.steps, others[0].steps)))
    for ramp, factor in ((first, others[0]), (others[0], first)):
        if all(step == 0 for step in factor.steps):
            return Ramp(ramp.start * factor.start, tuple(step * factor.start for step in ramp.steps))
    return None
