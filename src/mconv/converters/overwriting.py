"""Keeps new files from overwriting the source, or a part of another model in their folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mconv.converters import file_names
from mconv.converters.file_names import companion, format_of_target, stem, weights_beside, with_infix
from mconv.converters.format_detection import detect_format, is_binary_graph
from mconv.converters.registry import BY_SUFFIX, FORMATS, NCNN, Format
from mconv.errors import ModelError, UsageError
from mconv.support import publishing
from mconv.support.files import is_same

_PAIRED_GRAPH = re.compile(rf"({'|'.join(map(re.escape, file_names.PAIRED_SUFFIXES))})(\.|$)", re.IGNORECASE)


def publish(staged: Sequence[Path], folder: Path) -> list[Path]:
    """Moves staged files into place, unless that harms a model, which another run may have just put there."""
    return publishing.publish(staged, folder, require_unowned)


def write_file(path: Path, data: bytes) -> None:
    publishing.write_whole(path, data, require_unowned)


def default_target(source_files: Sequence[Path], target_format: Format) -> Path:
    source = source_files[0]
    plain = source.with_name(stem(source) + target_format.suffix)
    if _clash(plain, source_files) or _owner(companion(plain), plain) or _likely_owner(plain, source_files):
        return with_infix(plain)
    return plain


def failed_name(target: Path) -> Path:
    """Where a model that failed its check is kept."""
    failed = target.with_suffix(f".failed{target.suffix}")
    return failed_name(with_infix(target)) if _owner(companion(failed), failed) else failed


def require_free(target: Path, source_files: Sequence[Path]) -> None:
    if source := _clash(target, source_files):
        raise UsageError(
            f"writing {target} would overwrite {source}, which belongs to the source",
            f"choose another name, such as {with_infix(target)}",
        )
    if not format_of_target(target).external_data:  # else it shows only later whether there is a second file
        require_unowned([target, companion(target)])
    if graph := _likely_owner(target, source_files):
        raise UsageError(
            f"writing {target} would overwrite {companion(target)}, which may be the weights of {graph}",
            f"remove {companion(target)}, or choose another name, such as {with_infix(target)}",
        )
    for path in (target, companion(target)):
        if path.is_dir():
            raise UsageError(f"{path} is a folder", "name a file to write")


def require_unowned(paths: Sequence[Path]) -> None:
    """Refuses to write `paths`, a graph and its weights or one other file, over a part of another model."""
    first = paths[0]
    is_graph = first.suffix.lower() in BY_SUFFIX
    if is_graph:
        paths, other_name = paths[1:], f"choose another name, such as {with_infix(first)}"
    else:
        other_name = "choose another name"
    for path in paths:
        if graph := _owner(path, first):
            raise UsageError(
                f"writing {first} would overwrite {path}, the weights of {graph}", f"remove that model, or {other_name}"
            )
        if is_graph and (found := _binary_graph_format(path)):
            raise UsageError(f"writing {first} would overwrite {path}, which is an {found.name} graph", other_name)


def _binary_graph_format(path: Path) -> Format | None:
    """The format of a graph whose name looks like that of weights."""
    for each in FORMATS.values():
        if each.binary_suffix and path.is_file() and is_binary_graph(path, each):
            return each
    return None


def _clash(target: Path, sources: Iterable[Path]) -> Path | None:
    for source in sources:
        if is_same(target, source) or is_same(companion(target), source):
            return source
    return None


def _files_beside(path: Path) -> list[Path]:
    try:
        return sorted(Path(entry) for entry in os.scandir(path.parent) if os.path.isfile(entry))  # noqa: PTH113
    except OSError:  # a folder may be writable without being readable
        return []


def _format_of(path: Path) -> Format | None:
    try:
        return detect_format(path)
    except ModelError:  # pnnx's graph, or a damaged one, has weights all the same
        return NCNN if path.suffix.lower() == NCNN.suffix else None


def _owner(weights: Path, graph: Path) -> Path | None:
    """The graph in the folder, other than `graph`, that reads the file `weights`."""
    if not weights.is_file():
        return None
    beside = _files_beside(weights)
    links = [path for path in beside if path.is_symlink() and is_same(path, weights)]
    stems = {path.stem.lower() for path in (weights, *links) if path.suffix.lower() == ".bin"}
    for other in beside:
        has_same_stem = other.stem.lower() in stems or stem(other).lower() in stems
        may_name_data = any(suffix in other.name.lower() for suffix in file_names.SELF_CONTAINED_SUFFIXES)
        if not (has_same_stem or may_name_data) or is_same(other, graph) or is_same(other, weights):
            continue
        found = _format_of(other)
        if found and found.external_data:
            used = file_names.external_data(other)
        elif found and has_same_stem:
            used = [weights_beside(other) if weights_beside(other).exists() else weights]
        else:
            continue
        if any(os.path.exists(path) and is_same(path, weights) for path in used):  # noqa: PTH110
            return other
    return None


def _likely_owner(target: Path, source_files: Sequence[Path]) -> Path | None:
    """A graph that lacks weights of its own name, where the weights of `target` are there without their graph."""
    if target.exists() or format_of_target(target).external_data or not companion(target).is_file():
        return None
    for other in _files_beside(target):
        is_source = any(is_same(other, source) for source in source_files)
        if is_source or not _PAIRED_GRAPH.search(other.name) or weights_beside(other).exists():
            continue
        found = _format_of(other)
        if found and not found.external_data:
            return other
    return None
