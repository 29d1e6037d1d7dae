"""Finds the input and the axis that `--mean`, `--scale` and `--reverse-channels` are meant for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mconv.check_plan.options import CheckOptions, Numbers
from mconv.errors import UsageError
from mconv.ir.graph import Value
from mconv.support.selection import Preprocessing, channel_axis, require_name


def preprocessing_of(options: CheckOptions, inputs: Sequence[Value]) -> dict[int, Preprocessing]:
    """By the position of the input. Numbers without a name are for the only input, or else the only picture."""
    means, scales = _parse_numbers(options.get("mean"), "mean"), _parse_numbers(options.get("scale"), "scale")
    reverse = options.get("reverse_channels", False)
    if reverse and not means and not scales:
        means = {"": (0.0,)}
    if "" in means or "" in scales:
        default = _only_picture(inputs)
        means = {name or default: numbers for name, numbers in means.items()}
        scales = {name or default: numbers for name, numbers in scales.items()}
    names = [value.name for value in inputs]
    steps = {}
    for name in means | scales:
        require_name(name, names, "input")
        position = names.index(name)
        steps[position] = _for_input(inputs[position], means.get(name, (0.0,)), scales.get(name, (1.0,)), reverse)
    return steps


def _only_picture(inputs: Sequence[Value]) -> str:
    pictures = [value for value in inputs if len(inputs) == 1 or channel_axis(value.shape) is not None]
    if len(pictures) != 1:
        names = ", ".join(value.name for value in inputs)
        raise UsageError("it is not clear which input to preprocess", f"write --mean NAME=NUMBERS for any of {names}")
    return pictures[0].name


def _for_input(value: Value, mean: tuple[float, ...], scale: tuple[float, ...], reverse: bool) -> Preprocessing:
    if value.dtype != "float32" or not value.rank:
        raise UsageError(
            f'"{value.name}" is {value!r}, and only float32 tensors can be preprocessed',
            "leave out --mean, --scale and --reverse-channels",
        )
    axis = channel_axis(value.shape)
    if axis is None:
        axis = min(1, value.rank - 1)
    channels = value.shape[axis]
    if len(mean) not in (1, channels) or len(scale) not in (1, channels) or (reverse and channels != 3):
        hint = "give one number or one per channel; only 3 channels can be reversed"
        raise UsageError(f'the preprocessing does not fit the {channels} channels of "{value.name}"', hint)
    if 0 in scale:
        raise UsageError("--scale cannot be 0", "the input is divided by it")
    return Preprocessing(axis, mean, scale, reverse)


def _parse_numbers(given: Numbers, flag: str) -> dict[str, tuple[float, ...]]:
    try:
        numbers = {name: tuple(map(float, sequence)) for name, sequence in _by_name(given).items()}
        if all(math.isfinite(number) for sequence in numbers.values() for number in sequence):
            return numbers
    except ValueError:
        pass
    raise UsageError(f"--{flag} takes numbers", f"write them as in --{flag} 123.7,116.3,103.5")


def _by_name(given: Numbers) -> dict[str, Sequence[Any]]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {name: [item] if isinstance(item, int | float) else item for name, item in given.items()}
    items: list[Any] = [given] if isinstance(given, str | int | float) else list(given)
    if not all(isinstance(item, str) for item in items):
        return {"": items}
    named: dict[str, Sequence[Any]] = {}
    for item in items:
        name, _, numbers = item.rpartition("=")
        named[name] = numbers.strip("[]() ").split(",")
    return named
