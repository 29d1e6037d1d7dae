"""What a conversion costs the model: bytes, layers and run time, before and after."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from mconv.checker.inputs.generated import for_source
from mconv.checker.runtimes.process import RunFailed, Workers
from mconv.checker.specs import TIMED, Case, Plan
from mconv.converters.registry import FORMATS
from mconv.results.conversions import Cost

# Below this, a run takes little more than the call itself, so it is not worth loading the models again.
_MIN_TIMED_S = 1e-3
_TIMING_BUDGET_S = 0.2


class CostMeter:
    """`sizes` gives the cost without times, for the files as they are now."""

    def __init__(self, sizes: Callable[[], Cost]) -> None:
        self._sizes = sizes
        self._seconds: list[float] = []
        self.warnings: list[str] = []

    @property
    def cost(self) -> Cost:
        source, target = self._seconds or (None, None)
        return replace(self._sizes(), source_seconds=source, target_seconds=target)

    def time_as_loaded(self, plan: Plan, workers: Workers, case: Case) -> None:
        self._seconds = []
        if plan.cheap_samples > 1:  # for any other model, loading it again costs little beside a run
            self._time(plan, workers, case, 0)

    def time_as_used(self, plan: Plan, workers: Workers, case: Case) -> None:
        """The check turns off what makes a runtime fast, so this loads both models again with their defaults."""
        assert plan.target
        if max(self._seconds, default=_MIN_TIMED_S) >= _MIN_TIMED_S:
            source, target = (replace(model, configuration=TIMED) for model in (plan.source, plan.target))
            self._time(replace(plan, source=source, target=target), workers, case, _TIMING_BUDGET_S)

    def _time(self, plan: Plan, workers: Workers, case: Case, budget: float) -> None:
        self._seconds = []
        if plan.target is None or plan.source.format not in FORMATS:  # a chain of stages has no one runtime
            return
        sides = (workers.source, plan.source, for_source(plan, case)), (workers.target, plan.target, case)
        try:
            self._seconds = [worker.call(model, "seconds", fed, budget) for worker, model, fed in sides]
        except RunFailed as failure:
            self.warnings.append(f"the models could not be timed with the runtimes' own options: {failure}")
