"""Runs the source and the target on a round of inputs, and judges their outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import inf

from mconv.checker import inputs, probes
from mconv.checker.compare import compare_tensors
from mconv.checker.decoding import without_leading_padding
from mconv.checker.outputs import UNSTEADY, UNSTEADY_SHARE, Evidence, Finding, OutputJudge
from mconv.checker.perturbation import Perturbations
from mconv.checker.plan import (
    EXACT_SUMS,
    INT8_DEFAULTS,
    OTHER_CONFIGURATIONS,
    Array,
    Case,
    Choice,
    Plan,
    Round,
    Tolerance,
)
from mconv.checker.process import RUNTIME_NAMES, RunFailed, Workers

_EXACT = Tolerance(relative_error=1e-6)


class TargetFailed(Exception):
    def __init__(self, failure: RunFailed) -> None:
        super().__init__(str(failure))
        self.is_models_fault = failure.is_models_fault


class Sides:
    """`plan` changes when another configuration of a runtime proves to be the one to trust."""

    def __init__(self, plan: Plan, workers: Workers) -> None:
        self.plan, self.workers = plan, workers
        self.warnings: list[str] = []
        self.has_dropped_settings = False

    def run(self, current: Round) -> list[Case]:
        """Fills in the source's outputs and returns the target's. Sequences that the source refuses are dropped."""
        self._start_target(current.sequences)
        if not self.plan.stored:
            try:
                current.wanted = self._run_source(current.sequences)
            except RunFailed as failure:
                self._drop_refused(current, failure)
                self._start_target(current.sequences)
        try:
            return self._target_results(current.sequences) if self.plan.target else current.wanted
        except RunFailed as failure:
            raise TargetFailed(failure) from None

    def require_loadable(self) -> None:
        """A target that cannot even be loaded is wrong, whatever the source does."""
        try:
            if self.plan.target:
                self.workers.target.call(self.plan.target, "load")
        except RunFailed as failure:
            if failure.is_models_fault:
                raise TargetFailed(failure) from None

    def _start_target(self, sequences: list[list[Case]]) -> None:
        if self.plan.target:
            self.workers.target.start(self.plan.target, "run", sequences)

    def _run_target(self, sequences: list[list[Case]]) -> list[Case]:
        self._start_target(sequences)
        return self._target_results(sequences)

    def _target_results(self, sequences: list[list[Case]]) -> list[Case]:
        return without_leading_padding(self.plan, sequences, self.workers.target.result())

    def _run_source(self, sequences: list[list[Case]]) -> list[Case]:
        prepared = inputs.sequences_for_source(self.plan, sequences)
        return without_leading_padding(
            self.plan, sequences, self.workers.source.call(self.plan.source, "run", prepared)
        )

    def _drop_refused(self, current: Round, failure: RunFailed) -> None:
        """One setting of a switch may be invalid, or need other sizes, while the others are fine."""
        if not failure.is_models_fault or not any(spec.is_switch for spec in self.plan.trials[0]):
            raise failure
        accepted, current.wanted = [], []
        for sequence in current.sequences:
            try:
                current.wanted += self._run_source([sequence])
                accepted.append(sequence)
            except RunFailed:
                continue
        if not accepted:
            raise failure
        current.sequences, self.has_dropped_settings = accepted, True

    def perturbations(self, current: Round, results: list[Case]) -> Perturbations:
        """The source's, or the target's where the source is a stored reference."""
        if self.plan.stored:
            return self._target_perturbations(current, results)
        plan = self.plan

        def with_changed_weights(seed: int) -> list[Case]:
            changed = replace(plan, source=replace(plan.source, perturbed_weights=seed))
            return Sides(changed, self.workers)._run_source(current.sequences)

        is_quantized = plan.tolerance.compute_precision == "int8" and not plan.tolerance.is_loose
        other = with_changed_weights if is_quantized and plan.source.format == "onnx" else None
        return Perturbations(self._run_source, current.sequences, current.wanted, plan.trials[0], plan.tolerance, other)

    def _target_perturbations(self, current: Round, results: list[Case]) -> Perturbations:
        return Perturbations(self._run_target, current.sequences, results, self.plan.trials[0], self.plan.tolerance)

    def judge(self, current: Round, results: list[Case], proofs: Sequence[Array | None]) -> list[Finding]:
        """`proofs` has, for each output that another round has proven, a result from there."""

        @cache
        def scores(choice: Choice) -> list[Array]:
            return [case[0] for case in probes.fetch(self.plan, self.workers.probe, current, [choice.scores])]

        # int8 kernels flip other roundings than the source's float ones, which in some slice would look systematic.
        in_float = Sides(self._without_int8_kernels() or self.plan, self.workers)
        of_target = in_float._target_perturbations(current, results)
        evidence = Evidence(self.perturbations(current, results), of_target, scores)
        return [
            OutputJudge(self.plan, index, current, results, evidence, proofs[index]).finding()
            for index in range(len(self.plan.outputs))
        ]

    def judge_again(
        self, current: Round, results: list[Case], findings: list[Finding], proofs: Sequence[Array | None]
    ) -> tuple[list[Case], list[Finding]]:
        """Asks the runtimes in other configurations, and trusts one of the source's in which the two models agree.

        A runtime's fault and a wrong conversion do not give the same numbers by chance.
        """
        wrong = [index for index, finding in enumerate(findings) if finding.is_wrong]
        for plan, is_source in self._other_plans():
            other, again = Sides(plan, self.workers), replace(current)
            try:
                new_results = results if is_source else other._run_target(current.sequences)
                again.wanted = other._run_source(current.sequences) if is_source else current.wanted
            except RunFailed:
                continue
            before, after = (current.wanted, again.wanted) if is_source else (results, new_results)
            if self._are_alike(before, after, wrong, _EXACT):
                continue
            if is_source and plan.source.configuration == EXACT_SUMS:
                findings = [self._unless_rounding(each, at, after, before) for at, each in enumerate(findings)]
                if not (wrong := [index for index in wrong if findings[index].is_wrong]):
                    break
                continue
            new_findings = other.judge(again, new_results, proofs)
            if all(new_findings[index].is_match for index in wrong) and not any(f.is_wrong for f in new_findings):
                if not is_source:  # a target counts only as its users run it
                    self._warn(plan, is_source, "only that result agrees, but users get the other one by default")
                    break
                self.plan, current.wanted = plan, again.wanted
                self._warn(plan, is_source, "only that result agrees with the other model, so it is the one trusted")
                return new_results, new_findings
            tensors = [index for index in wrong if not self.plan.outputs[index].is_detection]
            if not self._are_alike(before, after, tensors, self.plan.tolerance):
                self._warn(plan, is_source, "neither result agrees with the other model")
        return results, findings

    def _other_plans(self) -> list[tuple[Plan, bool]]:
        """Each with whether it is the source that runs differently."""
        source = self.plan.source
        names = [name for name in ("", *OTHER_CONFIGURATIONS.get(source.format, ())) if name != source.configuration]
        plans = [(replace(self.plan, source=replace(source, configuration=name)), True) for name in names]
        if in_float := self._without_int8_kernels():
            plans.append((in_float, False))
        return plans

    def _without_int8_kernels(self) -> Plan | None:
        """The plan with an IR target's int8 transformations off."""
        target = self.plan.target
        if target and target.configuration == INT8_DEFAULTS:
            return replace(self.plan, target=replace(target, configuration=""))
        return None

    def _unless_rounding(self, finding: Finding, index: int, exact: list[Case], rounded: list[Case]) -> Finding:
        """Excuses a difference of which the source's own rounding makes a good share."""
        if not finding.is_wrong or self.plan.outputs[index].is_detection:
            return finding
        noise = max(compare_tensors(a[index], b[index], self.plan.tolerance).excess for a, b in zip(exact, rounded))
        return (
            replace(finding, excuse=UNSTEADY) if UNSTEADY_SHARE * finding.difference.excess <= noise < inf else finding
        )

    @staticmethod
    def _are_alike(before: list[Case], after: list[Case], indices: list[int], tolerance: Tolerance) -> bool:
        pairs = [(first[index], second[index]) for first, second in zip(before, after) for index in indices]
        return not any(compare_tensors(*pair, tolerance).is_too_large for pair in pairs)

    def _warn(self, plan: Plan, is_source: bool, outcome: str) -> None:
        model = plan.source if is_source else plan.target
        assert model
        how = model.configuration or ("with the check's usual options" if is_source else "with LP_TRANSFORMS_MODE=NO")
        warning = f"{RUNTIME_NAMES[model.format]} disagrees with itself on {model.path.name}, which it computes"
        warning += f" differently {how}; {outcome}"
        if warning not in self.warnings:
            self.warnings.append(warning)
