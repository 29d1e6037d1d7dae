"""Lists a pipeline, and writes it in its other form."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from mconv.converters.pipeline import write_pipeline
from mconv.converters.registry import BY_SUFFIX
from mconv.errors import UsageError
from mconv.results.inspections import GroupSummary, PipelineInspection, StageSummary
from mconv.support import files
from mconv.workflows.pipelines.resolution import ResolvedPipeline


def export(resolved: ResolvedPipeline, destination: Path) -> None:
    """Writes the JSON form if `destination` ends in .json, and else the tokens."""
    pipeline, as_json = resolved.pipeline, destination.suffix.lower() == ".json"
    if (
        destination.is_dir()
        or destination.suffix.lower() in (*BY_SUFFIX, ".bin")
        or files.is_same(destination, resolved.path)
    ):
        raise UsageError(
            f"{destination} is the source, a folder or the name of a model", "name a new .json or .txt file"
        )
    if not as_json and (pipeline.wires or pipeline.feeds or any(stage.input_shapes for stage in pipeline.stages)):
        pipeline.notes.append("tokens cannot state wires, feeds and shapes, so these are left out")
    write_pipeline(pipeline, destination, as_json)


def summarize(resolved: ResolvedPipeline) -> PipelineInspection:
    pipeline = resolved.pipeline
    uses = Counter(stage.model for stage in pipeline.stages)
    stages = [
        StageSummary(
            stage.name,
            stage.model,
            stage.path,
            stage.asset,
            stage.group,
            stage.inputs,
            stage.outputs,
            stage.split_is_guess,
            resolved.lacking(stage),
        )
        for stage in pipeline.stages
    ]
    return PipelineInspection(
        numbers=pipeline.numbers,
        assets=pipeline.assets,
        groups=[
            GroupSummary(name, numbers, [stage.name for stage in pipeline.members(name)])
            for name, numbers in pipeline.groups.items()
        ],
        stages=stages,
        models=list(uses),
        repeats={model: count for model, count in uses.items() if count > 1},
        missing_models=list(dict.fromkeys(stage.model for stage in pipeline.stages if not stage.path)),
        missing_assets=[name for name in pipeline.all_assets() if not resolved.find_asset(name)],
        notes=[*pipeline.notes, *resolved.problems.values()],
    )
