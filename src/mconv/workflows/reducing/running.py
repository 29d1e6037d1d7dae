"""A check or a conversion that goes on to a reduction if it finds a difference."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from mconv.checker.reference import is_reference
from mconv.checker.runtimes.process import warm_workers
from mconv.errors import NotEquivalentError, UsageError
from mconv.options.checking import CheckOptions, result_files
from mconv.results.checks import Check
from mconv.results.conversions import Conversion
from mconv.support.progress import Progress
from mconv.support.selection import Selection
from mconv.workflows.checking.comparing import compare_files
from mconv.workflows.checking.failure import Failure
from mconv.workflows.conversion.converting import convert_model
from mconv.workflows.conversion.options import ConversionOptions
from mconv.workflows.reducing.attempts import INPUTS_FILE
from mconv.workflows.reducing.commands import check_command, convert_command
from mconv.workflows.reducing.folder import require_free
from mconv.workflows.reducing.reduction import with_reduction


@warm_workers()
def check_and_reduce(
    first: Path, second: Path, selection: Selection, options: CheckOptions, folder: Path, progress: Progress
) -> Check:
    if is_reference(first):
        raise UsageError(f"{first} is a reference, which has no layers to cut", "name its model, or leave out --reduce")
    require_free(folder, result_files(options))
    failures: list[Failure] = []
    check = compare_files(first, second, selection, options, progress, failures.append)
    if check.verdict != "different":
        return check
    return with_reduction(check, next(iter(failures), None), check_command(options), folder, progress)


@warm_workers()
def convert_and_reduce(
    source: Path, target: Path | None, options: ConversionOptions, folder: Path, progress: Progress
) -> Conversion:
    if not options.check:
        raise UsageError("without a check there is no difference to reduce", "leave out --no-check")
    require_free(folder, [target or source, *result_files(options.checking)])
    failures: list[Failure] = []
    try:
        return convert_model(source, target, replace(options, on_failure=failures.append), progress)
    except NotEquivalentError as error:
        assert error.conversion.check
        command = convert_command(options, INPUTS_FILE)
        check = with_reduction(error.conversion.check, next(iter(failures), None), command, folder, progress)
        outcome = (
            f"{folder} has a part that fails too, for a report" if check.reduction else "report it with its source"
        )
        hint = f"{error.hint}; {outcome}"
        raise NotEquivalentError(error.message, hint, replace(error.conversion, check=check)) from None
