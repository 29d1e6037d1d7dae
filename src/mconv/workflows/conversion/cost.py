"""The sizes of a source and its target, and the warnings for a target that costs much more."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from mconv.results.conversions import Cost

_MAX_SIZE_RATIO, _MAX_TIME_RATIO = 2, 3
# Smaller differences are of no concern, whatever their ratio.
_MIN_EXTRA_BYTES, _MIN_EXTRA_S = 2**16, 1e-3


class Size(NamedTuple):
    nbytes: int
    layers: int

    @staticmethod
    def of(files: Iterable[Path], layers: int) -> Size:
        return Size(sum(path.stat().st_size for path in set(files) if path.is_file()), layers)


def cost_of(source: Size, target: Size) -> Cost:
    return Cost(source.nbytes, target.nbytes, source.layers, target.layers)


def cost_warnings(cost: Cost) -> Iterator[str]:
    before, after = cost.source_bytes, cost.target_bytes
    if after > max(_MAX_SIZE_RATIO * before, before + _MIN_EXTRA_BYTES):
        yield f"the target is {after / before:.1f} times as large as the source; see docs/precision.md"
    if cost.source_seconds and cost.target_seconds:
        quick, slow = cost.source_seconds, cost.target_seconds
        if slow > max(_MAX_TIME_RATIO * quick, quick + _MIN_EXTRA_S):
            yield f"the target takes {slow / quick:.1f} times as long as the source here, each in its runtime"
