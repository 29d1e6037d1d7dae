"""Adds up the findings of all rounds to a verdict for each output, and for the model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mconv.checker import compare
from mconv.checker.informative import CONSTANT, IGNORES_INPUT, why_uninformative
from mconv.checker.outputs import Finding
from mconv.checker.plan import Array, Case, Plan, Round
from mconv.results import Check, OutputCheck, Ranking, Verdict
from mconv.support.wording import quoted

_FEW_LABELS = 1000


@dataclass(frozen=True)
class Example:
    """The inputs on which the two sides lay furthest apart, and their outputs.

    For a decoder, `case` is the prompt, as only that can run by itself. The outputs are those of a later `step`.
    """

    case: Case
    wanted: Case
    got: Case
    step: int = 0


@dataclass
class _Output:
    """All findings about one output. `doubts` says for each why it is no proof, and is empty for a proof."""

    findings: list[Finding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    cosines: list[float] = field(default_factory=list)
    rankings: list[Ranking] = field(default_factory=list)
    is_integer: bool = False
    # A result of the source from the first round that was proof.
    proof: Array | None = None
    # The source's first result, and which of its elements later results of that shape have changed.
    first: Array | None = None
    has_moved: Array | None = None

    def note_movement(self, results: Sequence[Array]) -> None:
        if self.first is None or self.has_moved is None:
            self.first, self.has_moved = results[0], np.zeros(results[0].shape, bool)
        for result in results:
            if result.shape == self.first.shape:
                self.has_moved |= result != self.first

    def constant_slices(self) -> str:
        """The first axis along which slices never moved, in words."""
        if self.has_moved is None or not self.has_moved.size:
            return ""
        for axis, size in enumerate(self.has_moved.shape):
            moved = int(np.moveaxis(self.has_moved, axis, 0).reshape(size, -1).any(axis=1).sum())
            if 0 < moved < size:
                return f"{size - moved} of the {size} slices along axis {axis}"
        return ""

    @property
    def is_proven(self) -> bool:
        return self.proof is not None


class Tally:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.outputs = [_Output() for _ in plan.outputs]
        self.example: Example | None = None
        # The first inputs that proved an output. Those of later ranges may be far from what the model is meant for.
        self.typical_case: Case | None = None
        self.samples = 0
        self.shapes: dict[tuple[tuple[int, ...], ...], None] = {}
        # Inputs on which an output differed without proving anything, and why.
        self.set_aside: dict[tuple[str, str], list[int]] = {}
        self._example_rank = (False, -1.0)
        self._last_inputs = ""
        self._has_matching_prompts = False
        # A reference may hold a single sample, which cannot show more than an output that is not constant.
        self._needs_no_movement = plan.is_informative or (bool(plan.stored) and len(plan.stored[0].cases) == 1)

    def add(self, current: Round, results: list[Case], findings: Sequence[Finding]) -> int:
        """Returns for how many outputs the round is proof."""
        self.samples += len(current.cases)
        self._last_inputs = current.name
        self.shapes |= dict.fromkeys(tuple(array.shape for array in case) for case in current.cases)
        for index, (output, finding) in enumerate(zip(self.outputs, findings)):
            spec, wanted = self.plan.outputs[index], [case[index] for case in current.wanted]
            doubt = why_uninformative(wanted, spec, self.plan.tolerance)
            if doubt == IGNORES_INPUT and self._needs_no_movement:
                doubt = ""
            output.findings.append(finding)
            output.doubts.append(finding.excuse or doubt)
            if output.proof is None and not output.doubts[-1]:
                output.proof = wanted[0]
                if self.typical_case is None:
                    self.typical_case = current.cases[0]
            output.note_movement(wanted)
            output.is_integer = wanted[0].dtype.kind != "f"
            if finding.excuse:
                self.set_aside.setdefault((current.name, finding.excuse), []).append(index)
            elif not spec.is_detection and (finding.is_wrong or not output.doubts[-1] or len(wanted) == 1):
                self._add_measures(output, list(zip(wanted, (case[index] for case in results))))
            if (rank := (finding.is_wrong, finding.difference.excess * (not finding.excuse))) > self._example_rank:
                at, self._example_rank = finding.case, rank
                step = [step for each in current.sequences for step in range(len(each))][at] * self.plan.is_decoder
                self.example = Example(current.cases[at - step], current.wanted[at], results[at], step)
        if self.plan.is_decoder and any(finding.is_wrong for finding in findings):
            self._has_matching_prompts = self._prompts_match(current, results)
        return sum(not output.doubts[-1] for output in self.outputs)

    def _prompts_match(self, current: Round, results: list[Case]) -> bool:
        starts = np.cumsum([0, *map(len, current.sequences[:-1])])
        pairs = [pair for at in starts for pair in zip(current.wanted[at], results[at])]
        return not any(compare.compare_tensors(*pair, self.plan.tolerance).is_too_large for pair in pairs)

    def _add_measures(self, output: _Output, pairs: list[tuple[Array, Array]]) -> None:
        if (cosine := compare.lowest_cosine(pairs)) is not None:
            output.cosines.append(cosine)
        if ranking := compare.ranking_agreement(pairs, self.plan.top_k):
            output.rankings += [ranking] * len(pairs)

    def verdict(self, index: int) -> Verdict:
        output = self.outputs[index]
        if any(finding.is_wrong for finding in output.findings):
            return "different"
        return "equivalent" if output.is_proven or self._is_label_of_proven_scores(index) else "undecided"

    def _is_label_of_proven_scores(self, index: int) -> bool:
        output = self.outputs[index]
        has_matched = CONSTANT in output.doubts or IGNORES_INPUT in output.doubts
        companions = self.plan.outputs[index].companions
        return output.is_integer and has_matched and any(self.outputs[other].is_proven for other in companions)

    @property
    def has_few_labels(self) -> bool:
        """Whether an output is a few whole numbers with no scores beside it, which show little of a fault."""
        return any(
            output.first is not None
            and 0 < output.first.size < _FEW_LABELS
            and not (spec.is_constant or spec.is_detection or spec.companions)
            and np.array_equal(output.first, np.round(output.first.astype("float64")))
            for spec, output in zip(self.plan.outputs, self.outputs)
        )

    @property
    def verdicts(self) -> set[Verdict]:
        return {self.verdict(index) for index in range(len(self.outputs))}

    def check(self) -> Check:
        outputs = [self._output_check(index) for index in range(len(self.outputs))]
        shapes = [{spec.name: shape for spec, shape in zip(self.plan.trials[0], case)} for case in self.shapes]
        check = Check("equivalent", "", outputs, shapes, self.samples, not_exercised=list(self._gaps()))
        if wrong := [output.name for output in outputs if output.verdict == "different"]:
            verb = "differs" if len(wrong) == 1 else "differ"
            return replace(check, verdict="different", reason=f"{_outputs(wrong)} {verb}{self._after_the_prompt()}")
        if unsure := [output for output in outputs if output.verdict == "undecided"]:
            names = _outputs([output.name for output in unsure])
            reason = f"on all test inputs, the source left {names} {unsure[0].detail}; {self._for_better_inputs()}"
            return replace(check, verdict="undecided", reason=reason)
        return check

    def _for_better_inputs(self) -> str:
        if self.plan.stored:
            return "save the reference again, with real ones for --input"
        return "give others with --input, to which it responds" if self.plan.given else "give real ones with --input"

    def _after_the_prompt(self) -> str:
        if not self._has_matching_prompts:
            return ""
        return " after the prompt, which matches; so a cache, the mask or the positions of later steps are at fault"

    def _gaps(self) -> Iterator[str]:
        """What a match of the outputs that pass says nothing about."""
        passed = {at: name for at, name in enumerate(self.plan.source.outputs) if self.verdict(at) == "equivalent"}
        for (inputs, excuse), indices in self.set_aside.items():
            if names := [passed[index] for index in indices if index in passed]:
                yield f"{_outputs(names)} on {inputs}, where the source is {excuse}"
        for index, name in passed.items():
            output = self.outputs[index]
            if not (self.plan.outputs[index].is_detection or output.is_integer) and (dead := output.constant_slices()):
                yield f'{dead} of "{name}", which stay constant'

    def _output_check(self, index: int) -> OutputCheck:
        output, verdict = self.outputs[index], self.verdict(index)
        findings = [finding for finding in output.findings if verdict == "undecided" or not finding.excuse]
        worst = max(findings, key=lambda finding: (finding.is_wrong, finding.difference.excess))
        difference, detail = worst.difference, worst.difference.detail
        if verdict == "undecided":
            detail = worst.excuse or output.doubts[0]
        elif verdict == "different":  # which ends the check
            detail = f"{detail}, on {self._last_inputs}" if detail else f"on {self._last_inputs}"
        elif verdict == "equivalent" and not output.is_proven:
            detail = "constant, beside scores that agree"
        ranking = None
        if output.rankings:
            top_1, top_k = np.mean([(each.top_1, each.top_k) for each in output.rankings], axis=0)
            ranking = Ranking(self.plan.top_k, float(top_1), float(top_k))
        error = difference.error if math.isfinite(difference.error) else None
        name, cosine = self.plan.source.outputs[index], min(output.cosines, default=None)
        return OutputCheck(name, verdict, difference.measure, error, difference.limit, detail, cosine, ranking)


def _outputs(names: Sequence[str]) -> str:
    return f"output {quoted(names)}" if len(names) == 1 else f"outputs {quoted(names)}"
