"""Runs a check, says where two models part, and writes the files that report it."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from mconv.api.formats import Progress
from mconv.api.options import CheckOptions
from mconv.checker import Outcome, Plan, RunFailed, Workers, run_check
from mconv.checker.locate import Traces, float16_warnings, trace_both
from mconv.checker.reference import save_reference
from mconv.converters import overwriting
from mconv.results import Check
from mconv.support import publishing


def judge(plan: Plan, workers: Workers, options: CheckOptions, progress: Progress, title: str) -> Check:
    began = time.monotonic()
    outcome = run_check(plan, workers, progress, keep_rounds=bool(options.get("save_reference")))
    check, traces = outcome.check, None
    is_asked = check.verdict == "different" or bool(options.get("report"))
    with_source = is_asked and plan.source.format in ("ir", "ncnn", "onnx")
    if plan.target and outcome.example and (with_source or plan.tolerance.compute_precision == "fp16"):
        progress("looking at the inner tensors")
        try:
            traces = trace_both(plan, workers, outcome.example.case, with_source)
        except RunFailed as failure:
            check.warnings.append(f"the inner tensors could not be fetched: {failure}")
        else:
            first = traces.first_difference() if with_source and check.verdict == "different" else None
            check = replace(check, first_difference=first, warnings=check.warnings + float16_warnings(traces.target))
    if plan.has_pictures and not plan.preprocessing and any("float" in spec.dtype for spec in plan.trials[0]):
        check.warnings.append("pictures were fed as RGB from 0 to 255; for another range, give --mean and --scale")
    if (path := options.get("save_reference")) and outcome.rounds:
        with publishing.staging(Path(path)) as folder:
            staged = folder / "reference" / Path(path).name  # saving locks its folder, and this one is locked
            save_reference(staged, plan, outcome)
            overwriting.publish([staged], Path(path).parent)
    elif path:
        check.warnings.append(f"{path} was not written, as the check ended before it had outputs")
    return report(replace(outcome, check=check), options, title, traces, time.monotonic() - began)


def report(
    outcome: Outcome, options: CheckOptions, title: str, traces: Traces | None = None, seconds: float = 0
) -> Check:
    check = outcome.check
    if path := options.get("report"):
        from mconv.reports.page import write_page

        write_page(Path(path), title, outcome, traces)
    if path := options.get("junit"):
        from mconv.reports.junit import cases_of, write_junit

        write_junit(Path(path), title, cases_of(check, seconds))
    return check
