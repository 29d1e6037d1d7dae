"""Questions about paths."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

from mconv.support import limits

PathLike: TypeAlias = str | os.PathLike[str]


def is_same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


def stays_inside(entry: str) -> bool:
    """Whether a path from a file leads nowhere but down, on every system."""
    path = PureWindowsPath(entry)
    return not path.anchor and ".." not in path.parts and "\0" not in entry and len(entry) <= limits.MAX_PATH_LENGTH


def lies_in(path: Path, folder: Path) -> bool:
    """Whether the path is below the folder, with links followed."""
    return path.resolve().is_relative_to(folder.resolve())
