"""Converts a model, checks the result, and only then puts it in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mconv.api import formats, options
from mconv.api.formats import PathLike, Progress
from mconv.api.options import CheckOptions, Inputs
from mconv.converters import file_names, overwriting
from mconv.converters.dispatch import open_reader, prepare_writer
from mconv.converters.format_detection import detect_format
from mconv.converters.profile import Profile
from mconv.converters.reader import Reader, own_ports
from mconv.converters.registry import FORMATS
from mconv.errors import ModelError, NotEquivalentError, UsageError
from mconv.ir.graph import Graph
from mconv.passes import optimize
from mconv.passes.precision import PRECISIONS, set_precision
from mconv.passes.preprocessing import add_preprocessing
from mconv.results import Conversion
from mconv.support import publishing
from mconv.support.selection import ShapeOption, require_name

if TYPE_CHECKING:
    from mconv.checker import Plan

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
    calibrate: Inputs = None,
    keep_float: Sequence[str] = (),
    opset: int | None = None,
    check: bool = True,
    progress: Progress = formats.quietly,
    **checking: Unpack[CheckOptions],
) -> Conversion:
    """Converts `source` to the format that the suffix of `target` names, or to `to` beside the source.

    The status of the result is "ok", or "undecided" if the check could not tell. Raises
    NotEquivalentError if the result computes something else, and ModelError if there is none.
    """
    path, selection = Path(source), formats.select(input_shapes, input_tensors, output_tensors, weights)
    target_format = target_format_of(target, to)
    require_options(target_format, precision, opset)
    options.validate(checking, check)
    if calibrate and precision != "int8":
        raise UsageError("--calibrate is for int8", "add --precision int8")
    options.protect(checking, [path, file_names.weights_of(path, selection)])
    with options.refusals_in_junit(checking, path.name):
        progress(f"reading {path.name}")
        model = open_reader(path, detect_format(path), selection)
        destination = (
            overwriting.default_target(model.files(), FORMATS[target_format]) if target is None else Path(target)
        )
        overwriting.require_free(destination, model.files())
        options.protect(checking, [*model.files(), destination, file_names.companion(destination)])
        graph = _prepared(
            model, target_format, precision, [keep_float] if isinstance(keep_float, str) else keep_float, checking
        )
        plan = _plan(model, graph, precision, checking) if check or calibrate else None
        if precision == "int8":
            plan = _quantize(graph, target_format, plan, calibrate, progress)
        set_precision(graph, precision)
        subject = f"{path.name} cannot be written as {FORMATS[target_format].name}"
        return write_and_check(
            graph,
            destination,
            opset,
            plan if check else None,
            checking,
            progress,
            subject,
            lambda: len(model.origins()),
        )


def _prepared(
    model: Reader, target_format: str, precision: str, keep_float: Sequence[str], checking: CheckOptions
) -> Graph:
    graph = model.read(target_format)
    if model.format == "onnx" and precision == "keep" and any(value.dtype == "float64" for value in graph.inputs):
        message = f"{model.path.name} computes in float64, and mconv computes in float32"
        raise ModelError(message, "accept that with --precision fp32")
    for name in keep_float:
        require_name(name, {origin.name for origin in model.origins()}, "layer")
    graph.float_layers = frozenset(keep_float)
    add_preprocessing(graph, options.preprocessing(checking, graph.inputs))
    optimize(graph)
    return graph


def _plan(model: Reader, graph: Graph, precision: str, checking: CheckOptions) -> Plan:
    from mconv.api.planning import make_plan
    from mconv.checker import ModelFile

    selection = model.selection
    is_cut, may_resize = bool(selection.inputs or selection.outputs), bool(selection.shapes)
    ports = own_ports(graph, model.format)
    before = ModelFile(model.format, model.path, model.weights, *ports, is_cut=is_cut, may_resize=may_resize)
    return make_plan(graph, before, "fp32" if precision == "keep" else precision, checking)


def _quantize(
    graph: Graph, target_format: str, plan: Plan | None, calibrate: Inputs, progress: Progress
) -> Plan | None:
    """Returns the plan for the check. Made-up inputs would lie outside the calibrated ranges."""
    from mconv.api import planning, quantizing

    calibration = planning.with_samples(plan, graph.inputs, calibrate) if plan and calibrate else None
    if plan and calibration and not plan.given:
        spared = quantizing.held_out(len(calibration.given))
        if not spared:
            graph.note("the check runs on the samples of the calibration; give others with --input")
        plan = replace(calibration, given=[calibration.given[at] for at in spared] or calibration.given)
        calibration = replace(
            calibration, given=[case for at, case in enumerate(calibration.given) if at not in spared]
        )
    quantizing.quantize(graph, target_format, calibration, progress)
    return plan


def write_and_check(
    graph: Graph,
    destination: Path,
    opset: int | None,
    plan: Plan | None,
    checking: CheckOptions,
    progress: Progress,
    refusal: str,
    count_layers: Callable[[], int],
) -> Conversion:
    """Writes the graph out of sight, checks it by `plan`, and then publishes it."""
    target_format = file_names.format_of_target(destination).key
    progress(f"writing {destination.name}")
    writer = prepare_writer(graph, Profile(target_format, opset))
    if count := len(writer.obstacles.found):
        raise writer.obstacles.error(
            f"{refusal}: {count} of {count_layers()} layers {'has' if count == 1 else 'have'} no counterpart"
        )
    if target_format == "ncnn":
        graph.note_lost_description("ncnn has no place for this, so it is left out")
    result = Conversion("ok", [], writer.inputs, writer.outputs, graph.states, graph.notes)
    with publishing.staging(destination) as folder:
        staged = writer.save(folder / destination.name)
        if plan:
            from mconv.api.judging import judge
            from mconv.api.planning import with_target
            from mconv.checker import ModelFile, Workers

            names = [port.name for port in writer.outputs]
            after = ModelFile(target_format, staged[0], staged[-1], writer.inputs, names, graph.states)
            title = f"{plan.source.path.name} against {destination.name}"
            with Workers(plan.time_limit) as workers:
                check = judge(with_target(plan, graph, after), workers, checking, progress, title)
            result = replace(result, check=check, status="ok" if check.verdict == "equivalent" else check.verdict)
            if check.verdict == "different":
                kept = overwriting.publish(
                    writer.save(folder / overwriting.failed_name(destination).name), destination.parent
                )
                way = (
                    "--keep-float LAYER exempts a layer from rounding"
                    if plan.tolerance.compute_precision != "fp32"
                    else "--report FILE.html shows more"
                )
                message = f"the converted model is not equivalent to {plan.source.path.name}: {check.reason}"
                raise NotEquivalentError(
                    message, f"it is kept as {kept[0]} for study; {way}", replace(result, files=kept)
                )
        return replace(result, files=overwriting.publish(staged, destination.parent))


def target_format_of(target: PathLike | None, to: str | None) -> str:
    if to is not None and to not in FORMATS:
        raise UsageError(f'"{to}" is no format', f"choose one of {', '.join(FORMATS)}")
    chosen = to if target is None else file_names.format_of_target(Path(target)).key
    if chosen is None:
        raise UsageError("there is no target", "give a target file, or a format with to=")
    if to and chosen != to:
        raise UsageError(f"{target} is no name for {FORMATS[to].name}", f"end it in {FORMATS[to].suffix}")
    return chosen


def require_options(target_format: str, precision: str, opset: int | None) -> None:
    if precision not in PRECISIONS:
        raise UsageError(f'"{precision}" is no precision', f"choose one of {', '.join(PRECISIONS)}")
    if opset is not None and target_format != "onnx":
        raise UsageError("only ONNX has an opset", "leave out --opset")
    if opset is not None and opset not in OPSETS:
        raise UsageError(f"mconv does not write opset {opset}", f"choose one from {OPSETS[0]} to {OPSETS[-1]}")
