"""Constants, conversions, arithmetic, logic, activations and FakeQuantize."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from mconv.analysis.special_values import is_special_constant
from mconv.converters.openvino import elements, quirks
from mconv.converters.openvino.elements import TYPE_NAMES
from mconv.converters.openvino.importer import Importer, number, reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.dtypes import bits, is_float, numpy_type
from mconv.ir.graph import Value
from mconv.ir.idioms import fake_quantize, integer_unary, overflows, widened, wrapping_cast
from mconv.ir.node import Node
from mconv.ir.ops.elementwise import Elementwise
from mconv.ir.ops.unary import round_half_away
from mconv.ir.tensors import Tensor
from mconv.passes.exact_division import divide_exactly
from mconv.passes.rules.factors import is_inexact
from mconv.passes.rules.weights import per_channel

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter

_SAME_NAME = (
    ops.Abs, ops.Acos, ops.Acosh, ops.Asin, ops.Asinh, ops.Atan, ops.Atanh, ops.Cos, ops.Cosh, ops.Erf, ops.Exp,
    ops.Floor, ops.Log, ops.Mish, ops.Sigmoid, ops.Sign, ops.Sin, ops.Sinh, ops.Sqrt, ops.Tan, ops.Tanh,
)  # fmt: skip
_UNARY: dict[str, type[Node]] = {op.op_type: op for op in _SAME_NAME}
_UNARY |= {"Ceiling": ops.Ceil, "Negative": ops.Neg, "ReLU": ops.Relu, "SoftPlus": ops.Softplus}
_BINARY: dict[str, type[Node]] = {
    "Add": ops.Add, "Subtract": ops.Sub, "Multiply": ops.Mul, "Divide": ops.Div, "Maximum": ops.Max,
    "Minimum": ops.Min, "Power": ops.Pow, "Mod": ops.FMod, "FloorMod": ops.Mod, "Equal": ops.Equal,
    "NotEqual": ops.Equal, "Greater": ops.Greater, "GreaterEqual": ops.GreaterOrEqual, "Less": ops.Less,
    "LessEqual": ops.LessOrEqual, "SquaredDifference": ops.Sub,
}  # fmt: skip
_MIRRORED: dict[type[Node], str] = {ops.Greater: "Less", ops.GreaterOrEqual: "LessEqual"}
_LOGIC: dict[str, type[Node]] = {
    "LogicalAnd": ops.And, "LogicalOr": ops.Or, "LogicalXor": ops.Xor, "Xor": ops.Xor, "LogicalNot": ops.Not,
}  # fmt: skip
# Each with the op that it is on booleans.
_ON_BOOLEANS: dict[type[Node], type[Node]] = {
    ops.BitwiseAnd: ops.And, ops.BitwiseOr: ops.Or, ops.BitwiseXor: ops.Xor, ops.BitwiseNot: ops.Not,
}  # fmt: skip
_BITWISE = {op.op_type: op for op in _ON_BOOLEANS}
_OPS = {name.lower(): op for name, op in (_UNARY | _BINARY | _LOGIC | _BITWISE).items()}


@reads("Const", limits="not of the types u3, u6 and string")
def read_const(b: Importer, layer: Layer) -> Value:
    return elements.read_constant(b, layer, b.weights)


@reads("Identity")
def read_identity(b: Builder, layer: Layer, x: Value) -> Value:
    return x


def saturate(b: Builder, x: Value, dtype: str) -> Value:
    """A cast that clips to the type's range, as the CPU plugin does with the result of arithmetic."""
    if overflows(x, dtype):
        x = b.clip(widened(b, x), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return b.cast(x, dtype)


def _convert(b: Builder, x: Value, dtype: str) -> Value:
    """A cast that wraps around, unlike arithmetic."""
    if bits(dtype) == 4:
        raise Unsupported(f"no target computes in {dtype}")
    return wrapping_cast(b, x, dtype)


@reads("Convert")
def read_convert(b: Builder, layer: Layer, x: Value) -> Value:
    return _convert(b, x, elements.element_type(layer, "destination_type"))


@reads("ConvertLike")
def read_convert_like(b: Builder, layer: Layer, x: Value, like: Value) -> Value:
    return _convert(b, x, like.dtype)


@reads("ConvertPromoteTypes", limits="two tensors of one signedness, or with a float among them")
def read_promote_types(b: Builder, layer: Layer, x: Value, y: Value) -> list[Value]:
    kinds = {numpy_type(value.dtype).kind for value in (x, y)}
    has_one_scalar = (x.rank == 0) != (y.rank == 0)
    if kinds == {"i", "u"} or (layer.flag("pytorch_scalar_promotion", False) and "f" not in kinds and has_one_scalar):
        raise Unsupported(f"mconv does not promote {x.dtype} and {y.dtype} under these rules")
    dtype = "float32" if "f" in kinds else np.promote_types(x.dtype, y.dtype).name
    return [b.cast(x, dtype), b.cast(y, dtype)]


@reads(*_UNARY)
def read_unary(b: Builder, layer: Layer, x: Value) -> Value:
    if is_float(x.dtype):
        return b.op(_OPS[layer.kind], x)
    return saturate(b, integer_unary(b, _OPS[layer.kind], x), x.dtype)


def _require_numpy_broadcast(layer: Layer) -> None:
    layer.choice("auto_broadcast", ("numpy", "none", "explicit"), "numpy")


@reads(*_BINARY, limits="not auto_broadcast=pdpd")
def read_binary(b: Builder, layer: Layer, x: Value, y: Value) -> Value:
    _require_numpy_broadcast(layer)
    op = _OPS[layer.kind]
    if op is ops.Div and not is_float(x.dtype) and layer.flag("m_pythondiv", True):
        op = ops.FloorDiv
    result = b.op(op, widened(b, x), widened(b, y))
    if result.dtype == "bool":
        return b.op(ops.Not, result) if layer.kind == "notequal" else result
    return saturate(b, b.mul(result, result) if layer.kind == "squareddifference" else result, x.dtype)


@reads(*_LOGIC)
def read_logic(b: Builder, layer: Layer, x: Value, y: Value | None = None) -> Value:
    _require_numpy_broadcast(layer)
    return b.cast(b.op(_OPS[layer.kind], *(b.cast(value, "bool") for value in (x, y) if value)), x.dtype)


@reads(*_BITWISE, limits="ncnn: booleans only")
def read_bitwise(b: Builder, layer: Layer, x: Value, y: Value | None = None) -> Value:
    _require_numpy_broadcast(layer)
    op = _OPS[layer.kind]
    return b.op(_ON_BOOLEANS[op] if x.dtype == "bool" else op, *filter(None, (x, y)))


@reads("BitwiseLeftShift", "BitwiseRightShift", limits="int32 and int64")
def read_shift(b: Builder, layer: Layer, x: Value, shift: Value) -> Value:
    _require_numpy_broadcast(layer)
    if x.dtype not in ("int32", "int64"):
        raise Unsupported(f"mconv does not shift {x.dtype}")
    return b.op(ops.Mul if layer.kind == "bitwiseleftshift" else ops.FloorDiv, x, b.apply(ops.Pow, 2, shift))


@reads("Select")
def read_select(b: Builder, layer: Layer, condition: Value, x: Value, y: Value) -> Value:
    _require_numpy_broadcast(layer)
    return b.where(b.cast(condition, "bool"), x, y)


@reads("IsNaN", "IsInf", "IsFinite", limits="ncnn: where its layers keep NaN and infinity up to the test")
def read_float_test(b: Builder, layer: Layer, x: Value) -> Value:
    if layer.kind == "isinf":
        return b.op(ops.IsInf, x, **{key: int(layer.flag(key, True)) for key in ("detect_negative", "detect_positive")})
    if layer.kind == "isnan":
        return b.op(ops.IsNaN, x)
    return b.op(ops.Not, b.op(ops.Or, b.op(ops.IsNaN, x), b.op(ops.IsInf, x)))


@reads("Round")
def read_round(b: Builder, layer: Layer, x: Value) -> Value:
    to_even = layer.choice("mode", ("half_to_even", "half_away_from_zero"), "half_to_even") == "half_to_even"
    if not is_float(x.dtype):
        return x
    return b.op(ops.Round, x) if to_even else round_half_away(b, x)


@reads("Clamp")
def read_clamp(b: Builder, layer: Layer, x: Value) -> Value:
    low, high = layer.number("min"), layer.number("max")
    if is_float(x.dtype):
        return b.clip(x, low, high)
    limits = np.iinfo(x.dtype)
    return b.cast(b.clip(widened(b, x), math.ceil(max(low, limits.min)), math.floor(min(high, limits.max))), x.dtype)


@reads("Elu")
def read_elu(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.Elu, x, alpha=layer.number("alpha"))


@reads("Selu")
def read_selu(b: Builder, layer: Layer, x: Value, alpha: Value, scale: Value) -> Value:
    return b.op(ops.Selu, x, alpha=number(alpha, "alpha"), gamma=number(scale, "lambda"))


@reads("Gelu")
def read_gelu(b: Builder, layer: Layer, x: Value) -> Value:
    is_tanh = layer.opset >= 7 and layer.choice("approximation_mode", ("erf", "tanh"), "erf") == "tanh"
    return b.op(ops.Gelu, x, approximate="tanh" if is_tanh else "none")


@reads("HSigmoid", "HSwish")
def read_hard_gate(b: Builder, layer: Layer, x: Value) -> Value:
    return b.op(ops.HardSwish if layer.kind == "hswish" else ops.HardSigmoid, x, alpha=1 / 6, beta=0.5)


@reads("HardSigmoid")
def read_hard_sigmoid(b: Builder, layer: Layer, x: Value, alpha: Value, beta: Value) -> Value:
    return b.op(ops.HardSigmoid, x, alpha=number(alpha, "alpha"), beta=number(beta, "beta"))


@reads("Swish")
def read_swish(b: Builder, layer: Layer, x: Value, beta: Value | None = None) -> Value:
    if beta is None or beta.splat_value() == 1:
        return b.op(ops.Swish, x)
    return b.mul(x, b.op(ops.Sigmoid, b.mul(x, beta)))


@reads("SoftSign")
def read_soft_sign(b: Builder, layer: Layer, x: Value) -> Value:
    return b.div(x, b.add(b.op(ops.Abs, x), 1))


@reads("PReLU")
def read_prelu(b: Builder, layer: Layer, x: Value, slope: Value) -> Value:
    # A vector as long as axis 1 goes along that axis. Anything else broadcasts from the last.
    if slope.rank == 1 and x.rank > 1:
        (length,) = slope.shape
        if not isinstance(x.shape[1], int) and length not in (1, x.shape[-1]):
            b.same_size(x.shape[1], length)
        if x.shape[1] == length:
            slope = b.along(slope, 1, x.rank)
    sizes = zip(x.shape[::-1], slope.shape[::-1])
    if any(own == 1 and isinstance(other, int) and other > 1 for own, other in sizes):
        raise Unsupported("its slope is larger than its input, so OpenVINO does not know the shape of its result")
    return b.op(ops.PRelu, x, slope)


@reads("FakeQuantize")
def read_fake_quantize(
    b: Builder, layer: Layer, x: Value, low: Value, high: Value, out_low: Value, out_high: Value
) -> Value:
    _require_numpy_broadcast(layer)
    y = fake_quantize(b, [x, low, high, out_low, out_high], layer.integer("levels"))
    return y if x.const is not None else saturate(b, y, x.dtype)


# Writing

_WRITTEN = {op: name for name, op in reversed((_UNARY | _BINARY | _LOGIC).items()) if name != "Xor"}
_WRITTEN |= {op: name for name, op in _BITWISE.items()}
_WRITTEN |= {ops.Swish: "Swish", ops.IsNaN: "IsNaN", ops.Where: "Select"}


@writes(*_WRITTEN.keys() - {ops.Softplus, ops.Div})
def write_same(w: OpenVinoWriter, node: Node) -> Rewritten:
    if _would_misfuse(w, node):
        return _with_another_axis(w, node)
    computed = [value for value in node.operands() if value.const is None]
    if len(computed) == 1 and _may_widen_a_norm(node, computed[0]) and w.profile.has(quirks.NORM_CANNOT_WIDEN):
        widened = w.b.op(ops.Max, w.b.expand(computed[0], node.y.shape), w.b.expand(computed[0], node.y.shape))
        return w.b.rebuild(node, *(widened if value is computed[0] else value for value in node.inputs))
    if computed and all(value.rank < node.y.rank for value in computed) and w.profile.has(quirks.SCALAR_LOSES_AXES):
        added = [range(node.y.rank - value.rank) if value.const is None else () for value in node.inputs]
        return w.b.rebuild(node, *(w.b.unsqueeze(value, *axes) for value, axes in zip(node.inputs, added)))
    if isinstance(node, ops.Div) and _is_from_abs(node.right) and w.profile.has(quirks.ZERO_KEEPS_ITS_SIGN):
        return w.finish(node, "Divide", node.left, w.b.op(ops.Relu, node.right), auto_broadcast="numpy")
    if isinstance(node, ops.Abs) and node.x.produced_by(ops.Concat) and w.profile.has(quirks.ABS_SINKS_INTO_CONCAT):
        return w.b.op(ops.Max, node.x, w.b.op(ops.Neg, node.x))
    if isinstance(node, ops.IsNaN) and w.profile.has(quirks.FUSED_NAN_TEST_HOLDS):
        return w.finish(node, "NotEqual", node.x, node.x, auto_broadcast="numpy")
    inputs = [_before_rounding(w, node)] if isinstance(node, ops.Rounding) else node.inputs
    if isinstance(node, ops.FMod):
        inputs = [node.left, node.finite_divisor(w.b)]
    if isinstance(node, ops.Abs | ops.Max | ops.Min | ops.Comparison):
        inputs = [_with_its_sign(w, value) for value in inputs]
    attrs = {"auto_broadcast": "numpy"} if len(inputs) > 1 else {}
    if type(node) in _MIRRORED and is_float(node.x.dtype) and w.profile.has(quirks.GREATER_HOLDS_FOR_NAN):
        return w.finish(node, _MIRRORED[type(node)], *reversed(inputs), **attrs)
    return w.finish(node, _WRITTEN[type(node)], *inputs, **attrs)


def _is_from_abs(x: Value) -> bool:
    return bool(x.before(ops.Sqrt, ops.Reshape, ops.Transpose).produced_by(ops.Abs))


def _before_rounding(w: OpenVinoWriter, node: Node) -> Value:
    """Its input. A quotient, as of an index by a width, is made exact."""
    b, x, division = w.b, node.x, node.x.produced_by(ops.Div)
    if not division or not is_float(x.dtype) or not w.profile.has(quirks.DIVISION_IS_APPROXIMATE):
        return x
    is_power_of_two = abs(math.frexp(division.right.splat_value() or 0)[0]) == 0.5
    is_quantizer = any("Quantize" in origin.kind for origin in node.origins)
    # A quotient by a computed number, such as the maximum, may be exactly 1 however rough the dividend is.
    is_rough = is_inexact(division.left) and division.right.const is not None
    if is_power_of_two or is_quantizer or is_rough or w.profile.is_same_format:
        return x
    exact = divide_exactly(b, division.left, division.right)
    return b.where(b.op(ops.Equal, exact, exact), exact, x)  # it is NaN where an infinity takes part


def _with_its_sign(w: OpenVinoWriter, x: Value) -> Value:
    """Numbers from sizes, behind an op that changes nothing but hides their origin."""
    quotient = x.before(ops.Add, ops.Sub, ops.Mul, ops.Neg).produced_by(ops.Division)
    # A quotient by a size that may be negative has no formula.
    sizes = quotient.right.sizes if x.sizes is None and quotient and quotient.right.const is None else x.sizes
    is_plain = sizes is None or all(dims.bounds(size)[0] >= 0 for size in sizes.flat)
    if is_plain or x.dtype == "bool" or not w.profile.has(quirks.SIZES_ARE_NEVER_NEGATIVE):
        return x
    return w.b.reshape(w.b.op(ops.CumSum, w.b.unsqueeze(x, 0), axis=0), x.shape)


def _would_misfuse(w: OpenVinoWriter, node: Node) -> bool:
    """Whether the plugin would fuse it into an earlier layer, which then misreads a constant per channel."""
    chain: list[Node] = []
    layer: Node | None = node
    while isinstance(layer, Elementwise) and len(computed := {x for x in layer.operands() if x.const is None}) == 1:
        chain.append(layer)
        layer = computed.pop().producer
    tables, is_quantizer = _tables(node), isinstance(node, ops.FakeQuantize)
    if is_quantizer and not dims.is_static(node.y.shape) and w.profile.has(quirks.QUANTIZER_MISFUSES_CONSTANT):
        step = node.x.produced_by(ops.Add, ops.Sub, ops.Mul, ops.Div)
        if step and _tables(step) and (step.left.const or step.left.producer is None):
            return True
    if isinstance(layer, ops.WeightedLayer) and _has_infinite_factor(node):
        return w.profile.has(quirks.INFINITY_MOVES_INTO_WEIGHTS)
    if isinstance(layer, ops.Reduction):
        return bool(tables) and layer.x.rank == 3 and w.profile.has(quirks.REDUCTION_MISREADS_CHANNELS)
    if isinstance(layer, ops.MatMul | ops.Linear | ops.Attention) and layer.y.rank:
        # A quantiser takes in the constants before it.
        tables = [table for step in chain for table in _tables(step)] if is_quantizer else tables
        needs_last_axis = is_quantizer or isinstance(layer, ops.Linear)
        is_misread = any(
            not isinstance(layer.y.shape[-1], int) if table.shape[-1] > 1 else needs_last_axis for table in tables
        )
        return is_misread and w.profile.has(quirks.MATMUL_MISFUSES_CONSTANTS)
    if isinstance(layer, ops.Convolution) and is_quantizer and not dims.is_static(layer.y.shape):
        has_bias = any(isinstance(step, ops.Add | ops.Sub) and _tables(step) for step in chain)
        return has_bias and w.profile.has(quirks.SHARED_CONVOLUTION_MISFUSES_BIAS)
    return False


def _has_infinite_factor(node: Node) -> bool:
    if isinstance(node, ops.Div):
        return node.right.const is not None and not node.right.array().all()
    return isinstance(node, ops.Mul) and any(map(is_special_constant, node.operands()))


def _tables(node: Node) -> list[Tensor]:
    return [value.const for value in node.operands() if value.const and value.const.size > 1]


def _with_another_axis(w: OpenVinoWriter, node: Node) -> Value:
    """The same between two reshapes, across which nothing is fused."""
    return w.b.reshape(w.b.rebuild(node, *(w.b.unsqueeze(value, -1) for value in node.operands())), node.y.shape)


@writes(ops.Div)
def write_div(w: OpenVinoWriter, node: ops.Div) -> Rewritten:
    if is_float(node.left.dtype):
        looks_like_softmax = node.left.produced_by(ops.Exp) and node.right.before(ops.Reshape).produced_by(
            ops.ReduceSum
        )
        if looks_like_softmax and node.right.rank < node.left.rank and w.profile.has(quirks.SOFTMAX_IGNORES_LOST_AXIS):
            return w.b.div(node.left, w.b.unsqueeze(node.right, *range(node.left.rank - node.right.rank)))
        return write_same(w, node)
    if w.profile.has(quirks.FUSED_DIVIDE_MISROUNDS):  # without a remainder there is nothing to round
        multiple = w.b.sub(node.left, w.b.op(ops.FMod, node.left, node.right))
        return w.finish(node, "Divide", multiple, node.right, auto_broadcast="numpy")
    return w.finish(node, "Divide", node.left, node.right, auto_broadcast="numpy", m_pythondiv=False)


@writes(ops.Softplus)
def write_softplus(w: OpenVinoWriter, node: ops.Softplus) -> Value:
    (y,) = w.finish(node, "SoftPlus", node.x)
    return w.b.op(ops.Relu, y) if w.profile.has(quirks.SOFTPLUS_GOES_NEGATIVE) else y


@writes(ops.Reciprocal)
def write_reciprocal(w: OpenVinoWriter, node: ops.Reciprocal) -> Value:
    return w.b.div(1, node.x)


@writes(ops.Round)
def write_round(w: OpenVinoWriter, node: ops.Round) -> Rewritten:
    return w.finish(node, "Round", _before_rounding(w, node), mode="half_to_even")


@writes(ops.Elu)
def write_elu(w: OpenVinoWriter, node: ops.Elu) -> Rewritten:
    return w.finish(node, "Elu", node.x, alpha=node.alpha)


@writes(ops.IsInf)
def write_is_inf(w: OpenVinoWriter, node: ops.IsInf) -> Rewritten:
    return w.finish(node, "IsInf", node.x, **{key: bool(flag) for key, flag in node.attributes().items()})


@writes(ops.Selu)
def write_selu(w: OpenVinoWriter, node: ops.Selu) -> Rewritten:
    if 0 in (node.alpha, node.gamma) and w.profile.has(quirks.ZERO_MEANS_DEFAULT):
        return w.expand(node)
    return w.finish(node, "Selu", node.x, w.numbers([node.alpha], "float32"), w.numbers([node.gamma], "float32"))


@writes(ops.HardSigmoid)
def write_hard_sigmoid(w: OpenVinoWriter, node: ops.HardSigmoid) -> Rewritten:
    if node.alpha == 0:  # OpenVINO would divide the limits of a Clamp by it
        return w.b.full(node.y.shape, min(max(node.beta, 0), 1))
    if node.beta == 0 and w.profile.has(quirks.ZERO_MEANS_DEFAULT):
        return w.expand(node)
    return w.finish(node, "HardSigmoid", node.x, w.numbers(node.alpha, "float32"), w.numbers(node.beta, "float32"))


@writes(ops.HardSwish)
def write_hard_swish(w: OpenVinoWriter, node: ops.HardSwish) -> Rewritten:
    return w.finish(node, "HSwish", node.x) if node.is_standard() else w.expand(node)


@writes(ops.Gelu)
def write_gelu(w: OpenVinoWriter, node: ops.Gelu) -> Rewritten:
    return w.finish(node, "Gelu", node.x, approximation_mode="TANH" if node.approximate == "tanh" else "ERF")


@writes(ops.PRelu)
def write_prelu(w: OpenVinoWriter, node: ops.PRelu) -> Rewritten:
    x, slope = node.x, node.slope
    if x.shape != node.y.shape or slope.const is None:
        return w.expand(node)
    if slope.rank > 1 and w.profile.has(quirks.FUSED_PRELU_MISREADS_SLOPE):
        is_safe = x.produced_by(ops.Convolution, ops.BatchNormalization) and per_channel(w.b, slope, x, 1)
        if not is_safe:
            return w.expand(node)
    # With its full rank, a slope cannot be taken for one per channel.
    return w.finish(node, "PReLU", x, w.b.reshape(slope, (1,) * (x.rank - slope.rank) + slope.shape))


@writes(ops.Clip)
def write_clip(w: OpenVinoWriter, node: ops.Clip) -> Rewritten:
    if math.isfinite(node.low) and math.isfinite(node.high):
        return w.finish(node, "Clamp", node.x, min=node.low, max=node.high)
    x = w.b.apply(ops.Max, node.x, node.low) if math.isfinite(node.low) else node.x
    return w.b.apply(ops.Min, x, node.high) if math.isfinite(node.high) else x


@writes(ops.Cast)
def write_cast(w: OpenVinoWriter, node: ops.Cast) -> Rewritten:
    # The plugin makes a Split of Slices that cover a tensor.
    has_siblings = node.x.produced_by(ops.Slice) or (node.x.producer and len(node.x.producer.outputs) > 1)
    is_refused = has_siblings and w.profile.has(quirks.BOOLEAN_CAST_NEEDS_ONE_OUTPUT)
    is_misread = node.x.sizes is not None and w.profile.has(quirks.TRUTH_OF_A_SIZE_IS_THE_SIZE)
    loses_nan = is_float(node.x.dtype) and w.profile.has(quirks.NAN_BECOMES_FALSE)
    if node.to == "bool" and (is_refused or is_misread or loses_nan):
        return w.b.op(ops.Not, w.b.apply(ops.Equal, node.x, 0))
    x = _before_rounding(w, node) if "int" in node.to else node.x
    return w.finish(node, "Convert", x, destination_type=TYPE_NAMES[node.to])


@writes(ops.FakeQuantize)
def write_fake_quantize(w: OpenVinoWriter, node: ops.FakeQuantize) -> Rewritten:
    if _must_spell_out_rounding(w):
        return w.expand(node)
    if _would_misfuse(w, node):
        return _with_another_axis(w, node)
    return w.finish(node, "FakeQuantize", *node.inputs, levels=node.levels, auto_broadcast="numpy")


def _must_spell_out_rounding(w: OpenVinoWriter) -> bool:
    return w.is_in_body and w.profile.has(quirks.BODY_MISFUSES_FAKE_QUANTIZE)


@writes(ops.DequantizeLinear)
def write_dequantize(w: OpenVinoWriter, node: ops.DequantizeLinear) -> Rewritten:
    """A FakeQuantize for a pair with QuantizeLinear, as OpenVINO makes int8 kernels from that."""
    quantize = node.x.produced_by(ops.QuantizeLinear)
    if not quantize or quantize.x.const is not None or _must_spell_out_rounding(w):
        return w.expand(node)
    limits, quantized = [], np.iinfo(node.x.dtype)
    for half in (quantize, node):
        scale, zero_point = (value.array().astype("float64") for value in (half.scale, half.zero_point))
        if (scale <= 0).any() or (half is quantize and (zero_point % 2).any()):  # a tie would go the other way
            return w.expand(node)
        ends = [w.b.const((end - zero_point) * scale, "float32") for end in (quantized.min, quantized.max)]
        limits += [w.b.along(end, half.axis, node.x.rank) if end.rank else end for end in ends]
    return w.b.op(ops.FakeQuantize, quantize.x, *limits, levels=256)


def _may_widen_a_norm(node: Node, x: Value) -> bool:
    """Whether a constant gives the result of a norm more channels or columns than the one that it may have."""
    is_widened = x.rank == node.y.rank > 1 and any(x.shape[axis] != node.y.shape[axis] for axis in (1, -1))
    return is_widened and x.produced_by(ops.Normalization) is not None
