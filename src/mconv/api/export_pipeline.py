"""`mconv.export_pipeline`."""

from __future__ import annotations

from pathlib import Path

from mconv.pipelines.describing import export, summarize
from mconv.pipelines.resolution import Bindings, ResolvedPipeline
from mconv.results import PipelineInspection
from mconv.support.files import PathLike


def export_pipeline(
    source: PathLike, target: PathLike, *, models: PathLike | None = None, bind: Bindings = ()
) -> PipelineInspection:
    """Writes the JSON form if `target` ends in .json, and else the tokens."""
    resolved = ResolvedPipeline(source, models, bind)
    export(resolved, Path(target))
    return summarize(resolved)
