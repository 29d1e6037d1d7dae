"""Which files may be replaced: one that the user has named, and any other only if it is known to be the target's."""

from __future__ import annotations

import filecmp
import itertools
import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import TypeAlias

from mconv.converters import file_names
from mconv.converters.file_names import companion, format_of_target, stem, weights_beside, with_infix
from mconv.converters.format_detection import detect_format
from mconv.converters.registry import NCNN, Target
from mconv.errors import ModelError, UsageError
from mconv.files import publishing
from mconv.files.recognition import mistaken
from mconv.support import text
from mconv.support.files import is_same

# Writes a model under a name, and returns its files.
Save: TypeAlias = Callable[[Path], Sequence[Path]]
_SIGNED_BYTES = 1 << 16


def publish(staged: Sequence[Path], folder: Path) -> list[Path]:
    """Moves a model or one other file into place. Another run may have just put its own there, so this looks again."""
    return publishing.publish(staged, folder, lambda paths: _require_replaceable(paths, staged))


def write_file(path: Path, data: bytes) -> None:
    publishing.write_whole(path, data, lambda paths: _require_unshared(path, path))


def publish_failed(save: Save, staging: Path, target: Path) -> list[Path]:
    """Keeps a model that has failed its check, under the first name at which it takes nothing away."""

    def require_nothing_lost(paths: Sequence[Path]) -> None:
        if any(os.path.lexists(path) and not has_same_bytes(path, staging / path.name) for path in paths):
            raise FileExistsError

    numbers = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    while True:
        staged = save(staging / f"{next(numbers)}.failed".join(file_names.split_target(target)))
        with suppress(FileExistsError):
            return publishing.publish(staged, target.parent, require_nothing_lost)
        for path in staged:
            path.unlink()


def default_targets(source_files: Sequence[Path], target_format: Target) -> list[Path]:
    """The names beside the source that may be free, in their order."""
    plain = source_files[0].with_name(stem(source_files[0]) + target_format.suffix)
    names = []
    for name in (plain, with_infix(plain)):
        try:
            claim(name, source_files)
            names.append(name)
        except UsageError:
            if name != plain and not names:
                raise
    return names


def first_free(names: Sequence[Path], save: Save) -> Path:
    """Weights that have lost their graph are free only if the new ones are the same, which takes a trial to show."""
    target, *others = names
    if not os.path.lexists(companion(target)) or _has_own_weights(target):
        return target
    try:
        with publishing.staging(target) as folder:
            staged = save(folder / target.name)
            _require_replaceable([target.parent / path.name for path in staged], staged)
    except UsageError:
        if not others:
            raise
        return first_free(others, save)
    return target


def claim(target: Path, source_files: Sequence[Path], recorded: Collection[Path] = ()) -> None:
    """For a target whose name mconv has made up. `recorded` are the files that the last run for it has written."""
    require_free(target, source_files)
    own = {os.path.normpath(path) for path in recorded if path.is_file() and not mistaken(path)}
    if os.path.lexists(target) and os.path.normpath(target) not in own and not is_written_by_mconv(target):
        raise _refusal(target, f"{target}, which mconv has not written", target)
    weights = companion(target)
    if os.path.normpath(weights) in own and not _has_own_weights(target) and not _other_reader(weights, target):
        weights.unlink()  # what is left of a result that is damaged or partly removed


def require_free(target: Path, source_files: Sequence[Path]) -> None:
    """Refuses what is certain to be in the way, before any work is done."""
    for source in source_files:
        if is_same(target, source) or is_same(companion(target), source):
            raise UsageError(
                f"writing {target} would overwrite {source}, which belongs to the source",
                f"choose another name, such as {with_infix(target)}",
            )
    if format_of_target(target).weights_suffix:  # else it shows only later whether there is a second file
        _require_unshared(companion(target), target)
    if target.suffix.lower() == format_of_target(target).weights_suffix:  # a binary graph
        _require_unshared(target, target)
    for path in (target, companion(target)):
        if path.is_dir():
            raise UsageError(f"{path} is a folder", "name a file to write")


def is_written_by_mconv(graph: Path) -> bool:
    signature = format_of_target(graph).signature
    return graph.is_file() and re.match(signature, text.read_bytes(graph, _SIGNED_BYTES), re.DOTALL) is not None


def has_same_bytes(first: Path, second: Path) -> bool:
    filecmp.clear_cache()
    return first.is_file() and filecmp.cmp(first, second, shallow=False)


def _require_replaceable(paths: Sequence[Path], staged: Sequence[Path]) -> None:
    target, last = paths[0], paths[-1]
    _require_unshared(last, target)
    if last != target and os.path.lexists(last) and not (_has_own_weights(target) or has_same_bytes(last, staged[-1])):
        raise _refusal(target, f"{last}, which is not known to be the weights of an earlier {target.name}", last)


def _require_unshared(path: Path, target: Path) -> None:
    if graph := _other_reader(path, target):
        raise _refusal(target, f"{path}, the weights of {graph}", "that model")


def _refusal(target: Path, victim: str, movable: Path | str) -> UsageError:
    example = f", such as {with_infix(target)}" if file_names.is_target(target) else ""
    return UsageError(f"writing {target} would overwrite {victim}", f"move {movable}, or choose another name{example}")


def _has_own_weights(graph: Path) -> bool:
    """Whether the graph names its companion, or uses up exactly the bytes of it."""
    weights, fits = companion(graph), format_of_target(graph).fits_weights
    try:
        if not (graph.is_file() and weights.is_file()) or mistaken(weights):
            return False
        return resolve_name(fits)(graph, weights) if fits else weights in file_names.external_data(graph)
    except ModelError:
        return False


def _other_reader(weights: Path, graph: Path) -> Path | None:
    """A model in the folder, other than `graph`, that reads the file `weights` too."""
    try:
        beside = sorted(weights.parent.iterdir()) if weights.is_file() else []
    except OSError:  # a folder may be writable without being readable
        return None
    links = [path for path in beside if path.is_symlink() and _leads_to(path, weights)]
    stems = {path.stem.lower() for path in (weights, *links)}
    for other in beside:
        may_name_data = any(suffix in other.name.lower() for suffix in file_names.SELF_CONTAINED_SUFFIXES)
        if may_name_data or stem(other).lower() in stems or other.stem.lower() in stems:
            is_own = is_same(other, graph) or is_same(other, weights)
            if not is_own and any(_leads_to(path, weights) for path in _weights_of(other)):
                return other
    return None


def _leads_to(path: Path, file: Path) -> bool:
    return os.path.exists(path) and path.samefile(file)  # noqa: PTH110 - a name from a model may be too long


def _weights_of(path: Path) -> list[Path]:
    try:
        found = detect_format(path) if path.is_file() else None
    except ModelError:  # pnnx's graph, or a damaged one, has weights all the same
        found = NCNN if path.suffix.lower() == NCNN.suffix else None
    if not found:
        return []
    if found.weights_suffix:
        return [weights_beside(path), path.with_suffix(found.weights_suffix)]
    return file_names.external_data(path)
