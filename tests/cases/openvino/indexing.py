"""Indexing."""

import itertools

import numpy as np
from openvino import opset16 as ops

from cases.openvino.elementwise import TIES
from cases.openvino.table import BATCH, NO_NCNN, TOKENS, case, op
from helpers.ir_models import const, make, weights
from helpers.runtimes import whole

for indices in (2, -1, [0, 2, 4], [3, 1, 1, -1, 0], [[0, 1], [4, 2]], whole((40,), -5, 5).tolist()):
    op(8, "Gather", BATCH, given=[indices, 2], batch_dims=0)
op(8, "Gather", BATCH, given=[[7, 1, -9], 1], batch_dims=0)
op(1, "Gather", BATCH, whole((2, 3), 0, 7), given=[-1])
op(8, "Gather", TOKENS, np.int32([4, -2, 9, -8]), given=[1], batch_dims=0)  # out of range gives 0
op(7, "Gather", BATCH, whole((2, 3), 0, 5), given=[2], batch_dims=1)
case("embedding", lambda ids: ops.gather(weights(10, 6), ids, const(0)), whole((1, 7), 0, 10, "int64"))
case(
    "embedding and arithmetic",
    lambda ids: [ops.gather(weights(10, 6), ids, const(0)), ops.not_equal(ids, const(1))],
    whole((2, 7), 0, 10, "int64"),
)
op(6, "GatherElements", TOKENS, whole((2, 3, 6), 0, 5), axis=1)
for opset, batch_dims in ((5, 0), (5, 2), (8, 1), (8, 2)):
    op(opset, "GatherND", BATCH, whole((2, 4, 3, 2), 0, 2), batch_dims=batch_dims)
case("ScatterUpdate", lambda x, y: ops.scatter_update(x, const([[3], [0]]), y, const(1)), TOKENS, (2, 2, 1, 6))
case("ScatterNDUpdate-4", lambda x, y: make(4, "ScatterNDUpdate", x, [[1, 2], [0, 4]], y), TOKENS, (2, 6))
for reduction in ("none", "sum", "sub", "prod", "min", "max"):
    op(
        15,
        "ScatterNDUpdate",
        TOKENS,
        np.int32([[1, 2], [0, 4], [1, 2 + (reduction == "none")]]),
        (3, 6),
        reduction=reduction,
    )
op(3, "ScatterElementsUpdate", (3, 4), np.int32([[0, 2], [3, 1]]), (2, 2), given=[1])
for reduction, initial in itertools.product(("sum", "prod", "min", "max", "mean"), (True, False)):
    op(
        12,
        "ScatterElementsUpdate",
        (3, 4),
        np.int32([[0, 0], [3, 1]]),
        (2, 2),
        given=[1],
        reduction=reduction,
        use_init_val=initial,
    )
op(3, "NonZero", whole((3, 4), 0, 2), output_type="i64", options=NO_NCNN)
op(1, "OneHot", np.int32([[0, 3, 5], [-1, 2, 1]]), given=[4, 2.0, -1.0], axis=1)
op(16, "OneHot", np.int32([0, -1, 2]), given=[4, 1.0, 0.0], axis=-1, negative_indices_mode="normalize")
for right in (True, False):
    op(3, "Bucketize", TIES, given=[[-3.0, 0.5, 7.0]], output_type="i32", with_right_bound=right)
    op(15, "SearchSorted", np.float32([[1, 3, 5], [0, 2, 2]]), np.float32([[3, 6], [2, -1]]), right_mode=right)
ROWS = whole((6,), 0, 5)
op(3, "EmbeddingBagPackedSum", (5, 3), ROWS.reshape(2, 3), (2, 3))
op(15, "EmbeddingBagPacked", (5, 3), ROWS.reshape(2, 3), reduction="mean")
op(3, "EmbeddingBagOffsetsSum", (5, 3), ROWS, np.int32([0, 2, 2, 5]), given=[np.int32(1), weights(6)])
op(15, "EmbeddingBagOffsets", (5, 3), ROWS, np.int32([0, 2, 2, 5]), reduction="mean")
op(3, "EmbeddingSegmentsSum", (5, 3), ROWS, np.int32([0, 0, 2, 2, 2, 3]), given=[np.int32(4), np.int32(1)])
