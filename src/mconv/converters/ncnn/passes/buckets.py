"""The rule that looks up T5's buckets of distances in a table. ncnn's logarithm would miss some of their borders."""

from __future__ import annotations

import numpy as np

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.ir.index_ranges import before_copies
from mconv.ir.node import Node
from mconv.passes.op_patterns import Min
from mconv.passes.patterns import capture, rule

_MAX_DISTANCE, _MAX_STEPS = 4096, 10
_WIDE_TYPES = ("int32", "int64", "float32", "float64")


@rule(Min(capture("bucket"), capture("last")))
def look_up_buckets(b: Builder, node: ops.Min, bucket: Value, last: Value) -> Value | None:
    """The least of a rounded logarithm of an integer, and the number of the last bucket."""
    limit, steps = before_copies(last, ops.Expand, ops.Reshape).splat_value(), _rising_steps(bucket)
    if limit is None or is_float(bucket.dtype) or not steps:
        return None
    distance = steps[0].x
    distances = np.arange(-_MAX_DISTANCE, _MAX_DISTANCE)
    table, is_defined = b.const(distances, distance.dtype), np.full(distances.shape, True)
    for each in steps:
        table = b.rebuild(each, table, *(b.const(other.splat_value(), other.dtype) for other in each.inputs[1:]))
        is_defined &= np.isfinite(table.array())
    buckets = np.minimum(table.array(), limit)[is_defined]
    if is_defined[0] or not is_defined[-1] or buckets[-1] != limit:
        return None
    first, count = int(distances[is_defined][0]), int(buckets.argmax()) + 1
    # Below the first distance the logarithm is no number, so the source must not use its result there.
    rows = b.sub(b.clip(distance, first, first + count - 1), first)
    return b.expand(b.gather(b.const(buckets[:count], bucket.dtype), rows, 0), node.y.shape)


def _rising_steps(result: Value) -> list[Node]:
    """The ops that lead from an integer to `result`, if they include a logarithm and none of them ever falls."""
    steps: list[Node] = []
    while (step := result.produced_by(ops.Cast, ops.Log, ops.Add, ops.Mul, ops.Div)) and len(steps) < _MAX_STEPS:
        numbers = [other.splat_value() for other in step.inputs[1:]]
        if step.y.dtype not in _WIDE_TYPES:
            return []
        if any(number is None or (number <= 0 and not isinstance(step, ops.Add)) for number in numbers):
            return []
        steps.insert(0, step)
        result = step.x
        if not is_float(result.dtype) and any(isinstance(each, ops.Log) for each in steps):
            return steps if result.const is None and result.dtype in _WIDE_TYPES else []
    return []


RULES = (look_up_buckets,)
