"""Checks a target that phones run in fp16: in fp32, in the simulation and on the user's devices, with its repairs."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mconv.checker.rounds import Outcome, run_check
from mconv.checker.runtimes.process import Worker, Workers
from mconv.checker.specs import Case, Device, Plan
from mconv.options.checking import CheckOptions, device_names, device_python
from mconv.phones.devices import DeviceRun
from mconv.phones.simulation import Repairs, Simulation, simulate
from mconv.results.checks import DeviceCheck
from mconv.results.conversions import Detail
from mconv.support.progress import Progress
from mconv.workflows.checking.repairing import DeviceRepair

_SKIPPED = Detail("a phone's fp16 arithmetic, as --fp32-only is given")


class PhoneResults(NamedTuple):
    """`failing_case` has inputs on which a device or the simulation has failed."""

    simulation: DeviceCheck | None = None
    devices: tuple[DeviceCheck, ...] = ()
    failing_case: Case | None = None


def check_on_phones(
    plan: Plan, workers: Workers, options: CheckOptions, progress: Progress, repairs: Repairs | None
) -> tuple[Outcome, PhoneResults]:
    """The outcome is that in fp32, of the target as the last of its `repairs` has left it."""
    keep_rounds = bool(options.get("save_reference"))
    if options.get("fp32_only"):
        plan = replace(plan, not_exercised=[*plan.not_exercised, _SKIPPED])
        return run_check(plan, workers, progress, keep_rounds), PhoneResults()

    def simulated(shapes: list[tuple[int, ...]]) -> Simulation:
        progress("simulating a phone's fp16")
        trials = [*plan.trials, *plan.spare_trials]
        trial = next((each for each in trials if [spec.shape for spec in each] == shapes), trials[0])
        return simulate(plan, trial, workers.target, repairs)

    # A repair comes first where it can, so that the check in fp32 runs only once.
    simulation = simulated([*plan.realistic_shapes]) if repairs and plan.trials and not plan.over_limit else None
    repair, has_retried = DeviceRepair(repairs, workers, progress) if repairs else None, False
    while True:
        outcome = run_check(plan, workers, progress, keep_rounds)
        if not outcome.check.outputs or outcome.check.verdict == "different":
            return outcome, PhoneResults()
        if not (simulation and (simulation.result.outputs or has_retried)):
            case, has_retried = outcome.timed_case or outcome.typical_case or [], True
            simulation = simulated([array.shape for array in case])
            if simulation.has_changed_target:
                continue
        runs = []
        for name in device_names(options):
            with Worker(plan.time_limit) as worker:
                device = Device(name, device_python(options, name))
                run = DeviceRun(plan, simulation.ranges, device, workers, worker, progress)
                if repair and repair.attempt(run):
                    break
                runs.append((run.described(), run.failing_case))
        else:
            cases = [case for _, case in runs] or [simulation.failing_case]
            failing = next((case for case in cases if case is not None), None)
            return outcome, PhoneResults(simulation.result, tuple(result for result, _ in runs), failing)
