"""The inputs of a decoder, as a program that generates gives them: tokens, a mask that grows, and their positions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mconv.checker import formulas
from mconv.checker.inputs import generated
from mconv.checker.specs import Array, Case, Decoding, Generation, InputSpec, Plan, Round


def rounds(plan: Plan) -> Iterator[Round]:
    assert plan.decoding
    if plan.given:
        numbers = range(max(len(plan.given), 2))
        sequences = [_continued(plan, plan.given[number % len(plan.given)], number) for number in numbers]
        yield Round("the given prompts, and steps after them", sequences)
        return
    for at, generation in enumerate(plan.decoding.generations):
        numbers = range(at * plan.samples, (at + 1) * plan.samples)
        yield Round(generation.name, [_sequence(plan, generation, number, {}) for number in numbers])


def given_prompts(plan: Plan) -> list[Case]:
    return [_continued(plan, given, number)[0] for number, given in enumerate(plan.given)]


def _continued(plan: Plan, given: Mapping[int, Array], number: int) -> list[Case]:
    assert plan.decoding
    usual = plan.decoding.generations[0]
    prompt = next(
        (given[at] for at in (plan.decoding.tokens, plan.padding_mask) if at is not None and at in given), None
    )
    batch, length = (usual.batch, usual.lengths[0]) if prompt is None else prompt.shape[:2]
    lengths = (length, *usual.lengths[1:])
    return _sequence(plan, Generation("", lengths, batch=batch), number, given)


def _sequence(plan: Plan, generation: Generation, number: int, given: Mapping[int, Array]) -> list[Case]:
    """`given` replaces inputs of the first step."""
    decoding, rng = plan.decoding, np.random.default_rng((number, plan.seed))
    assert decoding
    mask = _mask(plan, generation, given)
    cases: list[Case] = []
    for step, length in enumerate(generation.lengths):
        past = sum(generation.lengths[:step])
        specs = _specs(plan, decoding, sizes := (generation.batch, length, past))
        case = generated.random_case(plan, specs, rng)
        for at, spec in enumerate(specs):
            if at in given and not step:
                case[at] = given[at]
            elif at == plan.padding_mask:
                case[at] = mask[:, : past + length].astype(spec.dtype)
            elif at in decoding.positions:
                case[at] = _positions(spec, generation, mask, past, given.get(at)).astype(spec.dtype)
            elif at == decoding.beams:  # the rows change places once
                case[at] = np.roll(np.arange(generation.batch, dtype=spec.dtype), int(step == 1))
            elif at in decoding.required_values:
                (required,) = formulas.evaluate([decoding.required_values[at]], [sizes])
                case[at] = np.full(spec.shape, required, spec.dtype)
            elif (
                step and at != decoding.tokens and spec == _specs(plan, decoding, (generation.batch, 1 + length, 0))[at]
            ):
                case[at] = cases[0][at]  # what an encoder has given stays
        cases.append(case)
    return cases


def _specs(plan: Plan, decoding: Decoding, sizes: Sequence[int]) -> list[InputSpec]:
    return [
        replace(spec, shape=formulas.evaluate(shape, [sizes])) for spec, shape in zip(plan.trials[0], decoding.shapes)
    ]


def _mask(plan: Plan, generation: Generation, given: Mapping[int, Array]) -> Array:
    """For all steps. Each row of a batch has more padding than the one before."""
    prompt = generation.lengths[0]
    mask = np.ones((generation.batch, sum(generation.lengths)), "int64")
    if plan.padding_mask is not None and plan.padding_mask in given:
        mask[:, :prompt] = given[plan.padding_mask][:, :prompt] != 0
    elif plan.padding_mask is not None and generation.padding:
        for row in range(generation.batch):
            count = min(2 + row, prompt - 1)
            mask[row, slice(count) if generation.padding == "left" else slice(prompt - count, prompt)] = 0
    return mask


def _positions(spec: InputSpec, generation: Generation, mask: Array, past: int, given: Array | None) -> Array:
    """Position ids skip the padding. A vector of positions has places in the cache, which do not."""
    length = spec.shape[-1]
    if len(spec.shape) == 1:
        return past + np.arange(length)
    counted = np.maximum(mask.cumsum(1) - 1, 0)
    room = spec.bounds[1] - int(counted.max()) if spec.bounds else generation.first_position
    first = max(min(generation.first_position, room), 0)
    if given is not None:
        first = given[..., -1:] - counted[:, generation.lengths[0] - 1, None]
    return np.broadcast_to(first + counted[:, past : past + length], spec.shape)


def without_leading_padding(plan: Plan, sequences: list[list[Case]], results: list[Case]) -> list[Case]:
    """Zeros for the results of tokens that may attend to nothing. They mean nothing, and runtimes disagree on them."""
    if plan.padding_mask is None:
        return results
    cleared = []
    for case, outputs in zip((case for sequence in sequences for case in sequence), results):
        is_real = (case[plan.padding_mask] != 0).cumsum(-1) > 0
        cleared.append([_cleared(array, spec.token_axis, is_real) for array, spec in zip(outputs, plan.outputs)])
    return cleared


def _cleared(array: Array, axis: int | None, is_real: Array) -> Array:
    if axis is None or is_real.all() or array.ndim < -axis or array.shape[axis] > is_real.shape[-1]:
        return array
    rows = is_real[:, is_real.shape[-1] - array.shape[axis] :]
    shape = [1] * array.ndim
    shape[axis] = -1
    if len(rows) > 1 and len(array) == len(rows):
        shape[0] = len(rows)
    return np.where((rows if shape[0] > 1 else rows[0]).reshape(shape), array, 0).astype(array.dtype)
