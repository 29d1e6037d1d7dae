"""Converts many models, each in a process of its own, and only those that changed."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mconv.api import formats
from mconv.api.batching import state
from mconv.api.batching.discovery import find_models, options_by_model
from mconv.api.batching.executors import on_cluster, on_this_machine
from mconv.api.batching.job import Job
from mconv.api.conversion import require_options, target_format_of
from mconv.api.formats import PathLike, Progress
from mconv.converters import file_names
from mconv.converters.registry import FORMATS
from mconv.errors import UsageError
from mconv.results import Batch, BatchItem
from mconv.support import files

_GRAVEST_FIRST = ("different", "error", "undecided", "ok")


def batch(
    sources: Sequence[PathLike] | PathLike,
    *,
    to: str,
    out: PathLike,
    options: PathLike | None = None,
    precision: str = "keep",
    opset: int | None = None,
    check: bool = True,
    jobs: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    junit: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    progress: Progress = formats.quietly,
) -> Batch:
    """Converts files and the models below folders into the same tree below `out`. A bad model raises nothing.

    `options` is a TOML file with settings for single models. `plugins` are files that describe custom layers.
    """
    require_options(target_format_of(None, to), precision, opset)
    folder, roots = Path(out), [Path(sources)] if isinstance(sources, str | os.PathLike) else [*map(Path, sources)]
    models = find_models(roots, folder, FORMATS[to].suffix)
    own, notes = options_by_model(Path(options), list(models)) if options else ({}, [])
    shared = {"precision": precision, "opset": opset, "check": check}
    queue = [
        Job(name, source, target, folder, shared | own.get(name, {}), [*map(Path, plugins)])
        for name, (source, target) in models.items()
        if not own.get(name, {}).pop("skip", False)
    ]
    if junit and (clash := [job.source for job in queue if files.is_same(Path(junit), job.source)]):
        raise UsageError(f"writing {junit} would overwrite {clash[0]}", "choose another name")
    result = replace(run_jobs(queue, progress, jobs, scheduler, force), notes=notes)
    if junit:
        from mconv.reports.junit import JunitCase, write_junit

        cases = [JunitCase(item.name, item.status, item.message, item.seconds) for item in result.models]
        write_junit(Path(junit), f"mconv batch to {to}", cases)
    return result


def run_jobs(
    queue: Sequence[Job], progress: Progress, workers: int | None, scheduler: str | None = None, force: bool = False
) -> Batch:
    if workers is not None and workers < 1:
        raise UsageError(f"--jobs cannot be {workers}", "choose a number from 1 up")
    sources = {path.resolve(): job.source for job in queue for path in job.all_files()}
    done = {job.name: item for job in queue if (item := _settled(job, sources, force))}

    def record(item: BatchItem) -> None:
        done[item.name] = item
        progress(f"{len(done)} of {len(queue)} done; {item.name}: {item.status}")

    if waiting := [job for job in queue if job.name not in done]:
        progress(f"{len(done)} of {len(queue)} done")
        if scheduler:
            on_cluster(waiting, scheduler, record)
        else:  # a check keeps two runtimes busy
            on_this_machine(waiting, workers or max((os.cpu_count() or 1) // 2, 1), record)
    items = [done[job.name] for job in queue]
    return Batch(min((item.status for item in items), key=_GRAVEST_FIRST.index, default="ok"), items)


def _settled(job: Job, sources: dict[Path, Path], force: bool) -> BatchItem | None:
    for path in (job.target, file_names.companion(job.target)):
        if source := sources.get(path.resolve()):
            return job.failed(f"writing {path} would overwrite a file of {source}\nhint: choose another --out")
    return None if force else state.recall(job)
