"""The rule for what an ArgMax or a TopK picks: entries with tied scores may change places, but keep their values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from mconv.checker.compare import measures
from mconv.checker.compare.dense import compare_dense
from mconv.checker.compare.judgement import Judgement
from mconv.checker.compare.measures import SIGMOID_NOISE
from mconv.checker.specs import Array, Choice, Tolerance

_BEYOND_COPIES = 1.5  # the target is one more draw, whose worst label is the worst of all in one case of nine


def compare_selections(
    wanted: Sequence[Array],
    got: Sequence[Array],
    tolerance: Tolerance,
    perturbed: Sequence[Sequence[Array]],
    scores: Sequence[tuple[Choice, Sequence[Array]]],
) -> Judgement:
    """`scores` has, for each choice behind the output, what it picked from in each sample of the source."""
    aligned, copies, tied = [], [], []
    for case, want in enumerate(wanted):
        own = perturbed[case] if perturbed else []
        selections = [_Selection(pick, each[case], want, tolerance, own) for pick, each in scores if each[case].size]
        aligned.append(_in_order(got[case], selections))
        copies.append([_in_order(copy, selections) for copy in own])
        tied.append(reduce(np.logical_or, (each.open_entries(got[case]) for each in selections), np.zeros((), bool)))
    return compare_dense(wanted, aligned, tolerance, copies if perturbed else (), tied)


def _in_order(result: Array, selections: Sequence[_Selection]) -> Array:
    for selection in selections:
        result = selection.in_source_order(result)
    return result


class _Selection:
    """One choice in one sample. `ranked` has a row for each list of candidates, with the best scores first."""

    def __init__(self, choice: Choice, scores: Array, want: Array, tolerance: Tolerance, copies: Sequence[Array]):
        self.choice, self.want, self.limit = choice, want, measures.relative_limit(tolerance)
        self.is_rounded, self.is_wide = tolerance.compute_precision == "int8", tolerance.uses_cosine
        self.is_exact = scores.dtype.kind != "f" and not self.is_rounded
        self.is_probability = tolerance.compute_precision == "fp32" and measures.is_probability(scores)
        scores = np.moveaxis(measures.as_floats(scores), choice.axis, -1)
        self.scores = scores.reshape(-1, scores.shape[-1]) * (1 if choice.largest else -1)
        self.ranked = -np.sort(-self.scores)[:, : choice.count + 1]
        self.count = min(choice.count, self.scores.shape[-1])
        # Indices show little of the noise of quantised scores. The worst pick of any copy does.
        picks = [self._entries(copy) for copy in copies if tolerance.is_noisy and choice.is_output]
        losses = (self.ranked[:, : self.count] - self._scores_at(each[..., 0]) for each in picks if each is not None)
        self.noise = _BEYOND_COPIES * max((float(np.abs(each).max()) for each in losses), default=0) + SIGMOID_NOISE

    def _scores_at(self, indices: Array) -> Array:
        return np.take_along_axis(self.scores, np.clip(indices, 0, self.scores.shape[-1] - 1).astype("int64"), -1)

    def _are_tied(self, first: Array, second: Array) -> Array:
        """Scores that a clamp has made equal are equal in every runtime, and then the standard says which wins."""
        if self.is_exact:
            return np.zeros(np.broadcast(first, second).shape, bool)
        size = np.abs(first)
        if self.is_probability:  # near 1, a sigmoid shrinks the error of its input as it does near 0
            size = np.minimum(size, np.abs(1 - size))
        if self.is_rounded:  # the error of a level does not shrink with the score
            size = np.maximum(size, 10 * self.scores.std(-1, keepdims=True).reshape(-1, *[1] * (first.ndim - 1)))
        is_clamped = (first == second) & np.isin(first * (1 if self.choice.largest else -1), self.choice.clamps)
        return (np.abs(first - second) <= self.limit * size + self.noise) & ~is_clamped

    def _entries(self, result: Array) -> Array | None:
        """As (lists, entries, the values of an entry), if each entry of the output belongs to one pick."""
        lists, axis = len(self.scores), self.choice.entry_axis
        if axis is None or result.shape != self.want.shape or result.size % (lists * self.count):
            return None
        if self.count == 1:
            return result.reshape(lists, 1, 1) if result.size == lists else None
        if axis >= result.ndim or result.shape[axis] != self.count:
            return None
        if self.choice.is_output:
            return np.moveaxis(result, axis, -1).reshape(lists, self.count, 1)
        if lists == 1:
            return np.moveaxis(result, axis, 0).reshape(1, self.count, -1)
        return result.reshape(lists, self.count, -1) if np.prod(result.shape[:axis]) == lists else None

    def _as_output(self, entries: Array) -> Array:
        axis, shape = self.choice.entry_axis, self.want.shape
        assert axis is not None
        if self.count == 1 or not (self.choice.is_output or len(entries) == 1):
            return entries.reshape(shape)
        others = (*shape[:axis], *shape[axis + 1 :])
        if self.choice.is_output:
            return np.moveaxis(entries.reshape(*others, self.count), -1, axis)
        return np.moveaxis(entries.reshape(self.count, *others), 0, axis)

    def in_source_order(self, result: Array) -> Array:
        own, entries = self._entries(self.want), self._entries(result)
        if own is None or entries is None:
            return result
        if self.choice.is_output:
            return self._as_output(np.where(self._are_as_good(entries[..., 0])[..., None], own, entries))
        ordered, floats = entries.copy(), measures.as_floats(own)
        scale = measures.spread(floats.min(1, keepdims=True), floats.max(1, keepdims=True)) + SIGMOID_NOISE
        may_swap = self._are_tied(self.ranked[:, : self.count, None], self.ranked[:, None, : self.count])
        for at in np.flatnonzero(may_swap.sum((1, 2)) > self.count):
            ordered[at] = entries[at, _nearest_partners(floats[at] / scale[at], entries[at] / scale[at], may_swap[at])]
        return self._as_output(ordered)

    def _are_as_good(self, indices: Array) -> Array:
        """Whether each index that the target gives has a score that ties with the source's pick, and comes once."""
        inside = np.clip(indices, 0, self.scores.shape[-1] - 1).astype("int64")
        is_tied = self._are_tied(self.ranked[:, : self.count], self._scores_at(inside))
        are_distinct = (np.diff(np.sort(inside)) > 0).all(-1, keepdims=True)
        return is_tied & (inside == indices) & are_distinct

    def open_entries(self, result: Array) -> Array:
        """The elements that a runtime may just as well take from another candidate."""
        entries = self._entries(self.want)
        if entries is None:
            return np.asarray(self._are_tied(self.ranked[:, :-1], self.ranked[:, 1:]).any())
        if self.ranked.shape[1] == self.count or (picks := self._entries(result)) is None:
            return np.zeros((), bool)
        is_open = self._are_tied(self.ranked[:, :-1], self.ranked[:, -1:])
        if self.choice.is_output:  # a pick among tied scores is no evidence, unless the tolerance ties nearly all
            is_open &= self._are_as_good(picks[..., 0]) & (not self.is_wide)
        return self._as_output(np.broadcast_to(is_open[..., None], entries.shape))


def _nearest_partners(own: Array, others: Array, may_swap: Array) -> Array:
    """For each of the source's entries one of the target's, by the closest pairs first."""
    rows, columns = np.nonzero(may_swap | np.eye(len(own), dtype=bool))
    gaps = np.concatenate(
        [np.abs(own[row] - others[columns[rows == row]]).max(-1) for row in range(len(own))], dtype="float64"
    )
    partners, is_taken = np.full(len(own), -1), np.zeros(len(own), bool)
    for pair in np.argsort(gaps, kind="stable").tolist():
        if partners[rows[pair]] < 0 and not is_taken[columns[pair]]:
            partners[rows[pair]], is_taken[columns[pair]] = columns[pair], True
    partners[partners < 0] = np.flatnonzero(~is_taken)
    return partners
