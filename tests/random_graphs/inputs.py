"""The sizes and values on which a random model runs."""

from dataclasses import dataclass

import numpy as np

CASES = 5
_SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16)


@dataclass
class Input:
    """A string in `shape` is a dynamic size. Integers lie from `low` to `high`, as floats do if they are given."""

    name: str
    shape: tuple
    dtype: str = "float32"
    low: float | None = None
    high: float | None = None


def random_cases(rng, inputs, first_sizes=None):
    """Lists of arrays. The first has ordinary sizes and values, so that a model can be built around it."""
    symbols = sorted({size for each in inputs for size in each.shape if isinstance(size, str)})
    numbers, cases = np.random.default_rng(rng.getrandbits(32)), []
    for style in ["plain", *rng.sample(["plain", "ties", "zeros", "large", "small"], CASES - 1)]:
        sizes = {name: rng.choice(_SIZES) if cases else rng.randint(5, 12) for name in symbols}
        sizes |= {"N": rng.choice([1, 1, 2, 3]) if cases else 2} | ({} if cases else first_sizes or {})
        cases.append([_values(numbers, each, [sizes.get(size, size) for size in each.shape], style) for each in inputs])
    return cases


def _values(numbers, port, shape, style):
    if port.dtype != "float32":
        return np.asarray(numbers.integers(port.low, port.high + 1, shape)).astype(port.dtype)
    if port.low is not None:
        return np.asarray(numbers.uniform(port.low, port.high, shape), "float32")
    values = numbers.standard_normal(shape) * {"large": 40, "small": 0.02}.get(style, 1.5)
    if style == "ties":
        values = np.round(values * 2) / 2 + 0.0  # no -0
    if style == "zeros":
        values = np.where(numbers.random(shape) < 0.5, 0, values)
    return np.asarray(values, "float32")
