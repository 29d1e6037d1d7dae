"""Counts the values of inner tensors, in the process that runs the model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mconv.checker.runtimes.runner import Runner
from mconv.checker.specs import Array, Case

_DROPPED_BITS = 17  # of a float32, which leaves 64 bins for each power of two


def histograms(runner: Runner, cases: Sequence[Case]) -> list[Array]:
    """Of each output, over all cases."""
    totals = [_histogram(np.zeros(0)) for _ in runner.model.outputs]
    for case in cases:
        for total, values in zip(totals, runner.infer(runner.fitted(case))):
            total += _histogram(values)
    return totals


def _histogram(values: Array) -> Array:
    """Counts by the leading bits of each float, so that no range has to be known beforehand."""
    codes = np.ascontiguousarray(values, "float32").ravel().view("uint32") >> _DROPPED_BITS
    return np.bincount(codes, minlength=2 ** (32 - _DROPPED_BITS))


def distribution(counts: Array) -> tuple[Array, Array]:
    """The finite values of a histogram, and how often each occurs."""
    (codes,) = np.nonzero(counts)
    middles = (codes.astype("uint32") << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).view("float32")
    is_finite = np.isfinite(middles)
    return middles[is_finite].astype("float64"), counts[codes[is_finite]]
