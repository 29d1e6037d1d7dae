"""Converts every model of a pipeline, and writes a descriptor that names the new files."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mconv.api import formats
from mconv.api.batching import run_jobs
from mconv.api.batching.job import Job
from mconv.api.conversion import require_options, target_format_of
from mconv.api.formats import PathLike, Progress
from mconv.api.pipelines.resolution import ASSET_FOLDER, Bindings, Resolved
from mconv.converters import file_names, overwriting
from mconv.converters.pipeline import is_json, write_pipeline
from mconv.converters.pipeline.descriptor import model_stem
from mconv.converters.registry import FORMATS
from mconv.converters.writer import Names
from mconv.errors import UsageError
from mconv.ir.pipeline import End, Stage
from mconv.results import Batch, BatchItem
from mconv.support import publishing, text


def convert_pipeline(
    source: PathLike,
    *,
    to: str,
    out: PathLike,
    models: PathLike | None = None,
    bind: Bindings = (),
    skip_missing: bool = False,
    precision: str = "keep",
    opset: int | None = None,
    check: bool = True,
    jobs: int | None = None,
    plugins: Sequence[PathLike] = (),
    progress: Progress = formats.quietly,
) -> Batch:
    """The new descriptor, which is in `files`, is written only if every model that was found has been converted."""
    require_options(target_format_of(None, to), precision, opset)
    resolved, folder = Resolved(source, models, bind), Path(out)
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
            name = stems.claim(model_stem(stage.model)) + FORMATS[to].suffix
            options = {"precision": precision, "opset": opset, "check": check} | _selection(resolved, stage)
            queue[stage.path] = Job(name, stage.path, folder / name, folder, options, [*map(Path, plugins)])
    found = {name: resolved.find_asset(name) for name in pipeline.all_assets()}
    notes += [f"the asset {name} is missing" for name, path in found.items() if not path]
    copies = {folder / _moved(name): path for name, path in found.items() if path}
    descriptor = folder / resolved.path.name
    _require_no_clash(list(queue.values()), copies, descriptor, resolved.path)

    result = replace(run_jobs(list(queue.values()), progress, jobs), notes=notes)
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


def _selection(resolved: Resolved, stage: Stage) -> dict[str, Any]:
    """ncnn hands out any inner tensor, but the other formats only their outputs."""
    interface = resolved.interface(stage.path)
    declared = [name for other in resolved.pipeline.stages if other.path == stage.path for name in other.outputs]
    outputs = (
        list(dict.fromkeys([*interface.outputs, *filter(interface.tensors.__contains__, declared)]))
        if interface
        else []
    )
    return {
        "input_shapes": stage.input_shapes,
        "output_tensors": outputs if interface and outputs != interface.outputs else [],
    }


def _require_no_clash(queue: Sequence[Job], copies: Mapping[Path, Path], descriptor: Path, source: Path) -> None:
    taken = {
        path.resolve() for path in (source, *copies.values(), *(path for job in queue for path in job.all_files()))
    }
    for path in (
        descriptor,
        *copies,
        *(path for job in queue for path in (job.target, file_names.companion(job.target))),
    ):
        if path.resolve() in taken:
            raise UsageError(f"writing {path} would overwrite a file of the pipeline", "choose another --out")
        taken.add(path.resolve())


def _rename(resolved: Resolved, converted: Mapping[Path, BatchItem]) -> None:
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
            stage.model, stage.input_shapes = (
                item.name,
                {names.get(name, name): shape for name, shape in stage.input_shapes.items()},
            )
            stage.inputs, stage.outputs = (
                [names.get(name, name) for name in side] for side in (stage.inputs, stage.outputs)
            )
    pipeline.assets = [*map(_moved, pipeline.assets)]
    pipeline.wires = {renamed.get(end, end): renamed.get(origin, origin) for end, origin in pipeline.wires.items()}
    for feed in pipeline.feeds:
        feed.end, feed.asset = renamed.get(feed.end, feed.end), feed.asset and _moved(feed.asset)
