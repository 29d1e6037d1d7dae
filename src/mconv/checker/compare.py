"""How far one output is from another, relative to its own scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mconv.checker.plan import Array, Tolerance
from mconv.results import Ranking

# The largest error, as a share of the output's spread.
_FLOAT_LIMITS = {"fp32": 1e-3, "fp16": 2e-2}
# One rounding that falls the other way changes all that follows, so int8 outputs are held to their direction.
_COSINE_LIMIT, _GAIN_LIMIT = 1e-2, 0.1
_INTEGER_LIMIT = 5e-3  # near ties of an argmax may fall either way
_SIGMOID_NOISE = 1e-6  # runtimes approximate a saturated sigmoid differently
HUGE = 1e30  # from here on a number stands for infinity, as in a mask
# How close a row must be to count as the same, how many of the best are looked for, and what share may be missing.
_DETECTION_LIMITS = {"fp32": (2e-3, 100, 0.05), "fp16": (2e-2, 20, 0.1), "int8": (5e-2, 10, 0.3)}
_INT8_LEAST_SCORE = 0.5  # which of the weaker boxes survive is decided by rounding
_CLASS_COUNTS = range(10, 30_000)
_FLOAT32 = Tolerance()


@dataclass(frozen=True)
class Difference:
    measure: str
    error: float
    limit: float
    detail: str = ""
    # Equal scores leave it to each runtime's sort which boxes survive.
    has_ties: bool = False

    @property
    def is_too_large(self) -> bool:
        return not self.error <= self.limit

    @property
    def excess(self) -> float:
        """The error in units of its limit, by which different measures compare."""
        ratio = self.error / self.limit if self.limit else self.error
        return ratio**0.5 if self.measure == "1 - cosine" else ratio  # which grows with the square of a deviation


def compare_tensors(want: Array, got: Array, tolerance: Tolerance = _FLOAT32) -> Difference:
    merged = max(want.ndim, got.ndim) > 4 and want.size == got.size  # ncnn holds four axes at most
    if np.squeeze(want).shape != np.squeeze(got).shape and not merged and (want.size or got.size):
        return Difference("shape", np.inf, 0, f"the shape is {list(got.shape)}, not {list(want.shape)}")
    a, b = want.astype("float64").ravel(), got.astype("float64").ravel()
    if want.dtype.kind in "iub":
        limit = 0.05 if tolerance.arithmetic == "int8" else _INTEGER_LIMIT
        return Difference("unequal share", float(np.mean(a != b)) if a.size else 0, limit)
    ordinary, huge = np.abs(a) < HUGE, np.abs(a) >= HUGE
    if not (np.abs(b[ordinary]) < HUGE).all() or not (b[huge] * np.sign(a[huge]) >= HUGE).all():
        return Difference("relative error", np.inf, 0, "NaN or infinity on one side only")
    a, b = a[ordinary], b[ordinary]
    if tolerance.cosine is not None:
        return _compare_directions(a, b, 1 - tolerance.cosine)
    if tolerance.arithmetic == "int8" and tolerance.relative_error is None:
        return _compare_directions(a, b, _COSINE_LIMIT)
    limit = _FLOAT_LIMITS[tolerance.arithmetic] if tolerance.relative_error is None else tolerance.relative_error
    if not a.size:
        return Difference("relative error", 0, limit)
    error = max(np.abs(a - b).max() - (_SIGMOID_NOISE if _is_probability(a) else 0), 0)
    return Difference("relative error", float(error / max(np.ptp(a), 0.1 * np.abs(a).max(), 1e-30)), limit)


def _is_probability(values: Array) -> bool:
    return bool(values.min() >= -_SIGMOID_NOISE and values.max() <= 1 + _SIGMOID_NOISE)


def _compare_directions(a: Array, b: Array, limit: float) -> Difference:
    if np.abs(a - b).max(initial=0) <= _SIGMOID_NOISE:
        return Difference("1 - cosine", 0, limit)
    lengths = np.linalg.norm(a) + 1e-300, np.linalg.norm(b) + 1e-300
    turn = Difference("1 - cosine", float(max(1 - (a / lengths[0]) @ (b / lengths[1]), 0)), limit)
    gain = Difference("gain", float(abs(lengths[1] / lengths[0] - 1)), max(_GAIN_LIMIT, limit**0.5))
    return max(turn, gain, key=lambda difference: difference.excess)


def detection_rows(array: Array) -> Array:
    """Label, score and box, best first, from ncnn's 6 columns or OpenVINO's 7."""
    # Without detections, ncnn gives nothing at all or, from YoloDetectionOutput, its input.
    is_table = array.ndim > 1 and array.shape[-1] in (6, 7) and array.size == array.shape[-2] * array.shape[-1]
    rows = array.reshape(-1, array.shape[-1]) if is_table else np.zeros((0, 6))
    if rows.shape[1] == 7:  # a row with the image number -1 ends the list
        rows = rows[np.cumsum(rows[:, 0] < 0) == 0, 1:]
    return rows[np.argsort(-rows[:, 1], kind="stable")]


def compare_detections(want: Array, got: Array, tolerance: Tolerance = _FLOAT32) -> Difference:
    """As sets: the best rows of each side must be somewhere on the other."""
    closeness, count, limit = _DETECTION_LIMITS[tolerance.arithmetic]
    closeness = tolerance.relative_error or closeness
    sides = detection_rows(want), detection_rows(got)
    found = [
        (np.abs(others - row) <= closeness * np.maximum(np.abs(row) * (np.arange(6) > 1), 1)).all(axis=1).any()
        for rows, others in (sides, sides[::-1])
        for row in _telling(rows, tolerance.arithmetic)[:count]
    ]
    has_ties = bool((np.diff(sides[0][:count, 1], prepend=1) > -_SIGMOID_NOISE / 10).any())
    return Difference(
        "unmatched share", 1 - float(np.mean(found)) if found else 0, limit, f"{len(sides[0])} detections", has_ties
    )


def _telling(rows: Array, arithmetic: str) -> Array:
    return rows[rows[:, 1] > _INT8_LEAST_SCORE] if arithmetic == "int8" else rows


def why_uninformative(results: list[Array], is_detection: bool, tolerance: Tolerance) -> str:
    """Why a match of these results of one output would prove nothing, if so."""
    if is_detection:
        return (
            ""
            if any(len(_telling(detection_rows(result), tolerance.arithmetic)) for result in results)
            else "without clear detections"
        )
    values = np.concatenate([result.astype("float64").ravel() for result in results])
    if not values.size:
        return "empty"
    ordinary = values[np.abs(values) < HUGE]
    if not ordinary.size:
        return "NaN or infinite"
    if np.ptp(ordinary) <= (100 * _SIGMOID_NOISE if _is_probability(ordinary) else 0):
        return "constant"
    return ""


def least_cosine(pairs: Sequence[tuple[Array, Array]]) -> float | None:
    cosines = []
    for want, got in pairs:
        if want.dtype.kind != "f" or want.size != got.size:
            return None
        a, b = (np.where(np.abs(side) < HUGE, side, 0).astype("float64").ravel() for side in (want, got))
        if lengths := np.linalg.norm(a) * np.linalg.norm(b):
            cosines.append(float(a @ b / lengths))
    return min(cosines, default=None)


def ranking_agreement(pairs: Sequence[tuple[Array, Array]], k: int) -> Ranking | None:
    """For an output that looks like one score per class."""
    firsts, overlaps = [], []
    for want, got in pairs:
        scores = np.atleast_2d(np.squeeze(want))
        is_vector = scores.size == scores.shape[-1] or (want.ndim == 2 and want.shape[0] <= 2)
        if (
            want.dtype.kind != "f"
            or not is_vector
            or scores.shape[-1] not in _CLASS_COUNTS
            or scores.shape[-1] < k
            or want.size != got.size
        ):
            return None
        best = (np.argsort(-side.reshape(scores.shape), kind="stable")[:, :k] for side in (want, got))
        for own, other in zip(*best):
            firsts.append(own[0] == other[0])
            overlaps.append(len(set(own) & set(other)) / k)
    return Ranking(k, float(np.mean(firsts)), float(np.mean(overlaps)))
