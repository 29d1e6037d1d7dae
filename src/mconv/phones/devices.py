"""Checks an ncnn target as a phone runs it: with ncnn's default options, which store and compute in fp16."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mconv.checker.compare.measures import relative_limit
from mconv.checker.inputs import generated
from mconv.checker.locate.first_difference import Traces
from mconv.checker.locate.sketches import Sketch
from mconv.checker.rounds import run_check
from mconv.checker.runtimes.process import RunFailed, Worker, Workers
from mconv.checker.specs import Case, Device, OutputSpec, Plan, Tolerance
from mconv.results.checks import Check, DeviceCheck

# A device may be emulated and slow, so it gets the least and the greatest range, at the usual sizes.
_TRIALS = 2
_SAMPLES_FOR_SCALE = 4
_HALF = Tolerance("fp16")
_LARGE_INPUTS = 200_000  # elements


class DeviceRun:
    """The check on one device, in its own worker.

    `in_fp32` is the plan that the target has passed, and the model may be meant for any of the `ranges`.
    """

    def __init__(
        self,
        in_fp32: Plan,
        ranges: Sequence[generated.ValueRange],
        device: Device,
        workers: Workers,
        worker: Worker,
        progress: Callable[[str], None],
    ) -> None:
        self.device, self.worker = device, worker
        self._in_fp32, self._workers, self._progress = in_fp32, workers, progress
        self.plan = _plan_for(in_fp32, ranges or generated.RANGES[:1], device, workers)
        outcome = run_check(self.plan, workers.with_target(worker), lambda step: progress(f"{step} on {device.name}"))
        check = outcome.check
        self.result = DeviceCheck(device.name, check.verdict, check.reason, check.outputs, check.samples)
        self.failing_case = outcome.example.case if check.verdict == "different" and outcome.example else None

    def described(self) -> DeviceCheck:
        """The result, with the layers that fall back to the CPU and the first one that goes wrong."""
        result, case = self.result, self.failing_case
        assert self.plan.target
        try:
            if result.outputs and self.device.name == "vulkan":
                result = replace(
                    result, cpu_layers=self.worker.call(self.plan.target, "mconv.phones.jobs:layers_without_vulkan")
                )
            if case is not None:
                self._progress(f"looking at the inner tensors on {self.device.name}")
                exact, rounded = _trace(self._in_fp32, self._workers.target, case), _trace(self.plan, self.worker, case)
                result = replace(result, first_difference=Traces(exact, rounded, "fp16").first_difference())
        except RunFailed as failure:
            result.not_exercised.append(f"the inner tensors, as {failure}")
        return result


def with_devices(check: Check, simulation: DeviceCheck | None, devices: Sequence[DeviceCheck]) -> Check:
    """The check with the worst of its own verdict and the devices'. A real device overrules the simulation."""
    check = replace(check, simulation=simulation, devices=list(devices))
    for verdict in ("different", "undecided"):
        if check.verdict == verdict:
            break
        if found := [device for device in check.deciding_devices if device.verdict == verdict]:
            reason = "; ".join(f"on {device.device}, {device.reason}" for device in found)
            return replace(check, verdict=found[0].verdict, reason=reason, first_difference=found[0].first_difference)
    return check


def _plan_for(plan: Plan, meant: Sequence[generated.ValueRange], device: Device, workers: Workers) -> Plan:
    assert plan.target
    ranges = generated.distinct_ranges(plan.trials[0], (meant[0], meant[-1]))[:2]
    if _has_large_inputs(plan) and not (plan.given or plan.stored or plan.tolerance.uses_cosine):
        ranges = ranges[::-1]  # fp16 errs more on pixels, so a repair for them seldom needs a second, slow attempt
    return replace(
        plan,
        target=replace(plan.target, device=device),
        trials=plan.trials[:_TRIALS],
        decoding=plan.decoding and replace(plan.decoding, generations=plan.decoding.generations[:_TRIALS]),
        samples=1 if plan.decoding or _has_large_inputs(plan) else plan.samples,
        is_informative=not plan.decoding and _has_large_inputs(plan),
        outputs=_with_scales(plan, ranges, workers.target),
        ranges=ranges,
        stored=plan.stored[: len(ranges)],
        relative_error=plan.relative_error if (plan.relative_error or 0) > relative_limit(_HALF) else None,
        branches=(),
        not_exercised=(),
        warnings=(),
    ).with_added_precision(itertools.repeat("fp16"))


def _has_large_inputs(plan: Plan) -> bool:
    """An emulator takes half a minute for such a sample, and one has values enough to show fp16's errors."""
    return sum(math.prod(spec.shape) for spec in plan.trials[0]) >= _LARGE_INPUTS


def _with_scales(plan: Plan, ranges: Sequence[generated.ValueRange], worker: Worker) -> Sequence[OutputSpec]:
    """A scalar is judged by how far it moves, as fp16 leaves few digits of one that is near 0."""
    assert plan.target
    if plan.is_decoder:
        return plan.outputs
    if plan.given or plan.stored:
        rounds = plan.stored or [generated.given_round(plan, ranges[0])]
    else:
        rounds = [generated.generated_round(plan, plan.trials[0], each, _SAMPLES_FOR_SCALE) for each in ranges]
    sequences = [sequence for each in rounds for sequence in each.sequences]
    try:
        results = worker.call(plan.target, "run", sequences)
    except RunFailed:
        return plan.outputs
    specs = []
    for spec, column in zip(plan.outputs, zip(*results)):
        is_lone = all(result.size == 1 and np.isfinite(result).all() for result in column)
        specs.append(replace(spec, scale=float(np.ptp(column))) if is_lone else spec)
    return specs


def _trace(plan: Plan, worker: Worker, case: Case) -> list[Sketch]:
    assert plan.target
    return worker.call(plan.target, "trace", case)
