"""`mconv.inspect_pipeline`."""

from __future__ import annotations

from mconv.results import PipelineInspection
from mconv.support.files import PathLike
from mconv.workflows.pipelines.describing import summarize
from mconv.workflows.pipelines.resolution import Bindings, ResolvedPipeline


def inspect_pipeline(source: PathLike, *, models: PathLike | None = None, bind: Bindings = ()) -> PipelineInspection:
    """What a descriptor or its JSON form holds, and how that compares with the files at hand."""
    return summarize(ResolvedPipeline(source, models, bind))
