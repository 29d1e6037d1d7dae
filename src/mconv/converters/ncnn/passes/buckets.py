"""The rule that looks up T5's buckets of distances in a table. ncnn's logarithm would miss some of their borders."""

from __future__ import annotations

import numpy as np

from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import is_float
from mconv.ir.graph import Value
from mconv.ir.node import Node
from mconv.passes.op_patterns import Min
from mconv.passes.patterns import capture, rule

_MAX_DISTANCE, _MAX_STEPS = 4096, 10


@rule(Min(capture("bucket"), capture("last")))
def look_up_buckets(b: Builder, node: ops.Min, bucket: Value, last: Value) -> Value | None:
    """The least of a rounded logarithm of an integer, and the number of the last bucket."""
    while step := last.produced_by(ops.Expand, ops.Reshape, ops.Cast):
        last = step.x
    limit, steps = last.splat_value(), _rising_steps(bucket)
    if limit is None or is_float(bucket.dtype) or not steps:
        return None
    distance = steps[0].x
    table = b.const(np.arange(1, _MAX_DISTANCE), distance.dtype)
    for each in steps:
        table = b.rebuild(each, table, *(b.const(other.splat_value(), other.dtype) for other in each.inputs[1:]))
    buckets = np.minimum(table.array(), limit)
    if buckets[-1] != limit:
        return None
    count = int(buckets.argmax()) + 1
    # Below 1 the logarithm is no number, so the source must not use its result there.
    rows = b.sub(b.clip(distance, 1, count), 1)
    return b.expand(b.gather(b.const(buckets[:count], bucket.dtype), rows, 0), node.y.shape)


def _rising_steps(result: Value) -> list[Node]:
    """The ops that lead from an integer to `result`, if they include a logarithm and none of them ever falls."""
    steps: list[Node] = []
    while (step := result.produced_by(ops.Cast, ops.Log, ops.Add, ops.Mul, ops.Div)) and len(steps) < _MAX_STEPS:
        numbers = [other.splat_value() for other in step.inputs[1:]]
        if any(number is None or (number <= 0 and not isinstance(step, ops.Add)) for number in numbers):
            return []
        steps.insert(0, step)
        result = step.x
        if not is_float(result.dtype) and any(isinstance(each, ops.Log) for each in steps):
            return steps if result.const is None and "int" in result.dtype else []
    return []
