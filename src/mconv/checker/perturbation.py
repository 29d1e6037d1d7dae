"""Measures how far rounding can move a model's outputs, by running it on slightly changed inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from mconv.checker.compare import relative_limit
from mconv.checker.inputs import pattern
from mconv.checker.plan import Array, Case, InputSpec, Tolerance
from mconv.checker.process import RunFailed

# As a share of each input value. Two runtimes' float32 results lie this far apart after many layers.
_FLOAT32_ROUNDING = 1e-5
# Quantised values: a change that tips a few of the first ones, and one as large as a step, which tips them all.
_FEW_TIPS, _ONE_STEP = 1e-4, 1e-2
# Inputs may lie far outside the quantised range, or far within one step. They are changed until the outputs move.
_MAX_AMOUNT, _MAX_AMOUNT_FOR_LOOSE = 100, 0.1
# Each change is made in both directions, so that one of the two crosses a threshold that is close.
_SEEDS = 2


def rounding_amount(tolerance: Tolerance) -> float:
    """A change that is like the rounding in the source's own arithmetic."""
    if tolerance.compute_precision != "int8":
        return _FLOAT32_ROUNDING
    return _FEW_TIPS if tolerance.is_loose else _ONE_STEP


def tolerated_amount(tolerance: Tolerance) -> float:
    """A change that is like the errors that the tolerance allows."""
    if tolerance.uses_cosine:
        return _ONE_STEP
    return min(max(relative_limit(tolerance) / 5, rounding_amount(tolerance)), 2 * _ONE_STEP)


class Perturbations:
    """The outputs of one side for changed copies of a round's inputs. They are computed when first asked for."""

    def __init__(
        self,
        run: Callable[[list[list[Case]]], list[Case]],
        sequences: list[list[Case]],
        unchanged: list[Case],
        specs: Sequence[InputSpec],
        tolerance: Tolerance,
        run_with_changed_weights: Callable[[int], list[Case]] | None = None,
    ) -> None:
        self.run_with_changed_weights = run_with_changed_weights
        self.run, self.sequences, self.unchanged, self.specs = run, sequences, unchanged, specs
        self.is_changed = [spec.is_continuous for spec in specs]
        self.must_keep_sizes = not any(self.is_changed)
        if self.must_keep_sizes:
            self.is_changed = [spec.is_factor and not spec.is_mask for spec in specs]
        self.max_amount = 0.0
        if tolerance.compute_precision == "int8":
            self.max_amount = _MAX_AMOUNT_FOR_LOOSE if tolerance.is_loose else _MAX_AMOUNT
        self._results: dict[float, list[list[Case]]] = {}

    def outputs(self, amount: float) -> list[list[Case]]:
        """For each changed copy, the outputs of all cases. There are none where no input can be changed."""
        return self.outputs_at(self.moving_amount(amount))

    def moving_amount(self, amount: float) -> float:
        """`amount`, or for a quantised model as many times that as it takes to move the outputs."""
        while 9 * amount < self.max_amount and (runs := self.outputs_at(amount)) and not self._has_moved(runs):
            amount *= 10
        return amount

    def outputs_at(self, amount: float) -> list[list[Case]]:
        if amount not in self._results:
            self._results[amount] = self._run(amount)
        return self._results[amount]

    def _run(self, amount: float) -> list[list[Case]]:
        if not any(self.is_changed):
            return self._runs_with_changed_weights
        try:
            runs = [
                self.run([[self._changed(case, sign * amount, seed) for case in steps] for steps in self.sequences])
                for seed in range(_SEEDS)
                for sign in (1, -1)
            ]
        except RunFailed:
            return []
        return [run for run in runs if not self.must_keep_sizes or _shapes(run) == _shapes(self.unchanged)]

    @cached_property
    def _runs_with_changed_weights(self) -> list[list[Case]]:
        """Token ids cannot be changed a little. The weights can, and that tips quantised values just as well."""
        if self.run_with_changed_weights is None:
            return []
        try:
            return [self.run_with_changed_weights(seed) for seed in range(1, 2 * _SEEDS + 1)]
        except RunFailed:
            return []

    def _has_moved(self, runs: list[list[Case]]) -> bool:
        """Whether most copies of every case give other outputs. A few tipped values show too little of the noise."""
        for at, unchanged in enumerate(self.unchanged):
            is_same = [all(np.array_equal(*pair, equal_nan=True) for pair in zip(unchanged, run[at])) for run in runs]
            if 2 * sum(is_same) >= len(runs):
                return False
        return True

    def _changed(self, case: Case, amount: float, seed: int) -> Case:
        rng = np.random.default_rng(seed)
        return [
            _perturbed(array, spec, amount, rng) if is_changed and array.size else array
            for array, spec, is_changed in zip(case, self.specs, self.is_changed)
        ]


def _shapes(cases: list[Case]) -> list[tuple[int, ...]]:
    return [array.shape for case in cases for array in case]


def _perturbed(array: Array, spec: InputSpec, amount: float, rng: np.random.Generator) -> Array:
    """Fine noise averages out in a convolution, as errors in its weights do not, so patches are added to it."""
    noise = rng.standard_normal(array.shape, "float32") + 4 * (pattern(array.shape, rng) - 0.5)
    sizes = np.nan_to_num(np.abs(array.astype("float32")), posinf=0)
    typical = np.median(sizes.ravel()[:: max(array.size // 4096, 1)])
    change = amount * noise * np.maximum(sizes, typical)
    if array.dtype.kind != "f":  # a few pixels move by one
        limits = np.iinfo(array.dtype)
        steps = np.sign(change) * np.floor(np.abs(change) + rng.random(array.shape))
        return np.asarray(np.clip(array + steps, limits.min, limits.max)).astype(array.dtype)
    is_exact = np.isin(array, [0, *spec.special_values])  # no runtime rounds these
    return np.where(is_exact, array, array + change).astype(array.dtype)
