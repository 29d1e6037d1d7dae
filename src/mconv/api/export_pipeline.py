"""`mconv.export_pipeline`."""

from __future__ import annotations

from pathlib import Path

from mconv.results.inspections import PipelineInspection
from mconv.support.files import PathLike
from mconv.workflows.pipelines.describing import export, summarize
from mconv.workflows.pipelines.resolution import Bindings, ResolvedPipeline


def export_pipeline(
    source: PathLike, target: PathLike, *, models: PathLike | None = None, bind: Bindings = ()
) -> PipelineInspection:
    """Writes the JSON form if `target` ends in .json, and else the tokens."""
    resolved = ResolvedPipeline(source, models, bind)
    export(resolved, Path(target))
    return summarize(resolved)
