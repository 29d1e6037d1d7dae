"""Judges one output on one round of inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mconv.checker import compare, detections, ties
from mconv.checker.bias import find_bias
from mconv.checker.compare import HUGE, Difference
from mconv.checker.perturbation import Perturbations, rounding_amount, tolerated_amount
from mconv.checker.plan import Array, Case, Choice, Plan, Round
from mconv.checker.slices import compare_slices

UNSTEADY, TIED, OVERFLOWING = "unsteady under rounding", "open to ties", "overflowing"
# A mismatch tells nothing if rounding moves the source's own output by this share of it.
UNSTEADY_SHARE = 1 / 3
# With ties in more of its elements, or of its detections, an output is too unsteady to be judged.
_MAX_TIED_SHARE = {"fp32": 5e-3, "fp16": 2e-2, "int8": 5e-2}
_MAX_UNSTEADY_DETECTIONS = 0.05
_CHAOTIC_COSINE = 0.9
# Rounded weights tip more integers than changed inputs of the same size do.
_LARGER_CHANGE = 4


@dataclass(frozen=True)
class Finding:
    """The worst difference, in the case at position `case`. `excuse` says why one that is too large proves nothing."""

    difference: Difference
    case: int
    excuse: str = ""

    @property
    def is_match(self) -> bool:
        return not self.difference.is_too_large

    @property
    def is_wrong(self) -> bool:
        return self.difference.is_too_large and not self.excuse


@dataclass(frozen=True)
class Evidence:
    """What can be asked about a round once a difference has shown.

    The `perturbations` are the source's, or the target's where the source is a stored reference. `scores` gives
    the input of an ArgMax or TopK for each case, or nothing if it cannot be fetched.
    """

    perturbations: Perturbations
    target_perturbations: Perturbations
    scores: Callable[[Choice], list[Array]]


class OutputJudge:
    """`proof` is a result of the output on other inputs, if it has passed there. These may then be too large for it."""

    def __init__(
        self, plan: Plan, index: int, current: Round, results: list[Case], evidence: Evidence, proof: Array | None
    ) -> None:
        self.plan, self.index, self.current, self.evidence, self.proof = plan, index, current, evidence, proof
        self.spec, self.tolerance = plan.outputs[index], plan.tolerance
        self.wanted = [case[index] for case in current.wanted]
        self.got = self._aligned(results)
        self.unchanged = self._aligned(evidence.perturbations.unchanged)

    def finding(self) -> Finding:
        return self._judge_detections() if self.spec.is_detection else self._judge_tensors()

    def _aligned(self, results: list[Case]) -> list[Array]:
        formats = {model.format for model in (self.plan.source, self.plan.target) if model}
        may_merge = not formats <= {"ir", "onnx"}
        pairs = zip(self.wanted, results, strict=True)
        return [compare.in_shape_of(want, case[self.index], may_merge) for want, case in pairs]

    def _perturbed(self, amount: float) -> list[list[Array]]:
        """For each case, the output on each changed copy of its inputs."""
        runs = [self._aligned(run) for run in self.evidence.perturbations.outputs(amount)]
        return [[run[case] for run in runs] for case in range(len(self.wanted))]

    def _source_perturbed(self, amount: float) -> list[list[Array]]:
        """A wrong target must not be excused by its own unsteadiness, so only the source's counts."""
        if not self.plan.stored:
            return self._perturbed(amount)
        return [[run[case][self.index] for run in self.current.perturbed] for case in range(len(self.wanted))]

    def _judge_tensors(self) -> Finding:
        whole = self._whole(self.got)
        if whole.is_match:
            return self._slices(self.got) or whole
        settled, share = self._with_ties_settled()
        rest = self._whole(settled)
        if rest.is_match and share > _MAX_TIED_SHARE[self.tolerance.compute_precision]:
            return replace(whole, excuse=UNSTEADY)
        if rest.is_match:
            remark = f"apart from ties in {share:.2g} of the values"
            return self._slices(settled) or replace(rest, difference=replace(rest.difference, detail=remark))
        excuse = self._excuse(settled)
        if excuse == UNSTEADY and not self._chaotic_cases() and (sliced := self._slices(settled)) and sliced.is_wrong:
            return sliced
        return replace(rest, excuse=excuse)

    def _compared(self, want: Array, got: Array) -> Difference:
        return compare.compare_tensors(want, got, self.tolerance, self.spec.scale)

    def _whole(self, got: Sequence[Array]) -> Finding:
        return _worst([self._compared(*pair) for pair in zip(self.wanted, got)])

    def _slices(self, got: Sequence[Array]) -> Finding | None:
        """Cases of one shape are judged together, which gives a slice more values to show its scale."""
        groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for case, want in enumerate(self.wanted):
            if want.dtype.kind == "f" and want.shape == got[case].shape and not self.spec.scale:
                groups[want.shape].append(case)
        for cases in groups.values():
            want, other = (np.stack([side[case] for case in cases]) for side in (self.wanted, got))
            if compare_slices(want, other, self.tolerance) is None:
                continue
            found = compare_slices(want, other, self.tolerance, self._noises(cases)) or self._bias(cases, want, other)
            if found:
                return Finding(found, cases[0], self._other_excuse(cases))
        return None

    def _bias(self, cases: list[int], want: Array, got: Array) -> Difference | None:
        """Only a quantised source has so much noise that a fault could hide in it."""
        if not self.tolerance.uses_cosine or self.tolerance.is_loose or self.plan.stored:
            return None
        amount = self.evidence.perturbations.moving_amount(tolerated_amount(self.tolerance))
        sides = []
        for unchanged, side in ((want, self.evidence.perturbations), (got, self.evidence.target_perturbations)):
            runs = [[results[case] for case in cases] for results in map(self._aligned, side.outputs_at(amount))]
            if not runs or any(result.shape != want.shape[1:] for run in runs for result in run):
                return None
            sides.append(compare.as_floats(np.array([unchanged, *runs])))
        return find_bias(sides[0], sides[1], compare.relative_limit(self.tolerance))

    def _noises(self, cases: list[int]) -> list[Array]:
        perturbed = self._perturbed(tolerated_amount(self.tolerance))
        unchanged = np.stack([compare.as_floats(self.unchanged[case]) for case in cases])
        runs = zip(*(perturbed[case] for case in cases))
        return [np.stack(run) - unchanged for run in runs if all(part.shape == unchanged.shape[1:] for part in run)]

    def _with_ties_settled(self) -> tuple[list[Array], float]:
        """The target's results with the source's values wherever a tie explains a difference, and their share."""
        settled, tied = list(self.got), 0
        for case, (want, got) in enumerate(zip(self.wanted, self.got)):
            if want.shape == got.shape and self._compared(want, got).is_too_large:
                is_tied = self._ties(case)
                settled[case], tied = np.where(is_tied, want, got), tied + int(is_tied.sum())
        return settled, tied / max(sum(want.size for want in self.wanted), 1)

    def _ties(self, case: int) -> Array:
        want, got = self.wanted[case], self.got[case]
        if want.dtype.kind == "f":
            values = want[np.abs(want) < HUGE]
            if self.tolerance.uses_cosine or not values.size:
                return np.zeros(want.shape, bool)
            slack = compare.relative_limit(self.tolerance) * float(compare.spread(values.min(), values.max()))
            return (np.abs(want - got) > slack) & self._reached(case, rounding_amount(self.tolerance), slack)
        differs, amount = want != got, tolerated_amount(self.tolerance)
        is_tied = self._reached(case, amount, 0)
        for choice in self.spec.choices:
            if choice.is_output and (differs & ~is_tied).any() and (scores := self.evidence.scores(choice)):
                is_tied |= ties.equally_good(want, got, scores[case], choice, self.tolerance)
        if (differs & ~is_tied).any() and self.tolerance != compare.FLOAT32:
            is_tied |= self._reached(case, _LARGER_CHANGE * amount, 0)
        return np.asarray(differs & is_tied)

    def _reached(self, case: int, amount: float, slack: float) -> Array:
        other = self.wanted[case] if self.plan.stored else self.got[case]
        return ties.reached_by_perturbation(self.unchanged[case], other, self._perturbed(amount)[case], slack)

    def _excuse(self, got: Sequence[Array]) -> str:
        """Why the failures of the whole output prove nothing. Empty unless that holds for each of them."""
        amount = rounding_amount(self.tolerance)
        if self.proof is not None and self.tolerance.is_loose:
            amount = tolerated_amount(self.tolerance)
        pairs = [(want, run) for want, runs in zip(self.wanted, self._source_perturbed(amount)) for run in runs]
        noise = max((self._compared(*pair).excess for pair in pairs), default=0)
        differences = [self._compared(*pair) for pair in zip(self.wanted, got)]
        chaotic = self._chaotic_cases()
        certain = [
            case
            for case, difference in enumerate(differences)
            if difference.is_too_large and noise < UNSTEADY_SHARE * difference.excess and case not in chaotic
        ]
        return self._other_excuse(certain) if certain else UNSTEADY

    def _chaotic_cases(self) -> list[int]:
        """Where float32's rounding leaves so little of the source's output that a few copies bound no noise."""
        if self.tolerance.uses_cosine:
            return []
        perturbed = self._source_perturbed(rounding_amount(self.tolerance))
        cosines = [
            compare.lowest_cosine([(want, run) for run in runs if run.shape == want.shape])
            for want, runs in zip(self.wanted, perturbed)
        ]
        return [case for case, cosine in enumerate(cosines) if cosine is not None and cosine < _CHAOTIC_COSINE]

    def _other_excuse(self, cases: Sequence[int]) -> str:
        """Causes other than sensitivity, if one of them holds in all of these cases."""
        was_finite = self.proof is not None and np.isfinite(self.proof).all()
        if was_finite and all(not np.isfinite(self.wanted[case]).all() for case in cases):
            return OVERFLOWING
        for choice in self.spec.choices:
            scores = [] if choice.is_output else self.evidence.scores(choice)
            if scores and all(ties.has_ties(scores[case], choice) for case in cases):
                return TIED
        return ""

    def _judge_detections(self) -> Finding:
        strict = _worst([detections.compare_detections(*pair, self.tolerance) for pair in zip(self.wanted, self.got)])
        if strict.is_match:
            return strict
        is_float32 = self.tolerance.compute_precision == "fp32" and not self.tolerance.is_loose
        perturbed = self._source_perturbed(
            rounding_amount(self.tolerance) if is_float32 else tolerated_amount(self.tolerance)
        )
        if not self.tolerance.is_loose and detections.have_collapsed(self.wanted, self.got, perturbed, self.tolerance):
            return strict
        levels, steady = self._steady_detections(perturbed)
        if not steady.is_match and not is_float32:
            further = self._source_perturbed(_LARGER_CHANGE * tolerated_amount(self.tolerance))
            levels, steady = self._steady_detections([[*near, *far] for near, far in zip(perturbed, further)])
        if not steady.is_match:
            return steady
        is_judged = any(
            (detections.detection_rows(want)[:, 1] > level).any() for want, level in zip(self.wanted, levels)
        )
        if not is_judged or (is_float32 and strict.difference.error > _MAX_UNSTEADY_DETECTIONS):
            return replace(strict, excuse=UNSTEADY)
        return steady

    def _steady_detections(self, perturbed: list[list[Array]]) -> tuple[list[float], Finding]:
        """For each case the score up to which rows are unsteady, and how the rows above it compare."""
        levels = [detections.highest_unsteady_score(*pair, self.tolerance) for pair in zip(self.wanted, perturbed)]
        cases = zip(self.wanted, self.got, levels)
        return levels, _worst([detections.compare_detections(want, got, self.tolerance, at) for want, got, at in cases])


def _worst(differences: Sequence[Difference]) -> Finding:
    case = max(range(len(differences)), key=lambda at: (differences[at].is_too_large, differences[at].excess))
    return Finding(differences[case], case)
