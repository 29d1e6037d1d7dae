"""Reductions."""

import numpy as np

from cases.openvino.table import BATCH, IMAGE, INTEGERS, TOKENS, TRUTHS, op
from helpers.runtimes import signed

for kind in ("Sum", "Prod", "Max", "Min", "Mean", "L1", "L2"):
    for shape, axes, keep in [
        (IMAGE, [2, 3], True),
        (BATCH, [0, -1], False),
        (TOKENS, [1], True),
        ((3, 2), [0, 1], False),
        ((2, 3, 2, 3, 2), [0, 2, 4], False),
    ]:
        op(4, f"Reduce{kind}", shape, given=[axes], keep_dims=keep)
op(1, "ReduceSum", TOKENS, given=[np.int64([])], keep_dims=False)
op(1, "ReduceMax", INTEGERS, given=[[1]], keep_dims=False)
op(1, "ReduceLogicalAnd", TRUTHS[0], given=[[1]], keep_dims=False)
op(1, "ReduceLogicalOr", TRUTHS[0], given=[[1]], keep_dims=True)
for axis in range(4):
    op(1, "Softmax", BATCH, axis=axis)
    op(3, "CumSum", BATCH, given=[axis], exclusive=axis % 2 == 1, reverse=axis > 1)
op(8, "Softmax", IMAGE, axis=-3)
op(5, "LogSoftmax", signed(TOKENS, 0, -90, 90), axis=1)
op(1, "TopK", TOKENS, given=[1], axis=1, mode="max", sort="value", index_element_type="i32")
op(3, "TopK", TOKENS, given=[1], axis=-1, mode="min", sort="index", index_element_type="i64")
for sort in ("value", "index"):
    op(
        11,
        "TopK",
        TOKENS,
        given=[3],
        axis=2,
        mode="max",
        sort=sort,
        index_element_type="i32",
        stable=False,
    )
for merge in (True, False):
    op(1, "CTCGreedyDecoder", (12, 2, 3), np.float32([[1, 1]] * 7 + [[1, 0]] * 5), ctc_merge_repeated=merge)
    op(
        6,
        "CTCGreedyDecoderSeqLen",
        (2, 12, 3),
        np.int32([12, 7]),
        given=[np.int32(0)][:merge],
        merge_repeated=merge,
        classes_index_type="i32",
        sequence_length_type="i64",
    )
