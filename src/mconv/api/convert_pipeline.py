"""`mconv.convert_pipeline`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mconv.results.batches import Batch
from mconv.support.files import PathLike
from mconv.support.progress import Progress, no_progress
from mconv.support.sources import reading_sources
from mconv.workflows.batches.job import JobSettings, WritingOptions
from mconv.workflows.conversion.options import target_format_of
from mconv.workflows.pipelines.converting import convert_stages
from mconv.workflows.pipelines.resolution import Bindings, ResolvedPipeline


def convert_pipeline(
    source: PathLike,
    *,
    to: str,
    out: PathLike,
    models: PathLike | None = None,
    bind: Bindings = (),
    trust_source: bool = False,
    skip_missing: bool = False,
    precision: str = "keep",
    opset: int | None = None,
    ncnn_release: int | None = None,
    compressed_weights: str | None = None,
    check: bool = True,
    jobs: int | None = None,
    plugins: Sequence[PathLike] = (),
    progress: Progress = no_progress,
) -> Batch:
    """Converts every model of a pipeline into `out`.

    The new descriptor, which is in `files`, is written only if every model that was found has been converted.
    """
    writing = WritingOptions(
        precision=precision, opset=opset, ncnn_release=ncnn_release, compressed_weights=compressed_weights, check=check
    )
    settings = JobSettings(
        target_format_of(None, to), Path(out), writing, [*map(Path, plugins)], trusts_sources=trust_source
    )
    with reading_sources(trust_source):
        return convert_stages(ResolvedPipeline(source, models, bind), settings, skip_missing, jobs, progress)
