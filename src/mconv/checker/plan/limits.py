"""Keeps the check from starting on far more than any real model needs.

A real model's needs follow from its weights and its inputs, so the limits grow with those. A super-resolution net may
give gigabytes for a 4K image, but a file of a hundred bytes may not for one number.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from mconv.analysis.work import Needs, estimate
from mconv.checker.plan.trials import Sizes
from mconv.checker.specs import TIME_LIMIT_S, Budget, ModelFile, Plan
from mconv.converters import file_names
from mconv.ir import dims
from mconv.ir.dims import Shape
from mconv.ir.graph import Graph
from mconv.support import limits

_BYTES = 4  # of an element, as the runtimes compute in float32
_MAX_INPUTS = 2**27  # elements; an 8K image has three quarters of that
_OPERATIONS_PER_S = 10**10  # on a slow machine
_MAX_LIMITED_TARGET = 2**16  # bytes
_MARGIN = 8  # for a model whose whole estimate is within the limits
_MAX_LEEWAY = 10**6
_START_S = 5  # for a runtime to start
_FEW_OPERATIONS = 10**10  # which one thread does in a fraction of a second
_CHEAP_OPERATIONS, _CHEAP_ELEMENTS, _MAX_CHEAP_SAMPLES = 10**9, 2**22, 32
_COPIES_OF_PORTS = 4  # at least: two samples, from each side


class _Excess(NamedTuple):
    need: int
    limit: int
    unit: str


def with_work_limits(plan: Plan, graph: Graph, all_sizes: Sequence[Sizes]) -> Plan:
    """`all_sizes` go with the plan's trials. The first must be within the limits; others are left out if not."""
    if not all_sizes:
        return plan
    stored, leeway = file_bytes(plan.source), _leeway(plan)
    needs = [estimate(graph, sizes) for sizes in all_sizes]
    given = [estimate(graph, sizes) for sizes in _given_sizes(plan, graph, all_sizes[0])]
    for each in (needs[0], *given):
        if reason := refusal(each, stored, plan.source.path.name, leeway, is_given=bool(given)):
            return replace(plan, over_limit=reason)
    kept = [trial for trial, each in zip(plan.trials, needs) if not refusal(each, stored, "", leeway, bool(given))]
    if len(kept) < len(plan.trials):
        plan = replace(plan, trials=kept, not_exercised=[*plan.not_exercised, "sizes beyond the limits of the check"])
    usual, is_small = needs[0], all(each.operations < _FEW_OPERATIONS for each in (*needs, *given))
    source = replace(plan.source, budget=budget(plan, [*needs, *given], stored), is_small=is_small)
    # A map has values enough in a few samples, while of many class scores only a few are not 0.
    has_maps = any(sum(size != 1 for size in output.value.shape[1:]) > 1 for output in graph.outputs)
    elements = usual.inputs + (2048 if has_maps else 64) * usual.outputs
    share = max(usual.operations / _CHEAP_OPERATIONS, elements / _CHEAP_ELEMENTS)
    return replace(plan, source=source, cheap_samples=int(1 / max(share, 1 / _MAX_CHEAP_SAMPLES)))


def with_target_limits(plan: Plan, graph: Graph | None) -> Plan:
    """For a target of any origin, whose `graph` this is. A large one may need much anyway."""
    target = plan.target
    if not target or plan.over_limit:
        return plan
    if (stored := file_bytes(target)) > _MAX_LIMITED_TARGET:
        return replace(plan, target=replace(target, budget=None))
    if graph is None:
        return plan
    fed = {port.name: spec.shape for port, spec in zip(target.inputs, next(iter(plan.trials), ()))}
    needs = estimate(graph, _sizes_of((value.shape, fed.get(value.name, ())) for value in graph.inputs))
    stored, leeway = stored + file_bytes(plan.source), _leeway(plan)
    if needs.is_lower_bound:
        target = replace(target, budget=budget(plan, [needs], stored))
    return replace(plan, target=target, over_limit=refusal(needs, stored, target.path.name, leeway, bool(plan.given)))


def _leeway(plan: Plan) -> float:
    return min(max(plan.time_limit / TIME_LIMIT_S, 1), _MAX_LEEWAY)


def file_bytes(model: ModelFile) -> int:
    data = file_names.external_data(model.path) if file_names.is_self_contained(model.path) else []
    own = sum(path.stat().st_size for path in {model.path, model.weights, *data} if os.path.isfile(path))  # noqa: PTH113
    return own + sum(file_bytes(stage.model) for stage in model.stages)


def refusal(needs: Needs, stored: int, name: str, leeway: float, is_given: bool = False) -> str:
    """Why a run is not started, if so. The model's files have `stored` bytes. `leeway` multiplies the limits."""
    smaller = "use a smaller --input-shape or a part of the model, or convert with --no-check"
    memory = _BYTES * (needs.live + _COPIES_OF_PORTS * (needs.inputs + needs.outputs))
    if memory > _memory_of_machine():
        return f"checking {name} needs {memory / 2**30:,.0f} GiB of memory, more than this machine has; {smaller}"
    need, limit, unit = max(_excesses(needs, stored, is_given), key=lambda each: each.need // max(each.limit // 100, 1))
    if need <= limit * leeway:
        return ""
    seconds = -(-need // limit) * TIME_LIMIT_S
    problem = f"one run of {name} needs {need:,} {unit}, and the check's limit for it is {int(limit * leeway):,}"
    larger = f"; or raise the limits with --timeout {seconds}" if need <= limit * _MAX_LEEWAY else ""
    return f"{problem}; {smaller}{larger}"


def budget(plan: Plan, all_needs: Sequence[Needs], stored: int) -> Budget:
    """The limits as they are enforced on a runtime, whose needs may depend on the data or on dropped layers."""
    inputs, leeway = max(needs.inputs for needs in all_needs), _leeway(plan)
    seconds = _START_S + limits.max_operations(inputs, stored) / _OPERATIONS_PER_S
    seconds *= max(len(plan.given), plan.samples, 2) / 2  # a job runs all samples
    if not any(needs.is_lower_bound for needs in all_needs):
        seconds *= _MARGIN
    return Budget(math.ceil(leeway * seconds), int(leeway * 2 * _BYTES * limits.max_elements(inputs, stored)))


def _excesses(needs: Needs, stored: int, is_given: bool) -> Iterator[_Excess]:
    if not is_given:
        yield _Excess(needs.inputs, _MAX_INPUTS, "elements of inputs")
    yield _Excess(needs.outputs, 2**26 + 64 * needs.inputs + stored, "elements of outputs")
    yield _Excess(needs.live + needs.constants, limits.max_elements(needs.inputs, stored), "elements in memory at once")
    yield _Excess(needs.operations, limits.max_operations(needs.inputs, stored), "operations")
    yield _Excess(needs.steps, 2 * 10**6 + 32 * needs.inputs + stored, "steps of layers")


def _memory_of_machine() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def _given_sizes(plan: Plan, graph: Graph, usual: Sizes) -> list[Sizes]:
    declared = {value.name: value.shape for value in graph.inputs}
    cases = {
        tuple((declared[plan.trials[0][at].name], array.shape) for at, array in case.items()) for case in plan.given
    }
    return [usual | _sizes_of(shapes) for shapes in sorted(cases, key=str)]


def _sizes_of(shapes: Iterable[tuple[Shape, tuple[int, ...]]]) -> Sizes:
    """From the declared and the real shape of each input, either of which may lack the batch."""
    pairs = (pair for declared, real in shapes for pair in zip(declared[::-1], real[::-1]))
    return {name: size for dim, size in pairs if (name := dims.name_of(dim))}
