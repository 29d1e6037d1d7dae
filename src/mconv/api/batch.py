"""`mconv.batch`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from mconv.options.checking import CheckOptions
from mconv.results.batches import Batch
from mconv.support.files import PathLike
from mconv.support.progress import Progress, no_progress
from mconv.workflows.batches.converting import convert_all
from mconv.workflows.batches.job import JobSettings, WritingOptions
from mconv.workflows.conversion.options import target_format_of


def batch(
    sources: Sequence[PathLike] | PathLike,
    *,
    to: str,
    out: PathLike,
    options: PathLike | None = None,
    precision: str = "keep",
    opset: int | None = None,
    ncnn_release: int | None = None,
    compressed_weights: str | None = None,
    check: bool = True,
    jobs: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    junit: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    devices: Sequence[str] | str = (),
    device_python: PathLike | None = None,
    fp32_only: bool = False,
    trust_source: bool = False,
    progress: Progress = no_progress,
) -> Batch:
    """Converts files and the models below folders into the same tree below `out`. A bad model raises nothing.

    `options` is a TOML file with settings for single models. `plugins` are files that describe custom layers.
    """
    checking = CheckOptions()
    if devices or device_python:
        checking = CheckOptions(devices=devices, device_python=device_python and os.fspath(device_python))
    if fp32_only:
        checking["fp32_only"] = True
    plugin_files = [*map(Path, plugins)]
    writing = WritingOptions(
        precision=precision, opset=opset, ncnn_release=ncnn_release, compressed_weights=compressed_weights, check=check
    )
    settings = JobSettings(target_format_of(None, to), Path(out), writing, plugin_files, checking, trust_source)
    roots = [Path(sources)] if isinstance(sources, str | os.PathLike) else [*map(Path, sources)]
    return convert_all(
        roots,
        settings,
        progress,
        options_file=Path(options) if options else None,
        junit=Path(junit) if junit else None,
        workers=jobs,
        scheduler=scheduler,
        force=force,
    )
