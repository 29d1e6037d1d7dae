"""Lock files that end with their process. The filelock package would add asyncio, and 30 ms, to every start."""

from __future__ import annotations

import importlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

# Windows has no flock, but can delete a file when its last handle closes.
_FCNTL: Any = importlib.import_module("fcntl") if os.name == "posix" else None
_WHILE_OPEN = os.O_EXCL | getattr(os, "O_TEMPORARY", 0)


def try_lock(path: Path, strict: bool = False) -> int | None:
    """A descriptor that holds the lock, or None if another holds it.

    On a file system without locks everyone gets it, unless `strict` is set.
    """
    try:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR | (os.O_NOFOLLOW if _FCNTL else _WHILE_OPEN), 0o666)
    except FileExistsError:
        return None
    try:
        if _FCNTL:
            _FCNTL.flock(descriptor, _FCNTL.LOCK_EX | _FCNTL.LOCK_NB)
        is_held = os.path.samestat(os.fstat(descriptor), path.stat())  # its last holder may have removed it
    except (BlockingIOError, FileNotFoundError):
        is_held = False
    except OSError:
        is_held = not strict
    if not is_held:
        os.close(descriptor)
    return descriptor if is_held else None


def release(path: Path, descriptor: int) -> None:
    with suppress(OSError):
        path.unlink()
    os.close(descriptor)
