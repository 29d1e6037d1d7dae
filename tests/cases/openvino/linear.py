"""Matrices and normalisation."""

import itertools

import numpy as np
from openvino import opset16 as ops

from cases.openvino.table import BATCH, IMAGE, TOKENS, TRUTHS, case, op
from helpers.ir_models import make, weights
from helpers.runtimes import signed

for left, right in [
    ((5,), (5,)),
    ((3, 5), (5,)),
    ((5,), (2, 5, 4)),
    ((2, 3, 5), (5, 4)),
    ((2, 1, 3, 5), (4, 5, 6)),
    ((2, 1, 3, 2, 5), (4, 1, 5, 6)),
]:
    op(1, "MatMul", left, right, transpose_a=False, transpose_b=False)
op(1, "MatMul", (2, 5, 3), (2, 4, 5), transpose_a=True, transpose_b=True)
for shape in (6,), (1, 6), (3, 6), TOKENS:
    case(f"dense {shape}", lambda x: ops.relu(ops.add(ops.matmul(x, weights(4, 6), False, True), weights(4))), shape)
    case(f"scaled dense {shape}", lambda x: ops.multiply(ops.matmul(x, weights(6, 4), False, False), weights(4)), shape)
for equation, shapes in {
    "ab,bc": [(3, 5), (5, 4)],
    "...ij,...jk->...ki": [(2, 3, 5), (4, 1, 5, 2)],
    "aab->ba": [(3, 3, 2)],
    "ab,bc,cd->da": [(2, 3), (3, 4), (4, 5)],
}.items():
    op(7, "Einsum", *shapes, equation=equation)
HEADS = (2, 3, 5, 6), (2, 3, 7, 6), (2, 3, 7, 4)
op(13, "ScaledDotProductAttention", *HEADS, causal=False)
op(13, "ScaledDotProductAttention", *HEADS, causal=True)
op(13, "ScaledDotProductAttention", *HEADS, (2, 1, 1, 7), given=[0.3], causal=False)
op(13, "ScaledDotProductAttention", *HEADS, TRUTHS[1] | np.eye(5, 7, dtype=bool), causal=False)
op(13, "ScaledDotProductAttention", HEADS[0], (2, 1, 7, 6), (2, 1, 7, 4), causal=False)
STATISTICS = [weights(4, seed=1), weights(4, seed=2), weights(4, seed=3), weights(4, low=0.5)]
for shape in IMAGE, BATCH, (3, 4), (1, 4, 3, 5, 2):
    op(5, "BatchNormInference", shape, given=STATISTICS, epsilon=0.01)
case(
    "BatchNormInference-1",
    lambda x: make(
        1,
        "BatchNormInference",
        weights(4, seed=1),
        weights(4, seed=2),
        x,
        weights(4),
        weights(4, low=0.5),
        epsilon=0.01,
    ),
    IMAGE,
)
for shape in IMAGE, BATCH:
    op(12, "GroupNormalization", shape, given=STATISTICS[:2], num_groups=2, epsilon=0.01)
    op(1, "LRN", shape, given=[[1]], alpha=0.5, beta=0.75, bias=2.0, size=3)
for axes, mode in itertools.product(([-1], [2, 3], [1, 2, 3], [1]), ("INSIDE_SQRT", "OUTSIDE_SQRT")):
    op(6, "MVN", BATCH, given=[axes], normalize_variance=True, eps=0.1, eps_mode=mode)
op(6, "MVN", IMAGE, given=[[2, 3]], normalize_variance=False, eps=0.1, eps_mode="INSIDE_SQRT")
for across in (True, False):
    op(2, "MVN", IMAGE, across_channels=across, normalize_variance=True, eps=0.1)
for mode in ("add", "max"):
    op(1, "NormalizeL2", BATCH, given=[[1]], eps=3.0, eps_mode=mode)
op(1, "GRN", IMAGE, bias=0.5)
op(1, "LRN", IMAGE, given=[[2, 3]], alpha=0.5, beta=0.75, bias=2.0, size=3)
for rows, is_adjoint in (1, False), (2, False), (3, True), (4, False):
    op(14, "Inverse", signed((2, rows, rows)) + 4 * np.eye(rows, dtype="float32"), adjoint=is_adjoint)
