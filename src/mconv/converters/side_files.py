"""Files that are written beside a model, such as its metadata. The first line of each says whose it is."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from mconv.converters.file_names import split_target
from mconv.errors import ModelError, UsageError
from mconv.files import publishing
from mconv.support import text

VERSION = 1
SHARED_METADATA = "metadata.yaml"
METADATA, BLOB_IDS, BYTES = ".metadata.yaml", ".id.h", ".mem.h"
_FIRST_LINE = re.compile(r'(?:#|//) Written by mconv, version (\d{1,9}), for (".*")\s*$', re.MULTILINE)


def named_after(graph: Path, suffix: str) -> Path:
    return graph.with_name(split_target(graph)[0] + suffix)


def version_and_owner(path: Path) -> tuple[int, str]:
    """(0, "") for a file that mconv has not written."""
    with suppress(ModelError, ValueError):
        if match := _FIRST_LINE.match(text.decode(text.read_bytes(path, 4096))):
            return int(match[1]), json.loads(match[2])
    return 0, ""


def is_free(path: Path, target: Path) -> bool:
    return not os.path.lexists(path) or version_and_owner(path)[1] == target.name


def require_free(paths: Iterable[Path], target: Path) -> None:
    for path in paths:
        if not is_free(path, target):
            message = f"writing {target} would overwrite {path}, which mconv has not written for it"
            raise UsageError(message, f"move {path}, or choose another name")


def write(path: Path, target: Path, parts: Iterable[str]) -> Path:
    with publishing.staging(path) as folder:
        with (folder / path.name).open("w", encoding="utf-8", newline="\n") as file:
            comment = "//" if path.suffix == ".h" else "#"
            file.write(f"{comment} Written by mconv, version {VERSION}, for {json.dumps(target.name)}\n")
            file.writelines(parts)
        return publishing.publish([folder / path.name], path.parent, lambda paths: require_free(paths, target))[0]


def remove_outdated(target: Path, current: Sequence[Path]) -> None:
    """What was written for an earlier model of this name would be untrue of the new one."""
    own = [named_after(target, suffix) for suffix in (METADATA, BLOB_IDS, BYTES)]
    for path in (*own, target.with_name(SHARED_METADATA)):
        if path not in current and os.path.lexists(path) and is_free(path, target):
            path.unlink()
