"""Which models a batch holds, and where each goes."""

from __future__ import annotations

import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mconv.converters import file_names
from mconv.converters.dispatch import missing_extra
from mconv.converters.registry import BY_SUFFIX, FORMATS, GRAPH_SUFFIXES, Target
from mconv.errors import ModelError
from mconv.files.recognition import FOREIGN_SUFFIXES, is_checkpoint
from mconv.results.batches import Skipped
from mconv.results.conversions import Obstacle
from mconv.support import files, text
from mconv.support.wording import alternatives

_SUFFIXES = [*GRAPH_SUFFIXES, *(f"{each.suffix}.txt" for each in FORMATS.values() if each.is_in_text)]
_MODEL_NAME = re.compile(rf"(.*)({'|'.join(map(re.escape, _SUFFIXES))})", re.IGNORECASE | re.DOTALL)
_OTHER_XML = re.compile(r"\s*(?:(?:<!--.*?-->|<[?!][^>]*>)\s*)*+<(?!net\b|html\b)\w", re.IGNORECASE | re.DOTALL)


class Found(NamedTuple):
    """`models` has source and target. Names are paths below the folder that holds all the roots."""

    models: dict[str, tuple[Path, Path]]
    skipped: list[Skipped]


def find_models(roots: Sequence[Path], out: Path, suffix: str, trusts_sources: bool = False) -> Found:
    if missing := [root for root in roots if not root.exists()]:
        raise ModelError(f"cannot read {missing[0]}: there is no such file or folder", "check the path")
    folders = [os.path.abspath(root if root.is_dir() else root.parent) for root in roots]  # noqa: PTH100
    top = os.path.commonpath(folders) if folders else ""
    names: dict[Path, Path] = {}
    reasons: dict[Path, str] = {}
    for root in roots:
        for path, reason in sorted(_below(root, out), key=_files_first) if root.is_dir() else [(root, "")]:
            name = Path(os.path.relpath(path, top))
            if reason := reason or (_why_not_source(path, trusts_sources) if root.is_dir() else ""):
                reasons[name] = reason
            else:
                names[name] = path
    skipped = [Skipped(name.as_posix(), reason) for name, reason in reasons.items() if name not in names]
    if not names:
        raise ModelError(
            f"there is no model in {', '.join(map(str, roots))}",
            f"name {alternatives(BY_SUFFIX)} files, or folders with such",
            [Obstacle(each.name, each.reason) for each in skipped],
        )
    # A model in a format that mconv also writes keeps its name beside the file that it was exported from.
    keys = {name: (name.parent, file_names.stem(name).lower()) for name in names}
    all_stems, own_stems = (
        Counter(keys.values()),
        Counter(keys[name] for name in names if not _is_source_only(names[name])),
    )

    def target(name: Path) -> Path:
        stem = file_names.stem(name)
        if (all_stems if _is_source_only(names[name]) else own_stems)[keys[name]] > 1:
            stem = name.name.replace(".", "_")
        return out / name.parent / (stem + suffix)

    return Found({name.as_posix(): (path, target(name)) for name, path in names.items()}, skipped)


def _is_source_only(path: Path) -> bool:
    return not isinstance(file_names.named_format(path), Target | None)


def _why_not_source(path: Path, is_trusted: bool) -> str:
    """For a file that was found in a folder. One that the user has named gets an error instead."""
    if not (named := file_names.named_format(path)):
        return ""
    if named.can_hold_code and not is_trusted:
        return "it may hold code, so it takes --trust-source"
    if error := missing_extra(named):
        return f"{error.message}; {error.hint}"
    return "it is a checkpoint, which holds no graph" if named.can_hold_code and is_checkpoint(path) else ""


def _files_first(entry: tuple[Path, str]) -> tuple[tuple[str, ...], str]:
    return entry[0].parent.parts, entry[0].name


def _below(root: Path, out: Path) -> Iterator[tuple[Path, str]]:
    """Each model with "", and what might be or hold one with the reason why it is skipped."""
    waiting, visited = deque([root]), dict[Path, Path]()
    while waiting:
        folder = waiting.popleft()
        if folder != root and (reason := _why_not_folder(folder, root, out, visited)):
            yield folder, reason
            continue
        visited[folder.resolve()] = folder
        try:
            paths = sorted(folder.iterdir())
            inner = {path for path in paths if path.is_dir()}
        except OSError as error:
            yield folder, f"it cannot be read: {error.strerror}"
            continue
        for path in paths:
            if path not in inner:
                yield from _file(path)
            elif path.is_symlink():  # links come last, so that a folder goes by its own name
                waiting.append(path)
            else:
                waiting.appendleft(path)


def _why_not_folder(folder: Path, root: Path, out: Path, visited: dict[Path, Path]) -> str:
    if folder.name.startswith("."):
        return "it is hidden"
    if files.is_same(folder, out) or (files.lies_in(folder, out) and not files.lies_in(root, out)):
        return "it holds the results"
    if files.lies_in(folder.parent, folder) or files.lies_in(root, folder):
        return "it links to a folder above itself"
    if same := visited.get(folder.resolve()):
        return f"it is the same folder as {same}"
    return ""


def _file(path: Path) -> Iterator[tuple[Path, str]]:
    if match := _MODEL_NAME.fullmatch(path.name):
        if path.name.startswith("."):
            yield path, "it is hidden"
        elif match[1].lower().endswith(".failed"):
            yield path, "it has failed an earlier check"
        elif path.suffix.lower() == ".xml" and _is_other_xml(path):
            yield path, "it is XML, but no model"
        else:
            yield path, ""
    elif file_names.named_format(path) and not path.name.startswith("."):
        yield path, ""
    elif path.suffix.lower() in FOREIGN_SUFFIXES:
        yield path, f"mconv does not read {path.suffix.lower()} models"
    elif not path.exists():
        yield path, "it is a broken link"


def _is_other_xml(path: Path) -> bool:
    """Such as labels or test results. A file that cannot be read counts as a model, so that it is reported."""
    try:
        return _OTHER_XML.match(text.decode(text.read_bytes(path, 4096))) is not None
    except ModelError:
        return False
