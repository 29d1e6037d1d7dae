"""Ensembles of decision trees: their attributes, and what becomes of the leaves that they reach."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mconv.converters.onnx.importer import Importer, SourceNode, reads
from mconv.converters.onnx.ops.ml.forest import MEMBER, MODES, Forest, reached_leaves
from mconv.converters.onnx.ops.ml.scores import (
    TRANSFORMS,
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

    def where_voted(self, scores: Value, other: float) -> Value:
        """The scores of the targets for which some leaf has voted, and `other` for the rest."""
        if self.has_vote.all(axis=1).any(axis=0).all():
            return scores
        counts = self.total(np.ones(self.votes.weights.size))
        return self.b.where(self.b.apply(ops.Greater, counts, 0.5), scores, other)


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
    return _Reached(b, forest, _Votes(~voters[is_leaf], targets[is_leaf], weights[is_leaf], count), x)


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
        return _two_classes(b, op, reached.votes, scores)
    if base.size:
        scores = b.add(scores, np.pad(base, (0, len(labels) - base.size)))
    # A class without a vote has the score 0, but is never chosen.
    may_lead = base.size < len(labels) and reached.votes.weights.min() <= 0
    index = best_class(b, reached.where_voted(scores, LOWEST) if may_lead else scores)
    return [labels_at(b, labels, index), transformed(b, scores, transform)]


def _two_classes(b: Importer, op: SourceNode, votes: _Votes, scores: Value) -> list[Value]:
    """Most exporters give one score, which is that of the second class although they list it for the first."""
    labels, base, transform = class_labels(op), numbers(b, op, "base_values"), transform_of(op)
    has_second, is_share = votes.targets.max() == 1, bool(votes.weights.min() >= 0)
    if base.size == 2 and has_second:
        scores = b.mul(b.add(b.slice(scores, 1, 0, 1), base[1]), np.array([-1, 1]))
    elif base.size:
        scores = b.add(scores, np.pad(base, (0, 2 - base.size)))
    deciding = b.slice(scores, 1, int(has_second), int(has_second) + 1)
    if votes.targets.min() == votes.targets.max():
        label = labels_at(b, labels, is_above(b, deciding, 0.5 if is_share else 0))
    else:  # onnxruntime then gives 0 and 1, whatever numbers the classes have
        label = labels_at(b, labels if isinstance(labels[0], str) else (0, 1), is_above(b, deciding, 0))
    if has_second or base.size == 2:
        return [label, transformed(b, scores, transform)]
    return [label, for_both_classes(b, deciding, transform, is_share)]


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
    return transformed(b, scores, TRANSFORMS[op.choice("post_transform", range(len(TRANSFORMS)), 0)])
