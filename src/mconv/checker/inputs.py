"""Seeded test inputs. Floats are spatially structured, since networks answer plain noise with nearly a constant."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from mconv.checker.plan import Array, Case, InputSpec, Plan

# Tried in turn until the source responds. The first is signed; the others suit raw and scaled pixels.
RANGES = ((-1.0, 1.0), (0.0, 255.0), (0.0, 1.0), (-4.0, 4.0))
_STEPS_WITH_STATE = 3


def attempts(plan: Plan) -> Iterator[list[list[Case]]]:
    """Sequences of inputs for the target, in one range of values after another."""
    first = plan.trials[0]
    is_free = any("float" in spec.dtype and not (plan.given and at in plan.given[0]) for at, spec in enumerate(first))
    for value_range in RANGES if is_free else RANGES[:1]:

        def made(specs: Sequence[InputSpec], number: int, value_range: tuple[float, float] = value_range) -> Case:
            return for_target(plan, make_case(specs, (plan.seed, number), value_range))

        if plan.given:
            cases = [
                [given.get(at, array) for at, array in enumerate(made(first, number))]
                for number, given in enumerate(plan.given)
            ]
            yield [cases] if plan.initial_states else [[case] for case in cases]
        elif plan.initial_states:
            yield [[made(trial, step) for step in range(max(plan.samples, _STEPS_WITH_STATE))] for trial in plan.trials]
        else:  # several at the first sizes, which show whether the outputs follow the inputs, and one at the others
            yield [[made(trial, number)] for number, trial in enumerate([first] * plan.samples + [*plan.trials[1:]])]


def initial_states(plan: Plan) -> Case:
    return [np.zeros(spec.shape, spec.dtype) for spec in plan.initial_states]


def for_source(plan: Plan, case: Case) -> Case:
    """Does to the target's inputs what the target is meant to do itself."""
    prepared = list(case)
    for at, steps in plan.preprocessing.items():
        ordered = np.flip(case[at], steps.axis) if steps.reverse else case[at]
        mean, scale = (_along(numbers, steps.axis, ordered) for numbers in (steps.mean, steps.scale))
        prepared[at] = (ordered - mean) / scale
    return prepared


def for_target(plan: Plan, case: Case) -> Case:
    """The inverse of `for_source`."""
    raw = list(case)
    for at, steps in plan.preprocessing.items():
        mean, scale = (_along(numbers, steps.axis, case[at]) for numbers in (steps.mean, steps.scale))
        raw[at] = np.flip(case[at] * scale + mean, steps.axis) if steps.reverse else case[at] * scale + mean
    return raw


def _along(numbers: Sequence[float], axis: int, like: Array) -> Array:
    return np.array(numbers, like.dtype).reshape(-1, *[1] * (like.ndim - axis - 1))


def make_case(specs: Sequence[InputSpec], seed: tuple[int, int], value_range: tuple[float, float]) -> Case:
    rng = np.random.default_rng(seed[::-1])
    return [np.asarray(_values(spec, rng, value_range)).astype(spec.dtype) for spec in specs]


def nudged(case: Case, amount: float, seed: int) -> Case:
    """Nearly the same inputs, as another runtime's rounding might have left them."""
    rng = np.random.default_rng(seed)
    return [
        (array * (1 + amount * rng.standard_normal(array.shape))).astype(array.dtype)
        if array.dtype.kind == "f"
        else array
        for array in case
    ]


def _values(spec: InputSpec, rng: np.random.Generator, value_range: tuple[float, float]) -> Array:
    if spec.table_rows:
        return rng.integers(0, spec.table_rows, spec.shape)
    if spec.dtype == "bool" or ("mask" in spec.name.lower() and "float" not in spec.dtype):
        mask = np.asarray(rng.random(spec.shape) < 0.7)
        if mask.ndim and mask.shape[-1] > 1:
            mask[..., 0] = True  # attention needs one token to look at
        return mask
    if spec.dtype in ("int32", "int64") and "beam" in spec.name:
        return np.zeros(spec.shape)
    low, high = {"uint8": (0, 255), "int8": (-100, 100)}.get(
        spec.dtype, value_range if "float" in spec.dtype else (1, 9)
    )
    return low + (high - low) * _pattern(spec.shape, rng)


def _pattern(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Between 0 and 1: patches of several sizes, with sharp edges, under fine noise."""
    field = rng.random(shape, "float32")
    long_axes = [axis for axis, size in enumerate(shape) if size >= 16]
    if not long_axes or not field.size:
        return field
    field *= 0.25
    for cells, strength in ((3, 1.0), (7, 0.6), (16, 0.4)):
        patches = rng.random([cells if axis in long_axes else size for axis, size in enumerate(shape)], "float32")
        for axis in long_axes:
            patches = patches.take(np.arange(shape[axis]) * cells // shape[axis], axis)
        field += strength * patches
    return (field - field.min()) / np.ptp(field)
