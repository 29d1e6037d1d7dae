"""Temporary folders. A run that is killed leaves its own, but their locks die with it, so the next run removes them."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mconv.support.locks import try_lock

_PREFIX, _IN_USE = "mconv-scratch-", ".mconv-lock"
_RANDOM_PART = "[a-z0-9_]" * 8  # as mkdtemp makes it


@contextmanager
def temporary_folder() -> Iterator[Path]:
    clear_temporary_folders()
    with locked_folder(Path(tempfile.gettempdir()), _PREFIX) as folder:
        (folder / "files").mkdir()  # apart from the lock, as publishing into a folder takes one of that name
        yield folder / "files"


def clear_temporary_folders() -> None:
    with suppress(OSError):  # there may be no folder for them
        remove_abandoned(Path(tempfile.gettempdir()), _PREFIX)


@contextmanager
def locked_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder, which `remove_abandoned` spares while the block lasts."""
    with ExitStack() as stack:
        lock = None
        while lock is None:  # until it is locked, another run may take it for abandoned
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            with suppress(FileNotFoundError):
                lock = try_lock(folder / _IN_USE)
        stack.callback(os.close, lock)
        yield folder


def remove_abandoned(parent: Path, prefix: str, rescue: Callable[[Path], None] | None = None) -> None:
    """Removes this user's folders that no process holds. `rescue` gets each of them first."""
    for folder in parent.glob(prefix + _RANDOM_PART):
        with suppress(OSError), ExitStack() as stack:  # it may be just about to go
            is_own = not folder.is_symlink() and (os.name != "posix" or folder.stat().st_uid == os.geteuid())
            if is_own and (lock := try_lock(folder / _IN_USE, strict=True)) is not None:
                stack.callback(shutil.rmtree, folder, ignore_errors=True)  # Windows removes no file that is open
                stack.callback(os.close, lock)
                if rescue:
                    rescue(folder)
                shutil.rmtree(folder)
