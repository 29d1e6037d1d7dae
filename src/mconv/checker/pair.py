"""Runs the source and the target on a round of inputs, and judges their outputs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cache

from mconv.checker import probes, specs
from mconv.checker.compare.judgement import Judgement
from mconv.checker.compare.judging import judge
from mconv.checker.compare.measures import compare_tensors
from mconv.checker.inputs import generated
from mconv.checker.inputs.perturbation import Perturbations, amount_for
from mconv.checker.inputs.prompts import without_leading_padding
from mconv.checker.runtimes.process import RunFailed, Workers
from mconv.checker.runtimes.table import RUNTIMES
from mconv.checker.specs import Array, Case, Choice, Plan, Round, Tolerance

_EXACT = Tolerance(relative_error=1e-6)
_PAIRED_COPIES, _MANY_SAMPLES = 4, 32


class TargetFailed(Exception):
    def __init__(self, failure: RunFailed) -> None:
        super().__init__(str(failure))
        self.is_models_fault = failure.is_models_fault


class ModelPair:
    """`plan` changes when another configuration of the source's runtime proves to be the one to trust."""

    def __init__(self, plan: Plan, workers: Workers) -> None:
        self.plan, self.workers = plan, workers
        self.warnings: list[str] = []
        self.has_dropped_settings = self._has_run_pairs = False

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

    def _target_results(self, sequences: list[list[Case]]) -> list[Case]:
        return without_leading_padding(self.plan, sequences, self.workers.target.result())

    def _run_source(self, sequences: list[list[Case]], weights_seed: int = 0, configuration: str = "") -> list[Case]:
        source, prepared = self.plan.source, generated.sequences_for_source(self.plan, sequences)
        source = replace(source, perturbed_weights=weights_seed, configuration=configuration or source.configuration)
        return without_leading_padding(self.plan, sequences, self.workers.source.call(source, "run", prepared))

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

    def perturbations(self, current: Round) -> Perturbations:
        is_quantized = any(spec.source_precision == "int8" for spec in self.plan.outputs)
        can_change_weights = is_quantized and self.plan.source.format == "onnx"
        return Perturbations(
            self._run_source, current.sequences, current.wanted, self.plan.trials[0], can_change_weights
        )

    def judge(self, current: Round, results: list[Case]) -> list[Judgement]:
        self.workers.forget_shortage()
        found = self._judge_in_any_configuration(current, results)
        if any(judgement.is_wrong for judgement in found):
            self.workers.require_no_shortage()
        return found

    def _judge_in_any_configuration(self, current: Round, results: list[Case]) -> list[Judgement]:
        """Before a target fails, the source runs in its other configurations, and one that agrees is trusted.

        A runtime's fault and a wrong conversion do not give the same numbers by chance.
        """
        found, source = self._judge(current, results, perturbations := self.perturbations(current)), self.plan.source
        has_choice = not self.plan.stored and source.configuration != specs.IN_OPENVINO
        wrong = [index for index, judgement in enumerate(found) if judgement.is_wrong]
        for name in ("", *specs.OTHER_CONFIGURATIONS.get(source.format, ())) if wrong and has_choice else ():
            other = ModelPair(replace(self.plan, source=replace(source, configuration=name)), self.workers)
            again = current
            with suppress(RunFailed):
                if name != source.configuration:
                    again = replace(current, wanted=other._run_source(current.sequences))
            if self._are_alike(current.wanted, again.wanted, wrong, _EXACT):
                continue
            own = other.perturbations(again)
            if name == specs.EXACT_SUMS:  # which is slow, and does not change how far the source follows its inputs
                own.take_over(perturbations)
            new = other._judge(again, results, own)
            if not any(each.is_wrong for each in new) and not any(
                new[index].doubt for index in wrong if len(results) > 1
            ):
                self.plan, current.wanted = other.plan, again.wanted
                self._warn(name, "only that result agrees with the other model, so it is the one trusted")
                return new
            tensors = [index for index in wrong if not self.plan.outputs[index].is_detection]
            if not self._are_alike(current.wanted, again.wanted, tensors, self.plan.tolerance):
                self._warn(name, "neither result agrees with the other model")
        return found

    def _judge(self, current: Round, results: list[Case], perturbations: Perturbations) -> list[Judgement]:
        @cache
        def with_own_kernels() -> list[list[Case]]:
            """Token ids cannot be perturbed, but OpenVINO's default kernels show what rounding activations does."""
            with suppress(RunFailed):
                return [self._run_source(current.sequences, 0, specs.TIMED)]
            return []

        def perturbed(tolerance: Tolerance, count: int) -> list[list[Case]]:
            if self.plan.stored:
                return self._stored_copies(current, tolerance)
            copies = perturbations.outputs(tolerance, count)
            return copies or (with_own_kernels() if self.plan.source.format == "ir" and tolerance.uses_cosine else [])

        def scores(choice: Choice) -> list[Array]:
            return [case[0] for case in probes.fetch(self.plan, self.workers.probe, current, [choice.scores])]

        @cache
        def paired(tolerance: Tolerance) -> list[tuple[list[Case], list[Case]]]:
            """It takes many runs of both models, and such a fault shows on any inputs, so one round has to do."""
            if self.plan.stored or self._has_run_pairs:
                return []
            pairs, is_cheap = [], self.plan.cheap_samples >= _MANY_SAMPLES
            with suppress(RunFailed):
                for sequences, wanted in perturbations.with_inputs(tolerance, _PAIRED_COPIES * (1 + is_cheap)):
                    self._start_target(sequences)
                    pairs.append((wanted, self._target_results(sequences)))
            return pairs

        found = judge(self.plan, current.wanted, results, perturbed, scores, paired)
        self._has_run_pairs |= paired.cache_info().currsize > 0
        return found

    def _stored_copies(self, current: Round, tolerance: Tolerance) -> list[list[Case]]:
        """For a target that rounds more than the reference has foreseen, floats move that much further."""
        factor = max(amount_for(tolerance) / self.plan.stored_perturbation, 1) if self.plan.stored_perturbation else 1

        def moved(want: Array, copy: Array, is_table: bool) -> Array:
            is_smooth = want.dtype.kind == "f" and want.shape == copy.shape and not is_table
            return want + factor * (copy - want) if is_smooth and factor > 1 else copy

        tables = [spec.is_detection for spec in self.plan.outputs]
        return [[[*map(moved, *cases, tables)] for cases in zip(current.wanted, run)] for run in current.perturbed]

    @staticmethod
    def _are_alike(before: list[Case], after: list[Case], indices: list[int], tolerance: Tolerance) -> bool:
        pairs = [(first[index], second[index]) for first, second in zip(before, after) for index in indices]
        return not any(compare_tensors(*pair, tolerance).is_too_large for pair in pairs)

    def _warn(self, configuration: str, outcome: str) -> None:
        source, how = self.plan.source, configuration or "with the check's usual options"
        warning = f"{RUNTIMES[source.format].name} disagrees with itself on {source.path.name}, which it computes"
        warning += f" differently {how}; {outcome}"
        if warning not in self.warnings:
            self.warnings.append(warning)
