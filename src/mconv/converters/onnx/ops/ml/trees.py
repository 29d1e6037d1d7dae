"""Ensembles of decision trees: their attributes, and what becomes of the leaves that they reach."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mconv.converters.onnx.importer import Importer, SourceNode
from mconv.converters.onnx.ops import reads
from mconv.converters.onnx.ops.ml.forest import MEMBER, MODES, Forest, reached_leaves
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
from mconv.ir.ops.windows import LOWEST
from mconv.support import limits

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
# As onnxruntime numbers them. The standard has SOFTMAX before LOGISTIC.
_NUMBERED_TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")


@dataclass
class _Votes:
    """What the leaves add to the scores: each entry has a leaf, one of `count` targets, and a weight."""

    leaves: Array
    targets: Array
    weights: Array
    count: int


class _Reached:
    """The leaves that the samples reach."""

    def __init__(self, b: Importer, forest: Forest, votes: _Votes, x: Value) -> None:
        if not forest.roots.size or not votes.targets.size:
            raise Unsupported("it has no trees")
        if not 0 <= votes.targets.min() <= votes.targets.max() < votes.count:
            raise Unsupported(f"its leaves vote for more than its {votes.count} targets")
        self.b, self.votes = b, votes
        self.places, self.leaves = reached_leaves(b, forest, feature_rows(b, x))
        self.has_vote = self._table(np.add, np.ones(votes.weights.size), 0) > 0

    def _table(self, combine: np.ufunc, weights: Array, fill: float) -> Array:
        """The weights as (trees, places of leaves, targets)."""
        count = int(max(self.leaves.max(), self.votes.leaves.max())) + 1
        limits.table(max(count, self.leaves.size) * self.votes.count)
        table = np.full((count, self.votes.count), fill, "float32")
        combine.at(table, (self.votes.leaves, self.votes.targets), weights)
        return table[self.leaves]

    def _of_each_tree(self, table: Array) -> Value:
        """(trees, samples, targets)"""
        b = self.b
        places = b.expand(b.unsqueeze(self.places, 2), (*self.places.shape, table.shape[2]))
        return b.op(ops.GatherElements, b.const(table, "float32"), places, axis=1)

    def total(self, weights: Array) -> Value:
        b, table, serves = self.b, self._table(np.add, weights, 0), self.has_vote.any(axis=1)
        if serves.sum(axis=1).max() > 1:
            return b.reduce(ops.ReduceSum, self._of_each_tree(table), [0], keepdims=False)
        # Each tree serves one target, as in boosting.
        values = b.op(ops.GatherElements, b.const(table.sum(axis=2), "float32"), self.places, axis=1)
        return b.op(ops.Linear, b.transpose(values, (1, 0)), b.const(serves.T, "float32"))

    def aggregate(self, kind: str) -> Value:
        b, weights = self.b, self.votes.weights
        if kind in ("SUM", "AVERAGE"):
            return b.div(self.total(weights), len(self.leaves) if kind == "AVERAGE" else 1)
        sign = 1 if kind == "MAX" else -1
        peaks = self._of_each_tree(self._table(np.maximum, sign * weights, LOWEST))
        peak = b.reduce(ops.ReduceMax, peaks, [0], keepdims=False)
        return b.mul(b.where(b.apply(ops.Greater, peak, LOWEST), peak, 0), sign)  # 0 without any vote

    def is_always_voted(self) -> Array:
        """For each target, whether some tree votes for it at every leaf."""
        return np.asarray(self.has_vote.all(axis=1).any(axis=0))

    @cached_property
    def is_voted(self) -> Value:
        """For each sample and target, whether some leaf has voted."""
        return self.b.apply(ops.Greater, self.total(np.ones(self.votes.weights.size)), 0.5)

    def where_voted(self, scores: Value, other: float) -> Value:
        """The scores of the targets for which some leaf has voted, and `other` for the rest."""
        return scores if self.is_always_voted().all() else self.b.where(self.is_voted, scores, other)

    def choose(self, target: int, voted: Callable[[], Value], other: Callable[[], Value]) -> Value:
        """The first for the samples at which some leaf has voted for a target, and else the second."""
        if self.is_always_voted()[target]:
            return voted()
        if target not in self.votes.targets:
            return other()
        return self.b.where(self.b.slice(self.is_voted, 1, target, target + 1), voted(), other())


def _integers(b: Importer, op: SourceNode, name: str) -> Array:
    return numbers(b, op, name, "int64")


def _missing_is_true(b: Importer, op: SourceNode, count: int) -> Array:
    op.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")  # they are hints for speed
    given = _integers(b, op, "nodes_missing_value_tracks_true")
    return np.pad(given, (0, count - given.size)) != 0


def _listed_trees(b: Importer, op: SourceNode, x: Value, prefix: str, count: int) -> _Reached:
    """For the older ops, in which leaves are nodes too, and a node is named by its tree and its number there."""
    trees = _integers(b, op, "nodes_treeids")
    names, kinds = np.unique(op.get("nodes_modes"), return_inverse=True)
    if unknown := set(names.tolist()) - {*MODES[:MEMBER], "LEAF"}:
        raise Unsupported(f"mconv does not handle its mode {min(unknown)}")
    modes = np.array([MODES.index(name) if name in MODES else -1 for name in names])[kinds]
    is_test = modes >= 0
    references = np.where(is_test, np.cumsum(is_test) - 1, ~(np.cumsum(~is_test) - 1))
    keys = trees * 2**32 + _integers(b, op, "nodes_nodeids")
    order = np.argsort(keys, kind="stable")

    def find(owners: Array, nodes: Array) -> Array:
        wanted = owners * 2**32 + nodes
        found = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), keys.size - 1)]
        if (keys[found] != wanted).any():
            raise Unsupported("its trees refer to a node that they lack")
        return references[found]

    forest = Forest(
        references[np.sort(np.unique(trees, return_index=True)[1])],
        _integers(b, op, "nodes_featureids")[is_test],
        modes[is_test],
        numbers(b, op, "nodes_values")[is_test],
        find(trees[is_test], _integers(b, op, "nodes_truenodeids")[is_test]),
        find(trees[is_test], _integers(b, op, "nodes_falsenodeids")[is_test]),
        _missing_is_true(b, op, trees.size)[is_test],
        {},
    )
    voters = find(_integers(b, op, f"{prefix}_treeids"), _integers(b, op, f"{prefix}_nodeids"))
    targets, weights = _integers(b, op, f"{prefix}_ids"), numbers(b, op, f"{prefix}_weights")
    is_leaf = voters < 0
    votes = _Votes(~voters[is_leaf], targets[is_leaf], weights[is_leaf], count)
    if count == 1 and not votes.targets.any():
        votes = _one_for_each_leaf(votes, numbers(b, op, "nodes_values")[~is_test])
    return _Reached(b, forest, votes, x)


def _one_for_each_leaf(votes: _Votes, values: Array) -> _Votes:
    """With one target, onnxruntime takes a leaf's first weight, and for lack of any the value of its node."""
    leaves, first = np.unique(votes.leaves, return_index=True)
    values[leaves] = votes.weights[first]
    return _Votes(np.arange(values.size), np.zeros(values.size, "int64"), values, 1)


@reads("ai.onnx.ml.TreeEnsembleRegressor")
def read_tree_regressor(b: Importer, op: SourceNode, x: Value) -> Value:
    reached, base = _listed_trees(b, op, x, "target", op.get("n_targets")), numbers(b, op, "base_values")
    scores = reached.aggregate(op.choice("aggregate_function", _AGGREGATES, "SUM"))
    return transformed(b, reached.where_voted(b.add(scores, base), 0) if base.any() else scores, transform_of(op))


@reads("ai.onnx.ml.TreeEnsembleClassifier")
def read_tree_classifier(b: Importer, op: SourceNode, x: Value) -> list[Value]:
    labels, base, transform = class_labels(op), numbers(b, op, "base_values"), transform_of(op)
    if len(labels) < 2:
        raise Unsupported("it has only one class")
    reached = _listed_trees(b, op, x, "class", len(labels))
    scores = reached.aggregate("SUM")
    if len(labels) == 2:
        return _two_classes(b, op, reached, scores)
    if base.size:
        scores = b.add(scores, np.pad(base, (0, len(labels) - base.size)))
    # A class without a vote has the score 0, but is never chosen.
    may_lead = base.size < len(labels) and reached.votes.weights.min() <= 0
    index = best_class(b, reached.where_voted(scores, LOWEST) if may_lead else scores)
    return [labels_at(b, labels, index), transformed(b, scores, transform)]


def _two_classes(b: Importer, op: SourceNode, reached: _Reached, sums: Value) -> list[Value]:
    """Most exporters give one score, which is that of the second class although they list it for the first.

    onnxruntime tells that from two scores sample by sample: by whether a leaf has voted for the second class.
    """
    labels, base, transform = class_labels(op), numbers(b, op, "base_values"), transform_of(op)
    has_one_target = np.ptp(reached.votes.targets) == 0
    is_share = bool(has_one_target and reached.votes.weights.min() >= 0)
    if base.size == 1 and not has_one_target and not reached.is_always_voted()[1]:
        raise Unsupported("runtimes do not define one base value where only some leaves vote for the second class")
    own, second = b.slice(sums, 1, 0, 1), b.slice(sums, 1, 1, 2)
    zeros = b.full(own.shape, 0)
    first = reached.choose(0, lambda: b.add(own, base[:1]), lambda: zeros) if base.size else own
    if base.size == 2:
        second = b.add(own, base[1:])
        opposite = reached.choose(0, lambda: b.op(ops.Neg, second), lambda: zeros)
        both = reached.choose(1, lambda: b.concat([opposite, second], 1), lambda: b.concat([first, zeros], 1))
        scores = transformed(b, both, transform)
    else:
        scores = reached.choose(
            1,
            lambda: transformed(b, b.concat([first, second], 1), transform),
            lambda: for_both_classes(b, first, transform, is_share),
        )
    if not has_one_target and not isinstance(labels[0], str):
        labels = (0, 1)  # whatever numbers the classes have
    deciding = reached.choose(1, lambda: second, lambda: first)
    return [labels_at(b, labels, is_above(b, deciding, 0.5 if is_share else 0)), scores]


@reads("ai.onnx.ml.TreeEnsemble")
def read_tree_ensemble(b: Importer, op: SourceNode, x: Value) -> Value:
    def branches(side: str) -> Array:
        nodes = _integers(b, op, f"nodes_{side}nodeids")
        return np.where(_integers(b, op, f"nodes_{side}leafs") != 0, ~nodes, nodes)

    modes, listed = _integers(b, op, "nodes_modes"), numbers(b, op, "membership_values")
    if not set(modes.tolist()) <= set(range(len(MODES))):
        raise Unsupported(f"mconv does not handle its mode {modes.max()}")
    sets = [part[~np.isnan(part)].tolist() for part in np.split(listed, np.flatnonzero(np.isnan(listed)))]
    forest = Forest(
        _integers(b, op, "tree_roots"),
        _integers(b, op, "nodes_featureids"),
        modes,
        numbers(b, op, "nodes_splits"),
        branches("true"),
        branches("false"),
        _missing_is_true(b, op, modes.size),
        {test: sets[at] for at, test in enumerate(np.flatnonzero(modes == MEMBER).tolist())},
    )
    targets = _integers(b, op, "leaf_targetids")
    votes = _Votes(np.arange(targets.size), targets, numbers(b, op, "leaf_weights"), op.get("n_targets"))
    scores = _Reached(b, forest, votes, x).aggregate(_AGGREGATES[op.choice("aggregate_function", range(4), 1)])
    return transformed(b, scores, _NUMBERED_TRANSFORMS[op.choice("post_transform", range(5), 0)])
