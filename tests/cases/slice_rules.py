"""The cases of the rules for assignments to slices."""

from cases.rules import declines, fires
from mconv.ir import ops
from mconv.passes.rules import slices


def scatter(b, x, indices, updates):
    return b.op(ops.ScatterND, x, b.const(indices, "int64"), updates)


rule = slices.scatter_to_concat
ROWS = (2, 3, 5), (2, 2, 5)
fires(rule, "rows", lambda b, x, u: scatter(b, x, [[[0, 1], [0, 2]], [[1, 1], [1, 2]]], u), "Slice Concat", *ROWS)
declines(rule, "no slice", lambda b, x, u: scatter(b, x, [[[0, 1], [0, 2]], [[1, 0], [1, 2]]], u), *ROWS)

rule = slices.slice_of_concat
fires(rule, "in one part", lambda b, x, y: b.slice(b.concat([x, y], 1), 1, 4, 5), "Slice", *ROWS)
declines(rule, "across parts", lambda b, x, y: b.slice(b.concat([x, y], 1), 1, 2, 4), *ROWS)
