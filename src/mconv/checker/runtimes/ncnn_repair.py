"""Chooses the layers that must leave fp16, by replaying in fp32 the errors that a device made in each."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mconv.checker.compare.measures import compare_tensors
from mconv.checker.runtimes.ncnn_steps import Steps
from mconv.checker.specs import FP16_ARITHMETIC, FP16_STORAGE, Array, Remedy, Tolerance

# The error is cut to this share of the limit, and of what it was, as other inputs will round differently.
_SHARE_OF_LIMIT, _SHARE_OF_ERROR = 0.5, 0.25
# Islands cost more than fp32 arithmetic. Where that alone passes, an error this much above its own will do.
_SLACK = 1.25
# Each try is a whole run, so a model with large tensors gets fewer: as many as pass this many bytes through its layers.
_MAX_TRIED_ALONE, _MIN_TRIED_ALONE, _BYTES_FOR_TRIES = 256, 16, 2**33
_MAX_PRUNED = 12


def choose_remedies(steps: Steps, outputs: Sequence[int], tolerance: Tolerance, strictness: int) -> dict[str, Remedy]:
    """By the name of a layer. The greater the `strictness`, which starts at 1, the less error is left."""
    search = _Search(steps, steps.last_fractions(outputs), tolerance)
    everywhere = steps.steps()
    goal = min(_SHARE_OF_LIMIT, _SHARE_OF_ERROR * search.excess([], [])) / strictness
    floor, islands = search.excess([], everywhere), []
    if floor * _SLACK <= _SHARE_OF_LIMIT and strictness == 1:
        goal = max(goal, floor * _SLACK)
    elif floor > goal:
        # Half of the error is left to the layers that keep their fp16 arithmetic.
        islands = _fewest(search.ranked(FP16_STORAGE), lambda some: search.excess(some, everywhere) <= goal / 2)
    others = [step for step in search.ranked(FP16_ARITHMETIC) if step not in islands]
    widened = _fewest(others, lambda some: search.excess(islands, some) <= goal)
    remedies: dict[int, Remedy] = {**dict.fromkeys(widened, "fp32 arithmetic"), **dict.fromkeys(islands, "fp32")}
    return {steps.layers[step].name: remedy for step, remedy in sorted(remedies.items())}


def _fewest(ranked: list[int], suffices: Callable[[list[int]], bool]) -> list[int]:
    """The shortest start of the ranking that suffices, less what it can do without if it is short."""
    chosen = ranked[: bisect_left(range(len(ranked)), True, key=lambda count: suffices(ranked[:count]))]
    if len(chosen) <= _MAX_PRUNED:
        for step in chosen[-2::-1]:
            if suffices(without := [other for other in chosen if other != step]):
                chosen = without
    return chosen


class _Search:
    def __init__(self, steps: Steps, watched: Sequence[int], tolerance: Tolerance) -> None:
        self.steps, self.watched, self.tolerance = steps, watched, tolerance

    def excess(self, islands: Sequence[int], widened: Sequence[int]) -> float:
        """The error in units of its limit, with these steps in fp32, and those with fp32 arithmetic."""
        errors = dict.fromkeys(self.steps.steps(), FP16_ARITHMETIC) | dict.fromkeys(widened, FP16_STORAGE)
        for step in islands:
            del errors[step]
        return self._excess_of(self.steps.replay(errors, self.watched))

    def ranked(self, kind: str) -> list[int]:
        """The steps that make an error of this kind, first those whose error alone moves the outputs most."""
        own = {step: size for step in self.steps.steps() if (size := self._own_error(step, kind))}
        by_own_error = sorted(own, key=own.__getitem__, reverse=True)
        effects: Mapping[int, float] = {
            step: self._excess_of(self.steps.replay_one(step, kind, self.watched))
            for step in by_own_error[
                : np.clip(_BYTES_FOR_TRIES // self.steps.nbytes(), _MIN_TRIED_ALONE, _MAX_TRIED_ALONE)
            ]
        }
        return sorted(by_own_error, key=lambda step: -effects.get(step, 0))

    def _own_error(self, step: int, kind: str) -> float:
        sizes = []
        for blob in self.steps.results_of(step):
            exact, error = self.steps.load("exact", blob), self.steps.load(kind, blob)
            is_finite = np.isfinite(exact)
            sizes.append(np.linalg.norm(error[is_finite]) / (np.linalg.norm(exact[is_finite]) + 1e-30))
        return float(np.nan_to_num(np.max(sizes), nan=np.inf, posinf=np.inf))

    def _excess_of(self, results: Sequence[Array]) -> float:
        pairs = zip(self.watched, results)
        return max(compare_tensors(self.steps.load("exact", blob), got, self.tolerance).excess for blob, got in pairs)
