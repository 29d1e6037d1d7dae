"""The rule that looks up buckets of distances in a table, as T5 and DeBERTa have them.

They are rounded logarithms, and ncnn's logarithm would miss some of their borders.
"""

from __future__ import annotations

import numpy as np

from mconv.analysis.ranges import Ranges
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array, is_float, numpy_type
from mconv.ir.graph import Value
from mconv.ir.index_ranges import before_copies
from mconv.ir.node import Node
from mconv.passes.op_patterns import Cast, Clip, Min
from mconv.passes.patterns import rule

_MAX_DISTANCE, _MAX_STEPS = 4096, 48
_INTEGERS = ("int32", "int64")
_TYPES = ("bool", *_INTEGERS, "float32", "float64")


@rule(Min | Clip | Cast)
def look_up_buckets(b: Builder, node: ops.Elementwise) -> Value | None:
    """An integer function of one integer, which is bounded, or beyond some distance has no more effect."""
    if node.y.dtype not in _INTEGERS:
        return None
    distance, steps = _formula(node.y)
    if not any(isinstance(step, ops.Log) for step in steps):
        return None
    far = np.geomspace(2 * _MAX_DISTANCE, 2**24, 256).round()
    points = np.concatenate([-far[::-1], np.arange(1 - far[0], far[0]), far])
    low, high = Ranges(b.graph)[distance]
    points, buckets = _evaluate(steps, distance, points[(low <= points) & (points <= high)])
    borders = np.flatnonzero(np.diff(buckets))
    if not borders.size or np.abs(points[[borders[0], borders[-1] + 1]]).max() > _MAX_DISTANCE:
        return None
    first, last = int(points[borders[0]]), int(points[borders[-1] + 1])
    table = buckets[points.searchsorted(np.arange(first, last + 1))]
    rows = b.sub(b.clip(distance, first, last), first)
    return b.reshape(b.gather(b.const(table, node.y.dtype), rows, 0), node.y.shape)


def _number(value: Value) -> float | None:
    return before_copies(value, ops.Expand, ops.Reshape).splat_value()


def _formula(result: Value) -> tuple[Value, list[Node]]:
    """The earliest integer of which `result` is a function, element by element, and the ops between them in order."""
    found: dict[Value, tuple[Value, list[Node]]] = {}

    def visit(value: Value) -> tuple[Value, list[Node]]:
        if value not in found:
            found[value] = value, []
            step = value.produced_by(ops.Elementwise, ops.Reshape)
            if step and step.evaluate and value.dtype in _TYPES and len(found) < _MAX_STEPS:
                varying = [each for each in step.operands() if _number(each) is None]
                if all(dims.product(each.shape) == dims.product(value.shape) for each in varying):
                    parts = [visit(each) for each in varying]
                    if len({source for source, _ in parts}) == 1 and parts[0][0].dtype in _INTEGERS:
                        found[value] = parts[0][0], [*dict.fromkeys(each for _, part in parts for each in part), step]
        return found[value]

    return visit(result)


def _evaluate(steps: list[Node], distance: Value, points: Array) -> tuple[Array, Array]:
    """The points with a result, and those results. The logarithm of 0 is no integer, so the source cannot use it."""
    everywhere = np.full(points.shape, True)
    known = {distance: (points.astype(distance.dtype), everywhere)}
    for step in steps:
        for each in step.operands():
            if each not in known:
                known[each] = np.full(points.shape, _number(each), numpy_type(each.dtype)), everywhere
        arrays, defined = zip(*(known[each] for each in step.operands()))
        if isinstance(step, ops.Where):
            defined = defined[0], np.where(arrays[0], *defined[1:])
        is_defined = np.all(defined, 0)
        if isinstance(step, ops.Cast) and is_float(step.x.dtype) and step.to in _INTEGERS:
            is_defined &= np.isfinite(arrays[0])
        with np.errstate(all="ignore"):
            result = arrays[0] if isinstance(step, ops.Reshape) else step.evaluate(*arrays)
            known[step.y] = result.astype(numpy_type(step.y.dtype)), is_defined
    return points[is_defined], known[steps[-1].y][0][is_defined]


RULES = (look_up_buckets,)
