"""Leads a check through its rounds of inputs: every range of values, then every size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from mconv.checker.compare.measures import relative_limit
from mconv.checker.compare.tally import Example, Tally
from mconv.checker.inputs import generated, prompts
from mconv.checker.inputs.generated import ALL_RANGES, LARGE_RANGES, RANGES, WHOLE, ValueRange
from mconv.checker.pair import ModelPair, TargetFailed
from mconv.checker.probes import BranchCoverage
from mconv.checker.runtimes.process import LESS_MEMORY, OutOfMemory, RunFailed, TooSlow, Workers
from mconv.checker.specs import Case, InputSpec, Plan, Round
from mconv.results.checks import Check
from mconv.results.conversions import Detail

_FACTOR_FOR_LABELS, _SAMPLES_OF_LABELS = 8, 5
_STORED_COPIES = 4
_MUCH_SKIPPED = 0.01


@dataclass(frozen=True)
class Outcome:
    """`rounds` are kept only for a reference. `fatal_case` has inputs on which the target did not run."""

    check: Check
    rounds: list[Round] = field(default_factory=list)
    example: Example | None = None
    typical_case: Case | None = None
    fatal_case: Case | None = None
    # Inputs of the size that the model is likely to be used at, if that is another one.
    timed_case: Case | None = None


def run_check(plan: Plan, workers: Workers, progress: Callable[[str], None], keep_rounds: bool = False) -> Outcome:
    if plan.over_limit:
        return Outcome(Check("undecided", plan.over_limit))
    if not plan.trials:
        return Outcome(Check("undecided", "no input size was found that fits the model; state one with --input-shape"))
    progress(f"running {' and '.join(model.path.name for model in (plan.source, plan.target) if model)}")
    with np.errstate(all="ignore"):  # outputs may hold any number
        outcome = (run := _Run(plan, workers, progress, keep_rounds)).outcome()
        if run.refusals and not run.tally.samples and outcome.check.verdict == "undecided":
            other = plan.with_source_in_openvino()
            if other and (again := _Run(other, workers, progress, keep_rounds).outcome()).check.samples:
                return again
        return outcome


class _Played(NamedTuple):
    """What a round has shown. The greater one is the better range for further sizes."""

    informative_outputs: int
    passes_without_noise: bool
    # Where large values saturate the source or overflow it, somewhat smaller ones may still show a fault.
    has_compared_nearly_all: bool


class _Differs(Exception):
    """Ends the rounds."""


class _Run:
    def __init__(self, plan: Plan, workers: Workers, progress: Callable[[str], None], keep_rounds: bool) -> None:
        self.plan, self.progress, self.keep_rounds = plan, progress, keep_rounds
        self.pair, self.tally = ModelPair(plan, workers), Tally(plan)
        self.branches = BranchCoverage(plan, workers.probe)
        self.current: Round | None = None
        self.kept: list[Round] = []
        self.exercised: list[str] = []
        self.refusals: dict[str, str] = {}
        self.gaps = list(plan.not_exercised)
        self.timed_case: Case | None = None

    def outcome(self) -> Outcome:
        try:
            with suppress(_Differs):
                self._play_all()
            if not self.tally.samples:
                self.pair.require_loadable()
                return Outcome(self._annotated(Check("undecided", next(iter(self.refusals.values())))))
        except TargetFailed as failure:
            reason = f"{failure} (on {self.current.name})" if self.current and self.tally.samples else str(failure)
            check = self._annotated(Check("different" if failure.is_models_fault else "undecided", reason))
            return Outcome(check, fatal_case=self.current.cases[0] if self.current else None)
        except RunFailed as failure:  # the source's runtime is missing or too slow
            return self._without_source(failure)
        except MemoryError:
            return Outcome(Check("undecided", f"there is not enough memory to compare the outputs; {LESS_MEMORY}"))
        check, tally = self._annotated(self.tally.check()), self.tally
        return Outcome(check, self.kept, tally.example, tally.typical_case, timed_case=self.timed_case)

    def _without_source(self, failure: RunFailed) -> Outcome:
        try:
            if not isinstance(failure, TooSlow | OutOfMemory):  # loading the target might take as much
                self.pair.require_loadable()
        except TargetFailed as target_failure:
            return Outcome(Check("different", str(target_failure)))
        return Outcome(Check("undecided", str(failure)))

    def _play(self, current: Round) -> _Played | None:
        """None if the round does not run."""
        self.current = current
        self.progress(f"checking on {current.name}")
        try:
            results = self.pair.run(current)
        except RunFailed as failure:
            if not failure.is_models_fault:
                raise
            self.refusals[current.name] = str(failure)
            return None
        except TargetFailed:
            if not _is_empty(current):
                raise
            self.gaps.append(f"{current.name}: the source gives empty outputs there, and the target refuses them")
            return None
        judgements = self.pair.judge(current, results)
        informative = self.tally.add(current, results, judgements)
        self.branches.record(current)
        self.exercised.append(current.name)
        if self.keep_rounds:
            current.perturbed = self.pair.perturbations(current).outputs(self.plan.tolerance, _STORED_COPIES)
            self.kept.append(current)
        if "different" in self.tally.verdicts:
            raise _Differs
        needs_no_noise = all(found.difference.limit <= relative_limit(self.plan.tolerance) for found in judgements)
        return _Played(informative, needs_no_noise, all(found.skipped <= _MUCH_SKIPPED for found in judgements))

    @property
    def _is_decided(self) -> bool:
        return bool(self.tally.samples) and "undecided" not in self.tally.verdicts

    def _play_all(self) -> None:
        plan = self.plan
        if plan.stored or plan.decoding:
            for current in plan.stored or prompts.rounds(plan):
                self._play(current)
            self.gaps += ["other prompts than the given ones"] if plan.given else []
            return
        if plan.given:
            self._play_given()
            # Outside the range that an int8 target was calibrated for, it is meant to differ.
            if not self._is_decided or self.branches.is_complete or plan.tolerance.uses_cosine:
                self.gaps.append("other values and sizes than those of the given samples")
                return
        trials = iter(plan.trials)
        best = next(filter(None, map(self._play_ranges, chain(trials, plan.spare_trials))), None)
        for trial in trials:
            assert best  # or the search for it would have used up the trials
            current = replace(self._generated(trial, best, 1), name=_sizes_name(trial))
            if self._play(current) and [spec.shape for spec in trial] == plan.realistic_shapes:
                self.timed_case = current.cases[0]

    def _play_given(self) -> None:
        missing = [spec for at, spec in enumerate(self.plan.trials[0]) if at not in self.plan.given[0]]
        for value_range in generated.distinct_ranges(missing, self.plan.ranges or RANGES):
            self._play(generated.given_round(self.plan, value_range))
            if not generated.depends_on_range(missing) or (self.plan.tolerance.uses_cosine and self._is_decided):
                return

    def _play_ranges(self, trial: Sequence[InputSpec]) -> ValueRange | None:
        """Returns the range in which most outputs were informative, or None if the source refuses all."""
        plan, played = self.plan, dict[ValueRange, _Played]()
        owed = (plan.ranges or RANGES) if generated.depends_on_range(trial) and not plan.given else ()
        for value_range in generated.distinct_ranges(trial, (*plan.ranges, *ALL_RANGES)):
            is_usual = value_range in (WHOLE, *RANGES)
            if (not is_usual and not played) or (value_range in LARGE_RANGES and self.branches.is_complete):
                break
            is_owed = value_range in owed and not generated.is_narrow(trial, value_range)
            if played and self._is_decided and self.branches.is_complete and not is_owed:
                continue
            samples = self._samples_in_a_round()
            if found := self._play(self._generated(trial, value_range, samples)):
                played[value_range] = found
                if not found.has_compared_nearly_all and not plan.ranges and value_range in generated.SMALLER:
                    self._play(self._generated(trial, generated.SMALLER[value_range], samples))
        if not played:
            refusals = [self.refusals.pop(generated.range_name(trial, each), "") for each in (WHOLE, *RANGES)]
            self.refusals[_sizes_name(trial)] = refusals[0]
        for current in generated.quiet_rounds(plan, trial) if played and not (plan.given or plan.ranges) else ():
            self._play(current)
        return max(played, key=lambda each: played[each][:2], default=None)

    def _generated(self, trial: Sequence[InputSpec], value_range: ValueRange, samples: int) -> Round:
        turn = len(self.exercised) if self._is_decided and self.branches.is_complete and not self.plan.given else 0
        return generated.generated_round(self.plan, trial, value_range, samples, turn)

    def _samples_in_a_round(self) -> int:
        """It takes two to show that an output follows the input. After that, one large image has values enough."""
        if self.plan.samples <= 2 and self._is_decided and self.tally.has_only_large_outputs:
            return 1
        if not self.tally.samples and self.plan.tolerance.is_noisy:  # a fault shows only in the mean of many
            return max(self.plan.samples, self.plan.cheap_samples, _SAMPLES_OF_LABELS if self.plan.gives_labels else 2)
        return max(self.plan.samples, 2) * (_FACTOR_FOR_LABELS if self.tally.has_few_labels else 1)

    def _annotated(self, check: Check) -> Check:
        """With what was exercised and what was not."""
        exercised = list(dict.fromkeys(self.exercised))
        if exercised and not self.plan.given and not self.plan.is_decoder:
            exercised += generated.described_roles(self.plan.trials[0])
        if exercised and (self.plan.initial_states or self.plan.is_decoder):
            exercised.append("state that is carried over several steps")
        gaps = [*self.gaps, *self.branches.not_exercised(), *check.not_exercised]
        gaps += [Detail(f"{name}, which the source refuses") for name in self.refusals]
        if self.pair.has_dropped_settings:
            gaps.append("some values of the switches, which the source refuses")
        if len(generated.switch_settings(self.plan.trials[0])) > generated.MAX_SWITCH_SETTINGS:
            gaps.append(f"more than {generated.MAX_SWITCH_SETTINGS} combinations of the switches")
        return replace(
            check,
            warnings=[*self.plan.warnings, *self.pair.warnings],
            exercised=[*self.plan.exercised, *exercised, *self.branches.exercised()],
            not_exercised=list(dict.fromkeys(gaps)) if check.verdict != "different" else [],
        )


def _sizes_name(trial: Sequence[InputSpec]) -> str:
    return "the sizes " + " ".join(f"[{', '.join(map(str, spec.shape))}]" for spec in trial)


def _is_empty(current: Round) -> bool:
    """Whether the round has empty inputs, to which the source answers with nothing but empty outputs."""
    has_empty_input = any(not array.size for array in current.cases[0])
    return has_empty_input and not any(array.size for case in current.wanted for array in case)
