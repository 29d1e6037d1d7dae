"""Finds inputs to which the source responds, runs the target on the same, and judges."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mconv.checker import compare
from mconv.checker.inputs import RANGES, make_case
from mconv.checker.plan import Case, Plan
from mconv.checker.process import RUNTIME_NAMES, RunFailed, run
from mconv.results import Check, OutputCheck

_STEPS_WITH_STATE = 3


@dataclass
class _Reference:
    """What the source gives. `doubts` says for each output why a match would prove nothing."""

    sequences: list[list[Case]]
    results: list[Case]
    doubts: list[str]


def run_check(plan: Plan, progress: Callable[[str], None]) -> Check:
    if not plan.trials:
        return Check("undecided", "no input size was found that fits the model; state one with --input-shape")
    shapes = [{spec.name: spec.shape for spec in trial} for trial in plan.trials]
    states = [np.zeros(spec.shape, spec.dtype) for spec in plan.initial_states]
    progress(f"running {plan.source.path.name} in {RUNTIME_NAMES[plan.source.format]}")
    try:
        reference = _best_reference(plan, states)
    except RunFailed as failure:
        return _without_reference(plan, str(failure), states)
    progress(f"running {plan.target.path.name} in {RUNTIME_NAMES[plan.target.format]}")
    try:
        results = run(plan.target, reference.sequences, states)
    except RunFailed as failure:
        return Check("different" if failure.is_models_fault else "undecided", str(failure), input_shapes=shapes)
    outputs = [_judge_output(plan, index, reference, results) for index in range(len(reference.doubts))]
    if wrong := [output.name for output in outputs if output.verdict == "different"]:
        return Check("different", f"{_outputs(wrong)} {'differs' if len(wrong) == 1 else 'differ'}", outputs, shapes)
    if unsure := [output for output in outputs if output.verdict == "undecided"]:
        reason = f"{_outputs([output.name for output in unsure])} of the source stayed {unsure[0].detail}, so a match proves little"
        return Check("undecided", reason, outputs, shapes)
    return Check("equivalent", "", outputs, shapes)


def _outputs(names: list[str]) -> str:
    return f"output{'s' * (len(names) > 1)} " + ", ".join(f'"{name}"' for name in names[:4]) + ", ..." * (len(names) > 4)


def _without_reference(plan: Plan, reason: str, states: Case) -> Check:
    """A target that cannot even be loaded is wrong, whatever the source does."""
    try:
        run(plan.target, [], states)
    except RunFailed as failure:
        if failure.is_models_fault:
            return Check("different", str(failure))
    return Check("undecided", reason)


def _sequences(plan: Plan, value_range: tuple[float, float]) -> list[list[Case]]:
    """Two cases at the first sizes, which show whether the outputs follow the inputs, and one at the others."""
    if plan.initial_states:
        return [[make_case(trial, seed, value_range) for seed in range(_STEPS_WITH_STATE)] for trial in plan.trials]
    return [[make_case(trial, seed, value_range)] for seed, trial in enumerate([plan.trials[0], *plan.trials])]


def _best_reference(plan: Plan, states: Case) -> _Reference:
    tried: list[_Reference] = []
    has_floats = any("float" in spec.dtype for spec in plan.trials[0])
    for value_range in RANGES if has_floats else RANGES[:1]:
        sequences = _sequences(plan, value_range)
        results = run(plan.source, sequences, states)
        tried.append(_Reference(sequences, results, _doubts(plan, results)))
        if not any(tried[-1].doubts):
            break
    return min(tried, key=lambda reference: sum(map(bool, reference.doubts)))


def _doubts(plan: Plan, results: list[Case]) -> list[str]:
    columns = [list(column) for column in zip(*results)]
    varying = [index for index in range(len(columns)) if index not in plan.constants]
    doubts = [compare.why_uninformative(column, index in plan.detections) if index in varying else "" for index, column in enumerate(columns)]
    if not any(compare.compare_tensors(*columns[index][:2]).is_too_large for index in varying):
        return [doubt or ("the same for different inputs" if index in varying else "") for index, doubt in enumerate(doubts)]
    return doubts


def _judge_output(plan: Plan, index: int, reference: _Reference, results: list[Case]) -> OutputCheck:
    measure = compare.compare_detections if index in plan.detections else compare.compare_tensors
    differences = [measure(want[index], got[index], plan.arithmetic) for want, got in zip(reference.results, results, strict=True)]
    worst = max(differences, key=lambda difference: (difference.is_too_large, difference.error))
    error, name = worst.error if math.isfinite(worst.error) else None, plan.source.outputs[index]
    if worst.is_too_large or not reference.doubts[index]:
        return OutputCheck(name, "different" if worst.is_too_large else "equivalent", worst.measure, error, worst.limit, worst.detail)
    return OutputCheck(name, "undecided", worst.measure, error, worst.limit, reference.doubts[index])
