"""Decision trees as tables, and the walk through all of them at once, one level at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mconv.converters.onnx.importer import Importer
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.support import limits

# The tests of a feature, in the order of their numbers.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(MODES))
_FLOATS = np.finfo("float32")
_MAX_EXACT_MEMBER = 30  # for a set with any other number, onnxruntime cuts the fraction off the feature


@dataclass
class Forest:
    """All arrays but `roots` have an entry for each test. A root or a branch is a test, or ~leaf if it is negative."""

    roots: Array
    features: Array
    modes: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    members: dict[int, list[float]]  # of the tests of the mode MEMBER


def reached_leaves(b: Importer, forest: Forest, rows: Value) -> tuple[Value, Array]:
    """The place of the leaf that each tree gives each sample, as (trees, samples), and the leaf at each place.

    The second has a row for each tree, which is filled up with its first leaf.
    """
    columns, features, thresholds, branches = _as_comparisons(b, forest, rows)
    levels = list(_levels(forest.roots, branches))
    trees = np.arange(len(forest.roots))
    ends = [(np.repeat(owners, 2), branches[tests].ravel()) for owners, tests in levels] + [(trees, forest.roots)]
    owners, nodes = (np.concatenate(side) for side in zip(*ends))
    leaves = _Places(owners[nodes < 0], nodes[nodes < 0], len(trees))
    # Place 0 of each level is for the trees that have reached their leaf, and leads to place 0 of the next.
    places = [_Places(owners, tests, len(trees), first=1) for owners, tests in levels]
    shape = (len(trees), rows.shape[0])
    reached = b.const(leaves.of(trees, forest.roots)[:, None], "int32")
    place = b.const((forest.roots >= 0)[:, None], "int32")

    def pick(table: Array, dtype: str, indices: Value) -> Value:
        return b.op(ops.GatherElements, b.const(table, dtype), indices, axis=1)

    for depth, (owners, tests) in enumerate(levels):
        here, after = places[depth], branches[tests]
        steps = -leaves.of(owners[:, None], after)
        if depth + 1 < len(levels):
            steps += places[depth + 1].of(owners[:, None], after)
        feature = pick(here.table(owners, tests, features[tests]), "int32", place)
        values = b.op(ops.GatherElements, columns, b.expand(feature, shape), axis=0)
        is_above = b.op(ops.Greater, values, pick(here.table(owners, tests, thresholds[tests]), "float32", place))
        branch = b.add(b.cast(is_above, "int32"), b.mul(place, 2))
        step = pick(here.table(owners, tests, steps).reshape(len(trees), -1), "int32", branch)
        place = b.apply(ops.Max, step, 0)
        reached = b.add(reached, b.sub(place, step))
    return b.expand(reached, shape), ~leaves.entries()


class _Places:
    """A numbering of some nodes within each tree, from `first` on."""

    def __init__(self, trees: Array, nodes: Array, count: int, first: int = 0) -> None:
        self.keys, self.first = np.unique(self._key(trees, nodes)), first
        self.starts = np.searchsorted(self.keys, self._key(np.arange(count + 1), np.array(-(2**31))))
        self.width = int(np.diff(self.starts).max()) + first
        limits.table(count * self.width)

    @staticmethod
    def _key(trees: Array, nodes: Array) -> Array:
        return trees.astype("int64") * 2**32 + nodes + 2**31

    def of(self, trees: Array, nodes: Array) -> Array:
        """The places of nodes, and 0 for those that have none."""
        keys = self._key(trees, nodes)
        found = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[found] == keys, found - self.starts[trees] + self.first, 0)

    def table(self, trees: Array, nodes: Array, values: Array) -> Array:
        """A row for each tree, with the values of these nodes at their places and zeros elsewhere."""
        table = np.zeros((len(self.starts) - 1, self.width, *values.shape[1:]), values.dtype)
        table[trees, self.of(trees, nodes)] = values
        return table

    def entries(self) -> Array:
        starts, ends = self.starts[:-1, None], self.starts[1:, None]
        positions = starts + np.arange(self.width)
        return self.keys[np.where(positions < ends, positions, starts)] % 2**32 - 2**31


def _levels(roots: Array, branches: Array) -> Iterator[tuple[Array, Array]]:
    """For each depth, the tests there and the tree of each. Branches may join again."""
    owners, nodes, total = np.arange(len(roots)), roots, 0
    for depth in range(len(branches) + 1):
        owners, nodes = np.divmod(np.unique((owners * len(branches) + nodes)[nodes >= 0]), max(len(branches), 1))
        if not nodes.size:
            return
        limits.pieces(depth)
        total = limits.table(total + nodes.size)
        yield owners, nodes
        owners, nodes = np.repeat(owners, 2), branches[nodes].ravel()
    raise Unsupported("its trees have a cycle")


def _just_below(numbers: Array) -> Array:
    """The next smaller floats, without the subnormal ones, which runtimes take for 0."""
    below = np.nextafter(numbers, np.float32(-np.inf))
    return np.where(np.abs(below) < _FLOATS.tiny, np.where(numbers > 0, 0, -_FLOATS.tiny), below).astype("float32")


def _as_comparisons(b: Importer, forest: Forest, rows: Value) -> tuple[Value, Array, Array, Array]:
    """Each test as "column > threshold": the columns as (columns, samples), and each test's column, threshold and
    branches if not and if so.

    NaN is above nothing. So where it belongs on the side of the high values, the test is one of the negated feature.
    """
    modes, is_category = forest.modes, forest.modes >= EQ
    true_is_high = np.isin(modes, (GT, GTE, EQ, MEMBER))
    thresholds = np.where(np.isin(modes, (LT, GTE)), _just_below(forest.thresholds), forest.thresholds)
    is_negated = ~is_category & (forest.missing_is_true == true_is_high)
    thresholds = np.where(is_negated, _just_below(-thresholds), thresholds).clip(_FLOATS.min, _FLOATS.max)
    branches = np.stack([forest.if_false, forest.if_true], 1)
    branches = np.where((true_is_high != is_negated)[:, None], branches, branches[:, ::-1])
    count = int(forest.features.max(initial=0)) + 1
    if forest.features.min(initial=0) < 0 or dims.at_most(rows.shape[1] + 1, count):
        raise Unsupported(f"its trees test features that are not among the {rows.shape[1]} of its input")
    columns = [b.transpose(b.slice(rows, 1, 0, count), (1, 0))]
    features = forest.features + count * is_negated
    if is_negated.any():
        columns.append(b.op(ops.Neg, columns[0]))
    if is_category.any():
        tests = np.flatnonzero(is_category)
        memberships, chosen = _memberships(b, forest, tests, columns[0], branches)
        features[tests], thresholds[tests] = count * len(columns) + chosen, 0.5
        columns.append(memberships)
    joined = b.concat(columns, 0)
    # OpenVINO takes NaN for greater than any number. ncnn needs the test only to know that NaN must arrive here.
    if b.form.guards_comparisons or forest.missing_is_true.any() or is_category.any():
        joined = b.where(b.op(ops.IsNaN, joined), float(_FLOATS.min), joined)
    return joined, features, thresholds, branches


def _memberships(b: Importer, forest: Forest, tests: Array, columns: Value, branches: Array) -> tuple[Value, Array]:
    """A column of 0 and 1 for each set of categories that these tests ask about, and the column of each test.

    Exporters write a set as a chain of tests with one branch in common. `branches` is changed to skip the chains.
    """

    def question(test: int) -> tuple[int, bool, bool]:
        counts_missing = bool(forest.missing_is_true[test] and forest.modes[test] != NEQ)
        truncates = not all(0 <= member <= _MAX_EXACT_MEMBER for member in forest.members.get(test, ()))
        return int(forest.features[test]), counts_missing, truncates

    sets: dict[tuple[tuple[int, bool, bool], frozenset[float]], int] = {}
    chosen, original = [], branches.tolist()
    for test in tests.tolist():
        members: set[float] = set()
        link, seen = test, set()
        while link >= 0 and link not in seen and forest.modes[link] >= EQ:
            if question(link) != question(test) or original[link][1] != original[test][1]:
                break
            members.update(forest.members.get(link, [forest.thresholds[link]]))
            seen.add(link)
            link = original[link][0]
        branches[test, 0] = link
        chosen.append(sets.setdefault((question(test), frozenset(members)), len(sets)))
    singles = sorted({(*asked, member) for asked, members in sets for member in members})
    features, counts_missing, truncates, values = (np.array(part) for part in zip(*singles))
    compared = picked = b.gather(columns, features, 0)
    if truncates.any():
        both = b.concat([columns, b.op(ops.Trunc, columns)], 0)
        compared = b.gather(both, features + truncates * columns.shape[0], 0)
    matches = b.op(ops.Equal, compared, b.const(values[:, None], "float32"))
    if counts_missing.any():
        matches = b.op(ops.Or, matches, b.op(ops.And, b.op(ops.IsNaN, picked), b.const(counts_missing[:, None])))
    limits.table(len(sets) * len(singles))
    places, matrix = {single: place for place, single in enumerate(singles)}, np.zeros((len(sets), len(singles)))
    for row, (asked, own) in enumerate(sets):
        matrix[row, [places[*asked, member] for member in own]] = 1
    return b.op(ops.MatMul, b.const(matrix, "float32"), b.cast(matches, "float32")), np.array(chosen)
