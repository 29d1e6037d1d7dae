"""The rule for detectors: each row must be on both sides, unless rounding decides over rows of its score."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mconv.checker.compare import judgement
from mconv.checker.compare.judgement import Judgement
from mconv.checker.compare.measures import FLOAT32, SIGMOID_NOISE, Difference
from mconv.checker.specs import Array, Tolerance

# How close two rows must be to count as the same detection.
_CLOSENESS = {"fp32": 2e-3, "fp16": 2e-2, "int8": 5e-2}
_MAX_ROWS = 1000
# In int8, about half of the weaker rows change with any rounding, so that a few runs cannot show one to be stable.
_INT8_CLEAR_SCORE = 0.5
_MIN_ROWS_TO_COUNT, _COLLAPSED_SHARE = 20, 1 / 3


def detection_rows(array: Array) -> Array:
    """Label, score and box, best first, from ncnn's 6 columns or OpenVINO's 7."""
    # Without detections, ncnn gives nothing at all or, from YoloDetectionOutput, its input.
    is_table = array.ndim > 1 and array.shape[-1] in (6, 7) and array.size == array.shape[-2] * array.shape[-1]
    rows = array.reshape(-1, array.shape[-1]) if is_table else np.zeros((0, 6))
    if rows.shape[1] == 7:  # a row with the image number -1 ends the list
        rows = rows[np.cumsum(rows[:, 0] < 0) == 0, 1:]
    return rows[np.argsort(-rows[:, 1], kind="stable")]


def joined_rows(labels: Array, scores: Array, boxes: Array, count: Array) -> Array:
    """One table of the separate outputs of a detector. Those are filled up to a fixed length."""
    if not labels.size == scores.size == boxes.size / 4:
        return np.zeros((0, 6))
    rows = np.column_stack([labels.ravel(), scores.ravel(), boxes.reshape(-1, 4)])
    return rows[np.arange(len(rows)) < count.max(initial=0)]


def unmatched_scores(want: Array, got: Array, tolerance: Tolerance) -> Array:
    """The scores of the rows of either side that the other lacks. A row stands for one row only."""
    own, other = detection_rows(want), detection_rows(got)
    closeness = tolerance.relative_error or _CLOSENESS[tolerance.compute_precision]
    is_free, lost = np.ones(len(other), bool), []
    for row in own[:_MAX_ROWS]:
        gaps = _gaps(row, other, closeness, own[0, 1])
        gaps[~is_free] = np.inf
        if len(other) and gaps.min() <= 1:
            is_free[gaps.argmin()] = False
        else:
            lost.append(row[1])
    if len(own) > _MAX_ROWS:
        is_free &= other[:, 1] > own[_MAX_ROWS, 1] + closeness
    return np.array([*lost, *other[is_free, 1]])


def _gaps(row: Array, others: Array, closeness: float, best_score: float) -> Array:
    """How far each of the others is from the row, where 1 is as far as the same detection may be."""
    allowed = closeness * np.maximum(np.abs(row), 1)
    allowed[:2] = 0.25, closeness * abs(best_score) + SIGMOID_NOISE  # the label, and the score
    is_same = (others == row) | (np.isnan(others) & np.isnan(row))
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.where(is_same, 0, np.abs(others - row) / allowed), nan=np.inf).max(axis=1, initial=0)


def compare_detection_sets(
    wanted: Sequence[Array], got: Sequence[Array], tolerance: Tolerance, perturbed: Sequence[Sequence[Array]] = ()
) -> Judgement:
    """Each sequence has an entry for each sample. `perturbed` are the source's results for copies of that sample."""
    levels = [highest_unstable_score(*pair, tolerance) for pair in zip(wanted, perturbed)] or [-np.inf] * len(wanted)
    strict = [compare_detections(*pair, tolerance) for pair in zip(wanted, got)]
    found = [compare_detections(want, other, tolerance, level) for want, other, level in zip(wanted, got, levels)]
    if perturbed and not tolerance.is_loose and _have_collapsed(wanted, got, perturbed, tolerance):
        found = strict
    case = max(range(len(found)), key=lambda at: found[at].error)
    # Rows that match count whatever their score.
    levels = [level if difference.error else -np.inf for level, difference in zip(levels, strict)]
    compared = [rows[rows[:, 1] > level] for rows, level in zip(map(detection_rows, wanted), levels)]
    doubt = "" if any(compare_detections(compared[0], other).error for other in compared[1:]) else judgement.UNMOVED
    if not any(map(len, compared)):
        doubt = judgement.NO_DETECTIONS
    skipped = max(difference.error for difference in strict) if not found[case].error else 0
    return Judgement(found[case], case, doubt, skipped, judgement.ILL_CONDITIONED)


def compare_detections(
    want: Array, got: Array, tolerance: Tolerance = FLOAT32, unstable_score: float = -np.inf
) -> Difference:
    """Every row must be on both sides, unless its score is so low that rounding decides over such rows."""
    counts = [int((detection_rows(side)[:, 1] > unstable_score).sum()) for side in (want, got)]
    unmatched = int((~(unmatched_scores(want, got, tolerance) <= unstable_score)).sum())
    return Difference("unmatched share", unmatched / max(sum(counts), 1), 0, f"{counts[0]} detections")


def highest_unstable_score(rows: Array, perturbed: Sequence[Array], tolerance: Tolerance) -> float:
    """Up to which score detections come and go with rounding, or have ties that each runtime's sort settles."""
    scores = detection_rows(rows)[:, 1]
    # A saturated score ties with those of the boxes that it has suppressed, which the output does not show.
    tied = scores[(np.diff(scores, prepend=np.inf) > -SIGMOID_NOISE / 10) | (np.abs(scores - 1) < SIGMOID_NOISE / 10)]
    unstable = np.concatenate([tied, *(unmatched_scores(rows, other, tolerance) for other in perturbed)])
    lowest = _INT8_CLEAR_SCORE if tolerance.compute_precision == "int8" else -np.inf
    if not unstable.size:
        return lowest
    moved = (detection_rows(other)[:, 1] for other in perturbed)
    drift = max((np.abs(scores[: len(other)] - other[: len(scores)]).max(initial=0) for other in moved), default=0)
    return max(float(unstable.max() + 2 * drift + SIGMOID_NOISE), lowest)


def _have_collapsed(
    wanted: Sequence[Array], got: Sequence[Array], perturbed: Sequence[Sequence[Array]], tolerance: Tolerance
) -> bool:
    """Whether the target keeps far fewer of the source's rows than rounding does. It judges unstable rows as one."""

    def kept(want: Array, other: Array) -> int:
        count = len(detection_rows(want)) + len(detection_rows(other))
        return (count - len(unmatched_scores(want, other, tolerance))) // 2

    usual = sum(min((kept(want, run) for run in runs), default=0) for want, runs in zip(wanted, perturbed))
    return usual >= _MIN_ROWS_TO_COUNT and sum(map(kept, wanted, got)) < _COLLAPSED_SHARE * usual
