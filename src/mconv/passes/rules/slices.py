"""Rules for assignments to slices."""

from __future__ import annotations

from functools import partial

from mconv.ir import ops
from mconv.ir.assignments import COMBINING_OPS, find_assignment, sources_of_range
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.passes.op_patterns import Concat, Scattering, Slice
from mconv.passes.patterns import rule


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
