"""Simulates on this machine how an ncnn target runs in a phone's fp16, and has it repaired where that fails."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from mconv.checker.compare.measures import cosine_limit, relative_limit
from mconv.checker.inputs import generated, prompts
from mconv.checker.inputs.generated import ValueRange
from mconv.checker.runtimes.process import RunFailed, Worker
from mconv.checker.specs import Case, InputSpec, ModelFile, Plan, Tolerance
from mconv.errors import MconvError
from mconv.phones.layers import layer_specs
from mconv.phones.scenes import as_scene, image_axis
from mconv.phones.specs import DOUBT, Answer, Mode, Output, Peak, Request
from mconv.results.checks import SIMULATED, DeviceCheck, OutputCheck, Verdict
from mconv.support.wording import quoted

_SIGNED, _PIXELS, _SCALED_PIXELS, _STANDARDISED = generated.RANGES[:4]
# How strongly a model may respond to each range, and still be meant for it. Standardised values have a wide tail.
_GREATEST_RESPONSES = {_SIGNED: math.inf, _SCALED_PIXELS: math.inf, _STANDARDISED: 4, _PIXELS: 24, generated.AUDIO: 24}
_MIN_SIGNAL = 256  # samples of audio
_MAX_SAMPLES = 4
_MAX_NAMED = 4
_MEASURED = "the simulation of fp16 found too large an error there"


class Repairs(Protocol):
    """Each writes the target again, on top of earlier repairs."""

    def rescale(self, peaks: Mapping[str, Peak]) -> bool:
        """Moves powers of 2 between layers, if that lowers these peaks of their results."""

    def protect(self, remedies: Mapping[str, Mode], reason: str) -> None: ...

    def limit(self, ranges: Mapping[str, ValueRange]) -> None:
        """States in the interface that these inputs must stay within their ranges."""


@dataclass(frozen=True)
class Simulation:
    """`ranges` are those that the model may be meant for, if the user has not said so. Smaller ones come first."""

    result: DeviceCheck
    ranges: Sequence[ValueRange] = ()
    failing_case: Case | None = None
    has_changed_target: bool = False


def simulate(plan: Plan, trial: Sequence[InputSpec], worker: Worker, repairs: Repairs | None) -> Simulation:
    """Generated inputs get the sizes of `trial`. With `repairs` the result is that of the repaired target."""
    assert plan.target
    target, has_changed = replace(plan.target, budget=None), False  # which is for a few runs
    ranged = [at for at, spec in enumerate(trial) if _takes_any_range(spec)]
    ranges = [] if plan.given or plan.stored or plan.decoding else _ranges(trial)
    inputs = _inputs(plan, trial, ranges)
    try:
        request = request_for(plan, target, [*inputs.values()])
        request = replace(
            request, may_repair=bool(repairs), are_generated=bool(generated.depends_on_range(trial) and ranges)
        )
        if len(ranges) > 1 and generated.WHOLE not in ranges:
            usual = [at for at, each in enumerate(ranges) if each in generated.RANGES]
            limits = [_GREATEST_RESPONSES.get(each, math.inf) for each in ranges]
            silence = [
                np.zeros_like(array) if at in ranged else array for at, array in enumerate(request.inputs[0][-1])
            ]
            request = replace(request, usual=usual, silence=silence, greatest_responses=limits)
        answer = _call(worker, target, replace(request, may_rescale=bool(repairs)))
        if repairs and answer.peaks:
            if has_changed := repairs.rescale(answer.peaks):
                worker.unload()
                request = replace(request, layers=layer_specs(target))
            answer = _call(worker, target, request)
    except (RunFailed, MconvError) as failure:
        reason = f"fp16 could not be simulated, as {failure}; --device runs it, and --fp32-only skips it"
        return Simulation(DeviceCheck(SIMULATED, "undecided", reason), has_changed_target=has_changed)
    if repairs and answer.remedies:
        worker.unload()
        repairs.protect(answer.remedies, _MEASURED)
    meant = [at for at in sorted(answer.errors) if answer.are_meant[at]]
    result = _result(target, request, answer, [*inputs], meant)
    covered = [each for at, each in enumerate(ranges) if at in meant or max(answer.errors.get(at, [2])) <= 1]
    if repairs and result.not_exercised:
        hull = min(low for low, _ in covered), max(high for _, high in covered)
        # The ranges are those of the source's inputs, which differ where the target preprocesses them.
        repairs.limit({target.inputs[at].name: hull for at in ranged if at not in plan.preprocessing})
    failing = next((request.inputs[at][-1] for at in meant if max(answer.errors[at]) > 1), None)
    return Simulation(result, [ranges[at] for at in meant if ranges], failing, has_changed or bool(answer.remedies))


def _call(worker: Worker, target: ModelFile, request: Request) -> Answer:
    return worker.call(target, "mconv.phones.jobs:simulate", request)


def request_for(plan: Plan, target: ModelFile, inputs: Sequence[Sequence[Case]]) -> Request:
    outputs = [Output(_tolerance(plan.tolerance_of(spec)), spec.is_detection) for spec in plan.outputs]
    return Request(layer_specs(target), inputs, outputs)


def _tolerance(own: Tolerance) -> Tolerance:
    """That of fp16, or the check's own if it is looser. Any error flips the roundings of a quantised model."""
    half = Tolerance("fp16")
    if own.uses_cosine or (own.compute_precision == "int8" and own.relative_error is None):
        return replace(own, is_added=True)
    return own if relative_limit(own) > relative_limit(half) else half


def _takes_any_range(spec: InputSpec) -> bool:
    return generated.depends_on_range([spec]) and "float" in spec.dtype and not spec.stated_range


def _ranges(trial: Sequence[InputSpec]) -> list[ValueRange]:
    """From the smallest to the greatest."""
    free = [spec for spec in trial if _takes_any_range(spec)]
    if not free:
        return generated.distinct_ranges(trial, [_SIGNED])[:1]
    if any(image_axis(spec) is not None for spec in free):
        return [_SCALED_PIXELS, _SIGNED, _STANDARDISED, _PIXELS]
    if any(max(spec.shape, default=0) == math.prod(spec.shape[1:] or spec.shape) >= _MIN_SIGNAL for spec in free):
        return [generated.QUIET, _SIGNED, _STANDARDISED, _PIXELS, generated.AUDIO]
    return [_SIGNED, _STANDARDISED, _PIXELS]


def _inputs(plan: Plan, trial: Sequence[InputSpec], ranges: Sequence[ValueRange]) -> dict[str, list[Case]]:
    """By name, the steps of which the last is simulated. A decoder has only its prompt."""
    if plan.decoding:
        first = next(prompts.rounds(replace(plan, samples=1)))
        return {"a prompt": first.sequences[0][:1]}
    if plan.stored:
        return {each.name: each.sequences[0][: 1 if plan.is_decoder else None] for each in plan.stored[:1]}
    if plan.given:
        cases = sorted(enumerate(generated.given_cases(plan), 1), key=lambda each: -_peak(each[1]))
        return {f"the given sample {number}": [case] for number, case in cases[:_MAX_SAMPLES]}
    rounds = [generated.generated_round(plan, trial, each, 1) for each in ranges]
    for number, current in enumerate(rounds):
        steps, rng = current.sequences[0], np.random.default_rng((plan.seed, number))
        steps[-1] = [as_scene(spec, array, rng) for spec, array in zip(trial, steps[-1])]
    return {each.name: each.sequences[0] for each in rounds}


def _peak(case: Case) -> float:
    return max((float(np.abs(array).max(initial=0)) for array in case if array.dtype.kind == "f"), default=0)


def _result(
    target: ModelFile, request: Request, answer: Answer, names: Sequence[str], meant: Sequence[int]
) -> DeviceCheck:
    outputs = []
    for at, (name, output) in enumerate(zip(target.outputs, request.outputs)):
        excess, tolerance = max(answer.errors[each][at] for each in meant), output.tolerance
        measure, limit, power = "relative error", relative_limit(tolerance), 1
        if tolerance.uses_cosine:
            measure, limit, power = "1 - cosine", cosine_limit(tolerance), 2
        error, detail = (limit * excess**power, "") if excess < math.inf else (None, "NaN or infinity")
        outputs.append(OutputCheck(name, _verdict(excess), measure, error, limit, detail))
    worst = max(meant, key=lambda at: max(answer.errors[at]))
    verdict, reason = _verdict(max(answer.errors[worst])), ""
    if verdict != "equivalent":
        reason = (
            f"{outputs[np.argmax(answer.errors[worst])]}, on {names[worst]}, mostly through "
            f"{quoted(answer.worst_layers, _MAX_NAMED)}; `mconv convert` from ncnn to ncnn repairs that, "
            "--device measures it, and --fp32-only is for models that never run in fp16"
        )
    gaps = [
        f"{names[at]} in fp16, which the model does not seem to be meant for; if it is, say so with --input-range"
        for at, errors in answer.errors.items()
        if at not in meant and max(errors) > 1
    ]
    exercised = [names[at] for at, errors in sorted(answer.errors.items()) if at in meant or max(errors) <= 1]
    result = DeviceCheck(SIMULATED, verdict, reason, outputs, len(exercised), not_exercised=gaps[-1:])
    return replace(result, exercised=exercised, share_without_fp16=answer.share_without_fp16)


def _verdict(excess: float) -> Verdict:
    return "equivalent" if excess <= 1 else "undecided" if excess <= DOUBT else "different"
