"""Finds inputs to which the source gives a telling and steady answer, runs the target on the same, and judges."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from mconv.checker import compare, inputs
from mconv.checker.compare import Difference
from mconv.checker.plan import Array, Case, Plan, Round
from mconv.checker.process import RunFailed, call, started
from mconv.results import Check, OutputCheck

# A change of the inputs that is like another runtime's rounding. For int8 it must tip a few of the first codes,
# which takes more where most inputs lie outside the quantised range.
_NUDGES = {"fp32": (1e-6,), "fp16": (1e-6,), "int8": (1e-4, 1e-3, 1e-2, 1e-1)}
# A mismatch tells nothing if a nudge moves the source's own output by this share of it.
_UNSTEADY_SHARE = 1 / 3
_NUDGED_RUNS = 3


@dataclass(frozen=True)
class Example:
    """The inputs on which the two sides lay furthest apart, and their outputs."""

    case: Case
    wanted: Case
    got: Case


@dataclass(frozen=True)
class Outcome:
    check: Check
    rounds: list[Round] = field(default_factory=list)
    example: Example | None = None


class _TargetFailed(Exception):
    def __init__(self, failure: RunFailed) -> None:
        self.check = Check("different" if failure.is_models_fault else "undecided", str(failure))


def run_check(plan: Plan, progress: Callable[[str], None]) -> Outcome:
    if not plan.trials:
        return Outcome(Check("undecided", "no input size was found that fits the model; state one with --input-shape"))
    outcomes, refusals = [], []
    try:
        for current in plan.stored or (Round(sequences, []) for sequences in inputs.attempts(plan)):
            progress(f"running {' and '.join(model.path.name for model in (plan.source, plan.target) if model)}")
            try:
                results = _run_both(plan, current)
            except RunFailed as failure:
                refusals.append(str(failure))
                if failure.is_models_fault:  # it may be these values that it cannot take
                    continue
                break
            outcomes.append(_judge(plan, current, results))
            if outcomes[-1].check.verdict != "undecided":
                return outcomes[-1]
        if not outcomes:
            _require_loadable(plan)
            return Outcome(Check("undecided", refusals[0]))
    except _TargetFailed as failure:
        return Outcome(failure.check)
    # Each output needs only one range of inputs in which it is telling.
    columns = zip(*(outcome.check.outputs for outcome in outcomes))
    best = [min(column, key=lambda output: output.verdict == "undecided") for column in columns]
    rounds = [outcome.rounds[0] for outcome in outcomes]
    return replace(outcomes[0], check=_summary(plan, rounds[0], best), rounds=rounds)


def _run_both(plan: Plan, current: Round) -> list[Case]:
    """Side by side. Fills in the source's outputs, and returns the target's."""
    states = inputs.initial_states(plan)
    with ExitStack() as stack:
        target = plan.target and stack.enter_context(
            started(plan.target, plan.time_limit, "run", current.sequences, states)
        )
        if not plan.stored:
            current.wanted = _run_source(plan, current.sequences)
        try:
            return target() if target else current.wanted
        except RunFailed as failure:
            raise _TargetFailed(failure) from None


def _run_source(plan: Plan, sequences: list[list[Case]]) -> list[Case]:
    prepared = [[inputs.for_source(plan, case) for case in sequence] for sequence in sequences]
    return call(plan.source, plan.time_limit, "run", prepared, inputs.initial_states(plan))


def _require_loadable(plan: Plan) -> None:
    """A target that cannot even be loaded is wrong, whatever the source does."""
    try:
        if plan.target:
            call(plan.target, plan.time_limit, "run", [], [])
    except RunFailed as failure:
        if failure.is_models_fault:
            raise _TargetFailed(failure) from None


def echoes(plan: Plan, current: Round) -> list[list[Case]]:
    """What the source gives for nudged inputs, several times over."""
    if current.echoes is None:
        current.echoes = []
        for amount in _NUDGES[plan.tolerance.arithmetic]:
            current.echoes = _run_nudged(plan, current, amount)
            pairs = (pair for echo in current.echoes for cases in zip(current.wanted, echo) for pair in zip(*cases))
            if not current.echoes or not all(np.array_equal(want, moved, equal_nan=True) for want, moved in pairs):
                break
    return current.echoes


def _run_nudged(plan: Plan, current: Round, amount: float) -> list[list[Case]]:
    sequences = [
        [inputs.nudged(case, amount, seed) for case in sequence]
        for seed in range(_NUDGED_RUNS)
        for sequence in current.sequences
    ]
    try:
        results, count = _run_source(plan, sequences), len(current.wanted)
    except RunFailed:
        return []
    return [results[start : start + count] for start in range(0, len(results), count)]


def wobble(plan: Plan, current: Round, index: int) -> float:
    """How far rounding alone moves an output of the source, in units of the limit."""
    pairs = (pair for echo in echoes(plan, current) for pair in zip(current.wanted, echo))
    return max((_difference(plan, index, want[index], moved[index]).excess for want, moved in pairs), default=0)


def _doubts(plan: Plan, current: Round) -> list[str]:
    """For each output, why a match would prove nothing, if so."""
    columns = [list(column) for column in zip(*current.wanted)]
    varying = [index for index in range(len(columns)) if index not in plan.constants]
    is_deaf = len(current.wanted) > 1 and not any(
        compare.compare_tensors(columns[index][0], other).is_too_large
        for index in varying
        for other in columns[index][1 : None if plan.given else 2]
    )
    return [
        compare.why_uninformative(column, index in plan.detections, plan.tolerance)
        or "the same for different inputs" * is_deaf
        if index in varying
        else ""
        for index, column in enumerate(columns)
    ]


def _difference(plan: Plan, index: int, want: Array, got: Array) -> Difference:
    measure = compare.compare_detections if index in plan.detections else compare.compare_tensors
    return measure(want, got, plan.tolerance)


def _judge(plan: Plan, current: Round, results: list[Case]) -> Outcome:
    outputs, excesses = [], [0.0] * len(results)
    for index, (name, doubt) in enumerate(zip(plan.source.outputs, _doubts(plan, current))):
        pairs = [(want[index], got[index]) for want, got in zip(current.wanted, results, strict=True)]
        differences = [_difference(plan, index, *pair) for pair in pairs]
        excesses = [max(excess, difference.excess) for excess, difference in zip(excesses, differences)]
        failures = [difference for difference in differences if difference.is_too_large]
        noise = wobble(plan, current, index) if failures else 0
        certain = [failure for failure in failures if not failure.has_ties and noise < _UNSTEADY_SHARE * failure.excess]
        worst = max(certain or differences, key=lambda difference: difference.excess)
        doubt = "" if certain else "unsteady under rounding" if failures else doubt
        outputs.append(
            OutputCheck(
                name,
                "different" if certain else "undecided" if doubt else "equivalent",
                worst.measure,
                worst.error if math.isfinite(worst.error) else None,
                worst.limit,
                doubt or worst.detail,
                None if index in plan.detections else compare.least_cosine(pairs),
                compare.ranking_agreement(pairs, plan.top_k),
            )
        )
    at = excesses.index(max(excesses))
    return Outcome(
        _summary(plan, current, outputs), [current], Example(current.cases[at], current.wanted[at], results[at])
    )


def _summary(plan: Plan, current: Round, outputs: list[OutputCheck]) -> Check:
    sizes = dict.fromkeys(tuple(array.shape for array in case) for case in current.cases)
    shapes = [{spec.name: shape for spec, shape in zip(plan.trials[0], case)} for case in sizes]
    check = Check("equivalent", "", outputs, shapes, len(current.cases))
    if wrong := [output.name for output in outputs if output.verdict == "different"]:
        return replace(check, verdict="different", reason=f"{_listed(wrong)} differ{'s' * (len(wrong) == 1)}")
    if unsure := [output for output in outputs if output.verdict == "undecided"]:
        reason = f"on all test inputs, the source left {_listed([output.name for output in unsure])} {unsure[0].detail}"
        return replace(check, verdict="undecided", reason=f"{reason}; give real ones with --input")
    return check


def _listed(names: list[str]) -> str:
    shown = ", ".join(f'"{name}"' for name in names[:4]) + ", ..." * (len(names) > 4)
    return f"output{'s' * (len(names) > 1)} {shown}"
