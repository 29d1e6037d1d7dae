"""The files that the options of a conversion or a check name, whose change makes it run again."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mconv.options.checking import sample_sources
from mconv.support.selection import fixed_values
from mconv.support.signatures import files_of


def files_in(arguments: Mapping[str, Any]) -> list[Path]:
    """Samples and constants."""
    named = [item for key in ("inputs", "calibrate") for item in sample_sources(arguments.get(key)).values()]
    named += [item for item in fixed_values(arguments.get("fix_inputs")).values() if isinstance(item, Path)]
    return [path for item in named for path in files_of(item)]
