"""The folder that gets a reduced model. It appears whole or not at all, and never in the place of a user's files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from mconv.errors import UsageError
from mconv.support import files


def require_free(folder: Path, written: Iterable[Path]) -> None:
    """`written` are the other files that the command writes."""
    try:
        is_taken = os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise UsageError(f"cannot look into {folder}: {error.strerror}", "give --reduce a new folder") from None
    if is_taken or files.is_same(folder, Path.cwd()):
        raise UsageError(
            f"{folder} is in use, and --reduce overwrites nothing", "name a new folder, or remove that one"
        )
    for path in written:
        if files.lies_in(path, folder) or files.lies_in(folder, path):
            raise UsageError(f"{path} would be in the way of {folder}", "give --reduce a folder of its own")


def publish(staged: Path, folder: Path) -> None:
    """One rename, which the system refuses if something has been put into `folder` meanwhile."""
    staged.rename(folder.resolve())
