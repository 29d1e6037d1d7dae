"""Adds up the judgements of all rounds to a verdict for each output, and for the model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mconv.checker.compare import measures
from mconv.checker.compare.judgement import CONSTANT, UNMOVED, Judgement
from mconv.checker.specs import Array, Case, Plan, Round
from mconv.results.checks import Check, OutputCheck, Ranking, Verdict
from mconv.results.conversions import Detail
from mconv.support.wording import quoted

_FEW_LABELS = 1000
_LARGE_OUTPUT = 2**18  # elements; as a square, each of its rows and columns has 512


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
    """All judgements of one output."""

    judgements: list[Judgement] = field(default_factory=list)
    cosines: list[float] = field(default_factory=list)
    rankings: list[Ranking] = field(default_factory=list)
    is_integer: bool = False
    # Whether a round has shown elements that were compared, and that moved with the input.
    is_informative: bool = False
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


class Tally:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.outputs = [_Output() for _ in plan.outputs]
        self.example: Example | None = None
        # The first inputs that were informative. Those of later ranges may be far from what the model is meant for.
        self.typical_case: Case | None = None
        self.samples = 0
        self.shapes: dict[tuple[tuple[int, ...], ...], None] = {}
        # By the inputs and the reason, the outputs that differed in elements which were not compared, with their share.
        self.skipped: dict[tuple[str, str], dict[int, float]] = {}
        self._example_rank = (False, -1.0)
        self._last_inputs = ""
        self._has_matching_prompts = False
        # A reference may hold a single sample, which cannot show more than an output that is not constant.
        self._needs_no_movement = plan.is_informative or (bool(plan.stored) and len(plan.stored[0].cases) == 1)

    def add(self, current: Round, results: list[Case], judgements: Sequence[Judgement]) -> int:
        """Returns for how many outputs the round is informative."""
        self.samples += len(current.cases)
        self._last_inputs, informative = current.name, 0
        self.shapes |= dict.fromkeys(tuple(array.shape for array in case) for case in current.cases)
        for index, (output, found) in enumerate(zip(self.outputs, judgements)):
            wanted = [case[index] for case in current.wanted]
            needs_no_movement = self._needs_no_movement or (output.is_informative and len(wanted) == 1)
            is_informative = not found.doubt or (found.doubt == UNMOVED and needs_no_movement)
            informative += is_informative
            output.judgements.append(found)
            output.is_informative |= is_informative
            if is_informative and self.typical_case is None:
                self.typical_case = current.cases[0]
            output.note_movement(wanted)
            output.is_integer = wanted[0].dtype.kind != "f"
            pairs = list(zip(wanted, (case[index] for case in results)))
            if found.skipped:
                self.skipped.setdefault((current.name, found.skipped_because), {})[index] = found.skipped
            is_telling = not found.skipped and (found.is_wrong or is_informative or len(wanted) == 1)
            if not self.plan.outputs[index].is_detection and (is_telling or self.plan.min_top_1 is not None):
                self._add_measures(index, pairs)
            if (rank := (found.is_wrong, found.difference.excess)) > self._example_rank:
                at, self._example_rank = found.case, rank
                step = [step for each in current.sequences for step in range(len(each))][at] * self.plan.is_decoder
                self.example = Example(current.cases[at - step], current.wanted[at], results[at], step)
        if self.plan.is_decoder and any(found.is_wrong for found in judgements):
            self._has_matching_prompts = self._prompts_match(current, results)
        return informative

    def _prompts_match(self, current: Round, results: list[Case]) -> bool:
        starts = np.cumsum([0, *map(len, current.sequences[:-1])])
        pairs = [pair for at in starts for pair in zip(current.wanted[at], results[at])]
        return not any(measures.compare_tensors(*pair, self.plan.tolerance).is_too_large for pair in pairs)

    def _add_measures(self, index: int, pairs: list[tuple[Array, Array]]) -> None:
        output = self.outputs[index]
        if (cosine := measures.lowest_cosine(pairs)) is not None:
            output.cosines.append(cosine)
        if ranking := class_agreement(self.plan, index, pairs):
            output.rankings.append(ranking)

    def verdict(self, index: int) -> Verdict:
        output = self.outputs[index]
        if any(found.is_wrong for found in output.judgements):
            return "different"
        return "equivalent" if output.is_informative or self._is_label_of_informative_scores(index) else "undecided"

    def _is_label_of_informative_scores(self, index: int) -> bool:
        output = self.outputs[index]
        has_matched = any(found.doubt in (CONSTANT, UNMOVED) for found in output.judgements)
        companions = self.plan.outputs[index].companions
        return output.is_integer and has_matched and any(self.outputs[other].is_informative for other in companions)

    @property
    def has_few_labels(self) -> bool:
        """Whether an output is a few whole numbers with no scores beside it, which show little of a fault."""
        return any(
            output.first is not None
            and 0 < output.first.size < _FEW_LABELS
            and not (spec.is_constant or spec.is_detection or spec.companions or spec.quantization)
            and np.array_equal(output.first, np.round(output.first.astype("float64")))
            for spec, output in zip(self.plan.outputs, self.outputs)
        )

    @property
    def has_only_large_outputs(self) -> bool:
        return all(output.first is not None and output.first.size >= _LARGE_OUTPUT for output in self.outputs)

    @property
    def verdicts(self) -> set[Verdict]:
        return {self.verdict(index) for index in range(len(self.outputs))}

    def check(self) -> Check:
        outputs = [self._output_check(index) for index in range(len(self.outputs))]
        shapes = [{spec.name: shape for spec, shape in zip(self.plan.trials[0], case)} for case in self.shapes]
        check = Check("equivalent", "", outputs, shapes, self.samples, not_exercised=[*map(Detail, self._gaps())])
        if wrong := [output.name for output in outputs if output.verdict == "different"]:
            verb = "differs" if len(wrong) == 1 else "differ"
            return replace(check, verdict="different", reason=f"{_outputs(wrong)} {verb}{self._circumstances()}")
        if unsure := [output for output in outputs if output.verdict == "undecided"]:
            names = _outputs([output.name for output in unsure])
            reason = f"on all test inputs, the source left {names} {unsure[0].detail}; {self._for_better_inputs()}"
            return replace(check, verdict="undecided", reason=reason)
        if self.plan.min_top_1 is not None and not any(output.ranking for output in outputs):
            return replace(check, verdict="undecided", reason="no output holds class scores; leave out --min-top-1")
        return check

    def _for_better_inputs(self) -> str:
        if self.plan.stored:
            return "save the reference again, with real ones for --input"
        return "give others with --input, to which it responds" if self.plan.given else "give real ones with --input"

    def _circumstances(self) -> str:
        if self.plan.stored and not any(each.perturbed for each in self.plan.stored):
            return ", with no allowance for noise, as the reference holds none; saving it again may add that"
        if not self._has_matching_prompts:
            return ""
        return " after the prompt, which matches; so a cache, the mask or the positions of later steps are at fault"

    def _gaps(self) -> Iterator[str]:
        """What a match of the outputs that pass says nothing about."""
        passed = {at: name for at, name in enumerate(self.plan.source.outputs) if self.verdict(at) == "equivalent"}
        for (inputs, reason), shares in self.skipped.items():
            if names := [passed[index] for index in shares if index in passed]:
                share = f"{100 * max(shares.values()):.2g}%".replace("1e+02", "100")
                yield f"{share} of {_outputs(names)} on {inputs}, where the source is {reason}"
        for index, name in passed.items():
            output = self.outputs[index]
            if not (self.plan.outputs[index].is_detection or output.is_integer) and (dead := output.constant_slices()):
                yield f'{dead} of "{name}", which stay constant'

    def _output_check(self, index: int) -> OutputCheck:
        output, verdict = self.outputs[index], self.verdict(index)
        worst = max(output.judgements, key=lambda found: (found.is_wrong, found.difference.excess))
        difference, detail = worst.difference, worst.difference.detail
        if verdict == "undecided":
            detail = (
                next((found.doubt for found in output.judgements if found.skipped), "") or output.judgements[0].doubt
            )
        elif verdict == "different":  # which ends the check
            detail = f"{detail}, on {self._last_inputs}" if detail else f"on {self._last_inputs}"
        elif verdict == "equivalent" and not output.is_informative:
            detail = "constant, beside scores that agree"
        ranking = None
        if output.rankings:
            counts = [each.samples for each in output.rankings]
            top_1, top_k = np.average([(each.top_1, each.top_k) for each in output.rankings], 0, counts)
            ranking = Ranking(output.rankings[0].k, float(top_1), float(top_k), sum(counts))
            if verdict != "different" and not meets_share(self.plan, ranking):
                verdict, detail = "different", f"the best class must agree on {self.plan.min_top_1:.4g} of the samples"
        error = difference.error if math.isfinite(difference.error) else None
        name, cosine = self.plan.source.outputs[index], min(output.cosines, default=None)
        return OutputCheck(name, verdict, difference.measure, error, difference.limit, detail, cosine, ranking)


def class_agreement(plan: Plan, index: int, pairs: Sequence[tuple[Array, Array]]) -> Ranking | None:
    spec = plan.outputs[index]
    if spec.is_embedding or spec.is_detection:
        return None
    if spec.quantization:
        pairs = [(want.astype("float32"), got.astype("float32")) for want, got in pairs]
    # Beside real class scores, a few numbers are more likely a box or a pose.
    is_asked_for = plan.min_top_1 is not None and (len(plan.outputs) == 1 or pairs[0][0].size > 4)
    return measures.ranking_agreement(pairs, plan.top_k, is_asked_for)


def meets_share(plan: Plan, ranking: Ranking) -> bool:
    return round(ranking.top_1 * ranking.samples) >= (plan.min_top_1 or 0) * ranking.samples - 1e-9


def _outputs(names: Sequence[str]) -> str:
    return f"output {quoted(names)}" if len(names) == 1 else f"outputs {quoted(names)}"
