"""Runs a planned check, says where two models first differ, and writes the files that report it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mconv.checker.locate.first_difference import DATA_MOVEMENT, Traces, trace_both
from mconv.checker.locate.sketches import Sketch
from mconv.checker.reference import save_reference
from mconv.checker.rounds import Outcome, run_check
from mconv.checker.runtimes.process import RunFailed, Workers
from mconv.checker.specs import Plan
from mconv.converters import overwriting
from mconv.converters.registry import FORMATS
from mconv.files import publishing
from mconv.options.checking import CheckOptions
from mconv.phones.devices import with_devices
from mconv.phones.simulation import Repairs
from mconv.phones.specs import FP16_MAX
from mconv.results.checks import Check
from mconv.results.conversions import Cost
from mconv.support.progress import Progress
from mconv.support.wording import shortened
from mconv.workflows.checking.cost import CostMeter
from mconv.workflows.checking.failure import Failure, OnFailure
from mconv.workflows.checking.on_phones import PhoneResults, check_on_phones

_RAW_PICTURES = (
    "images were fed as RGB from 0 to 255; if the source takes another range, give arrays in that range, "
    "or build the step into the target with `mconv convert --preprocess`"
)


def run_and_report(
    plan: Plan,
    workers: Workers,
    options: CheckOptions,
    progress: Progress,
    title: str,
    repairs: Repairs | None = None,
    meter: CostMeter | None = None,
    *,
    on_failure: OnFailure | None,
    is_final: bool = True,
) -> Check:
    """With `repairs`, a target that fails in a phone's fp16 is repaired. `meter` gets the run times.

    Unless the check `is_final`, a difference is neither located nor reported, as another target will take this
    one's place.
    """
    began, is_for_phones = time.monotonic(), plan.target is not None and FORMATS[plan.target.format].has_devices
    if is_for_phones:
        outcome, phones = check_on_phones(plan, workers, options, progress, repairs)
    else:
        outcome, phones = run_check(plan, workers, progress, bool(options.get("save_reference"))), PhoneResults()
    check, traces = outcome.check, None
    if not is_final and (overall := with_devices(check, phones.simulation, phones.devices)).verdict == "different":
        return overall
    timed = outcome.example.case if outcome.example and check.verdict != "different" else None
    if outcome.typical_case is not None and timed is not None:
        timed = outcome.timed_case or outcome.typical_case
    if meter and timed is not None:
        meter.time_as_loaded(plan, workers, timed)
    needs_location = check.verdict == "different" or bool(options.get("report"))
    with_source = needs_location and plan.source.format in FORMATS  # a reference or a chain has no inner tensors
    may_overflow = not is_for_phones and plan.tolerance.compute_precision == "fp16"
    if plan.target and outcome.example and (with_source or may_overflow):
        progress("looking at the inner tensors")
        case = outcome.example.case
        if check.verdict != "different" and outcome.typical_case is not None:
            case = outcome.typical_case
        try:
            traces = trace_both(plan, workers, case, with_source)
        except RunFailed as failure:
            check.warnings.append(f"the inner tensors could not be fetched: {failure}")
        else:
            first = traces.first_difference() if with_source and check.verdict == "different" else None
            check = replace(check, first_difference=first)
            check.warnings.extend(_float16_warnings(traces.target) if may_overflow else ())
    if meter and timed is not None:
        meter.time_as_used(plan, workers, timed)
        check.warnings.extend(meter.warnings)
    check = with_devices(check, phones.simulation, phones.devices)
    if on_failure and outcome.check.verdict == "different":
        on_failure(Failure(plan, outcome.example.case if outcome.example else outcome.fatal_case, traces))
    elif on_failure and check.verdict == "different":
        on_failure(Failure(plan, phones.failing_case))
    if plan.has_images and not plan.preprocessing and any("float" in spec.dtype for spec in plan.trials[0]):
        check.warnings.append(_RAW_PICTURES)
    if (path := options.get("save_reference")) and outcome.rounds:
        _publish_reference(Path(path), plan, outcome)
    elif path:
        check.warnings.append(f"{path} was not written, as the check ended before it had outputs")
    write_reports(
        replace(outcome, check=check), options, title, traces, time.monotonic() - began, meter.cost if meter else None
    )
    return check


def _float16_warnings(trace: Sequence[Sketch]) -> list[str]:
    """For a model with fp16 weights, which invites a device to compute in fp16 too."""
    computed = (tensor for tensor in trace if tensor.parents and tensor.kind not in DATA_MOVEMENT)
    peaks = {tensor.layer: tensor.peak for tensor in computed if tensor.peak > FP16_MAX}
    if not peaks:
        return []
    beyond = shortened([f'"{layer}" ({peak:.3g})' for layer, peak in peaks.items()])
    fact = f"activations pass fp16's limit of {FP16_MAX} in {beyond}"
    return [f"{fact}, and will overflow on devices that compute in fp16; have such a device compute in fp32"]


def _publish_reference(path: Path, plan: Plan, outcome: Outcome) -> None:
    """The checker knows no formats, and so cannot tell whether `path` is a part of a model."""
    with publishing.staging(path) as folder:
        staged = folder / path.name
        save_reference(staged, plan, outcome)
        overwriting.publish([staged], path.parent)


def write_reports(
    outcome: Outcome,
    options: CheckOptions,
    title: str,
    traces: Traces | None = None,
    seconds: float = 0,
    cost: Cost | None = None,
) -> None:
    if path := options.get("report"):
        from mconv.reports.page import write_page

        write_page(Path(path), title, outcome, traces, cost)
    if path := options.get("junit"):
        from mconv.reports.junit import cases_of, write_junit

        write_junit(Path(path), title, cases_of(outcome.check, seconds))
