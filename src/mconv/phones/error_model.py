"""How large the error of one layer is in fp16, beyond the rounding of its inputs and results.

Each addition rounds the partial sum. That starts at the bias, and wanders to the result in steps of the size of the
terms. docs/internals/fp16.md derives the formulas, and compares them with the kernels of ARM and Vulkan.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from mconv.checker.specs import Array
from mconv.phones.specs import FP16_MAX, LayerSpec, Mode

# The root mean square of fp16's relative rounding error, and the error of a subnormal number.
ROUNDING, _SUBNORMAL = 2.1e-4, 2**-24 / 12**0.5
# The factors below are measured, and lie above most layers.
_FUNCTION_ROUNDINGS = 3
_WINOGRAD_GROWTH = {2: 1.0, 4: 3.5, 6: 10.5}
# Vulkan keeps Winograd's method in fp32 arithmetic, and stores its transformed tiles in fp16.
_WINOGRAD_STORAGE = 7
# Winograd's transforms make the inputs this much larger, and the error of a subnormal weight too.
_WINOGRAD_GAIN, _WINOGRAD_SUBNORMALS = {2: 4, 4: 16, 6: 32}, {2: 2, 4: 50, 6: 6000}
# Equal inputs give equal errors, so a flat area gets an offset, which later layers do not average out.
_FLAT_SHARE = 0.3
_NOISE_SIZE, _SAMPLED = 2**18, 2**16


class Error(NamedTuple):
    """Standard deviations: `relative` to each element, and for each channel of its `noise` and its `offset`."""

    relative: float = 0
    noise: Array | float = 0
    offset: Array | float = 0
    axis: int = 0


class Sums(NamedTuple):
    """What the sums of a layer are made of, on one input. The square root of `energy` is the size of their steps."""

    terms: float
    energy: Array | float = 0


def sums_of(spec: LayerSpec, inputs: Sequence[Array], result: Array) -> Sums:
    x = inputs[0]
    if spec.kind == "block":
        return Sums(spec.terms or x.shape[-1])
    if spec.kind == "sum":
        return Sums(spec.terms if spec.terms > 0 else x.size / result.size, mean_square(x))
    if spec.weights is None:
        terms = spec.terms or min(x.shape[-1], inputs[-1].size)
        return Sums(
            terms * min(map(_density, inputs[:2])), terms * mean_square(x) * mean_square(inputs[1 % len(inputs)])
        )
    axis, rows, shares, *_ = spec.weights
    squares = _mean_squares(x, axis)
    if shares is None:
        energy = rows * (squares if squares.shape == rows.shape else squares.mean())
    else:
        energy = rows * (shares @ squares if squares.shape == shares.shape else squares.mean())
    # An addition of 0 is exact, but Winograd's transform leaves no zeros.
    return Sums(max(spec.terms * (1 if spec.winograd else _density(x)), 1), energy)


def sample(x: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1]) if x.flags.c_contiguous else x[:, :: max(x.size // _SAMPLED, 1) | 1]
    return rows[:: max(rows.size // _SAMPLED, 1) | 1]


def _density(x: Array) -> float:
    some = sample(x)
    return np.count_nonzero(some) / some.size


def mean_square(x: Array) -> float:
    return float(np.square(sample(x), dtype="float64").mean())


def _mean_squares(x: Array, axis: int) -> Array:
    letters = "abcd"[: x.ndim]
    return np.einsum(f"{letters},{letters}->{letters[axis]}", x, x).astype("float64") * (x.shape[axis] / x.size)


def error_of(spec: LayerSpec, sums: Sums | None, mode: Mode) -> Error:
    is_fp16 = mode < Mode.FP32_ARITHMETIC
    if spec.kind == "function":
        return Error(ROUNDING * max(_FUNCTION_ROUNDINGS, math.sqrt(sums.terms) / 2 if sums else 0) * is_fp16)
    if sums is None:
        return Error()
    terms, energy = sums
    if spec.kind == "block":
        return Error(ROUNDING * math.sqrt(2 + terms / 3 * is_fp16))
    if spec.kind == "sum":
        if not is_fp16:
            return Error()
        if not spec.terms:  # Vulkan's Reduction has 256 sums side by side, and then adds those in pairs
            terms = terms / 256 + math.log2(min(terms, 256))
        # Terms of one sign and size are all rounded the same way, so their errors add up.
        return Error(min(ROUNDING * max(terms / 4, math.sqrt(terms / 3)), 1))
    zero: Array = np.zeros(1)
    axis, biases, stored, tiny = 0, zero, zero, zero
    if weights := spec.weights:
        axis, biases = weights.axis, weights.biases
        tiny = np.minimum(spec.terms * (_SUBNORMAL / ROUNDING) ** 2 / np.maximum(weights.rows, 1e-30), ROUNDING**-2)
        stored = np.asarray(energy) * (0 if weights.are_exact else 1 + tiny)
    offset = stored + biases * is_fp16
    if not is_fp16:
        relative, noise = 0.0, stored + energy * _WINOGRAD_STORAGE**2 * bool(spec.winograd)
    elif spec.winograd and mode is Mode.FP16:
        growth = _WINOGRAD_GROWTH[spec.winograd] ** 2 * terms / 9 + _WINOGRAD_STORAGE**2
        lost = np.minimum(tiny * _WINOGRAD_SUBNORMALS[spec.winograd] ** 2 / 9, ROUNDING**-2)
        relative, noise = 0.0, energy * (growth + lost)
    else:
        relative, noise = (terms - 1) / 3, (terms - 1) * (biases / 3 + energy / 6)
    offset = offset + _FLAT_SHARE**2 * noise
    return Error(ROUNDING * math.sqrt(relative), ROUNDING * np.sqrt(noise), ROUNDING * np.sqrt(offset), axis)


def input_gain(spec: LayerSpec, mode: Mode) -> float:
    """How much larger than its inputs a layer's inner numbers may be. In fp32, Vulkan still stores tiles of 4."""
    if not spec.winograd or mode is Mode.NO_WINOGRAD:
        return 1
    return _WINOGRAD_GAIN[spec.winograd if mode is Mode.FP16 else 2]


def relative_variance(error: Error, square: float) -> float:
    """Of a layer's result, with the rounding of that."""
    absolute = np.mean(np.square(error.noise)) + np.mean(np.square(error.offset)) + _SUBNORMAL**2
    return ROUNDING**2 + error.relative**2 + float(absolute / square if square else 0)


@cache
def _normal_numbers() -> Array:
    return np.random.default_rng(0).standard_normal(2 * _NOISE_SIZE, "float32")


def _normal_like(array: Array, first: int) -> Array:
    numbers = _normal_numbers()[first : first + array.size]
    return numbers.reshape(array.shape) if numbers.size == array.size else np.resize(numbers, array.shape)


@lru_cache(2**13)
def _draws(seed: int, channels: int, parts: int) -> tuple[Array, list[int]]:
    """A normal number for each channel, and where the noise of each part starts. A search asks many times."""
    rng = np.random.default_rng(seed)
    return rng.standard_normal(channels, "float32"), [int(rng.integers(_NOISE_SIZE)) for _ in range(parts)]


def add_error(y: Array, error: Error, activation: str, seed: int) -> None:
    """Changes `y` in place. It has passed the `activation`, which the error has come before."""
    if activation == "sigmoid":
        y[...] = np.log(y + 1e-38) - np.log(1 + 1e-7 - y)
    channels, shape = y.shape[error.axis], (-1,) + (1,) * (y.ndim - 1) * (error.axis == 0)
    noise, offset = (_for_channels(each, channels).reshape(shape) for each in (error.noise, error.offset))
    step = max(_NOISE_SIZE * len(y) // (4 * y.size), 1)  # in parts that stay in the cache
    shifts, firsts = _draws(seed, channels, -(-len(y) // step))
    offset = offset * shifts.reshape(shape)
    for start, first in zip(range(0, len(y), step), firsts):
        part, own = y[start : start + step], slice(start, start + step) if error.axis == 0 else slice(None)
        # A sum of the two kinds lies a little above the root of their squares. An infinity stays what it is.
        change = np.abs(part)
        np.minimum(change, np.float32(FP16_MAX), out=change)
        change *= np.float32(error.relative)
        change += noise[own]
        change *= _normal_like(part, first)
        change += offset[own]
        if activation == "relu":
            change *= part != 0
        part += change
    if activation == "sigmoid":
        y[...] = 1 / (1 + np.exp(-y))


def _for_channels(sizes: Array | float, channels: int) -> Array:
    sizes = np.asarray(sizes, "float32")
    if sizes.shape == (channels,):
        return sizes
    return np.full(channels, sizes.item() if sizes.size == 1 else np.sqrt(np.square(sizes).mean()), "float32")
