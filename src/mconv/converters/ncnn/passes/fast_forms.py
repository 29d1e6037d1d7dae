"""Rules that choose a form which is quicker or smaller in ncnn, though not in other runtimes."""

from __future__ import annotations

import numpy as np

from mconv.converters.ncnn.weights import stored_bytes
from mconv.ir import ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.ir.ops.windows import no_pads
from mconv.passes.op_patterns import Add, Conv, Div, Exp, Linear, Mul, Reciprocal
from mconv.passes.patterns import ANY, CONSTANT, X, capture, only_use, optional, rule, splat
from mconv.passes.rules.factors import is_inexact
from mconv.passes.rules.layer_inputs import MAX_SHIFT, is_moderate, may_read, shifted_bias
from mconv.passes.rules.norms import affine_to_batch_norm
from mconv.passes.rules.weights import may_scale

_MIN_BANDED_SIZE, _MAX_BANDED_SIZE = 2**14, 2**20  # elements of a matrix that is worth looking at
_MAX_BAND_ROWS = 64
_BYTES_PER_BAND = 200  # its two layers in the param file
_MAX_BANDED_SHARE = 0.25

_SCALED = only_use(Mul(X, splat("factor")))
_ONE_PLUS_EXP = only_use(Add(Exp(X), 1))


@rule(Reciprocal(_ONE_PLUS_EXP) | Div(capture("dividend"), _ONE_PLUS_EXP))
def fuse_sigmoid(b: Builder, x: Value, dividend: Value | None) -> Value | None:
    """It does not overflow, so it needs no layer without a shader. onnxruntime's would lose the digits near 0."""
    if dividend and not is_inexact(x):
        return None
    negation = x.produced_by(ops.Neg)
    gate = b.op(ops.Sigmoid, negation.x if negation else b.op(ops.Neg, x))
    return b.mul(dividend, gate) if dividend else gate


@rule(Conv(only_use(Add(_SCALED | X, splat("addend"))), CONSTANT, optional(CONSTANT), int8=None))
def shift_to_pad_value(b: Builder, node: ops.Conv, x: Value, factor: float | None, addend: float) -> Value | None:
    """A number that is added before a padded convolution goes into its bias, and its border makes up for that."""
    if x.rank != 4 or x.shape[0] != 1 or not is_inexact(x) or not node.has_plain_pads() or not may_read(node.weight):
        return None
    if factor is not None and not (may_scale(node.weight) and is_moderate(factor)):
        return None
    factor = factor or 1
    if not max(abs(addend), abs(addend / factor)) <= MAX_SHIFT:
        return None
    padded = b.pad(x, node.pads, value=-addend / factor)
    return b.rebuild(node, padded, b.mul(node.weight, factor), shifted_bias(b, node, addend), pads=no_pads(2))


@rule(Linear(X, CONSTANT, optional(ANY), int8=None))
def split_banded_matrix(b: Builder, node: ops.Linear, x: Value) -> Value | None:
    """A filter bank that the source stores without its zeros. Each group of rows keeps only the columns it uses."""
    weight = node.weight
    assert weight.const
    is_scattered = _is_scattered(weight) and _MIN_BANDED_SIZE <= weight.const.size <= _MAX_BANDED_SIZE
    if not is_scattered:
        return None
    matrix = weight.array()
    size, bands = _smallest_bands(matrix)
    if size > _MAX_BANDED_SHARE * matrix.nbytes:
        return None
    parts = [
        b.op(ops.Linear, b.slice(x, -1, columns.start, columns.stop), b.const(matrix[rows, columns].copy()))
        for rows, columns in bands
    ]
    return b.add(b.concat(parts, -1), node.bias or 0)


def _smallest_bands(matrix: Array) -> tuple[int, list[tuple[slice, slice]]]:
    """The bytes that they take, and the rows and columns of each."""
    used = [np.flatnonzero(row).tolist() for row in matrix]
    # For each number of rows, the bytes of the best cut of those, and its last band.
    best: list[tuple[int, slice, slice]] = [(0, slice(0), slice(0))]
    for stop in range(1, len(matrix) + 1):
        options, ends, entries = [], list[int](), 0
        for start in reversed(range(max(stop - _MAX_BAND_ROWS, 0), stop)):
            if row := used[start]:
                ends, entries = [min([row[0], *ends]), max([row[-1], *ends])], entries + len(row)
            left, right = ends or (0, 0)
            size = stored_bytes((stop - start) * (right + 1 - left), entries + 1) + _BYTES_PER_BAND
            options.append((best[start][0] + size, slice(start, stop), slice(left, right + 1)))
        best.append(min(options, key=lambda option: option[0]))
    bands, stop = [], len(matrix)
    while stop:
        bands.append(best[stop][1:])
        stop = bands[-1][0].start
    return best[-1][0], bands[::-1]


def _is_scattered(weight: Value) -> bool:
    return weight.before(ops.Reshape, ops.Transpose).produced_by(ops.Scattering) is not None


# The second set would hide what the first looks for.
RULE_SETS = (fuse_sigmoid, shift_to_pad_value, split_banded_matrix), (affine_to_batch_norm,)
