"""Evidence that an element differs because of a tie or a threshold, which rounding may settle either way."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mconv.checker.compare import SIGMOID_NOISE, as_floats, relative_limit
from mconv.checker.plan import Array, Choice, Tolerance

_INT8_MARGIN = 0.25
_FLOAT32_MARGIN = 1e-6


def reached_by_perturbation(unchanged: Array, other: Array, perturbed: Sequence[Array], slack: float) -> Array:
    """The elements in which one side, on slightly changed inputs, comes to the other side's value."""
    runs = [run for run in perturbed if run.shape == unchanged.shape]
    if unchanged.dtype.kind == "f" and slack:
        return np.any([np.zeros(other.shape, bool), *(np.abs(run - other) <= slack for run in runs)], axis=0)
    # Integers that count or measure may step over the other side's value.
    values = np.stack([unchanged, *runs])
    return np.asarray((values.min(axis=0) <= other) & (other <= values.max(axis=0)))


def equally_good(want: Array, got: Array, scores: Array, choice: Choice, tolerance: Tolerance) -> Array:
    """The indices of the target whose scores are, within the tolerance, as good as those that the source picks."""
    scores, shape = as_floats(scores), list(scores.shape)
    if choice.axis >= len(shape) or not scores.size or want.size % (scores.size // shape[choice.axis]):
        return np.zeros(want.shape, bool)
    size, shape[choice.axis] = shape[choice.axis], -1
    picks = [np.clip(side, 0, size - 1).astype("int64").reshape(shape) for side in (want, got)]
    own, other = (np.take_along_axis(scores, indices, choice.axis) for indices in picks)
    margin = _INT8_MARGIN if tolerance.uses_cosine else relative_limit(tolerance)
    scale = np.maximum(0.1 * np.abs(own), scores.std(choice.axis, keepdims=True))
    is_close = (np.abs(own - other) <= margin * scale + SIGMOID_NOISE).reshape(want.shape)
    return np.asarray(is_close & (got >= 0) & (got < size))


def has_ties(scores: Array, choice: Choice) -> bool:
    """Whether two of the best scores, or the last of them and the next, are equal but for rounding."""
    if choice.axis >= scores.ndim or scores.dtype.kind != "f":
        return False
    ordered = np.moveaxis(np.sort(-scores if choice.largest else scores, choice.axis), choice.axis, -1)
    best = ordered[..., : choice.count + 1]
    with np.errstate(invalid="ignore"):
        return bool((np.diff(best) <= _FLOAT32_MARGIN * np.maximum(np.abs(best[..., 1:]), 0.2)).any())
