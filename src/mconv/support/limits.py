"""Bounds on what a file may ask for, far above any real model, so that a hostile one is refused quickly."""

from __future__ import annotations

from functools import partial

from mconv.errors import ModelError, Unsupported

MAX_LAYERS = 200_000  # with functions and loops written out
MAX_STEPS = 10 * MAX_LAYERS  # ops that mconv may build for them
MAX_PIECES = 1 << 14  # into which one layer is taken apart, such as one for each place in its kernel
MAX_AXES = 16
DEEPEST_NESTING = 32  # of sub-graphs, functions and shape expressions
LARGEST_FOLDED = 1 << 26  # elements of a constant that is larger than those it is computed from
MAX_TEXT_BYTES = 1 << 27  # bytes of a graph without its weights, a descriptor or an options file
MAX_STAGES = 10_000
MAX_PATH_LENGTH = 1024


def max_elements(inputs: int, stored: int) -> int:
    """In memory at once, for a model with so many elements of inputs and bytes of files."""
    return 2**28 + 256 * inputs + 64 * stored


def max_operations(inputs: int, stored: int) -> int:
    """In one run: as if each weight were used at each place of the inputs, or of what small inputs are scaled up to."""
    return 10**11 + 4 * (inputs + 10**5) * (stored + 10**4)


def require(count: int, limit: int, subject: str, what: str) -> None:
    if count > limit:
        message = f"{subject} {count:,} {what}, and mconv takes up to {limit:,}"
        raise ModelError(message, "the file is probably damaged; if not, split the model")


def _bounded(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise Unsupported(f"it needs {count:,} {what}, and mconv takes up to {limit:,}")
    return count


# These are for one layer, whose place the caller knows. Each returns the count.
axes = partial(_bounded, limit=MAX_AXES, what="axes in one tensor")
entries = partial(_bounded, limit=MAX_LAYERS, what="entries in a list of sizes or axes")
pieces = partial(_bounded, limit=MAX_PIECES, what="separate pieces")
table = partial(_bounded, limit=LARGEST_FOLDED, what="numbers in a computed table")
