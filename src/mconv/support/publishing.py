"""How new files take their place without ever being seen half-written, or mixed with those of another run."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from mconv.errors import ModelError
from mconv.support.locks import release, try_lock

# Gets the paths that are about to be written, while their folder is locked, and raises to keep them as they are.
Guard: TypeAlias = Callable[[Sequence[Path]], None]

_STAGING_PREFIX, _LOCK = ".mconv-staged-", ".mconv-lock"
_LOCK_TIMEOUT_S, _POLL_S = 60, 0.01


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while (lock := try_lock(folder / _LOCK)) is None:
        if time.monotonic() > deadline:
            raise ModelError(f"another mconv keeps {folder} locked", f"end it, or else remove {folder / _LOCK}")
        time.sleep(_POLL_S)
    try:
        yield
    finally:
        release(folder / _LOCK, lock)


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A hidden folder on the file system of `target`, from which `publish` can move files."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with _exclusive(target.parent):
                _remove_abandoned(target.parent)
                folder = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=target.parent))
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                if (lock := try_lock(folder / _LOCK)) is not None:
                    stack.callback(os.close, lock)
            yield folder
    except OSError as error:
        raise ModelError(
            f"cannot write {target}: {error.strerror or error}", "check the folder, its permissions and the free space"
        ) from None


def _remove_abandoned(parent: Path) -> None:
    """A run that was killed leaves its folder, but its lock dies with it."""
    for folder in parent.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError):  # it may be another user's, or be just about to go
            if not folder.is_symlink() and (lock := try_lock(folder / _LOCK, strict=True)) is not None:
                os.close(lock)
                shutil.rmtree(folder)


def publish(staged: Sequence[Path], folder: Path, guard: Guard | None = None) -> list[Path]:
    """Moves a graph and its weights. A kill leaves the old pair, the new pair or no graph; an error, the old pair."""
    paths = [folder / path.name for path in staged]
    with _exclusive(folder):
        if guard:
            guard(paths)
        if len(staged) == 1:
            staged[0].replace(paths[0])
            return paths
        backups = [(path, staged[0].with_name(f".old{at}")) for at, path in enumerate(paths) if os.path.lexists(path)]
        moves = [*backups, *zip(staged[::-1], paths[::-1])]
        try:
            for origin, destination in moves:
                origin.replace(destination)
        except BaseException:
            for origin, destination in reversed(moves):
                if not os.path.lexists(origin):
                    destination.replace(origin)
            raise
    return paths


def write_whole(path: Path, data: bytes, guard: Guard | None = None) -> None:
    with staging(path) as folder:
        (folder / path.name).write_bytes(data)
        publish([folder / path.name], path.parent, guard)
