"""Builds a loop in the simplest form that computes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import TypeAlias

from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.graph import Graph, Output, Value
from mconv.ir.ops.control import common_shape, make_body, unroll
from mconv.passes.loops.counters import as_formula, find_counters, step_limits
from mconv.passes.loops.series import without_loop

# Takes the step's number, the carried and the shared values. Gives the condition, the next carried values and
# those to collect.
Step: TypeAlias = Callable[[list[Value]], Sequence[Value]]

_NO_LIMIT = 2**31 - 1  # exporters write the largest number of a type for it


def loop(
    b: Builder,
    trips: Dim | None,
    condition: Value | None,
    carried: Sequence[Value],
    shared: Sequence[Value],
    step: Step,
) -> list[Value]:
    """The last carried values of a loop, and the collected ones. `step` may be called many times."""
    if trips is not None and dims.at_most(_NO_LIMIT, trips):
        trips = None
    draft = _Draft(b, carried, shared, step)
    trips, condition = draft.count_steps(trips, condition)
    node = draft.node(trips, condition)
    if not b.keeps_loops and draft.has_varying_sizes():  # they may be fixed in each single step
        with suppress(Unsupported), b.attempt():
            collected = len(node.body.outputs) - 1 - node.carried
            return unroll(b, trips, condition, carried, lambda at, values: step([at, *values, *shared]), collected)
    return draft.in_source_order(without_loop(b, node) or b.insert(node), trips)


def trip_count(b: Builder, count: Value) -> Dim | None:
    """The limit on a loop's steps. A negative count means that there is none."""
    (trips,) = b.as_sizes(count)
    return None if dims.at_most(trips, -1) else trips + dims.is_less(trips, 0) * 2**31


class _Draft:
    """A body that carries only what it must. Exporters also carry weights, bounds and counters of their own."""

    def __init__(self, b: Builder, initial: Sequence[Value], shared: Sequence[Value], step: Step) -> None:
        self.b, self.initial, self.shared, self.step = b, initial, shared, step
        # By the place of a carried value: how much it grows in each step, which is 0 for one that never changes.
        self.strides: dict[int, int] = {}
        self.is_counted = False
        self.body = self._settled_body()
        while found := self._predictable_values():
            self.strides |= found
            self.body = self._settled_body()

    @property
    def changing(self) -> list[int]:
        return [place for place in range(len(self.initial)) if place not in self.strides]

    def _arguments(self) -> list[Value]:
        return [*(self.initial[place] for place in (*self.changing, *self.strides)), *self.shared]

    def _build(self, inputs: list[Value]) -> list[Value]:
        number, *arguments = inputs
        values = dict(zip((*self.changing, *self.strides), arguments))
        for place, stride in self.strides.items():
            values[place] = self._advanced(values[place], stride, number)
        count = len(self.initial)
        condition, *results = self.step([number, *(values[place] for place in range(count)), *arguments[count:]])
        return [condition, *(results[place] for place in self.changing), *results[count:]]

    def _advanced(self, start: Value, stride: int, steps: Value) -> Value:
        if not stride:
            return start
        distance = self.b.reshape(self.b.mul(self.b.cast(steps, start.dtype), stride), start.shape)
        return distance if start.splat_value() == 0 else self.b.add(distance, start)

    def _settled_body(self) -> Graph:
        """Builds the body again and again, until the shapes of the carried values stay."""
        b, arguments, count = self.b, self._arguments(), len(self.changing)
        shapes = [value.shape for value in arguments[:count]]
        known = len(b.graph.equalities), len(b.graph.broadcasts)
        while True:
            carried = [Value(shape, value.dtype) for shape, value in zip(shapes, arguments)]
            self.body = make_body(b, [Value((), "int64"), *carried, *arguments[count:]], self._build)
            wider = [common_shape(b, shape, output.value.shape) for shape, output in zip(shapes, self.body.outputs[1:])]
            is_provisional = bool(self._predictable_values())
            if wider != shapes or is_provisional:
                del b.graph.equalities[known[0] :], b.graph.broadcasts[known[1] :]
            if wider == shapes or is_provisional:
                return self.body
            shapes = wider

    def _predictable_values(self) -> dict[int, int]:
        pairs = zip(self.changing, self.body.inputs[1:], self.body.outputs[1:])
        unchanged = {place: 0 for place, before, after in pairs if after.value is before}
        counters = find_counters(self.body, len(self.changing))
        return unchanged | {self.changing[at]: stride for at, stride in counters.items()}

    def count_steps(self, trips: Dim | None, condition: Value | None) -> tuple[Dim | None, Value | None]:
        """The limit and the first condition, once the limit says all that it can of the body's condition."""
        first = as_formula(condition) if condition else 1
        limits, is_all = step_limits(self.body, 1 if first is None else first)
        if first is not None:
            condition = None if limits or first == 1 else condition
        if is_all:
            self.body.outputs[0].value = self.b.const(True)
        limits = [*limits] if trips is None else [trips, *limits]
        return reduce(dims.minimum, limits) if limits else None, condition

    def has_varying_sizes(self) -> bool:
        is_growing = any(value.shape != inner.shape for value, inner in zip(self._arguments(), self.body.inputs[1:]))
        return is_growing or any(node.defines for node in self.body.nodes)

    def node(self, trips: Dim | None, condition: Value | None) -> ops.Loop:
        """If the number of steps is open, the last carried value counts them."""
        b, body, arguments, count = self.b, self.body, self._arguments(), len(self.changing)
        self.is_counted = trips is not None and condition is None and bool(body.outputs[0].value.splat_value())
        if not self.is_counted and any(self.strides.values()):
            inner = Builder(body)
            inner.origins = b.origins
            body.inputs.insert(1 + count, Value((), "int64"))
            body.outputs.insert(1 + count, Output("", inner.add(body.inputs[0], 1)))
            arguments.insert(count, b.const(0, "int64"))
            count += 1
        return ops.Loop(condition, arguments, trips=trips, body=body, carried=count)

    def in_source_order(self, results: list[Value], trips: Dim | None) -> list[Value]:
        last, rest = dict(zip(self.changing, results)), results[len(self.changing) :]
        steps = self.b.value(trips or 0, "int64")
        if not self.is_counted and any(self.strides.values()):
            steps, *rest = rest
        last |= {place: self._advanced(self.initial[place], stride, steps) for place, stride in self.strides.items()}
        return [*(last[place] for place in range(len(self.initial))), *rest]
