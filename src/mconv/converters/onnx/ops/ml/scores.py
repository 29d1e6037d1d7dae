"""What classifiers and regressors share: their rows of features, the transforms of their scores, and their labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.loading import tensor_of
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_ZERO_SCORE = 1e-7
_WINITZKI = 0.147  # the constant of the approximate inverse error function that runtimes use


def numbers(b: Importer, op: SourceNode, name: str, dtype: str = "float32") -> Array:
    """A list of numbers, which may be given as a tensor, and may be absent."""
    given = op.get(f"{name}_as_tensor", None) or op.get(name, ())
    with np.errstate(over="ignore"):
        return np.array(tensor_of(given, b.path).array() if isinstance(given, TensorProto) else given, dtype).ravel()


def feature_rows(b: Importer, x: Value) -> Value:
    """One row of floats for each sample. A vector is one sample."""
    shape = (x.shape[0], dims.product(x.shape[1:])) if x.rank > 1 else (1, dims.product(x.shape))
    return b.reshape(b.cast(x, "float32"), shape)


def transform_of(op: SourceNode) -> str:
    return op.choice("post_transform", TRANSFORMS, "NONE")


def transformed(b: Importer, scores: Value, transform: str) -> Value:
    if transform == "PROBIT":
        return _probit(b, scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return b.op(ops.Sigmoid, scores)
    if transform == "SOFTMAX":
        return b.op(ops.Softmax, scores, axis=1)
    is_counted = b.cast(b.apply(ops.Greater, b.op(ops.Abs, scores), _ZERO_SCORE), "float32")
    shares = b.mul(b.op(ops.Softmax, scores, axis=1), is_counted)
    return b.div(shares, b.reduce(ops.ReduceSum, shares, [1]))


def _probit(b: Importer, shares: Value) -> Value:
    x = b.sub(b.mul(shares, 2), 1)
    logarithm = b.op(ops.Log, b.mul(b.sub(1, x), b.add(x, 1)))
    middle = b.add(b.mul(logarithm, 0.5), 2 / (math.pi * _WINITZKI))
    square = b.sub(b.op(ops.Sqrt, b.sub(b.mul(middle, middle), b.div(logarithm, _WINITZKI))), middle)
    return b.mul(b.op(ops.Sign, x), b.op(ops.Sqrt, b.mul(b.clip(square, low=0), 2)))


def for_both_classes(b: Importer, score: Value, transform: str, is_share: bool) -> Value:
    """The scores of two classes from that of the second, which is a share of 1 or else a signed margin."""
    if transform == "PROBIT":
        raise Unsupported("runtimes do not define PROBIT for one score of two classes")
    if is_share and transform != "LOGISTIC":
        return b.concat([b.sub(1, score), score], 1)
    both = b.concat([b.op(ops.Neg, score), score], 1)
    return b.op(ops.Sigmoid, both) if transform == "LOGISTIC" else both


def class_labels(op: SourceNode) -> Sequence[Any]:
    lists = [op.get(f"classlabels_{kind}", ()) for kind in ("strings", "ints", "int64s")]
    if not any(lists):
        raise Unsupported("it has no class labels")
    return next(filter(None, lists))


def best_class(b: Importer, scores: Value) -> Value:
    return b.squeeze(b.op(ops.ArgMax, scores, axis=1), 1)


def is_above(b: Importer, score: Value, threshold: float) -> Value:
    """The index of one of two classes."""
    return b.cast(b.squeeze(b.apply(ops.Greater, score, threshold), 1), "int64")


def labels_at(b: Importer, labels: Sequence[Any], indices: Value) -> Value:
    if isinstance(labels[0], str):
        return b.strings(labels, indices)
    return indices if list(labels) == list(range(len(labels))) else b.gather(b.const(labels, "int64"), indices, 0)
