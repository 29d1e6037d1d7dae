"""Writes a graph aside, checks it, and only then moves it into place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mconv.converters import file_names, metadata_files, overwriting, side_files, ultralytics
from mconv.converters.dispatch import prepare_writer
from mconv.converters.reader import state_ports, with_quantization
from mconv.converters.side_files import BLOB_IDS, BYTES
from mconv.converters.writer import Writer
from mconv.errors import NotEquivalentError, UsageError
from mconv.files import publishing
from mconv.ir.graph import Graph
from mconv.passes.copying import copy_graph
from mconv.results.conversions import Conversion, Cost, Detail
from mconv.support.progress import Progress
from mconv.workflows.checking.result_files import require_no_overwrite
from mconv.workflows.conversion.cost import Size, cost_of, cost_warnings
from mconv.workflows.conversion.exact_layers import has_lossy_form, safer_writer
from mconv.workflows.conversion.options import ConversionOptions

if TYPE_CHECKING:
    from mconv.checker.specs import Plan
    from mconv.results.checks import Check
    from mconv.workflows.checking.cost import CostMeter


def require_free_target(target: Path, source_files: Sequence[Path], options: ConversionOptions) -> None:
    """Neither the target nor a report may overwrite a file that is in use."""
    overwriting.require_free(target, source_files)
    if options.has_headers:
        side_files.require_free([side_files.named_after(target, end) for end in (BLOB_IDS, BYTES)], target)
    require_no_overwrite(options.checking, [*source_files, target, file_names.companion(target)])


def prepare_or_refuse(graph: Graph, options: ConversionOptions, subject: str, layer_count: int) -> Writer:
    """The writer for the graph. `subject` and `layer_count` describe the source in a refusal."""
    target_format = options.target_format
    writer = prepare_writer(graph, options.profile)
    if count := len(writer.obstacles.found):
        summary = f"{count} of {layer_count} layers {'has' if count == 1 else 'have'} no counterpart"
        message = f"{subject} cannot be written as {target_format.name}: {summary}"
        raise writer.obstacles.error(message, graph=graph, is_read=True)
    return writer


def copy_for_check(graph: Graph, options: ConversionOptions) -> Graph | None:
    """The graph before the target's passes change it, if the check may have to write it in exact form too."""
    if options.check and (graph.compute_precision == "int8" or options.profile.has_fast_weights(graph)):
        return copy_graph(graph)
    return None


def write_and_check(
    writer: Writer,
    target: Path,
    plan: Plan | None,
    options: ConversionOptions,
    progress: Progress,
    shared: Graph | None,
    source: Size,
    notes: Sequence[str],
) -> Conversion:
    """Without a `plan`, the files are not checked. `shared` and `notes` are from before the target's passes."""
    with publishing.staging(target) as folder:
        staged = writer.save(folder / target.name)

        def sizes() -> Cost:
            return cost_of(source, Size.of(staged, writer.layer_count()))

        result = _described(writer, notes, sizes())
        if plan:
            from mconv.workflows.checking.cost import CostMeter

            may_retry = shared is not None and has_lossy_form(writer)
            meter = CostMeter(sizes)
            check = _check(writer, staged, plan, options, progress, shared, meter, is_final=not may_retry)
            if shared and may_retry and check.verdict != "equivalent":
                passes = partial(_passes, target=target, plan=plan, options=options, progress=progress, shared=shared)
                if safer := safer_writer(writer, shared, check.verdict == "different", passes):
                    return write_and_check(safer, target, plan, options, progress, shared, source, notes)
                if check.verdict == "different":  # it has yet to be located and reported
                    check = _check(writer, staged, plan, options, progress, shared, meter, is_final=True)
            status = "ok" if check.verdict == "equivalent" else check.verdict
            result = replace(
                _described(writer, notes, meter.cost), check=check, status=status
            )  # a repair may have changed it
            if check.verdict == "different":
                result = replace(result, files=overwriting.publish_failed(writer.save, folder, target))
                raise not_equivalent(
                    result, plan.source.path.name, _for_mismatch(check, plan, bool(options.on_failure))
                )
        files = overwriting.publish(staged, target.parent)
        return replace(result, files=[*files, *_write_side_files(writer, target, options, result.notes)])


def _write_side_files(writer: Writer, target: Path, options: ConversionOptions, notes: list[str]) -> list[Path]:
    target_format, written = options.target_format, writer.write_headers(target) if options.has_headers else []
    # Ultralytics looks for its metadata inside an ONNX file, and beside any other.
    is_looked_for = target_format.weights_suffix and ultralytics.is_export(writer.graph.description.metadata)
    if is_looked_for or (not target_format.has_metadata and writer.described("metadata", "description")):
        written += metadata_files.write_beside(target, writer.metadata(), notes)
    elif not target_format.has_metadata and (lost := writer.described("layout", "other names")):
        notes.append(Detail(f"{target_format.name} has no place for this, so it is left out: {lost}"))
    side_files.remove_outdated(target, written)
    return written


def _passes(
    writer: Writer, target: Path, plan: Plan, options: ConversionOptions, progress: Progress, shared: Graph
) -> bool:
    """A trial of the check, which leaves no files."""
    with publishing.staging(target) as folder:
        staged = writer.save(folder / target.name)
        check = _check(writer, staged, plan, options.for_trial(), progress, shared, is_final=False)
    return check.verdict == "equivalent"


def _described(writer: Writer, earlier: Sequence[str], cost: Cost) -> Conversion:
    notes = list(dict.fromkeys([*earlier, *writer.notes, *cost_warnings(cost)]))
    graph = writer.graph
    inputs = with_quantization(writer.inputs, graph.inputs, graph)
    outputs = with_quantization(writer.outputs, graph.outputs, graph)
    result = Conversion("ok", [], inputs, outputs, graph.hidden_states, notes, cost=cost)
    state = state_ports(writer.graph, writer.inputs, writer.outputs)
    return replace(result, oldest_release=writer.oldest_release, cpu_layers=writer.cpu_layers, state=state)


def _check(
    writer: Writer,
    staged: Sequence[Path],
    plan: Plan,
    options: ConversionOptions,
    progress: Progress,
    shared: Graph | None,
    meter: CostMeter | None = None,
    *,
    is_final: bool,
) -> Check:
    from mconv.checker.plan.planning import with_target, written_file
    from mconv.checker.rounds import run_check
    from mconv.checker.runtimes.process import Workers
    from mconv.workflows.checking.running import run_and_report
    from mconv.workflows.conversion import rounding
    from mconv.workflows.conversion.repairs import WriterRepairs

    graph = writer.graph
    if graph.decoder and graph.opaque_outputs and plan.given and not plan.is_decoder:
        message = "ncnn keeps a cache in a layout of its own, so none can be given"
        raise UsageError(message, "give --input only for the prompt; the check fills the caches from it")
    whole = with_target(plan, writer.graph, written_file(writer, staged, carries_all=plan.is_decoder))
    title = f"{plan.source.path.name} against {staged[0].name}"
    with Workers(plan.time_limit) as workers:
        run = partial(
            run_and_report,
            workers=workers,
            options=options.checking,
            progress=progress,
            title=title,
            on_failure=options.on_failure,
            is_final=is_final,
        )
        if writer.rounds_activations:
            with rounding.in_float_arithmetic(plan, whole, writer, shared, staged[0].parent) as exact:
                first = run_check(exact, workers, progress).check if exact else None
                if exact and first and first.verdict != "equivalent":
                    return run(exact)
            whole = rounding.as_users_run_it(whole, first)
        return run(whole, repairs=WriterRepairs(writer, staged[0]), meter=meter)


def _for_mismatch(check: Check, plan: Plan, is_reducing: bool) -> str:
    if plan.source.stages:
        return "convert each stage by itself, to see whether one of them fails"
    if any(device.verdict == "different" for device in check.devices) and not plan.given:
        return "keeping layers in fp32 did not help, but real inputs may, which --input gives to the check"
    return "" if is_reducing else "--reduce DIR cuts it down to a small model for a report"


def not_equivalent(result: Conversion, source_name: str, advice: str) -> NotEquivalentError:
    assert result.check
    message = f"the converted model is not equivalent to {source_name}: {result.check.reason}"
    kept = f"it is kept as {result.files[0]} for study"
    return NotEquivalentError(message, f"{kept}; {advice}" if advice else kept, result)
