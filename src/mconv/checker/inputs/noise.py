"""The fixed noise that stands in for random numbers, so that both sides of a check compute with the same.

Each random op has a stream: a table of numbers, which its result repeats element by element.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from mconv.checker.formulas import evaluate
from mconv.checker.specs import Array, Case, Draw

PERIOD = 10_007  # a prime, so that rows of noise do not repeat each other
_MARGIN = 1e-3  # close to 0 and 1, the logarithm in Box-Muller magnifies rounding


def table(stream: int, is_normal: bool) -> Array:
    """Standard noise. Normal noise is the Box-Muller transform of this stream and the next."""
    if is_normal:
        first, second = (table(each, False).astype(float) for each in (stream, stream + 1))
        return (np.sqrt(-2 * np.log(first)) * np.cos(2 * np.pi * second)).astype("float32")
    return np.random.default_rng(stream).uniform(_MARGIN, 1 - _MARGIN, PERIOD).astype("float32")


def _stream(name: str) -> int:
    return 2 * zlib.crc32(name.encode(errors="replace"))


def streams(found: Sequence[tuple[str, bool]], draws: Sequence[Draw]) -> list[int]:
    """A stream for each random op of a file, given its name and whether it is normal.

    The source's ops go by their names. Those of another file go by their order, and two uniform ones may stand
    for a normal one.
    """
    ordered = [_stream(draw.name) + at for draw in draws for at in range(2 if draw.is_normal else 1)]
    starts = np.cumsum([0, *(2 if is_normal else 1 for _, is_normal in found)])
    if starts[-1] == len(ordered) and {name for name, _ in found} != {draw.name for draw in draws}:
        return [ordered[start] for start in starts[:-1]]
    return [_stream(name) for name, _ in found]


def noise_inputs(draws: Sequence[Draw], inputs: Case) -> dict[str, Array]:
    """For a model that takes its noise as further inputs."""
    shapes = [array.shape for array in inputs]
    return {
        draw.input: np.resize(table(_stream(draw.name), draw.is_normal), evaluate(draw.shape, shapes))
        for draw in draws
        if draw.input
    }
