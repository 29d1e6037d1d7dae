"""Seeded test inputs. Floats are spatially structured, since networks answer plain noise with nearly a constant."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from mconv.checker.specs import Array, Case, InputSpec, Plan, Round
from mconv.support.selection import channel_axis

ValueRange: TypeAlias = tuple[float, float]
_Field: TypeAlias = Callable[[tuple[int, ...], np.random.Generator], Array]
# Signed values, raw pixels, scaled pixels, standardised ones, and pixels less their mean.
RANGES: Sequence[ValueRange] = ((-1, 1), (0, 255), (0, 1), (-4, 4), (-128, 128))
# Only for outputs and branches that none of those has reached.
FURTHER_RANGES: Sequence[ValueRange] = ((-0.01, 0.01), (-255, 0), (1, 2), (-1, 0))
# Only for branches: an output that needs such values is better tried with real ones.
LARGE_RANGES: Sequence[ValueRange] = ((0, 32767), (-32768, 0))
ALL_RANGES = (*RANGES, *FURTHER_RANGES, *LARGE_RANGES)
# For some of those, the range to try where the source saturates or overflows.
SMALLER: Mapping[ValueRange, ValueRange] = {(0, 255): (0, 16), (-128, 128): (-32, 32)}
_PIXELS, QUIET, AUDIO = (0, 255), (-1e-3, 1e-3), (-32768, 32767)
# All of each range that the user has stated. An input without one gets the first of `RANGES`.
WHOLE: ValueRange = (-math.inf, math.inf)
_MIN_STEPS_WITH_STATE = 3
_FEW_SETTINGS, MAX_SWITCH_SETTINGS = 8, 16
_SPECIAL_SHARE = 0.3
_ROOM_FOR_ENDS = 8  # elements, with which both ends of a range get a place as special values


def generated_round(
    plan: Plan, trial: Sequence[InputSpec], value_range: ValueRange, samples: int, turn: int = 0
) -> Round:
    """At least `samples` cases, over the settings of the switches. With state, each setting has several steps.

    Once a round has shown all of many settings, each further `turn` takes another quarter of them.
    """
    seeds = itertools.count(1000 * (*ALL_RANGES, WHOLE, *SMALLER.values(), QUIET, AUDIO).index(value_range))
    settings, sequences = switch_settings(trial)[:MAX_SWITCH_SETTINGS], []
    steps = max(samples // len(settings), min(samples, 2 if len(settings) <= _FEW_SETTINGS else 1))
    if plan.initial_states:
        steps = max(plan.samples, _MIN_STEPS_WITH_STATE)
    for setting in settings[turn % 4 :: 4] if turn and len(settings) > _FEW_SETTINGS else settings:
        cases = [_case(plan, trial, next(seeds), value_range, setting) for _ in range(steps)]
        sequences.append([_with_given_constraints(plan, trial, case) for case in cases])
    if not plan.initial_states:
        sequences = [[case] for sequence in sequences for case in sequence]
    return Round(range_name(trial, value_range), sequences)


def quiet_rounds(plan: Plan, trial: Sequence[InputSpec]) -> list[Round]:
    """A quiet signal and silence, at which an epsilon shows.

    A quantiser would take both for 0, and in a detector all places would tie. No image is that faint.
    """
    floats = [spec for spec in _free(trial) if "float" in spec.dtype]
    silent = [at for at, spec in enumerate(trial) if spec in floats and np.prod(_range_for(spec, QUIET)) <= 0]
    if not silent or plan.tolerance.compute_precision == "int8" or any(spec.is_detection for spec in plan.outputs):
        return []
    quiet = generated_round(plan, trial, QUIET, 1).sequences
    silence = [
        [[np.zeros_like(array) if at in silent else array for at, array in enumerate(case)] for case in steps]
        for steps in quiet
    ]
    if all(len(trial[at].shape) == 4 and channel_axis(trial[at].shape) for at in silent):
        return [Round("silence", silence)]
    ordinary = generated_round(plan, trial, RANGES[0], 1).sequences  # beside it, each slice shows its usual scale
    return [Round("a quiet signal", ordinary + quiet), Round("silence", silence)]


def is_narrow(specs: Sequence[InputSpec], value_range: ValueRange) -> bool:
    """Whether the range is only a part of what the quantisers of the inputs take, and so shows nothing new."""
    return value_range != WHOLE and all(spec.is_range_implied for spec in _free(specs))


def distinct_ranges(specs: Sequence[InputSpec], ranges: Sequence[ValueRange]) -> list[ValueRange]:
    """`WHOLE` if the user has stated a range, and then those of `ranges` that still give other values."""
    if not any(spec.stated_range for spec in specs):
        return list(dict.fromkeys(ranges))
    first: dict[tuple[ValueRange, ...], ValueRange] = {}
    for each in (WHOLE, *ranges):
        first.setdefault(tuple(_range_for(spec, each) for spec in _free(specs) or specs), each)
    return list(first.values())


def _range_for(spec: InputSpec, value_range: ValueRange) -> ValueRange:
    """The part of a round's range that the input takes. Without an overlap, that is all that it takes."""
    if spec.stated_range is None:
        return RANGES[0] if value_range == WHOLE else value_range
    low, high = max(spec.stated_range[0], value_range[0]), min(spec.stated_range[1], value_range[1])
    return (low, high) if low < high else spec.stated_range


def range_name(specs: Sequence[InputSpec], value_range: ValueRange) -> str:
    ranges = dict.fromkeys(_range_for(spec, value_range) for spec in _free(specs))
    spans = " and ".join(f"from {low:g} to {high:g}" for low, high in ranges)
    return f"values {spans}" if spans else "random values"


def described_roles(specs: Sequence[InputSpec]) -> list[str]:
    """What the generated values of masks, indices and switches are."""
    described = []
    for spec in specs:
        if spec.is_switch:
            described.append(f'"{spec.name}" at {", ".join(f"{value:g}" for value in spec.special_values)}')
        elif spec.is_mask:
            described.append(f'both sides of the mask "{spec.name}"')
        elif spec.bounds:
            described.append(f'"{spec.name}" from {spec.bounds[0]} to {spec.bounds[1]}')
    return described


def given_cases(plan: Plan, value_range: ValueRange = RANGES[0]) -> list[Case]:
    """The user's samples, with generated values for the inputs that they lack."""
    settings = itertools.cycle(switch_settings(plan.trials[0]))
    cases = []
    for number, given in enumerate(plan.given):
        generated = _case(plan, plan.trials[0], number, value_range, next(settings))
        cases.append([given.get(at, array) for at, array in enumerate(generated)])
    return cases


def given_round(plan: Plan, value_range: ValueRange) -> Round:
    """One sample cannot show that an output follows the input, or that state is kept, so varied copies join it."""
    cases, rng = given_cases(plan, value_range), np.random.default_rng(plan.seed)
    while len(cases) < (_MIN_STEPS_WITH_STATE if plan.initial_states else 2):
        cases.append([_varied(array, spec, rng) for array, spec in zip(cases[0], plan.trials[0])])
    return Round("the given samples", [cases] if plan.initial_states else [[case] for case in cases])


def depends_on_range(specs: Sequence[InputSpec]) -> bool:
    return bool(_free(specs))


def _free(specs: Sequence[InputSpec]) -> list[InputSpec]:
    """Those that take their values from a round's range."""
    free = [spec for spec in specs if not (spec.is_mask or spec.bounds) and (spec.has_other_uses or not spec.is_switch)]
    return [spec for spec in free if spec.dtype != "bool" and (spec.stated_range or "int8" not in spec.dtype)]


def switch_settings(specs: Sequence[InputSpec]) -> list[dict[int, float]]:
    """Combinations of the switches' values. The first ones already hold each value of each switch."""
    switches: dict[int, list[float | None]] = {
        at: [*spec.special_values, None] if spec.has_other_uses else [*spec.special_values]
        for at, spec in enumerate(specs)
        if spec.is_switch
    }
    longest = max(map(len, switches.values()), default=0)
    each_value = [tuple(values[n % len(values)] for values in switches.values()) for n in range(longest)]
    combinations = itertools.islice(itertools.product(*switches.values()), 2 * MAX_SWITCH_SETTINGS)
    settings = dict.fromkeys([*each_value, *combinations])
    return [{at: value for at, value in zip(switches, values) if value is not None} for values in settings]


def random_case(plan: Plan, specs: Sequence[InputSpec], rng: np.random.Generator) -> Case:
    return _case(plan, specs, int(rng.integers(2**31)), RANGES[0], {})


def sequences_for_source(plan: Plan, sequences: list[list[Case]]) -> list[list[Case]]:
    return [[for_source(plan, case) for case in sequence] for sequence in sequences]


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


def _case(
    plan: Plan, specs: Sequence[InputSpec], number: int, value_range: ValueRange, setting: Mapping[int, float]
) -> Case:
    rng = np.random.default_rng((number, plan.seed))
    # A model takes patches for the background. Then its labels show nothing of a fault, and noisy scores little.
    has_objects = number % 8 if plan.gives_labels else number % 2 and plan.cheap_samples > 2 and plan.tolerance.is_noisy
    field = _objects if has_objects else pattern
    arrays = [
        np.full(spec.shape, setting[at]) if at in setting else _values(spec, rng, value_range, number, field)
        for at, spec in enumerate(specs)
    ]
    generated = [np.asarray(array).astype(spec.dtype) for array, spec in zip(arrays, specs)]
    # A stated range is about the target's input already.
    return [own if spec.stated_range else raw for spec, own, raw in zip(specs, generated, for_target(plan, generated))]


def _with_given_constraints(plan: Plan, specs: Sequence[InputSpec], case: Case) -> Case:
    """Integers of the user's may obey rules that the graph does not show, so they are kept where they fit."""
    if not plan.given:
        return case
    for at, array in plan.given[0].items():
        spec = specs[at]
        if spec.bounds and not spec.table_rows and not spec.is_switch and array.shape == spec.shape:
            case[at] = array
    return case


def _varied(array: Array, spec: InputSpec, rng: np.random.Generator) -> Array:
    """Plainly another sample, within the range of the first."""
    if spec.table_rows and spec.bounds:
        low, high = spec.bounds
        return np.asarray(low + (array - low + rng.integers(1, 100, array.shape)) % (high - low + 1)).astype(
            array.dtype
        )
    if not spec.is_continuous or not array.size:
        return array
    gain = 0.5 + 0.5 * pattern(array.shape, rng)
    return np.asarray(np.clip(array * gain, *spec.stated_range or WHOLE)).astype(array.dtype)


def _values(spec: InputSpec, rng: np.random.Generator, value_range: ValueRange, number: int, field: _Field) -> Array:
    if spec.is_mask or spec.dtype == "bool":
        mask = _mask(spec.shape, rng, is_padding=number % 2 == 1)
        return np.clip(mask.astype("float32"), *spec.stated_range) if spec.stated_range else mask
    if spec.stated_range and value_range == WHOLE and math.prod(spec.shape) < _ROOM_FOR_ENDS:
        ends = np.resize(np.roll(spec.bounds or spec.stated_range, number), spec.shape)
        return np.asarray(ends)
    if spec.bounds:
        numbers = rng.integers(*spec.bounds, spec.shape, endpoint=True)
        return _with_special_values(numbers, [*spec.bounds, *spec.special_values], rng)
    low, high = _range_for(spec, value_range)
    if spec.stated_range:
        values = low + (high - low) * field(spec.shape, rng).astype("float64")
        values = np.clip(values if "float" in spec.dtype else np.round(values), low, high)
        return _with_special_values(values, [low, high, *spec.special_values], rng)
    if "float" not in spec.dtype:
        limits = np.iinfo(spec.dtype)
        low, high = (limits.min, limits.max) if limits.bits == 8 else (max(low, limits.min), min(high, limits.max))
        values = np.round(low + (high - low) * field(spec.shape, rng))
    else:
        values = low + (high - low) * field(spec.shape, rng)
        values = np.round(values) if value_range == _PIXELS else values
    return _with_special_values(values, spec.special_values, rng)


def _with_special_values(values: Array, special: Sequence[float], rng: np.random.Generator) -> Array:
    """Each special value goes to a few places, but never the first: attention needs one token to look at."""
    if not special or values.size < 2:
        return values
    flat = np.array(values, "float64").ravel()
    count = min(math.ceil(_SPECIAL_SHARE * (flat.size - 1)), 4 * len(special))
    flat[1 + rng.choice(flat.size - 1, count, replace=False)] = np.resize(rng.permutation(special), count)
    return flat.reshape(values.shape)


def _mask(shape: tuple[int, ...], rng: np.random.Generator, is_padding: bool) -> Array:
    """Holds both values wherever there is room. A sequence may end at its first 0, so some masks only pad."""
    mask = np.asarray(rng.random(shape) < 0.7)
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    if long_axes and mask.size:
        rows = np.moveaxis(mask, long_axes[-1], -1)
        if is_padding:
            steps = rows.shape[-1]
            rows[...] = np.arange(steps) < rng.integers(3 * steps // 4, steps, (*rows.shape[:-1], 1))
        rows[..., 0] = True  # attention needs one token to look at
        if rows.all():
            rows[..., -1] = False
    return mask


def pattern(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Between 0 and 1: patches of several sizes, with sharp edges, under fine noise."""
    field = rng.random(shape, "float32")
    long_axes = [axis for axis, size in enumerate(shape) if size >= 16]
    if not long_axes or not field.size:
        return np.asarray(field)
    field *= 0.25
    for cells, strength in ((3, 1.0), (7, 0.6), (16, 0.4)):
        patches = rng.random([cells if axis in long_axes else size for axis, size in enumerate(shape)], "float32")
        for axis in long_axes:
            patches = patches.take(np.arange(shape[axis]) * cells // shape[axis], axis)
        field += strength * patches
    return (field - field.min()) / np.ptp(field)


def _objects(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Between 0 and 1: shaded ellipses on a plain ground. What is no image gets the `pattern`."""
    sides = [axis for axis, size in enumerate(shape) if size >= 16]
    if len(sides) != 2 or 0 in shape:
        return pattern(shape, rng)
    y, x = (np.linspace(0, 1, shape[at], dtype="float32").reshape(-1, *[1] * (len(shape) - at - 1)) for at in sides)
    field, colours = np.full(shape, rng.random(), "float32"), np.where(np.array(shape) >= 16, 1, shape)
    for radius in np.geomspace(0.35, 0.05, 24).tolist():
        top, left, width, light, grey, turn = rng.random(6).tolist()
        cos, sin = math.cos(turn * math.pi) / radius, math.sin(turn * math.pi) / radius
        along, across = (x - left) * cos + (y - top) * sin, ((y - top) * cos - (x - left) * sin) / (0.2 + 0.8 * width)
        shaded = (0.6 * grey + 0.4 * rng.random(colours, "float32")) * (1 - 0.15 * (across + 2 * light - 1) ** 2)
        np.copyto(field, shaded, where=along**2 + across**2 < 1)
    field += 0.03 * rng.random(shape, "float32")
    return (field - field.min()) / np.ptp(field)
