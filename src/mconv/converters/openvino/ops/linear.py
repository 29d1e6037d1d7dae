"""Matrix products and attention."""

from __future__ import annotations

import string

from mconv.converters.openvino.lowering import reads
from mconv.converters.openvino.xml import Layer
from mconv.errors import Unsupported
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.ops.linear import matmul
from mconv.ir.ops.windows import LOWEST


@reads("MatMul")
def read_matmul(b: Builder, layer: Layer, left: Value, right: Value) -> Value:
    if layer.flag("transpose_a", False) and left.rank > 1:
        left = b.move_axis(left, -1, -2)
    if not layer.flag("transpose_b", False) or right.rank == 1:
        return matmul(b, left, right)
    if right.rank == 2 and right.const is not None and right.dtype == "float32":
        return b.op("Linear", left, right, None)  # the weights stay as they are stored
    return matmul(b, left, b.move_axis(right, -1, -2))


@reads("Einsum")
def read_einsum(b: Builder, layer: Layer, x: Value, *others: Value) -> Value:
    inputs, (left, arrow, result) = (x, *others), layer.string("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        raise Unsupported(f"its equation does not fit its {len(inputs)} inputs")
    if not arrow:
        result = "..." * ("..." in left) + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    # An ellipsis becomes digits, which no equation uses.
    hidden = [value.rank - len(term) + 3 if "..." in term else 0 for term, value in zip(terms, inputs)]
    spare = string.digits[: max(hidden)]
    spelled = tuple(term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden))
    return b.op("Einsum", *inputs, terms=spelled, result=result.replace("...", spare))


@reads("ScaledDotProductAttention", limits="no sink input")
def read_attention(b: Builder, layer: Layer, q: Value, k: Value, v: Value, mask: Value | None = None, scale: Value | None = None) -> Value:
    if layer.flag("causal", False):
        mask = b.op("GreaterOrEqual", b.unsqueeze(b.iota(q.shape[-2]), 1), b.iota(k.shape[-2]))
    if mask and mask.rank == 0:  # a placeholder in front of the scale
        mask = None
    if mask and mask.dtype == "bool":
        mask = b.where(mask, 0, LOWEST)
    if scale is None:
        scale = b.op("Reciprocal", b.op("Sqrt", b.value(q.shape[-1], "float32")))
    factor = scale.uniform()
    return b.op("Attention", b.mul(q, b.reshape(scale, ())) if factor is None else q, k, v, mask, scale=1.0 if factor is None else factor)
