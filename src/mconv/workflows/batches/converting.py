"""Converts the models below some folders into the same tree below another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mconv.errors import UsageError
from mconv.results.batches import Batch, Skipped
from mconv.support import files
from mconv.support.progress import Progress
from mconv.workflows.batches.discovery import find_models
from mconv.workflows.batches.job import JobSettings
from mconv.workflows.batches.options_file import options_by_model
from mconv.workflows.batches.scheduling import run_jobs


def convert_all(
    roots: Sequence[Path],
    settings: JobSettings,
    progress: Progress,
    *,
    options_file: Path | None,
    junit: Path | None,
    workers: int | None,
    scheduler: str | None,
    force: bool,
) -> Batch:
    models, skipped = find_models(roots, settings.out, settings.target_format.suffix, settings.trusts_sources)
    options, notes = options_by_model(options_file, list(models)) if options_file else ({}, [])
    queue = []
    for name, (source, target) in models.items():
        own_options = options.get(name, {})
        if own_options.pop("skip", False):
            skipped.append(Skipped(name, "the options file says so"))
            continue
        if own_options.pop("binary_param", False):
            if not (suffix := settings.target_format.binary_suffix):
                raise UsageError(f"{settings.target_format.name} has no binary param", "leave out binary-param")
            target = target.with_suffix(suffix)
        if junit and files.is_same(junit, source):
            raise UsageError(f"writing {junit} would overwrite {source}", "choose another name")
        queue.append(settings.job(name, source, target, own_options))
    result = replace(run_jobs(queue, progress, workers, scheduler, force), notes=notes, skipped=skipped)
    if junit:
        from mconv.reports.junit import JunitCase, write_junit

        cases = [JunitCase(item.name, item.status, item.message, item.seconds) for item in result.models]
        write_junit(junit, f"mconv batch to {settings.target_format.key}", cases)
    return result
