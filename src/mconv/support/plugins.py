"""Runs the user's files that describe custom layers."""

from __future__ import annotations

import os
import runpy

from mconv.errors import UsageError
from mconv.support.files import PathLike


def load_plugin(path: PathLike) -> None:
    try:
        runpy.run_path(os.fspath(path))
    except Exception as error:
        hint = "see docs/custom-layers.md for what it should hold"
        raise UsageError(f"the plugin {path} failed: {error}", hint) from None
