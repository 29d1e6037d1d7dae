"""Validates a file that people write by hand against its JSON Schema."""

from __future__ import annotations

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from mconv.errors import ModelError
from mconv.results.conversions import Obstacle


def require_valid(path: Path, document: Any, schema: str, newest: int) -> None:
    from jsonschema import Draft202012Validator

    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > newest:
        raise ModelError(f"{path} has version {version}, and this mconv reads up to {newest}", "update mconv")
    schema_file = files("mconv.schemas") / f"{schema}.schema.json"
    validator = Draft202012Validator(json.loads(schema_file.read_text()))
    try:
        faults = [Obstacle(error.json_path, error.message[:200]) for error in validator.iter_errors(document)]
    except RecursionError:
        faults = [Obstacle("$", "it is nested too deeply")]
    if faults:
        raise ModelError(f"{path} is not valid", f"{schema_file} says what it may hold", faults)
