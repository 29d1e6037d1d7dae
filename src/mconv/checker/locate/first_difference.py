"""Finds the first layer at which two models differ, from their inner tensors on one input.

Fetching inner tensors stops a runtime from fusing layers, so none of this bears on the verdict.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mconv.checker.compare.measures import HUGE
from mconv.checker.inputs import generated
from mconv.checker.locate.sketches import Sketch
from mconv.checker.runtimes.process import Workers
from mconv.checker.specs import Array, Case, Plan
from mconv.results.checks import FirstDifference

# An error is a break if it is above what rounding explains, and this many times that of the layer's inputs.
_BREAKS = {"fp32": (1e-4, 20), "fp16": (4e-3, 5), "int8": (0.15, 4)}
_MIN_CORRELATION = 0.8  # the correlation from which two tensors of different names may be meant to be the same
GROSS_ERROR = 0.1
_MIN_VALUES = 4  # fewer may agree by chance
_MAX_LAYERS_NAMED = 8
DATA_MOVEMENT = ("Split", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "ExpandDims", "Identity", "Noop")


@dataclass(frozen=True)
class Pair:
    """Positions in the two traces. `error` is the root mean square of the difference over that of the source."""

    source: int
    target: int
    error: float
    is_by_name: bool


class Traces:
    """All inner tensors of both models, and which of them stand for each other."""

    def __init__(self, source: Sequence[Sketch], target: Sequence[Sketch], compute_precision: str) -> None:
        self.source, self.target = source, target
        self.noise, self.jump = _BREAKS[compute_precision]
        self.pairs = dict(sorted(self._pair_up().items()))
        self.before: list[float] = []  # the largest error that goes into each tensor of the target
        for tensor in target:
            errors = (self.pairs[at].error if at in self.pairs else self.before[at] for at in tensor.parents)
            self.before.append(max(errors, default=0))

    def _pair_up(self) -> dict[int, Pair]:
        named = {(name, tensor.size): at for at, tensor in enumerate(self.source) for name in tensor.names}
        groups: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, trace in enumerate((self.source, self.target)):
            for at, tensor in enumerate(trace):
                if tensor.size and tensor.parents:
                    groups[tensor.size][side].append(at)
        pairs: dict[int, Pair] = {}
        guesses: dict[int, Pair] = {}
        for size, (own, other) in groups.items():
            if not own or not other:
                continue
            errors, correlations = _distances([self.source[at] for at in own], [self.target[at] for at in other])
            for column, at in enumerate(other):
                namesake = next((named[name, size] for name in self.target[at].names if (name, size) in named), None)
                nearest = int(errors[:, column].argmin())
                is_alike = size >= _MIN_VALUES and correlations[nearest, column] > _MIN_CORRELATION
                # Two converters may well give the same number to different tensors as a name.
                if namesake in own and not (
                    is_alike and errors[nearest, column] < self.noise < errors[own.index(namesake), column]
                ):
                    pairs[at] = Pair(namesake, at, float(errors[own.index(namesake), column]), True)
                elif is_alike:
                    found = Pair(own[nearest], at, float(errors[nearest, column]), False)
                    if found.error < self.noise:
                        pairs[at] = found
                    else:
                        guesses[at] = found
        # Where names were kept, a tensor without a namesake is a step that the other file does not have.
        computed = [
            sum(bool(t.parents) and t.kind not in DATA_MOVEMENT for t in trace) for trace in (self.source, self.target)
        ]
        return pairs if 2 * sum(pair.is_by_name for pair in pairs.values()) >= min(computed) else pairs | guesses

    def first_difference(self) -> FirstDifference | None:
        cleared = self.cleared()
        breaks = [pair for at, pair in self.pairs.items() if pair.error > max(self.noise, self.jump * self.before[at])]
        suspects = [pair for pair in breaks if pair.target not in cleared]
        if not suspects:
            suspects = [pair for pair in breaks if pair.is_by_name]
        # A slight break that the tolerance allows is not the cause, where a far larger one follows.
        min_error = min(max((pair.error for pair in suspects), default=0) / 10, 10 * self.noise)
        suspects = [pair for pair in suspects if pair.error >= min_error]
        lost = self._first_without_counterpart(cleared)
        # After a gross fault, a later tensor may resemble one of the source by chance.
        if (
            lost
            and suspects
            and not suspects[0].is_by_name
            and suspects[0].error > GROSS_ERROR
            and lost.target < suspects[0].target
        ):
            return self._describe("break", lost)
        if suspects:
            return self._describe("break", suspects[0])
        drifting = [pair for pair in self.pairs.values() if pair.error > self.noise and pair.target not in cleared]
        if drifting:
            return self._describe("drift", drifting[0])
        if lost := lost or self._first_on_a_lost_branch():
            return self._describe("break", lost)
        worst = max(self.pairs.values(), key=lambda pair: pair.error, default=None)
        return self._describe("drift", worst) if worst and worst.error else None

    def cleared(self) -> set[int]:
        """The tensors of the target that match, or lead to one that does."""
        cleared = {
            at for at, pair in self.pairs.items() if pair.error < self.noise / 5 and _varies(self.target[at].sample)
        }
        return with_ancestors(self.target, cleared)

    def _first_without_counterpart(self, cleared: Collection[int]) -> Pair | None:
        """Past a gross fault nothing pairs up, so it lies right after the last tensors that do."""
        matched = {pair.source for at, pair in self.pairs.items() if at in cleared}
        for at in range(max(cleared, default=0), len(self.target)):
            tensor = self.target[at]
            if tensor.parents and at not in cleared and at not in self.pairs and tensor.kind not in DATA_MOVEMENT:
                later = [
                    place
                    for place in range(max(matched, default=0), len(self.source))
                    if place not in matched
                    and self.source[place].parents
                    and self.source[place].kind not in DATA_MOVEMENT
                ]
                later.sort(key=lambda place: self.source[place].size != tensor.size)
                return Pair(later[0], at, math.inf, False) if later else None
        return None

    def _first_on_a_lost_branch(self) -> Pair | None:
        """Another branch may match up to its end, long after the one with the fault has stopped pairing up."""
        own = _never_matched(self.source, {pair.source for pair in self.pairs.values()})
        other = _never_matched(self.target, self.pairs)
        if not (own and other):
            return None
        return Pair(
            min(own, key=lambda at: self.source[at].size != self.target[other[0]].size), other[0], math.inf, False
        )

    def _describe(self, kind: Literal["break", "drift"], pair: Pair) -> FirstDifference:
        known = {
            other.source for other in self.pairs.values() if other.target < pair.target and other.source != pair.source
        }
        return FirstDifference(
            kind,
            _layers_since(self.source, pair.source, known),
            _layers_since(self.target, pair.target, self.pairs),
            self.source[pair.source].names[0],
            self.target[pair.target].names[0],
            pair.error if math.isfinite(pair.error) else None,
            self.before[pair.target],
            "name" if pair.is_by_name else "value" if math.isfinite(pair.error) else "position",
        )


def with_ancestors(trace: Sequence[Sketch], places: Iterable[int]) -> set[int]:
    found = set(places)
    for at in reversed(range(len(trace))):
        if at in found:
            found.update(trace[at].parents)
    return found


def _never_matched(trace: Sequence[Sketch], paired: Iterable[int]) -> list[int]:
    """The computed tensors that neither have a counterpart nor lead to one that has."""
    known = with_ancestors(trace, paired)
    return [
        at
        for at, tensor in enumerate(trace)
        if at not in known and tensor.parents and tensor.size >= _MIN_VALUES and tensor.kind not in DATA_MOVEMENT
    ]


def _distances(source: Sequence[Sketch], target: Sequence[Sketch]) -> tuple[Array, Array]:
    """Relative error and correlation of each tensor of the source with each of the target."""
    a, b = (np.stack([_comparable(tensor) for tensor in side]) for side in (source, target))
    squares, products = [(side**2).sum(axis=1) for side in (a, b)], a @ b.T
    errors = np.sqrt(np.maximum(squares[0][:, None] + squares[1] - 2 * products, 0) / (squares[0][:, None] + 1e-60))
    a, b = (side - side.mean(axis=1, keepdims=True) for side in (a, b))
    return errors, a @ b.T / (np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1)) + 1e-300)


def _comparable(tensor: Sketch) -> Array:
    """The stand-ins for infinity in a mask would drown all else, while a NaN must stand out."""
    values = tensor.sample.astype("float64")
    return np.where(np.isnan(values), 10 * tensor.peak + 1, np.where(np.abs(values) < HUGE, values, 0))


def _layers_since(trace: Sequence[Sketch], end: int, known: Collection[int]) -> list[str]:
    """The layers that lead from tensors which were compared to this one, in order."""
    found, waiting = set(), [end]
    while waiting:
        if (at := waiting.pop()) not in found and trace[at].parents:
            found.add(at)
            if at == end or trace[at].kind != "Split":
                waiting += [parent for parent in trace[at].parents if parent not in known]
    names = [trace[at].layer for at in sorted(found) if at == end or trace[at].kind != "Split"]
    return list(dict.fromkeys(names))[-_MAX_LAYERS_NAMED:]


def trace_both(plan: Plan, workers: Workers, case: Case, with_source: bool) -> Traces:
    assert plan.target
    workers.target.start(plan.target, "trace", case)
    source = workers.source.call(plan.source, "trace", generated.for_source(plan, case)) if with_source else []
    return Traces(source, workers.target.result(), plan.tolerance.compute_precision)


def _varies(sample: Array) -> bool:
    return bool(sample.max() > sample.min())  # a difference of infinities would make numpy warn
