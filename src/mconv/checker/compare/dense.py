"""The rule for tensors: allowed = tolerance * the scale of an element's slice + a multiple of its noise.

A slice is one index of one axis, over all samples: a channel, a row, a column. An element takes the smallest scale
among its slices, so that boxes cannot hide the scores beside them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from mconv.checker.compare import judgement, measures
from mconv.checker.compare.judgement import Judgement
from mconv.checker.compare.measures import HUGE, SIGMOID_NOISE, Difference
from mconv.checker.specs import Array, Tolerance

# The target's rounding is one more draw like those of the perturbed copies. Among ten million normal draws, the
# largest is 5.3 standard deviations, and the larger of two copies is about one.
NOISE_FACTOR = 6
# Two independent draws seldom lie further apart than twice the noise, so an element that moves more follows its input.
_SIGNAL_FACTOR = 2
# With fewer values, a slice shows too little of its own noise, and borrows from the other slices of its axis.
_FEW_VALUES = 16
_VALUES_IN_A_MEAN = 256  # which leave a sixteenth of their noise
_CHAOTIC_COSINE = 0.9  # ten times as far off as a target may be
# A saturated output still varies in its last digits.
_MIN_MOVEMENT = 100 * SIGMOID_NOISE


def compare_dense(
    wanted: Sequence[Array],
    got: Sequence[Array],
    tolerance: Tolerance,
    perturbed: Sequence[Sequence[Array]] = (),
    tied: Sequence[Array] = (),
    min_scale: float = 0,
    needs_long_slices: bool = False,
    step: float = 0,
) -> Judgement:
    """Each sequence has an entry for each sample. `perturbed` are the source's results for copies of that sample.

    `tied` marks the elements that a tie of scores decides.
    With `needs_long_slices`, a short slice has no scale of its own. Quantised values may differ by their `step`.
    """
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    found = []
    for case, (want, other) in enumerate(zip(wanted, got, strict=True)):
        # Where rounding changes the source's own shape, its elements do not stay in their places.
        if perturbed and any(copy.shape != want.shape for copy in perturbed[case]):
            is_same = want.shape == other.shape and not measures.compare_tensors(want, other, tolerance).is_too_large
            found.append(_not_compared(tolerance, case, 0 if is_same else 1))
        elif want.shape != other.shape:
            return Judgement(
                Difference("shape", np.inf, 0, f"the shape is {list(other.shape)}, not {list(want.shape)}"), case
            )
        else:
            groups[want.shape].append(case)
    for shape, cases in groups.items():
        copies = [np.stack(each) for each in zip(*(perturbed[case] for case in cases))] if perturbed else []
        ties = np.stack([np.broadcast_to(tied[case], shape) for case in cases]) if tied else None
        want, other = (np.stack([side[case] for case in cases]) for side in (wanted, got))
        least = _FEW_VALUES if needs_long_slices else 0
        axes = [axis for axis, size in enumerate(shape, 1) if size > 1 and want.size >= least * size and not min_scale]
        one = _Stack(want, other, copies, ties, tolerance, min_scale, axes).judgement(step)
        found.append(replace(one, case=cases[one.case]))
    worst = max(found, key=lambda each: (each.is_wrong, each.difference.excess))
    most_skipped = max(found, key=lambda each: each.skipped)
    doubts = [each.doubt for each in found]
    # Results of different shapes have followed their inputs, whatever they hold.
    has_moved = "" in doubts or (len(groups) > 1 and judgement.UNMOVED in doubts)
    return replace(most_skipped, difference=worst.difference, case=worst.case, doubt="" if has_moved else doubts[0])


def _not_compared(tolerance: Tolerance, case: int, share: float) -> Judgement:
    nothing = Difference("relative error", 0, measures.relative_limit(tolerance))
    return Judgement(nothing, case, judgement.ILL_CONDITIONED, share, judgement.ILL_CONDITIONED)


class _Stack:
    """The samples of one shape, along a first axis. The slices along `axes` have scales of their own."""

    def __init__(
        self,
        want: Array,
        got: Array,
        copies: list[Array],
        tied: Array | None,
        tolerance: Tolerance,
        min_scale: float,
        axes: list[int],
    ) -> None:
        self.is_integer, self.tolerance = want.dtype.kind != "f", tolerance
        self.limit = 0 if self.is_integer else measures.relative_limit(tolerance)
        self.source, self.got = measures.as_floats(want), measures.as_floats(got)
        self.is_ordinary = np.abs(self.source) < HUGE
        self.want = self.source if self.is_ordinary.all() else np.where(self.is_ordinary, self.source, 0)
        self.copies, self.tied, self.min_scale, self.axes = copies, tied, min_scale, axes

    def judgement(self, step: float) -> Judgement:
        if not self.want.size:
            return Judgement(Difference("relative error", 0, self.limit), doubt=judgement.EMPTY)
        if (case := self._case_with_other_infinities()) is not None:
            return Judgement(Difference("relative error", np.inf, 0, "NaN or infinity on one side only"), case)
        whole, scales = self._scale(None), [self._scale(axis) for axis in self.axes]
        scale = reduce(np.minimum, scales, whole)
        error = np.where(self.is_ordinary, np.abs(self.got - self.want), 0)
        is_probability = measures.is_probability(self.want)
        floor = step + (SIGMOID_NOISE if is_probability else min(SIGMOID_NOISE, self.limit * whole.item()))
        noise = self._noise(scales) if self.copies else np.zeros((), "float32")
        # The spread of a short slice may be small by chance.
        long = [each for axis, each in zip(self.axes, scales) if self.want.size >= _FEW_VALUES * self.want.shape[axis]]
        is_ill = (noise > 0) & (noise >= reduce(np.minimum, long, whole))
        is_skipped = is_ill | self.tied if self.tied is not None else is_ill
        allowed = self.limit * scale + floor + NOISE_FACTOR * noise
        excess = np.where(is_skipped, 0, error / np.maximum(allowed, 1e-37))
        at = np.unravel_index(excess.argmax(), excess.shape)
        is_compared = self.is_ordinary & ~is_skipped

        if self.is_integer:
            difference = Difference("unequal share", float((excess > 1).mean()), 0)
        elif excess[at] > 1:
            own_scale = max(float(np.broadcast_to(scale, error.shape)[at]), floor, 1e-30)
            limit = float(np.broadcast_to(allowed, error.shape)[at]) / own_scale
            difference = Difference("relative error", float(error[at]) / own_scale, limit, self._place(at, scales))
        else:
            difference = self._of_all(error, is_compared, whole.item(), float(excess[at]))
        case = int(at[0])
        if self.is_integer or difference.is_too_large:
            pass
        elif self.tolerance.uses_cosine:
            is_ill = is_ill | self._has_no_direction()
            is_skipped, is_compared = is_skipped | is_ill, is_compared & ~is_ill
            difference, case = self._directions(is_compared)
        elif self.tolerance.compute_precision == "int8" and self.copies:
            difference = self._systematic_error() or difference

        least_movement = min(self.limit, measures.relative_limit(Tolerance("fp16"))) * scale + _SIGNAL_FACTOR * noise
        doubt = self._doubt(is_compared, np.maximum(least_movement, _MIN_MOVEMENT if is_probability else 0))
        is_hidden = is_skipped & (error > self.limit * scale + floor)
        reason = judgement.ILL_CONDITIONED if (is_hidden & is_ill).any() else judgement.TIED
        if doubt and (is_hidden.any() or (self.copies and self._has_moved(self.is_ordinary, self.limit * whole))):
            doubt = reason if is_hidden.any() else judgement.ILL_CONDITIONED
        if not is_hidden.any():
            is_hidden, reason = ~self.is_ordinary & (np.abs(self.got) < HUGE), judgement.NOT_FINITE
        return Judgement(difference, case, doubt, float(is_hidden.mean()), reason)

    def _case_with_other_infinities(self) -> int | None:
        """A huge number or -inf is a mask, which the target must have too. NaN and inf show an overflow instead."""
        if self.is_ordinary.all() and (np.abs(self.got) < HUGE).all():
            return None
        for case, (want, got, is_ordinary) in enumerate(zip(self.source, self.got, self.is_ordinary)):
            is_lost = is_ordinary & ~(np.abs(got) < HUGE) & ~(np.abs(got - want) <= self.limit * np.abs(want))
            if (want < np.inf).all():
                is_lost |= ~is_ordinary & ~(got * np.sign(want) >= HUGE / 2)
            if is_lost.any():
                return case
        return None

    def _others(self, axis: int | None) -> tuple[int, ...]:
        return tuple(other for other in range(self.want.ndim) if other != axis)

    def _scale(self, axis: int | None) -> Array:
        """Of each slice along an axis, or of the whole."""
        ends = (end(self._others(axis), keepdims=True) for end in (self.want.min, self.want.max))
        return np.maximum(measures.spread(*ends), self.min_scale)

    def _noise(self, scales: list[Array]) -> Array:
        """The furthest that a copy has moved each element, but at least the usual noise of its quietest slice."""
        changes = (np.abs(measures.as_floats(copy) - self.want) for copy in self.copies)
        own = np.where(self.is_ordinary, np.nan_to_num(reduce(np.maximum, changes), nan=HUGE, posinf=HUGE), 0)
        if self.is_integer:
            return own
        usual = [self._usual_noise(own, axis, scale) for axis, scale in zip(self.axes, scales)]
        return np.maximum(own, reduce(np.minimum, usual) if usual else own.max())

    def _usual_noise(self, own: Array, axis: int, scale: Array) -> Array:
        """A few copies may miss an element by chance, but not a whole slice, unless that is short or clipped."""
        usual = np.sqrt(np.square(own, dtype="float64").mean(self._others(axis), keepdims=True))
        responds = usual > 0
        if not responds.any():
            return usual
        shows_little = (own > 0).sum(self._others(axis), keepdims=True) < _FEW_VALUES
        share = np.quantile(usual[responds] / np.maximum(scale[responds], 1e-30), 0.75)
        # Where hardly any slice responds, the noise is that of single thresholds, and says little about the others.
        borrowed = np.maximum(np.median(usual[responds]), share * scale) * min(_FEW_VALUES * responds.mean(), 1)
        return np.where(shows_little, np.maximum(usual, borrowed), usual)

    def _place(self, at: tuple[np.intp, ...], scales: list[Array]) -> str:
        if not scales:
            return ""
        axis = min(zip(self.axes, scales), key=lambda pair: pair[1].ravel()[at[pair[0]]])[0]
        return f"at index {at[axis]} of axis {axis - 1}"

    def _of_all(self, error: Array, is_compared: Array, whole: float, excess: float) -> Difference:
        """For a match: the largest error at the scale of the whole, and the limit, which noise may have raised."""
        largest = float(error.max(initial=0, where=is_compared)) / max(whole, 1e-30)
        return Difference("relative error", largest, self.limit if largest <= self.limit else largest / excess)

    def _systematic_error(self) -> Difference | None:
        """The rule again for the means of long slices. Quantisation noise averages out there, and a fault does not."""
        found = []
        for axis in (None, *self.axes):
            others = self._others(axis)
            if math.prod(self.want.shape[other] for other in others) < _VALUES_IN_A_MEAN:
                continue
            error, *shifts = (
                np.abs(np.where(self.is_ordinary, side - self.want, 0).mean(others, "float64")).ravel()
                for side in (self.got, *self.copies)
            )
            noise = np.nan_to_num(np.max(shifts, 0), nan=HUGE)
            scale = np.sqrt(np.square(self.want, dtype="float64").mean(others)).ravel() + SIGMOID_NOISE
            allowed = self.limit * scale + SIGMOID_NOISE + NOISE_FACTOR * np.maximum(noise, np.median(noise))
            at = int((error / allowed).argmax())
            place = "systematic" if axis is None else f"systematic, at index {at} of axis {axis - 1}"
            found.append(Difference("relative error", error[at] / scale[at], allowed[at] / scale[at], place))
        return max((each for each in found if each.is_too_large), key=lambda each: each.excess, default=None)

    def _has_no_direction(self) -> Array:
        """For each sample, whether its own copies point elsewhere."""
        cosines = [
            measures.lowest_cosine([(want, copy[case]) for copy in self.copies]) for case, want in enumerate(self.want)
        ]
        is_lost = [cosine is not None and cosine < _CHAOTIC_COSINE for cosine in cosines]
        return np.reshape(is_lost, (-1, *[1] * (self.want.ndim - 1)))

    def _directions(self, is_compared: Array) -> tuple[Difference, int]:
        limit, kept = measures.cosine_limit(self.tolerance), np.broadcast_to(is_compared, self.want.shape)
        samples = zip(self.want, self.got, kept, map(measures.offset_of, self.want))
        found = [
            measures.compare_directions(a[mask] - offset, b[mask] - offset, limit) for a, b, mask, offset in samples
        ]
        case = max(range(len(found)), key=lambda at: found[at].excess)
        return found[case], case

    def _has_moved(self, is_compared: Array, least: Array) -> bool:
        kept, least = (np.broadcast_to(each, self.want.shape) for each in (is_compared, least))
        # Two samples must lie further apart than the mean of what each needs.
        highest = (self.want - least / 2).max(0, initial=-np.inf, where=kept)
        return bool((highest > (self.want + least / 2).min(0, initial=np.inf, where=kept)).any())

    def _doubt(self, is_compared: Array, least_movement: Array) -> str:
        if self._has_moved(is_compared, least_movement):
            return ""
        if not self.is_ordinary.any():
            return judgement.NOT_FINITE
        values = self.want[self.is_ordinary]
        return judgement.CONSTANT if np.ptp(values) <= np.min(least_movement) else judgement.UNMOVED
