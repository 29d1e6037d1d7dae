"""Ops that treat each element alone, with numpy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from mconv.errors import Unsupported
from mconv.ir import dims
from mconv.ir.dtypes import Array, is_float
from mconv.ir.graph import Node, Value
from mconv.ir.ops.registry import OPS, Op, Type, defines, expands, like_input

if TYPE_CHECKING:
    from mconv.ir.builder import Builder


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


UNARY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Neg": np.negative, "Sign": np.sign, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint,
    "Trunc": np.trunc, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal, "Exp": np.exp, "Log": np.log,
    "Expm1": np.expm1, "Log1p": np.log1p,
    "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan,
    "Sinh": np.sinh, "Cosh": np.cosh, "Tanh": np.tanh, "Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh,
    "Erf": np.vectorize(math.erf, otypes=[float]), "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Not": np.logical_not, "BitwiseNot": np.invert,
}  # fmt: skip
# Mod takes the sign of the divisor and FMod that of the dividend. Div truncates integers.
BINARY: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "FloorDiv": np.floor_divide,
    "Mod": np.mod, "FMod": np.fmod, "Pow": lambda a, b: np.power(a.astype(float), b), "Max": np.maximum,
    "Min": np.minimum, "Atan2": np.arctan2, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor,
}  # fmt: skip
COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}  # fmt: skip


@defines("PRelu")
def infer_binary(b: Builder, node: Node) -> Type:
    left, right = node.inputs
    if left.dtype != right.dtype:
        raise Unsupported(f"its inputs differ in type: {left.dtype} and {right.dtype}")
    return b.broadcast_shape(left.shape, right.shape), "bool" if node.op in COMPARISONS else left.dtype


def _ignoring_node(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *operands: function(*operands)


OPS.update({name: Op(like_input, _ignoring_node(function), is_pointwise=True) for name, function in UNARY.items()})
OPS.update(
    {
        name: Op(infer_binary, _ignoring_node(function), is_pointwise=True)
        for name, function in (BINARY | COMPARISONS).items()
    }
)
defines("LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "Gelu", "Mish", "Swish", "Softplus")(like_input)
OPS["Clip"] = Op(like_input, lambda node, x: np.clip(x, node.low, node.high), is_pointwise=True)


@defines("IsNaN", "IsInf")
def infer_test(b: Builder, node: Node) -> Type:
    return node.x.shape, "bool"


@defines("Cast", evaluate=lambda node, x: x)
def infer_cast(b: Builder, node: Node) -> Type:
    return node.x.shape, node.to


@defines("Where", evaluate=_ignoring_node(np.where))
def infer_where(b: Builder, node: Node) -> Type:
    return b.broadcast_shape(*(value.shape for value in node.inputs)), node.inputs[1].dtype


def _divide_sizes(node: Node, a: Any, b: Any) -> Any:
    if not is_float(node.x.dtype):
        return a // b if b != 0 and _not_negative(a) and _not_negative(b) else None
    is_power_of_two = not isinstance(b, dims.Sym) and b > 0 and math.frexp(b)[0] == 0.5
    return a * (1 / Fraction(b)) if is_power_of_two else None


def _not_negative(size: Any) -> bool:
    # A formula such as H-2 is the size of some tensor, so it only goes below 0 for inputs that do not run.
    return dims.bounds(size)[0] > -math.inf if isinstance(size, dims.Sym) else size >= 0


def _cast_size(node: Node, size: Any) -> Any:
    if node.to == "bool":
        return 1 - dims.is_equal(size, 0) if dims.is_whole(size) else None
    if node.to in ("float32", "float64") or (node.to in ("int32", "int64") and dims.is_whole(size)):
        return size
    return math.floor(size) if node.to in ("int32", "int64") and _not_negative(size) else None


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b, "Sub": lambda a, b: a - b, "Mul": lambda a, b: a * b, "Neg": lambda a: -a,
    "FloorDiv": lambda a, b: a // b if b != 0 else None, "Mod": lambda a, b: a % b if b != 0 else None,
    "FMod": lambda a, b: a % b if b != 0 and _not_negative(a) and _not_negative(b) else None,
    "Floor": math.floor, "Ceil": lambda a: -math.floor(-a), "Abs": lambda a: dims.maximum(a, -a),
    "Max": dims.maximum, "Min": dims.minimum, "Equal": dims.is_equal, "Less": dims.is_less,
    "Greater": lambda a, b: dims.is_less(b, a), "LessOrEqual": lambda a, b: dims.is_less(a, b + 1),
    "GreaterOrEqual": lambda a, b: dims.is_less(b, a + 1), "Not": lambda a: 1 - a, "And": dims.minimum,
    "Or": dims.maximum, "Where": lambda condition, a, b: condition * a + (1 - condition) * b,
}  # fmt: skip
for _name, _function in _ON_SIZES.items():
    OPS[_name].on_sizes = _ignoring_node(_function)
OPS["Div"].on_sizes = _divide_sizes
OPS["Cast"].on_sizes = _cast_size


@expands("Swish")
def expand_swish(b: Builder, node: Node) -> Value:
    return b.mul(node.x, b.op("Sigmoid", node.x))


def is_standard_hard_swish(node: Node) -> bool:
    return math.isclose(node.alpha, 1 / 6, rel_tol=1e-6) and node.beta == 0.5


@expands("HardSwish")
def expand_hard_swish(b: Builder, node: Node) -> Value:
    return b.mul(node.x, b.op("HardSigmoid", node.x, **node.attrs))


@expands("Mish")
def expand_mish(b: Builder, node: Node) -> Value:
    return b.mul(node.x, b.op("Tanh", b.op("Softplus", node.x)))


@expands("Gelu")
def expand_gelu(b: Builder, node: Node) -> Value:
    x = node.x
    if node.approximate == "tanh":
        gate = b.op("Tanh", b.mul(b.add(x, b.mul(b.mul(b.mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        gate = b.op("Erf", b.div(x, math.sqrt(2)))
    return b.mul(b.mul(x, b.add(gate, 1)), 0.5)


@expands("PRelu")
def expand_prelu(b: Builder, node: Node) -> Value:
    return b.add(b.op("Relu", node.x), b.mul(b.apply("Min", node.x, 0), node.inputs[1]))


@expands("LeakyRelu")
def expand_leaky_relu(b: Builder, node: Node) -> Value:
    return b.op("PRelu", node.x, b.const([node.alpha] if node.x.rank else node.alpha, "float32"))


@expands("Celu")
def expand_celu(b: Builder, node: Node) -> Value:
    return b.mul(b.op("Elu", b.div(node.x, node.alpha), alpha=1.0), node.alpha)


@expands("Expm1")
def expand_expm1(b: Builder, node: Node) -> Value:
    """Near 0, where exp(x) - 1 loses its digits, a short series has them all."""
    x = node.x
    series = b.mul(x, b.add(b.mul(x, b.add(b.mul(x, b.add(b.mul(x, 1 / 24), 1 / 6)), 0.5)), 1))
    return b.where(b.apply("Less", b.op("Abs", x), 0.05), series, b.sub(b.op("Exp", x), 1))


@expands("Log1p")
def expand_log1p(b: Builder, node: Node) -> Value:
    x = node.x
    series = b.mul(x, b.add(b.mul(x, b.add(b.mul(x, b.add(b.mul(x, -1 / 4), 1 / 3)), -0.5)), 1))
    return b.where(b.apply("Less", b.op("Abs", x), 0.02), series, b.op("Log", b.add(x, 1)))


@expands("Trunc")
def expand_trunc(b: Builder, node: Node) -> Value:
    return b.mul(b.op("Sign", node.x), b.op("Floor", b.op("Abs", node.x)))


@expands("FloorDiv")
def expand_floor_div(b: Builder, node: Node) -> Value:
    x, y = node.inputs
    return b.op("Floor", b.div(x, y)) if is_float(x.dtype) else b.div(b.sub(x, b.op("Mod", x, y)), y)


@expands("Mod")
def expand_mod(b: Builder, node: Node) -> Value:
    x, y = node.inputs
    return b.sub(x, b.mul(b.op("FloorDiv", x, y), y))


@expands("Atan2")
def expand_atan2(b: Builder, node: Node) -> Value:
    y, x = node.inputs
    angle = b.where(b.apply("Equal", y, 0), 0, b.op("Atan", b.div(y, x)))
    half_turn = b.where(b.apply("Less", y, 0), -math.pi, math.pi)
    return b.where(b.apply("Less", x, 0), b.add(angle, half_turn), angle)


def round_half_away(b: Builder, x: Value) -> Value:
    return b.mul(b.op("Sign", x), b.op("Floor", b.add(b.op("Abs", x), 0.5)))
