"""The TOML file with options for single models, which schemas/batch.schema.json describes."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mconv.errors import ModelError
from mconv.files.fences import unfenced
from mconv.options.checking import sample_sources
from mconv.support import text
from mconv.support.selection import fixed_values
from mconv.support.validation import require_valid

VERSION = 1
_FIRST_LINE = re.compile(r"\s*(\[|version\s*=|models\b.*=)")
# The keys are named as the flags are, and these arguments of `convert` are in the plural.
_PLURALS = ("input-shape", "input-range", "input-tensor", "output-tensor", "input", "fix-input", "device")


def options_by_model(path: Path, names: Sequence[str]) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Arguments of `convert` for each model, and warnings."""
    document, notes = _read(path)
    options: dict[str, dict[str, Any]] = {name: {} for name in names}
    for pattern, table in document.get("models", {}).items():
        matches = [name for name in names if _matches(name, pattern)]
        if not matches:
            notes.append(f'{path.name}: "{pattern}" matches no model')
        for name in matches:
            options[name] |= _arguments(table, path.parent)
    return options, notes


def _read(path: Path) -> tuple[dict[str, Any], list[str]]:
    content, notes = unfenced(path, text.read_text(path), lambda part: "=" in part)
    lines = content.split("\n")
    first = next((at for at, line in enumerate(lines) if _FIRST_LINE.match(line)), 0)
    title = [line for line in lines[:first] if line.strip() and not line.lstrip().startswith("#")]
    if title and not any("=" in line for line in title):  # a misplaced setting is no title
        lines[:first] = [""] * first
        notes.append(f"{path.name}: skipped the text above the first table")
    try:
        document = tomllib.loads("\n".join(lines))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ModelError(f"{path} is broken TOML: {error}", "correct that line") from None
    require_valid(path, document, "batch", VERSION)
    if not document.get("models"):
        notes.append(f"{path.name} holds no options")
    return document, notes


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"*/{pattern}")


def _arguments(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The table as arguments of `convert`. Files are named relative to the TOML file."""
    arguments = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        arguments[f"{name}s" if key in _PLURALS else name] = value
    if "weights" in arguments:
        arguments["weights"] = folder / arguments["weights"]
    for key in arguments.keys() & {"inputs", "calibrate"}:
        arguments[key] = {name: folder / path for name, path in sample_sources(arguments[key]).items()}
    if "fix_inputs" in arguments:
        values = fixed_values(arguments["fix_inputs"]).items()
        arguments["fix_inputs"] = {name: folder / value if isinstance(value, Path) else value for name, value in values}
    return arguments
