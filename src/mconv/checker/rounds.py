"""Leads a check through its rounds of inputs: every range of values, then every size."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mconv.checker.compare.measures import relative_limit
from mconv.checker.compare.tally import Example, Tally
from mconv.checker.inputs import generated, prompts
from mconv.checker.inputs.generated import ALL_RANGES, LARGE_RANGES, RANGES, WHOLE, ValueRange
from mconv.checker.pair import ModelPair, TargetFailed
from mconv.checker.probes import BranchCoverage
from mconv.checker.runtimes.process import LESS_MEMORY, OutOfMemory, RunFailed, TooSlow, Workers
from mconv.checker.specs import Case, InputSpec, Plan, Round
from mconv.results import Check, Detail

_FACTOR_FOR_LABELS = 8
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


class _Run:
    def __init__(self, plan: Plan, workers: Workers, progress: Callable[[str], None], keep_rounds: bool) -> None:
        self.plan, self.progress, self.keep_rounds = plan, progress, keep_rounds
        self.pair, self.tally = ModelPair(plan, workers), Tally(plan)
        self.branches = BranchCoverage(plan, workers.probe)
        self.kept: list[Round] = []
        self.exercised: list[str] = []
        self.refusals: dict[str, str] = {}
        self.gaps = list(plan.not_exercised)
        # For how many outputs the last round was informative, and the largest share of one that it did not compare.
        self.informative, self.skipped = 0, 0.0
        # Whether it passed only with the allowance for noise. Further sizes are better tried in a range that did not.
        self.has_needed_noise = False
        # Where the user has given samples, generated ones can only show a fault.
        self.may_decide = True
        self.timed_case: Case | None = None

    def outcome(self) -> Outcome:
        current = None
        try:
            for current in self._rounds():
                self._play(current)
                if "different" in self.tally.verdicts:
                    break
            if not self.tally.samples:
                self.pair.require_loadable()
                return Outcome(self._annotated(Check("undecided", next(iter(self.refusals.values())))))
        except TargetFailed as failure:
            reason = f"{failure} (on {current.name})" if current and self.tally.samples else str(failure)
            check = self._annotated(Check("different" if failure.is_models_fault else "undecided", reason))
            return Outcome(check, fatal_case=current.cases[0] if current else None)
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

    def _play(self, current: Round) -> None:
        self.informative, self.skipped = 0, 0
        self.progress(f"checking on {current.name}")
        try:
            results = self.pair.run(current)
        except RunFailed as failure:
            if not failure.is_models_fault:
                raise
            self.refusals[current.name] = str(failure)
            return
        except TargetFailed:
            if not _is_empty(current):
                raise
            self.gaps.append(f"{current.name}: the source gives empty outputs there, and the target refuses them")
            return
        self.pair.workers.forget_shortage()
        judgements = self.pair.judge(current, results)
        if any(found.is_wrong for found in judgements):
            self.pair.workers.require_no_shortage()
        self.informative = self.tally.add(current, results, judgements, self.may_decide)
        self.skipped = max((found.skipped for found in judgements), default=0)
        limit = relative_limit(self.plan.tolerance)
        self.has_needed_noise = any(found.difference.limit > limit for found in judgements)
        self.branches.record(current)
        self.exercised.append(current.name)
        if self.keep_rounds:
            current.perturbed = self.pair.perturbations(current).outputs(self.plan.tolerance, _STORED_COPIES)
            self.kept.append(current)

    @property
    def _is_decided(self) -> bool:
        return bool(self.tally.samples) and "undecided" not in self.tally.verdicts

    @property
    def _is_complete(self) -> bool:
        return self._is_decided and self.branches.is_complete

    def _rounds(self) -> Iterator[Round]:
        """Which round comes next depends on what the earlier ones have shown."""
        plan = self.plan
        if plan.stored:
            yield from plan.stored
            return
        if plan.decoding:
            yield from prompts.rounds(plan)
            if plan.given:
                self.gaps.append("other prompts than the given ones")
            return
        if plan.given:
            yield from self._given_rounds()
            # Outside the range that an int8 target was calibrated for, it is meant to differ.
            if not self._is_decided or self.branches.is_complete or plan.tolerance.uses_cosine:
                self.gaps.append("other values and sizes than those of the given samples")
                return
            self.may_decide = False
        best = None
        for trial in plan.trials:
            if best is None:
                best = yield from self._rounds_of_all_ranges(trial)
                if best and not plan.given and not plan.ranges:
                    yield from generated.quiet_rounds(plan, trial)
            else:
                current = replace(generated.generated_round(plan, trial, best, 1), name=_sizes_name(trial))
                yield current
                if current.wanted and [spec.shape for spec in trial] == plan.realistic_shapes:
                    self.timed_case = current.cases[0]
        for trial in plan.spare_trials:
            if best is None:
                best = yield from self._rounds_of_all_ranges(trial)

    def _given_rounds(self) -> Iterator[Round]:
        missing = [spec for at, spec in enumerate(self.plan.trials[0]) if at not in self.plan.given[0]]
        for value_range in generated.distinct_ranges(missing, self.plan.ranges or RANGES):
            yield generated.given_round(self.plan, value_range)
            if not generated.depends_on_range(missing) or (self.plan.tolerance.uses_cosine and self._is_decided):
                return

    def _rounds_of_all_ranges(self, trial: Sequence[InputSpec]) -> Generator[Round, None, ValueRange | None]:
        """Returns the range in which most outputs were informative, or None if the source refuses all."""
        informative: dict[ValueRange, tuple[int, bool]] = {}
        is_thorough = generated.depends_on_range(trial) and not self.plan.given
        for value_range in generated.distinct_ranges(trial, (*self.plan.ranges, *ALL_RANGES)):
            is_usual = value_range in (WHOLE, *RANGES)
            if (not is_usual and not informative) or (value_range in LARGE_RANGES and self.branches.is_complete):
                break
            is_owed = (
                is_thorough
                and value_range in (self.plan.ranges or RANGES)
                and not generated.is_narrow(trial, value_range)
            )
            if informative and self._is_complete and not is_owed:
                continue
            before = self.tally.samples
            # One sample cannot show that an output follows the input.
            samples = max(self.plan.samples, 2) * (_FACTOR_FOR_LABELS if self.tally.has_few_labels else 1)
            yield generated.generated_round(self.plan, trial, value_range, samples)
            if self.tally.samples > before:
                informative[value_range] = self.informative, not self.has_needed_noise
            # Where large values saturate the source or overflow it, somewhat smaller ones may still show a fault.
            if (
                self.skipped > _MUCH_SKIPPED
                and not self.plan.ranges
                and (smaller := generated.SMALLER.get(value_range))
            ):
                yield generated.generated_round(self.plan, trial, smaller, samples)
        if not informative:
            refusals = [self.refusals.pop(generated.range_name(trial, each), "") for each in (WHOLE, *RANGES)]
            self.refusals[_sizes_name(trial)] = refusals[0]
        return max(informative, key=informative.__getitem__, default=None)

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
