"""Matrix products and attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mconv.converters.openvino import quirks
from mconv.converters.openvino.importer import reads
from mconv.converters.openvino.ops import writes
from mconv.converters.openvino.xml import Layer
from mconv.converters.writer import Rewritten
from mconv.ir import dims, matrices, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.idioms import einsum
from mconv.ir.ops.attention import repeat_heads
from mconv.ir.ops.linear import matmul
from mconv.ir.ops.windows import LOWEST

if TYPE_CHECKING:
    from mconv.converters.openvino.writer import OpenVinoWriter


@reads("Inverse", limits=f"up to {matrices.MAX_ROWS} rows")
def read_inverse(b: Builder, layer: Layer, x: Value) -> Value:
    return matrices.inverse(b, b.move_axis(x, -1, -2) if layer.flag("adjoint", False) else x)


@reads("MatMul")
def read_matmul(b: Builder, layer: Layer, left: Value, right: Value) -> Value:
    if layer.flag("transpose_a", False) and left.rank > 1:
        left = b.move_axis(left, -1, -2)
    if not layer.flag("transpose_b", False) or right.rank == 1:
        return matmul(b, left, right)
    if right.rank == 2 and right.const is not None and right.dtype == "float32":
        return b.op(ops.Linear, left, right, None)  # the weights stay as they are stored
    return matmul(b, left, b.move_axis(right, -1, -2))


@reads("Einsum")
def read_einsum(b: Builder, layer: Layer, x: Value, *others: Value) -> Value:
    return einsum(b, layer.string("equation"), [x, *others])


@reads("ScaledDotProductAttention", limits="no sink input")
def read_attention(
    b: Builder, layer: Layer, q: Value, k: Value, v: Value, mask: Value | None = None, scale: Value | None = None
) -> Value:
    if layer.flag("causal", False):
        mask = b.op(ops.GreaterOrEqual, b.unsqueeze(b.iota(q.shape[-2]), 1), b.iota(k.shape[-2]))
    if mask and mask.rank == 0:  # a placeholder in front of the scale
        mask = None
    if mask and mask.dtype == "bool":
        mask = b.where(mask, 0, LOWEST)
    if scale is None:
        scale = b.op(ops.Reciprocal, b.op(ops.Sqrt, b.value(q.shape[-1], "float32")))
    factor = scale.splat_value()
    if factor is None:
        q, factor = b.mul(q, b.reshape(scale, ())), 1.0
    return b.op(ops.Attention, q, k, v, mask, scale=factor)


# Writing


@writes(ops.MatMul)
def write_matmul(w: OpenVinoWriter, node: ops.MatMul) -> Rewritten:
    if 0 in node.left.shape + node.right.shape and w.profile.has(quirks.EMPTY_MATMUL_FAILS):
        return w.b.full(node.y.shape, 0, node.y.dtype)
    # OpenVINO may take a size for dynamic that mconv knows to be fixed.
    stack, is_dynamic = node.y.shape[:-2], not all(dims.is_static(x.shape) for x in (node.left, *w.graph.inputs))
    is_repeated = dims.product(node.left.shape[:-2]) != dims.product(stack) and node.right.const
    if is_repeated and is_dynamic and w.profile.has(quirks.MATMUL_NEEDS_EQUAL_STACKS):
        return w.b.rebuild(node, w.b.expand(node.left, (*stack, *node.left.shape[-2:])), node.right)
    return w.finish(node, "MatMul", *node.inputs, transpose_a=False, transpose_b=False)


@writes(ops.Linear)
def write_linear(w: OpenVinoWriter, node: ops.Linear) -> Value:
    is_quantized_vector = node.x.rank == 1 and w.graph.compute_precision == "int8"
    if is_quantized_vector and w.profile.has(quirks.VECTOR_PRODUCT_GAINS_AXIS):  # after a Reshape too
        row = w.b.rebuild(node, w.b.unsqueeze(node.x, 0), *node.inputs[1:])
        return w.finish(node, "ReduceSum", row, w.numbers([0]), keep_dims=False)[0]
    (y,) = w.finish(node, "MatMul", node.x, node.weight, transpose_a=False, transpose_b=True)
    return w.b.add(y, node.bias) if node.bias else y


@writes(ops.Attention)
def write_attention(w: OpenVinoWriter, node: ops.Attention) -> Rewritten:
    q, k, v, mask = node.query, node.key, node.value, node.mask
    if node.past_key or q.rank != 4 or node.broadcasts_operands() or v.shape[3] != q.shape[3]:
        return w.expand(node)
    if node.group_size > 1:
        k, v = repeat_heads(w.b, k, node.group_size), repeat_heads(w.b, v, node.group_size)
    mask = w.b.expand(mask, (1, 1, 1, k.shape[2])) if mask else w.b.const(0, "float32")
    return w.finish(node, "ScaledDotProductAttention", q, k, v, mask, w.numbers(node.scale, "float32"), causal=False)
