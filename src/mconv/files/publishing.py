"""How new files take their place without ever being seen half-written, or mixed with those of another run."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeAlias

from mconv.errors import ModelError
from mconv.support import scratch
from mconv.support.locks import release, try_lock

# Gets the paths that are about to be written, while their folder is locked, and raises to keep them as they are.
Guard: TypeAlias = Callable[[Sequence[Path]], None]

_STAGING_PREFIX, _LOCK, _JOURNAL = ".mconv-staged-", ".mconv-lock", ".moves"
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
    scratch.clear_temporary_folders()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with _exclusive(target.parent):
                scratch.remove_abandoned(target.parent, _STAGING_PREFIX, _finish_moves)
                folder = stack.enter_context(scratch.locked_folder(target.parent, _STAGING_PREFIX))
            yield folder
    except OSError as error:
        raise ModelError(
            f"cannot write {target}: {error.strerror or error}", "check the folder, its permissions and the free space"
        ) from None


def _identity(path: Path) -> list[int] | None:
    """What a file keeps when it is moved."""
    status = path.lstat() if os.path.lexists(path) else None
    return status and [status.st_ino, status.st_size, status.st_mtime_ns]


def _finish_moves(staged: Path) -> None:
    """Completes a pair that a killed run was moving, unless someone has put other files in its place since."""
    try:
        graph, weights, identities = json.loads((staged / _JOURNAL).read_bytes())
    except (FileNotFoundError, ValueError):  # nothing had been moved
        return
    folder, is_waiting = staged.parent, (staged / weights).exists()
    found = _identity(folder / weights)
    if not os.path.lexists(folder / graph) and (found in identities if found else is_waiting):
        for name in (weights, graph) if is_waiting else (graph,):
            (staged / name).replace(folder / name)


def publish(staged: Sequence[Path], folder: Path, guard: Guard | None = None) -> list[Path]:
    """Moves a graph and its weights. An error leaves the old pair.

    A kill leaves the old pair, the new pair or no graph, and then the next `staging` in the folder completes the new.
    """
    paths = [folder / path.name for path in staged]
    with _exclusive(folder):
        if guard:
            guard(paths)
        if len(staged) == 1:
            staged[0].replace(paths[0])
            return paths
        journal = [*(path.name for path in paths), [_identity(paths[1]), _identity(staged[1])]]
        staged[0].with_name(_JOURNAL).write_text(json.dumps(journal))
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
