"""Activation functions."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Literal

import numpy as np

from mconv.ir import dims, intervals
from mconv.ir.dims import Dim
from mconv.ir.dtypes import Array
from mconv.ir.graph import Value
from mconv.ir.intervals import Range
from mconv.ir.node import KnownRanges, Type
from mconv.ir.ops.arithmetic import Min
from mconv.ir.ops.elementwise import Elementwise, Unary, broadcast_type
from mconv.ir.ops.logic import Less
from mconv.ir.ops.unary import Erf, Exp, Tanh

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


class Relu(Unary):
    """max(x, 0)."""

    keeps_quantization_range = True

    def evaluate(self, x: Array) -> Array:
        return np.maximum(x, 0)

    def evaluate_size(self, x: Dim) -> Dim:
        return dims.maximum(x, 0)

    def result_range(self, ranges: KnownRanges) -> Range:
        return ranges[self.x].within(intervals.NOT_NEGATIVE)


class PRelu(Elementwise):
    """x above 0, and slope * x below."""

    x: Value
    slope: Value

    def infer(self, b: Builder) -> Type:
        return broadcast_type(b, self.x, self.slope)

    def expand(self, b: Builder) -> Value:
        if self.slope.const is None:  # it may be infinite where it is not used
            return b.mul(self.x, b.where(b.apply(Less, self.x, 0), self.slope, 1))
        return b.add(b.op(Relu, self.x), b.mul(b.apply(Min, self.x, 0), self.slope))


class LeakyRelu(Unary):
    """x above 0, and alpha * x below."""

    _: KW_ONLY
    alpha: float

    def expand(self, b: Builder) -> Value:
        return b.op(PRelu, self.x, b.const([self.alpha] if self.x.rank else self.alpha, "float32"))


class Elu(Unary):
    """x above 0, and alpha * (exp(x) - 1) below."""

    _: KW_ONLY
    alpha: float = 1.0


class Selu(Unary):
    """gamma * Elu(x)."""

    _: KW_ONLY
    alpha: float
    gamma: float

    def expand(self, b: Builder) -> Value:
        return b.mul(b.op(Elu, self.x, alpha=self.alpha), self.gamma)


class Celu(Unary):
    """x above 0, and alpha * (exp(x / alpha) - 1) below."""

    _: KW_ONLY
    alpha: float = 1.0

    def expand(self, b: Builder) -> Value:
        if self.alpha > 0:
            return b.mul(b.op(Elu, b.div(self.x, self.alpha)), self.alpha)
        below = b.sub(b.op(Exp, b.div(b.apply(Min, self.x, 0), self.alpha)), 1)
        return b.add(b.op(Relu, self.x), b.mul(below, self.alpha))


class Sigmoid(Unary):
    """1 / (1 + exp(-x))."""

    bounds = Range(0, 1)

    def evaluate(self, x: Array) -> Array:
        return 1 / (1 + np.exp(-x))


class HardSigmoid(Unary):
    """alpha * x + beta, clamped between 0 and 1."""

    _: KW_ONLY
    alpha: float
    beta: float

    bounds = Range(0, 1)

    def expand(self, b: Builder) -> Value:
        return b.clip(b.add(b.mul(self.x, self.alpha), self.beta), 0, 1)


class Swish(Unary):
    """x * Sigmoid(x)."""

    def expand(self, b: Builder) -> Value:
        return b.mul(self.x, b.op(Sigmoid, self.x))


class HardSwish(Unary):
    """x * HardSigmoid(x)."""

    _: KW_ONLY
    alpha: float = 1 / 6
    beta: float = 0.5

    def is_standard(self) -> bool:
        return math.isclose(self.alpha, 1 / 6, rel_tol=1e-6) and self.beta == 0.5

    def expand(self, b: Builder) -> Value:
        return b.mul(self.x, b.op(HardSigmoid, self.x, alpha=self.alpha, beta=self.beta))


class Softplus(Unary):
    """log(1 + exp(x))."""

    bounds = intervals.NOT_NEGATIVE


class Mish(Unary):
    """x * Tanh(Softplus(x))."""

    def expand(self, b: Builder) -> Value:
        return b.mul(self.x, b.op(Tanh, b.op(Softplus, self.x)))


class Gelu(Unary):
    """x times the normal distribution function of x, exact or by the tanh formula."""

    _: KW_ONLY
    approximate: Literal["none", "tanh"] = "none"

    def expand(self, b: Builder) -> Value:
        x = self.x
        if self.approximate == "tanh":
            cube = b.mul(b.mul(x, x), x)
            gate = b.op(Tanh, b.mul(b.add(x, b.mul(cube, 0.044715)), math.sqrt(2 / math.pi)))
        else:
            gate = b.op(Erf, b.div(x, math.sqrt(2)))
        return b.mul(b.mul(x, b.add(gate, 1)), 0.5)
