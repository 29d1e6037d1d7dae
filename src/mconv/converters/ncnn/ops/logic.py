"""Comparisons, logic, Where and Cast. ncnn has none of them, so they are composed from a step function."""

from __future__ import annotations

import math
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from mconv.converters.ncnn import quirks
from mconv.converters.ncnn.ops import writes
from mconv.converters.ncnn.own_ops import ExactReciprocal, Threshold
from mconv.converters.ncnn.poles import nodes_with_infinities
from mconv.converters.ncnn.special_values import may_be_nan, why_untestable
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import ops
from mconv.ir.dtypes import FP16_MAX_INTEGER, bits, is_float
from mconv.ir.graph import Value
from mconv.schemas.ncnn_layers import FLOAT_MAX

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_MINUS_ZERO = -1e-46  # as a param; a shift of 0 would make -0 positive


@writes(ops.Greater, ops.Less)
def write_strict_comparison(w: NcnnWriter, node: ops.Greater | ops.Less) -> Rewritten:
    b = w.b
    x, y = (node.left, node.right) if isinstance(node, ops.Greater) else (node.right, node.left)
    if _suits_vulkan(w, x, y):
        return b.op(ops.Ceil, b.clip(b.sub(b.cast(x, "float32"), b.cast(y, "float32")), 0, 1))
    is_tested = is_float(x.dtype) and any(origin.needs_fp32 for origin in node.origins)
    may_meet_nan = (is_tested or may_be_nan(x) or may_be_nan(y)) and w.profile.has(quirks.THRESHOLD_PASSES_NAN)
    limit = y.splat_value()
    if limit is None or not math.isfinite(limit) or x.shape != node.y.shape:
        x, limit = b.sub(b.cast(x, "float32"), b.cast(y, "float32")), 0
    if may_meet_nan:  # a number is not both above and below
        above, below = b.op(Threshold, x, limit=limit), b.op(Threshold, b.op(ops.Neg, x), limit=-limit)
        return b.op(ops.Relu, b.sub(above, below))
    return w.elementwise(node, "Threshold", x, threshold=float(limit))


@writes(Threshold)
def write_threshold(w: NcnnWriter, node: Threshold) -> Rewritten:
    return w.elementwise(node, "Threshold", threshold=float(node.limit))


def _suits_vulkan(w: NcnnWriter, x: Value, y: Value) -> bool:
    """Whether Clip and a ceiling, which have shaders, can take the place of Threshold, which has none.

    They would pass on a NaN, such as that of inf - inf, and an fp32 island runs on the CPU anyway.
    """
    if x in w.hazards.wide or y in w.hazards.wide or w.is_in_island or may_be_nan(x) or may_be_nan(y):
        return False
    limits = [number for value in (x, y) if (number := value.splat_value()) is not None]
    if limits:
        return abs(limits[0]) <= FP16_MAX_INTEGER and not _may_be_difference_of_floats(x)
    return not is_float(x.dtype)


def _may_be_difference_of_floats(x: Value) -> bool:
    size = x.produced_by(ops.Abs)
    difference = size and size.x.produced_by(ops.Sub)
    return difference is not None and not any(value.produced_by(ops.Cast) for value in difference.operands())


@writes(ops.GreaterOrEqual, ops.LessOrEqual)
def write_comparison(w: NcnnWriter, node: ops.GreaterOrEqual | ops.LessOrEqual) -> Value:
    opposite = ops.Less if isinstance(node, ops.GreaterOrEqual) else ops.Greater
    return w.b.op(ops.Not, w.b.op(opposite, node.left, node.right))


@writes(ops.Equal, ops.Xor)
def write_equal(w: NcnnWriter, node: ops.Equal | ops.Xor) -> Value:
    left, right = w.b.cast(node.left, "float32"), w.b.cast(node.right, "float32")
    differs = w.b.cast(w.b.sub(left, right), "bool")
    return differs if isinstance(node, ops.Xor) else w.b.op(ops.Not, differs)


@writes(ops.IsNaN, ops.IsInf)
def refuse_test(w: NcnnWriter, node: ops.FloatTest) -> None:
    """`passes/special_values.py` has replaced each test that can be right."""
    raise Unsupported(why_untestable(w.graph, node.x))


@writes(ExactReciprocal)
def write_exact_reciprocal(w: NcnnWriter, node: ExactReciprocal) -> Rewritten:
    """Power calls the C library, where ncnn's own division gives NaN for 0 and for infinity."""
    return w.elementwise(node, "Power", power=-1.0, shift=_MINUS_ZERO)


@writes(ops.Not)
def write_not(w: NcnnWriter, node: ops.Not) -> Value:
    return w.b.sub(1, w.b.cast(node.x, "float32"))


@writes(ops.And, ops.Or)
def write_and_or(w: NcnnWriter, node: ops.And | ops.Or) -> Value:
    left, right = w.b.cast(node.left, "float32"), w.b.cast(node.right, "float32")
    return w.b.op(ops.Min if isinstance(node, ops.And) else ops.Max, left, right)


@writes(ops.Sign)
def write_sign(w: NcnnWriter, node: ops.Sign) -> Value:
    """Sign from comparisons, since UnaryOp has it only in recent releases."""
    return w.b.sub(*(w.b.cast(w.b.apply(op, node.x, 0), "float32") for op in (ops.Greater, ops.Less)))


@writes(ops.Where)
def write_where(w: NcnnWriter, node: ops.Where) -> Value:
    b, branches = w.b, (node.if_true, node.if_false)
    condition = b.cast(node.condition, "float32")
    floats = [b.cast(branch, "float32") for branch in branches]
    terms = []
    for mask, values, branch in zip((condition, b.sub(1, condition)), floats, branches):
        if values.splat_value() == 0:
            continue
        is_finite = np.isfinite(values.array()).all() if values.const else not is_float(branch.dtype)
        # 0 times infinity would be NaN.
        terms.append(b.mul(mask, values if is_finite else b.clip(values, -FLOAT_MAX, FLOAT_MAX)))
        if values.const and not is_finite:  # an overflow brings the infinities back
            extremes = np.where(np.isinf(values.array()), np.sign(values.array()) * FLOAT_MAX, 0)
            terms.append(b.mul(b.mul(mask, extremes), 2))
    return b.expand(reduce(b.add, terms) if terms else b.mul(condition, 0), node.y.shape)


def _is_whole(x: Value) -> bool:
    """Whether it has just been rounded, and then perhaps shifted and saturated as by a quantiser."""
    if (clip := x.produced_by(ops.Clip)) and float(clip.low).is_integer() and float(clip.high).is_integer():
        x = clip.x
    terms = total.operands() if (total := x.produced_by(ops.Add)) else [x]
    return all(term.produced_by(ops.Rounding) or float(term.splat_value() or 0.5).is_integer() for term in terms)


@writes(ops.Cast)
def write_cast(w: NcnnWriter, node: ops.Cast) -> Rewritten:
    if node.to == "bool":
        return w.b.apply(ops.Greater, w.b.op(ops.Abs, w.b.cast(node.x, "float32")), 0)
    if is_float(node.x.dtype) and not is_float(node.to) and not _is_whole(node.x):
        return w.b.op(ops.Trunc, node.x)
    if "int" in node.x.dtype and "int" in node.to and bits(node.to) < 32 and not np.can_cast(node.x.dtype, node.to):
        limits, clip = np.iinfo(node.to), node.x.produced_by(ops.Clip)
        if not clip or clip.low < limits.min or clip.high > limits.max:
            return w.b.add(
                w.b.apply(ops.Mod, w.b.sub(w.b.cast(node.x, "float32"), limits.min), 2**limits.bits), limits.min
            )
    return node.x


@writes(ops.If, ops.Loop)
def write_control_flow(w: NcnnWriter, node: ops.If | ops.Loop) -> Rewritten:
    results = w.expand(node)
    w.with_infinities |= nodes_with_infinities(w.graph, w.b.graph.nodes, earlier=w.nodes)
    return results
