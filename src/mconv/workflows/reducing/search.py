"""Searches for the fewest points whose part still fails. It returns only what it has seen fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_MAX_SINGLY_REMOVED = 16


def smallest_failing(count: int, suspects: Sequence[int], fails: Callable[[Sequence[int]], bool]) -> Sequence[int]:
    """Of `count` points in the order of computing. Empty if not even all of them fail."""
    chosen = _widened(count, suspects, fails)
    step = len(chosen) // 2
    while step:
        if shorter := next(filter(fails, (chosen[:-step], chosen[step:])), None):
            chosen, step = shorter, min(step, len(shorter) // 2)
        else:
            step //= 2
    # What is left may still hold a branch that has no share in the fault.
    for point in chosen[1:-1] if len(chosen) <= _MAX_SINGLY_REMOVED else ():
        if fails(others := [at for at in chosen if at != point]):
            chosen = others
    return chosen


def _widened(count: int, suspects: Sequence[int], fails: Callable[[Sequence[int]], bool]) -> Sequence[int]:
    """The suspects, with as many neighbours as it takes to fail."""
    if suspects and fails(suspects):
        return suspects
    reach = 1 if suspects else count
    while True:
        window = range(max(min(suspects, default=0) - reach, 0), min(max(suspects, default=0) + reach + 1, count))
        if window and fails(window):
            return window
        if len(window) == count:
            return ()
        reach *= 3
