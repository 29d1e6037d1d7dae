"""Converts a model, checks the result, and only then puts it in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mconv import files, text
from mconv.api import formats
from mconv.api.formats import PathLike, Progress
from mconv.api.planning import make_plan, own_ports
from mconv.checker import ModelFile, run_check
from mconv.errors import ModelError, NotEquivalentError, UsageError
from mconv.passes import optimize
from mconv.passes.precision import PRECISIONS, set_precision
from mconv.results import Conversion
from mconv.selection import ShapeOption

OPSETS = range(13, 22)


def convert(
    source: PathLike,
    target: PathLike | None = None,
    *,
    to: str | None = None,
    input_shapes: ShapeOption = None,
    input_tensors: Sequence[str] = (),
    output_tensors: Sequence[str] = (),
    weights: PathLike | None = None,
    precision: str = "keep",
    opset: int | None = None,
    check: bool = True,
    progress: Progress = formats.quietly,
) -> Conversion:
    """Converts `source` to the format that the suffix of `target` names, or to `to` beside the source.

    The status of the result is "ok", or "undecided" if the check could not tell. Raises
    NotEquivalentError if the result computes something else, and ModelError if there is none.
    """
    path, selection = Path(source), formats.select(input_shapes, input_tensors, output_tensors, weights)
    target_format = _target_format(target, to)
    _require_options(target_format, precision, opset)
    source_format = text.detect_format(path)
    progress(f"reading {path.name}")
    model = formats.open_source(path, source_format, selection)
    destination = files.default_target(model.files(), target_format) if target is None else Path(target)
    files.require_free(destination, model.files())
    graph = model.read(target_format)
    if source_format == "onnx" and precision == "keep" and any(value.dtype == "float64" for value in graph.inputs):
        raise ModelError(
            f"{path.name} computes in float64, and mconv computes in float32", "accept that with --precision fp32"
        )
    optimize(graph)
    set_precision(graph, precision)
    progress(f"writing {destination.name}")
    writer = formats.prepare_target(graph, target_format, opset)
    if obstacles := writer.obstacles:
        count = len(obstacles.found)
        summary = f"{count} of {len(model.origins())} layers {'has' if count == 1 else 'have'} no counterpart"
        raise obstacles.error(f"{path.name} cannot be written as {text.FORMAT_NAMES[target_format]}: {summary}")
    result = Conversion("ok", [], writer.inputs, writer.outputs, graph.states, graph.notes)

    with files.staging(destination) as folder:
        staged = writer.save(folder / destination.name)
        if check:
            is_cut = bool(selection.inputs or selection.outputs)
            inputs, outputs = own_ports(graph, source_format)
            before = ModelFile(
                source_format, path, model.weights, inputs, outputs, is_cut=is_cut, may_resize=bool(selection.shapes)
            )
            after = ModelFile(
                target_format,
                staged[0],
                staged[-1],
                writer.inputs,
                [port.name for port in writer.outputs],
                graph.states,
            )
            result = replace(result, check=run_check(make_plan(graph, before, after, precision), progress))
        if result.check and result.check.verdict == "different":
            kept = files.publish(writer.save(folder / files.failed_name(destination).name), destination.parent)
            hint = f"it is kept as {kept[0]} for study; --output-tensor narrows down where the two part"
            message = f"the converted model is not equivalent to {path.name}: {result.check.reason}"
            raise NotEquivalentError(message, hint, replace(result, status="different", files=kept))
        is_undecided = result.check is not None and result.check.verdict == "undecided"
        return replace(
            result, status="undecided" if is_undecided else "ok", files=files.publish(staged, destination.parent)
        )


def _target_format(target: PathLike | None, to: str | None) -> str:
    if to is not None and to not in files.SUFFIXES:
        raise UsageError(f'"{to}" is no format', f"choose one of {', '.join(files.SUFFIXES)}")
    chosen = to if target is None else files.format_of_target(Path(target))
    if chosen is None:
        raise UsageError("there is no target", "give a target file, or a format with to=")
    if to and chosen != to:
        raise UsageError(f"{target} is no name for {text.FORMAT_NAMES[to]}", f"end it in {files.SUFFIXES[to]}")
    return chosen


def _require_options(target_format: str, precision: str, opset: int | None) -> None:
    if precision not in PRECISIONS:
        raise UsageError(f'"{precision}" is no precision', f"choose one of {', '.join(PRECISIONS)}")
    if opset is not None and target_format != "onnx":
        raise UsageError("only ONNX has an opset", "leave out --opset")
    if opset is not None and opset not in OPSETS:
        raise UsageError(f"mconv does not write opset {opset}", f"choose one from {OPSETS[0]} to {OPSETS[-1]}")
