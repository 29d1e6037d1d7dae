"""Compares each slice of an output (each channel, row and column) at its own scale.

One measure over a whole tensor lets large values hide small ones, such as scores beside boxes. A slice may be
off by the tolerance at its own scale, and by a multiple of the noise that was measured in it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mconv.checker.compare import HUGE, SIGMOID_NOISE, Difference, as_floats, cosine_limit, relative_limit, spread
from mconv.checker.plan import Array, Tolerance

_NOISE_FACTOR = 4
# The noise in a few values is measured less surely, so the factor doubles at this many.
_FEW_VALUES = 16
# Two steps of float32 at the output's peak: a small value may be what is left of large ones.
_FLOAT32_FLOOR = 2.5e-7
# A slice may turn this many times as far as the cosine allows the whole.
_TURN_FACTOR = 3.5
# With this share of its values at its lowest or highest, a slice is clipped, and hides the noise before the clip.
_CLIPPED_SHARE = 0.5


def compare_slices(
    want: Array, got: Array, tolerance: Tolerance, noises: Sequence[Array] | None = None
) -> Difference | None:
    """The slice that is furthest beyond its limit, if any is. The first axis counts the samples.

    `noises` are the changes of the output for perturbed inputs. Without them, no noise is allowed for.
    """
    ordinary = np.abs(want) < HUGE
    want, errors = as_floats(want), _sizes(as_floats(got) - as_floats(want), ordinary)
    if not want.size or errors.max() <= SIGMOID_NOISE:
        return None
    want = np.where(ordinary, want, 0)
    noise_sizes = None if noises is None else [_sizes(noise, ordinary) for noise in noises]
    floor = max(_FLOAT32_FLOOR * float(np.abs(want).max()), SIGMOID_NOISE)
    axes = [axis for axis in range(1, want.ndim) if want.shape[axis] > 1]
    found = [_Slices(want, axis, tolerance).worst(errors, noise_sizes, floor) for axis in axes]
    return max((slice_ for slice_ in found if slice_.is_too_large), key=lambda slice_: slice_.excess, default=None)


def _sizes(changes: Array, ordinary: Array) -> Array:
    sizes = np.abs(changes)
    return np.where(ordinary & (sizes < HUGE), sizes, 0)


class _Slices:
    """The slices of an output along one axis."""

    def __init__(self, want: Array, axis: int, tolerance: Tolerance) -> None:
        self.want, self.axis, self.tolerance = want, axis, tolerance
        self.other_axes = tuple(other for other in range(want.ndim) if other != axis)
        self.low, self.high = want.min(self.other_axes, keepdims=True), want.max(self.other_axes, keepdims=True)
        self.scale = self._measured(np.abs(want)) if tolerance.uses_cosine else spread(self.low, self.high).ravel()
        self.limit = relative_limit(tolerance)
        if tolerance.uses_cosine and tolerance.is_loose:
            self.limit = _TURN_FACTOR * (2 * cosine_limit(tolerance)) ** 0.5

    def worst(self, errors: Array, noises: Sequence[Array] | None, floor: float) -> Difference:
        error = self._measured(errors)
        allowed = self.limit * self.scale + floor
        if noises is not None and (error > allowed).any():
            values_in_slice = self.want.size // len(error)
            allowed = allowed + _NOISE_FACTOR * (1 + _FEW_VALUES / values_in_slice) * self._noise(error, noises)
        at = int((error / allowed).argmax())
        scale = max(float(self.scale[at]), floor)
        place = f"at index {at} of axis {self.axis - 1}"
        return Difference("relative error", float(error[at]) / scale, float(allowed[at]) / scale, place)

    def _measured(self, sizes: Array) -> Array:
        """For each slice: the root mean square where the cosine is the measure, and else the largest."""
        if self.tolerance.uses_cosine:
            return np.sqrt(np.square(sizes, dtype="float64").mean(self.other_axes))
        return sizes.max(self.other_axes)

    def _noise(self, error: Array, noises: Sequence[Array]) -> Array:
        noise = np.max([np.zeros_like(error), *map(self._measured, noises)], axis=0)
        responds = noise > 0
        if self.tolerance.is_loose and responds.any():
            # The perturbations show where errors gather, and the target shows how large they are. Neither a few
            # gross errors nor many in small slices raise all three of these ratios.
            ratios = (
                np.median(error[responds] / noise[responds]),
                np.linalg.norm(error) / np.linalg.norm(noise),
                self.limit / _NOISE_FACTOR * np.median(self.scale[responds] / noise[responds]),
            )
            noise = noise * max(1, min(map(float, ratios)))
        # Where a slice shows no noise of its own, it may be as far off as the others usually are.
        usual = min(np.median(error), self.limit * np.median(self.scale))
        is_clipped = ((self.want == self.low) | (self.want == self.high)).mean(self.other_axes) >= _CLIPPED_SHARE
        if self.want.size // len(error) < _FEW_VALUES:  # of two values, each is the lowest or the highest
            is_clipped = (self.low == self.high).ravel()
        if responds.any():
            usual = max(usual, np.median(noise[responds]))
        return np.where(responds & ~is_clipped, noise, np.maximum(noise, usual))
