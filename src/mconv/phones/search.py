"""Finds the cheapest layers to take out of fp16, so that the outputs come within their limits.

The errors of different layers are independent, so their squares add up. A run with only a group of layers in fp16
gives that group's part. The groups with the greatest parts are halved for as many runs as the model can afford.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mconv.phones.specs import Mode
from mconv.phones.watching import Watch

Modes: TypeAlias = Mapping[int, Mode]

_MIN_RUNS, _MAX_RUNS, _SECONDS_FOR_RUNS = 16, 64, 0.5
_MAX_ROUNDS = 8
_HUGE_ERROR = 1e4
# An island is about so much dearer than fp32 arithmetic, as it leaves the GPU and doubles the traffic to memory.
_ISLAND_COST = 3
# Each round aims a little below the goal, as its estimate is noisy.
_AIM = 0.95
# Below this share of the goal, a round has gone further than it had to.
_TOO_FAR, _STEPS_BACK = 0.8, 2


class _Upgrade(NamedTuple):
    """`gain` is the square of the error that goes away."""

    step: int
    mode: Mode
    gain: float
    cost: float


def choose_modes(watch: Watch, modes: Modes, goal: float) -> dict[int, Mode]:
    """Modes that are at least the given ones, and with which no error is above `goal`."""
    chosen, error = dict(modes), max(watch.errors(modes))
    with_winograd = [step for step in watch.replay.out_of_range(chosen) if watch.replay.specs[step].winograd]
    widened = chosen | {step: max(chosen[step], Mode.NO_WINOGRAD) for step in with_winograd}
    widened |= dict.fromkeys(watch.replay.out_of_range(widened), Mode.FP32)
    if error > goal and widened != chosen and (less := max(watch.errors(widened))) <= error / 2:
        chosen, error = widened, less
    if error <= goal:
        return chosen
    upgrades = _upgrades(watch, chosen)
    left = np.append(np.cumsum([upgrade.gain for upgrade in reversed(upgrades)])[::-1], 0)

    def with_first(count: int) -> dict[int, Mode]:
        return chosen | {each.step: each.mode for each in sorted(upgrades[:count], key=lambda each: each.mode)}

    too_few = count = 0
    for attempt in itertools.count():
        # A large error has saturated, and says little about how much of it has to go.
        allowed = min(left[count] * max(_AIM * goal / error, 0.3) ** 2, max(error, 3 * goal) ** 2)
        too_few, count = count, max(int((left > allowed).sum()), count + 1) if attempt < _MAX_ROUNDS else len(upgrades)
        if (error := max(watch.errors(with_first(count)))) <= goal or count >= len(upgrades):
            break
    for _ in range(_STEPS_BACK):
        if error < _TOO_FAR * goal and (middle := (too_few + count) // 2) > too_few:
            if (found := max(watch.errors(with_first(middle)))) <= goal:
                count, error = middle, found
            else:
                too_few = middle
    return with_first(count)


def worst_steps(watch: Watch, modes: Modes) -> list[int]:
    """Those that make most of the error, the worst first."""
    if overflowing := watch.replay.out_of_range(modes, least=0):
        return overflowing
    parts = _squared_errors(watch, modes)
    return [step for step in sorted(parts, key=lambda step: -parts[step]) if parts[step] >= max(parts.values()) / 4]


def _upgrades(watch: Watch, modes: Modes) -> list[_Upgrade]:
    """The best for its cost comes first."""
    replay, upgrades = watch.replay, []
    for step, part in _squared_errors(watch, modes).items():
        left, now = 1.0, replay.variance(step, modes[step])
        has_winograd = replay.specs[step].winograd and not replay.measured
        for mode in [Mode.NO_WINOGRAD] * bool(has_winograd) + [Mode.FP32_ARITHMETIC]:
            if mode > modes[step] and (less := replay.variance(step, mode) / now) < left:
                upgrades.append(_Upgrade(step, mode, part * (left - less), replay.cost(step, mode)))
                left = less
        upgrades.append(_Upgrade(step, Mode.FP32, part * left, replay.cost(step, Mode.FP32) * _ISLAND_COST))
    return sorted(upgrades, key=lambda upgrade: -upgrade.gain / upgrade.cost)


def _squared_errors(watch: Watch, modes: Modes) -> dict[int, float]:
    """For each step in fp16. Within a group, the steps share its part by the errors of their own results."""
    replay = watch.replay
    own = {step: replay.variance(step, mode) for step, mode in modes.items() if mode is not Mode.FP32}

    def measured(group: Sequence[int]) -> tuple[float, Sequence[int]]:
        return -(min(max(watch.errors({step: modes[step] for step in group})), _HUGE_ERROR) ** 2), group

    groups, parts = [(-math.inf, sorted(own))] if len(own) > 1 else [], dict.fromkeys(own, 1.0)
    for _ in range(int(np.clip(_SECONDS_FOR_RUNS / replay.estimated_seconds(), _MIN_RUNS, _MAX_RUNS)) // 2):
        if not groups:
            break
        _, group = heapq.heappop(groups)
        # The middle by the size of the errors, so that a step with a large one is soon alone.
        sums = np.cumsum([math.sqrt(own[step]) for step in group])
        middle = int(np.abs(sums[:-1] - sums[-1] / 2).argmin()) + 1
        for negated, half in map(measured, (group[:middle], group[middle:])):
            total = sum(own[step] for step in half)
            parts |= {step: -negated * own[step] / total for step in half}
            if len(half) > 1:
                heapq.heappush(groups, (negated, [*half]))
    return parts
