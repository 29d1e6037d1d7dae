"""Judges the outputs of one round, and measures the source's noise only as far as a difference calls for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from mconv.checker.compare import measures
from mconv.checker.compare.dense import compare_dense
from mconv.checker.compare.detections import compare_detection_sets, joined_rows
from mconv.checker.compare.judgement import Judgement
from mconv.checker.compare.selections import compare_selections
from mconv.checker.compare.systematic import scores_of_labels, systematic_error
from mconv.checker.runtimes.table import RUNTIMES
from mconv.checker.specs import Array, Case, Choice, Plan, Tolerance

# More copies can only show more noise, so they are run only while an element still fails.
COPIES = (2, 4, 8)


def judge(
    plan: Plan,
    wanted: list[Case],
    results: list[Case],
    perturbed: Callable[[Tolerance, int], list[list[Case]]],
    scores: Callable[[Choice], list[Array]],
    paired: Callable[[Tolerance], list[tuple[list[Case], list[Case]]]],
) -> list[Judgement]:
    """`perturbed` gives the source's outputs for that many copies, and `scores` what a choice has picked from.

    `paired` gives the outputs of both models for some copies.
    """
    scores, judgements = cache(scores), []
    for index, spec in enumerate(plan.outputs):
        tolerance, output = plan.tolerance_of(spec), _Output(plan, index, wanted, results)
        found = output.compare([], [])
        is_noisy = found.is_wrong and tolerance.is_noisy
        picked = [(choice, each) for choice in spec.choices if found.is_wrong and (each := scores(choice))]
        if picked:
            found = output.compare([], picked)
        for count in COPIES:
            if found.is_wrong and (copies := perturbed(tolerance, count)):
                found = output.compare(copies, picked)
        labels = next((each for each in picked if each[0].is_output and each[0].count == 1), None)
        if is_noisy and not (found.is_wrong or spec.is_detection) and (labels or not spec.choices):
            found = output.with_systematic_error(found, paired(tolerance), labels)
        judgements.append(replace(found, doubt="") if spec.is_constant else found)
    return judgements


class _Output:
    def __init__(self, plan: Plan, index: int, wanted: list[Case], results: list[Case]) -> None:
        self.index, self.spec, self.tolerance = index, plan.outputs[index], plan.tolerance_of(plan.outputs[index])
        runtimes = [RUNTIMES.get(model.format) for model in (plan.source, plan.target) if model]
        self.may_merge = any(each is None or each.merges_axes for each in runtimes)  # a reference has none
        # Token ids cannot be perturbed, so no noise would allow for a short slice whose spread is small by chance.
        has_noise = not plan.is_decoder and any(spec.is_continuous for trial in plan.trials[:1] for spec in trial)
        self.needs_long_slices = self.tolerance.is_loose and not has_noise
        self.wanted = [*map(self._numbers, wanted)]
        self.got = self._in_source_shapes(results)

    def _numbers(self, case: Case) -> Array:
        """What the output stands for."""
        if self.spec.detection_parts:
            return joined_rows(*(case[at] for at in self.spec.detection_parts))
        if self.spec.quantization:
            return (case[self.index].astype("float32") - self.spec.quantization[1]) * self.spec.quantization[0]
        return case[self.index]

    def _in_source_shapes(self, results: list[Case]) -> list[Array]:
        pairs = zip(self.wanted, results, strict=True)
        return [measures.in_shape_of(want, self._numbers(case), self.may_merge) for want, case in pairs]

    def with_systematic_error(
        self, found: Judgement, pairs: list[tuple[list[Case], list[Case]]], labels: tuple[Choice, list[Array]] | None
    ) -> Judgement:
        sides = [[self.wanted, self.got], *([*map(self._in_source_shapes, pair)] for pair in pairs)]
        shapes = {array.shape for pair in sides for side in pair for array in side}
        first, fits = self.wanted[0], self.wanted[0].dtype.kind == "f"
        if labels:
            fits = all(each.size == first.size * each.shape[labels[0].axis] > 0 for each in labels[1])
        if len(sides) < 3 or len(shapes) > 1 or not first.size or not fits:
            return found
        both = np.array(sides, "float32").swapaxes(0, 1)
        want, got = scores_of_labels(both, *labels) if labels else both
        error = systematic_error(want, got, measures.relative_limit(self.tolerance))
        return replace(found, difference=error) if error.is_too_large else found

    def compare(self, copies: list[list[Case]], scores: Sequence[tuple[Choice, list[Array]]]) -> Judgement:
        perturbed = list(zip(*map(self._in_source_shapes, copies)))
        if self.spec.is_detection:
            return compare_detection_sets(self.wanted, self.got, self.tolerance, perturbed)
        if scores:
            return compare_selections(self.wanted, self.got, self.tolerance, perturbed, scores)
        step = self.spec.quantization[0] if self.spec.quantization else 0
        return compare_dense(
            self.wanted, self.got, self.tolerance, perturbed, (), self.spec.scale, self.needs_long_slices, step
        )
