"""Which models a batch holds, where each goes, and with which options."""

from __future__ import annotations

import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mconv.api.options import sample_sources
from mconv.converters import file_names
from mconv.errors import ModelError
from mconv.support import files, text
from mconv.support.validation import require_valid

OPTIONS_VERSION = 1
_MODEL_NAME = re.compile(r"(?!\.).*(?<!\.failed)\.((xml|param)(\.txt)?|param\.bin|onnx)", re.IGNORECASE)
_OTHER_XML = re.compile(r"\s*(<[?!][^>]*>\s*)*<(?!net\b|html\b)\w", re.IGNORECASE)
_PLURALS = ("input-shape", "input-tensor", "output-tensor", "input")


def find_models(roots: Sequence[Path], out: Path, suffix: str) -> dict[str, tuple[Path, Path]]:
    """Source and target by the model's path below the folder that holds all the roots."""
    if missing := [root for root in roots if not root.exists()]:
        raise ModelError(f"cannot read {missing[0]}: there is no such file or folder", "check the path")
    found = {os.path.abspath(path): path for root in roots for path in (_below(root, out) if root.is_dir() else [root])}  # noqa: PTH100
    if not found:
        raise ModelError(
            f"there is no model in {', '.join(map(str, roots))}",
            "name .xml, .param or .onnx files, or folders with such",
        )
    top = os.path.commonpath([os.path.abspath(root if root.is_dir() else root.parent) for root in roots])  # noqa: PTH100
    names = {Path(absolute).relative_to(top): path for absolute, path in found.items()}
    twins = Counter((name.parent, file_names.stem(name).lower()) for name in names)

    def target(name: Path) -> Path:
        is_twin = twins[name.parent, file_names.stem(name).lower()] > 1
        return out / name.parent / ((name.name.replace(".", "_") if is_twin else file_names.stem(name)) + suffix)

    return {name.as_posix(): (path, target(name)) for name, path in names.items()}


def _below(root: Path, out: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(name for name in inner if name[0] != "." and not files.is_same(Path(folder, name), out))
        for path in (Path(folder, name) for name in sorted(names) if _MODEL_NAME.fullmatch(name)):
            if path.suffix.lower() != ".xml" or not _is_other_xml(path):
                yield path


def _is_other_xml(path: Path) -> bool:
    """Such as labels or test results. A file that cannot be read counts as a model, so that it is reported."""
    try:
        return _OTHER_XML.match(text.decode(text.read_bytes(path, 4096))) is not None
    except ModelError:
        return False


def options_by_model(path: Path, names: Sequence[str]) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Arguments of `convert` for each model, and warnings."""
    lines = text.read_text(path).split("\n")
    first = next((at for at, line in enumerate(lines) if re.match(r"\s*(\[|version\s*=|models\b.*=)", line)), 0)
    title = [line for line in lines[:first] if line.strip() and not line.lstrip().startswith("#")]
    first = 0 if any("=" in line for line in title) else first  # a misplaced setting is no title
    try:
        document = tomllib.loads("\n" * first + "\n".join(lines[first:]))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ModelError(f"{path} is broken TOML: {error}", "correct that line") from None
    require_valid(path, document, "batch", OPTIONS_VERSION)
    options: dict[str, dict[str, Any]] = {name: {} for name in names}
    notes = [f"{path.name}: skipped the text above the first table"] * bool(title)
    for pattern, table in document.get("models", {}).items():
        matches = [
            name
            for name in names
            if any(name == pattern or fnmatchcase(name, form) for form in (pattern, f"*/{pattern}"))
        ]
        notes += [f'{path.name}: "{pattern}" matches no model'] * (not matches)
        for name in matches:
            options[name] |= _arguments(table, path.parent)
    return options, notes


def _arguments(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Files are named relative to the TOML file."""
    arguments = {key.replace("-", "_") + "s" * (key in _PLURALS): value for key, value in table.items()}
    if "weights" in arguments:
        arguments["weights"] = folder / arguments["weights"]
    for key in arguments.keys() & {"inputs", "calibrate"}:
        arguments[key] = {name: folder / path for name, path in sample_sources(arguments[key]).items()}
    return arguments
