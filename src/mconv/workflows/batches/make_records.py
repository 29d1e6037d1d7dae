"""What the make rules remember of each conversion and check: its options, and the files that it read and wrote."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from mconv.checker.runtimes.table import PACKAGES
from mconv.converters import file_names, metadata_files, overwriting
from mconv.files import publishing
from mconv.support.signatures import Signature, is_unchanged, mconv_digest, signature
from mconv.workflows.batches.named_files import files_in

VERSION = 1


@cache
def installation() -> str:
    """A digest of mconv and of the runtimes, as a check holds only for those that ran it."""
    versions = [package.version for name in ("mconv", *PACKAGES) for package in metadata.distributions(name=name)]
    return hashlib.sha256(" ".join([mconv_digest(), *versions]).encode()).hexdigest()


def _models(arguments: Mapping[str, Any]) -> list[Path]:
    return [Path(arguments[key]) for key in ("source", "first", "second") if key in arguments]


def _named_files(arguments: Mapping[str, Any]) -> list[str]:
    """The files that the arguments of a command lead to as things are now, but for ONNX's external data."""
    models = _models(arguments)
    paths = [*models, *map(Path, arguments["plugins"])]
    paths += [file_names.weights_beside(path) for path in models if not file_names.is_self_contained(path)]
    if arguments["weights"]:
        paths.append(Path(arguments["weights"]))
    return [*map(str, [*paths, *metadata_files.found_beside(models[0]), *files_in(arguments)])]


def _signatures(paths: Iterable[Path | str]) -> dict[str, Signature]:
    return {str(path): signature(Path(path)) for path in paths}


def begin(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The record of a command that is about to run, so that a file that changes meanwhile counts as changed."""
    named = _named_files(arguments)
    data = [path for model in _models(arguments) for path in file_names.external_data(model)]
    files = _signatures([*named, *data])
    return {"version": VERSION, "mconv": installation(), "arguments": dict(arguments), "named": named, "files": files}


def claim_target(path: Path, record: Mapping[str, Any]) -> None:
    """The rules have made up the name of the target. `path` may hold the record of the last run for it."""
    sources = [Path(name) for name, known in record["files"].items() if known]
    overwriting.claim(Path(record["arguments"]["target"]), sources, [*map(Path, load(path).get("files", ()))])


def save(path: Path, record: Mapping[str, Any], status: str, written: Iterable[Path]) -> None:
    whole = {**record, "status": status, "files": record["files"] | _signatures(written)}
    publishing.write_whole(path, json.dumps(whole, indent=1).encode())


def load(path: Path) -> dict[str, Any]:
    """Empty if it cannot be used, which only costs a conversion."""
    try:
        record = json.loads(path.read_bytes())
        return record if record["version"] == VERSION else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def unchanged(folder: Path) -> Iterator[tuple[str, str]]:
    """The name and the status of each record below the folder that still holds."""
    for path in folder.rglob("*.json"):
        record = load(path)
        try:
            if (
                record["mconv"] == installation()
                and record["named"] == _named_files(record["arguments"])
                and all(is_unchanged(Path(name), known) for name, known in record["files"].items())
            ):
                yield path.relative_to(folder).with_suffix("").as_posix(), record["status"]
        except (OSError, LookupError, TypeError, AttributeError):
            continue
