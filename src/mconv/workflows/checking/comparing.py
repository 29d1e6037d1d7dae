"""Checks two model files of any origin against each other."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mconv.checker.plan.model_files import open_model_file, plan_for_files
from mconv.checker.plan.pairing import EarlyVerdict, TargetDoesNotLoad
from mconv.checker.rounds import Outcome
from mconv.checker.runtimes.process import Workers
from mconv.checker.specs import TIME_LIMIT_S, ModelFile
from mconv.converters import file_names
from mconv.converters.registry import FORMATS
from mconv.errors import MconvError, ModelError, WeightsError
from mconv.options.checking import CheckOptions, require_devices
from mconv.results.checks import Check
from mconv.support.progress import Progress
from mconv.support.selection import Selection
from mconv.workflows.checking.failure import Failure, OnFailure
from mconv.workflows.checking.result_files import refusals_in_junit, require_no_overwrite
from mconv.workflows.checking.running import run_and_report, write_reports


def compare_files(
    first: Path,
    second: Path | None,
    selection: Selection,
    options: CheckOptions,
    progress: Progress,
    on_failure: OnFailure | None = None,
) -> Check:
    """`first` may be a saved reference. Without `second`, only a reference is saved."""
    paths = [first, second] if second else [first]
    title = " against ".join(path.name for path in paths)
    weights = [*map(file_names.weights_beside, paths), file_names.weights_of(first, selection)]
    require_no_overwrite(options, [*paths, *weights])
    with refusals_in_junit(options, title):
        target = _open_target(second) if second else None
        require_devices(options, FORMATS[target.format] if target else None)
        progress("loading the models")
        with Workers(options.get("timeout") or TIME_LIMIT_S) as workers:
            try:
                plan = plan_for_files(first, target, selection, options, workers)
            except EarlyVerdict as early:
                write_reports(Outcome(early.check), options, title)
                if on_failure and isinstance(early, TargetDoesNotLoad):
                    with suppress(EarlyVerdict, MconvError):  # the verdict stands, whatever else is wrong
                        on_failure(Failure(plan_for_files(first, target, selection, options, workers, loads=False)))
                return early.check
            return run_and_report(plan, workers, options, progress, title, on_failure=on_failure)


def _open_target(path: Path) -> ModelFile:
    try:
        return replace(open_model_file(path, Selection()), may_repair=False)
    except WeightsError as error:  # its hint names --weights, which is about the first model
        hint = f"the second model's own weights must be {file_names.weights_beside(path)}"
        raise ModelError(error.message, hint, error.obstacles) from None
