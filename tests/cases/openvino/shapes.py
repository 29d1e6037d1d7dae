"""Shapes."""

import itertools

import numpy as np
from openvino import opset16 as ops

from cases.openvino.table import BATCH, IMAGE, NO_NCNN, TOKENS, case, op, size
from helpers.ir_models import const

op(1, "Reshape", IMAGE, given=[[0, -1, 5]], special_zero=True)
op(1, "Reshape", IMAGE, given=[[2, 2, 5, 1, 7, 1]], special_zero=False)
op(1, "Reshape", (2, 6), np.int32([3, -1, 2]), special_zero=False, options=NO_NCNN)
op(1, "Reshape", (2, 6), np.int32([0, 2, 3]), special_zero=True, options=NO_NCNN)
op(1, "Squeeze", (1, 4, 1, 7))
op(1, "Squeeze", (3, 4, 1, 7), given=[[-2]])
op(15, "Squeeze", (3, 4, 1, 7), given=[[1, 2]], allow_axis_skip=True)
op(1, "Unsqueeze", TOKENS, given=[[0, -1]])
for order in [*itertools.permutations(range(3)), ()]:
    op(1, "Transpose", TOKENS, given=[np.int64(order)])
for shape, order in [
    (BATCH, (3, 1, 0, 2)),
    (IMAGE, (2, 0, 3, 1)),
    ((1, 5, 3, 2, 4), (2, 0, 3, 1, 4)),
    ((2, 3, 4, 5, 2, 3), (0, 1, 3, 2, 4, 5)),
    ((2, 3, 4, 5, 2, 3), (5, 1, 3, 0, 4, 2)),
]:
    op(1, "Transpose", shape, given=[order])
op(3, "ShapeOf", BATCH, output_type="i32")
op(1, "ShapeOf", BATCH)
op(3, "Broadcast", (4, 1, 7), given=[[2, 4, 3, 7]], mode="numpy")
op(3, "Broadcast", (4, 1, 7), given=[[3, 1]], mode="bidirectional")
op(1, "Broadcast", (4, 7), given=[[4, 3, 7, 2], [0, 2]], mode="explicit")
op(1, "Tile", TOKENS, given=[[2, 3]])
op(1, "Tile", TOKENS, given=[[2, 1, 2, 2, 3]])
op(4, "Range", np.int32(2), np.int32(11), np.int32(3), output_type="i32", options=NO_NCNN)
op(1, "Range", np.float32(2), np.float32(-1), np.float32(-0.7), options=NO_NCNN)
op(9, "Eye", given=[3, 4, 1, [2]], output_type="f32")


case("positions", lambda x: ops.add(x, ops.range(const(1), ops.add(size(x, 3), const(1)), const(1), "f32")), IMAGE)
case(
    "a size as data",
    lambda x: ops.divide(x, ops.convert(ops.multiply(size(x, 2), ops.divide(size(x, 3), const(2))), "f32")),
    IMAGE,
)
case("swapped sizes", lambda x: ops.reshape(x, size(x, [0, 3, 1, 2]), False), IMAGE)
case("broadcast to another", lambda x, y: ops.concat([x, ops.broadcast(y, ops.shape_of(x))], 1), IMAGE, (4, 1, 1))
case(
    "slice by a size",
    lambda x: ops.slice(x, const([1]), ops.divide(size(x, [3]), const([2])), const([1]), const([3])),
    IMAGE,
)
case(
    "pad to a multiple",
    lambda x: ops.pad(
        x,
        const([0] * 4),
        ops.multiply(ops.floor_mod(ops.negative(ops.shape_of(x)), const(4)), const([0, 0, 1, 1])),
        "constant",
    ),
    IMAGE,
)
