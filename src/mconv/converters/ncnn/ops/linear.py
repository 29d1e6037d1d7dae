"""Dense layers and matrix products."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mconv.converters.ncnn import layout
from mconv.converters.ncnn.ops import int8, reads, writes
from mconv.converters.ncnn.ops.attention import write_as_multi_head
from mconv.converters.ncnn.ops.common import are_constants, constants, optional_weight, require_rank
from mconv.converters.ncnn.param import Layer
from mconv.converters.writer import Rewritten
from mconv.errors import Unsupported
from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Value
from mconv.ir.ops.linear import matmul
from mconv.support.notes import note

if TYPE_CHECKING:
    from mconv.converters.ncnn.writer import NcnnWriter

_C_AS_ROW, _NO_C = 4, -1
_MAX_HEADS, _MIN_HEAD_WORK = 4, 2**20


@reads("InnerProduct")
def read_inner_product(b: Builder, layer: Layer, x: Value) -> Value:
    weights, x = int8.layer_weight(b, layer), int8.layer_input(b, layer, x)
    # A matrix whose rows fit is taken row by row. Anything else is one long vector.
    if x.rank != 3 or (isinstance(x.shape[2], int) and x.shape[2] != weights.shape[1]):
        x = b.reshape(x, (1, -1))
        weights = _weights_as_read(b, layer, weights, x.shape[1])
    return int8.layer_output(b, layer, b.op(ops.Linear, x, weights, optional_weight(b, layer, "bias")))


def _weights_as_read(b: Builder, layer: Layer, weights: Value, length: dims.Dim) -> Value:
    """The weights as ncnn reads them: it takes the length of a row from the input, and never checks it."""
    outputs, expected = weights.shape
    # With a multiple of 4 outputs or with int8, the kernels repack the weights and each misreads them in its own way.
    if not isinstance(length, int) or not dims.at_most(length + 1, expected) or outputs % 4 == 0 or layer.is_int8:
        return weights
    note(
        f"{layer.origin} gets {length} values, but its weights are for {expected}. ncnn then misreads the weights, "
        "and so does the result: the model was made for a larger input"
    )
    return b.reshape(b.slice(b.reshape(weights, (-1,)), 0, 0, outputs * length), (outputs, length))


@writes(ops.Linear)
def write_linear(w: NcnnWriter, node: ops.Linear) -> Rewritten:
    x, weights, bias = node.x, node.weight, node.bias
    if not are_constants([weights, bias]):
        return w.expand(node)
    (outputs, inputs), count = weights.shape, dims.product(x.shape[:-1])
    if w.shares_weights(node):
        blobs = [w.blob(x, (count, inputs)), w.blob(weights, weights.shape)]
        params = {"constantC": 1, "constantN": outputs, "constant_broadcast_type_C": _C_AS_ROW} if bias else {}
        return w.finish(node, "Gemm", blobs, (count, outputs), constants(c=bias), transB=1, **params)
    if write_as_multi_head(w, node):
        return None
    quantized = int8.quantized_weights(node)
    # InnerProduct is the quicker on one row, which is what a decoder gets on nearly every call.
    if count != 1 and not quantized and not w.graph.decoder:
        blobs, arrays = [w.blob(x, (count, x.shape[-1]))], constants(b=weights, c=bias)
        return w.finish(node, "Gemm", blobs, (count, outputs), arrays, **constant_gemm_params(weights, bias))
    rows = () if count == 1 else (count,)
    blob = w.blob(x) if len(w.blob(x).shape) != 2 and not rows else w.blob(x, (*rows, x.shape[-1]))
    params = {"num_output": outputs, "bias_term": int(bias is not None), "weight_data_size": outputs * inputs}
    arrays = constants(weight=weights, bias=bias) | quantized
    w.finish(node, "InnerProduct", [blob], (*rows, outputs), arrays, **params, int8_scale_term=int(bool(quantized)))
    w.fusable_layers[node.y] = w.pending_layers[-1]
    return None


def constant_gemm_params(weights: Value, bias: Value | None) -> dict[str, Any]:
    return {
        "transB": 1,
        "constantB": 1,
        "constantC": 1,
        "constantN": weights.shape[0],
        "constantK": weights.shape[1],
        "constant_broadcast_type_C": _C_AS_ROW if bias else _NO_C,
    }


def _matrix(b: Builder, x: Value) -> Value:
    require_rank(x, 2, 3)
    return b.squeeze(x, 0, 2) if x.rank == 4 else b.squeeze(x, 0)


@reads("Gemm")
def read_gemm(b: Builder, layer: Layer, *inputs: Value) -> Value:
    given = list(inputs)
    if len(given) < 2 - layer.constantA - layer.constantB:
        raise Unsupported(f"it cannot work with {len(given)} inputs")
    int8.note_dynamic_quantization(b, layer)
    left = int8.layer_weight(b, layer, "a", axis=layer.transA) if layer.constantA else _matrix(b, given.pop(0))
    right = int8.layer_weight(b, layer, "b") if layer.constantB else _matrix(b, given.pop(0))
    left = b.transpose(left, (1, 0)) if layer.transA else left
    y = b.op(ops.Linear, left, right, None) if layer.transB else b.op(ops.MatMul, left, right)
    addend = optional_weight(b, layer, "c")
    if given and not layer.constantC:
        require_rank(given[0], 1, 2)
        is_column = given[0].rank == 2 and given[0].shape[1] == y.shape[0] != y.shape[1]
        addend = b.transpose(given[0], (1, 0)) if is_column else b.squeeze(given[0], 0)
    if addend:
        y = b.add(y, b.mul(addend, layer.beta))
    y = b.mul(y, layer.alpha)
    y = b.transpose(y, (1, 0)) if layer.output_transpose else y
    return b.unsqueeze(y, 0, 2) if layer.output_N1M else b.unsqueeze(y, 0)


def _as_blob(b: Builder, y: Value) -> Value:
    """A result with a batch axis. A scalar becomes a vector, as ncnn has no scalars."""
    return b.reshape(y, (1, *y.shape) if y.rank else (1, 1))


@reads("MatMul")
def read_matmul(b: Builder, layer: Layer, left: Value, right: Value) -> Value:
    if layer.transB and right.rank > 2:
        right = b.move_axis(right, -1, -2)
    if min(left.rank, right.rank) > 2:
        return b.op(ops.MatMul, left, right)
    y = matmul(b, b.squeeze(left, 0), b.squeeze(right, 0))
    return _as_blob(b, y)


@writes(ops.MatMul)
def write_matmul(w: NcnnWriter, node: ops.MatMul) -> Rewritten:
    left, right = node.left, node.right
    rank, transpose = node.y.rank, right.produced_by(ops.Transpose)
    is_transposed = (
        transpose is not None
        and transpose.perm == (*range(right.rank - 2), right.rank - 1, right.rank - 2)
        and not right.const
    )
    operands = [left, transpose.x if transpose and is_transposed else right]
    shapes = [(1,) * (rank - value.rank) + value.shape for value in operands] + [node.y.shape]
    fitting = layout.arrange(shapes, apart=(rank - 2, rank - 1))
    if fitting is None:
        return w.b.op(ops.MatMul, *(w.b.expand(value, (*node.y.shape[:-2], 1, 1)) for value in (left, right)))
    if len(fitting.shape(shapes[0])) > 2 and not w.is_in_island and (heads := _few_large_heads(node)):
        lefts, rights = (w.b.split(w.b.reshape(value, (-1, value.shape[-1])), heads, 0) for value in operands)
        rights = [w.b.transpose(each, (1, 0)) if is_transposed else each for each in rights]
        return w.b.reshape(w.b.concat([w.b.op(ops.MatMul, *pair) for pair in zip(lefts, rights)], 0), node.y.shape)
    blobs = [w.blob(value, fitting.shape(shape)) for value, shape in zip(operands, shapes)]
    if len(blobs[0].shape) == 2 and not w.is_in_island:  # Gemm has a shader, and MatMul has none
        return w.finish(node, "Gemm", blobs, fitting.shape(node.y.shape), transB=int(is_transposed))
    return w.finish(node, "MatMul", blobs, fitting.shape(node.y.shape), transB=int(is_transposed))


def _few_large_heads(node: ops.MatMul) -> int:
    """How many products are stacked, if each is worth a Gemm of its own, which stays on the GPU. Otherwise 0."""
    stack = node.y.shape[:-2]
    if not stack or any(value.const or value.shape[:-2] != stack for value in (node.left, node.right)):
        return 0
    heads = dims.product(stack)
    if not isinstance(heads, int) or heads > _MAX_HEADS or not dims.is_static((*node.left.shape, *node.y.shape)):
        return 0  # dynamic cuts would need a newer ncnn
    return heads if dims.at_most(_MIN_HEAD_WORK * heads, node.multiplications()) else 0


@reads("Einsum")
def read_einsum(b: Builder, layer: Layer, *inputs: Value) -> Value:
    terms, _, result = "".join(map(chr, layer.equation_mat)).partition("->")
    if len(terms.split(",")) != len(inputs):
        raise Unsupported(f'its equation "{terms}" does not fit its {len(inputs)} inputs')
    y = b.op(ops.Einsum, [b.squeeze(x, 0) for x in inputs], terms=tuple(terms.split(",")), result=result)
    return _as_blob(b, y)
