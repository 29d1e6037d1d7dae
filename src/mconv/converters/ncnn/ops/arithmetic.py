"""Element-wise arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from mconv.converters.ncnn import layout, quirks, releases
from mconv.converters.ncnn.ops import reads, writes
from mconv.converters.ncnn.ops.common import choose, optional_weight, weight
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import NeedsShape, Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dims import Shape, with_axis
from mconv.ir.dtypes import FP16_MAX, FP16_MIN_NORMAL, is_float
from mconv.ir.graph import Value
from mconv.ir.ops.normalization import affine
from mconv.passes.rules.factors import is_inexact
from mconv.schemas.ncnn_layers import FLOAT_MAX, UNSET

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

# In the order of their numbers. A string stands for what is no single op.
_UNARY: tuple[type[ops.Unary] | str, ...] = (
    ops.Abs, ops.Neg, ops.Floor, ops.Ceil, "square", ops.Sqrt, "rsqrt", ops.Exp, ops.Log, ops.Sin, ops.Cos, ops.Tan,
    ops.Asin, ops.Acos, ops.Atan, ops.Reciprocal, ops.Tanh, "log10", ops.Round, ops.Trunc, ops.Sign, ops.Expm1,
    ops.Sinh, ops.Asinh, ops.Cosh, ops.Acosh, ops.Atanh, ops.Log1p,
)  # fmt: skip
_COMPOSED_UNARY: dict[str, Callable[[Builder, Value], Value]] = {
    "square": lambda b, x: b.mul(x, x),
    "rsqrt": lambda b, x: b.op(ops.Reciprocal, b.op(ops.Sqrt, x)),
    "log10": lambda b, x: b.div(b.op(ops.Log, x), math.log(10)),
}
# An op comes a second time for its form with swapped operands.
_BINARY: tuple[type[ops.Binary] | str, ...] = (
    ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Max, ops.Min, ops.Pow, ops.Sub, ops.Div, ops.Pow, ops.Atan2, ops.Atan2,
    ops.FMod, ops.FMod, "logaddexp", ops.FloorDiv, ops.FloorDiv, "remainder", "remainder",
)  # fmt: skip
_BELOW_ONE = 1 - 2**-24
_HUGE = 1e30  # stands for an infinite dividend, and leaves room for the quotient
_NEUTRAL = ((ops.Add, 0), (ops.Sub, 0), (ops.Mul, 1))
_SWAPPED = {op: number for number, op in enumerate(_BINARY) if op in _BINARY[:number]}
_COMPOSED_BINARY: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "logaddexp": lambda b, x, y: b.add(
        b.op(ops.Max, x, y), b.op(ops.Softplus, b.op(ops.Neg, b.op(ops.Abs, b.sub(x, y))))
    ),
    "remainder": lambda b, x, y: b.sub(x, b.mul(b.op(ops.Round, b.div(x, y)), y)),
}


@reads("UnaryOp")
def read_unary(b: Builder, layer: Layer, x: Value) -> Value:
    op = choose(_UNARY, layer.op_type, "operation")
    return _COMPOSED_UNARY[op](b, x) if isinstance(op, str) else b.op(op, x)


@writes(*(op for op in _UNARY if not isinstance(op, str) and op not in (ops.Abs, ops.Tanh, ops.Sign)))
def write_unary(w: NcnnWriter, node: ops.Unary) -> Rewritten:
    b, x, division = w.b, node.x, node.x.produced_by(ops.Div)
    if isinstance(node, ops.Sin | ops.Cos) and node in w.with_infinities:
        y = b.rebuild(node, x)
        return b.clip(y, -1, 1) if w.profile.has(quirks.SINE_LEAVES_ITS_RANGE) else y
    if _needs_infinities(w, node):
        return _write_with_infinities(w, node)
    if division and isinstance(node, ops.Rounding) and _needs_infinities(w, division):
        # The corrections below would make NaN of an infinity or a 0 that needs none.
        size = b.op(ops.Abs, division.right)
        is_plain = b.op(ops.And, b.apply(ops.Greater, size, 0), b.apply(ops.Less, size, FLOAT_MAX))
        return b.where(is_plain, b.rebuild(node, b.div(division.left, b.where(is_plain, division.right, 1))), x)
    if division and isinstance(node, ops.Rounding) and w.with_infinities and not _is_bounded(division.left):
        return b.rebuild(node, b.div(b.clip(division.left, -_HUGE, _HUGE), division.right))
    if division and w.profile.has(quirks.DIVISION_IS_APPROXIMATE):
        if isinstance(node, ops.Floor | ops.Trunc):
            return _whole_quotient(w, division.left, division.right, toward_zero=isinstance(node, ops.Trunc))
        if isinstance(node, ops.Ceil):
            return b.op(ops.Neg, _whole_quotient(w, b.op(ops.Neg, division.left), division.right, toward_zero=False))
        # One step of refinement keeps a tie a tie. A layer's result over a computed scale has no ties to keep.
        is_rescaling = division.right.const is None and not division.right.rank and is_inexact(division.left)
        if isinstance(node, ops.Round) and not is_rescaling:
            residual = b.sub(division.left, b.mul(x, division.right))
            x = b.add(x, b.div(residual, division.right))
    if isinstance(node, ops.Trunc) and x.producer in w.with_infinities:  # as an integer, 0 times it is 0
        x = b.clip(x, -_HUGE, _HUGE)
    is_directed = isinstance(node, ops.Floor | ops.Ceil | ops.Trunc)
    if is_directed and w.profile.has(quirks.FUNCTIONS_MISS_WHOLE_RESULTS) and _is_inexact_position(x):
        raise NeedsShape(
            "it rounds numbers that come from sizes and may be whole, "
            "where ncnn's approximate functions fall just short"
        )
    operation = _UNARY.index(type(node))
    if not w.profile.may_use(releases.first_with_layer("UnaryOp", operation)) and (expansion := node.expand(b)):
        return expansion
    return w.elementwise(node, "UnaryOp", x, op_type=operation)


def _is_bounded(x: Value) -> bool:
    clip = x.produced_by(ops.Clip)
    return x.const is not None or not is_float(x.dtype) or (clip is not None and max(-clip.low, clip.high) <= _HUGE)


def _needs_infinities(w: NcnnWriter, node: ops.Elementwise) -> bool:
    return node in w.with_infinities and w.profile.has(quirks.INFINITIES_GET_LOST)


def _write_with_infinities(w: NcnnWriter, node: ops.Unary) -> Rewritten:
    b, x = w.b, node.x

    def log(value: Value) -> Value:
        y = b.op(ops.Log, value)
        w.with_infinities.update(filter(None, [y.producer]))
        return y

    if isinstance(node, ops.Log | ops.Exp):
        return w.elementwise(node, node.op_type)
    if isinstance(node, ops.Reciprocal):
        return b.apply(ops.Pow, x, -1)
    if isinstance(node, ops.Atan):
        return b.op(ops.Atan, b.clip(x, -FLOAT_MAX, FLOAT_MAX))
    # The op itself keeps its digits near 0. A logarithm that is 0 everywhere but at the pole adds the infinity.
    inside = b.rebuild(node, b.clip(x, -_BELOW_ONE, _BELOW_ONE if isinstance(node, ops.Atanh) else math.inf))
    y = b.add(inside, log(b.op(ops.Sign, b.add(x, 1))))
    return b.sub(y, log(b.op(ops.Sign, b.sub(1, x)))) if isinstance(node, ops.Atanh) else y


def _is_inexact_position(x: Value) -> bool:
    """Whether `x` derives from sizes alone, through a function that ncnn only approximates."""
    stack, seen = [x], set()
    while stack:
        value = stack.pop()
        if value.const is None and value.producer not in seen:
            if value.producer is None:
                return False
            seen.add(value.producer)
            stack += value.producer.operands()
    return any(isinstance(node, ops.Log | ops.Exp | ops.Pow | ops.Sqrt) for node in seen)


@reads("BinaryOp")
def read_binary(b: Builder, layer: Layer, x: Value, y: Value | None = None) -> Value:
    op = choose(_BINARY, layer.op_type, "operation")
    if layer.with_scalar:
        y = b.const(layer.b, "float32")
    elif y is None:
        raise Unsupported("it has one input and no scalar")
    else:
        x, y = _aligned(b, x, y), _aligned(b, y, x)
    if layer.op_type == _SWAPPED.get(op):
        x, y = y, x
    return _COMPOSED_BINARY[op](b, x, y) if isinstance(op, str) else b.op(op, x, y)


def _aligned(b: Builder, x: Value, other: Value) -> Value:
    """`x` at the rank of `other`. It binds to the outer axes; only a vector that does not fit binds to the last."""
    unit_axes = (1,) * (other.rank - x.rank)
    length, first, last = x.shape[1], other.shape[1], other.shape[-1]
    if x.rank == 2 and length != first and (length == last or isinstance(length - first, int) or first == 1):
        return b.reshape(x, (1, *unit_axes, length))
    return b.reshape(x, x.shape + unit_axes)


@writes(ops.Mul)
def write_mul(w: NcnnWriter, node: ops.Mul) -> Rewritten:
    if w.hazards.is_quantizing and node.right.const and (power := _excess_over_fp16(node.right)):
        return w.b.mul(w.b.mul(node.left, w.b.mul(node.right, 1 / power)), power)
    return write_binary(w, node)


def _excess_over_fp16(multiplier: Value) -> float | None:
    """The power of 2 that splits a multiplier outside fp16's range into two factors inside it. That rounds nothing."""
    sizes = np.abs(multiplier.array())
    peak = float(sizes.max(initial=0))
    if FP16_MAX < peak <= 2.0**30:
        power = 2.0 ** (math.ceil(math.log2(peak)) - 15)
        return power if sizes[sizes > 0].min() / power >= FP16_MIN_NORMAL else None
    return FP16_MIN_NORMAL if FP16_MIN_NORMAL**2 <= peak < FP16_MIN_NORMAL else None


@writes(ops.Add, ops.Sub, ops.Max, ops.Min)
def write_binary(w: NcnnWriter, node: ops.Binary) -> Rewritten:
    x, y = node.left, node.right
    if isinstance(node, ops.Mul) and x is y:
        return w.elementwise(node, "UnaryOp", op_type=_UNARY.index("square"))
    plain = _BINARY.index(type(node))
    for tensor, number, operation in ((x, y, plain), (y, x, _SWAPPED.get(type(node), plain))):
        scalar = number.splat_value()
        if scalar is not None and math.isfinite(scalar) and dims.product(tensor.shape) == dims.product(node.y.shape):
            if operation == plain and (type(node), scalar) in _NEUTRAL:  # expansions leave these
                return w.b.reshape(tensor, node.y.shape)
            return w.elementwise(node, "BinaryOp", tensor, op_type=operation, with_scalar=1, b=float(scalar))
    shapes = [(1,) * (node.y.rank - value.rank) + value.shape for value in (x, y)] + [node.y.shape]
    if shapes[0] == shapes[1]:
        first = w.blob(x if x.const is None else y)
        return w.finish(node, "BinaryOp", [w.blob(x, first.shape), w.blob(y, first.shape)], first.shape, op_type=plain)
    if found := _broadcast_at_hand(w, x, y, shapes):
        blobs = [w.blob(value, shape) for value, shape in zip((x, y), found)]
        return w.finish(node, "BinaryOp", blobs, found[0 if shapes[0] == shapes[2] else 1], op_type=plain)
    fitting = layout.arrange(shapes)
    if fitting is None:
        return w.b.rebuild(node, w.b.expand(x, node.y.shape), w.b.expand(y, node.y.shape))
    blobs = [w.blob(value, fitting.shape(shape)) for value, shape in zip((x, y), shapes)]
    return w.finish(node, "BinaryOp", blobs, fitting.shape(node.y.shape), op_type=plain)


def _broadcast_at_hand(w: NcnnWriter, x: Value, y: Value, shapes: list[Shape]) -> tuple[Shape, Shape] | None:
    """The blobs for a tensor and a vector along one of its axes, if the tensor needs no Reshape for that."""
    is_swapped = shapes[1] == shapes[2]
    (full, full_shape), (vector, vector_shape) = list(zip((x, y), shapes))[:: -1 if is_swapped else 1]
    varying = [axis for axis, size in enumerate(vector_shape) if size != 1]
    if full_shape != shapes[2] or len(varying) != 1 or full.const or vector_shape[varying[0]] != full_shape[varying[0]]:
        return None
    length = vector_shape[varying[0]]
    for shape in w.shapes_at_hand(full):
        if view := layout.find_axis(shape, full_shape, varying[0]):
            # ncnn binds a vector to the first axis where the lengths match.
            is_bare = view.axis == 0 and len(shape) == 3 and (length,) in w.shapes_at_hand(vector)
            spread = (length,) if is_bare else with_axis((1,) * len(shape), view.axis, length)
            return (spread, shape) if is_swapped else (shape, spread)
    return None


@writes(ops.Div)
def write_div(w: NcnnWriter, node: ops.Div) -> Rewritten:
    x, divisor = node.left, node.right
    if not is_float(x.dtype):
        return _whole_quotient(w, x, divisor, toward_zero=True)
    if _needs_infinities(w, node):
        return w.b.mul(x, w.b.apply(ops.Pow, divisor, -1))
    is_invertible = divisor.const is not None and bool((np.abs(divisor.array()) > 1e-30).all())
    if is_invertible and w.profile.has(quirks.DIVISION_IS_APPROXIMATE):  # even for a power of 2
        return w.b.mul(x, w.b.op(ops.Reciprocal, divisor))
    return write_binary(w, node)


@writes(ops.FloorDiv, ops.FMod)
def write_whole_division(w: NcnnWriter, node: ops.FloorDiv | ops.FMod) -> Rewritten:
    x, y = node.left, node.finite_divisor(w.b) if isinstance(node, ops.FMod) else node.right
    if w.with_infinities and not _is_bounded(x):
        x = w.b.clip(x, -_HUGE, _HUGE)
    quotient = _whole_quotient(w, x, y, toward_zero=isinstance(node, ops.FMod))
    return quotient if isinstance(node, ops.FloorDiv) else w.b.sub(x, w.b.mul(quotient, y))


def _whole_quotient(w: NcnnWriter, x: Value, y: Value, toward_zero: bool) -> Value:
    """x / y, rounded down or toward zero."""
    b = w.b
    dtype, x, y = x.dtype, b.cast(x, "float32"), b.cast(y, "float32")
    if not w.profile.has(quirks.DIVISION_IS_APPROXIMATE):
        return b.cast(b.op(ops.Trunc if toward_zero else ops.Floor, b.div(x, y)), dtype)
    if toward_zero:
        sign = b.mul(b.op(ops.Sign, x), b.op(ops.Sign, y))
        return b.cast(b.mul(_whole_quotient(w, b.op(ops.Abs, x), b.op(ops.Abs, y), False), sign), dtype)
    # The sign of the remainder tells whether the nearest integer is too large.
    nearest = b.op(ops.Round, b.div(x, y))
    is_too_large = b.apply(ops.Less, b.mul(b.sub(x, b.mul(nearest, y)), b.op(ops.Sign, y)), 0)
    return b.cast(b.sub(nearest, b.cast(is_too_large, "float32")), dtype)


@reads("Power")
def read_power(b: Builder, layer: Layer, x: Value) -> Value:
    return b.apply(ops.Pow, b.add(b.mul(x, layer.scale), layer.shift), layer.power)


@writes(ops.Pow)
def write_pow(w: NcnnWriter, node: ops.Pow) -> Rewritten:
    b, base, exponent = w.b, node.left, node.right
    if not is_float(base.dtype):
        return b.cast(b.op(ops.Round, b.op(ops.Pow, b.cast(base, "float32"), b.cast(exponent, "float32"))), base.dtype)
    if (power := exponent.splat_value()) is not None and base.shape == node.y.shape:
        return w.elementwise(node, "Power", power=power)
    if not w.profile.has(quirks.POW_NEEDS_POSITIVE_BASE) or _is_positive(base):
        return write_binary(w, node)
    magnitude = b.op(ops.Pow, b.clip(b.op(ops.Abs, base), low=1e-37), exponent)
    sign = b.where(b.apply(ops.Less, base, 0), b.sub(1, b.mul(b.apply(ops.Mod, exponent, 2), 2)), 1)
    is_zero = b.apply(ops.Equal, base, 0)
    y = b.where(b.op(ops.And, is_zero, b.apply(ops.Greater, exponent, 0)), 0, b.mul(magnitude, sign))
    if _needs_infinities(w, node):
        return b.where(b.op(ops.And, is_zero, b.apply(ops.Less, exponent, 0)), math.inf, y)
    return y


def _is_positive(x: Value) -> bool:
    if x.const:
        return bool((x.array() > 0).all())
    clip = x.produced_by(ops.Clip)
    return clip is not None and clip.low > 0


@reads("Exp")
def read_exp(b: Builder, layer: Layer, x: Value) -> Value:
    x = b.add(b.mul(x, layer.scale), layer.shift)
    return b.op(ops.Exp, x) if layer.base == -1 else b.apply(ops.Pow, layer.base, x)


@reads("Log")
def read_log(b: Builder, layer: Layer, x: Value) -> Value:
    y = b.op(ops.Log, b.add(b.mul(x, layer.scale), layer.shift))
    return b.div(y, 1 if layer.base == -1 else math.log(layer.base))


@reads("Dropout")
def read_dropout(b: Builder, layer: Layer, x: Value) -> Value:
    return b.mul(x, layer.scale)


@reads("Eltwise")
def read_eltwise(b: Builder, layer: Layer, x: Value, y: Value, *others: Value) -> Value:
    op, parts = choose((ops.Mul, ops.Add, ops.Max), layer.op_type, "operation"), [x, y, *others]
    for part in parts[1:]:
        if part.rank != x.rank:
            raise Unsupported(f"its inputs have the shapes {list(x.shape[1:])} and {list(part.shape[1:])}")
    shape = [
        reduce(lambda a, size: b.same_size(a, size, "the sizes of its inputs"), sizes)
        for sizes in zip(*(part.shape for part in parts))
    ]
    if op is ops.Add and layer.coeffs:
        parts = [b.mul(part, layer.coeffs[index]) for index, part in enumerate(parts)]
    result = reduce(lambda total, part: b.op(op, total, part), parts)
    result.shape = tuple(shape)  # Eltwise never broadcasts, so the simpler formula holds
    return result


@reads("Scale")
def read_scale(b: Builder, layer: Layer, x: Value, scale: Value | None = None) -> Value:
    if layer.scale_data_size != UNSET:
        scale = weight(b, layer, "scale")
    elif scale is None or layer.bias_term:
        raise Unsupported("it takes its scale from a second input, which must be there and goes without a bias")
    b.same_size(x.shape[1], dims.product(scale.shape), "the channels of its input and of its scale")
    return affine(b, x, scale, optional_weight(b, layer, "bias"), axis=1)


@reads("Bias")
def read_bias(b: Builder, layer: Layer, x: Value) -> Value:
    bias = weight(b, layer, "bias")
    if x.rank < 4:  # such a blob is one channel
        return b.add(x, b.slice(bias, 0, 0, 1))
    b.same_size(x.shape[1], layer.bias_data_size, "the channels of its input and of its bias")
    return affine(b, x, None, bias, axis=1)
