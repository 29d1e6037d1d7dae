"""The steps from a failed check to a folder that reproduces it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from mconv.checker.inputs import generated, prompts
from mconv.checker.locate.first_difference import Traces
from mconv.checker.runtimes.process import RunFailed, Workers
from mconv.checker.specs import Case, Plan
from mconv.converters.cutter import CannotCut
from mconv.errors import MconvError
from mconv.files import publishing
from mconv.results.checks import Check, Reduction
from mconv.support import text
from mconv.support.progress import Progress
from mconv.support.wording import quoted
from mconv.workflows.checking.failure import Failure
from mconv.workflows.reducing.attempts import MAX_ATTEMPTS, Attempts, Reproduction
from mconv.workflows.reducing.commands import Command
from mconv.workflows.reducing.counterparts import Counterparts
from mconv.workflows.reducing.crashes import trace_until_crash
from mconv.workflows.reducing.folder import publish
from mconv.workflows.reducing.models import Side
from mconv.workflows.reducing.parts import Outline, outline_of_source
from mconv.workflows.reducing.search import smallest_failing

_SCRIPT = "reproduce.sh"


def with_reduction(check: Check, failure: Failure | None, command: Command, folder: Path, progress: Progress) -> Check:
    """A check that found a difference, with its reduction or with a warning that says why there is none."""
    try:
        if failure is None or not failure.plan.trials:
            raise CannotCut("the inputs and outputs of the two cannot be paired")
        if failure.plan.source.fixed or (failure.plan.target and failure.plan.target.channel_axes):
            raise CannotCut("parts are tried without --fix-input and --channels-first; leave those out")
        with Workers(failure.plan.time_limit) as workers, publishing.staging(folder.resolve()) as scratch:
            case = _first_case(failure.plan) if failure.case is None else failure.case
            progress("finding where to cut")
            outline = _outline(check, failure._replace(case=case), command, workers, scratch, progress)
            attempts = Attempts(outline, failure.plan, case, check, command, scratch, progress)
            smallest_failing(len(outline.points), outline.suspects, attempts.fails)
            if attempts.best is None:
                raise CannotCut(_why_none_fails(failure.plan))
            reduction = _published(attempts.best, outline, folder)
    except (CannotCut, MconvError, RunFailed) as error:
        cause = error.message if isinstance(error, MconvError) else error
        return replace(check, warnings=[*check.warnings, f"nothing was written to {folder}, as {cause}"])
    return replace(check, reduction=reduction, warnings=[*check.warnings, *_warnings(attempts, reduction)])


def _first_case(plan: Plan) -> Case:
    """For a target that fails on any input."""
    if plan.decoding:
        return next(prompts.rounds(plan)).cases[0]
    return (
        generated.given_cases(plan) or generated.generated_round(plan, plan.trials[0], generated.RANGES[0], 1).cases
    )[0]


def _outline(
    check: Check, failure: Failure, command: Command, workers: Workers, scratch: Path, progress: Progress
) -> Outline:
    plan, traces, first = failure.plan, failure.traces, check.first_difference
    assert plan.target and failure.case is not None
    source = Side(plan.source, workers.source, generated.for_source(plan, failure.case))
    source_trace = traces.source if traces else source.trace()
    if command.verb == "convert":
        return outline_of_source(source, source_trace, first)
    target, compute_precision = Side(plan.target, workers.target, failure.case), plan.tolerance.compute_precision
    if check.outputs:
        traces = traces or Traces(source_trace, target.trace(), compute_precision)
        return Counterparts(source, target, traces, compute_precision).outline(first)
    target_trace, fatal = trace_until_crash(target, scratch, progress)
    traces = Traces(source_trace, target_trace, compute_precision)
    first = traces.first_difference()  # an earlier fault may be what stops the runtime
    is_cause = first is not None and first.kind == "break" and first.paired_by == "name"
    return Counterparts(source, target, traces, compute_precision).outline(first if is_cause else None, fatal)


def _why_none_fails(plan: Plan) -> str:
    if plan.is_decoder or plan.initial_states:
        return "no part without state shows the difference, and layers with state cannot be cut out"
    return "no part shows the difference on one sample, not even all layers together; report the whole files instead"


def _published(found: Reproduction, outline: Outline, folder: Path) -> Reduction:
    script = found.folder / _SCRIPT
    script.write_bytes(
        text.encode(f'#!/bin/sh\ncd -- "$(dirname -- "$0")" && exec {found.command.line(Path())} "$@"\n')
    )
    script.chmod(script.stat().st_mode | 0o111)
    names = [*found.files, _SCRIPT]
    total_bytes = sum((found.folder / name).stat().st_size for name in names)
    publish(found.folder, folder)
    return Reduction(
        folder,
        [folder / name for name in names],
        total_bytes,
        found.command.line(folder),
        found.check.reason,
        found.part.layer_names(0),
        found.part.layer_names(1),
        len(outline.sides[0].whole.computing_layers()),
    )


def _warnings(attempts: Attempts, reduction: Reduction) -> list[str]:
    assert attempts.best
    warnings = []
    if attempts.retries.count == MAX_ATTEMPTS:
        warnings.append(f"the search ended after {MAX_ATTEMPTS} parts, so a smaller one may show the difference too")
    elif len(reduction.source_layers) == reduction.total_layers > 1:
        warnings.append(f"no smaller part was found to show the difference, so {reduction.folder} has all layers")
    for point in attempts.best.part.outputs:
        if point.is_guess:
            own, other = (quoted([port.name]) for port in point.ports)
            warnings.append(
                f"the part ends at {own} in the source and at {other} in the target, "
                "and no run could confirm that these are meant to be the same tensor"
            )
    return warnings
