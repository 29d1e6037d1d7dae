"""Finds a fault in a quantised model that is no larger than its rounding noise.

Both models run on several perturbed copies of the inputs. Noise changes from copy to copy, while a fault stays, so
the mean of the differences stands out from their scatter only where there is a fault.
"""

from __future__ import annotations

import numpy as np

from mconv.checker.compare.measures import HUGE, SIGMOID_NOISE, Difference
from mconv.checker.specs import Array, Choice

# How many times the square of the mean must be what the scatter alone would give. Without a fault that ratio
# is about 1, and the largest of many slices lies further out than the whole does.
_WHOLE_RATIO, _SLICE_RATIO = 3, 12
# The ratio of a few values is less sure, so it must be twice as high at this many.
_FEW_VALUES = 64
# A few large values decide a shorter slice. For the 84 of one anchor, a right YOLO11n has up to twice the ratio.
_MIN_VALUES = 256


def systematic_error(want: Array, got: Array, limit: float) -> Difference:
    """The largest, as a share of the standard deviation. The first axis counts the copies, the second the samples."""
    ordinary = ((np.abs(want) < HUGE) & (np.abs(got) < HUGE)).all(axis=0)
    differences = np.where(ordinary, got - want, 0)
    mean_squares, scatter = differences.mean(axis=0) ** 2, differences.var(axis=0, ddof=1) / len(want)
    values = np.where(ordinary, want[0], 0)
    squares = (values - 0.9 * values.mean()) ** 2  # as in the rule, an offset counts only by a tenth
    found, most_slices = [], squares.size // _MIN_VALUES
    for axis in [None, *(axis for axis in range(1, squares.ndim) if 1 < squares.shape[axis] <= most_slices)]:
        others = tuple(other for other in range(squares.ndim) if other != axis)
        mean, noise, size = (np.atleast_1d(part.mean(others, "float64")) for part in (mean_squares, scatter, squares))
        ratio = (_WHOLE_RATIO if axis is None else _SLICE_RATIO) * (1 + _FEW_VALUES * len(size) / squares.size)
        errors = np.sqrt(np.where(mean > ratio * noise + SIGMOID_NOISE**2, mean - noise, 0))
        # A slice that is nearly 0 is judged at the usual size.
        errors /= np.sqrt(np.maximum(size, np.median(size))) + SIGMOID_NOISE
        place = "" if axis is None else f", at index {errors.argmax()} of axis {axis - 1}"
        found.append(Difference("relative error", float(errors.max()), limit, f"systematic{place}"))
    return max(found, key=lambda difference: difference.error)


def scores_of_labels(labels: Array, choice: Choice, scores: list[Array]) -> Array:
    """What the source scores the labels of each model and copy. Labels flip in patches, so there are no slices."""
    rows = np.concatenate([np.moveaxis(each, choice.axis, -1).reshape(-1, each.shape[choice.axis]) for each in scores])
    picked = rows[np.arange(len(rows)), labels.reshape(*labels.shape[:2], -1).astype("int64") % rows.shape[1]]
    return picked - picked.mean(dtype="float32")
