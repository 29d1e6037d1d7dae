"""What a batch remembers of each model: one JSON file in a hidden folder, so that workers never share one."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mconv.converters import metadata_files, overwriting
from mconv.results.batches import BatchItem
from mconv.results.conversions import Port
from mconv.support.signatures import is_unchanged, mconv_digest, signature
from mconv.workflows.batches.job import Job
from mconv.workflows.batches.named_files import files_in

FOLDER, VERSION = ".mconv-state", 1


def _record_path(job: Job) -> Path:
    name = os.fsencode(job.target.relative_to(job.out).as_posix())
    return job.out / FOLDER / f"{hashlib.sha256(name).hexdigest()[:32]}.json"


def signatures(paths: Iterable[Path], job: Job) -> dict[str, Any]:
    """By paths relative to the output, which stay true when the whole tree moves."""
    return {os.path.relpath(path, job.out): signature(path) for path in paths}


def named_inputs(job: Job) -> list[Path]:
    return [*job.named_files(), *metadata_files.found_beside(job.source), *job.plugins, *files_in(job.options)]


def _settings(job: Job) -> dict[str, Any]:
    def relative(path: Path) -> str:
        return os.path.relpath(path, job.out)

    options = json.loads(json.dumps(job.options, default=relative))
    return {"mconv": mconv_digest(), "options": options, "named": [*map(relative, named_inputs(job))]}


def save(job: Job, read: dict[str, Any], item: BatchItem) -> None:
    """`read` are the signatures of the sources from before the conversion."""
    written = signatures(item.files, job)
    result = {
        key: value for key, value in asdict(item).items() if key in ("status", "message", "inputs", "outputs", "notes")
    }
    record = {"version": VERSION, "settings": _settings(job), "read": read, "written": written, "result": result}
    overwriting.write_file(_record_path(job), json.dumps(record, indent=1).encode())


def _port(stored: dict[str, Any]) -> Port:
    bounds = {name: tuple(ends) for name, ends in stored.get("bounds", {}).items()}
    limits = tuple(stored["range"]) if stored.get("range") else None
    later = {key: stored[key] for key in ("finite", "scale", "zero_point", "index") if key in stored}
    return Port(stored["name"], tuple(stored["shape"]), stored["dtype"], limits, bounds, **later)


def written_files(job: Job) -> list[Path]:
    """What the last run of the job has written, whatever has changed since."""
    try:
        return [job.out / name for name in json.loads(_record_path(job).read_bytes())["written"]]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def load(job: Job) -> BatchItem | None:
    """The earlier result, if nothing has changed since. A record that cannot be used only costs a conversion."""
    try:
        record = json.loads(_record_path(job).read_bytes())
        if record["version"] != VERSION or record["settings"] != _settings(job):
            return None
        known = record["read"] | record["written"]
        if not all(is_unchanged(Path(os.path.normpath(job.out / name)), entry) for name, entry in known.items()):
            return None
        result = record["result"]
        for side in ("inputs", "outputs"):
            result[side] = [*map(_port, result[side])]
        return BatchItem(
            job.name, job.source, **result, files=[job.out / name for name in record["written"]], is_unchanged=True
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
