"""A quotient as IEEE arithmetic rounds it, from ncnn's approximate division and its exact sums and products."""

from __future__ import annotations

from mconv.ir.builder import Builder
from mconv.ir.graph import Value

_SPLITTER = 2**12 + 1  # parts float32's 24 bits into two halves, whose products are exact


def divide_exactly(b: Builder, dividend: Value, divisor: Value) -> Value:
    """For numbers of moderate size, such as positions. Dekker's product gives the estimate's exact remainder."""
    if dividend.const and divisor.const:
        return b.div(dividend, divisor)
    dividend.sizes = divisor.sizes = None  # as formulas, the halves would cancel
    remainder, estimate = dividend, b.div(dividend, divisor)
    halves = _halves(b, divisor)
    for left in _halves(b, estimate):
        for right in halves:
            if right.splat_value() != 0:
                remainder = b.sub(remainder, b.mul(left, right))
    return b.add(estimate, b.div(remainder, divisor))


def _halves(b: Builder, x: Value) -> tuple[Value, Value]:
    scaled = b.mul(x, _SPLITTER)
    high = b.sub(scaled, b.sub(scaled, x))
    return high, b.sub(x, high)
