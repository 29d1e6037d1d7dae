"""A model's metadata as a YAML file beside it: NAME.metadata.yaml, or the metadata.yaml that Ultralytics reads."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mconv.converters import file_names, side_files, ultralytics
from mconv.converters.overwriting import is_written_by_mconv
from mconv.converters.side_files import METADATA, SHARED_METADATA
from mconv.errors import ModelError, UsageError
from mconv.files.fences import unfenced
from mconv.support import text

_MAX_LETTERS = 2**24


def found_beside(graph: Path) -> list[Path]:
    """The files that may hold the metadata of a graph."""
    paths = [graph.with_name(file_names.stem(graph) + METADATA), graph.with_name(SHARED_METADATA)]
    return [] if file_names.is_self_contained(graph) else [path for path in paths if path.is_file()]


def read_beside(graph: Path, notes: list[str]) -> dict[str, str]:
    """Empty if there is none. The model does not depend on it, so a damaged file only adds to the `notes`."""
    for path in found_beside(graph):
        version, owner = side_files.version_and_owner(path)
        if owner != graph.name and not _is_only_model(graph, path, bool(owner)):
            continue
        try:
            if version > side_files.VERSION:
                raise ValueError("a later mconv has written it")
            metadata = _load(path)
        except (ValueError, TypeError, RecursionError, ModelError) as error:
            notes.append(f"{path.name} is left out, as {' '.join(str(error).split())[:200]}")
            continue
        if owner or path.name != SHARED_METADATA or ultralytics.is_export(metadata):
            return metadata
    return {}


def _is_only_model(graph: Path, metadata: Path, is_ours: bool) -> bool:
    """Whether no other graph could be meant. One that mconv has written has a file of mconv's, or none."""
    start = "" if metadata.name == SHARED_METADATA else metadata.name.removesuffix(METADATA) + "."
    graphs = [path for path in graph.parent.iterdir() if path.name.startswith(start) and file_names.is_target(path)]
    others = [path for path in graphs if path != graph and ".failed." not in path.name]
    return all(file_names.is_self_contained(path) or (not is_ours and is_written_by_mconv(path)) for path in others)


def _load(path: Path) -> dict[str, str]:
    import yaml

    try:
        data = yaml.safe_load(unfenced(path, text.read_text(path), lambda part: ":" in part)[0])
    except yaml.YAMLError as error:
        raise ValueError(f"it is broken YAML: {error}") from None
    if not isinstance(data, dict):
        raise ValueError("it holds no table")
    # With aliases, a few lines of YAML can stand for any amount of text.
    lengths = itertools.accumulate(map(len, json.JSONEncoder(default=str).iterencode(data)))
    if any(length > _MAX_LETTERS for length in lengths):
        raise ValueError(f"it stands for more than {_MAX_LETTERS:,} letters")
    return {str(key): "" if value is None else str(value) for key, value in data.items()}


def write_beside(target: Path, metadata: Mapping[str, str], notes: list[str]) -> list[Path]:
    """Returns the file, unless its names are taken, which the `notes` then say."""
    import yaml

    content = yaml.safe_dump(ultralytics.as_data(metadata), sort_keys=False, allow_unicode=True)
    paths = [target.with_name(SHARED_METADATA)] if ultralytics.is_export(metadata) else []
    for path in (*paths, side_files.named_after(target, METADATA)):
        with suppress(UsageError):
            return [side_files.write(path, target, [content])]
        notes.append(f"{path} is not this model's, so it stays; give the model a folder of its own for its metadata")
    return []
