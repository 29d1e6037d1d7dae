"""What a comparator finds for one output, on one round of inputs."""

from __future__ import annotations

from dataclasses import dataclass

from mconv.checker.compare.measures import Difference

# Why a match is not informative, or why elements are not compared. Each completes "the source's output is".
EMPTY, NOT_FINITE, CONSTANT, UNMOVED = "empty", "NaN or infinite", "constant", "the same for different inputs"
ILL_CONDITIONED, TIED, NO_DETECTIONS = "ill-conditioned", "picked among tied scores", "without clear detections"


@dataclass(frozen=True)
class Judgement:
    """`difference` is the worst one, in the sample at position `case`."""

    difference: Difference
    case: int = 0
    # Why no element that was compared has moved with the input. Empty if one has.
    doubt: str = ""
    # The share of elements that differ but were not compared, and why.
    skipped: float = 0
    skipped_because: str = ""

    @property
    def is_wrong(self) -> bool:
        return self.difference.is_too_large
