"""Converts every model of a pipeline, and writes a descriptor that names the new files."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mconv.converters import file_names, overwriting
from mconv.converters.pipeline import is_json, write_pipeline
from mconv.converters.pipeline.tokens import model_stem
from mconv.converters.writer import Names
from mconv.errors import UsageError
from mconv.files import publishing
from mconv.ir.pipeline import End, Stage
from mconv.results.batches import Batch, BatchItem
from mconv.support import text
from mconv.support.progress import Progress
from mconv.workflows.batches.job import Job, JobSettings
from mconv.workflows.batches.scheduling import run_jobs
from mconv.workflows.batches.state import written_files
from mconv.workflows.pipelines.resolution import ASSET_FOLDER, ResolvedPipeline


def convert_stages(
    resolved: ResolvedPipeline, settings: JobSettings, skip_missing: bool, workers: int | None, progress: Progress
) -> Batch:
    folder = settings.out
    pipeline, notes = resolved.pipeline, resolved.pipeline.notes
    if not skip_missing:
        resolved.require_models(pipeline.stages, "; --skip-missing goes on without them")
    notes += [
        f"{model} is missing, and keeps its name"
        for model in dict.fromkeys(stage.model for stage in pipeline.stages if not stage.path)
    ]
    notes += [
        f"{stage.name} lacks the tensors {', '.join(lacking)}"
        for stage in pipeline.stages
        if (lacking := resolved.lacking(stage))
    ]
    queue: dict[Path, Job] = {}
    stems = Names()
    for stage in pipeline.stages:
        if stage.path and stage.path not in queue:
            name = stems.claim(model_stem(stage.model)) + settings.target_format.suffix
            queue[stage.path] = settings.job(name, stage.path, folder / name, _selection(resolved, stage))
    found = {name: resolved.find_asset(name) for name in pipeline.all_assets()}
    notes += [f"the asset {name} is missing" for name, path in found.items() if not path]
    copies = {folder / _moved(name): path for name, path in found.items() if path}
    descriptor = folder / resolved.path.name
    _require_no_clash(list(queue.values()), copies, descriptor, resolved.path)
    _require_own(list(queue.values()), copies, descriptor, [stage.model for stage in pipeline.stages if not stage.path])

    result = replace(run_jobs(list(queue.values()), progress, workers), notes=notes)
    if result.status in ("different", "error"):
        return result
    for copy, original in copies.items():
        with publishing.staging(copy) as hidden:
            overwriting.publish([Path(shutil.copyfile(original, hidden / copy.name))], copy.parent)
    _rename(resolved, dict(zip(queue, result.models)))
    write_pipeline(pipeline, descriptor, is_json(text.read_text(resolved.path)))
    return replace(result, files=[descriptor, *copies])


def _moved(asset: str) -> str:
    """Assets have a folder of their own, as one may have the name that a model's weights take."""
    return f"{ASSET_FOLDER}/{asset.removeprefix(f'{ASSET_FOLDER}/')}"


def _selection(resolved: ResolvedPipeline, stage: Stage) -> dict[str, Any]:
    """ncnn hands out any inner tensor, but the other formats only their outputs."""
    options: dict[str, Any] = {"input_shapes": stage.input_shapes, "output_tensors": []}
    if interface := resolved.interface(stage.path):
        declared = [name for other in resolved.pipeline.stages if other.path == stage.path for name in other.outputs]
        present = [name for name in declared if name in interface.tensors]
        outputs = list(dict.fromkeys([*interface.outputs, *present]))
        if outputs != interface.outputs:
            options["output_tensors"] = outputs
    return options


def _require_no_clash(queue: Sequence[Job], copies: Mapping[Path, Path], descriptor: Path, source: Path) -> None:
    read, written = [source, *copies.values()], [descriptor, *copies]
    for job in queue:
        read += job.all_files()
        written += [job.target, file_names.companion(job.target)]
    taken = {path.resolve() for path in read}
    for path in written:
        if path.resolve() in taken:
            raise UsageError(f"writing {path} would overwrite a file of the pipeline", "choose another --out")
        taken.add(path.resolve())


def _require_own(queue: Sequence[Job], copies: Mapping[Path, Path], descriptor: Path, missing: Sequence[str]) -> None:
    """A descriptor is an earlier run's if it names a result of that run, and an asset if that descriptor names it."""
    results = [job.name for job in queue if overwriting.is_written_by_mconv(job.target) or written_files(job)]
    earlier = text.read_text(descriptor) if descriptor.is_file() else ""
    is_own = any(name in earlier or json.dumps(name) in earlier for name in (results if queue else missing))
    foreign = [descriptor] if os.path.lexists(descriptor) and not is_own else []
    for copy, original in copies.items():
        is_named = is_own and (copy.name in earlier or json.dumps(copy.name)[1:] in earlier)
        if os.path.lexists(copy) and not is_named and not overwriting.has_same_bytes(copy, original):
            foreign.append(copy)
    if foreign:
        message = f"the pipeline would overwrite {foreign[0]}, which is not known to be from an earlier run"
        raise UsageError(message, "move it, or choose another --out")


def _rename(resolved: ResolvedPipeline, converted: Mapping[Path, BatchItem]) -> None:
    """Points the pipeline at the new files, and at tensors that a target has had to rename."""
    pipeline = resolved.pipeline
    renamed: dict[End, End] = {}
    for stage in pipeline.stages:
        stage.asset = stage.asset and _moved(stage.asset)
        if stage.path and (interface := resolved.interface(stage.path)):
            item = converted[stage.path]
            pairs = [*zip(interface.inputs, item.inputs), *zip(interface.outputs, item.outputs)]
            names = {old: port.name for old, port in pairs}
            renamed |= {End(stage.name, old): End(stage.name, new) for old, new in names.items()}
            stage.model = item.name
            stage.input_shapes = {names.get(name, name): shape for name, shape in stage.input_shapes.items()}
            stage.inputs = [names.get(name, name) for name in stage.inputs]
            stage.outputs = [names.get(name, name) for name in stage.outputs]
    pipeline.assets = [*map(_moved, pipeline.assets)]
    pipeline.wires = {renamed.get(end, end): renamed.get(origin, origin) for end, origin in pipeline.wires.items()}
    for feed in pipeline.feeds:
        feed.end, feed.asset = renamed.get(feed.end, feed.end), feed.asset and _moved(feed.asset)
