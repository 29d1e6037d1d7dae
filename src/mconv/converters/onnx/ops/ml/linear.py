"""Linear models and support vector machines."""

from __future__ import annotations

import itertools
import math

import numpy as np

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads
from mconv.converters.onnx.ops.ml.scores import (
    best_class,
    class_labels,
    feature_rows,
    for_both_classes,
    is_above,
    labels_at,
    numbers,
    transform_of,
    transformed,
)
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.support import limits

# Up to this gamma * |vector|^2, squared distances may come from a matrix product. Beyond it, too many digits cancel.
_MAX_EXPONENT = 100
_MIN_SHARE, _COUPLING_ERROR = 1e-7, 0.005  # as in libsvm


def _dense(b: Importer, rows: Value, weights: Array, bias: Array) -> Value:
    return b.op(ops.Linear, rows, b.const(weights, "float32"), b.const(bias, "float32") if bias.size else None)


@reads("ai.onnx.ml.LinearRegressor")
def read_linear_regressor(b: Importer, op: SourceNode, x: Value) -> Value:
    weights = numbers(b, op, "coefficients").reshape(op.get("targets", 1), -1)
    bias = numbers(b, op, "intercepts")
    bias = bias if bias.size == len(weights) else bias[:0]  # onnxruntime ignores any other number of them
    return transformed(b, _dense(b, feature_rows(b, x), weights, bias), transform_of(op))


@reads("ai.onnx.ml.LinearClassifier")
def read_linear_classifier(b: Importer, op: SourceNode, x: Value) -> list[Value]:
    op.ignore("multi_class")  # it tells how the model was trained
    labels, bias, transform = class_labels(op), numbers(b, op, "intercepts"), transform_of(op)
    count = bias.size or len(labels)
    scores = _dense(b, feature_rows(b, x), numbers(b, op, "coefficients").reshape(count, -1), bias)
    if (count, len(labels)) == (1, 2):
        return [labels_at(b, labels, is_above(b, scores, 0)), for_both_classes(b, scores, transform, is_share=True)]
    if count != len(labels) or count == 1:
        raise Unsupported(f"it has {len(labels)} labels for {count} scores")
    return [labels_at(b, labels, best_class(b, scores)), transformed(b, scores, transform)]


def _kernel(b: Importer, op: SourceNode, rows: Value, count: int) -> Value:
    """The kernel of each sample with each of `count` support vectors."""
    kind = op.choice("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"), "LINEAR")
    gamma, offset, degree = op.get("kernel_params", ()) or (0, 0, 0)
    vectors = numbers(b, op, "support_vectors", "float64").reshape(count, -1)
    if kind == "LINEAR":
        return b.op(ops.Linear, rows, b.const(vectors, "float32"))
    if kind == "RBF":
        return b.op(ops.Exp, _scaled_distances(b, rows, vectors, -gamma))
    products = _dense(b, rows, vectors * gamma, np.full(count, offset))
    if kind == "SIGMOID":
        return b.op(ops.Tanh, products)
    if degree != int(degree) or degree < 1:
        return b.apply(ops.Pow, products, degree)
    power = products  # by products, as some runtimes have no power of a negative number
    for _ in range(limits.pieces(int(degree) - 1)):
        power = b.mul(power, products)
    return power


def _scaled_distances(b: Importer, rows: Value, vectors: Array, factor: float) -> Value:
    """`factor` times the squared distance of each sample from each vector."""
    centre = vectors.mean(axis=0).astype("float32")
    squares = ((vectors - centre) ** 2).sum(axis=1)
    if abs(factor) * squares.max() > _MAX_EXPONENT:
        differences = b.sub(b.unsqueeze(rows, 1), vectors)
        return b.mul(b.reduce(ops.ReduceSumSquare, differences, [2], keepdims=False), factor)
    centred = b.sub(rows, centre)
    own = b.mul(b.reduce(ops.ReduceSumSquare, centred, [1]), factor)
    return b.add(_dense(b, centred, -2 * factor * (vectors - centre), factor * squares), own)


def _without_vectors(b: Importer, op: SourceNode, rows: Value, count: int) -> Value:
    op.ignore("kernel_type", "kernel_params", "support_vectors")
    return _dense(b, rows, numbers(b, op, "coefficients").reshape(count, -1), np.full(count, numbers(b, op, "rho")[0]))


@reads("ai.onnx.ml.SVMRegressor")
def read_svm_regressor(b: Importer, op: SourceNode, x: Value) -> Value:
    transform_of(op)  # onnxruntime applies none
    if count := op.get("n_supports", 0):
        weights, bias = numbers(b, op, "coefficients")[None, :count], numbers(b, op, "rho")[:1]
        y = _dense(b, _kernel(b, op, feature_rows(b, x), count), weights, bias)
    else:
        y = _without_vectors(b, op, feature_rows(b, x), 1)
    return b.where(b.apply(ops.Greater, y, 0), 1, -1) if op.get("one_class", 0) else y


@reads("ai.onnx.ml.SVMClassifier")
def read_svm_classifier(b: Importer, op: SourceNode, x: Value) -> list[Value]:
    labels, counts, transform = class_labels(op), op.get("vectors_per_class", ()), transform_of(op)
    slopes, offsets, rows = numbers(b, op, "prob_a"), numbers(b, op, "prob_b"), feature_rows(b, x)
    if not sum(counts):
        return _classify_without_vectors(b, op, rows)
    if len(counts) != len(labels) or len(labels) < 2:
        raise Unsupported(f"it has {len(labels)} labels and the vectors of {len(counts)} classes")
    limits.table(len(labels) ** 2 * max(sum(counts), len(labels) ** 2) // 2)
    # Each pair of classes has a decision, which is a vote for the first if it is positive.
    pairs = list(itertools.combinations(range(len(labels)), 2))
    coefficients = numbers(b, op, "coefficients").reshape(-1, sum(counts))
    owners = np.repeat(np.arange(len(labels)), counts)
    weights = np.array([coefficients[j - 1] * (owners == i) + coefficients[i] * (owners == j) for i, j in pairs])
    decisions = _dense(b, _kernel(b, op, rows, sum(counts)), weights, numbers(b, op, "rho")[: len(pairs)])
    firsts, seconds = (np.eye(len(labels))[:, side] for side in np.transpose(pairs))
    votes = _dense(b, b.cast(b.apply(ops.Greater, decisions, 0), "float32"), firsts - seconds, seconds.sum(axis=1))
    label = labels_at(b, labels, best_class(b, votes))
    if slopes.size:
        shares = b.clip(b.op(ops.Sigmoid, b.sub(b.mul(decisions, -slopes), offsets)), _MIN_SHARE, 1 - _MIN_SHARE)
        return [label, transformed(b, _coupled(b, shares, pairs, len(labels)), transform)]
    if len(labels) == 2:
        return [label, for_both_classes(b, decisions, transform, is_share=transform != "NONE")]
    return [label, transformed(b, decisions, transform)]


def _classify_without_vectors(b: Importer, op: SourceNode, rows: Value) -> list[Value]:
    labels = class_labels(op)
    scores = _without_vectors(b, op, rows, len(labels))
    index = best_class(b, scores)
    if len(labels) == 2 and not op.get("prob_a", ()):
        peak = b.reduce(ops.ReduceMax, scores, [1])
        index = b.op(ops.Max, index, is_above(b, peak, 0.5 if numbers(b, op, "coefficients").min() >= 0 else 0))
    return [labels_at(b, labels, index), transformed(b, scores, transform_of(op))]


def _coupled(b: Importer, shares: Value, pairs: list[tuple[int, int]], count: int) -> Value:
    """The probabilities of the classes from those within each pair, by the method of Wu, Lin and Weng.

    It lowers p.T @ Q @ p class by class. libsvm stops well short of the minimum, so its very steps are taken.
    """
    first, second = np.transpose(pairs)
    places = np.zeros((count, count, len(pairs)))
    places[first, second, np.arange(len(pairs))] = 1
    lower = places.transpose(1, 0, 2)
    # wins[i, j] is the probability of class i against class j.
    flat = _dense(b, shares, (places - lower).reshape(count**2, -1), lower.sum(axis=2).ravel())
    wins = b.reshape(flat, (shares.shape[0], count, count))
    diagonal = b.reduce(ops.ReduceSumSquare, wins, [1])
    q = b.sub(b.mul(diagonal, np.eye(count)), b.mul(wins, b.transpose(wins, (0, 2, 1))))

    def residuals(p: Value) -> Value:
        product = b.op(ops.MatMul, p, q)
        return b.sub(b.reduce(ops.ReduceSum, b.mul(p, product), [2]), product)

    p = b.full(diagonal.shape, 1 / count)
    # On random shares, libsvm needs at most 2 sweeps for two classes, 4 for six, and 7 for 26.
    for _ in range(2 + math.ceil(1.5 * math.log2(count))):
        errors = residuals(p)
        worst = b.reduce(ops.ReduceMax, b.op(ops.Abs, errors), [2])
        rates = b.div(b.cast(b.apply(ops.Greater, worst, _COUPLING_ERROR / count), "float32"), diagonal)
        for index, unit in enumerate(np.eye(count)):
            p = b.add(p, b.mul(b.mul(residuals(p) if index else errors, rates), unit))
            p = b.div(p, b.reduce(ops.ReduceSum, p, [2]))
    return b.squeeze(p, 1)
