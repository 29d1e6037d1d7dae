"""Signatures of files and of mconv itself, which tell later whether a result is still up to date."""

from __future__ import annotations

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

# None is that of a file that is not there.
Signature: TypeAlias = dict[str, Any] | None


@cache
def mconv_digest() -> str:
    """Of the code itself, since every commit that is installed from git has the same version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _identity(path: Path) -> dict[str, int]:
    """Archives and `cp -p` can give another file the same size and time, but not the same ctime."""
    status = path.stat()
    return {
        "size": status.st_size,
        "mtime_ns": status.st_mtime_ns,
        "ctime_ns": status.st_ctime_ns,
        "inode": status.st_ino,
    }


def signature(path: Path) -> Signature:
    return {**_identity(path), "sha256": _digest(path)} if path.is_file() else None


def is_unchanged(path: Path, known: Signature) -> bool:
    """A checkout or a copy changes the times, but not the content."""
    if known is None or not path.is_file():
        return known is None and not path.is_file()
    now = _identity(path)
    is_untouched = now.items() <= known.items() and os.name == "posix"  # Windows's ctime is that of the creation
    return is_untouched or (now["size"] == known["size"] and _digest(path) == known["sha256"])


def files_of(path: Path) -> list[Path]:
    """All that is below a folder, or else the path itself."""
    return sorted(path.rglob("*")) or [path]
