"""Bounds on what a file may ask for, far above any real model, so that a hostile one is refused quickly."""

from __future__ import annotations

from mconv.errors import ModelError

MOST_LAYERS = 500_000
MOST_AXES = 16
DEEPEST_NESTING = 32  # of sub-graphs, functions and shape expressions
LARGEST_FOLDED = 1 << 26  # elements of a constant that is larger than those it is computed from
LARGEST_TEXT = 1 << 28  # bytes of a graph, descriptor or options file
MOST_STAGES = 10_000
LONGEST_PATH = 1024


def require(count: int, limit: int, subject: str, what: str) -> None:
    if count > limit:
        message = f"{subject} {count:,} {what}, and mconv reads up to {limit:,}"
        raise ModelError(message, "the file is probably damaged; if not, split the model")
