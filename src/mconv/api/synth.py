"""`mconv.synth`."""

from __future__ import annotations

from pathlib import Path

from mconv.errors import UsageError
from mconv.results.conversions import Conversion
from mconv.support.files import PathLike
from mconv.support.selection import Selection, ShapeOption, parse_shapes
from mconv.workflows.conversion.synthesis import write_random_weights


def synth(source: PathLike, target: PathLike, *, input_shapes: ShapeOption = None, seed: int = 0) -> Conversion:
    """Writes a clean copy of the graph to `target`, and seeded random weights beside it."""
    selection = Selection(parse_shapes(input_shapes))
    if seed < 0:
        raise UsageError(f"the seed {seed} is negative", "choose one from 0 up")
    return write_random_weights(Path(source), Path(target), selection, seed)
