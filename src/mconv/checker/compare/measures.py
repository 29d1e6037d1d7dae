"""The tolerances, and measures of how far one whole tensor is from another."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mconv.checker.specs import Array, Tolerance
from mconv.results.checks import Ranking

# The largest error, as a share of the output's spread.
_FLOAT_LIMITS = {"fp32": 1e-3, "fp16": 2e-2, "int8": 2e-2}
# A target that adds int8 to a float source is held to the direction and the length of each output too.
_COSINE_LIMIT, _GAIN_LIMIT = 1e-2, 0.1
_PEAK_OVER_ANGLE = 2  # for the largest error of a slice, as a share of its spread
SIGMOID_NOISE = 1e-6  # runtimes approximate a saturated sigmoid differently
HUGE = 1e30  # from here on a number stands for infinity, as in a mask
_CLASS_COUNTS = range(10, 30_000)
_MAX_NCNN_RANK = 4
FLOAT32 = Tolerance()


@dataclass(frozen=True)
class Difference:
    measure: str
    error: float
    limit: float
    detail: str = ""

    @property
    def is_too_large(self) -> bool:
        return not self.error <= self.limit

    @property
    def excess(self) -> float:
        """The error in units of its limit, by which different measures compare."""
        ratio = self.error / self.limit if self.limit else self.error
        return ratio**0.5 if self.measure == "1 - cosine" else ratio  # which grows with the square of a deviation


def relative_limit(tolerance: Tolerance) -> float:
    if tolerance.relative_error is not None:
        return tolerance.relative_error
    if tolerance.uses_cosine:  # the angle is the error's share of the root mean square
        return _PEAK_OVER_ANGLE * (2 * cosine_limit(tolerance)) ** 0.5
    return _FLOAT_LIMITS[tolerance.compute_precision]


def cosine_limit(tolerance: Tolerance) -> float:
    return _COSINE_LIMIT if tolerance.cosine is None else 1 - tolerance.cosine


def in_shape_of(want: Array, got: Array, may_merge: bool) -> Array:
    """`got` in the shape of `want`, if the two differ only in axes of size 1, or else as it is.

    With `may_merge`, one side is ncnn, which holds a tensor of more than four axes with neighbours merged.
    """
    shorter, longer = sorted((np.squeeze(want).shape, np.squeeze(got).shape), key=len)
    is_merged = may_merge and max(want.ndim, got.ndim) > _MAX_NCNN_RANK and _is_merged(shorter, longer)
    if want.size == got.size and (shorter == longer or is_merged or not want.size):
        return got.reshape(want.shape)
    return got


def _is_merged(shorter: Sequence[int], longer: Sequence[int]) -> bool:
    return set(itertools.accumulate(shorter, operator.mul)) <= set(itertools.accumulate(longer, operator.mul))


def compare_tensors(want: Array, got: Array, tolerance: Tolerance = FLOAT32) -> Difference:
    got = in_shape_of(want, got, may_merge=False)
    if want.shape != got.shape:
        return Difference("shape", np.inf, 0, f"the shape is {list(got.shape)}, not {list(want.shape)}")
    if want.dtype.kind in "iub":
        return Difference("unequal share", float(np.mean(want != got)) if want.size else 0, 0)
    a, b = as_floats(want).ravel(), as_floats(got).ravel()
    ordinary = np.abs(a) < HUGE
    huge = np.abs(a) >= HUGE
    if (ordinary & ~(np.abs(b) < HUGE)).any() or not (b[huge] * np.sign(a[huge]) >= HUGE).all():
        return Difference("relative error", np.inf, 0, "NaN or infinity on one side only")
    if not ordinary.all():
        a, b = a[ordinary], b[ordinary]
    if tolerance.uses_cosine:
        return compare_directions(a - (offset := offset_of(want)), b - offset, cosine_limit(tolerance))
    if not a.size:
        return Difference("relative error", 0, relative_limit(tolerance))
    error = max(float(np.abs(a - b).max()) - (SIGMOID_NOISE if is_probability(a) else 0), 0)
    return Difference("relative error", error / max(float(spread(a.min(), a.max())), 1e-30), relative_limit(tolerance))


def as_floats(values: Array) -> Array:
    return values.astype(np.result_type(values.dtype, "float32"), copy=False)


def spread(low: Array, high: Array) -> Array:
    """The scale of values between these two. Values that lie close together are still rounded by their size."""
    return np.maximum(high - low, 0.1 * np.maximum(np.abs(low), np.abs(high)))


def peak_of(values: Array) -> float:
    """The largest size among floats that do not stand for infinity."""
    peak = float(max(values.max(initial=0), -values.min(initial=0))) if values.dtype.kind == "f" else 0
    return peak if peak < HUGE else float(np.abs(values).max(initial=0, where=np.abs(values) < HUGE))


def is_probability(values: Array) -> bool:
    return bool(values.min() >= -SIGMOID_NOISE and values.max() <= 1 + SIGMOID_NOISE)


def compare_directions(a: Array, b: Array, limit: float) -> Difference:
    a, b = a.astype("float64"), b.astype("float64")
    if np.abs(a - b).max(initial=0) <= SIGMOID_NOISE:
        return Difference("1 - cosine", 0, limit)
    lengths = np.linalg.norm(a) + 1e-300, np.linalg.norm(b) + 1e-300
    turn = Difference("1 - cosine", float(max(1 - (a / lengths[0]) @ (b / lengths[1]), 0)), limit)
    gain = Difference("gain", float(abs(lengths[1] / lengths[0] - 1)), max(_GAIN_LIMIT, limit**0.5))
    return max(turn, gain, key=lambda difference: difference.excess)


def lowest_cosine(pairs: Sequence[tuple[Array, Array]]) -> float | None:
    cosines = []
    for want, got in pairs:
        if want.dtype.kind != "f" or want.size != got.size:
            return None
        a, b = (
            np.where(np.abs(side) < HUGE, side - offset_of(want), 0).astype("float64").ravel() for side in (want, got)
        )
        if lengths := np.linalg.norm(a) * np.linalg.norm(b):
            cosines.append(float(a @ b / lengths))
    return min(cosines, default=None)


def _class_count(values: Array) -> int:
    """For an output that looks like one score per class, and else 0."""
    count = np.atleast_1d(np.squeeze(values)).shape[-1]
    is_vector = values.size == count or (values.ndim == 2 and len(values) == 2)
    return count if is_vector and values.dtype.kind == "f" else 0


def offset_of(want: Array) -> float:
    """What all logits share says nothing about the class, and would bring any cosine close to 1."""
    if _class_count(want) not in _CLASS_COUNTS or is_probability(want) or not (np.abs(want) < HUGE).all():
        return 0
    return float(want.mean())


def ranking_agreement(pairs: Sequence[tuple[Array, Array]], k: int, is_asked_for: bool = False) -> Ranking | None:
    """For class scores. Unless it `is_asked_for`, a few numbers do not count as such."""
    firsts, overlaps = [], []
    for want, got in pairs:
        count = want.shape[-1] if is_asked_for and want.ndim == 2 and want.dtype.kind == "f" else _class_count(want)
        if want.size != got.size or not (count > 1 if is_asked_for else count in _CLASS_COUNTS and count >= k):
            return None
        k = min(k, count)
        best = (np.argsort(-side.reshape(-1, count), kind="stable")[:, :k] for side in (want, got))
        for own, other in zip(*best):
            firsts.append(own[0] == other[0])
            overlaps.append(len(set(own) & set(other)) / k)
    return Ranking(k, float(np.mean(firsts)), float(np.mean(overlaps)), len(firsts)) if firsts else None
