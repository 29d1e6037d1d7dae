"""Finds inputs to which the source gives a telling and steady answer, runs the target on the same, and judges."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mconv.checker import compare
from mconv.checker.compare import Difference
from mconv.checker.inputs import RANGES, make_case, nudged
from mconv.checker.plan import Array, Case, Plan
from mconv.checker.process import RUNTIME_NAMES, RunFailed, run
from mconv.results import Check, OutputCheck

_STEPS_WITH_STATE = 3
# A change of the inputs that is like another runtime's rounding. For int8 it must tip a few of the first codes.
_NUDGES = {"fp32": 1e-6, "fp16": 1e-6, "int8": 1e-4}
# A mismatch tells nothing if a nudge moves the source's own output by this share of it.
_UNSTEADY_SHARE = 1 / 3
_NUDGED_RUNS = 3


@dataclass
class _Round:
    """One range of input values. `doubts` says for each output why the comparison proves nothing, if so."""

    sequences: list[list[Case]]
    wanted: list[Case]
    doubts: list[str]


def run_check(plan: Plan, progress: Callable[[str], None]) -> Check:
    if not plan.trials:
        return Check("undecided", "no input size was found that fits the model; state one with --input-shape")
    states = [np.zeros(spec.shape, spec.dtype) for spec in plan.initial_states]
    has_floats = any("float" in spec.dtype for spec in plan.trials[0])
    checks, refusals = [], []
    for value_range in RANGES if has_floats else RANGES[:1]:
        sequences = _sequences(plan, value_range)
        progress(f"running {plan.source.path.name} in {RUNTIME_NAMES[plan.source.format]}")
        try:
            wanted = run(plan.source, sequences, states)
        except RunFailed as failure:
            refusals.append(str(failure))
            if failure.is_models_fault:  # it may be these values that it cannot take
                continue
            break
        progress(f"running {plan.target.path.name} in {RUNTIME_NAMES[plan.target.format]}")
        try:
            results = run(plan.target, sequences, states)
        except RunFailed as failure:
            return Check(
                "different" if failure.is_models_fault else "undecided", str(failure), input_shapes=_shapes(plan)
            )
        checks.append(_judge(plan, _Round(sequences, wanted, _doubts(plan, wanted)), results, states))
        if checks[-1].verdict != "undecided":
            return checks[-1]
    if not checks:
        return _without_reference(plan, refusals[0], states)
    # Each output needs only one range in which it is telling.
    return _summary(
        plan,
        [
            min(column, key=lambda output: output.verdict == "undecided")
            for column in zip(*(check.outputs for check in checks))
        ],
    )


def _shapes(plan: Plan) -> list[dict[str, tuple[int, ...]]]:
    return [{spec.name: spec.shape for spec in trial} for trial in plan.trials]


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


def _doubts(plan: Plan, results: list[Case]) -> list[str]:
    columns = [list(column) for column in zip(*results)]
    varying = [index for index in range(len(columns)) if index not in plan.constants]
    doubts = [
        compare.why_uninformative(column, index in plan.detections, plan.arithmetic) if index in varying else ""
        for index, column in enumerate(columns)
    ]
    if not any(compare.compare_tensors(*columns[index][:2]).is_too_large for index in varying):
        return [
            doubt or ("the same for different inputs" if index in varying else "") for index, doubt in enumerate(doubts)
        ]
    return doubts


def _difference(plan: Plan, index: int, want: Array, got: Array) -> Difference:
    return (compare.compare_detections if index in plan.detections else compare.compare_tensors)(
        want, got, plan.arithmetic
    )


def _judge(plan: Plan, current: _Round, results: list[Case], states: Case) -> Check:
    echoes: list[list[Case]] | None = None
    outputs = []
    for index, (name, doubt) in enumerate(zip(plan.source.outputs, current.doubts)):
        differences = [
            _difference(plan, index, want[index], got[index]) for want, got in zip(current.wanted, results, strict=True)
        ]
        failures = [difference for difference in differences if difference.is_too_large]
        if failures:
            echoes = _echoes(plan, current, states) if echoes is None else echoes
        wobbles = [
            _difference(plan, index, want[index], moved[index]).excess
            for echo in echoes or ()
            for want, moved in zip(current.wanted, echo)
        ]
        certain = [
            failure
            for failure in failures
            if not failure.has_ties and max(wobbles, default=0) < _UNSTEADY_SHARE * failure.excess
        ]
        worst = max(certain or differences, key=lambda difference: difference.excess)
        doubt = "" if certain else "unsteady under rounding" if failures else doubt
        error = worst.error if math.isfinite(worst.error) else None
        outputs.append(
            OutputCheck(
                name,
                "different" if certain else "undecided" if doubt else "equivalent",
                worst.measure,
                error,
                worst.limit,
                doubt or worst.detail,
            )
        )
    return _summary(plan, outputs)


def _echoes(plan: Plan, current: _Round, states: Case) -> list[list[Case]]:
    """What the source gives for nudged inputs, several times over."""
    amount, count = _NUDGES[plan.arithmetic], len(current.wanted)
    sequences = [
        [nudged(case, amount, seed) for case in sequence]
        for seed in range(_NUDGED_RUNS)
        for sequence in current.sequences
    ]
    try:
        results = run(plan.source, sequences, states)
    except RunFailed:
        return []
    return [results[start : start + count] for start in range(0, len(results), count)]


def _summary(plan: Plan, outputs: list[OutputCheck]) -> Check:
    if wrong := [output.name for output in outputs if output.verdict == "different"]:
        return Check(
            "different", f"{_listed(wrong)} {'differs' if len(wrong) == 1 else 'differ'}", outputs, _shapes(plan)
        )
    if unsure := [output for output in outputs if output.verdict == "undecided"]:
        reason = f"on all test inputs, the source left {_listed([output.name for output in unsure])} {unsure[0].detail}"
        return Check("undecided", reason, outputs, _shapes(plan))
    return Check("equivalent", "", outputs, _shapes(plan))


def _listed(names: list[str]) -> str:
    return (
        f"output{'s' * (len(names) > 1)} " + ", ".join(f'"{name}"' for name in names[:4]) + ", ..." * (len(names) > 4)
    )
