"""Measures how far rounding moves the source's outputs, by running it on slightly changed inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from mconv.checker.compare.measures import relative_limit
from mconv.checker.inputs.generated import pattern
from mconv.checker.runtimes.process import RunFailed
from mconv.checker.specs import Array, Case, InputSpec, Tolerance

# Errors of a tenth of the tolerance in each input. With the noise factor, that allows about the tolerance again
# in a model that neither damps nor amplifies them.
_SHARE_OF_TOLERANCE = 0.1
# A quantised input may lie far outside its range, or far within one level. It is changed until the outputs move.
_MAX_AMOUNT = 100
# A quiet signal is rounded when a bias is added to it. In float32, the change of this value is one step at 16.
_ROUNDED_LIKE = 0.02


def amount_for(tolerance: Tolerance) -> float:
    """The change of the inputs, as a share of their values, that stands for the rounding of such an output."""
    least = relative_limit(Tolerance("int8")) if tolerance.compute_precision == "int8" else 0
    return _SHARE_OF_TOLERANCE * max(relative_limit(tolerance), least)


class Perturbations:
    """The source's outputs for changed copies of a round's inputs. They are computed when first asked for.

    `run` gets the sequences, and the seed with which to change the weights instead, or 0.
    """

    def __init__(
        self,
        run: Callable[[list[list[Case]], int], list[Case]],
        sequences: list[list[Case]],
        unchanged: list[Case],
        specs: Sequence[InputSpec],
        can_change_weights: bool = False,
    ) -> None:
        self.run, self.sequences, self.unchanged, self.specs = run, sequences, unchanged, specs
        self.is_changed = [spec.is_continuous for spec in specs]
        self.must_keep_sizes = not any(self.is_changed)
        if self.must_keep_sizes:
            self.is_changed = [spec.is_factor and not spec.is_mask for spec in specs]
        self.can_change_weights = can_change_weights
        self._runs: dict[float, dict[int, list[Case] | None]] = defaultdict(dict)

    def outputs(self, tolerance: Tolerance, count: int) -> list[list[Case]]:
        """For up to `count` copies, the outputs of all cases. There are none where nothing can be changed."""
        return self._copies(self._amount(tolerance), count)

    def with_inputs(self, tolerance: Tolerance, count: int) -> list[tuple[list[list[Case]], list[Case]]]:
        """Each copy's sequences, and the outputs for them."""
        self._copies(amount := self._amount(tolerance), count)
        runs = [(number, self._runs[amount][number]) for number in range(count) if any(self.is_changed)]
        return [(self._sequences(amount, number), run) for number, run in runs if run is not None]

    def take_over(self, other: Perturbations) -> None:
        """Applies the changes that `other` has measured for the same inputs."""
        for amount, runs in other._runs.items():
            for number, run in runs.items():
                cases = zip(self.unchanged, other.unchanged, run or ())
                self._runs[amount][number] = [[*map(_changed_alike, *each)] for each in cases] or None

    def _amount(self, tolerance: Tolerance) -> float:
        amount = amount_for(tolerance)
        if tolerance.compute_precision == "int8" and any(self.is_changed):
            while 9 * amount < _MAX_AMOUNT and (runs := self._copies(amount, 2)) and not self._has_moved(runs):
                amount *= 10
        return amount

    def _copies(self, amount: float, count: int) -> list[list[Case]]:
        runs = self._runs[amount]
        for number in range(len(runs), count):
            runs[number] = None
            with suppress(RunFailed):
                runs[number] = self._run(amount, number)
        return [run for number in range(count) if (run := runs[number]) is not None]

    def _run(self, amount: float, number: int) -> list[Case] | None:
        if not any(self.is_changed):  # token ids cannot be changed a little, but the weights can
            return self.run(self.sequences, number + 1) if self.can_change_weights else None
        run = self.run(self._sequences(amount, number), 0)
        return run if not self.must_keep_sizes or _shapes(run) == _shapes(self.unchanged) else None

    def _sequences(self, amount: float, number: int) -> list[list[Case]]:
        """Each change is made in both directions, so that one of the two crosses a threshold that is close."""
        signed, seed = amount * (-1) ** number, number // 2
        return [[self._changed(case, signed, seed) for case in steps] for steps in self.sequences]

    def _has_moved(self, runs: list[list[Case]]) -> bool:
        """No small change moves the few samples that saturate the outputs, or a map that is all background."""
        cases = [pair for run in runs for pair in zip(self.unchanged, run) if not all(map(_is_blank, pair[0]))]
        unmoved = sum(all(np.array_equal(*pair, equal_nan=True) for pair in zip(*case)) for case in cases)
        return unmoved < len(cases) / 4

    def _changed(self, case: Case, amount: float, seed: int) -> Case:
        rng = np.random.default_rng(seed)
        return [
            _perturbed(array, spec, amount, rng) if is_changed and array.size else array
            for array, spec, is_changed in zip(case, self.specs, self.is_changed)
        ]


def _is_blank(output: Array) -> bool:
    return np.squeeze(output).ndim > 1 and output.dtype.kind != "f" and len(np.unique(output)) == 1


def _changed_alike(own: Array, before: Array, after: Array) -> Array:
    return own + (after - before) if own.dtype.kind == "f" and own.shape == before.shape == after.shape else after


def _shapes(cases: list[Case]) -> list[tuple[int, ...]]:
    return [array.shape for case in cases for array in case]


def _perturbed(array: Array, spec: InputSpec, amount: float, rng: np.random.Generator) -> Array:
    """Fine noise averages out in a convolution, as errors in its weights do not, so patches are added to it."""
    noise = rng.standard_normal(array.shape, "float32") + 4 * (pattern(array.shape, rng) - 0.5)
    sizes = np.nan_to_num(np.abs(array.astype("float32")), posinf=0)
    is_silent = not sizes.any()  # what is rounded then comes from the biases, which are of the order of 1
    typical = 1 if is_silent else np.median(sizes.ravel()[:: max(array.size // 4096, 1)])
    change = amount * noise * np.maximum(sizes, max(typical, min(_ROUNDED_LIKE, 100 * typical)))
    if array.dtype.kind != "f":  # a few pixels move by one
        limits = np.iinfo(array.dtype)
        steps = np.sign(change) * np.floor(np.abs(change) + rng.random(array.shape))
        return np.asarray(np.clip(array + steps, limits.min, limits.max)).astype(array.dtype)
    is_exact = np.isin(
        array, spec.special_values if is_silent else [0, *spec.special_values]
    )  # no runtime rounds these
    return np.where(is_exact, array, array + change).astype(array.dtype)
