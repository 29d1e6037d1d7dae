"""Runs the jobs whose results are not known yet, and gathers all results."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from mconv.converters import file_names
from mconv.errors import UsageError
from mconv.results.batches import Batch, BatchItem
from mconv.support.progress import Progress
from mconv.workflows.batches import state
from mconv.workflows.batches.executors import on_cluster, on_this_machine
from mconv.workflows.batches.job import Job

_WORST_FIRST = ("different", "error", "undecided", "ok")


def run_jobs(
    queue: Sequence[Job], progress: Progress, workers: int | None, scheduler: str | None = None, force: bool = False
) -> Batch:
    if workers is not None and workers < 1:
        raise UsageError(f"--jobs cannot be {workers}", "choose a number from 1 up")
    sources = {path.resolve(): job.source for job in queue for path in job.all_files()}
    writers = {job.target: job for job in reversed(queue)}
    done = {job.name: item for job in queue if (item := _known_result(job, sources, writers[job.target], force))}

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
    return Batch(min((item.status for item in items), key=_WORST_FIRST.index, default="ok"), items)


def _known_result(job: Job, sources: dict[Path, Path], first_writer: Job, force: bool) -> BatchItem | None:
    if first_writer is not job:
        return job.failed(f"{job.target} is also the target of {first_writer.source}\nhint: rename one of the two")
    for path in (job.target, file_names.companion(job.target)):
        if source := sources.get(path.resolve()):
            return job.failed(f"writing {path} would overwrite a file of {source}\nhint: choose another --out")
    return None if force else state.load(job)
