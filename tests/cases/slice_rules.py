"""The cases of the rules for assignments to slices."""

from cases.rules import declines, fires
from mconv.converters.ncnn.passes import masked_assignments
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


def assigned_by_mask(change):
    def build(b, x):
        mask = b.apply(ops.Greater, b.take(x, -1, 0), 0)
        places = b.transpose(b.op(ops.NonZero, mask), (1, 0))
        return b.op(ops.ScatterND, x, places, change(b, b.op(ops.GatherND, x, places)))

    return build


def scaled_by_count(b, rows):
    return b.mul(rows, rows.shape[0])


rule = masked_assignments.assign_to_all_rows
CHOICE = "Slice Reshape Greater Reshape Softmax Reshape Cast Mul Add Reshape Concat Gather Reshape"
fires(rule, "row by row", assigned_by_mask(lambda b, rows: b.op(ops.Softmax, rows, axis=1)), CHOICE, (2, 3, 5))
declines(rule, "across rows", assigned_by_mask(lambda b, rows: b.op(ops.Softmax, rows, axis=0)), (2, 3, 5))
declines(rule, "by their count", assigned_by_mask(scaled_by_count), (2, 3, 5))
