"""`mconv.inspect_pipeline`."""

from __future__ import annotations

from mconv.results.inspections import PipelineInspection
from mconv.support.files import PathLike
from mconv.support.sources import reading_sources
from mconv.workflows.pipelines.describing import summarize
from mconv.workflows.pipelines.resolution import Bindings, ResolvedPipeline


def inspect_pipeline(
    source: PathLike, *, models: PathLike | None = None, bind: Bindings = (), trust_source: bool = False
) -> PipelineInspection:
    """What a descriptor or its JSON form holds, and how that compares with the files at hand."""
    with reading_sources(trust_source):
        return summarize(ResolvedPipeline(source, models, bind))
