"""The options of a check, which `convert` and `check` share."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from mconv.errors import UsageError
from mconv.support.files import PathLike

COMPUTE_PRECISIONS = ("fp32", "fp16", "int8")
# Files, folders or arrays by the name of an input, or strings such as "image=cat.png".
Inputs: TypeAlias = "Mapping[str, Any] | Sequence[PathLike] | PathLike | None"
# One number or one per channel, by the name of an input, or strings such as "image=124,116,104".
Numbers: TypeAlias = "Mapping[str, Sequence[float] | float] | Sequence[float] | Sequence[str] | float | str | None"


class CheckOptions(TypedDict, total=False):
    """The options of a check. Each is the option of the command line that has its name."""

    inputs: Inputs
    seed: int
    samples: int | None
    tolerance: str | float | None
    min_cosine: float | None
    top_k: int
    timeout: float | None
    mean: Numbers
    scale: Numbers
    reverse_channels: bool
    report: PathLike | None
    junit: PathLike | None
    save_reference: PathLike | None


def validate(options: CheckOptions, check: bool = True) -> None:
    if not check and result_files(options):
        raise UsageError("without a check there is nothing to report or save", "leave out --no-check")
    if unknown := sorted(options.keys() - CheckOptions.__optional_keys__):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    bounds = {
        "seed": (0, math.inf),
        "samples": (1, 10**6),
        "top_k": (1, math.inf),
        "min_cosine": (-1, 1),
        "timeout": (1e-3, 10**6),
    }
    for key, (low, high) in bounds.items():
        number: Any = options.get(key)
        if number is not None and not low <= number <= high:
            span = f"from {low} up" if high == math.inf else f"from {low} to {high}"
            raise UsageError(f"--{key.replace('_', '-')} cannot be {number}", f"choose a number {span}")
    if relative_error(options) is not None and options.get("min_cosine") is not None:
        raise UsageError("--tolerance and --min-cosine both set the limit", "give one of them")


def relative_error(options: CheckOptions) -> float | None:
    tolerance = options.get("tolerance")
    if tolerance is None or tolerance in COMPUTE_PRECISIONS:
        return None
    try:
        if 0 <= float(tolerance) < math.inf:
            return float(tolerance)
    except ValueError:
        pass
    raise UsageError(
        f'"{tolerance}" is no tolerance', f"choose one of {', '.join(COMPUTE_PRECISIONS)}, or a number such as 1e-4"
    )


def result_files(options: CheckOptions) -> list[Path]:
    return [Path(path) for path in (options.get("report"), options.get("junit"), options.get("save_reference")) if path]


def sample_sources(given: Inputs) -> dict[str, Any]:
    """A path or an array by the name of an input. The name "" is for the only input."""
    if isinstance(given, Mapping):
        import numpy as np

        return {
            name: Path(item) if isinstance(item, str | os.PathLike) else np.asarray(item)
            for name, item in given.items()
        }
    sources: dict[str, Any] = {}
    items = [given] if isinstance(given, str | os.PathLike) else given or ()
    for item in map(str, items):
        name, path = "", item
        if "=" in item and not Path(item).exists():
            name, path = item.split("=", 1)
        if name in sources:
            raise UsageError(f'samples are given twice for "{name or "the input"}"', "put them into one folder")
        sources[name] = Path(path)
    return sources
