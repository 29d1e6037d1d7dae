"""Picks the reader or writer for a format. Each is imported only when it is needed."""

from __future__ import annotations

import os
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from mconv.errors import UsageError
from mconv.support.selection import Selection, ShapeOption, parse_shapes

PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[str], None]


def quietly(step: str) -> None:
    """The progress callback of those who gave none."""


def select(
    input_shapes: ShapeOption, input_tensors: Sequence[str], output_tensors: Sequence[str], weights: PathLike | None
) -> Selection:
    inputs, outputs = (
        [names] if isinstance(names, str) else list(dict.fromkeys(names)) for names in (input_tensors, output_tensors)
    )
    return Selection(parse_shapes(input_shapes), inputs, outputs, None if weights is None else Path(weights))


def load_plugin(path: PathLike) -> None:
    try:
        runpy.run_path(os.fspath(path))
    except Exception as error:
        hint = "see docs/custom-layers.md for what it should hold"
        raise UsageError(f"the plugin {path} failed: {error}", hint) from None
